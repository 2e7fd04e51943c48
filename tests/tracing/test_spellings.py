"""Less usual ways to write a layer, a scale or an output."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import MultivariateNormal, Normal

from tests.tracing.harness import Model, check, linears


def with_parameter(model, value):
    model.weight = nn.Parameter(value)
    return model


def test_a_fourier_layers_neurons_are_its_channels(size):
    def run(m, x, note):
        modes = torch.einsum("bix,iox->box", torch.fft.rfft(x), torch.view_as_complex(m.weight))
        return m.last(F.gelu(note(torch.fft.irfft(modes) + m.skip(x), neuron_dim=1)))

    model = Model(run, skip=nn.Conv1d(3, 3, 1), last=nn.Conv1d(3, 1, 1))
    check(with_parameter(model, torch.randn(3, 3, 5, 2)), torch.randn(4, 3, 8))


def test_one_weight_expanded_over_the_batch_is_no_ensemble(size):
    model = Model(lambda m, x, note: m.a(note(x.bmm(m.weight.expand(len(x), -1, -1))).relu()), **linears("a"))
    check(with_parameter(model, torch.randn(5, 5)), torch.randn(4, 6, 5))


def test_a_readout_by_product_and_sum():
    model = Model(lambda m, x, note: (note(m.a(x)).tanh() * m.weight).sum(-1), **linears("a"))
    check(with_parameter(model, torch.randn(5)), torch.randn(16, 5))


def test_gaussian_dropout_makes_no_gate():
    def run(m, x, note):
        return m.b(note(m.a(x)).tanh() * (1 + 0 * torch.randn_like(x)))

    check(Model(run, **linears("a", "b")), torch.randn(16, 5))


@pytest.mark.parametrize(
    "draw",
    [
        lambda mean, scale: mean + scale * Normal(0.0, 1.0).sample(scale.shape).to(scale),
        lambda mean, scale: torch.addcmul(mean, scale, torch.randn_like(scale)),
        lambda mean, scale: MultivariateNormal(mean, scale_tril=scale.diag_embed()).rsample(),
    ],
)
def test_a_scale_for_noise_is_left_out(draw):
    def run(m, x, note):
        torch.manual_seed(0)
        h = note(m.a(x)).relu()
        return m.d(draw(m.b(h), F.softplus(m.c(h))))

    assert "a gate or a scale" in check(Model(run, **linears("a", "b", "c", "d")), torch.randn(16, 5))


def test_an_output_into_a_frozen_network_inside_one_wrapper():
    def run(m, x, note):
        return m.net.judge(m.net.maker[1](note(m.net.maker[0](x)).relu()).tanh())

    maker, judge = (nn.Sequential(*linears("a", "b").values()) for _ in range(2))
    net = nn.ModuleDict({"maker": maker, "judge": judge.requires_grad_(False)})
    assert "frozen network" in check(Model(run, net=net), torch.randn(16, 5))
