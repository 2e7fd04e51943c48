"""Tells which part of which parameter a tensor is.

A function may get a whole parameter or only a view of it, such as a transpose, or the third of attention's
packed matrix that projects the queries.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ebr_lightning._core.private import base_of


class Weight(NamedTuple):
    """A strided window on the flattened parameter `name`. A complex parameter counts as two real ones."""

    name: str
    parameter_shape: torch.Size
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def whole(cls, name: str, shape: torch.Size) -> Self:
        return cls(name, shape, shape, tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))))

    @classmethod
    def of(cls, tensor: Any, names: Mapping[Tensor, str]) -> Self | None:
        """None unless `tensor` is one of the parameters in `names`, or a differentiable view of one."""
        if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_floating_point() or tensor.is_sparse:
            return None
        if tensor in names:
            return cls.whole(names[tensor], tensor.shape)
        base = base_of(tensor)
        if base not in names or tensor.grad_fn is None or base.is_complex() or not base.is_contiguous():
            return None
        if _may_repeat_entries(tensor):  # Their gradients would have to be added before they are squared.
            return None
        offset = tensor.storage_offset() - base.storage_offset()
        return cls(names[base], base.shape, tensor.shape, tensor.stride(), offset)

    @property
    def is_whole(self) -> bool:
        return self == self.whole(self.name, self.parameter_shape)

    @property
    def end(self) -> int:
        """The index just past the window's last entry in the flattened parameter."""
        return self.offset + 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    def within(self, flat: Tensor) -> Tensor:
        """A view of this weight's entries in `flat`, whose last dimension is the flattened parameter."""
        shape, strides = (*flat.shape[:-1], *self.shape), (*flat.stride()[:-1], *self.strides)
        return flat.as_strided(shape, strides, flat.storage_offset() + self.offset)


def _may_repeat_entries(view: Tensor) -> bool:
    """Whether some stride lands inside what the shorter strides cover, as after `expand` or `unfold`."""
    covered = 0
    for stride, size in sorted(zip(view.stride(), view.shape, strict=True)):
        if size > 1 and stride <= covered:
            return True
        covered += (size - 1) * stride
    return False


def may_overlap(views: Iterable[Weight]) -> bool:
    """Whether some of these views of one parameter might share an entry."""
    in_order = sorted(views, key=lambda view: view.offset)
    return any(first.end > second.offset for first, second in itertools.pairwise(in_order))


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor as pairs of real numbers; any other as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def layer_of(name: str) -> str:
    """The name of the module that holds a parameter."""
    return name.rpartition(".")[0]
