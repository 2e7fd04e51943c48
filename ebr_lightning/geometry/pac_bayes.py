"""Catoni's PAC-Bayes bound for Gaussian noise on the weights, as a penalty and as a certificate.

For a loss in [0, 1], n independent samples, and a prior P and a number lam chosen without them, it holds with
probability 1 - epsilon that, for every distribution Q over weights,

    risk(Q) <= empirical risk(Q) + lam / (8 n) + (KL(Q || P) + log(1 / epsilon)) / lam.

Here Q = N(weights, spread^2 I) and P = N(prior, spread^2 I).
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ebr_lightning._core.checks import check_type
from ebr_lightning._core.docs import lists_args_of
from ebr_lightning._core.isolation import check_unsharded, in_eval_mode, isolated, unwrapped
from ebr_lightning.centering.marks import centered_in
from ebr_lightning.fisher import Batch
from ebr_lightning.fisher.batch import logits_of, refuse_batch_statistics
from ebr_lightning.fisher.layer import widened
from ebr_lightning.fisher.weights import as_real
from ebr_lightning.geometry.options import checked
from ebr_lightning.geometry.passes import unnoticed


class Certificate(NamedTuple):
    """What `pac_bayes_bound` says of the classifier that draws new noisy weights for each prediction."""

    bound: float
    """An upper bound on its error rate for new data. A bound of 1 says nothing."""
    empirical_error: float
    """Its estimated error rate on the training data."""
    kl: float
    """The KL divergence from its distribution over weights to the prior."""


def pac_bayes_penalty(
    model: nn.Module,
    prior: Mapping[str, Tensor],
    *,
    spread: float,
    samples: int,
    lam: float | None = None,
    epsilon: float = 0.05,
) -> Tensor:
    """What Catoni's bound adds to the empirical risk. Its gradient draws the weights towards `prior`.

    Args:
        model: The network, whose trainable weights get the noise.
        prior: A copy of `model.state_dict()` from before the model saw the training data.
        spread: The standard deviation of the noise on each trainable weight.
        samples: The size of the training set.
        lam: Catoni's lambda, by default `samples`. A larger one pulls the weights less.
        epsilon: The probability that the bound fails.
    """
    spread, samples, lam, epsilon = checked(spread=spread, samples=samples, lam=lam, epsilon=epsilon).values()
    return _gap(_kl(*_without_wrapper(model, prior), spread), samples, lam or samples, epsilon)


@lists_args_of(pac_bayes_penalty)
def pac_bayes_bound(
    model: nn.Module,
    prior: Mapping[str, Tensor],
    inputs: Any,
    targets: Tensor,
    *,
    spread: float,
    epsilon: float = 0.05,
    draws: int = 2000,
    batch_size: int = 32,
    seed: int = 0,
    centered_on_other_data: bool = False,
) -> Certificate:
    """A bound on the noisy classifier's error rate that holds with probability `1 - epsilon`.

    Half of `epsilon` pays for estimating the empirical error from `draws` sets of weights, and half for
    choosing the best of a fixed list of lambdas. `prior` and `spread` must not depend on these samples: after
    trying k spreads, pass `epsilon / k`.

    Args:
        inputs: The whole training set, as a tensor or a tuple or dict of them.
        targets: Its class indices.
        draws: The number of sets of noisy weights to try. More make the bound tighter.
        batch_size: The number of samples that each draw is tried on.
        seed: Fixes the noise and the samples. The global generators are left alone.
        centered_on_other_data: Accept a prior that centering made. Say so only if the batch that it centered
            on is not among `inputs`.

    Example:
        >>> import copy
        >>> model, x = nn.Linear(4, 2), torch.randn(1000, 4)
        >>> prior, y = copy.deepcopy(model.state_dict()), model(x).argmax(1)
        >>> pac_bayes_bound(model, prior, x, y, spread=0.001, draws=200).bound < 0.5
        True
    """
    options = checked(spread=spread, epsilon=epsilon, draws=draws, batch_size=batch_size, seed=seed)
    spread, epsilon, draws, batch_size, seed = options.values()
    checked(centered_on_other_data=centered_on_other_data)
    check_type("targets", targets, Tensor, "a tensor of class indices")
    data = Batch.of(model, inputs, targets)
    model, prior = _without_wrapper(model, prior)
    if targets.ndim != 1 or targets.is_floating_point() or not len(targets):
        raise ValueError(
            f"targets must hold one class index a sample, not {targets.dtype} {tuple(targets.shape)}."
        )
    data.check_fits(data.samples or 0)
    with torch.no_grad():
        kl = _kl(model, prior, spread).item()
    if not centered_on_other_data and (centered := centered_in(prior, model)):
        raise ValueError(
            f"Centering made the prior's {', '.join(centered)} from data, so no bound holds on that data. "
            "Take the prior before centering, or center on held-out samples and pass "
            "centered_on_other_data=True."
        )
    _check_the_rest_is_unchanged(model, prior)
    refuse_batch_statistics(model)
    error = _noisy_error(model, data, spread, draws, batch_size, seed)
    sampling_gap = math.sqrt(math.log(2 / epsilon) / (2 * draws))  # Hoeffding's inequality
    # The list ends at 8 n, since the bound exceeds 1 for any larger lambda.
    lambdas = [2 ** (step / 2) for step in range(math.ceil(2 * math.log2(8 * len(targets))))]
    gap = min(_gap(kl, len(targets), lam, epsilon / (2 * len(lambdas))) for lam in lambdas)
    return Certificate(min(1.0, error + sampling_gap + gap), error, kl)


def checked_prior(prior: object) -> dict[str, Tensor]:
    """The tensors of a state dict, without any extra state."""
    if not isinstance(prior, Mapping):
        raise TypeError(f"prior must be a copy of model.state_dict(), not a {type(prior).__name__}.")
    return {name: value for name, value in prior.items() if isinstance(value, Tensor)}


def _without_wrapper(model: nn.Module, prior: object) -> tuple[nn.Module, dict[str, Tensor]]:
    """The model inside DDP or `torch.compile`, and the prior by its names, even if it is the wrapper's."""
    inner, tensors = unwrapped(model), checked_prior(prior)
    prefix = next(name for name, module in model.named_modules() if module is inner) + "."
    return inner, tensors | {name.removeprefix(prefix): value for name, value in tensors.items()}


def _gap(kl: Any, samples: int, lam: float, epsilon: float) -> Any:
    """The last two terms of Catoni's bound."""
    return lam / (8 * samples) + (kl - math.log(epsilon)) / lam


def _kl(model: nn.Module, prior: Mapping[str, Tensor], spread: float) -> Tensor:
    """KL(Q || P), which for two Gaussians of one spread is a scaled squared distance."""
    check_unsharded(model)
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if not weights:
        raise ValueError("No parameter of the model requires a gradient, so none would get noise.")
    for name, weight in weights.items():
        if name not in prior or prior[name].shape != weight.shape:
            raise ValueError(f"The prior has no entry {name!r} of shape {tuple(weight.shape)}.")
        if weight.numel() and prior[name].data_ptr() == weight.data_ptr():
            raise ValueError(
                f"The prior's {name!r} is the model's own tensor, and moves with it. Take "
                "copy.deepcopy(model.state_dict()) before training."
            )
    moves = (widened(weight) - prior[name].detach().to(weight.device) for name, weight in weights.items())
    return torch.stack([as_real(move).square().sum() for move in moves]).sum() / (2 * spread**2)


def _check_the_rest_is_unchanged(model: nn.Module, prior: Mapping[str, Tensor]) -> None:
    for name, value in model.state_dict(keep_vars=True).items():
        is_fixed = isinstance(value, Tensor) and not value.requires_grad
        if is_fixed and not (name in prior and torch.equal(value, prior[name].to(value))):
            raise ValueError(
                f"{name!r} gets no noise and differs from the prior, so no bound holds. Keep running "
                "statistics and frozen weights as they are in the prior, or use GroupNorm or LayerNorm."
            )


def _noisy_error(
    model: nn.Module, data: Batch, spread: float, draws: int, batch_size: int, seed: int
) -> float:
    """The mean of `draws` independent numbers in [0, 1], each an unbiased estimate of the empirical risk."""
    device = next(model.parameters()).device
    mistakes = torch.zeros((), dtype=torch.long, device=device)
    with isolated(model, seed=seed), in_eval_mode(model), torch.no_grad():
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        for _ in range(draws):
            batch = data.take(torch.randint(data.samples or 0, (batch_size,)).tolist()).map(
                lambda t: t.to(device)
            )
            with unnoticed(model, {weight: _with_noise(weight, spread) for weight in weights}):
                logits = logits_of(model(*batch.args, **batch.kwargs))
            if logits.ndim != 2 or logits.shape[1] < 2:
                raise ValueError(
                    f"The bound needs a logit for each class, not outputs {tuple(logits.shape)}."
                )
            mistakes += logits.argmax(1).ne(batch.labels(logits)).sum()
    return mistakes.item() / (draws * batch_size)


def _with_noise(weight: Tensor, spread: float) -> Tensor:
    noisy = widened(weight).clone()
    parts = as_real(noisy)  # The KL counts a complex weight as two real ones, each with the whole spread.
    parts += spread * torch.randn_like(parts)
    return noisy.to(weight.dtype)
