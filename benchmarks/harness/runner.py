"""The command-line options that the experiments share, and the loop that runs whatever is not yet on disk."""

import argparse
import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from benchmarks.harness import datasets, synthetic, train_lightning
from benchmarks.harness.data import prepare
from benchmarks.harness.datasets import Splits
from benchmarks.harness.flags import experiment_parser, positive
from benchmarks.harness.results import Results, digest, save_and_print
from benchmarks.harness.spec import Measurement, Method, Task
from benchmarks.harness.stacked_penalty import default_constants
from benchmarks.harness.timing import environment
from benchmarks.harness.train_stacked import StackedRun
from ebr_lightning.centering import limit
from ebr_lightning.centering import start as centering

LOADERS: dict[str, Callable[[Path], Splits]] = {
    "fashion-mnist": datasets.load_idx_folder,
    "mnist": datasets.load_idx_folder,
    "cifar10": datasets.load_cifar10,
    "cifar10n": datasets.load_cifar10n,
    "digits": lambda _: synthetic.digits(),
    "small-targets": lambda _: synthetic.function_values(0.03),
    "unit-targets": lambda _: synthetic.function_values(1.0),
    "poisson": lambda _: synthetic.poisson(),
}

# The defaults were chosen on seeds below this one.
FIRST_TEST_SEED = 100
_QUICK_SAMPLES = (2000, 500)
# Beyond this many hidden neurons, a stack's activations fall out of a CPU's cache.
_STACK_NEURONS = {"cpu": 3000, "cuda": 100_000}


def parser(description: str | None) -> argparse.ArgumentParser:
    options = experiment_parser(description)
    add = options.add_argument
    add("--epochs", type=positive, help="epochs for every row")
    add("--device", type=torch.device, default="cpu")
    add("--bfloat16", action="store_true", help="for wide products; far slower on a CPU without its units")
    add("--validation", action="store_true", help="score on a sixth of the training set, with other seeds")
    return options


def load(dataset: str, folder: Path) -> Splits:
    """The data set, or an exit with a message that says where to get it."""
    try:
        return LOADERS[dataset](folder)
    except datasets.DatasetError as error:
        sys.exit(str(error))


@contextlib.contextmanager
def without_subnormals() -> Iterator[None]:
    """Vanishing gradients pass through the subnormal range, where a CPU is many times slower."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


class Runner:
    """Runs experiments under the parsed `options`, and keeps them in `<out>/<name>.csv`."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.options = options
        self.stem = options.out / (name + "_validation" * options.validation + "_quick" * options.quick)
        self.results = Results(self.stem.with_suffix(".csv"), Measurement)
        self._loaded: dict[str, Splits] = {}

    def run(
        self, names: tuple[str, str], task: Task, method: Method, seeds: int, every_epoch: bool = False
    ) -> list[Measurement]:
        """`names` label the task and the method. `seeds` is the count to use if the options give none."""
        options = self.options
        if options.quick:
            task, seeds = dataclasses.replace(task, epochs=1, samples=_QUICK_SAMPLES), 1
        task = dataclasses.replace(task, epochs=options.epochs or task.epochs)
        first = 0 if options.validation else FIRST_TEST_SEED
        wanted = range(first, first + (options.seeds or seeds))
        settings = self._digest(task, method, every_epoch)
        done = {each.seed for each in self.results.find(settings, wanted)}
        missing = [seed for seed in wanted if seed not in done]
        labels = {"task": names[0], "method": names[1], "settings": settings, **environment(options.device)}

        size = max(_STACK_NEURONS.get(options.device.type, 1) // sum(task.widths), 1) if task.stacked else 1
        for start in range(0, len(missing), size):
            stack, began = missing[start : start + size], time.perf_counter()
            self.results.add(labels, self._train(task, method, stack, every_epoch))
            seconds = time.perf_counter() - began
            print(
                f"{names[0]} | {names[1]} | seeds {stack[0]}-{stack[-1]} | {seconds:.0f} s", file=sys.stderr
            )
        return self.results.find(settings, wanted)

    def report(self, text: str) -> None:
        save_and_print(text, self.stem.with_suffix(".md"))

    def _train(
        self, task: Task, method: Method, seeds: Sequence[int], every_epoch: bool
    ) -> list[Measurement]:
        options = self.options
        if task.dataset not in self._loaded:
            self._loaded[task.dataset] = load(task.dataset, options.data)
        prepared = prepare(self._loaded[task.dataset], task, options.validation)
        data = Splits(*(each.to(options.device) for each in prepared))
        with without_subnormals():
            if task.stacked:
                return StackedRun(task, method, data, seeds, options.bfloat16).train(every_epoch)
            return [train_lightning.train(task, method, data, seed, options.bfloat16) for seed in seeds]

    def _digest(self, task: Task, method: Method, every_epoch: bool) -> str:
        parts: list[object] = [task, method, every_epoch, not self.options.bfloat16]
        if method.has_default_strength:
            parts.append(default_constants())
        if method.center:
            parts += [centering.BOUNDED_SPREAD, centering.UNBOUNDED_MEAN, centering.UNBOUNDED_SPREAD]
        if method.limit_steps:
            parts.append(limit.STEP_LIMIT)
        return digest(parts)
