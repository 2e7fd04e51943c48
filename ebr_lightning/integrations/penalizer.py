"""Adds the penalty to a loss that is on its way to `backward`. Every integration drives one of these."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn

from ebr_lightning._core.isolation import unwrapped
from ebr_lightning.options import Options
from ebr_lightning.regularizer.engine import Engine
from ebr_lightning.tracing import Tap

_LOGGED = "ebr/penalty", "ebr/shortfall", "ebr/strength"


class Penalizer:
    """An `Engine`, and running means of what it logs. See `Engine` for `scoped`."""

    def __init__(self, model: nn.Module, options: Options, scoped: bool) -> None:
        self.engine = Engine(unwrapped(model), options, scoped)
        self._sums: dict[str, Any] = {}
        self._count = 0

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """A context in which the model's passes are recorded. Afterwards the model is as it was found."""
        try:
            self.engine.attach()
            yield
        finally:
            self.engine.tracer.detach()
            self.engine.end_step()

    def is_due(self, step: int) -> bool:
        return step % self.engine.options.every_n_steps == 0

    def added_to(
        self, loss: Tensor, weight: float | Tensor, step: int, ignored: Collection[Tap] = ()
    ) -> Tensor:
        """`loss` plus the penalty of the layers that it depends on, or `loss` itself if there are none.

        Args:
            weight: The factor that the loop has already put on the loss.
            ignored: Layers that the loss passes through but does not train.
        """
        penalty = self.engine.penalty(step, loss, ignored)
        if not penalty.requires_grad or self.engine.shortfall is None:
            return loss
        # The values are summed as tensors, so that only `pop_logs` has to wait for the GPU.
        values = penalty.detach(), self.engine.shortfall, self.engine.strength or 0.0
        for name, value in zip(_LOGGED, values, strict=True):
            self._sums[name] = self._sums.get(name, 0) + value
        self._count += 1
        return loss + weight * penalty

    def pop_logs(self) -> dict[str, float]:
        """The means over the penalties since the last call."""
        sums, count, self._sums, self._count = self._sums, self._count, {}, 0
        return {name: float(total) / count for name, total in sums.items()}
