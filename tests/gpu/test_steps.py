"""Whole steps against a hand-written loss: in mixed precision, compiled, and replayed from a CUDA graph."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.harness.timing import replayable
from ebr_kernels.backends import backend_name, select
from ebr_lightning import EvidenceRegularizer
from tests.reference import DEVICE, reference_penalty

OPTIONS = {"strength": 2.0, "threshold_fraction": 0.2}


class Network(nn.Module):
    """Two layers that are large enough to be fused, and two small ones."""

    def __init__(self):
        super().__init__()
        self.convolution, self.wide = nn.Conv2d(3, 24, 1), nn.Linear(24, 1201)
        self.narrow, self.last, self.head = nn.Linear(1201, 10), nn.Linear(10, 7), nn.Linear(7, 3)
        for layer in (self.convolution, self.wide, self.narrow, self.last):
            nn.init.normal_(layer.bias)  # some neurons fall short

    def forward(self, x, note=lambda z: z):
        x = F.silu(note(self.convolution(x))).mean((2, 3))
        x = F.gelu(note(self.wide(x)))
        return self.head(torch.tanh(note(self.last(F.elu(note(self.narrow(x)))))))


def batch():
    fused_from = select("auto", torch.empty(0, device=DEVICE)).FUSE_FROM
    rows = max(math.ceil(fused_from / (24 * 7 * 7)), 64)
    return torch.randn(rows, 3, 7, 7, device=DEVICE), torch.randint(3, (rows,), device=DEVICE)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def assert_gradients_by_hand(model, x, labels, dtype=torch.float32):
    exact, layers = copy.deepcopy(model).double(), []
    exact.zero_grad()
    loss = F.cross_entropy(exact(x.double(), lambda z: layers.append(z) or z), labels)
    sum((reference_penalty(z, neuron_dim=1, **OPTIONS) for z in layers), loss).backward()
    for ours, theirs in zip(gradients(model), gradients(exact), strict=True):
        # Rounding adds up over five layers and thousands of rows.
        tolerance = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 6e-2}[dtype]
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_triton_is_the_default():
    assert backend_name("auto", torch.empty(1, device=DEVICE)) == "triton"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_mixed_precision(dtype, memory_format):
    if DEVICE == "cuda" and dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(False):
        pytest.skip("this GPU has no bfloat16")
    model, (x, labels) = Network().to(DEVICE, memory_format=memory_format), batch()
    x = x.contiguous(memory_format=memory_format)
    scaler = torch.amp.GradScaler(DEVICE, 2.0**10, enabled=dtype == torch.float16)
    with EvidenceRegularizer(model, **OPTIONS) as regularizer:
        with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
            loss = F.cross_entropy(model(x), labels) + regularizer.penalty()
        scaler.scale(loss).backward()
    scaler.unscale_(torch.optim.SGD(model.parameters()))
    assert_gradients_by_hand(model, x, labels, dtype)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"][: 2 if DEVICE == "cuda" else 1])
def test_compiled(mode):
    torch.compiler.reset()
    model = Network().to(DEVICE)
    # Inductor would take a minute to build C++ for a CPU.
    compiled = torch.compile(model, **({"mode": mode} if DEVICE == "cuda" else {"backend": "aot_eager"}))
    with EvidenceRegularizer(model, **OPTIONS) as regularizer:
        for _ in range(3):  # "reduce-overhead" warms up, records and then replays
            x, labels = batch()
            model.zero_grad()
            (F.cross_entropy(compiled(x), labels) + regularizer.penalty()).backward()
    assert_gradients_by_hand(model, x, labels)


def test_a_whole_step_replays_from_a_cuda_graph():
    """Capture fails on anything that waits for the GPU, and a replay shows what was wrongly baked in."""
    model, (x, labels) = Network().to(DEVICE), batch()
    with EvidenceRegularizer(model, **OPTIONS) as regularizer:

        def step():
            model.zero_grad()
            (F.cross_entropy(model(x), labels) + regularizer.penalty()).backward()

        replay = replayable(step) if DEVICE == "cuda" else step
        for _ in range(2):
            x.normal_()
            with torch.no_grad():
                model.wide.bias.normal_()
            replay()
    assert_gradients_by_hand(model, x, labels)
