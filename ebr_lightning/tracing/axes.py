"""Which axes of a tensor hold the neurons, and how operations move them.

Axes count from the end, so broadcasting leaves them alone. A stacked ensemble or split heads have several.
A tensor that has none carries the reason in their place.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ebr_lightning._core.private import Convolution, NormBase, tree_leaves

Axes = tuple[int, ...] | str

LAST = (-1,)
NO_WEIGHTS = "its weights are frozen, or it has none"
MIXED = "its neurons were summed, or mixed with its rows, before the activation"
SCORES = "it acts on scores between positions, and not on neurons"
CHOSEN = "its input was sorted or picked by value, so a column is no one neuron"
PACKED = "its experts share one weight, and their rows cannot be told apart"
GENERATED = "its weights are computed from the batch"
UNTRACED = "its neuron axis was lost in code that cannot be watched"
IN_FUNCTION = "it runs inside an autograd function: see register_activation"
IN_TRANSFORM = "it runs inside a torch.func transform"
NO_ROWS = "its input is not a dense batch of floats"


class Applied(NamedTuple):
    """One call of an operation."""

    name: str
    args: tuple
    kwargs: dict[str, Any]
    operands: Sequence[Tensor]
    mask_shape: Sequence[int] | None = None
    """Of the `attention_mask` in effect, if there is one."""

    @property
    def dim(self) -> Any:
        """Its `dim` argument. None stands for all."""
        position = 2 if self.name in ("topk", "kthvalue", "take_along_dim", "norm", "vector_norm") else 1
        default = {"cat": 0, "stack": 0, "topk": -1, "kthvalue": -1, "sort": -1}.get(self.name)
        given = self.args[position] if len(self.args) > position else default
        return self.kwargs.get("dim", self.kwargs.get("axis", default if isinstance(given, bool) else given))

    @property
    def index(self) -> tuple:  # type: ignore[override]
        """Of `x[index]`."""
        return self.args[1] if isinstance(self.args[1], tuple) else (self.args[1],)

    def acts_on(self, x: Tensor, axes: Axes) -> bool:
        """Whether its `dim` is one of these axes of `x`."""
        return not isinstance(axes, str) and (self.dim is None or self.dim % x.ndim - x.ndim in axes)


Move = Callable[[Applied, Tensor, tuple[int, ...], Tensor], Axes]
"""Given a call, an operand, that operand's axes and an output: the output's axes."""


def broadcast(call: Applied, x: Tensor, axes: tuple[int, ...], output: Tensor) -> Axes:
    """Most operations leave axes where they are."""
    return axes if output.ndim >= x.ndim else MIXED


def shuffled(call: Applied, x: Tensor, axes: tuple[int, ...], output: Tensor) -> Axes:
    return MIXED


def viewed(call: Applied, x: Tensor, axes: tuple[int, ...], output: Tensor) -> Axes:
    """A transpose, a slice or the like keeps the neurons' stride, whatever the sizes are."""
    if not has_strides(x):
        return MIXED
    shape, strides, found = output.shape, output.stride(), []
    for axis in axes:
        stride, is_single = x.stride(axis), x.shape[axis] == 1
        dims = range(-len(shape), 0)
        found += [dim for dim in dims if strides[dim] == stride and (shape[dim] == 1) == is_single][-1:]
    return tuple(sorted(found)) if found else broadcast(call, x, axes, output)


def reshaped(call: Applied, x: Tensor, axes: tuple[int, ...], output: Tensor) -> Axes:
    """The neurons keep their axes if the reshape splits or joins them only among themselves."""
    if not has_strides(x):
        return MIXED
    shape, new = x.shape, output.shape
    if axes == LAST and new and new[-1] == shape[-1]:
        return LAST
    # An axis spans the flat indices from the product of the later sizes up to that times its own.
    spans: list[list[int]] = []
    for axis in reversed(axes):
        start = math.prod(shape[len(shape) + axis + 1 :])
        if not spans or spans[-1][1] != start:
            spans.append([start, start])
        spans[-1][1] = start * shape[axis]
    found, start = [], 1
    for dim in range(-1, -len(new) - 1, -1):
        end = start * new[dim]
        found += [dim for low, high in spans if low <= start < end <= high]
        start = end
    return tuple(reversed(found)) if found and width(new, found) == width(shape, axes) else MIXED


def reduced(call: Applied, x: Tensor, axes: tuple[int, ...], output: Tensor) -> Axes:
    if len(call.operands) > 1:  # torch.max of two tensors is elementwise
        return axes
    dims = call.dim
    if dims is None:
        return MIXED
    gone = [dim % x.ndim - x.ndim for dim in (dims if isinstance(dims, Sequence) else [dims])]
    kept = [axis for axis in axes if axis not in gone]
    if output.ndim < x.ndim:
        kept = [axis + sum(dim > axis for dim in gone) for axis in kept]
    return tuple(kept) if kept and -min(kept) <= output.ndim else MIXED


def transformed(call: Applied, x: Tensor, axes: tuple[int, ...], output: Tensor) -> Axes:
    """A Fourier transform turns its axes into positions."""
    given = call.kwargs.get("dim", call.args[2] if len(call.args) > 2 else None)
    count = {"2": 2, "n": len(call.kwargs.get("s") or x.shape)}.get(call.name[-1], 1)
    dims = range(-count, 0) if given is None else given if isinstance(given, Sequence) else [given]
    return tuple(axis for axis in axes if axis + x.ndim not in [dim % x.ndim for dim in dims]) or MIXED


def stacked(call: Applied, x: Tensor, axes: tuple[int, ...], output: Tensor) -> Axes:
    return tuple(axis - (axis <= call.dim % output.ndim - output.ndim) for axis in axes)


def picked(call: Applied, x: Tensor, axes: tuple[int, ...], output: Tensor) -> Axes:
    is_flat = call.name in ("masked_select", "take") or output.ndim != x.ndim
    return CHOSEN if is_flat or call.acts_on(x, axes) else axes


def indexed(call: Applied, x: Tensor, axes: tuple[int, ...], output: Tensor) -> Axes:
    """Indexing by tensors keeps the axes after all that it names, or else those before all that it names."""
    index = call.index
    if not any(isinstance(each, Tensor | list) for each in index):
        return viewed(call, x, axes, output)
    while index[-1] is Ellipsis or _is_whole(index[-1]):
        index = index[:-1]
    named = sum(each.ndim if getattr(each, "dtype", 0) is torch.bool else each is not None for each in index)
    if not any(each is Ellipsis for each in index) and x.ndim + axes[0] >= named:
        return axes
    leading = next(at for at, each in enumerate(index) if not _is_whole(each))
    return tuple(axis + x.ndim - output.ndim for axis in axes) if x.ndim + axes[-1] < leading else CHOSEN


def contracted(call: Applied, x: Tensor, axes: tuple[int, ...], output: Tensor) -> Axes:
    """A product with no weights, such as `adjacency @ z`, keeps the axes that it does not sum over."""
    factors = call.operands[call.name in ("addmm", "baddbmm") :]
    position = next((at for at, each in enumerate(factors) if each is x), None)
    if position is None:
        return axes
    if call.name == "einsum":
        own, result = _letters_of(call, x)
        letters = {own[dim] if -dim <= len(own.rpartition(".")[2]) else "?" for dim in axes}
        return _lettered(letters, result, output) if letters <= set(result) else SCORES
    return SCORES if (-2 if position else -1) in axes or -min(axes) > output.ndim else axes


def flipped_rows(call: Applied, x: Tensor, axes: Axes, mask_shape: Sequence[int]) -> list[int]:
    """The sizes of the axes of rows that `flip` or `roll` acts on."""
    given = {"flipud": [0], "fliplr": [1]}.get(call.name) or call.args[1 + (call.name == "roll") :]
    dims = {dim % x.ndim for dim in tree_leaves(call.kwargs.get("dims", given)) if x.ndim and dim is not None}
    if isinstance(axes, str):  # the neurons are not known, so the mask's shape tells which axes are rows
        return [x.shape[dim] for dim in dims or range(x.ndim) if dim < 2 and x.shape[dim] in mask_shape]
    return [x.shape[dim] for dim in dims or range(x.ndim) if dim - x.ndim not in axes]


def flattens_tokens_first(x: Tensor, output: Tensor, mask_shape: Sequence[int]) -> bool:
    """Whether a reshape goes between `[T, B, ...]` and `[T * B, ...]`, for a mask of `[B, T]`."""
    samples, tokens = mask_shape
    if samples == tokens or min(samples, tokens) == 1 or not has_strides(x):
        return False
    pairs = (x.shape, output.shape), (output.shape, x.shape)
    return any(split[:2] == (tokens, samples) and flat[:1] == (tokens * samples,) for split, flat in pairs)


def of_product(call: Applied, weight: Tensor, output: Tensor) -> Axes:
    """For a function that multiplies the batch by `weight`."""
    name, factors = call.name, call.operands
    if "conv" in name:
        return (1 - weight.ndim,)
    if name == "einsum":
        own, result = _letters_of(call, weight)
        return _lettered(set(own), result, output)
    if name in ("matmul", "mm", "bmm", "addmm", "baddbmm"):
        members = [dim for dim in range(-weight.ndim, -2) if weight.shape[dim] > 1 and weight.stride(dim)]
        is_right = weight is factors[-1] or factors[-1].ndim == 1
        return (*members, -1 if is_right else -2) if weight.ndim > 1 else MIXED
    if name == "tensordot" and weight is not factors[-1]:
        return MIXED
    return LAST if weight.ndim <= 2 or name == "bilinear" else PACKED


def takes_columns(call: Applied, weight: Tensor) -> bool:
    """Whether a product's neurons are the columns of `weight`, and not its rows as in `F.linear`."""
    if call.name == "einsum":
        own, result = _letters_of(call, weight)
        return own[-1:] in result
    return call.name not in ("linear", "conv1d", "conv2d", "conv3d") and weight is not call.operands[0]


def of_module(module: nn.Module, output: Tensor, before: Axes) -> Axes:
    """For a module whose operations are not followed. `before` are the axes of its input."""
    if isinstance(module, Convolution):
        return (-1 - len(module.kernel_size),)
    if output.ndim <= 2:
        return LAST
    if isinstance(module, NormBase | nn.GroupNorm):
        return (1 - output.ndim,)
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return LAST if isinstance(before, str) else before
    # A convolution of another library's shows in its weight.
    is_image = output.ndim > 3 and any(each.ndim == output.ndim for each in module.parameters())
    return (1 - output.ndim,) if is_image else LAST


def width(shape: Sequence[int], axes: Iterable[int]) -> int:
    return math.prod(shape[axis] for axis in axes)


def stored_axes(weight: Tensor) -> tuple[int, ...]:
    """Those along which it holds several values. An expanded axis holds one."""
    return tuple(dim for dim in range(-weight.ndim, 0) if weight.shape[dim] > 1 and weight.stride(dim))


def has_strides(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _is_whole(index: object) -> bool:
    return isinstance(index, slice) and index.start is index.stop is index.step is None


def _letters_of(einsum: Applied, operand: Tensor) -> tuple[str, str]:
    """The operand's subscripts, and the result's."""
    equation = einsum.args[0] if isinstance(einsum.args[0], str) else ""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    own = [text for text, each in zip(inputs.split(","), einsum.operands, strict=False) if each is operand]
    once = sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1)
    return own[0] if own else "", result if arrow else "..." * ("." in inputs) + "".join(once)


def _lettered(letters: set[str], result: str, output: Tensor) -> Axes:
    before, _, after = result.rpartition("...")
    dims = [*range(-output.ndim, len(before) - output.ndim), *range(-len(after), 0)]
    return tuple(dim for dim, letter in zip(dims, before + after, strict=True) if letter in letters) or MIXED
