"""Chooses each method's setting on one seed, and reports it on others. Finished runs are reused."""

import argparse
import functools
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from benchmarks.experiments.plasticity import learner
from benchmarks.experiments.plasticity.learner import Method, Run
from benchmarks.experiments.plasticity.methods import Setting, search
from benchmarks.experiments.plasticity.problems import PROBLEMS
from benchmarks.experiments.plasticity.remedies import DefaultPenalty, Trial
from benchmarks.harness.datasets import Splits
from benchmarks.harness.results import Results, digest
from benchmarks.harness.runner import FIRST_TEST_SEED, load, without_subnormals
from benchmarks.harness.stacked_penalty import default_constants
from benchmarks.harness.timing import environment

_TUNING_SEED = 0
_SEEDS = 4


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.stem = options.out / ("plasticity" + "_quick" * options.quick)
        self.results = Results(self.stem.with_suffix(".csv"), Run)
        self.seeds = range(
            FIRST_TEST_SEED, FIRST_TEST_SEED + (options.seeds or (2 if options.quick else _SEEDS))
        )

    @functools.cached_property
    def data(self) -> Splits:
        return load("fashion-mnist", self.options.data)

    def tuned(self, name: str, optimizer: str, label: str, method: Method) -> list[Run]:
        """A run for each reported seed, at the setting that erred least in its tuning run's second half."""
        problem = replace(PROBLEMS[name], tasks=5, steps=2) if self.options.quick else PROBLEMS[name]

        def train(trials: Sequence[Trial]) -> list[Run]:
            return learner.train(problem, self.data, optimizer, method, trials)

        run = functools.partial(self.run, f"{name}, {optimizer}", problem, label, method, train)

        def errors(grid: Sequence[Setting]) -> list[float]:
            return [_late_error(each) for each in run([Trial(_TUNING_SEED, *setting) for setting in grid])]

        best = search(method, optimizer, problem.rates[optimizer], errors)
        return run([Trial(seed, *best) for seed in self.seeds])

    def run(
        self,
        name: str,
        task: object,
        label: str,
        method: Method,
        train: Callable[[Sequence[Trial]], list[Run]],
        trials: Sequence[Trial],
    ) -> list[Run]:
        """Trains the trials that are not on disk. `task` is whatever else decides their results."""
        constants = default_constants() if method.remedy is DefaultPenalty else None
        keys = {
            each: digest([name, task, method, constants, each.learning_rate, each.knob]) for each in trials
        }
        labels = {"task": name, "method": label, **environment(torch.device("cpu"))}
        if stack := [each for each in trials if not self.results.find(keys[each], [each.seed])]:
            began = time.perf_counter()
            with without_subnormals():
                for trial, run in zip(stack, train(stack), strict=True):
                    self.results.add(labels | {"settings": keys[trial]}, [run])
            print(
                f"{name} | {label} | {len(stack)} nets | {time.perf_counter() - began:.0f} s", file=sys.stderr
            )
        return [self.results.find(keys[each], [each.seed])[0] for each in trials]


def _late_error(run: Run) -> float:
    error = statistics.fmean(run.curve[len(run.curve) // 2 :])
    return math.inf if math.isnan(error) else error
