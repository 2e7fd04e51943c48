"""Which axes of a tensor hold the neurons, and how operations move them.

Axes count from the end, so broadcasting leaves them alone. A stacked ensemble or split heads have several.
A tensor that has none carries the reason in their place.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from ebr_lightning._core.private import Convolution, NormBase

Axes = tuple[int, ...] | str

LAST = (-1,)
NO_WEIGHTS = "its weights are frozen, or it has none"
MIXED = "its neurons were summed, or mixed with its rows, before the activation"
SCORES = "it acts on scores between positions, and not on neurons"
CHOSEN = "its input was sorted or picked by value, so a column is no one neuron"
PACKED = "its experts share one weight, and their rows cannot be told apart"
GENERATED = "its weights are computed from the batch"
UNTRACED = "its neuron axis was lost in code that cannot be watched"


def of_module(module: nn.Module, output: Tensor, before: Axes) -> Axes:
    """For a module whose operations are not followed. `before` are the axes of its input."""
    if isinstance(module, nn.Linear) or output.ndim <= 2:
        return LAST
    if isinstance(module, Convolution):
        return (-1 - len(module.kernel_size),)
    if isinstance(module, NormBase | nn.GroupNorm):
        return (1 - output.ndim,)
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return LAST if isinstance(before, str) else before
    weight = getattr(module, "weight", None)
    return (1 - output.ndim,) if isinstance(weight, Tensor) and weight.ndim == output.ndim > 3 else LAST


def of_product(name: str, args: tuple, factors: Sequence[Tensor], weight: Tensor, output: Tensor) -> Axes:
    """For a function that multiplies the batch by `weight`, one of its `factors`."""
    if "conv" in name:
        return (1 - weight.ndim,)
    if name == "einsum":
        inputs, result = _subscripts(args[0])
        own = next((letters for letters, each in zip(inputs, factors, strict=False) if each is weight), "")
        return _lettered(set(own), result, output)
    if name in ("matmul", "mm", "bmm", "addmm", "baddbmm"):
        stacked = [dim for dim in range(-weight.ndim, -2) if weight.shape[dim] > 1]
        is_right = weight is factors[-1] or factors[-1].ndim == 1
        return (*stacked, -1 if is_right else -2) if weight.ndim > 1 else MIXED
    if name == "tensordot" and weight is not factors[-1]:
        return MIXED
    return LAST if weight.ndim <= 2 or name == "bilinear" else PACKED


def of_contraction(name: str, args: tuple, position: int, axes: tuple[int, ...], output: Tensor) -> Axes:
    """For a product with no weights, such as `adjacency @ z`. `axes` are the `position`-th factor's."""
    if name == "einsum":
        inputs, result = _subscripts(args[0])
        own = inputs[position].rpartition(".")[2] if position < len(inputs) else ""
        letters = {own[dim] if -dim <= len(own) else "?" for dim in axes}
        return _lettered(letters, result, output) if letters <= set(result) else SCORES
    return SCORES if (-2 if position else -1) in axes or -min(axes) > output.ndim else axes


def broadcast(x: Tensor, axes: tuple[int, ...], output: Tensor) -> Axes:
    """For an operation that leaves axes where they are, as most do."""
    return axes if output.ndim >= x.ndim else MIXED


def viewed(x: Tensor, axes: tuple[int, ...], output: Tensor) -> Axes:
    """For a transpose, slice or the like. A view keeps the neurons' stride, whatever the sizes are."""
    strides, found = output.stride(), []
    for axis in axes:
        is_single = x.shape[axis] == 1
        dims = [dim for dim in range(-output.ndim, 0) if strides[dim] == x.stride(axis)]
        found += [dim for dim in dims if (output.shape[dim] == 1) == is_single][-1:]
    return tuple(sorted(found)) if found else broadcast(x, axes, output)


def reshaped(x: Tensor, axes: tuple[int, ...], output: Tensor) -> Axes:
    """The neurons keep their axes if the reshape splits or joins them only among themselves."""
    shape, new = x.shape, output.shape
    if axes == LAST and new[-1:] == shape[-1:]:
        return LAST
    # An axis spans the flat indices from the product of the later sizes up to that times its own.
    spans: list[list[int]] = []
    for axis in reversed(axes):
        start, end = _span(shape, axis)
        if spans and spans[-1][1] == start:
            spans[-1][1] = end
        else:
            spans.append([start, end])
    found = [
        dim
        for dim in range(-len(new), 0)
        if new[dim] > 1 and any(a <= _span(new, dim)[0] and _span(new, dim)[1] <= b for a, b in spans)
    ]
    return tuple(found) if found and width(new, found) == width(shape, axes) else MIXED


def reduced(x: Tensor, axes: tuple[int, ...], dims: object, output: Tensor) -> Axes:
    """For a sum or the like over `dims`."""
    if dims is None or not x.ndim:
        return MIXED
    gone = [dim % x.ndim - x.ndim for dim in (dims if isinstance(dims, Sequence) else [dims])]  # type: ignore[operator]
    kept = [axis for axis in axes if axis not in gone]
    if output.ndim < x.ndim:
        kept = [axis + sum(dim > axis for dim in gone) for axis in kept]
    return tuple(kept) if kept and -min(kept) <= output.ndim else MIXED


def stacked(axes: tuple[int, ...], dim: int, output: Tensor) -> Axes:
    return tuple(axis - (axis <= dim % output.ndim - output.ndim) for axis in axes)


def width(shape: Sequence[int], axes: Iterable[int]) -> int:
    return math.prod(shape[axis] for axis in axes)


def with_one_axis(z: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, int]:
    """`z` with all its neurons along one axis, and that axis."""
    if len(axes) == 1:
        return z, z.ndim + axes[0]
    return z.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes)), z.ndim - len(axes)


def has_strides(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _span(shape: Sequence[int], axis: int) -> tuple[int, int]:
    start = math.prod(shape[len(shape) + axis + 1 :])
    return start, start * shape[axis]


def _subscripts(equation: object) -> tuple[list[str], str]:
    """The letters of each operand of an einsum, and of its result."""
    inputs, arrow, result = (equation if isinstance(equation, str) else "").replace(" ", "").partition("->")
    once = sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1)
    return inputs.split(","), result if arrow else "..." * ("." in inputs) + "".join(once)


def _lettered(letters: set[str], result: str, output: Tensor) -> Axes:
    before, _, after = result.rpartition("...")
    dims = [*range(-output.ndim, len(before) - output.ndim), *range(-len(after), 0)]
    return tuple(dim for dim, letter in zip(dims, before + after, strict=True) if letter in letters) or MIXED
