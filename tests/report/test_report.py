import base64
import copy
import json
import math
import re
from collections import OrderedDict
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from ebr_lightning import FisherMonitor, HealthMonitor, diagnose, write_report
from tests.monitors.models import SickNet, assert_health, health, mlp
from tests.trainer.harness import assert_untouched, dataset, loader, make_trainer


def test_diagnose_prints_every_layer_and_leaves_no_mark(capsys):
    model = SickNet()
    model.head = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(), model.head)
    model.blocks[0].eval()
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    modes = [module.training for module in model.modules()]
    diagnosis = diagnose(model, DataLoader(dataset(), batch_size=11, shuffle=True))
    assert_health(diagnosis, model.expected(dataset().tensors[0]))
    printed = capsys.readouterr().out.splitlines()
    assert printed[1].split()[:5] == [
        "blocks.0.first",
        "relu",
        "6",
        "56",
        f"{diagnosis.layers[0].one_sided:.1%}",
    ]
    assert printed[-1] == diagnosis.verdict
    assert_untouched(model)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert modes == [module.training for module in model.modules()]
    assert model.head[0].track_running_stats


def test_channels_in_place_activations_and_a_new_batch_norm():
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Conv2d(4, 5, 1), nn.Sigmoid()]
    model, x = nn.Sequential(*layers, nn.Conv2d(5, 1, 1), nn.Sigmoid()), torch.randn(3, 2, 6, 6) + 9
    diagnosis = diagnose(model, [x])
    first, second = (model[:end](x).movedim(1, -1).flatten(0, 2).detach() for end in (2, 4))
    sigmoid = health(second, second.sigmoid(), scaled=2 * second.sigmoid() - 1)
    assert_health(diagnosis, {"1": health(first, first.relu()), "3": sigmoid})
    assert [layer.name for layer in diagnose(model, [x], layers="6").layers] == ["5"]


def test_a_stock_transformer_with_padding_and_a_dict_batch():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    batch = {"src": torch.randn(4, 5, 8), "src_key_padding_mask": torch.arange(5) > torch.arange(4)[:, None]}
    diagnosis = diagnose(model, [batch], mask=lambda batch: ~batch["src_key_padding_mask"])
    assert [layer[:4] for layer in diagnosis.layers] == [
        (f"layers.{i}.linear1", "relu", 16, 10) for i in (0, 1)
    ]


def test_a_frozen_model_keeps_its_last_hidden_layer():
    model = nn.Sequential(mlp(nn.ReLU())[:2], mlp()).requires_grad_(False)
    assert [layer.name for layer in diagnose(model, [torch.randn(9, 8)]).layers] == ["0.0"]


@pytest.mark.parametrize(
    ("activation", "scale", "bias", "verdict"),
    [
        (nn.ReLU, 1, 0, "Nothing stands out"),
        (nn.ReLU, 1, -50, "Layer 0 is dead"),
        (nn.ReLU, 1, math.nan, "Layer 0 is the first with NaN"),
        (nn.Tanh, 1, 50, "100.0% of neurons are one-sided.*the worst layer is 0"),
        (nn.Tanh, 50, 0, r"9\d.\d% of bounded outputs are saturated"),
        (nn.Tanh, 0.001, 0, "100.0% of neurons have less evidence"),
    ],
)
def test_the_verdict_names_the_fault(activation, scale, bias, verdict):
    model = mlp(activation())
    model[0].weight.data *= scale
    model[0].bias.data.fill_(bias)
    assert re.match(verdict, diagnose(model, [torch.randn(200, 8)]).verdict)


def test_what_cannot_be_measured_is_named():
    assert "Not measured: 3, as" in str(diagnose(mlp(nn.ReLU(), nn.Softshrink()), [torch.randn(9, 8)]))
    for model, batches, message in [
        (mlp(nn.ReLU()), [], "dataloader is empty"),
        (mlp(nn.ReLU()), torch.ones(3, 8), "Pass a DataLoader"),
        (nn.LSTM(8, 8), [torch.ones(3, 8)], "no hidden activation(.|\n)*fused PyTorch op"),
        (nn.ModuleList([mlp()]), [torch.ones(3, 8)], "no forward method"),
    ]:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            diagnose(model, batches)


class Page(HTMLParser):
    """The tags, the visible text, and each chart's traces."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.charts = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not dict(attributes).keys() & {"src", "href"}

    def handle_data(self, data):
        if self.lasttag != "script":
            self.text.append(data)
        elif call := re.search(r'Plotly\.newPlot\(\s*"[-\w]+",\s*', data[:2000]):
            self.charts.append(json.JSONDecoder().raw_decode(data, call.end())[0])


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
    assert kinds == ["heatmap"] * 4 + ["scatter"] * 2 + ["scatter scatter"] * 3 + ["heatmap"] * 2
    assert page.charts[0] == page.charts[1]
    (cells,) = page.charts[2]
    assert (cells["x"], cells["y"]) == ([0, 2, 4, 6], ["blocks.0.second", "blocks.1.second"])
    drawn = np.frombuffer(base64.b64decode(cells["z"]["bdata"]), cells["z"]["dtype"])
    assert drawn[4:].tolist() == monitors[0].history.series("saturated", "blocks.1.second").tolist()
    assert page.charts[6][1]["y"] == monitors[1].history.series("trace").tolist()
    assert page.text.count(monitors[0].diagnosis.verdict) == 2


def test_names_stay_text(tmp_path, capsys):
    pytest.importorskip("plotly")
    name = "</script><b>é&amp;\x1b[2J"
    model = nn.Sequential(
        OrderedDict([(name, nn.Linear(8, 8)), ("act", nn.ReLU()), ("head", nn.Linear(8, 1))])
    )
    model[0].bias.data.fill_(-50)
    diagnosis = diagnose(model, [torch.randn(9, 8)], report=tmp_path / "one.html")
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
    assert path.read_text() == "earlier"
