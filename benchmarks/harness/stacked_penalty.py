"""The penalty of a stack of nets, in which each net gets the gradient that it would get alone."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ebr_kernels import Squash, signed_sums
from ebr_lightning import evidence_penalty, options
from ebr_lightning.regularizer import strength
from ebr_lightning.regularizer.measurement import Health, OnGradient
from ebr_lightning.regularizer.order import Order
from ebr_lightning.regularizer.strength import TaskScale
from ebr_lightning.regularizer.table import Layer


def default_constants() -> dict[str, object]:
    """The numbers that decide what `EBRCallback()` does."""
    found = vars(options) | vars(strength)
    return {
        name: value
        for name, value in found.items()
        if name.isupper() and isinstance(value, float | int | strength.Regime)
    }


def scaled_penalty(z: Tensor, factors: Tensor, neuron_dim: int, **settings: Any) -> Tensor:
    """`evidence_penalty`, with its gradient multiplied by each net's factor."""
    column = factors.repeat_interleave(z.shape[neuron_dim] // len(factors))
    # The value stays `z`, and the gradient reaches `z` through the weight.
    scaled = z.detach().lerp(z, column.to(z).view(-1, *[1] * (z.ndim - 1 - neuron_dim)))
    return evidence_penalty(scaled, neuron_dim=neuron_dim, **settings)


class DefaultPenalties:
    """`EBRCallback()` would take a stack for one wide net. This gives each net its own default strength."""

    def __init__(self, nets: int, is_bounded: bool, neuron_dim: int, **settings: Any) -> None:
        self.scales = [TaskScale() for _ in range(nets)]
        self.is_bounded, self.neuron_dim, self.settings = is_bounded, neuron_dim, settings
        self.rule = options.Settings(**settings).rule(radial=False)

    def __call__(self, pre_activations: Sequence[Tensor], last_activation: Tensor) -> Tensor:
        nets, depth = len(self.scales), len(pre_activations)
        layers = [
            Layer(str(at), "", z.shape[self.neuron_dim] // nets, self.rule, True, self.is_bounded)
            for at, z in enumerate(pre_activations)
        ]
        for scale in self.scales:
            if scale.has_news:
                scale.update(is_synced=False)
        total = 0
        for z, layer in zip(pre_activations, layers, strict=True):
            factors = torch.tensor([scale.factor(layer, depth) for scale in self.scales], dtype=torch.float64)
            total = total + scaled_penalty(
                z, factors, self.neuron_dim, strength=layer.strength_at(depth), **self.settings
            )
        is_due = [scale.advance() for scale in self.scales]
        if any(is_due):
            later = {layer: frozenset(layers[at + 1 :]) for at, layer in enumerate(layers)}
            order = Order(later, dict.fromkeys(layers, depth), frozenset())
            for net, sums in enumerate(self._sums(pre_activations)):
                health = Health(layers, self._shortfall(sums), sums)
                # In a plain chain, every layer goes by the gradient at the last one.
                listener = self.scales[net].measure(total, health, order).listener(layers[-1], call=0)
                last_activation.register_hook(functools.partial(self._report, listener, net))
        return total

    @torch.no_grad()
    def _sums(self, pre_activations: Sequence[Tensor]) -> Tensor:
        """For each net, its [3, neurons] sums: positive evidence, negative evidence and rows."""
        sums = [signed_sums(z, self.neuron_dim, Squash()) for z in pre_activations]
        return torch.cat([each.unflatten(1, (len(self.scales), -1)) for each in sums], 2).transpose(0, 1)

    def _shortfall(self, sums: Tensor) -> Tensor:
        """The mean share of the threshold that a neuron's weaker side lacks."""
        required = self.rule.threshold + self.rule.threshold_fraction * sums[2]
        return (1 - sums[:2].amin(0) / required).relu().mean()

    def _report(self, listener: OnGradient, net: int, gradient: Tensor) -> None:
        listener(gradient.chunk(len(self.scales), self.neuron_dim)[net].abs().sum())
