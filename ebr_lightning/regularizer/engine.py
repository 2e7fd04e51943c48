"""From a model's tape to its penalty. The regularizer and the callback each drive one of these."""

import statistics
import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ebr_kernels import Pool, pooled_penalty
from ebr_lightning._core.checks import check_format_version, check_number
from ebr_lightning._core.private import DisableTorchFunction, version_of
from ebr_lightning._core.ranks import is_distributed
from ebr_lightning.options import Options
from ebr_lightning.regularizer.choice import Choice, choose, inputs_of
from ebr_lightning.regularizer.ranks import AllReduce, RankSum
from ebr_lightning.regularizer.recorder import Recorder, on_gradient
from ebr_lightning.regularizer.strength import TaskScale
from ebr_lightning.regularizer.table import UNREACHED, UNSELECTED, Layer, Table
from ebr_lightning.tracing import Call, Plan, Tap, Tracer
from ebr_lightning.tracing.dataflow import OUTPUT
from ebr_lightning.tracing.tape import Flow

FORMAT_VERSION = 2

_MAX_CHOICES = 256
_GAUGED_ACTIVATIONS = 256  # the last so many of each compiled graph
_ALL = -1  # in place of a loss's entry


class _Weighted(NamedTuple):
    """A choice's layers at the strengths of one revision of the `TaskScale`."""

    revision: int
    pool: Pool
    factor: float
    """On the whole pool, so that it need not be built again while all layers' factors move together."""
    shares: tuple[float, ...]
    """Each layer's factor as a share of that one. The pool has them built in."""
    mean_strength: float


class Engine:
    """With `scoped`, passes count inside `tracer.watching()`. Otherwise they do in train mode."""

    def __init__(self, model: nn.Module, options: Options, scoped: bool) -> None:
        self.options = options
        self.recorder = Recorder(options.backend, None if scoped else model)
        self.tracer = Tracer(model, self.recorder, options.layers, scoped, options.mask)
        self.table = Table(self.tracer, options)
        self.shortfall: Tensor | None = None
        self.strength: float | None = None
        """In the last penalty, on average over its layers."""
        self.missed: tuple[Tap, ...] = ()
        """See `Plan.missed`. Of the last penalty."""
        self.has_real_batches = True
        """False while a tuner tries out batch sizes."""
        self._rank_sum = RankSum(self.tracer.taps)
        self._task = TaskScale()
        changes = (options.overrides or {}).values()
        self._follows_task = any(options.overridden(each).strength is None for each in ({}, *changes))
        if self._follows_task:
            self._place_gauge(self.zero().device)
        self._choices: dict[tuple, tuple[Choice, dict[tuple[Layer, ...], _Weighted]]] = {}
        self._last_choice: Choice | None = None
        self._last_step: int | None = None
        self._has_batch = self._batch_size_checked = self._has_warned = False
        self._has_run = self._has_penalized = False  # in this step

    @property
    def is_synced(self) -> bool:
        return self.options.sync_ranks and is_distributed()

    def attach(self) -> None:
        self.tracer.attach()
        others = [patch for tap in self.tracer.taps if tap.replaced is not None for patch in tap.beneath()]
        if any(isinstance(each, Tap) and isinstance(each.tracer.listener, Recorder) for each in others):
            self.tracer.detach()
            raise RuntimeError(
                "This model already has an evidence regularizer, so its layers would count twice. Detach "
                "that one first, and use `overrides` for settings that differ between layers."
            )

    def set_batch(self, batch: Any) -> None:
        self.tracer.set_batch(batch)
        self._has_batch = True

    def penalty(self, step: int | None, loss: Tensor | None, ignored: Collection[Tap] = ()) -> Tensor:
        """The penalty of the calls on the tape, which it uses up.

        Args:
            step: The optimizer step, for the schedule. The default strength stays the same within one.
            loss: Calls that it does not depend on wait for another. None takes all.
            ignored: Sources that count as no part of the model.
        """
        with DisableTorchFunction():
            scale, is_synced = self._scheduled(step), self.is_synced
            self.update_strength(step)
            plan, calls, choice, weightings = self._choose(loss, ignored)
            tensors, masks = self._inputs(choice, calls)

            def pooled(order: tuple[Layer, ...], all_reduce: AllReduce | None) -> tuple[Tensor, Tensor]:
                key = order if is_synced else ()
                weighted = weightings.get(key)
                if weighted is None or weighted.revision != self._task.revision:
                    weighted = weightings[key] = self._weighted(choice, order, weighted)
                self.strength = weighted.mean_strength * scale
                factor, like = (
                    weighted.factor * scale * self.options.every_n_steps,
                    None if tensors else self.zero(),
                )
                return pooled_penalty(
                    weighted.pool, tensors, masks, factor, all_reduce, self.options.backend, like
                )

            if is_synced:
                value, shortfall = self._rank_sum(
                    pooled,
                    choice.layers,
                    plan.sources,
                    lambda: (choice.row_counts(calls), self.table.candidates()),
                    self.zero(),
                )
                layers = self._rank_sum.order
            elif layers := choice.layers:
                value, shortfall = pooled(layers, None)
            must_measure = self._follows_task and self._task.advance()
            if not layers:
                return self.zero()
            # Only the first batch is judged, so that a short last one is never an error.
            if not self._batch_size_checked and self.has_real_batches:
                rows = self._rank_sum.total_rows if is_synced else choice.row_counts(calls)
                _check_batch_size(rows)
                self._batch_size_checked = bool(rows)
            self.shortfall, self._has_penalized = shortfall, True
            if must_measure and value.requires_grad:
                self._measure(value, shortfall, choice, calls)
            return value

    def mark_constant(self, penalty: Tensor) -> None:
        """For a penalty that watched code will use: a loss does not depend on a layer through it."""
        tape = self.tracer.watcher.tape
        tape.tag(penalty, tape.constant())

    def update_strength(self, step: int | None) -> None:
        """If a new step has begun. All ranks may call it early, so that one rank's checkpoint is complete."""
        if step is None or step != self._last_step:
            self._last_step = step
            if self._task.has_news:
                self._task.update(self.is_synced)

    def first_waiting(self, loss: Tensor) -> str | None:
        """The first layer that `penalty` would take up, if there is one. Uses up the calls likewise."""
        layers = self._choose(loss, ())[2].layers
        return layers[0].label if layers else None

    def check_none_missed(self) -> None:
        """After a penalty, if only the modules' `forward` methods were watched."""
        if self.missed:
            raise RuntimeError(
                f"The activations after {', '.join(sorted(tap.name for tap in self.missed))} ran outside any "
                "module's forward. Put such calls inside `with regularizer.watching():`, or leave these "
                "layers out with `layers`."
            )

    def check_step(self, must_run: bool) -> None:
        """After a step's last penalty. With `must_run`, a step in which no activation ran is an error."""
        if self._has_penalized:
            return
        if must_run and not self._has_run and not self.is_synced:
            raise RuntimeError(
                "No activation ran with gradients since the last penalty or backward pass, so there is "
                "nothing to regularize. Call the model as model(x), outside no_grad; declare a custom "
                "activation with register_activation; checkpoint compiled code with use_reentrant=False; "
                f"return None from a training_step to skip a batch.\n{self.table}"
            )
        if self._batch_size_checked or not (self._has_run or self.tracer.watcher.tape.entries):
            return
        if all(row.skipped in (OUTPUT, UNSELECTED, UNREACHED) for row in self.table.rows.values()):
            raise RuntimeError(
                "Found no hidden activation to regularize. Name an output activation exactly in `layers` to "
                f"include it, or declare a custom one with register_activation.\n{self.table}"
            )
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "This step penalized no layer, for the reasons below. With LoRA, add the feed-forward layers "
                f"to its target modules.\n{self.table}",
                stacklevel=3,
            )

    def end_step(self) -> None:
        """Lets go of every tensor."""
        self.tracer.rewind()
        self._has_run = self._has_penalized = self._has_batch = False

    def zero(self) -> Tensor:
        """The penalty of no layers."""
        like = next((each for tap in self.tracer.taps for each in tap.parameters()), None)
        if like is None:
            return torch.zeros(())
        return torch.zeros((), dtype=torch.promote_types(like.dtype, torch.float32), device=like.device)

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "batch_size_checked": self._batch_size_checked,
            "task": self._task.state_dict(),
            "last_step": self._last_step,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_format(state)
        self._batch_size_checked = state["batch_size_checked"]
        if state["format_version"] > 1:  # after version 1, the task is measured as in a new run
            self._task.load_state_dict(state["task"])
            self._last_step = state["last_step"]

    def _scheduled(self, step: int | None) -> float:
        if self.options.schedule is None:
            return 1.0
        if step is None:
            raise TypeError("The `schedule` option needs the step: call penalty(step=...).")
        return check_number(f"schedule({step})", float(self.options.schedule(step)), allow_zero=True)

    def _choose(
        self, loss: Tensor | None, ignored: Collection[Tap]
    ) -> tuple[Plan, list[Call], Choice, dict[tuple[Layer, ...], _Weighted]]:
        if self.options.mask is not None and not self._has_batch:
            raise RuntimeError(
                "The `mask` option needs the batch: call set_batch(batch) before the forward pass."
            )
        tracer = self.tracer
        watcher = tracer.watcher
        end = _ALL if loss is None else _entry_of(watcher.tag_of(loss))
        plan, calls = tracer.plan(ignored), watcher.tape.calls
        self.missed = plan.missed
        # The plan ignores the batch size. A choice does too, unless it has to judge whether a mask fits.
        key: tuple = (
            plan,
            end,
            *[call.index for call in calls],
            *[call.kept and call.kept.form for call in calls],
            *[(index, shape, mask.shape) for index, shape, _, mask in calls if mask is not None],
        )
        if tracer.masks_differ:
            masks = [getattr(tap.own_mask, "shape", None) for tap in tracer.taps]
            key += (*masks, *[call.shape for call in calls])
        if (known := self._choices.get(key)) is None:
            if len(self._choices) >= _MAX_CHOICES:
                self._choices.clear()
            self.table.unseen |= plan.unseen
            reached = range(len(plan.entries)) if end == _ALL else plan.behind(end)
            choice = choose(plan, calls, reached, ignored, self.table, self.options.backend)
            known = self._choices[key] = choice, {}
        choice, weightings = known
        if choice is not self._last_choice:
            self._last_choice = choice
            self.table.update(choice.rows)
        self._has_run |= bool(calls)
        watcher.tape.calls = [calls[position] for position in choice.waiting]
        return plan, calls, choice, weightings

    def _inputs(self, choice: Choice, calls: list[Call]) -> tuple[list[Tensor], list[Tensor | None]]:
        for position in choice.skipped:
            self.recorder.was_overwritten(calls[position].kept)
        kept = [calls[run[0].position].kept for run in choice.runs]
        tensors = [each.tensor for each in kept]
        if [*map(version_of, tensors)] != [each.version for each in kept]:
            names = [run[0].verdict.name for run in choice.runs]
            tensors = [*map(self.recorder.tensor_of, kept, names)]
        masks: list[Tensor | None] = [None] * len(tensors)
        fitted: dict[tuple, Tensor | None] = {}  # parts that are given the same mask can share a launch
        for at in choice.irregular:
            run = choice.runs[at]
            tensors[at], mask, rows = inputs_of(run, calls[run[0].position], tensors[at])
            masks[at] = None if rows is None else fitted.setdefault((id(mask), rows.shape), rows)
        return tensors, masks

    def _weighted(self, choice: Choice, layers: tuple[Layer, ...], earlier: _Weighted | None) -> _Weighted:
        factors = {
            layer: self._task.factor(layer, choice.depths[layer]) if layer.follows_task else 1.0
            for layer in layers
        }
        largest = max(factors.values(), default=0.0)
        shares = tuple(factor / largest if largest else 1.0 for factor in factors.values())
        pool = earlier.pool if earlier and earlier.shares == shares else choice.pool(layers, shares)
        strengths = [
            each.strength_at(choice.depths[each]) * factors[each] for each in choice.layers or layers
        ]
        return _Weighted(self._task.revision, pool, largest, shares, statistics.fmean(strengths or [0]))

    def _measure(self, penalty: Tensor, shortfall: Tensor, choice: Choice, calls: list[Call]) -> None:
        measurement = self._task.measure(penalty, shortfall, choice.later, choice.exits)
        nodes = self.tracer.watcher.tape.nodes()
        for position, _, layer, _ in choice.picks:
            call = calls[position]
            on_gradient(call.kept, nodes.get(call.index), measurement.listener(layer, position))
        self._place_gauge(penalty.device)

    def _place_gauge(self, device: torch.device) -> None:
        """On another device than the model, it would keep a compiled graph from being a CUDA graph."""
        device = torch.device("cpu") if device.type == "meta" else device
        if self.tracer.gauge is None or self.tracer.gauge.device != device:
            self.tracer.gauge = torch.zeros(
                _GAUGED_ACTIVATIONS, dtype=torch.float32, device=device, requires_grad=True
            )


def check_format(state: Mapping[str, Any]) -> None:
    check_format_version("the evidence regularizer", state.get("format_version"), FORMAT_VERSION)


def _entry_of(tag: object) -> int | None:
    return tag.index if isinstance(tag, Flow) else None


def _check_batch_size(rows: Mapping[Layer, int]) -> None:
    for layer, count in rows.items():
        if 0 < count < layer.rule.threshold * (1 + layer.rule.two_sided):
            raise ValueError(
                f"No batch can meet threshold={layer.rule.threshold:g}: {layer.label} sees {count} rows, and "
                "each gives at most 1 to one side. Lower it, or use threshold_fraction."
            )
