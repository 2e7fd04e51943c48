"""Prints results as a table and saves them as CSV."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

Row = Mapping[str, object]


def publish(rows: Sequence[Row], details: Row, path: Path) -> None:
    """`details`, such as the hardware, are printed once and repeated in every row of the file."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([str(row.get(column, "")) for column in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    write_csv(path, [*columns, *details], [{**row, **details} for row in rows])
    print(f"\n{'; '.join(map(str, details.values()))}\nSaved {path}")


def write_csv(path: Path, columns: Sequence[str], rows: Sequence[Row]) -> None:
    """The file is replaced in one step, so an interruption never leaves half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    partial.replace(path)
