"""From a model's tape to its penalty. The regularizer and the callback each drive one of these."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from ebr_kernels import pooled_penalty
from ebr_lightning._core.checks import check_format_version
from ebr_lightning._core.private import DisableTorchFunction
from ebr_lightning._core.ranks import is_distributed
from ebr_lightning.options import Options
from ebr_lightning.regularizer.choice import Choice, Chooser
from ebr_lightning.regularizer.measurement import Health
from ebr_lightning.regularizer.ranks import AllReduce, RankSum
from ebr_lightning.regularizer.recorder import Recorder
from ebr_lightning.regularizer.table import FROZEN, UNREACHED, UNSELECTED, Layer, Table
from ebr_lightning.regularizer.weighting import Weighting
from ebr_lightning.tracing import Call, Tap, Tracer
from ebr_lightning.tracing.dataflow import OUTPUT

FORMAT_VERSION = 2


class Engine:
    """Forms the penalty of one model, step after step.

    Args:
        scoped: Whether only passes inside `tracer.watching()` count. Otherwise all in train mode do.
    """

    def __init__(self, model: nn.Module, options: Options, scoped: bool) -> None:
        self.options = options
        self.recorder = Recorder(options.backend, None if scoped else model)
        self.tracer = Tracer(model, self.recorder, options.layers, scoped, options.mask)
        self.table = Table(self.tracer, options)
        self.shortfall: Tensor | None = None
        self.has_real_batches = True
        """False while a tuner tries out batch sizes."""
        self._rank_sum = RankSum(self.tracer.taps)
        self._chooser = Chooser(self.tracer, self.table, options.backend)
        self._weighting = Weighting(options, self.tracer, self.zero().device)
        self._has_batch = self._batch_size_checked = self._has_warned = False
        self._has_run = self._has_penalized = False  # in this step

    @property
    def is_synced(self) -> bool:
        return self.options.sync_ranks and is_distributed()

    @property
    def strength(self) -> float | None:
        """In the last penalty, on average over its layers."""
        return self._weighting.strength

    def attach(self) -> None:
        self.tracer.attach()
        others = [patch for tap in self.tracer.taps if tap.replaced is not None for patch in tap.beneath()]
        if any(isinstance(each, Tap) and isinstance(each.tracer.listener, Recorder) for each in others):
            self.tracer.detach()
            raise RuntimeError(
                "This model already has an evidence regularizer, so its layers would count twice. Detach "
                "that one first, and use `overrides` for settings that differ between layers."
            )

    def note_optimizers(self, optimizers: Collection[Optimizer]) -> None:
        """Call where they are known."""
        self._weighting.task.has_sgd = any(isinstance(each, SGD) for each in optimizers)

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
            weighting, is_synced = self._weighting, self.is_synced
            scheduled = weighting.scheduled(step)
            weighting.update(step, is_synced)
            choice, calls = self._take(loss, ignored)
            tensors, masks = choice.inputs.of(calls, self.recorder)
            layers, like = choice.inputs.layers, None if tensors else self.zero()

            def pooled(layers: Sequence[Layer], all_reduce: AllReduce | None) -> tuple[Tensor, ...]:
                pool, factor = weighting.pool(choice, layers, scheduled)
                return pooled_penalty(pool, tensors, masks, factor, all_reduce, self.options.backend, like)

            def report() -> tuple[dict[Layer, int], list[Layer]]:
                return choice.row_counts(calls), self.table.candidates()

            if is_synced:
                value, shortfall, sums = self._rank_sum(
                    pooled, layers, choice.plan.sources, report, self.zero()
                )
                layers = self._rank_sum.order
            elif layers:
                value, shortfall, sums = pooled(layers, None)
            must_measure = weighting.advance()
            if not layers:
                return self.zero()
            # Only the first batch is judged, so that a short last one is never an error.
            if not self._batch_size_checked and self.has_real_batches:
                rows = self._rank_sum.total_rows if is_synced else choice.row_counts(calls)
                _check_batch_size(rows)
                self._batch_size_checked = bool(rows)
            self.shortfall, self._has_penalized = shortfall, True
            if must_measure and value.requires_grad:
                weighting.measure(value, Health(layers, shortfall, sums), choice, calls)
            return value

    def mark_constant(self, penalty: Tensor) -> None:
        """Call before watched code uses a penalty, or a loss would seem to reach layers through it."""
        tape = self.tracer.watcher.tape
        tape.tag(penalty, tape.constant())

    def update_strength(self, step: int) -> None:
        """Takes in the last step's measurements before the next penalty would, for a checkpoint to hold."""
        self._weighting.update(step, self.is_synced)

    def first_waiting(self, loss: Tensor) -> str | None:
        """Uses up the calls as `penalty` would, and names the first layer that it would have penalized."""
        layers = self._take(loss, ())[0].inputs.layers
        return layers[0].label if layers else None

    def check_none_missed(self) -> None:
        """Call after a penalty, if only the modules' `forward` methods were watched."""
        if self._chooser.last is not None and (missed := self._chooser.last.plan.missed):
            raise RuntimeError(
                f"The activations after {', '.join(sorted(tap.name for tap in missed))} ran outside any "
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
            is_frozen = any(row.skipped == FROZEN for row in self.table.rows.values())
            advice = " With LoRA, add the frozen feed-forward layers to its target modules." * is_frozen
            warnings.warn(
                f"This step penalized no layer, for the reasons below.{advice}\n{self.table}", stacklevel=3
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
        own = {"format_version": FORMAT_VERSION, "batch_size_checked": self._batch_size_checked}
        return own | self._weighting.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_format(state)
        self._batch_size_checked = state["batch_size_checked"]
        if state["format_version"] > 1:  # after version 1, the task is measured as in a new run
            self._weighting.load_state_dict(state)

    def _take(self, loss: Tensor | None, ignored: Collection[Tap]) -> tuple[Choice, list[Call]]:
        if self.options.mask is not None and not self._has_batch:
            raise RuntimeError(
                "The `mask` option needs the batch: call set_batch(batch) before the forward pass."
            )
        choice, calls = self._chooser.take(loss, ignored)
        self._has_run |= bool(calls)
        for position in choice.unused:  # so that later steps copy their inputs only if they must
            self.recorder.was_overwritten(calls[position].kept)
        return choice, calls


def check_format(state: Mapping[str, Any]) -> None:
    check_format_version("the evidence regularizer", state.get("format_version"), FORMAT_VERSION)


def _check_batch_size(rows: Mapping[Layer, int]) -> None:
    for layer, count in rows.items():
        if 0 < count < layer.rule.threshold * (1 + layer.rule.two_sided):
            raise ValueError(
                f"No batch can meet threshold={layer.rule.threshold:g}: {layer.label} sees {count} rows, and "
                "each gives at most 1 to one side. Lower it, or use threshold_fraction."
            )
