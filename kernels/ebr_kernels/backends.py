"""Chooses between the Triton kernels and their PyTorch twin."""

import functools
from types import ModuleType

import torch
from torch import Tensor

from ebr_kernels import twin
from ebr_kernels.spec import Backend

_TRITON_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def select(backend: Backend, tensor: Tensor) -> ModuleType:
    """The module that implements `forward`, `backward` and `penalty` for this tensor."""
    # Inductor fuses the twin into the surrounding graph, which a call to our kernels would prevent.
    if backend == "torch" or torch.compiler.is_compiling():
        return twin
    if backend == "auto":
        return _triton() if tensor.is_cuda and tensor.dtype in _TRITON_DTYPES else twin
    if tensor.dtype not in _TRITON_DTYPES:
        raise TypeError(
            f"The Triton kernels take float32, bfloat16 or float16, not {tensor.dtype}. Use backend='auto'."
        )
    if not tensor.is_cuda and not _triton().INTERPRETED:
        raise ValueError(
            f"backend='triton' needs a CUDA tensor, and this one is on {tensor.device}. Use backend='auto', "
            "or set TRITON_INTERPRET=1 before starting Python to run the kernels in Triton's interpreter."
        )
    return _triton()


@functools.cache
def _triton() -> ModuleType:
    try:
        from ebr_kernels.fused import launch
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "The fused kernels need Triton, which could not be imported. Install it, or pass backend='torch'."
        ) from error
    return launch
