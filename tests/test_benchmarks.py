"""The speed benchmarks run, and their peers compute the right function. Nothing here asserts a time."""

import argparse
import csv
import sys

import pytest
import torch
from torch import nn

from benchmarks.speed import kernels, peers, steps
from tests.reference import assert_near, reference_penalty, value_and_gradient


@pytest.mark.parametrize(("shape", "dim"), [((50, 7), 1), ((700, 64), 1), ((4, 5, 3, 3), 1), ((4, 9, 6), 2)])
def test_peers_match_the_reference(shape, dim):
    z = torch.randn(shape) + 2.5
    theirs = value_and_gradient(lambda z: peers.one_cat(z.chunk(2, dim), dim), z)
    expected = value_and_gradient(reference_penalty, z, neuron_dim=dim, **peers.OPTIONS)
    torch.testing.assert_close(theirs[0].double(), expected[0], rtol=1e-3, atol=0)
    assert_near(theirs[1], expected[1], torch.float16)


@pytest.mark.parametrize(
    ("module", "arguments"),
    [
        (
            kernels,
            ["--shape", "6x5x3x3:gelu:fp32:nhwc", "--shape", "40,9:none", "--shape", "4x5x6:silu:fp32:ncl"],
        ),
        (steps, ["--mlp", "6-5-5:tanh:32"]),
    ],
)
def test_a_users_own_shape(module, arguments, tmp_path, monkeypatch):
    monkeypatch.setattr(
        sys, "argv", ["bench", "--quick", "--seconds", "0", "--out", str(tmp_path), *arguments]
    )
    with torch.compiler.set_stance("force_eager"):
        module.main()
    (table,) = tmp_path.glob("*.csv")
    with table.open() as file:
        rows = list(csv.DictReader(file))
    assert [row["case"] for row in rows] == arguments[1::2]
    assert torch.__version__ in rows[0]["versions"]
    assert table.with_suffix(".png").exists()


@pytest.mark.parametrize("text", ["64", "0x4", "4x4:swish", "4x4:relu:int8", "4x4:relu:fp32:nhwc", "4xfour"])
def test_a_bad_shape_shows_the_form(text):
    with pytest.raises(argparse.ArgumentTypeError, match="such as 4096x1024"):
        kernels.parse_case(text)


@pytest.mark.parametrize(
    ("activation", "extra_tensors"), [(nn.Tanh(), 0), (nn.GELU(), 0), (nn.ReLU(True), 1)]
)
@pytest.mark.needs("triton")
def test_fused_layers_move_no_extra_activations(activation, extra_tensors):
    from benchmarks.speed.costs import traffic

    row = traffic(activation, rows=16384, width=8, depth=2)
    assert row["bytes moved"] < 0.05
    assert row["bytes kept"] == pytest.approx(extra_tensors, abs=0.01)
