"""Compiles each function of `loops` on first use, through Numba's cache on disk."""

import functools
import hashlib
import inspect
import pickle
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc

from ebr_kernels.native import loops, strips
from ebr_kernels.native.intrinsics import emitted
from ebr_kernels.native.records import Variant
from ebr_kernels.native.vectors import FEATURES, TRIPLE

# These arise if no folder is writable, a cached file is damaged, or Numba has changed how its cache works.
_UNUSABLE_CACHE = RuntimeError, OSError, EOFError, pickle.UnpicklingError, AttributeError


@functools.cache
def compiled(function: Callable[..., None]) -> Any:
    """Compiles a function of `loops`. The result's `.address` can be called as a C function."""
    return _compile(function, function.__name__)


@functools.cache
def kernel(variant: Variant) -> Any:
    """Compiles `loops.walk` around the inner loop of this variant."""
    stage = strips.backward if variant.stage == "backward" else strips.forward
    strip = emitted(lambda *arguments: stage(strips.Strip(variant, *arguments)))
    return _compile(loops.walk, "_".join(map(str, variant)).replace("torch.", ""), strip=strip)


def _compile(function: Callable[..., None], name: str, **names: object) -> Any:
    # Numba files its cache by name, and watches only the function's own source file. With all that the code
    # depends on in the name, no entry is ever stale, and processes that compile at once share no index.
    copy = FunctionType(function.__code__, {**function.__globals__, **names})
    copy.__qualname__ = f"{name}_{_fingerprint()}"
    parameters = inspect.signature(function).parameters.values()
    arguments = tuple(numba.float64 if each.annotation is float else numba.int64 for each in parameters)
    result: Any = CFunc(copy, (arguments, numba.void), {}, {"error_model": "numpy"})
    try:
        result._cache = _QuickCache(copy)
        result.compile()
    except _UNUSABLE_CACHE:
        return numba.cfunc(numba.void(*arguments), error_model="numpy")(copy)
    return result


class _QuickCache(FunctionCache):
    """Skips the import of Numba's support for NumPy, which no kernel uses and which doubles the load time."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        return self._load_overload(signature, context)


@functools.cache
def _fingerprint() -> str:
    """A hash of the CPU's features and of every source file that goes into a kernel."""
    here = Path(__file__).parent
    sources = [here.parent / "maths.py", here.parent / "spec.py", *sorted(here.glob("*.py"))]
    target = f"{TRIPLE} {FEATURES}".encode()
    return hashlib.sha256(b"".join([target, *map(Path.read_bytes, sources)])).hexdigest()[:12]
