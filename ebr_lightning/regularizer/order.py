"""How a step's penalized layers follow one another. The default strength depends on that."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ebr_lightning.regularizer.table import Layer
from ebr_lightning.tracing import Plan
from ebr_lightning.tracing.tape import Op, Weights


class Order(NamedTuple):
    later: Mapping[Layer, frozenset[Layer]]
    """For each layer, those that are computed from its last call."""
    depths: Mapping[Layer, int]
    """For each layer, the most penalized calls on any path through it. It is 0 for any other layer."""
    exits: frozenset[Layer]
    """The layers that are the last before one of the model's heads."""


def order_of(plan: Plan, layers: Mapping[int, Layer]) -> Order:
    """`layers` holds the layer of each penalized call, by the index of the call's entry."""
    later = _later(plan, layers)
    return Order(later, _depths(plan, layers), _exits(plan, layers, later))


def _later(plan: Plan, layers: Mapping[int, Layer]) -> dict[Layer, frozenset[Layer]]:
    following: dict[int, frozenset[Layer]] = defaultdict(frozenset)
    later: dict[Layer, frozenset[Layer]] = {}
    for at in reversed(range(len(plan.entries))):
        own = following.pop(at, frozenset())
        if at in layers:
            later.setdefault(layers[at], own)
            own |= {layers[at]}
        for parent in plan.differentiable_parents(at):
            following[parent] = following[parent] | own if following[parent] else own
    return later


def _depths(plan: Plan, layers: Mapping[int, Layer]) -> Counter[Layer]:
    calls_after: Counter[int] = Counter()
    for at in reversed(range(len(plan.entries))):
        for parent in plan.differentiable_parents(at):
            calls_after[parent] = max(calls_after[parent], calls_after[at] + (at in layers))
    calls_up_to: list[int] = []
    depths: Counter[Layer] = Counter()
    for at in range(len(plan.entries)):
        before = max((calls_up_to[parent] for parent in plan.differentiable_parents(at)), default=0)
        calls_up_to.append(before + (at in layers))
        if at in layers:
            depths[layers[at]] = max(depths[layers[at]], calls_up_to[at] + calls_after[at])
    return depths


def _exits(
    plan: Plan, layers: Mapping[int, Layer], later: Mapping[Layer, frozenset[Layer]]
) -> frozenset[Layer]:
    """A head is a product with weights that no other such product follows."""
    heads_after: dict[int, frozenset[int]] = defaultdict(frozenset)
    for at, (step, _) in reversed(list(enumerate(plan.entries))):
        is_product = isinstance(step, Weights) and step.role is Op.PRODUCT
        for parent in plan.differentiable_parents(at):
            heads_after[parent] |= heads_after[at] or frozenset([at] * is_product)
    heads = {layer: heads_after[at] for at, layer in sorted(layers.items())}  # of each layer's last call
    return frozenset(layer for layer, own in heads.items() if own.difference(*map(heads.get, later[layer])))  # type: ignore[arg-type]
