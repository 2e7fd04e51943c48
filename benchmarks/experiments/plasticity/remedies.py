"""Remedies for loss of plasticity. Each has one knob, which may differ between a stack's nets."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.experiments.plasticity.stack import Stack
from benchmarks.harness import redo
from benchmarks.harness.stacked_penalty import DefaultPenalties, scaled_penalty
from ebr_lightning import EvidenceRegularizer


class Trial(NamedTuple):
    """One net of a stack."""

    seed: int
    learning_rate: float
    knob: float = 0.0


class Remedy:
    """Does nothing. Subclasses add to the loss, or act around the optimizer's step with gradients off."""

    def __init__(self, model: Stack, optimizer: Optimizer, trials: Sequence[Trial]) -> None:
        self.model, self.optimizer, self.trials = model, optimizer, trials
        self.parameters = list(model.parameters())
        self.knobs = [trial.knob for trial in trials]
        # Each net draws from its own generator, so that its run does not depend on the others.
        self.generators = [torch.Generator().manual_seed(trial.seed + 10_000) for trial in trials]
        self.start()

    def start(self) -> None:
        pass

    def penalized(self, loss: Tensor, hidden: Sequence[Tensor]) -> Tensor:
        """`hidden` holds each hidden layer's pre-activations."""
        return loss

    def before_step(self) -> None:
        pass

    def after_step(self, step: int, hidden: Sequence[Tensor]) -> None:
        pass

    def fresh_rows(self, layer: nn.Module, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Weights as PyTorch initialises them, and zero biases, for so many neurons of each net."""
        shape = layer.weight.shape[1:]
        bound = shape.numel() ** -0.5
        weight = layer.weight.new_empty(sum(counts), *shape)
        for rows, generator in zip(weight.split(counts), self.generators, strict=True):
            rows.uniform_(-bound, bound, generator=generator)
        return weight, weight.new_zeros(len(weight))

    def recycle(self, layers: Sequence[nn.Module], masks: Sequence[Tensor]) -> None:
        fresh = [
            self.fresh_rows(each, mask.sum(1).tolist()) for each, mask in zip(layers, masks, strict=False)
        ]
        redo.recycle(layers, masks, fresh, self.optimizer)


class DefaultPenalty(Remedy):
    """What `EBRCallback()` adds. One net takes the library's regularizer, and a stack its function."""

    threshold_fraction: float | None = None

    def start(self) -> None:
        if self.model.nets == 1:
            self.regularizer = EvidenceRegularizer(
                self.model, strength=self.knobs[0] or None, threshold_fraction=self.threshold_fraction
            )
        self.defaults = DefaultPenalties(self.model.nets, is_bounded=False, neuron_dim=1)

    def penalized(self, loss: Tensor, hidden: Sequence[Tensor]) -> Tensor:
        return loss + (self.regularizer.penalty() if self.model.nets == 1 else self.of_stack(hidden))

    def of_stack(self, hidden: Sequence[Tensor]) -> Tensor:
        return self.defaults(hidden, self.model.last_activation)


class Penalty(DefaultPenalty):
    """What `EBRCallback(strength=knob)` adds."""

    def of_stack(self, hidden: Sequence[Tensor]) -> Tensor:
        strengths = torch.tensor(self.knobs)
        settings = {"strength": 1.0, "threshold_fraction": self.threshold_fraction}
        return sum(scaled_penalty(z, strengths, neuron_dim=1, **settings) for z in hidden)


class ContinualPenalty(Penalty):
    """The same, with the threshold that the method card advises for continual learning."""

    threshold_fraction = 0.07


class WeightDecay(Remedy):
    """Decoupled, as in AdamW."""

    def start(self) -> None:
        self.factors = self.model.by_net([1 - trial.learning_rate * trial.knob for trial in self.trials])

    def before_step(self) -> None:
        for parameter, factor in zip(self.parameters, self.factors, strict=True):
            parameter.mul_(factor)


class L2Init(Remedy):
    """Penalizes the squared distance from the initial parameters, with half the knob as its weight."""

    def start(self) -> None:
        self.origins = [each.detach().clone() for each in self.parameters]
        self.weights = self.model.by_net(self.knobs)

    def before_step(self) -> None:
        for parameter, origin, weight in zip(self.parameters, self.origins, self.weights, strict=True):
            parameter.grad.addcmul_(parameter - origin, weight)


class ShrinkAndPerturb(Remedy):
    """Now and then, moves the knob's share of the way to a fresh initialisation (Ash and Adams, 2020)."""

    INTERVAL = 100

    def after_step(self, step: int, hidden: Sequence[Tensor]) -> None:
        if step % self.INTERVAL:
            return
        nets = self.model.nets
        fresh = [
            new
            for each in self.model.layers
            for new in self.fresh_rows(each, [len(each.bias) // nets] * nets)
        ]
        for parameter, new, share in zip(self.parameters, fresh, self.model.by_net(self.knobs), strict=True):
            parameter.lerp_(new, share)


class ReDo(Remedy):
    """Now and then, recycles the neurons whose activity is at most the knob times their layer's mean."""

    # One small batch would make many a sparse neuron look dormant.
    STEPS_JUDGED = 16

    def start(self) -> None:
        self.recent: list[Sequence[Tensor]] = []

    def after_step(self, step: int, hidden: Sequence[Tensor]) -> None:
        if -step % redo.INTERVAL < self.STEPS_JUDGED:
            self.recent.append([z.detach() for z in hidden])
        if step % redo.INTERVAL == 0:
            scores = torch.tensor(self.knobs)[:, None]
            activities = [self.model.activity(torch.cat(each)) for each in zip(*self.recent, strict=True)]
            self.recycle(self.model.layers, [redo.is_dormant(each, scores) for each in activities])
            self.recent.clear()


class ContinualBackprop(Remedy):
    """Replaces the knob's share of the mature neurons at each step, least useful first (Dohare et al.).

    A neuron's utility is a running mean of its activity times the size of its outgoing weights.
    """

    DECAY, MATURITY = 0.99, 100

    def start(self) -> None:
        nets, layers = self.model.nets, self.model.layers[:-1]
        self.utilities = [torch.zeros_like(layer.bias).view(nets, -1) for layer in layers]
        self.births = [torch.zeros_like(each) for each in self.utilities]
        self.owed = torch.zeros(len(layers), nets)
        self.rates = torch.tensor(self.knobs)

    def after_step(self, step: int, hidden: Sequence[Tensor]) -> None:
        layers = self.model.layers
        for index, (utility, birth, owed) in enumerate(
            zip(self.utilities, self.births, self.owed, strict=True)
        ):
            nets, width = utility.shape
            following = layers[index + 1].weight
            outgoing = (
                following.abs().view(nets, len(following) // nets, -1).sum(1).view(nets, width, -1).sum(2)
            )
            utility.lerp_(self.model.activity(hidden[index]) * outgoing, 1 - self.DECAY)
            is_mature = birth < step - self.MATURITY
            owed += self.rates * is_mature.sum(1)
            if owed.max() >= 1:
                ranks = utility.masked_fill(~is_mature, torch.inf).argsort(dim=1, stable=True).argsort(dim=1)
                replaced = ranks < owed.floor()[:, None]
                self.recycle(layers[index : index + 2], [replaced])
                utility.masked_fill_(replaced, 0)
                birth.masked_fill_(replaced, step)
                owed.frac_()
