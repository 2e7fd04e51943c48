"""Chooses the back end for a tensor. Each is a module with `FUSE_FROM` and the functions of `reference`."""

import functools
import importlib
import warnings
from types import ModuleType
from typing import Literal

import torch
from torch import Tensor

from ebr_kernels import reference
from ebr_kernels.fused import support
from ebr_kernels.plainness import is_plain, is_traced, why_not_plain
from ebr_kernels.spec import Backend

Kernels = Literal["numba", "triton"]

_MODULES = {"numba": "ebr_kernels.native.launch", "triton": "ebr_kernels.fused.launch"}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def backend_name(backend: Backend, tensor: Tensor) -> Literal["numba", "triton", "torch"]:
    """Which back end will run on this tensor.

    "auto" takes Numba on a CPU and Triton on CUDA, except in float64, and PyTorch elsewhere. Where those
    kernels cannot run, it warns once with the cause and takes PyTorch. An explicit back end raises instead.
    """
    # Inductor fuses the reference into the surrounding graph, which a call to our kernels would prevent.
    if backend == "torch" or torch.compiler.is_compiling():
        return "torch"
    if backend != "auto":
        _insist(backend, tensor)
        return backend
    if tensor.dtype not in _DTYPES or not (tensor.is_cpu or tensor.is_cuda):
        return "torch"
    kernels: Kernels = "numba" if tensor.is_cpu else "triton"
    cause = _obstacle(kernels, tensor)
    if cause is not None:
        _warn_once(kernels, cause)
    return kernels if cause is None else "torch"


def select(backend: Backend, tensor: Tensor) -> ModuleType:
    """The module of the back end that `backend_name` names."""
    name = backend_name(backend, tensor)
    return reference if name == "torch" else _module(name)


def worth_fusing(tensor: Tensor) -> bool:
    """Whether a layer is large enough to repay an autograd node of its own."""
    if tensor.numel() < reference.FUSE_FROM:
        return False
    # This avoids `select`, which would load Numba or warn even if the caller has chosen PyTorch.
    takes_triton = tensor.is_cuda and _obstacle("triton", tensor) is None
    return not takes_triton or tensor.numel() >= _module("triton").FUSE_FROM


def _insist(kernels: Kernels, tensor: Tensor) -> None:
    """Raises if the back end that the caller asked for cannot run on this tensor."""
    if kernels not in _MODULES:
        raise ValueError(f"backend must be 'auto', 'numba', 'triton' or 'torch', not {kernels!r}.")
    if tensor.dtype not in _DTYPES:
        raise TypeError(
            f"The {kernels.title()} kernels take float32, bfloat16 or float16, not {tensor.dtype}. "
            "Use backend='auto'."
        )
    if kernels == "numba" and not tensor.is_cpu:
        raise ValueError(
            f"backend='numba' needs a CPU tensor, and this one is on {tensor.device}. Use backend='auto'."
        )
    if kernels == "triton" and not tensor.is_cuda and not _module(kernels).INTERPRETED:
        raise ValueError(
            f"backend='triton' needs a CUDA tensor, and this one is on {tensor.device}. Use backend='auto', "
            "or set TRITON_INTERPRET=1 before starting Python to run the kernels in Triton's interpreter."
        )
    if cause := _obstacle(kernels, tensor):
        raise RuntimeError(
            f"backend={kernels!r} cannot run, as {cause}. Use backend='auto' or backend='torch'."
        )


def _obstacle(kernels: Kernels, tensor: Tensor) -> str | None:
    """Why these kernels cannot run on this tensor, or None if they can."""
    if is_traced() or not is_plain(tensor):
        return why_not_plain(tensor)
    if kernels == "numba":
        return _numba_obstacle(tensor.dtype)
    return support.obstacle(tensor.get_device()) if tensor.is_cuda else None


@functools.cache
def _numba_obstacle(dtype: torch.dtype) -> str | None:
    try:
        dtypes = _module("numba").DTYPES
    except (ImportError, OSError) as error:
        return f"Numba could not be loaded ({error.__cause__ or error})"
    return None if dtype in dtypes else f"this CPU has no instructions for {dtype}"


@functools.cache
def _module(kernels: Kernels) -> ModuleType:
    try:
        return importlib.import_module(_MODULES[kernels])
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{kernels.title()} could not be imported. Install it, or pass backend='torch'."
        ) from error


@functools.cache
def _warn_once(kernels: Kernels, cause: str) -> None:
    warnings.warn(
        f"The {kernels.title()} kernels cannot run, as {cause}. Plain PyTorch takes their place, and is "
        "slower. Pass backend='torch' to choose it without this warning.",
        stacklevel=2,
    )
