"""Tells weights that have learned something from weights that an initialiser drew.

A good fit shows it, but there is none under a fresh head or on a new task. The weights show it too: an
initialiser draws neurons independently, and leaves biases equal or as the layer's constructor drew them.
Training and loading break these patterns. Where a pattern is unfamiliar, the layer counts as learned.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ebr_lightning._core.isolation import awaits_first_call
from ebr_lightning._core.private import version_of
from ebr_lightning.centering.limit import HyperplaneLayer

# A pattern counts when an initialiser would give it less often than this.
_CHANCE = 1e-6
# The same for biases that were written to, which must match more closely to count as new.
_CHANCE_IF_WRITTEN = 1e-3
# A corner of a large layer says as much as all of it.
_MAX_NEURONS, _MAX_INPUTS = 256, 2048
# Fewer weights than this may all stay inside PyTorch's bounds by luck.
_ENOUGH_TO_STAY_INSIDE = 256
# Fewer than this, trained until nothing is left of their start, may still show no correlation.
_ENOUGH_TO_CORRELATE = 1000
# In the units of `_Values`, the sizes at which training leaves PyTorch's weights and biases looking alike.
_TRAINED_SCALE = (0.5, 2.0)
# On fewer rows, a fresh network may match its targets by luck.
_ENOUGH_ROWS = 32


class Writes(NamedTuple):
    """How often a layer's parameters had been written to when it held `bias`. Its constructor writes once."""

    bias: Tensor
    to_bias: int
    to_weight: int

    @classmethod
    def of(cls, layer: HyperplaneLayer, earlier: "Writes | None" = None) -> "Writes":
        """If the biases are still those of `earlier`, the writes since then changed nothing."""
        if layer.bias is None or (len(layer.bias) == 1 and layer.bias.any()):
            return cls(torch.empty(0), 0, 0)  # one bias shows no pattern, unless it is 0
        if earlier is not None and torch.equal(layer.bias, earlier.bias.to(layer.bias)):
            return earlier
        return cls(layer.bias.detach().clone(), version_of(layer.bias), version_of(layer.weight))


def note_writes(model: nn.Module, earlier: Mapping[nn.Module, Writes]) -> dict[nn.Module, Writes]:
    """For a caller that is about to let something write the same values to the parameters again."""
    layers = [each for each in model.modules() if isinstance(each, HyperplaneLayer)]
    return {each: Writes.of(each, earlier.get(each)) for each in layers if not awaits_first_call(each)}


class _Values(NamedTuple):
    """A layer's parameters, in units in which PyTorch's own initialiser is uniform from -1 to 1."""

    weight: Tensor
    bias: Tensor
    rounding: float
    writes: Writes

    @classmethod
    def of(cls, layer: HyperplaneLayer, earlier: Writes | None) -> "_Values":
        matrix, writes = layer.weight.detach().flatten(1), Writes.of(layer, earlier)
        unit, rounding = math.sqrt(matrix.shape[1]), max(torch.finfo(matrix.dtype).eps, 1e-6)
        corner = matrix[:_MAX_NEURONS, :_MAX_INPUTS]
        return cls(corner.cpu().double() * unit, writes.bias.cpu().double() * unit, rounding, writes)

    def has_equal_biases(self) -> bool:
        return len(self.bias) > 0 and bool(self.bias.std(correction=0) <= 1e-4 * self.weight.abs().max())

    def is_untouched(self, trusts_bounds: bool) -> bool:
        """One optimizer step makes equal biases differ, and pushes some default weights out of bounds."""
        if self.has_equal_biases():
            return True
        is_inside = _is_uniform(self.weight.abs() / (1 + self.rounding))
        return is_inside and (trusts_bounds or self.writes.to_bias <= 1)


def count_learned(layers: Sequence[HyperplaneLayer], noted: Mapping[nn.Module, Writes]) -> int:
    """How many of `layers`, in the order in which they run, must stay as they are.

    A layer that has learned relies on all before it. Those after it are new only if no step has touched them,
    like a fresh head on a pretrained backbone.
    """
    values = [_Values.of(layer, noted.get(layer)) for layer in layers]
    is_correlated = [_are_correlated([each]) for each in values]

    def in_doubt(trusts_bounds: bool) -> list[int]:
        return [
            at for at, each in enumerate(values) if is_correlated[at] or not each.is_untouched(trusts_bounds)
        ]

    doubted = [values[at] for at in in_doubt(_size(values) >= _ENOUGH_TO_STAY_INSIDE)]
    if not doubted or not (any(is_correlated) or _show_training(doubted)):
        return 0
    count = in_doubt(trusts_bounds=False)[-1] + 1
    return count if _size(values[count:]) >= _ENOUGH_TO_STAY_INSIDE else len(layers)


def predicts(outputs: object, targets: object) -> bool:
    """Whether the outputs are far better than the best constant, as no fresh network's are."""
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor) and outputs.ndim and targets.ndim):
        return False
    outputs, targets = outputs.float(), targets.to(outputs.device)
    if targets.numel() == outputs.numel() and len(targets) >= _ENOUGH_ROWS:
        values = targets.float().reshape(len(targets), -1)
        return bool(F.mse_loss(outputs.reshape(values.shape), values) < values.var(0).mean() / 2)
    if targets.is_floating_point() or targets.shape != outputs.shape[:-1] or targets.numel() < _ENOUGH_ROWS:
        return False
    most_common = targets.unique(return_counts=True)[1].max()
    errors, constant_errors = (outputs.argmax(-1) != targets).sum(), targets.numel() - most_common
    return bool(constant_errors >= _ENOUGH_ROWS // 2 and errors < constant_errors / 4)


def _show_training(layers: Sequence[_Values]) -> bool:
    """For layers that PyTorch's default does not explain: whether no other initialiser does either."""
    has_drawn_biases = _has_own_biases(layers) or _has_redrawn_biases(layers)
    return not has_drawn_biases or _are_correlated(layers) or _has_drifted(layers)


def _are_correlated(layers: Sequence[_Values]) -> bool:
    """Schott's test of independence, on the cosines between each layer's rows or columns."""
    chi_squared, degrees = 0.0, 0
    for layer in layers:
        rows = layer.weight if len(layer.weight) <= layer.weight.shape[1] else layer.weight.T
        rows = F.normalize(rows - rows.median(), dim=1)
        chi_squared += rows.shape[1] * (rows @ rows.T).triu(1).square().sum().item()
        degrees += math.comb(len(rows), 2)
    return _is_too_large(chi_squared, degrees)


def _has_drifted(layers: Sequence[_Values]) -> bool:
    """Whether "PyTorch's weights, moved a little" explains them better than a draw at some other scale."""
    log_odds = []
    for layer in layers:
        sizes = layer.weight.abs().flatten()
        blurs = sizes.new_tensor([[0.003], [0.01], [0.03], [0.1], [0.2]])
        densities = torch.special.ndtr((1 - sizes) / blurs) - torch.special.ndtr((-1 - sizes) / blurs)
        drifted = densities.log().sum(1).max()
        uniform = -sizes.max().log()
        normal = -0.5 * (math.pi * math.e / 2 * sizes.square().mean()).log()
        # The other draws get to fit their scale, and pay for that as a parameter does in Schwarz's criterion.
        log_odds.append((drifted - len(sizes) * max(uniform, normal)).item() + math.log(len(sizes)))
    return sum(log_odds) > 0 or max(log_odds) > -2 * math.log(_CHANCE)


def _has_own_biases(layers: Sequence[_Values]) -> bool:
    """Whether the biases are the constructor's. A copied model forgets its writes, so values count too."""
    shares = torch.cat([each.bias.abs() / (1 + each.rounding) for each in layers])
    return all(each.writes.to_bias <= 1 for each in layers) and _is_uniform(shares)


def _has_redrawn_biases(layers: Sequence[_Values]) -> bool:
    """Whether the biases were drawn in the same way as their weights, as by a loop over all parameters."""
    scale = torch.cat([each.weight.flatten() for each in layers]).square().mean().sqrt()
    is_written_once = all(each.writes.to_bias == each.writes.to_weight <= 2 for each in layers)
    if (
        _size(layers) < _ENOUGH_TO_CORRELATE
        or not is_written_once
        or _TRAINED_SCALE[0] < scale < _TRAINED_SCALE[1]
    ):
        return False
    ranks = []
    for layer in layers:
        sizes = layer.weight.abs().flatten().sort().values
        ranks.append((torch.searchsorted(sizes, layer.bias.abs()) + 0.5) / (len(sizes) + 1))
    return _is_uniform(torch.cat(ranks), _CHANCE_IF_WRITTEN)


def _size(layers: Sequence[_Values]) -> int:
    return sum(each.weight.numel() for each in layers)


def _is_uniform(shares: Tensor, chance: float = _CHANCE) -> bool:
    """Whether they lie from 0 to 1 and crowd at neither end, by Fisher's method."""
    if (shares > 1).any():
        return False
    # In half precision a draw may round to an end.
    logs = [each.clamp_min(1e-4).log().sum().item() for each in (shares, 1 - shares)]
    return not any(_is_too_large(-2 * each, 2 * shares.numel(), chance) for each in logs)


def _is_too_large(chi_squared: float, degrees: float, chance: float = _CHANCE) -> bool:
    halves = torch.tensor([degrees / 2, chi_squared / 2], dtype=torch.float64, device="cpu")
    return degrees > 0 and bool(torch.special.gammaincc(*halves) < chance)
