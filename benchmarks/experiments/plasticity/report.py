"""The plasticity benchmark's tables and figure."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.experiments.plasticity.learner import Run
from benchmarks.experiments.plasticity.methods import CONTINUAL
from benchmarks.harness.results import cell, markdown, standard_error

# Runs by method.
Runs = Mapping[str, Sequence[Run]]

_OURS = {CONTINUAL: "solid", "EBR, default": "dashed", "EBR, tuned": "dotted"}


def fifths(runs: Sequence[Run]) -> tuple[list[float], list[float]]:
    """Each run's mean over the first fifth of its curve, and over the last."""
    points = len(runs[0].curve) // 5
    first, last = (
        [statistics.fmean(run.curve[part]) for run in runs] for part in (slice(points), slice(-points, None))
    )
    return first, last


def overview(columns: Mapping[str, Runs]) -> str:
    """The first and the last fifth of the tasks, with the least last error of each column in bold."""
    cells: dict[str, list[str]] = {}
    for by_method in columns.values():
        means = {label: np.mean(fifths(runs), axis=1) for label, runs in by_method.items()}
        least = np.nanmin([last for _, last in means.values()])
        for label, (first, last) in means.items():
            mark = "**" * (f"{last:.3f}" == f"{least:.3f}")
            cells.setdefault(label, []).append(f"{first:.3f} → {mark}{last:.3f}{mark}")
    return markdown(["Method", *columns], [[label, *row] for label, row in cells.items()])


def details(by_method: Runs) -> str:
    rows = [
        [
            label,
            f"{runs[0].learning_rate:g}",
            f"{runs[0].knob:g}" if runs[0].knob else "",
            *map(cell, fifths(runs)),
            cell([statistics.fmean(run.curve) for run in runs]),
            _dormant(runs),
        ]
        for label, runs in by_method.items()
    ]
    return markdown(["Method", "Learning rate", "Knob", "First fifth", "Last fifth", "All", "Dormant"], rows)


def returns(by_method: Runs) -> str:
    def whole(values: Sequence[float]) -> str:
        return f"{statistics.fmean(values):.0f} ±{standard_error(values):.0f}"

    rows = [
        [
            label,
            *map(whole, fifths(runs)),
            whole([statistics.fmean(run.curve) for run in runs]),
            _dormant(runs),
        ]
        for label, runs in by_method.items()
    ]
    return markdown(["Method", "Return, first fifth", "Last fifth", "Whole run", "Dormant"], rows)


def plot(grid: Mapping[str, Mapping[str, Runs]], path: Path) -> None:
    """`grid` holds runs by optimizer and problem."""
    columns = len(next(iter(grid.values())))
    figure = Figure(figsize=(3 * columns + 2, 2.6 * len(grid)), layout="constrained")
    rows = figure.subplots(len(grid), columns, squeeze=False)
    for row, (optimizer, problems) in zip(rows, grid.items(), strict=True):
        for axes, (name, by_method) in zip(row, problems.items(), strict=True):
            for label, runs in by_method.items():
                curve = np.mean([run.curve for run in runs], axis=0)
                style = {"color": "black", "linestyle": _OURS[label]} if label in _OURS else {}
                axes.plot(
                    range(1, len(curve) + 1),
                    curve,
                    label=label,
                    linewidth=1,
                    **style,
                )
            axes.set(title=f"{name}, {optimizer}", xlabel="Task")
        row[0].set(ylabel="Online error")
    figure.legend(*rows[0, 0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=90)


def _dormant(runs: Sequence[Run]) -> str:
    return f"{statistics.fmean(run.dormant for run in runs):.0%}"
