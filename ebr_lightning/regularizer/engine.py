"""From a model's tape to its penalty. The regularizer and the callback each drive one of these."""

import functools
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ebr_kernels import Part, Pool, backend_name, pooled_penalty
from ebr_lightning._core.checks import check_format_version, check_number
from ebr_lightning._core.private import DisableTorchFunction
from ebr_lightning._core.ranks import is_distributed
from ebr_lightning.options import Options
from ebr_lightning.regularizer.ranks import AllReduce, RankSum
from ebr_lightning.regularizer.recorder import Recorder
from ebr_lightning.regularizer.table import FROZEN, UNREACHED, UNSELECTED, Layer, Row, Table
from ebr_lightning.tracing import Call, Plan, Tap, Tracer, Verdict
from ebr_lightning.tracing.masks import mask_holder, mask_obstacles, rows_of
from ebr_lightning.tracing.plan import FEEDS_FROZEN, OUTPUT
from ebr_lightning.tracing.tape import Flow

FORMAT_VERSION = 1

_MAX_CHOICES = 256
_ALL = -1  # in place of a loss's entry


class _Choice(NamedTuple):
    """Which of a plan's calls are penalized. Steps that run alike share one."""

    picks: tuple[tuple[int, Verdict, Layer], ...]
    """Each penalized call's position among the tape's calls."""
    waiting: tuple[int, ...]
    """The positions of the calls that the loss does not reach."""
    layers: tuple[Layer, ...]
    rows: tuple[Row, ...]
    pools: dict[tuple[Layer, ...] | None, Pool]
    """By the order of layers that the ranks agreed on. None if there is one process."""


class Engine:
    """With `scoped`, passes count inside `tracer.watching()`. Otherwise they do in train mode."""

    def __init__(self, model: nn.Module, options: Options, scoped: bool) -> None:
        self.options, self._model = options, model
        self.recorder = Recorder(options.backend, None if scoped else model)
        self.tracer = Tracer(model, self.recorder, options.layers, scoped)
        self.table = Table(self.tracer, options)
        self.shortfall: Tensor | None = None
        self.missed: tuple[Tap, ...] = ()
        """See `Plan.missed`. Of the last penalty."""
        self.has_real_batches = True
        """False while a tuner tries out batch sizes."""
        self._rank_sum = RankSum(self.tracer.taps)
        self._choices: dict[tuple, _Choice] = {}
        self._last_choice: _Choice | None = None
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
        if self.options.mask is not None:
            self.tracer.set_masks(self.options.mask(batch))
            self._has_batch = True

    def penalty(self, step: int | None, loss: Tensor | None, ignored: Collection[Tap] = ()) -> Tensor:
        """The penalty of the calls on the tape, which it uses up.

        Args:
            step: The optimizer step, for the schedule.
            loss: Calls that it does not depend on wait for another. None takes all.
            ignored: Sources that count as no part of the model.
        """
        with DisableTorchFunction():
            scale = self._scale(step)
            plan, calls, choice = self._choose(loss, ignored)
            tensors, masks = self._inputs(choice, calls)

            def pooled(
                order: tuple[Layer, ...] | None, all_reduce: AllReduce | None
            ) -> tuple[Tensor, Tensor]:
                pool = choice.pools.get(order) or choice.pools.setdefault(order, _pool(choice, calls, order))
                like = None if tensors else self.zero()
                return pooled_penalty(pool, tensors, masks, scale, all_reduce, self.options.backend, like)

            if self.is_synced:
                report = functools.partial(self._report, choice, calls)
                value, shortfall = self._rank_sum(pooled, choice.layers, plan.sources, report, self.zero())
                layers = self._rank_sum.order
            elif layers := choice.layers:
                value, shortfall = pooled(None, None)
            if not layers:
                return self.zero()
            # Only the first batch is judged, so that a short last one is never an error.
            if not self._batch_size_checked and self.has_real_batches:
                rows = self._rank_sum.total_rows if self.is_synced else self._report(choice, calls)[0]
                _check_batch_size(rows)
                self._batch_size_checked = bool(rows)
            self.shortfall, self._has_penalized = shortfall, True
            if (watcher := self.tracer.watcher).is_watching:  # spares it a walk through the penalty's graph
                watcher.tape.tag(value, watcher.tape.constant())
            return value

    def first_waiting(self, loss: Tensor) -> str | None:
        """The first layer that `penalty` would take up, if there is one. Uses up the calls likewise."""
        layers = self._choose(loss, ())[2].layers
        return layers[0].label if layers else None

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
        self._has_run = self._has_penalized = False
        if self._has_batch:
            self.tracer.set_masks(None)
            self._has_batch = False

    def zero(self) -> Tensor:
        """The penalty of no layers."""
        like = next(self._model.parameters(), torch.empty(0))
        return torch.zeros((), dtype=torch.promote_types(like.dtype, torch.float32), device=like.device)

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "batch_size_checked": self._batch_size_checked}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_format(state)
        self._batch_size_checked = state["batch_size_checked"]

    def _scale(self, step: int | None) -> float:
        if self.options.schedule is None:
            return self.options.every_n_steps
        if step is None:
            raise TypeError("The `schedule` option needs the step: call penalty(step=...).")
        factor = check_number(f"schedule({step})", float(self.options.schedule(step)), allow_zero=True)
        return factor * self.options.every_n_steps

    def _choose(self, loss: Tensor | None, ignored: Collection[Tap]) -> tuple[Plan, list[Call], _Choice]:
        if self.options.mask is not None and not self._has_batch:
            raise RuntimeError(
                "The `mask` option needs the batch: call set_batch(batch) before the forward pass."
            )
        watcher = self.tracer.watcher
        end = _ALL if loss is None else _entry_of(watcher.tag_of(loss))
        plan, calls = self.tracer.plan(ignored), watcher.tape.calls
        self.missed = plan.missed
        key: tuple = plan, end, *[(call.index, call.kept and call.kept.is_sums) for call in calls]
        if self._has_batch:  # whether masks fit depends on shapes
            key += (
                *[call.shape for call in calls],
                *[getattr(tap.mask, "shape", None) for tap in self.tracer.taps],
            )
        choice = self._choices.get(key)
        if choice is None:
            if len(self._choices) >= _MAX_CHOICES:
                self._choices.clear()
            choice = self._choices[key] = self._new_choice(plan, calls, end, ignored)
        if choice is not self._last_choice:
            self._last_choice = choice
            self.table.update(choice.rows)
        self._has_run |= bool(calls)
        watcher.tape.calls = [calls[position] for position in choice.waiting]
        return plan, calls, choice

    def _new_choice(
        self, plan: Plan, calls: list[Call], end: int | None, ignored: Collection[Tap]
    ) -> _Choice:
        self.table.unseen |= plan.unseen
        reached = range(len(plan.entries)) if end == _ALL else plan.behind(end)
        verdicts = {at: each for at, call in enumerate(calls) if (each := plan.verdicts.get(call.index))}
        verdicts = {at: each for at, each in verdicts.items() if each.source not in ignored}
        reasons = {
            at: _why_skipped(each, calls[at], calls[at].index in reached) for at, each in verdicts.items()
        }
        wanted = [at for at, reason in reasons.items() if reason is None]
        reasons.update(
            zip(wanted, mask_obstacles([(verdicts[at], calls[at].shape) for at in wanted]), strict=True)
        )
        picks, rows = [], []
        for at, verdict in verdicts.items():
            call, skipped, axes = calls[at], reasons[at], verdict.site.axes
            self.table.hosts.add(verdict.site.host)
            layer = self.table.layer(verdict, skipped is None)
            shown_axes = (
                ""
                if isinstance(axes, str) or not call.shape
                else ", ".join(str(len(call.shape) + axis) for axis in axes)
            )
            rows.append(
                Row(
                    layer,
                    shown_axes,
                    "" if skipped else backend_name(self.options.backend, call.kept.tensor),
                    skipped,
                )
            )
            if skipped is None:
                picks.append((at, verdict, layer))
        rows += [row for row in rows if row.skipped is None]  # penalized in any of its calls is penalized
        waiting = tuple(at for at, call in enumerate(calls) if call.index not in reached)
        return _Choice(
            tuple(picks), waiting, tuple(dict.fromkeys(layer for *_, layer in picks)), tuple(rows), {}
        )

    def _inputs(self, choice: _Choice, calls: list[Call]) -> tuple[list[Tensor], list[Tensor | None]]:
        tensors, masks = [], []
        fitted: dict[tuple, Tensor | None] = {}  # parts that are given the same mask can share a launch
        for position, verdict, _ in choice.picks:
            kept, rows = calls[position].kept, None
            tensor, axes = self.recorder.tensor_of(kept, verdict.name), verdict.site.axes
            if not kept.is_sums and (self._has_batch or len(axes) > 1):
                mask = mask_holder(verdict.source, verdict.site.host).mask
                tensor, _, rows = rows_of(tensor, axes, mask)  # type: ignore[arg-type]
                rows = None if rows is None else fitted.setdefault((id(mask), rows.shape), rows)
            tensors.append(tensor)
            masks.append(rows)
        return tensors, masks

    def _report(self, choice: _Choice, calls: list[Call]) -> tuple[dict[Layer, int], list[Layer]]:
        rows: Counter[Layer] = Counter()
        for position, _, layer in choice.picks:
            rows[layer] += calls[position].shape.numel() // layer.width
        return rows, self.table.candidates()


def check_format(state: Mapping[str, Any]) -> None:
    check_format_version("the evidence regularizer", state.get("format_version"), FORMAT_VERSION)


def _entry_of(tag: object) -> int | None:
    return tag.index if isinstance(tag, Flow) else None


def _why_skipped(verdict: Verdict, call: Call, is_reached: bool) -> str | None:
    if not verdict.is_selected:
        return UNSELECTED
    if verdict.reason not in (None, OUTPUT, FEEDS_FROZEN):
        return verdict.reason
    if not verdict.is_trainable or (call.kept is None and verdict.reason is None):
        return FROZEN
    return verdict.reason if is_reached else UNREACHED


def _pool(choice: _Choice, calls: Sequence[Call], order: tuple[Layer, ...] | None) -> Pool:
    layers = choice.layers if order is None else order
    columns = {layer: at for at, layer in enumerate(layers)}
    parts = []
    for position, verdict, layer in choice.picks:
        axes, squash = verdict.site.axes, None if calls[position].kept.is_sums else verdict.site.kind.squash
        parts.append(Part(columns[layer], axes[0] if len(axes) == 1 else -1, squash))  # type: ignore[arg-type]
    return Pool([layer.rule for layer in layers], [layer.width for layer in layers], parts)


def _check_batch_size(rows: Mapping[Layer, int]) -> None:
    for layer, count in rows.items():
        if 0 < count < layer.rule.threshold * (1 + layer.rule.two_sided):
            raise ValueError(
                f"No batch can meet threshold={layer.rule.threshold:g}: {layer.label} sees {count} rows, and "
                "each gives at most 1 to one side. Lower it, or use threshold_fraction."
            )
