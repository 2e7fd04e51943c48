import base64
import json
import math
import re
from collections import OrderedDict
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from torch import nn

from ebr_lightning import FisherMonitor, HealthMonitor, diagnose, write_report
from tests.monitors.models import RELEASED, SickNet, mlp
from tests.trainer.harness import loader, make_trainer


class Page(HTMLParser):
    """The tags, the visible text, and each chart's traces."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.charts, self.layouts = [], [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not dict(attributes).keys() & {"src", "href"}

    def handle_data(self, data):
        if self.lasttag != "script":
            self.text.append(data)
        elif call := re.search(r'Plotly\.newPlot\(\s*"[-\w]+",\s*', data[:2000]):
            traces, end = json.JSONDecoder().raw_decode(data, call.end())
            self.charts.append(traces)
            self.layouts.append(json.JSONDecoder().raw_decode(data, data.index("{", end))[0])


def test_two_runs_side_by_side_from_monitors_and_from_a_checkpoint(tmp_path):
    pytest.importorskip("plotly")
    monitors = [HealthMonitor(2), FisherMonitor(2)]
    trainer = make_trainer(callbacks=list(monitors), limit_val_batches=0)
    trainer.fit(SickNet(), loader())
    trainer.save_checkpoint(tmp_path / "run.ckpt")
    page = Page(
        write_report(tmp_path / "new/report.html", {"live": monitors, "saved": tmp_path / "run.ckpt"})
    )
    kinds = [" ".join(trace["type"] for trace in chart) for chart in page.charts]
    assert kinds == [
        *["scatter scatter"] * 3,
        *["heatmap"] * 4,
        *["scatter"] * 2,
        *["scatter scatter"] * 3,
        *["heatmap"] * 2,
    ]
    loss, live_scales, saved_scales, *charts = page.charts
    assert loss[1]["y"] == monitors[0].history.series("loss").tolist()
    assert (
        live_scales[1]["x"] == saved_scales[1]["x"] == [layer.scale for layer in monitors[0].diagnosis.layers]
    )
    assert charts[0] == charts[1]
    (cells,) = charts[2]
    assert (cells["x"], cells["y"]) == ([0, 2, 4, 6], ["blocks.0.second", "blocks.1.second"])
    drawn = np.frombuffer(base64.b64decode(cells["z"]["bdata"]), cells["z"]["dtype"])
    assert drawn[4:].tolist() == monitors[0].history.series("saturated", "blocks.1.second").tolist()
    assert charts[6][1]["y"] == monitors[1].history.series("trace").tolist()
    assert page.text.count(monitors[0].diagnosis.verdict) == 2


def test_names_stay_text(tmp_path, capsys):
    pytest.importorskip("plotly")
    name = "</script><b>é&amp;\x1b[2J"
    model = nn.Sequential(
        OrderedDict([(name, nn.Linear(8, 8)), ("act", nn.ReLU()), ("head", nn.Linear(8, 1))])
    )
    model[0].bias.data.fill_(-50)
    diagnosis = diagnose(model, [torch.randn(99, 8)], report=tmp_path / "one.html")
    assert "\x1b" not in capsys.readouterr().out
    for page in (Page(tmp_path / "one.html"), Page(write_report(tmp_path / "two.html", {name: diagnosis}))):
        assert "b" not in page.tags
        assert {name, diagnosis.verdict} <= set(page.text)
        assert page.charts[0][0]["y"] == ["&lt;/script&gt;&lt;b&gt;é&amp;amp;\x1b[2J"]


def test_a_report_of_nothing_is_refused_and_overwrites_nothing(tmp_path):
    torch.save({"state_dict": {}}, tmp_path / "plain.ckpt")
    (path := tmp_path / "report.html").write_text("earlier")
    for runs, message in [
        (HealthMonitor(), "measured nothing"),
        (tmp_path / "plain.ckpt", "holds no measurement"),
        ({"a": mlp()}, "not Sequential"),
        ({"a": []}, "is empty"),
        ({}, "no run"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            write_report(path, runs)
    with pytest.raises(TypeError, match="path must be"):
        write_report(HealthMonitor(), path)
    assert path.read_text() == "earlier"


def test_numbered_layers_get_their_own_labels(tmp_path):
    pytest.importorskip("plotly")
    diagnose(mlp(*[nn.ReLU()] * 3), [torch.randn(20, 8)], report=tmp_path / "report.html")
    axis = Page(tmp_path / "report.html").layouts[0]["yaxis"]
    # Plotly would take the index 2 for the layer that is named "2".
    assert axis["tickvals"] == axis["ticktext"] == ["0", "2", "4"]


def test_the_findings_come_first_and_a_blank_plot_says_why(tmp_path):
    pytest.importorskip("plotly")
    diagnosis = diagnose(mlp(nn.ReLU()), [torch.full((20, 8), math.nan)], report=tmp_path / "nan.html")
    page, (finding,) = Page(tmp_path / "nan.html"), diagnosis.findings
    assert page.text.index(finding.summary) < page.text.index(finding.code) < page.text.index("Loss")
    assert not page.charts
    for why in ("No loss was recorded", "zero, infinite or NaN", "applies to none", "evidence is NaN"):
        assert why in " ".join(page.text)
    diagnose(mlp(nn.Tanh()), [torch.randn(200, 8)], report=tmp_path / "sound.html")
    assert "None in any layer." in Page(tmp_path / "sound.html").text


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(RELEASED.read_bytes()[:3000]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_text("epoch,loss"), "not a PyTorch checkpoint"),
        (lambda path: torch.save(torch.ones(3), path), "holds no measurement"),
        (lambda path: torch.save({"callbacks": [1]}, path), "holds no measurement"),
        (lambda path: torch.save(mlp(), path), "safe_globals"),
        (lambda path: torch.save({"group": "health", "format_version": 2}, path), "cannot be read"),
        (lambda path: torch.save({"group": "health", "format_version": 9}, path), "format version 9"),
    ],
)
def test_a_bad_checkpoint_is_named(write, message, tmp_path):
    write(tmp_path / "bad.ckpt")
    with pytest.raises(ValueError, match=f"bad.ckpt.*{message}"):
        write_report(tmp_path / "report.html", tmp_path / "bad.ckpt")


def test_a_checkpoint_is_never_overwritten(tmp_path):
    (path := tmp_path / "run.ckpt").write_bytes(RELEASED.read_bytes())
    (tmp_path / "link.html").hardlink_to(path)
    for target in (path, tmp_path / "link.html", tmp_path / "new/../run.ckpt"):
        with pytest.raises(ValueError, match="another file"):
            write_report(target, {"run": [str(path)]})
    assert path.read_bytes() == RELEASED.read_bytes()


def test_a_report_of_release_0_1_and_of_a_plain_loop(tmp_path):
    pytest.importorskip("plotly")
    model, monitor = mlp(nn.ReLU()), HealthMonitor(1)
    for loss in (3.0, 2.0):
        with monitor.watching(model):
            model(torch.randn(64, 8))
        monitor.step(loss)
    torch.save({"model": model.state_dict(), "health": monitor.state_dict()}, tmp_path / "loop.pt")
    page = Page(write_report(tmp_path / "report.html", {"old": RELEASED, "loop": tmp_path / "loop.pt"}))
    assert [(line["name"], line["y"]) for line in page.charts[0]] == [("loop", [3, 2])]
    assert "100% of the neurons of layer net.2 are dead or dormant." in page.text
    assert "did not record scales" in " ".join(page.text)


def test_a_scale_that_cannot_be_drawn_is_labelled_at_its_own_layer(tmp_path):
    pytest.importorskip("plotly")
    model = mlp(*[nn.ReLU()] * 3)
    nn.init.zeros_(model[4].weight)
    diagnose(model, [torch.randn(20, 8)], report=tmp_path / "report.html")
    (label,) = Page(tmp_path / "report.html").layouts[0]["annotations"]
    assert (label["text"], label["y"]) == ("scale 0", 2)


def test_every_monitor_in_a_checkpoint_is_shown(tmp_path):
    pytest.importorskip("plotly")
    monitors = [HealthMonitor(), HealthMonitor(on="validation")]
    trainer = make_trainer(callbacks=list(monitors), max_epochs=1)
    trainer.fit(SickNet(), loader(), loader())
    trainer.save_checkpoint(tmp_path / "run.ckpt")
    page = Page(write_report(tmp_path / "report.html", {"run": tmp_path / "run.ckpt"}))
    assert {"run", "run HealthMonitor[validation]"} <= set(page.text)
    _, *scales = page.charts[:3]
    for chart, monitor in zip(scales, monitors, strict=True):
        assert chart[1]["x"] == [layer.scale for layer in monitor.diagnosis.layers]
