"""A layer as the Fisher sees it, and the registry that maps a module to its rule.

Shapes: N samples, G groups of channels, T positions that share the weights (pixels, tokens, repeated calls),
I inputs and O outputs a group. Every method is differentiable; grad mode decides whether a graph is built.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

# Per-example gradients are formed this many elements at a time.
_ELEMENTS_AT_ONCE = 2**24


@dataclass
class Call:
    """One call of a module. `output` is its place in the graph, which in-place ReLU does not move."""

    module: nn.Module
    input: Tensor
    output: GradientEdge
    output_shape: torch.Size


class Layer(ABC):
    """All calls, in one forward pass, that use one weight and bias. A subclass is the rule for a module type.

    `parameters` holds those that are measured, by role: "weight" or "bias".
    """

    def __init__(
        self, name: str, parameters: dict[str, nn.Parameter], calls: list[Call], samples: int
    ) -> None:
        self.name = name
        self.parameters = parameters
        self.calls = calls
        self.samples = samples
        self.module: Any = calls[0].module

    @staticmethod
    @abstractmethod
    def row_shape(module: Any, output_shape: torch.Size) -> torch.Size:
        """The leading dimensions of the output, any of which could be the samples."""

    @abstractmethod
    def arrange_input(self, module: Any, input: Tensor) -> Tensor:
        """What the weight multiplies, as (N, G, T, I)."""

    @abstractmethod
    def arrange_gradient(self, gradient: Tensor) -> Tensor:
        """The gradient of one call's output, as (N, G, T, O)."""

    @abstractmethod
    def weight_gradients(self, a: Tensor, g: Tensor) -> Tensor:
        """Each sample's gradient of the weight, as (N, *weight.shape)."""

    @cached_property
    def a(self) -> Tensor:
        """The inputs of all calls, (N, G, T, I)."""
        return _join([self.arrange_input(call.module, widened(call.input)) for call in self.calls])

    def g(self, gradients: Sequence[Tensor]) -> Tensor:
        """The output gradients of all calls, (N, G, T, O)."""
        return _join([self.arrange_gradient(widened(gradient)) for gradient in gradients])

    def per_example(self, role: str, g: Tensor, part: slice = slice(None)) -> Tensor:
        """The gradients of a parameter for the samples in `part`, (n, *parameter.shape)."""
        if role == "bias":
            return g[part].sum(2).reshape(-1, *self.parameters[role].shape)
        return self.weight_gradients(self.a[part], g[part])

    def squares(self, role: str, g: Tensor) -> Tensor:
        """Squared per-example gradients, summed over the samples: N times the diagonal of the Fisher."""
        return summed_squares([(self, role, g)])

    def trace(self, role: str, g: Tensor) -> Tensor:
        """The sum of `squares`, which a rule may know a shorter way to."""
        return self.squares(role, g).sum()


def summed_squares(uses: Sequence[tuple[Layer, str, Tensor]]) -> Tensor:
    """`Layer.squares` for a tied parameter, which has several uses, each a (layer, role, g)."""
    first, first_role, _ = uses[0]
    return total(
        total(layer.per_example(role, g, part) for layer, role, g in uses).square().sum(0)
        for part in parts(first.samples, first.parameters[first_role].numel())
    )


def parts(samples: int, elements_per_sample: int) -> Iterator[slice]:
    """Slices of the samples whose per-example gradients are small enough to hold."""
    step = max(1, _ELEMENTS_AT_ONCE // elements_per_sample)
    return (slice(start, start + step) for start in range(0, samples, step))


def total(terms: Iterator[Tensor]) -> Tensor:
    """`sum`, without the copy that adding the first term to zero makes."""
    return sum(terms, next(terms))


def widened(tensor: Tensor) -> Tensor:
    """Half precision as float32; anything else as it is."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _join(calls: list[Tensor]) -> Tensor:
    return calls[0] if len(calls) == 1 else torch.cat(calls, dim=2)


_RULES: dict[str, type[Layer]] = {}
Rule = TypeVar("Rule", bound=type[Layer])


def rule_for(*module_types: type[nn.Module] | str) -> Callable[[Rule], Rule]:
    """Register a rule. A type may be given by its dotted name, so that its package need not be imported."""

    def register(rule: Rule) -> Rule:
        _RULES.update({kind if isinstance(kind, str) else _dotted(kind): rule for kind in module_types})
        return rule

    return register


def find_rule(module: nn.Module) -> type[Layer] | None:
    """The rule for the module's type or its nearest base, unless a subclass computes something of its own."""
    for kind in type(module).__mro__:
        if rule := _RULES.get(_dotted(kind)):
            return rule
        if "forward" in vars(kind) or "_conv_forward" in vars(kind):
            break
    return None


def _dotted(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
