"""Measures how large a loss is, from one backward pass.

The value of a loss says little, as it may hold a constant or cross zero. Its gradient does not have that
problem, so that is what is measured: where it enters the last penalized layers that it reaches, and so before
any penalty has been added to it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from ebr_lightning.regularizer.table import Layer

OnGradient = Callable[[Tensor], None]


class Measurement:
    """Listens to the backward pass that `penalty` is part of. It holds a few numbers, and no graph."""

    def __init__(
        self,
        penalty: Tensor,
        shortfall: Tensor,
        later: Mapping[Layer, frozenset[Layer]],
        exits: Collection[Layer],
        had_no_task: bool,
    ) -> None:
        self._later, self._exits, self._had_no_task = later, exits, had_no_task
        self._shortfall = shortfall.detach().clone()
        self._totals: dict[tuple[Layer, int], Tensor] = {}
        self._weight: Tensor | None = None
        penalty.register_hook(self._note_weight)

    def listener(self, layer: Layer, call: int) -> OnGradient:
        """Takes the summed magnitudes of the gradient of one call's output."""
        return lambda total: self._totals.__setitem__((layer, call), total)

    def reading(self) -> dict[Layer, tuple[float, float]] | None:
        """For each layer, the size of the loss's gradient and the penalty's shortfall.

        It is empty if no loss took part, and None if backward did not run, or overflowed.
        """
        if self._weight is None:
            return None
        tensors = self._weight, self._shortfall, *self._totals.values()
        weight, shortfall, *totals = torch.stack([each.to(self._weight.device) for each in tensors]).tolist()
        if not (weight and all(map(math.isfinite, (weight, shortfall, *totals)))):
            return None
        own: dict[Layer, float] = defaultdict(float)
        for (layer, _), total in zip(self._totals, totals, strict=True):
            # Loss scaling and accumulation multiply the penalty's own gradient as they do the loss's.
            own[layer] += total / abs(weight) / math.sqrt(layer.width)
        reached = {layer for layer, size in own.items() if size}
        # Later layers' penalties send a gradient too, so only a last layer's proves that there was a loss.
        if all(self._later[layer] for layer in own) and (self._had_no_task or not reached):
            return {}
        last = [layer for layer in own if layer in reached and reached.isdisjoint(self._later[layer])]
        found = {}
        for layer, later in self._later.items():
            # A last layer counts for those before it, and for any after it that the loss does not reach.
            related = [each for each in last if each == layer or each in later or layer in self._later[each]]
            # The last layers may be in a lightly weighted head, while the main loss enters before them.
            at_exits = [own[each] for each in self._exits if each == layer or each in later]
            found[layer] = max([sum(own[each] for each in related), *at_exits]), shortfall
        return found

    def _note_weight(self, gradient: Tensor) -> None:
        self._weight = gradient.detach().clone()
