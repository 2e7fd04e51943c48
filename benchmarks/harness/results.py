"""Measurements in a CSV file that survives an interruption, and the tables made from them."""

import csv
import hashlib
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from benchmarks.harness.spec import Measurement
from benchmarks.harness.tables import write_csv

# Measurements by task and method.
Grid = dict[str, dict[str, list[Measurement]]]

Record = TypeVar("Record", bound=NamedTuple)

_PARSERS = {int: int, float: float, tuple[float, ...]: lambda text: tuple(map(float, text.split()))}


def digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:10]


class Results(Generic[Record]):
    """Rows are found by `settings`, a digest of all that decides a run, so a changed run is never reused.

    `record` is a named tuple of numbers and tuples of floats, and has a `seed`.
    """

    def __init__(self, path: Path, record: type[Record]) -> None:
        self.path, self.record = path, record
        self._columns = ["task", "method", "settings", *record._fields, "hardware", "versions"]
        self._rows = self._read()

    def find(self, settings: str, seeds: Sequence[int]) -> list[Record]:
        kinds = self.record.__annotations__
        return [
            self.record(*(_PARSERS[kind](row[name]) for name, kind in kinds.items()))
            for row in self._rows
            if row["settings"] == settings and int(row["seed"]) in seeds
        ]

    def add(self, labels: Mapping[str, str], records: Iterable[Record]) -> None:
        new = [
            {**labels, **{name: _text(value) for name, value in each._asdict().items()}} for each in records
        ]
        self._rows = [*self._read(), *new]
        write_csv(self.path, self._columns, self._rows)

    def _read(self) -> list[dict[str, str]]:
        if not self.path.exists():
            return []
        with self.path.open(newline="", encoding="utf-8-sig") as file:
            reader = csv.DictReader(file)
            if reader.fieldnames != self._columns:
                raise ValueError(f"{self.path} is not a results file. Move it, or choose another --out.")
            return list(reader)


def _text(value: float | tuple[float, ...]) -> str:
    if isinstance(value, tuple):
        return " ".join(f"{each:.4g}" for each in value)
    return f"{value:.5g}" if isinstance(value, float) else str(value)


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


def save_and_print(text: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n", encoding="utf-8")
    print(text)
