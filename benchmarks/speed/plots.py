"""The bar chart that both speed benchmarks draw."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness.tables import Row

_OURS = {"ours": "#0b5cad", "callback": "#0b5cad", "regularizer": "#6aaee8"}
_PEERS = ["#555555", "#999999", "#c97b1d", "#ecc089"]


def plot_added_time(rows: Sequence[Row], reference: str, details: Row, path: Path) -> None:
    """Each contender's added time, from the "+ms" columns, as a share of what `reference` adds."""
    names = [column.removesuffix(" +ms") for column in rows[0] if column.endswith(" +ms")]
    colors = {name: color for name, color in _OURS.items() if name in names}
    colors |= dict(
        zip([name for name in names if name not in (*_OURS, "mixin", "defaults")], _PEERS, strict=False)
    )
    figure = Figure(figsize=(8, 1.4 + 0.13 * (len(colors) + 1) * len(rows)), layout="constrained")
    axes = figure.subplots()
    height = 1 / (len(colors) + 1)
    for index, (name, color) in enumerate(colors.items()):
        shares = [float(str(row[f"{name} +ms"])) / float(str(row[f"{reference} +ms"])) for row in rows]
        positions = [case + (index - (len(colors) - 1) / 2) * height for case in range(len(rows))]
        axes.bar_label(
            axes.barh(positions, shares, height, label=name, color=color), fmt="%.2f", fontsize=7, padding=2
        )
    axes.set_yticks(range(len(rows)), [str(row["case"]) for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel(f"Time added, relative to '{reference}' (lower is better)")
    axes.set_title("; ".join(map(str, details.values())), fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(colors), frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)
