"""Trains a stack of nets under one method. The tests hold each net equal to one trained by a `Trainer`."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.experiments.plasticity.problems import BATCH_SIZE, Problem
from benchmarks.experiments.plasticity.remedies import Remedy, Trial
from benchmarks.experiments.plasticity.stack import Stack
from benchmarks.harness import redo
from benchmarks.harness.datasets import Splits

# A neuron counts as dormant below this share of its layer's mean activity, as in Sokar et al.
_DORMANT_SCORE = 0.025


@dataclass(frozen=True, kw_only=True)
class Method:
    """A way to keep a net learning. The default is none.

    Args:
        knob: Where the search for the remedy's knob starts, for each optimizer.
    """

    remedy: type[Remedy] = Remedy
    layer_norm: bool = False
    knob: Mapping[str, float] | None = field(default=None, repr=False)
    is_knob_fixed: bool = field(default=False, repr=False)


class Run(NamedTuple):
    """One net's score on each task, and its share of dormant neurons at the end."""

    seed: int
    learning_rate: float
    knob: float
    dormant: float
    curve: tuple[float, ...]


class Learner:
    """A model, its optimizer and its method. `network` builds a net from a LayerNorm flag and a seed."""

    def __init__(
        self,
        network: Callable[[bool, int], nn.Sequential],
        optimizer: str,
        method: Method,
        trials: Sequence[Trial],
    ) -> None:
        self.trials, self.steps = trials, 0
        self.model = Stack([network(method.layer_norm, trial.seed) for trial in trials])
        self.parameters = list(self.model.parameters())
        rates = [trial.learning_rate for trial in trials]
        self.optimizer = getattr(torch.optim, optimizer)(self.parameters, max(rates), fused=True)
        # The optimizer steps at the highest rate, and a net with a lower one takes part of its step back.
        shares = [1 - rate / max(rates) for rate in rates]
        self.taken_back = self.model.by_net(shares) if any(shares) else []
        self.remedy = method.remedy(self.model, self.optimizer, trials)

    def step(self, inputs: Tensor, loss_of: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns the outputs from before the update. `loss_of` sums the nets' losses, given the outputs."""
        outputs, hidden = self.model(inputs)
        loss = self.remedy.penalized(loss_of(outputs), hidden)
        for parameter in self.parameters:
            parameter.grad = None
        loss.backward()
        self.steps += 1
        with torch.no_grad():
            self.remedy.before_step()
            before = [each.clone() for each in self.parameters] if self.taken_back else []
            self.optimizer.step()
            for parameter, old, share in zip(self.parameters, before, self.taken_back, strict=False):
                parameter.lerp_(old, share)
            self.remedy.after_step(self.steps, hidden)
        return outputs.detach()

    @torch.no_grad()
    def runs(self, curves: Tensor, inputs: Tensor) -> list[Run]:
        """`curves` is [points, nets]. Neurons are judged on `inputs`."""
        activities = map(self.model.activity, self.model(inputs)[1])
        dormant = torch.cat([redo.is_dormant(each, _DORMANT_SCORE) for each in activities], 1).float().mean(1)
        columns = zip(self.trials, dormant.tolist(), curves.T.tolist(), strict=True)
        return [Run(*trial, share, tuple(curve)) for trial, share, curve in columns]


def train(
    problem: Problem, data: Splits, optimizer: str, method: Method, trials: Sequence[Trial]
) -> list[Run]:
    """A task's score is its online error: each batch is judged before the net learns from it."""
    learner, errors = Learner(problem.network, optimizer, method, trials), []
    streams = {
        trial.seed: problem.stream(
            data, problem.steps * BATCH_SIZE, torch.Generator().manual_seed(trial.seed)
        )
        for trial in trials
    }
    for tasks in itertools.islice(zip(*streams.values(), strict=True), problem.tasks):
        by_seed = dict(zip(streams, tasks, strict=True))
        inputs, targets = (torch.stack([by_seed[each.seed][part] for each in trials], 1) for part in (0, 1))
        # A class has no say in the loss or the prediction until its task arrives.
        classes = 1 if targets.is_floating_point() else int(targets.max()) + 1
        batches = zip(inputs.split(BATCH_SIZE), targets.split(BATCH_SIZE), strict=True)
        errors.append(torch.cat([learn(learner, x, y, classes) for x, y in batches]).float().mean(0))
    return learner.runs(torch.stack(errors), inputs[-1024:])


def learn(learner: Learner, inputs: Tensor, targets: Tensor, classes: int) -> Tensor:
    """One supervised step. Returns each net's error on each row: squared, or whether the class is wrong."""
    if targets.is_floating_point():
        outputs = learner.step(inputs, lambda y: F.mse_loss(y, targets, reduction="sum") / len(targets))
        return (outputs - targets).square().sum(2)

    def loss_of(outputs: Tensor) -> Tensor:
        logits = outputs[..., :classes].flatten(0, 1)
        return F.cross_entropy(logits, targets.flatten(), reduction="sum") / len(targets)

    return learner.step(inputs, loss_of)[..., :classes].max(2).indices != targets
