"""Figures for the paper's experiments. Lines are means over seeds, and bars are standard errors."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness.results import Grid, final, standard_error

_LABELS = {
    "train_loss": "Training loss",
    "train_score": "Accuracy on training labels",
    "test_score": "Test accuracy",
    "saturated": "Share of evidence beyond 0.9",
    "one_sided": "Share of one-sided neurons",
}
_DPI = 80


def plot_sweep(grid: Grid, x_label: str, path: Path) -> None:
    """Final accuracy against the number that names each task."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for method in next(iter(grid.values())):
        scores = [final(runs[method]) for runs in grid.values()]
        means, errors = list(map(statistics.fmean, scores)), list(map(standard_error, scores))
        axes.errorbar(list(map(float, grid)), means, errors, marker=".", label=method)
    axes.set(xlabel=x_label, ylabel=_LABELS["test_score"])
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=_DPI)


def plot_curves(grid: Grid, title: str, fields: Sequence[str], path: Path) -> None:
    """A column for each task and a row for each field, through training."""
    figure = Figure(figsize=(3.5 * len(grid) + 2, 2.6 * len(fields)), layout="constrained")
    panels = figure.subplots(len(fields), len(grid), sharex=True, squeeze=False)
    for row, field in zip(panels, fields, strict=True):
        for axes, runs in zip(row, grid.values(), strict=True):
            for method, measurements in runs.items():
                epochs = sorted({each.epoch for each in measurements})
                values = [
                    [getattr(each, field) for each in measurements if each.epoch == at] for at in epochs
                ]
                axes.plot(epochs, list(map(statistics.fmean, values)), label=method)
        row[0].set_ylabel(_LABELS[field])
    for top, bottom, name in zip(panels[0], panels[-1], grid, strict=True):
        top.set_title(title.format(name))
        bottom.set_xlabel("Epoch")
    figure.legend(*panels[0][0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(path, dpi=_DPI)
