"""Tables for a terminal, in which users' text, such as a layer's name, stays text."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Escapes control characters, so that they cannot break a line or steer the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def in_columns(rows: Sequence[Sequence[str]], numbers_from: int | None = None) -> str:
    """One line for each row. The columns from `numbers_from` on are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    split = len(widths) if numbers_from is None else numbers_from
    lines = [
        [*map(str.ljust, row[:split], widths), *map(str.rjust, row[split:], widths[split:])] for row in cells
    ]
    return "\n".join("  ".join(line).rstrip() for line in lines)
