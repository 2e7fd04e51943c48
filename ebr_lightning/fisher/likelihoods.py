"""The distributions that a model's outputs stand for, and their Fisher information.

A direction is a tensor shaped like the outputs. The outer products of a likelihood's directions add up to the
Fisher matrix of the outputs. Backpropagating a direction gives one gradient `g` for each sample, and the mean
of `g g^T` is the Fisher matrix of the weights.

Nothing here is detached, so a penalty built on `root` is differentiated through the probabilities too.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

IGNORED_TARGET = -100


class Likelihood(ABC):
    """The distribution that `outputs` parametrise. Samples lie along the first dimension.

    Args:
        mask: Booleans for the leading dimensions of the outputs, false at padding.
    """

    def __init__(self, outputs: Tensor, mask: Tensor | None = None) -> None:
        self.outputs, self.mask = outputs, mask

    @property
    def noise_shape(self) -> tuple[int, ...]:
        """The shape of the noise that `root` takes."""
        return tuple(self.outputs.shape)

    @property
    def rank(self) -> int:
        """The number of `columns`, and so of backward passes for an exact Fisher matrix."""
        return math.prod(self.noise_shape[1:])

    @property
    def samples(self) -> Tensor | int:
        """What a mean over samples divides by. A sample that is all padding does not count."""
        if self.mask is None:
            return len(self.outputs)
        return self.mask.reshape(len(self.mask), -1).any(1).to(self.outputs).sum().clamp_min(1)

    @abstractmethod
    def root(self, noise: Tensor) -> Tensor:
        """`S @ noise`, where `S S^T` is the Fisher matrix of the outputs.

        With white noise this estimates the Fisher matrix and its gradient without bias. The score of sampled
        targets has the right value too, but a biased gradient.
        """

    @abstractmethod
    def score(self, targets: Tensor) -> Tensor:
        """The gradient of the negative log-likelihood of `targets`."""

    @abstractmethod
    def sample(self) -> Tensor:
        """Targets drawn from the distribution, with the global generator."""

    @abstractmethod
    def divergences(self, other: Self) -> Tensor:
        """Terms that add up to KL(self || other), with the outputs' leading dimensions."""

    @abstractmethod
    def points(self) -> Tensor:
        """Coordinates in which a short Euclidean distance is the distance by the Fisher metric."""

    def columns(self) -> Iterator[Tensor]:
        """The columns of `S`. Each position has columns of its own, or the positions' terms would mix."""
        for index in range(self.rank):
            unit = self.outputs.new_zeros(self.rank)
            unit[index] = 1
            yield self.root(unit.view(self.noise_shape[1:]).expand(self.noise_shape))

    def without_padding(self, values: Tensor) -> Tensor:
        """`values`, whose leading dimensions are those of the outputs, with zeros at padded positions."""
        if self.mask is None:
            return values
        is_real = self.mask.reshape(*self.mask.shape, *[1] * (values.ndim - self.mask.ndim))
        return values.where(is_real.to(values.device), 0)

    def _like_outputs(self, targets: Tensor) -> Tensor:
        if targets.squeeze().shape != self.outputs.squeeze().shape:
            raise ValueError(
                f"Targets of shape {tuple(targets.shape)} do not match outputs of shape "
                f"{tuple(self.outputs.shape)}."
            )
        return targets.reshape_as(self.outputs).to(self.outputs)


class Discrete(Likelihood):
    """A likelihood with a finite number of outcomes."""

    @abstractmethod
    def log_probabilities(self) -> Tensor:
        """The log-probability of each outcome, along the last dimension."""

    def divergences(self, other: Self) -> Tensor:
        log_p, log_q = self.log_probabilities(), other.log_probabilities()
        # A class that a logit of -inf rules out adds nothing.
        return log_p.exp() * (log_p - log_q).where(~log_p.isneginf(), 0)

    def points(self) -> Tensor:
        # This is 2 sqrt(p), written so that its derivative stays finite where a probability is zero.
        return 2 * (self.log_probabilities() / 2).exp()


class Categorical(Discrete):
    """Logits or log-probabilities, with the classes along the last dimension."""

    def __init__(self, outputs: Tensor, mask: Tensor | None = None) -> None:
        if outputs.ndim < 2 or outputs.shape[-1] < 2:
            raise ValueError(
                f"A categorical likelihood needs two or more classes, but the outputs have shape "
                f"{tuple(outputs.shape)}. Use likelihood='bernoulli' or likelihood='gaussian'."
            )
        super().__init__(outputs, mask)
        self.classes = outputs.shape[-1]

    @property
    def noise_shape(self) -> tuple[int, ...]:
        return (*self.outputs.shape[:-1], self.classes - 1)

    def log_probabilities(self) -> Tensor:
        return self.outputs.log_softmax(-1)

    def root(self, noise: Tensor) -> Tensor:
        # With q = sqrt(p), one root is diag(q) (I - q q^T), but its C columns span only C - 1 dimensions. A
        # Householder reflection of q onto one class's axis makes that column zero, and saves a backward pass.
        # The likeliest class is the one dropped, as any other would lose digits in a confident model.
        roots, other_classes, mirror = self._reflection
        spread = torch.zeros_like(roots).scatter(-1, other_classes, noise)
        return roots * (spread - mirror * (roots * spread).sum(-1, keepdim=True))

    @cached_property
    def _reflection(self) -> tuple[Tensor, Tensor, Tensor]:
        """q, the indices of the classes that keep a column, and the scaled normal of the reflection."""
        roots = (self.log_probabilities() / 2).exp()
        largest, likeliest = roots.max(-1, keepdim=True)
        slots = torch.arange(self.classes - 1, device=roots.device)
        mirror = (roots / (1 + largest)).scatter(-1, likeliest, 1.0)
        return roots, slots + (slots >= likeliest), mirror

    def score(self, targets: Tensor) -> Tensor:
        probabilities = self.outputs.softmax(-1)
        if targets.is_floating_point():
            # As in `cross_entropy`, soft targets need not sum to 1. A row of zeros then adds nothing.
            targets = self._like_outputs(targets)
            return probabilities * targets.sum(-1, keepdim=True) - targets
        if targets.shape != self.outputs.shape[:-1]:
            raise ValueError(
                f"Outputs of shape {tuple(self.outputs.shape)} need class indices of shape "
                f"{tuple(self.outputs.shape[:-1])}, got {tuple(targets.shape)}. If the classes are not "
                "last, set class_dim."
            )
        targets = targets.to(probabilities.device, torch.long).unsqueeze(-1)
        counted = targets != IGNORED_TARGET
        targets = targets * counted
        if ((targets < 0) | (targets >= self.classes)).any():
            raise ValueError(f"Targets must lie in [0, {self.classes}) or be {IGNORED_TARGET}.")
        # The target's entry is p - 1. Summing the other classes gives that without rounding it to zero.
        others = probabilities.scatter(-1, targets, 0.0)
        return others.scatter(-1, targets, -others.sum(-1, keepdim=True)) * counted

    def sample(self) -> Tensor:
        # Unlike `multinomial`, this takes only one random number for each row, and accepts NaN outputs.
        cumulative = self.outputs.detach().softmax(-1).cumsum(-1)
        total = cumulative[..., -1:]
        drawn = torch.searchsorted(cumulative, torch.rand_like(total) * total, right=True)
        return drawn.squeeze(-1).clamp_max(self.classes - 1)


class Bernoulli(Discrete):
    """Independent logits."""

    def log_probabilities(self) -> Tensor:
        return functional.logsigmoid(torch.stack([self.outputs, -self.outputs], -1))

    def root(self, noise: Tensor) -> Tensor:
        # This is sqrt(p (1 - p)), with a finite derivative where p rounds to 0 or 1.
        return (
            noise * ((functional.logsigmoid(self.outputs) + functional.logsigmoid(-self.outputs)) / 2).exp()
        )

    def score(self, targets: Tensor) -> Tensor:
        targets = self._like_outputs(targets)
        if ((targets < 0) | (targets > 1)).any():
            raise ValueError("Targets of a Bernoulli likelihood must lie in [0, 1].")
        return (1 - targets) * self.outputs.sigmoid() - targets * (-self.outputs).sigmoid()

    def sample(self) -> Tensor:
        return torch.rand_like(self.outputs) < self.outputs.sigmoid()


class Gaussian(Likelihood):
    """Means, with variance 1."""

    def root(self, noise: Tensor) -> Tensor:
        return noise

    def score(self, targets: Tensor) -> Tensor:
        return self.outputs - self._like_outputs(targets)

    def sample(self) -> Tensor:
        return self.outputs.detach() + torch.randn_like(self.outputs)

    def divergences(self, other: Self) -> Tensor:
        return (self.outputs - other.outputs).square() / 2

    def points(self) -> Tensor:
        return self.outputs


LIKELIHOODS: dict[str, type[Likelihood]] = {
    "categorical": Categorical,
    "bernoulli": Bernoulli,
    "gaussian": Gaussian,
}
