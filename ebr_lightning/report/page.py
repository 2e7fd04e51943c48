"""Lays the runs out side by side, as one HTML page."""

import math
from collections.abc import Iterator, Sequence
from html import escape

import plotly.graph_objects as go
import torch
from plotly.offline import get_plotlyjs

from ebr_lightning.monitors import Diagnosis
from ebr_lightning.monitors.diagnosis import HEADINGS, shown
from ebr_lightning.report import figures
from ebr_lightning.report.write import Run

_STYLE = """
body { margin: 0 auto; max-width: max(1120px, 720px * var(--runs)); padding: 8px 24px 48px;
       font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #f4f6f8; }
h1 { font-size: 26px; margin: 20px 0 14px; }
h2 { font-size: 19px; margin: 30px 0 2px; }
h3 { font-size: 14px; margin: 0 0 4px; }
h3, p { overflow-wrap: anywhere; }
.note { margin: 0 0 10px; color: #566173; font-size: 14px; }
.row { display: grid; gap: 16px; margin-bottom: 16px;
       grid-template-columns: repeat(auto-fit, minmax(min(var(--least), 100%), 1fr)); }
.card { min-width: 0; padding: 14px 16px; background: #fff; border: 1px solid #dfe3e9; border-radius: 8px; }
.verdict { min-height: 2.9em; margin: 0 0 10px; font-size: 17px; }
dl { display: flex; flex-wrap: wrap; gap: 6px 26px; margin: 0; }
dt { color: #566173; font-size: 13px; }
dd { margin: 0; font-size: 22px; font-weight: 600; }
.scroll { max-height: 560px; overflow: auto; white-space: nowrap; }
table { width: 100%; border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: 3px 8px; text-align: right; border-bottom: 1px solid #eef0f4; }
th { position: sticky; top: 0; background: #fff; color: #566173; font-weight: 600; }
:is(th, td):nth-child(-n + 2) { text-align: left; }
tr:last-child td { font-weight: 600; }
"""

_SHARES = {
    "one_sided": ("One-sided neurons", "Neurons whose pre-activation had the same sign for all the data."),
    "saturated": ("Saturated neurons", "Outputs of bounded activations beyond 90% of their range."),
}
_NORMS = {"trace": "trace", "frobenius_norm": "Frobenius norm", "spectral_norm": "top eigenvalue"}
# The Fisher heat map's colours span at most this many powers of ten.
_DECADES = 10


def page(runs: Sequence[Run]) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Neuron health</title><style>{_STYLE}</style><script>{get_plotlyjs()}</script></head>\n"
        f'<body style="--runs: {len(runs)}"><h1>Neuron health</h1>\n'
        f"{''.join(_sections(runs))}</body></html>\n"
    )


def _sections(runs: Sequence[Run]) -> Iterator[str]:
    yield _side_by_side(runs, [_summary(run.diagnosis) if run.diagnosis else None for run in runs])
    for quantity, (title, note) in _SHARES.items():
        yield _section(title, note, _side_by_side(runs, [_share_chart(run, quantity) for run in runs]))
    charts = [
        _chart(figures.evidence_ranges(run.diagnosis, _colour(index))) if run.diagnosis else None
        for index, run in enumerate(runs)
    ]
    note = "At the latest measurement. A dot is a layer's median neuron, and its bar spans the middle 80%."
    yield _section("Evidence against the threshold", note, _side_by_side(runs, charts))
    note = "How strongly the predictions respond to the weights: the whole model, then each layer's trace."
    yield _section("Fisher information", note, _fisher_curves(runs) + _fisher_maps(runs))
    tables = [_table(run.diagnosis) if run.diagnosis else None for run in runs]
    yield _section("Layers", "At the latest measurement.", _side_by_side(runs, tables, least_width=960))


def _section(title: str, note: str, content: str) -> str:
    return content and f'<h2>{title}</h2><p class="note">{note}</p>{content}\n'


def _side_by_side(runs: Sequence[Run], contents: Sequence[str | None], least_width: int = 440) -> str:
    if not any(contents):
        return ""
    cards = []
    for index, (run, content) in enumerate(zip(runs, contents, strict=True)):
        title = run.name and f'<h3 style="color: {_colour(index)}">{escape(run.name)}</h3>'
        content = content or '<p class="note">Not measured in this run.</p>'
        cards.append(title + content)
    return _row(cards, least_width)


def _row(cards: Sequence[str], least_width: int) -> str:
    """Cards that would be narrower than `least_width` pixels wrap to the next line."""
    content = "".join(f'<div class="card">{card}</div>' for card in cards)
    return content and f'<div class="row" style="--least: {least_width}px">{content}</div>'


def _summary(diagnosis: Diagnosis) -> str:
    totals = "".join(
        f"<div><dt>{heading}</dt><dd>{shown(quantity, total)}</dd></div>"
        for quantity, heading in HEADINGS.items()
        if quantity != "evidence" and (total := diagnosis.total(quantity)) is not None
    )
    omissions = "".join(f'<p class="note">{escape(line)}</p>' for line in diagnosis.omissions())
    return f'<p class="verdict">{escape(diagnosis.verdict)}</p>{omissions}<dl>{totals}</dl>'


def _share_chart(run: Run, quantity: str) -> str | None:
    if run.health is not None and quantity in run.health and len(run.health.steps) > 1:
        return _chart(figures.share_map(run.health, quantity))
    if run.diagnosis is not None and run.diagnosis.total(quantity) is not None:
        return _chart(figures.share_bars(run.diagnosis, quantity))
    return None


def _fisher_curves(runs: Sequence[Run]) -> str:
    cards = []
    for quantity, title in _NORMS.items():
        lines = [
            (run.name, _colour(index), run.fisher)
            for index, run in enumerate(runs)
            if run.fisher is not None and quantity in run.fisher
        ]
        if lines:
            cards.append(_chart(figures.curves(lines, quantity, title)))
    return _row(cards, least_width=280)


def _fisher_maps(runs: Sequence[Run]) -> str:
    """All runs share one colour scale."""
    histories = [run.fisher if run.fisher and run.fisher.layers("trace") else None for run in runs]
    traces = torch.cat([torch.empty(0), *(each.by_layer("trace").flatten() for each in histories if each)])
    powers = traces.log10()
    powers = powers[powers.isfinite()]
    if not len(powers):
        return ""
    high = math.floor(powers.max()) + 1
    decades = max(math.floor(powers.min()), high - _DECADES), high
    charts = [_chart(figures.fisher_map(each, decades)) if each else None for each in histories]
    return _side_by_side(runs, charts)


def _table(diagnosis: Diagnosis) -> str:
    headings, *rows = diagnosis.table()
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    return f'<div class="scroll"><table><tr>{head}</tr>{body}</table></div>'


def _chart(figure: go.Figure) -> str:
    return figure.to_html(full_html=False, include_plotlyjs=False, config={"displayModeBar": False})


def _colour(index: int) -> str:
    return figures.RUN_COLOURS[index % len(figures.RUN_COLOURS)]
