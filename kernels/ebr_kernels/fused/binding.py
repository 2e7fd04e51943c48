"""Makes Triton kernels of the functions in `sums` and `penalty`, with `ebr_kernels.maths` bound into them."""

import functools
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import triton
import triton.language as tl

from ebr_kernels.maths import bind

# Triton must not assume that these arguments are aligned, because they may point into the middle of a larger
# tensor. They are small, so they do not need wide loads.
_UNALIGNED = [
    f"{name}_ptr" for name in ("partial", "dsums", "sums", "rules", "scale", "value", "shortfall", "gradient")
]


@functools.cache
def kernel(function: Callable[..., None], primitives: ModuleType) -> Any:
    """`function` under `triton.jit`, with its global `maths` running on these primitives.

    Integers are never specialized on, so a new shape compiles nothing.
    """
    # As a global, the maths is part of the key under which Triton keeps machine code on disk.
    copy = FunctionType(function.__code__, {**function.__globals__, "maths": _maths(primitives)})
    kinds = copy.__annotations__ = function.__annotations__
    integers = [name for name, kind in kinds.items() if kind is tl.int32 or kind is tl.int64]
    return triton.jit(copy, do_not_specialize=integers, do_not_specialize_on_alignment=_UNALIGNED)


@functools.cache
def _maths(primitives: ModuleType) -> Any:
    # Triton resolves the annotations `Tensor` and `str` among the globals, and its interpreter needs `tl`.
    return bind(primitives, triton.jit, tl.constexpr, Tensor=tl.tensor, str=tl.constexpr, tl=tl)
