"""Measurements in a CSV file that survives an interruption, and the tables made from them."""

import csv
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from benchmarks.harness.spec import Measurement

# Measurements by task and method.
Grid = dict[str, dict[str, list[Measurement]]]

_COLUMNS = ["task", "method", "settings", *Measurement._fields, "hardware", "versions"]


class Results:
    """Rows are found by `settings`, a digest of all that decides a run, so a changed run is never reused."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def find(self, settings: str, seeds: Sequence[int]) -> list[Measurement]:
        return [
            Measurement(
                int(row["seed"]), int(row["epoch"]), *(float(row[name]) for name in Measurement._fields[2:])
            )
            for row in self._read()
            if row["settings"] == settings and int(row["seed"]) in seeds
        ]

    def add(self, labels: Mapping[str, str], measurements: Iterable[Measurement]) -> None:
        """The file is replaced in one step, so it always holds whole runs."""
        new = [
            {**labels, **{name: f"{value:.5g}" for name, value in each._asdict().items()}}
            for each in measurements
        ]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(".partial")
        with partial.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, _COLUMNS, lineterminator="\n")
            writer.writeheader()
            writer.writerows([*self._read(), *new])
        partial.replace(self.path)

    def _read(self) -> list[dict[str, str]]:
        if not self.path.exists():
            return []
        with self.path.open(newline="", encoding="utf-8-sig") as file:
            reader = csv.DictReader(file)
            if reader.fieldnames != _COLUMNS:
                raise ValueError(f"{self.path} is not a results file. Move it, or choose another --out.")
            return list(reader)


def final(measurements: Iterable[Measurement], field: str = "test_score") -> list[float]:
    """Each seed's last value."""
    last = {each.seed: each for each in sorted(measurements)}
    return [getattr(each, field) for each in last.values()]


def standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.nan


def cell(values: Sequence[float]) -> str:
    """The mean, with its standard error where that reaches 0.005."""
    if not values:
        return ""
    mean, error = statistics.fmean(values), standard_error(values)
    return f"{mean:.3f} ±{error:.3f}" if error >= 0.005 else f"{mean:.3f}"


def small_cell(values: Sequence[float]) -> str:
    """The mean and its standard error, for values too small for three decimals."""
    if len(values) < 2:
        return "".join(f"{value:.2e}" for value in values)
    return f"{statistics.fmean(values):.2e} ±{standard_error(values):.0e}"


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
