"""Float32 matrix products by oneDNN, which PyTorch uses on a CPU only for convolutions.

On AMD processors with AVX-512, PyTorch's default (MKL) runs at about half of oneDNN's speed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from ebr_lightning._core.private import onednn_linear

ENABLED = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"

# Below this many multiplications, setting oneDNN up costs more than it saves.
_FEWEST_PRODUCTS = 2**21
_STRIP = 128
# PyTorch hands a 1 x 1 convolution to oneDNN if its batch is at least this long.
_BATCH = 16


def suits(rows: Tensor, columns: int) -> bool:
    """Whether to multiply `rows` by a matrix of so many columns here."""
    eligible = ENABLED and bool(torch.backends.mkldnn.enabled) and rows.is_cpu and rows.dtype == torch.float32
    return eligible and rows.numel() * columns >= _FEWEST_PRODUCTS and not torch.is_autocast_enabled("cpu")


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left^T right`."""
    whole = len(left) - len(left) % _BATCH
    if whole < 8 * max(left.shape[1], right.shape[1]):
        return onednn_linear(left.T.contiguous(), right.T.contiguous())
    # The weight gradient of a 1 x 1 convolution is this product, and reads tall rows without a transpose.
    outputs, images = (each[:whole].unflatten(0, (_BATCH, -1, 1)).movedim(-1, 1) for each in (left, right))
    result = conv2d_weight(images, (left.shape[1], right.shape[1], 1, 1), outputs)[..., 0, 0]
    return result if whole == len(left) else result.addmm_(left[whole:].T, right[whole:])


def add_gram_(upper: Tensor, rows: Tensor) -> None:
    """Add `rows^T rows` to the upper triangle of one matrix."""
    size = rows.shape[1]
    if size <= _STRIP:
        upper += product(rows, rows)
        return
    columns = rows.T.contiguous()
    for start in range(0, size, _STRIP):
        strip = slice(start, start + _STRIP)
        upper[strip, start:] += onednn_linear(columns[strip], columns[start:])


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_plain = type(weight) is nn.Parameter and weight.ndim == 2 and weight.dtype == input.dtype
    is_dense = input.layout == torch.strided and not input.is_nested
    if is_plain and is_dense and input.ndim > 1 and suits(input, len(weight)):
        return functional.linear(input.contiguous().to_mkldnn(), weight, bias).to_dense()
    return functional.linear(input, weight, bias)


def _max_pool(*args: Any, **kwargs: Any) -> Tensor:
    """A gradient that comes back through `flatten` has its channels first, which pooling would pass on."""
    output, last = functional.max_pool2d(*args, **kwargs), torch.channels_last
    if output.requires_grad and output.is_contiguous(memory_format=last):
        output.register_hook(lambda gradient: gradient.contiguous(memory_format=last))
    return output


FASTER: dict[Any, Callable[..., Tensor]] = {functional.linear: _linear, functional.max_pool2d: _max_pool}
