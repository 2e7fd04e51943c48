"""Penalties on the KL divergence between the model's predictions and those of another."""

from typing import Any

import torch
from torch import Tensor, nn

from ebr_lightning._core.docs import lists_args_of
from ebr_lightning._core.isolation import in_eval_mode, isolated, unwrapped
from ebr_lightning._core.pause import paused
from ebr_lightning.fisher.batch import logits_of
from ebr_lightning.fisher.likelihoods import Likelihood
from ebr_lightning.fisher.options import LikelihoodName
from ebr_lightning.geometry.passes import cast, own_arithmetic, pass_of, penalty_function
from ebr_lightning.geometry.probes import random_signs
from ebr_lightning.geometry.trace import fisher_trace_penalty


@lists_args_of(fisher_trace_penalty)
@penalty_function
def perturbation_kl(
    model: nn.Module,
    inputs: Any,
    *,
    spread: float,
    likelihood: LikelihoodName = "categorical",
    class_dim: int | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """KL from the model to a copy whose weights have each moved by `spread`, up or down at random.

    For a small spread its mean is `spread**2 / 2` times the Fisher trace, and it needs no second derivative.
    The gradient goes through both models, and they share their dropout masks.

    Args:
        spread: How far each weight moves. In half precision, keep it well above the weights' rounding error.
    """
    forward = pass_of(model, inputs)
    moved: dict[Tensor, Tensor] = {
        weight: weight.add(random_signs(weight.shape, weight, generator), alpha=spread)
        for weight in forward.parameters
    }
    logits = forward.repeat(moved)
    with own_arithmetic(forward.device):
        return _mean_kl(*(forward.likelihood(likelihood, class_dim, each) for each in (None, logits)))


@lists_args_of(fisher_trace_penalty)
@penalty_function
def distillation_kl(
    model: nn.Module,
    inputs: Any,
    *,
    teacher: nn.Module,
    temperature: float = 1.0,
    likelihood: LikelihoodName = "categorical",
    class_dim: int | None = None,
) -> Tensor:
    """T^2 times the KL from the teacher to the model, with both outputs divided by the temperature T.

    Args:
        teacher: A model with outputs of the same shape. It runs on the same inputs in eval mode, and gets no
            gradient.
        temperature: T. Above 1 it softens both predictions, so that unlikely classes weigh more.
    """
    forward, teacher = pass_of(model, inputs), unwrapped(teacher)
    batch = cast(forward.inputs(), next(teacher.parameters(), forward.parameters[0]))
    with isolated(teacher, seed=0), in_eval_mode(teacher), torch.no_grad(), paused():
        logits = logits_of(teacher(*batch.args, **batch.kwargs))
    if logits.shape != forward.logits.shape:
        raise ValueError(
            f"The teacher gave outputs {tuple(logits.shape)}, and the model {tuple(forward.logits.shape)}."
        )
    with own_arithmetic(forward.device):
        taught, own = (forward.likelihood(likelihood, class_dim, each) for each in (logits, None))
        softened = (type(own)(each.outputs.to(own.outputs) / temperature, own.mask) for each in (taught, own))
        return temperature**2 * _mean_kl(*softened)


def _mean_kl(first: Likelihood, second: Likelihood) -> Tensor:
    """KL(first || second), summed over positions and averaged over samples, as the Fisher information is."""
    return first.without_padding(first.divergences(second)).sum() / first.samples
