"""The deterministic penalty that dropout amounts to, to second order."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from ebr_lightning._core.docs import lists_args_of
from ebr_lightning._core.graph import leaves_of
from ebr_lightning.fisher.convolutions import Convolution, TransposedConvolution
from ebr_lightning.fisher.layer import widened
from ebr_lightning.fisher.linear import Linear, Product
from ebr_lightning.fisher.options import LikelihoodName
from ebr_lightning.geometry.passes import ForwardPass, own_arithmetic, pass_of, penalty_function
from ebr_lightning.geometry.probes import directions
from ebr_lightning.geometry.trace import fisher_trace_penalty


@lists_args_of(fisher_trace_penalty)
@penalty_function
def dropout_penalty(
    model: nn.Module,
    inputs: Any,
    *,
    rate: float | Mapping[str, float],
    probes: int | None = None,
    likelihood: LikelihoodName = "categorical",
    class_dim: int | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """What dropping each input of some layers would add to the mean loss, to second order.

    That is `rate / (2 (1 - rate))` times the Fisher trace of a mask of ones on those inputs. It is the whole
    second-order term for piecewise linear activations, and its Gauss-Newton part for others.

    Args:
        rate: The probability of dropping an input. One number covers every linear and convolutional layer,
            apart from those whose input depends on no trained weight, such as the first, and those
            inside `MultiheadAttention`. A mapping gives rates by module name or glob, where the model's own
            name is "".
    """
    forward = pass_of(model, inputs)
    logits, masks = _repeat_with_masks(forward, rate)
    if not masks:
        raise ValueError(
            "No layer that would get dropout ran. One rate spares inputs that depend on no trained weight. "
            "Name layers, as in rate={'layer': 0.2}."
        )
    with own_arithmetic(forward.device):
        predicted = forward.likelihood(likelihood, class_dim, logits)
        ones = [mask for mask, _ in masks]
        terms: list[Tensor] = []
        for direction in directions(forward, predicted, probes, generator):
            gradients = torch.autograd.grad(
                predicted.outputs, ones, direction, create_graph=True, materialize_grads=True
            )
            terms += (
                p / (2 * (1 - p)) * widened(gradient).square().sum()
                for gradient, (_, p) in zip(gradients, masks, strict=True)
            )
        return torch.stack(terms).sum() / predicted.samples


def _rates_by_module(model: nn.Module, rate: float | Mapping[str, float]) -> dict[nn.Module, float]:
    if not isinstance(rate, Mapping):
        return {module: rate for module in model.modules() if _is_affine(module)}
    return {module: value for pattern, value in rate.items() for module in _named(model, pattern)}


def _named(model: nn.Module, pattern: str) -> list[nn.Module]:
    found = [
        module for name, module in model.named_modules() if name == pattern or fnmatchcase(name, pattern)
    ]
    if not found:
        raise ValueError(f"rate names {pattern!r}, and no module of the model matches it.")
    return found


def _check_called(model: nn.Module, pattern: str, called: set[nn.Module], logits: Tensor) -> None:
    """A layer may sit out a pass, as an expert does. But one whose weights ran must have got its mask."""
    modules = _named(model, pattern)
    weights = (parameter for module in modules for parameter in module.parameters())
    if called.isdisjoint(modules) and not leaves_of(logits).isdisjoint(weights):
        raise ValueError(
            f"rate names {pattern!r}, but the model uses its weights without calling it, so its input "
            "cannot be dropped. Name a module that is called."
        )


def _is_affine(module: nn.Module) -> bool:
    return any(rule.is_rule_of(module) for rule in (Linear, Product, Convolution, TransposedConvolution))


def _repeat_with_masks(
    forward: ForwardPass, rate: float | Mapping[str, float]
) -> tuple[Tensor, list[tuple[Tensor, float]]]:
    """Repeats the pass with each chosen module's first argument multiplied by a mask of ones.

    Returns the logits, and each mask with its rate.
    """
    rates, spare_data = _rates_by_module(forward.model, rate), not isinstance(rate, Mapping)
    masks: list[tuple[Tensor, float]] = []
    called: set[nn.Module] = set()

    def multiply(rate: float, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
        called.add(module)
        input = (*args, *kwargs.values())[0]
        if not (isinstance(input, Tensor) and input.is_floating_point()):
            raise TypeError(f"Dropout needs floating-point inputs, and a {type(module).__name__} got none.")
        if spare_data and not input.requires_grad:
            return args, kwargs
        masks.append((torch.ones_like(input, requires_grad=True), rate))
        masked = input * masks[-1][0]
        return ((masked, *args[1:]), kwargs) if args else (args, kwargs | {next(iter(kwargs)): masked})

    batch = forward.inputs()
    # A callback's pass calls the model's `forward` directly, so a hook on the model itself would not run.
    if forward.model in rates:
        args, kwargs = multiply(rates.pop(forward.model), forward.model, batch.args, batch.kwargs)
        batch = dataclasses.replace(batch, args=args, kwargs=kwargs)
    with contextlib.ExitStack() as hooks:
        for module, own_rate in rates.items():
            hook = functools.partial(multiply, own_rate)
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        logits = forward.repeat(batch=batch)
    for pattern in rate if isinstance(rate, Mapping) else ():
        _check_called(forward.model, pattern, called, logits)
    return logits, masks
