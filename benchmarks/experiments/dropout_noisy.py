"""Dropout, EBR, the Fisher penalty and the curvature penalty, on images of which 40% have a wrong label.

python -m benchmarks.experiments.dropout_noisy

A tanh network of 784-256-128-10 trains on 10,000 images. Each method's setting is the best of three on 5,000
held-out images, whose labels are as noisy. "Stopped early" is the test accuracy at the best held-out epoch.
"""

import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback
from matplotlib.figure import Figure

from benchmarks.experiments.dropout_runs import accuracy, fisher_norm, fit, start, summary
from benchmarks.harness.data import prepare
from benchmarks.harness.datasets import Splits
from benchmarks.harness.models import build
from benchmarks.harness.spec import Method, Task
from benchmarks.harness.tables import Row, publish
from benchmarks.harness.timing import environment
from ebr_lightning import EBRCallback, geometry
from ebr_lightning.report import diagnose

TRAINING, HELD_OUT = 10_000, 5_000
HEALTH = ("saturated", "one_sided", "dormant", "under_threshold")


class Arm(NamedTuple):
    """A setting is the strength of `callback`, or without one the dropout rate."""

    settings: Sequence[float]
    callback: Callable[[float], Callback] | None = None


ARMS = {
    "none": Arm([0.0]),
    "dropout": Arm([0.3, 0.5, 0.7]),
    "EBR": Arm(
        [1.0, 5.0, 25.0],
        lambda strength: EBRCallback(
            strength=strength, threshold_fraction=0.1, mode="min", revive=False, verbose=False
        ),
    ),
    "Fisher trace": Arm([1e-3, 3e-3, 1e-2], geometry.FisherTraceCallback),
    "curvature": Arm(
        [1e-6, 1e-5, 1e-4], lambda strength: geometry.CurvatureCallback(strength, every_n_steps=5)
    ),
}


class Run(NamedTuple):
    held_out: float
    results: dict[str, float]
    test_accuracies: list[float]


def train(arm: Arm, setting: float, task: Task, data: Splits, seed: int) -> Run:
    (images, held_images), (labels, held_labels) = (each.split([TRAINING, HELD_OUT]) for each in data[:2])
    net = build(task, Method(dropout=0.0 if arm.callback else setting), images[0].numel(), seed)
    held_out, test = [], []

    def evaluate(*_: object) -> None:
        held_out.append(accuracy(net, held_images, held_labels))
        test.append(accuracy(net, data.test_images, data.test_labels))

    callbacks = [arm.callback(setting)] if arm.callback else []
    fit(net, task, images, labels, [*callbacks, LambdaCallback(on_train_epoch_end=evaluate)])
    health = diagnose(net, data.test_images.split(1000), verbose=False)
    results = {
        "test accuracy": test[-1],
        "stopped early": test[held_out.index(max(held_out))],
        "fit to training labels": accuracy(net, images, labels),
        "Fisher norm": fisher_norm(net, data.test_images),
        "curvature": geometry.curvature(net.eval(), data.test_images[: task.batch_size], probes=4).item(),
    }
    return Run(held_out[-1], results | {name: health.total(name) or 0.0 for name in HEALTH}, test)


def plot(runs: dict[str, list[Run]], path: Path) -> None:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    curves, *bars = figure.subplots(1, 3, width_ratios=(2, 1, 1))
    for name, seeds in runs.items():
        curve = torch.tensor([run.test_accuracies for run in seeds]).mean(0)
        curves.plot(range(1, len(curve) + 1), curve, label=name)
    curves.set(xlabel="Epoch", ylabel="Test accuracy")
    curves.legend()
    for axes, (field, label) in zip(
        bars, {"Fisher norm": "K-FAC Fisher norm", "saturated": "Share saturated"}.items(), strict=True
    ):
        means = [statistics.fmean(run.results[field] for run in seeds) for seeds in runs.values()]
        axes.barh(list(runs), means, color=[line.get_color() for line in curves.lines])
        axes.set(xlabel=label, ylim=(len(runs) - 0.5, -0.5))
    figure.savefig(path, dpi=80)


def main() -> None:
    options, data = start(__doc__, epochs=50)
    task = Task(
        widths=(256, 128),
        label_noise=0.4,
        batch_size=200,
        epochs=options.epochs,
        samples=(TRAINING + HELD_OUT, 10_000),
    )
    data = prepare(data, task)
    rows: list[Row] = []
    runs: dict[str, list[Run]] = {}
    for name, arm in ARMS.items():
        trials = {setting: train(arm, setting, task, data, seed=0) for setting in arm.settings}
        _, best = max((run.held_out, setting) for setting, run in trials.items())
        tried = "; ".join(f"{setting:g}: {run.held_out:.3f}" for setting, run in trials.items())
        print(f"{name}, held-out accuracy by setting: {tried}", flush=True)
        runs[name] = [trials[best], *(train(arm, best, task, data, seed) for seed in range(1, options.seeds))]
        row: dict[str, object] = {"method": name, "setting": best}
        for field in trials[best].results:
            row |= summary(field, [run.results[field] for run in runs[name]])
        rows.append(row | {"held-out accuracy by setting": tried})
    details = {"data": options.data.name, "run": f"{options.seeds} seed(s), {options.epochs} epoch(s)"}
    publish(rows, details | environment(data.test_images.device), options.out / "dropout_noisy.csv")
    plot(runs, options.out / "dropout_noisy.png")


if __name__ == "__main__":
    main()
