"""Measures how large a loss is, from one backward pass, and how healthy the layers were in that step.

The value of a loss says little, as it may hold a constant or cross zero. Its gradient does not have that
problem, so that is what is measured: where it enters the last penalized layers that it reaches, and so before
any penalty has been added to it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ebr_lightning.regularizer.order import Order
from ebr_lightning.regularizer.table import Layer

OnGradient = Callable[[Tensor], None]

# A bounded neuron is lost if its mean evidence on one side is beyond this.
_SATURATED = 0.9


class Health(NamedTuple):
    """What `pooled_penalty` found in a step's layers."""

    layers: Sequence[Layer]
    shortfall: Tensor
    sums: Tensor

    def lost_shares(self) -> dict[Layer, tuple[float, float]]:
        """For each layer, the share of its neurons that are off in every row or saturated, and its rows."""
        positive, negative, rows = self.sums
        table = torch.stack([positive <= 0, torch.maximum(positive, negative) > _SATURATED * rows, rows])
        shares = {}
        for layer, own in zip(self.layers, table.split([each.width for each in self.layers], 1), strict=True):
            off, saturated, count = own.mean(1).tolist()
            # In a batch of a few rows, healthy neurons are off by chance.
            share, chance = saturated if layer.is_bounded else off, 0.5**count
            shares[layer] = (share - chance) / (1 - chance) if share > chance else 0.0, count
        return shares


class Sample(NamedTuple):
    """What one step says of one layer."""

    size: float
    """Of the loss's gradient."""
    shortfall: float
    """The mean over all layers."""
    lost: float
    """See `Health.lost_shares`. It is 0 for a layer that the penalty does not revive."""
    rows: float
    is_bounded: bool
    depth: int


class Measurement:
    """Listens to the backward pass that `penalty` is part of. It holds no graph."""

    def __init__(self, penalty: Tensor, health: Health, order: Order, had_no_task: bool) -> None:
        self._later, self._depths, self._exits = order
        self._had_no_task = had_no_task
        self._health = health._replace(shortfall=health.shortfall.clone(), sums=health.sums.clone())
        self._totals: dict[tuple[Layer, int], Tensor] = {}
        self._weight: Tensor | None = None
        penalty.register_hook(self._note_weight)

    def listener(self, layer: Layer, call: int) -> OnGradient:
        """Takes the summed magnitudes of the gradient of one call's output."""
        return lambda total: self._totals.__setitem__((layer, call), total)

    def reading(self) -> dict[str, Sample] | None:
        """A sample for each layer's label.

        It is empty if no loss took part, and None if backward did not run, or overflowed.
        """
        if self._weight is None:
            return None
        numbers, sums = (self._weight, self._health.shortfall, *self._totals.values()), self._health.sums
        # Each copy to the host waits for the GPU, so all goes in one.
        joined = torch.cat([torch.stack([each.to(sums.device) for each in numbers]), sums.flatten()]).cpu()
        weight, shortfall, *totals = joined[: len(numbers)].tolist()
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
        found, lost = {}, self._health._replace(sums=joined[len(numbers) :].view_as(sums)).lost_shares()
        for layer, later in self._later.items():
            # A last layer counts for those before it, and for any after it that the loss does not reach.
            related = [each for each in last if each == layer or each in later or layer in self._later[each]]
            # The last layers may be in a lightly weighted head, while the main loss enters before them.
            at_exits = [own[each] for each in self._exits if each == layer or each in later]
            size = max([sum(own[each] for each in related), *at_exits])
            (share, rows), depth = lost[layer], self._depths[layer]
            found[layer.label] = Sample(
                size, shortfall, share * layer.rule.revive, rows, layer.is_bounded, depth
            )
        return found

    def _note_weight(self, gradient: Tensor) -> None:
        self._weight = gradient.detach().clone()
