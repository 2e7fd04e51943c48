"""The penalty of a stack of nets, in which each net gets the gradient that it would get alone."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ebr_lightning import evidence_penalty, evidence_sums, options
from ebr_lightning.regularizer import strength
from ebr_lightning.regularizer.measurement import OnGradient
from ebr_lightning.regularizer.strength import TaskScale
from ebr_lightning.regularizer.table import Layer


def default_constants() -> dict[str, float]:
    """The numbers that decide what `EBRCallback()` does."""
    found = vars(options) | vars(strength)
    return {name: value for name, value in found.items() if name.isupper() and isinstance(value, float | int)}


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

    def __call__(self, pre_activations: Sequence[Tensor], last_activation: Tensor) -> Tensor:
        widths = [z.shape[self.neuron_dim] // len(self.scales) for z in pre_activations]
        # In a plain chain, every layer goes by what was measured at the last one.
        last = Layer("last", "", widths[-1], rule=None, follows_task=True, is_bounded=self.is_bounded)
        for scale in self.scales:
            if scale.has_news:
                scale.update(is_synced=False)
        factors = {width: self._factors(last._replace(width=width), len(widths)) for width in set(widths)}
        total = 0
        for z, width in zip(pre_activations, widths, strict=True):
            default = options.default_strength(self.is_bounded, width, len(widths))
            total = total + scaled_penalty(
                z, factors[width], self.neuron_dim, strength=default, **self.settings
            )
        is_due = [scale.advance() for scale in self.scales]
        for net, shortfall in enumerate(self._shortfalls(pre_activations) if any(is_due) else ()):
            listener = self.scales[net].measure(total, shortfall, {last: frozenset()}).listener(last, call=0)
            last_activation.register_hook(functools.partial(self._report, listener, net))
        return total

    def _factors(self, layer: Layer, depth: int) -> Tensor:
        return torch.tensor([scale.factor(layer, depth) for scale in self.scales], dtype=torch.float64)

    @torch.no_grad()
    def _shortfalls(self, pre_activations: Sequence[Tensor]) -> Tensor:
        """For each net, the mean share of the threshold that a neuron's weaker side lacks."""
        rule, shares = options.Settings(**self.settings).rule(radial=False), []
        for z in pre_activations:
            required = rule.threshold + rule.threshold_fraction * z.numel() / z.shape[self.neuron_dim]
            weaker = torch.minimum(*evidence_sums(z, self.neuron_dim))
            shares.append((1 - weaker / required).relu().view(len(self.scales), -1))
        return torch.cat(shares, 1).mean(1)

    def _report(self, listener: OnGradient, net: int, gradient: Tensor) -> None:
        listener(gradient.chunk(len(self.scales), self.neuron_dim)[net].abs().sum())
