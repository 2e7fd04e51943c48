"""Chooses the back end for a tensor: a module with the functions of `reference`, and `FUSE_FROM`."""

import functools
from types import ModuleType
from typing import Literal

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor

from ebr_kernels import reference
from ebr_kernels.spec import Backend

_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def backend_name(backend: Backend, tensor: Tensor) -> Literal["numba", "triton", "torch"]:
    """Which back end will run on this tensor. An explicit one that cannot is an error."""
    # Inductor fuses the reference into the surrounding graph, which a call to our kernels would prevent.
    if backend == "torch" or torch.compiler.is_compiling():
        return "torch"
    if backend == "auto":
        return "triton" if tensor.is_cuda and tensor.dtype in _KERNEL_DTYPES else "torch"
    if backend == "numba":
        raise ValueError("The CPU kernels are not available. Use backend='auto'.")
    if tensor.dtype not in _KERNEL_DTYPES:
        raise TypeError(
            f"The Triton kernels take float32, bfloat16 or float16, not {tensor.dtype}. Use backend='auto'."
        )
    if not tensor.is_cuda and not _triton().INTERPRETED:
        raise ValueError(
            f"backend='triton' needs a CUDA tensor, and this one is on {tensor.device}. Use backend='auto', "
            "or set TRITON_INTERPRET=1 before starting Python to run the kernels in Triton's interpreter."
        )
    return "triton"


def select(backend: Backend, tensor: Tensor) -> ModuleType:
    return reference if backend_name(backend, tensor) == "torch" else _triton()


def worth_fusing(tensor: Tensor) -> bool:
    """Whether a layer is large enough to repay an autograd node of its own."""
    return tensor.numel() >= select("auto", tensor).FUSE_FROM


def is_plain(tensor: Tensor) -> bool:
    """Whether it is neither a subclass nor a wrapper of `torch.func`, so its pointer holds its values."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and not is_functorch_wrapped_tensor(tensor)


@functools.cache
def _triton() -> ModuleType:
    try:
        from ebr_kernels.fused import launch
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "The fused kernels need Triton, which could not be imported. Install it, or pass backend='torch'."
        ) from error
    return launch
