"""Lays the runs out side by side, as one HTML page."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from html import escape

import plotly.graph_objects as go
import torch
from plotly.offline import get_plotlyjs

from ebr_lightning.monitors import Diagnosis, Finding, History
from ebr_lightning.monitors.diagnosis import SHARES, shown
from ebr_lightning.report import figures
from ebr_lightning.report.runs import Run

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
.card > .note:last-child { margin: 0; }
.finding { margin: 4px 0 14px; padding: 2px 12px; border-left: 4px solid #b42318; }
.finding.none { border-color: #2e8b57; }
.finding p { margin: 0 0 4px; }
.verdict { font-size: 18px; font-weight: 600; }
pre { margin: 6px 0 0; padding: 8px 10px; background: #f4f6f8; border-radius: 4px; white-space: pre-wrap; }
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

_SHARE_CHARTS = {
    "one_sided": ("One-sided neurons", "Neurons whose pre-activation had the same sign for all the data."),
    "saturated": ("Saturated neurons", "Outputs of bounded activations beyond 90% of their range."),
}
_NORMS = {"trace": "trace", "frobenius_norm": "Frobenius norm", "spectral_norm": "top eigenvalue"}
# The Fisher heat map's colours span at most this many powers of ten.
_DECADES = 10


def page(runs: Sequence[Run]) -> str:
    runs = [run._replace(colour=colour) for run, colour in zip(runs, itertools.cycle(figures.RUN_COLOURS))]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Neuron health</title><style>{_STYLE}</style><script>{get_plotlyjs()}</script></head>\n"
        f'<body style="--runs: {len(runs)}"><h1>Neuron health</h1>\n'
        f"{''.join(_sections(runs))}</body></html>\n"
    )


def _sections(runs: Sequence[Run]) -> Iterator[str]:
    def each_run(content: Callable[[Run, Diagnosis], str], least_width: int = 440) -> str:
        """A row with a card for each run. `content` fills those of the runs that have a diagnosis."""
        cards = [content(run, run.diagnosis) if run.diagnosis else None for run in runs]
        return _side_by_side(runs, cards, least_width)

    yield each_run(lambda run, diagnosis: _summary(diagnosis))
    yield _section(
        "Loss", "Of each measured training batch, before any callback adds a penalty.", _loss_curves(runs)
    )
    note = (
        "At the latest measurement. Scale is how much a pre-activation varies between samples, and size also "
        "counts its offset. Both should stay level with depth."
    )
    yield _section("Scale by layer", note, each_run(_scale_chart))
    for quantity, (title, note) in _SHARE_CHARTS.items():
        yield _section(title, note, each_run(functools.partial(_share_chart, quantity)))
    note = "At the latest measurement. A dot is a layer's median neuron, and its bar spans the middle 80%."
    yield _section("Evidence against the threshold", note, each_run(_evidence_chart))
    note = "How strongly the predictions respond to the weights: the whole model, then each layer's trace."
    yield _section("Fisher information", note, _fisher_curves(runs) + _fisher_maps(runs))
    tables = each_run(lambda run, diagnosis: _table(diagnosis), least_width=960)
    yield _section("Layers", "At the latest measurement.", tables)


def _section(title: str, note: str, content: str) -> str:
    """A section with no content is left out, heading and all."""
    return content and f'<h2>{title}</h2><p class="note">{note}</p>{content}\n'


def _side_by_side(runs: Sequence[Run], contents: Sequence[str | None], least_width: int = 440) -> str:
    if not any(contents):
        return ""
    cards = []
    for run, content in zip(runs, contents, strict=True):
        title = run.name and f'<h3 style="color: {run.colour}">{escape(run.name)}</h3>'
        content = content or _note("Not measured in this run.")
        cards.append(title + content)
    return _row(cards, least_width)


def _row(cards: Sequence[str], least_width: int) -> str:
    """Cards that would be narrower than `least_width` pixels wrap to the next line."""
    content = "".join(f'<div class="card">{card}</div>' for card in cards)
    return content and f'<div class="row" style="--least: {least_width}px">{content}</div>'


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def _summary(diagnosis: Diagnosis) -> str:
    findings = "".join(map(_finding, diagnosis.findings))
    findings = findings or f'<div class="finding none"><p class="verdict">{diagnosis.verdict}</p></div>'
    totals = "".join(
        f"<div><dt>{heading}</dt><dd>{shown(quantity, total)}</dd></div>"
        for quantity, heading in SHARES.items()
        if (total := diagnosis.total(quantity)) is not None
    )
    return f"{findings}{''.join(map(_note, diagnosis.omissions()))}<dl>{totals}</dl>"


def _finding(finding: Finding) -> str:
    code = f"<pre>{escape(finding.code)}</pre>" if finding.code else ""
    return (
        f'<div class="finding"><p class="verdict">{escape(finding.summary)}</p>'
        f"<p><strong>Likely cause.</strong> {escape(finding.cause)}</p>"
        f"<p><strong>Change.</strong> {escape(finding.change)}</p>{code}</div>"
    )


def _loss_curves(runs: Sequence[Run]) -> str:
    if lines := _lines(runs, [run.health for run in runs], "loss"):
        return _row([_curves(lines, "loss", "loss")], least_width=280)
    why = "No loss was recorded. Only a HealthMonitor on training steps sees the loss."
    return _row([_note(why)], least_width=280) if any(run.diagnosis for run in runs) else ""


def _scale_chart(run: Run, diagnosis: Diagnosis) -> str:
    if diagnosis.total("scale") is None:
        return _note("Not measured: the checkpoint is from a release that did not record scales.")
    if not any(0 < (layer.magnitude or 0) < math.inf for layer in diagnosis.layers):
        return _note("Every layer's pre-activations are zero, infinite or NaN.")
    return _chart(figures.scales(diagnosis, run.colour))


def _share_chart(quantity: str, run: Run, diagnosis: Diagnosis) -> str:
    """A heat map if the run has several measurements, bars if it has one, or a note if there is nothing."""
    shares = [getattr(layer, quantity) for layer in diagnosis.layers]
    if diagnosis.total(quantity) is None:
        return _note("This applies to none of the model's activations.")
    history = run.health if run.health and quantity in run.health and len(run.health.steps) > 1 else None
    values = history.by_layer(quantity) if history else torch.tensor([s for s in shares if s is not None])
    if not (values > 0).any():
        when = "at any measurement" if history else "in any layer"
        return _note(
            "There are none where the values are not NaN." if values.isnan().any() else f"None {when}."
        )
    return _chart(
        figures.share_map(history, quantity) if history else figures.share_bars(diagnosis, quantity)
    )


def _evidence_chart(run: Run, diagnosis: Diagnosis) -> str:
    if all(math.isnan(layer.evidence) for layer in diagnosis.layers):
        return _note("Every layer's evidence is NaN.")
    return _chart(figures.evidence_ranges(diagnosis, run.colour))


def _lines(runs: Sequence[Run], histories: Sequence[History | None], quantity: str) -> list[figures.Line]:
    return [
        (run.name, run.colour, history)
        for run, history in zip(runs, histories, strict=True)
        if history is not None and quantity in history
    ]


def _curves(lines: Sequence[figures.Line], quantity: str, title: str) -> str:
    if not any(history.series(quantity).isfinite().any() for *_, history in lines):
        return _note(f"The {title} is NaN or infinite at every measurement.")
    return _chart(figures.curves(lines, quantity, title))


def _fisher_curves(runs: Sequence[Run]) -> str:
    cards = []
    for quantity, title in _NORMS.items():
        if lines := _lines(runs, [run.fisher for run in runs], quantity):
            cards.append(_curves(lines, quantity, title))
    return _row(cards, least_width=280)


def _fisher_maps(runs: Sequence[Run]) -> str:
    """A heat map of the layers' traces for each run. They share one colour scale, so that runs compare."""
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
