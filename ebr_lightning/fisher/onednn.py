"""Float32 matrix products by oneDNN, which PyTorch uses on a CPU only for convolutions.

On AMD processors with AVX-512, PyTorch's default (MKL) runs at about half of oneDNN's speed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from ebr_lightning.fisher.layer import find_rule
from ebr_lightning.fisher.rules import Linear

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


def add_gram_(upper: Tensor, rows: Tensor) -> None:
    """Add `rows^T rows` to the upper triangle of one matrix."""
    count, size = rows.shape
    if size <= 2 * _STRIP and count >= _BATCH * size:
        # The weight gradient of a 1 x 1 convolution is this product, and reads tall rows without a transpose.
        whole = count - count % _BATCH
        images = rows[:whole].reshape(_BATCH, -1, 1, size).permute(0, 3, 1, 2)
        upper += conv2d_weight(images, (size, size, 1, 1), images)[..., 0, 0]
        if whole < count:
            upper.addmm_(rows[whole:].T, rows[whole:])
        return
    columns = rows.T.contiguous()
    for start in range(0, size, _STRIP):
        strip = slice(start, start + _STRIP)
        upper[strip, start:] += torch.ops.mkldnn._linear_pointwise(
            columns[strip], columns[start:], None, "none", [], ""
        )


@contextmanager
def preferred(model: nn.Module) -> Iterator[None]:
    """Inside, large linear layers run on oneDNN, and gradients keep the layout that it likes."""
    pools = [m.register_forward_hook(_keep_layout) for m in model.modules() if type(m) is nn.MaxPool2d]
    linear = (m for m in model.modules() if isinstance(m, nn.Linear) and find_rule(m) is Linear)
    layers = [layer for layer in linear if "forward" not in vars(layer)]
    for layer in layers:
        layer.forward = partial(_linear, layer)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
        for hook in pools:
            hook.remove()


def _keep_layout(pool: nn.Module, args: tuple, output: Tensor) -> None:
    """A gradient that comes back through `flatten` has its channels first, which pooling would pass on."""
    last = torch.channels_last
    if isinstance(output, Tensor) and output.requires_grad and output.is_contiguous(memory_format=last):
        output.register_hook(lambda gradient: gradient.contiguous(memory_format=last))


def _linear(layer: nn.Linear, input: Tensor) -> Tensor:
    weight = layer.weight
    plain = type(weight) is nn.Parameter and weight.dtype == input.dtype and not input.is_nested
    if plain and input.layout == torch.strided and input.ndim > 1 and suits(input, layer.out_features):
        return functional.linear(input.contiguous().to_mkldnn(), weight, layer.bias).to_dense()
    return functional.linear(input, weight, layer.bias)
