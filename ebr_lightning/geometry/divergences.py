"""Penalties on the KL divergence between the model's predictions and those of another."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ebr_lightning._core.isolation import in_eval_mode, isolated, unwrapped
from ebr_lightning._core.pause import paused
from ebr_lightning.fisher.batch import logits_of
from ebr_lightning.fisher.likelihoods import LIKELIHOODS
from ebr_lightning.fisher.options import LikelihoodName
from ebr_lightning.geometry.passes import ForwardPass, cast, own_arithmetic, pass_of, penalty_function
from ebr_lightning.geometry.probes import random_signs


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

    For a small spread its mean is `spread**2 / 2` times the Fisher trace. The gradient goes through both
    models, and they share their dropout masks. The other arguments are those of `fisher_trace_penalty`.
    """
    forward = pass_of(model, inputs)
    moved: dict[Tensor, Tensor] = {
        weight: weight.add(random_signs(weight.shape, weight, generator), alpha=spread)
        for weight in forward.parameters
    }
    logits = forward.repeat(moved)
    with own_arithmetic(forward.device):
        own, other = (forward.outputs(likelihood, class_dim, each) for each in (None, logits))
        return _mean_kl(forward, own, other, likelihood)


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

    The teacher runs on the same inputs in eval mode, and gets no gradient. The other arguments are those of
    `fisher_trace_penalty`.
    """
    forward, teacher = pass_of(model, inputs), unwrapped(teacher)
    batch = cast(forward.inputs(), next(teacher.parameters(), forward.parameters[0]).dtype)
    with isolated(teacher, seed=0), in_eval_mode(teacher), torch.no_grad(), paused():
        logits = logits_of(teacher(*batch.args, **batch.kwargs))
    if logits.shape != forward.logits.shape:
        raise ValueError(
            f"The teacher gave outputs {tuple(logits.shape)}, and the model {tuple(forward.logits.shape)}."
        )
    with own_arithmetic(forward.device):
        taught, own = (forward.outputs(likelihood, class_dim, each) / temperature for each in (logits, None))
        return temperature**2 * _mean_kl(forward, taught.to(own.dtype), own, likelihood)


def _mean_kl(forward: ForwardPass, first: Tensor, second: Tensor, likelihood: str) -> Tensor:
    """Summed over positions and averaged over samples, as the Fisher information is."""
    if likelihood == "gaussian":
        terms = (first - second).square() / 2
    else:
        log_p, log_q = (log_probabilities(outputs, likelihood) for outputs in (first, second))
        # A class that a logit of -inf rules out adds nothing.
        terms = log_p.exp() * (log_p - log_q).where(~log_p.isneginf(), 0)
    return forward.without_padding(terms).sum() / len(first)


def log_probabilities(logits: Tensor, likelihood: str) -> Tensor:
    """Of each outcome, along the last dimension. Independent logits gain a dimension of two."""
    if likelihood == "bernoulli":
        return functional.logsigmoid(torch.stack([logits, -logits], -1))
    return LIKELIHOODS[likelihood](logits).outputs.log_softmax(-1)
