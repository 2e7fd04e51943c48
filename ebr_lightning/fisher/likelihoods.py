"""Likelihoods: the directions in output space whose outer products add up to the Fisher of the outputs.

Backpropagating a direction gives one gradient `g` per sample, and the Fisher matrix is the mean of `g g^T`.
Nothing here is detached, so a penalty built on `root` is differentiated through the probabilities too.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

IGNORED_TARGET = -100


class Likelihood(ABC):
    """The distribution that `outputs` parametrise. Samples lie along the first dimension."""

    def __init__(self, outputs: Tensor) -> None:
        self.outputs = outputs

    @property
    def noise_shape(self) -> tuple[int, ...]:
        """The shape that `root` takes."""
        return tuple(self.outputs.shape)

    @property
    def rank(self) -> int:
        """How many `columns` there are."""
        return math.prod(self.noise_shape[1:])

    @abstractmethod
    def root(self, noise: Tensor) -> Tensor:
        """`S @ noise`, where `S S^T` is the Fisher of the outputs.

        White noise estimates the Fisher without bias in value and, unlike `sample`, in gradient.
        """

    @abstractmethod
    def score(self, targets: Tensor) -> Tensor:
        """The gradient of the negative log-likelihood of `targets`."""

    @abstractmethod
    def sample(self) -> Tensor:
        """Targets drawn from the distribution, with the global generator."""

    def columns(self) -> Iterator[Tensor]:
        """The columns of `S`. Each position has its own, as sharing one would mix the positions' terms."""
        for index in range(self.rank):
            unit = self.outputs.new_zeros(self.rank)
            unit[index] = 1
            yield self.root(unit.view(self.noise_shape[1:]).expand(self.noise_shape))

    def _like_outputs(self, targets: Tensor) -> Tensor:
        if targets.squeeze().shape != self.outputs.squeeze().shape:
            raise ValueError(
                f"Targets of shape {tuple(targets.shape)} do not match outputs of shape "
                f"{tuple(self.outputs.shape)}."
            )
        return targets.reshape_as(self.outputs).to(self.outputs)


class Categorical(Likelihood):
    """Logits or log-probabilities, with the classes along the last dimension."""

    def __init__(self, outputs: Tensor) -> None:
        if outputs.ndim < 2 or outputs.shape[-1] < 2:
            raise ValueError(
                f"A categorical likelihood needs two or more classes, but the outputs have shape "
                f"{tuple(outputs.shape)}. Use likelihood='bernoulli' or likelihood='gaussian'."
            )
        super().__init__(outputs)
        self.classes = outputs.shape[-1]

    @property
    def noise_shape(self) -> tuple[int, ...]:
        return (*self.outputs.shape[:-1], self.classes - 1)

    def root(self, noise: Tensor) -> Tensor:
        # With q = sqrt(p), the C columns of diag(q) (I - q q^T) span only C - 1 dimensions. Reflecting q onto
        # an axis drops one column; the likeliest class's axis avoids cancellation in a confident model.
        roots, other_classes, mirror = self._reflection
        spread = torch.zeros_like(roots).scatter(-1, other_classes, noise)
        return roots * (spread - mirror * (roots * spread).sum(-1, keepdim=True))

    @cached_property
    def _reflection(self) -> tuple[Tensor, Tensor, Tensor]:
        # Unlike sqrt(softmax), this has a finite derivative where a probability is zero.
        roots = (self.outputs.log_softmax(-1) / 2).exp()
        largest, likeliest = roots.max(-1, keepdim=True)
        slots = torch.arange(self.classes - 1, device=roots.device)
        mirror = (roots / (1 + largest)).scatter(-1, likeliest, 1.0)
        return roots, slots + (slots >= likeliest), mirror

    def score(self, targets: Tensor) -> Tensor:
        probabilities = self.outputs.softmax(-1)
        if targets.is_floating_point():
            return probabilities - self._like_outputs(targets)
        if targets.shape != self.outputs.shape[:-1]:
            raise ValueError(
                f"Outputs of shape {tuple(self.outputs.shape)} need class indices of shape "
                f"{tuple(self.outputs.shape[:-1])}, got {tuple(targets.shape)}."
            )
        targets = targets.to(probabilities.device, torch.long).unsqueeze(-1)
        counted = targets != IGNORED_TARGET
        targets = targets * counted
        if ((targets < 0) | (targets >= self.classes)).any():
            raise ValueError(f"Targets must lie in [0, {self.classes}) or be {IGNORED_TARGET}.")
        # The sum of the other classes is 1 - p without its rounding error.
        others = probabilities.scatter(-1, targets, 0.0)
        return others.scatter(-1, targets, -others.sum(-1, keepdim=True)) * counted

    def sample(self) -> Tensor:
        # Inverting the distribution function takes one random number a row, and lets NaN outputs through.
        cumulative = self.outputs.detach().softmax(-1).cumsum(-1)
        total = cumulative[..., -1:]
        drawn = torch.searchsorted(cumulative, torch.rand_like(total) * total, right=True)
        return drawn.squeeze(-1).clamp_max(self.classes - 1)


class Bernoulli(Likelihood):
    """Independent logits."""

    def root(self, noise: Tensor) -> Tensor:
        log_sigmoid = torch.nn.functional.logsigmoid
        return noise * ((log_sigmoid(self.outputs) + log_sigmoid(-self.outputs)) / 2).exp()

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


LIKELIHOODS: dict[str, type[Likelihood]] = {
    "categorical": Categorical,
    "bernoulli": Bernoulli,
    "gaussian": Gaussian,
}
