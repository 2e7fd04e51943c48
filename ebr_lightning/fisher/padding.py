"""Which of a layer's positions are padding, so that K-FAC can leave them out of its factor A.

Most layers have a position for each entry of a mask. For the others, such as an expert that gets some of the
tokens, the operations that moved the rows are noted in the forward pass, and repeated on the mask.
"""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ebr_lightning._core.private import tree_leaves
from ebr_lightning.fisher.layer import Call

_PICKS = {"__getitem__", "index_select", "gather", "take_along_dim"}
_MOVES = _PICKS | {
    "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose",
    "permute", "movedim", "flip", "roll", "expand", "expand_as", "repeat", "repeat_interleave", "split",
    "chunk", "unbind", "narrow", "select", "cat", "stack",
}  # fmt: skip

# A tensor's `id` and shape. Unlike the tensor itself, they keep no memory from being freed.
_Key = tuple[int, torch.Size]


class _Step(NamedTuple):
    sources: list[_Key]
    results: list[_Key]
    move: Callable[[list[Tensor]], Any] | None
    """Repeats the operation on other sources. None if it computes new values, and leaves rows in place."""


class Padding:
    """Follows `masks`, which are true at real positions, through one forward pass."""

    def __init__(self, masks: list[Tensor]) -> None:
        self.masks = masks
        self._steps: list[_Step] = []
        self._is_routed = False

    def note(self, func: Any, args: tuple, kwargs: dict[str, Any], results: list[Tensor]) -> None:
        """Takes one call of a torch function."""
        name = getattr(func, "__name__", "")
        moved = tree_leaves(args[:1]) if name in _MOVES and "out" not in kwargs else []
        if moved and moved[0].dtype == results[0].dtype and not results[0].is_nested:
            self._is_routed |= name in _PICKS and any(map(torch.is_tensor, tree_leaves(args[1:])))
            move = partial(_move, func, not torch.is_tensor(args[0]), args[1:], kwargs)
            self._steps.append(_Step(_keys(moved), _keys(results), move))
        else:
            # An operand that comes after an index, as in `index_add`, goes to other rows.
            sources = takewhile(Tensor.is_floating_point, filter(torch.is_tensor, (*args, *kwargs.values())))
            self._steps.append(_Step(_keys(sources), _keys(results), None))

    def among(self, candidates: Tensor, call: Call) -> Tensor:
        """Which of the call's (R, P) `candidates` are padding, flattened."""
        x, padded = call.use.input, torch.zeros_like(candidates)
        masks = self.masks if isinstance(call.layout, str) else []
        fitting = [mask for mask in masks if mask.numel() == padded.numel()]
        for mask in fitting:
            if call.layout == "by position":
                mask = mask.reshape(len(mask), -1, padded.shape[1]).transpose(0, 1)
            padded |= ~mask.reshape(padded.shape)
        must_follow = (self._is_routed or not fitting) and call.use.row_dims == 1 and candidates.any()
        if must_follow and (marks := self._marks.get((id(x), x.shape))) is not None:
            followed = marks.expand(x.shape).reshape(call.rows, -1).all(1, keepdim=True)
            # If this finds less padding than a mask that fits, some rows were lost on the way.
            padded = followed if followed.sum() >= padded.sum() else padded
        return (candidates & padded).flatten()

    @cached_property
    def _marks(self) -> dict[_Key, Tensor]:
        """For the tensors whose rows could be followed, booleans that broadcast to them, true at padding."""
        marks: dict[_Key, Tensor] = {}
        real = self.masks[0].new_zeros(())
        for sources, results, move in self._steps:
            found = {key: marks[key] if key in marks else self._by_shape(key[1]) for key in sources}
            known = {key: mark for key, mark in found.items() if mark is not None}
            for key in results:
                marks.pop(key, None)  # A freed tensor's `id` may be given to a new one.
            if known and move:
                moved = move([known.get(key, real).expand(key[1]).contiguous() for key in sources])
                marks.update(zip(results, tree_leaves(moved), strict=True))
            elif known:
                marks |= {key: rows for key in results if (rows := _kept_rows(known, key[1])) is not None}
        return marks

    def _by_shape(self, shape: torch.Size) -> Tensor | None:
        """The marks of a tensor whose leading dimensions are a mask's, or else those of its transpose."""
        for masks in (self.masks, [mask.T for mask in self.masks if mask.ndim == 2]):
            if fitting := [mask for mask in masks if mask.ndim > 1 and shape[: mask.ndim] == mask.shape]:
                padded = (~mask[(..., *[None] * (len(shape) - mask.ndim))] for mask in fitting)
                return torch.stack(torch.broadcast_tensors(*padded)).any(0)
        return None


def _kept_rows(operands: dict[_Key, Tensor], shape: torch.Size) -> Tensor | None:
    """A result has the marks of the first operand with the same rows, if each is all real or all padding."""
    for (_, own_shape), marks in operands.items():
        if len(shape) > 1 and own_shape[:-1] == shape[:-1] and (marks == marks[..., :1]).all():
            return marks[..., :1]
    return None


def _move(func: Any, takes_list: bool, args: tuple, kwargs: dict[str, Any], sources: list[Tensor]) -> Any:
    return func(sources if takes_list else sources[0], *args, **kwargs)


def _keys(tensors: Iterable[Tensor]) -> list[_Key]:
    return [(id(each), each.shape) for each in tensors if not each.is_nested]
