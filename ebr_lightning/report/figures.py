"""The report's charts. Layers run down the side of each, first layer at the top."""

import html
import math
from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

from ebr_lightning.monitors import Diagnosis, History
from ebr_lightning.monitors.diagnosis import HEADINGS, shown

RUN_COLOURS = ("#c2571a", "#1f6fb2", "#2e8b57", "#8a4fb5", "#6b7280")
_FAULT = "#b42318"
_FAULT_SCALE = ((0, "#f4f6f8"), (0.15, "#fde3b8"), (0.5, "#f08a4b"), (1, "#8f1710"))
_GRID = "#e6e9ee"
_LEGEND = {"orientation": "h", "y": 1, "yanchor": "bottom"}
_LABEL_LENGTH = 28
_MAX_LABELS = 25
# Evidence is drawn on a log scale, which ends at this share of the threshold.
_FLOOR = 0.01

Line = tuple[str, str, History]
"""A run's name, colour and history."""


def share_map(history: History, quantity: str) -> go.Figure:
    """A share of each layer's neurons over the steps, as a heat map."""
    colours = {"colorscale": _FAULT_SCALE, "zmin": 0, "zmax": 1}
    values = history.by_layer(quantity).numpy()
    return _heat_map(history, quantity, values, "%{z:.1%}", {"tickformat": ".0%"}, **colours)


def fisher_map(history: History, decades: tuple[int, int]) -> go.Figure:
    """Each layer's trace, with colours from 10 ** decades[0] to 10 ** decades[1]."""
    traces = history.by_layer("trace")
    low, high = decades
    ticks = list(range(high, low - 1, -math.ceil((high - low) / 6)))
    bar = {"tickvals": ticks, "ticktext": [f"10<sup>{tick}</sup>" for tick in ticks]}
    style = {"colorscale": "Viridis", "zmin": low, "zmax": high, "customdata": traces.numpy()}
    return _heat_map(
        history, "trace", traces.log10().clamp_min(low).numpy(), "%{customdata:.3g}", bar, **style
    )


def share_bars(diagnosis: Diagnosis, quantity: str) -> go.Figure:
    """A share of each layer's neurons at one measurement."""
    layers = [layer for layer in diagnosis.layers if getattr(layer, quantity) is not None]
    names = [layer.name for layer in layers]
    bars = go.Bar(
        x=[getattr(layer, quantity) for layer in layers],
        y=_texts(names),
        orientation="h",
        marker={"color": _FAULT, "line": {"width": 0}},
        hovertemplate="%{y}: %{x:.1%}<extra></extra>",
    )
    figure = _by_layer([bars], names, title=HEADINGS[quantity], range=[0, 1.02], tickformat=".0%")
    return figure.update_layout(bargap=0.25 if len(layers) <= 50 else 0)


def scales(diagnosis: Diagnosis, colour: str) -> go.Figure:
    """The scale and the size of each layer's pre-activations, on a log axis."""
    names = [layer.name for layer in diagnosis.layers]
    lines = [
        go.Scatter(
            x=[getattr(layer, field) or None for layer in diagnosis.layers],  # A log scale has no zero.
            y=_texts(names),
            name=title,
            mode="lines+markers",
            line={"color": shade, "width": 1.5},
            marker={"size": 3 if len(names) > 50 else 7},
            hovertemplate="%{y}: %{x:.3g}",
        )
        for field, title, shade in (("magnitude", "size", "#a8b0bd"), ("scale", "scale", colour))
    ]
    # The axis spans 0.1 to 10 at least, so that a level signal looks level.
    powers = [math.log10(x) for line in lines for x in (*line.x, 0.1, 10) if x and math.isfinite(x)]
    span = [min(powers) - 0.2, max(powers) + 0.2]
    step = math.ceil((span[1] - span[0]) / 8)
    figure = _by_layer(lines, names, type="log", range=span, dtick=step, exponentformat="power")
    # The axis cannot show a scale that is zero, infinite or NaN, so the first of those gets a label.
    # Unlike ticks, labels are placed by index: Plotly would take the name "4" for the index 4.
    for at, layer in enumerate(diagnosis.layers):
        if layer.scale is not None and not 0 < layer.scale < math.inf:
            label = {"text": f"scale {shown('scale', layer.scale)}", "font_color": _FAULT, "showarrow": False}
            figure.add_annotation(x=0, xref="paper", y=at, **label)
            break
    return figure.update_layout(showlegend=True, legend=_LEGEND)


def evidence_ranges(diagnosis: Diagnosis, colour: str) -> go.Figure:
    """Each layer's median evidence and the middle 80% of its neurons, against the threshold."""
    threshold, names = diagnosis.threshold_fraction, [layer.name for layer in diagnosis.layers]
    floor, is_crowded = threshold * _FLOOR, len(names) > 50
    quantiles = [layer.evidence_quantiles for layer in diagnosis.layers]
    drawn = [[max(value, floor) for value in each] for each in quantiles]
    spread = {
        "array": [high - median for _, median, high in drawn],
        "arrayminus": [median - low for low, median, _ in drawn],
        "color": f"rgba{(*bytes.fromhex(colour[1:]), 0.35)}",
        "thickness": 2 if is_crowded else 4,
        "width": 0,
    }
    medians = go.Scatter(
        x=[median for _, median, _ in drawn],
        y=_texts(names),
        mode="markers",
        marker={"color": colour, "size": 4 if is_crowded else 8},
        error_x=spread,
        customdata=quantiles,
        hovertemplate="%{y}: %{customdata[1]:.3g} (%{customdata[0]:.3g} to %{customdata[2]:.3g})"
        "<extra></extra>",
    )
    decades = [10.0**power for power in range(math.floor(math.log10(floor * 3)) + 1, 1)]
    figure = _by_layer(
        [medians],
        names,
        title="evidence on the weaker side, per row",
        type="log",
        range=[math.log10(floor) - 0.1, 0.05],
        tickvals=[floor, *decades],
        ticktext=[f"≤ {floor:g}", *(f"{decade:g}" for decade in decades)],
    )
    zone = {"yref": "paper", "y0": 0, "y1": 1, "x1": threshold}
    figure.add_shape(type="rect", x0=floor / 2, fillcolor=_FAULT, opacity=0.06, line_width=0, **zone)
    figure.add_shape(type="line", x0=threshold, line={"color": _FAULT, "dash": "dash", "width": 1.5}, **zone)
    label = {"text": "threshold", "font_color": _FAULT, "showarrow": False, "yanchor": "bottom"}
    return figure.add_annotation(x=math.log10(threshold), y=1, yref="paper", **label)


def curves(runs: Sequence[Line], quantity: str, title: str) -> go.Figure:
    """The whole model's `quantity` over the steps."""
    lines = [
        go.Scatter(
            x=history.steps,
            y=history.series(quantity).tolist(),
            name=_text(name),
            mode="lines+markers" if len(history.steps) < 20 else "lines",
            line={"color": colour},
            hovertemplate="step %{x}: %{y:.3g}<extra></extra>",
        )
        for name, colour, history in runs
    ]
    values = [value for line in lines for value in line.y if math.isfinite(value)]
    is_log = min(values) > 0 and max(values) > 10 * min(values)
    axis = {"title": title, "type": "log" if is_log else "linear", "tickformat": ".3~g", "nticks": 4}
    return _figure(lines, 240, {"title": "step"}, axis).update_layout(
        showlegend=len(runs) > 1, legend=_LEGEND
    )


def _heat_map(history: History, quantity: str, values: Any, hover: str, bar: dict, **style: Any) -> go.Figure:
    names = history.layers(quantity)
    cells = go.Heatmap(
        x=history.steps,
        y=_texts(names),
        z=values,
        ygap=1 if len(names) <= 50 else 0,
        colorbar={"thickness": 10, "outlinewidth": 0, **bar},
        hovertemplate=f"%{{y}}, step %{{x}}: {hover}<extra></extra>",
        hoverongaps=False,
        **style,
    )
    return _by_layer([cells], names, title="step", showgrid=False)


def _by_layer(traces: list, names: Sequence[str], **x_axis: Any) -> go.Figure:
    """A figure with the layers down its side. In a deep model only some of them are labelled."""
    labelled = range(0, len(names), math.ceil(len(names) / _MAX_LABELS) if len(names) > 32 else 1)
    y_axis = {
        "type": "category",  # Otherwise Plotly takes a Sequential's names "0", "2" and so on for numbers.
        "range": [len(names) - 0.5, -0.5],
        "tickvals": _texts([names[index] for index in labelled]),
        "ticktext": _texts([_shortened(names[index]) for index in labelled]),
        "tickfont": {"size": 11},
        "ticklabelstandoff": 4,
        "title": "layer" if all(name.isdigit() for name in names) else None,
        "showgrid": False,
    }
    return _figure(traces, min(max(80 + 14 * len(names), 190), 600), x_axis, y_axis)


def _figure(traces: list, height: int, x_axis: dict, y_axis: dict) -> go.Figure:
    axis = {"automargin": True, "gridcolor": _GRID, "zeroline": False, "title_standoff": 8}
    layout = {
        "template": "none",
        "height": height,
        "margin": {"l": 10, "r": 10, "t": 22, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#3d4654"},
        "showlegend": False,
        "xaxis": axis | x_axis,
        "yaxis": axis | y_axis,
    }
    return go.Figure(traces, layout)


def _shortened(name: str) -> str:
    """Clips the longest parts first, as it is the block's number that tells one layer from the next."""
    for length in range(_LABEL_LENGTH, 3, -1):
        clipped = ".".join(
            part if len(part) <= length else f"{part[: length - 1]}…" for part in name.split(".")
        )
        if len(clipped) <= _LABEL_LENGTH:
            break
    return clipped


def _text(name: str) -> str:
    """Escapes a name, because Plotly would read HTML tags and entities in it."""
    return html.escape(name, quote=False)


def _texts(names: Sequence[str]) -> list[str]:
    return [_text(name) for name in names]
