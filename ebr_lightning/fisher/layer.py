"""A layer as the Fisher sees it: the calls of torch functions that apply one weight and bias.

The letters in shapes are:

    N  samples
    R  rows, such as tokens, images or nodes, each of which belongs to one sample
    P  positions in a row at which the weight is applied, such as an image's pixels
    T  positions in a sample, over all its rows and all calls
    G  groups of channels, which is 1 except in a grouped convolution
    I  inputs of a group, and O its outputs

As in K-FAC's literature, `a` is a layer's input and `g` the gradient of its output.
Every method is differentiable; grad mode decides whether a graph is built.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from ebr_lightning.fisher.rows import Layout, by_sample
from ebr_lightning.fisher.weights import Weight

# A CPU forms this many elements of per-example gradients at a time, so that they stay in its cache.
_ELEMENTS_AT_ONCE = 2**18


class Use(NamedTuple):
    """The parts that the arguments of a torch function play for its rule."""

    rule: "type[Layer]"
    input: Any
    weight: Any
    bias: Any
    row_dims: int
    """How many trailing dimensions of the output make up one row."""
    settings: Any = None
    """Whatever else the rule needs, such as a convolution's stride."""


@dataclass(eq=False)
class Call:
    """A `Use` in a recorded pass, with at least one trained operand."""

    use: Use
    weights: dict[str, Weight]
    """The operands that are trained, by role: "weight" or "bias"."""
    output: GradientEdge
    """Where to read the output's gradient. Unlike a tensor, an edge is not moved by a later in-place ReLU."""
    shape: torch.Size
    """The shape of the output."""
    layout: Layout = "by sample"

    @property
    def rows(self) -> int:
        return math.prod(self.shape[: len(self.shape) - self.use.row_dims])


class Layer(ABC):
    """All calls, in one forward pass, that use the same weights. A subclass is the rule for a function."""

    module_names: ClassVar[tuple[str, ...]] = ()
    """The module types that do nothing but apply this rule. Their layers are named after the module."""

    def __init__(self, name: str, calls: list[Call], samples: int) -> None:
        self.name, self.calls, self.samples = name, calls, samples
        self.weights = calls[0].weights

    @classmethod
    def is_rule_of(cls, module: nn.Module) -> bool:
        # Names are compared so that Hugging Face's `Conv1D` needs no import.
        return any(kind.__name__ in cls.module_names for kind in type(module).__mro__)

    @abstractmethod
    def input_rows(self, call: Call) -> Tensor:
        """What the weight multiplies, as (R, G, P, I)."""

    @abstractmethod
    def gradient_rows(self, call: Call, gradient: Tensor) -> Tensor:
        """The gradient of the call's output, as (R, G, P, O)."""

    @abstractmethod
    def weight_gradients(self, a: Tensor, g: Tensor) -> Tensor:
        """Each sample's gradient of the weight, as (N, *weight.shape)."""

    @cached_property
    def a(self) -> Tensor:
        """The inputs of all calls, (N, G, T, I)."""
        return self._by_sample([self.input_rows(call) for call in self.calls])

    def g(self, gradients: Sequence[Tensor]) -> Tensor:
        """The output gradients of all calls, (N, G, T, O)."""
        return self._by_sample(list(map(self.gradient_rows, self.calls, gradients)))

    def per_example(self, role: str, g: Tensor, part: slice = slice(None)) -> Tensor:
        """The gradients of a weight or bias for the samples in `part`, (n, *shape)."""
        if role == "bias":
            return g[part].sum(2).reshape(len(g[part]), *self.weights[role].shape)
        return self.weight_gradients(self.a[part], g[part])

    def squares(self, role: str, g: Tensor, summed: bool) -> Tensor:
        """Squared per-example gradients, summed over the samples: N times the diagonal of the Fisher.

        With `summed`, only their total, to which a rule may know a shorter way.
        """
        slices = parts(g, self.weights[role].shape.numel())
        return summed_squares((self.per_example(role, g, part) for part in slices), summed)

    def from_squares(self, role: str, squared: Tensor, summed: bool) -> Tensor:
        """Like `squares` where T is 1, but from `g**2`, which may be summed over backward passes."""
        if role == "weight":
            return self.squares(role, squared.sqrt(), summed)
        return squared.sum() if summed else squared.sum(0).reshape(self.weights[role].shape)

    def _by_sample(self, rows: list[Tensor]) -> Tensor:
        layouts = (call.layout for call in self.calls)
        return joined([by_sample(*each, self.samples) for each in zip(rows, layouts, strict=True)], dim=2)


def parts(g: Tensor, elements_per_sample: int) -> Iterator[slice]:
    """Slices of the samples in `g` whose per-example gradients are small enough to hold."""
    step = max(1, _ELEMENTS_AT_ONCE * (1 if g.is_cpu else 32) // elements_per_sample)
    return (slice(start, start + step) for start in range(0, len(g), step))


def summed_squares(per_example: Iterator[Tensor], summed: bool) -> Tensor:
    """Sums the squares over the samples of all parts, and with `summed` over the entries too."""
    # The first part is the longest, so the others can be added to its rows.
    squares = next(per_example).square()
    for each in per_example:
        squares[: len(each)].addcmul_(each, each)
    return squares.sum() if summed else squares.sum(0)


def joined(tensors: list[Tensor], dim: int) -> Tensor:
    """`torch.cat`, without the copy of a single tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def widened(tensor: Tensor) -> Tensor:
    """Half precision as float32; anything else as it is."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


# For each torch function with a rule, the function that finds the `Use`s in a call of it.
RULES: dict[Any, Callable[..., list[Use]]] = {}
Reader = TypeVar("Reader", bound=Callable[..., Any])


def rule_for(*functions: Callable[..., Any]) -> Callable[[Reader], Reader]:
    """Registers `reader(output, *arguments)`, which returns the `Use`s in a call of one of `functions`.

    A rule only saves time. Weights in a call for which it returns none are measured sample by sample.
    """

    def register(reader: Reader) -> Reader:
        RULES.update(dict.fromkeys(functions, reader))
        return reader

    return register
