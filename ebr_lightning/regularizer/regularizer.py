"""`EvidenceRegularizer`: the penalty of a whole model, in plain PyTorch."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor, nn

from ebr_lightning._core.graph import graph_of
from ebr_lightning.options import Options
from ebr_lightning.regularizer.engine import Engine


class EvidenceRegularizer:
    """Watches a model's training passes and gives their penalty. Attached from the start; a context manager.

        regularizer = EvidenceRegularizer(model)
        loss = criterion(model(x), y) + regularizer.penalty()

    Args:
        model: Any module. Passes in eval mode or without gradients are left alone.
        **options: See `Options`.
    """

    def __init__(self, model: nn.Module, **options: Any) -> None:
        self._engine = Engine(model, Options(**options), follows_train_mode=True)
        self._engine.attach()

    def __enter__(self) -> Self:
        self._engine.attach()
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def detach(self) -> None:
        """Leaves the model as it was found. A `with` block attaches again."""
        self._engine.tracer.detach()
        self._engine.end_step()

    def watching(self) -> AbstractContextManager[None]:
        """A context in which functional activations outside any `forward`, as in `encode`, count too."""
        return self._engine.tracer.watching_functions()

    def set_batch(self, batch: Any) -> None:
        """Applies the `mask` option to the passes up to the next `penalty`. Call it before them."""
        self._engine.set_batch(batch)

    @torch.compiler.disable
    def penalty(self, loss: Tensor | None = None, *, step: int | None = None) -> Tensor:
        """The penalty of all passes since the last call. With `sync_ranks`, every rank must call it.

        Args:
            loss: If given, only the activations that this loss depends on are penalized.
            step: The optimizer step. The `schedule` option needs it.
        """
        try:
            return self._engine.penalty(step, None if loss is None else graph_of(loss))
        finally:
            self._engine.end_step()

    @property
    def shortfall(self) -> Tensor | None:
        """The share of the threshold that a neuron's emptier side lacked in the last `penalty`, on average.

        Unlike the softmin penalty it is never negative, and 0 means that every neuron has enough evidence.
        """
        return self._engine.shortfall

    def summary(self) -> str:
        """A table of the activations seen so far, with each one's settings or why it is skipped."""
        return self._engine.catalogue.summary()

    def state_dict(self) -> dict[str, Any]:
        """Keeps a run that resumes at a short batch from taking it for too small a batch size."""
        return self._engine.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._engine.load_state_dict(state)
