"""`EvidenceRegularizer`: the penalty of a whole model, in plain PyTorch."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Self, Unpack

import torch
from torch import Tensor, nn

from ebr_lightning.options import OptionKeywords, Options, combined, lists_options
from ebr_lightning.regularizer.engine import Engine


@lists_options
class EvidenceRegularizer:
    """Watches a model's training passes and gives their penalty. Attached from the start; a context manager.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
        >>> with EvidenceRegularizer(model) as regularizer:
        ...     loss = model(torch.randn(32, 4)).square().mean() + regularizer.penalty()
        ...     loss.backward()

    Args:
        model: Any module. Passes in eval mode or without gradients are left alone.
        options: Some or all of the keyword arguments below, as one object.
    """

    def __init__(
        self, model: nn.Module, options: Options | None = None, **keywords: Unpack[OptionKeywords]
    ) -> None:
        self._model = model
        self._engine = Engine(model, combined(options, keywords), scoped=False)
        self._next_step = 0
        self.__enter__()

    def __enter__(self) -> Self:
        self._engine.attach()
        self._is_attached = True
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def detach(self) -> None:
        """Leaves the model as it was found. A `with` block attaches again."""
        self._is_attached = False
        self._engine.tracer.detach()
        self._engine.end_step()

    def watching(self) -> AbstractContextManager[None]:
        """A context in which functional activations outside any `forward`, as in `encode`, count too."""
        return self._engine.tracer.watching()

    def set_batch(self, batch: Any) -> None:
        """Applies the batch's mask to the passes up to the next `penalty`. Call it before them."""
        self._engine.set_batch(batch)

    @torch.compiler.disable
    def penalty(self, loss: Tensor | None = None, *, step: int | None = None) -> Tensor:
        """The penalty of this thread's passes since the last call. With `sync_ranks`, all ranks call it.

        Args:
            loss: If given, only the activations that this loss depends on are penalized.
            step: The optimizer step. The `schedule` option needs it. `every_n_steps` counts calls without it.
        """
        engine = self._engine
        try:
            if engine.options.every_n_steps > 1 and not self._advance(step):
                return engine.zero()
            tape = engine.tracer.watcher.tape
            engine.recorder.drop_freed_passes(tape)
            if not tape.calls and not self._model.training and not engine.is_synced:
                raise RuntimeError(
                    "The model is in eval mode, which is never regularized. Call model.train() first."
                )
            value = engine.penalty(step, loss)
            engine.check_none_missed()
            engine.check_step(must_run=True)
            return value
        finally:
            engine.end_step()

    @property
    def shortfall(self) -> Tensor | None:
        """The share of the threshold that a neuron's emptier side lacked in the last `penalty`, on average.

        Unlike the softmin penalty it is never negative, and 0 means that every neuron has enough evidence.
        """
        return self._engine.shortfall

    @property
    def strength(self) -> float | None:
        """The strength in effect in the last `penalty`, on average over its layers."""
        return self._engine.strength

    def summary(self) -> str:
        """A table of the activations seen so far, with each one's settings or why it is skipped."""
        return str(self._engine.table)

    def state_dict(self) -> dict[str, Any]:
        """Plain data. It holds what the default strength has learned of the task, so store it to resume."""
        return self._engine.state_dict() | {"next_step": self._next_step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._engine.load_state_dict(state)
        self._next_step = state.get("next_step", 0)

    def _advance(self, step: int | None) -> bool:
        """Whether `every_n_steps` picks this step. Also switches watching on or off for the next one."""
        recorder, every = self._engine.recorder, self._engine.options.every_n_steps
        is_counted = step is None
        step = self._next_step if step is None else step
        self._next_step = step + 1
        was_watched, is_due = recorder.is_due, step % every == 0
        # Under gradient accumulation, the caller's next step may be this one again.
        recorder.is_due = self._next_step % every == 0 or (is_due and not is_counted)
        # Taps come off between turns, but stay on for a penalized step's backward pass, which may recompute.
        if recorder.is_due and not was_watched and self._is_attached:
            self._engine.attach()
        elif not (recorder.is_due or is_due) and self._engine.tracer.taps[0].is_on:
            self._engine.tracer.detach()
        if is_due and not was_watched:
            raise ValueError(
                f"With every_n_steps, `step` must rise by one at a time, but it jumped to {step}."
            )
        return is_due
