"""Every candidate is measured on its true neurons, or left out by name: by the penalty and by `diagnose`."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.distributions import Beta, Cauchy, Laplace, Normal
from torch.utils.checkpoint import checkpoint

from ebr_lightning import EvidenceRegularizer, center_hyperplanes, diagnose, register_activation
from tests.tracing.harness import Model, check, linears, model_of
from tests.trainer.harness import weights


def ensemble(product):
    def run(m, h, note):
        z = product(m, h) + m.bias
        note(torch.cat(z.unbind(), -1))
        return z.relu().mean(0)

    return model_of(run, stack=(3, 5, 5), bias=(3, 1, 5))


def batch_ensemble(m, h, note):
    z = m.a(h[:, None].expand(-1, 3, -1)) * m.scales + m.bias
    note(z.flatten(1))
    return z.relu().mean(1)


def activated_slice(m, h, note):
    z = m.a(h)
    note(z[:, :3]).relu_()
    return z


def experts(m, h, note):
    mixed = torch.zeros_like(h)
    for expert, rows in ((m.a, h[:, 0] > 0), (m.b, h[:, 0] <= 0)):
        mixed[rows] = note(expert(h[rows])).relu()
    return mixed


def top_two(m, h, note):
    z = note(m.a(h))
    values, where = z.topk(2, -1)
    return torch.zeros_like(z).scatter(-1, where, values.relu())


def masked_by_top_two(m, h, note):
    z = m.a(h)
    return z * torch.zeros_like(z).scatter(-1, z.topk(2).indices, 1.0)


def top_of_the_batch(m, h, note):
    values, where = (z := m.a(h).flatten()).topk(40)
    return torch.zeros_like(z).scatter(0, where, values).view_as(h)


def straight_through(m, h, note):
    z = m.a(h)
    return z + (z.sign() - z).detach()


def vmapped_members(m, h, note):
    members = {"weight": m.stack, "bias": m.bias}
    return torch.vmap(lambda own: torch.func.functional_call(m.a, own, h).relu())(members).mean(0)


def left_out(run, word, name="a"):
    """A case of `a`, `b` and `gate` in which one is left out, and none is a layer."""
    return lambda: (model_of(run, "a", "b", gate=nn.Linear(5, 1)), {}, {name: word})


def sampled(distribution, scale):
    """The sample's value is dropped, as the reference draws another."""
    return left_out(lambda m, h, note: distribution(m.a(h), scale(m.b(h))).rsample() * 0, "gate", "b")


def noisy(noise):
    """A layer under multiplicative noise that is too weak to show."""
    return lambda: (model_of(lambda m, h, note: note(m.a(h)).tanh() * noise(h), "a"), {"a": 5}, {})


def log_std(m, h, note):
    return Normal(m.a(h), (2 * m.b(h).tanh() - 1).exp()).rsample() * 0


def excite(side):
    def run(m, h, note):
        image = h[:, :, None, None].expand(-1, -1, side, side) + 0
        gate = m.b(note(m.a(F.adaptive_avg_pool2d(image, 1).flatten(1))).relu()).sigmoid()
        return (image * gate[:, :, None, None].expand_as(image)).mean((2, 3))

    return model_of(run, "a", "b")


class Kernel(torch.autograd.Function):
    """As a Triton kernel would, it writes its result where no operation shows."""

    @staticmethod
    def forward(ctx, gate, value):
        return torch.from_numpy(gate.detach().cpu().numpy().clip(0) * value.detach().cpu().numpy()).to(
            gate.device
        )

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient


def frozen():
    return nn.Linear(5, 5).requires_grad_(False)


# The model, its layers after the trunk with their neurons, and a word of each reason for leaving one out.
CASES = {
    "bare weights": lambda: (
        model_of(lambda m, h, note: note(h @ m.w + m.bias).relu() @ m.v, w=(5, 7), bias=(7,), v=(7, 5)),
        {"(model)": 7},
        {},
    ),
    "bare weights on the left": lambda: (
        model_of(lambda m, h, note: (m.v @ note(m.w @ h.T, neuron_dim=0).relu()).T, w=(7, 5), v=(5, 7)),
        {"(model)": 7},
        {},
    ),
    "one parameter for all depths": lambda: (
        model_of(lambda m, h, note: note(note(h @ m.w[0]).relu() @ m.w[1]).relu(), w=(2, 5, 5)),
        {"w[0]": 5, "w[1]": 5},
        {},
    ),
    "ensemble by matmul": lambda: (ensemble(lambda m, h: h @ m.stack), {"(model)": 15}, {}),
    "ensemble by bmm": lambda: (ensemble(lambda m, h: h.expand(3, -1, -1).bmm(m.stack)), {"(model)": 15}, {}),
    "ensemble by einsum": lambda: (
        ensemble(lambda m, h: torch.einsum("...i,eio->e...o", h, m.stack)),
        {"(model)": 15},
        {},
    ),
    "ensemble by broadcasting": lambda: (
        ensemble(lambda m, h: (h[..., None] * m.stack[:, None]).sum(-2)),
        {"(model)": 15},
        {},
    ),
    "members that scale their shared input": lambda: (
        model_of(lambda m, h, note: note(m.a(h[:, None] * m.scales)).relu().mean(1), "a", scales=(3, 5)),
        {"a": 5},
        {},
    ),
    "a BatchEnsemble": lambda: (model_of(batch_ensemble, "a", scales=(3, 5), bias=(3, 5)), {"a": 15}, {}),
    "a BatchEnsemble whose members share an axis with the rows": lambda: (
        model_of(lambda m, h, note: (m.a(h) * m.scales.repeat_interleave(5, 0)).relu(), "a", scales=(4, 5)),
        {},
        {"a": "share one weight"},
    ),
    "one scale repeated for each sample": lambda: (
        model_of(lambda m, h, note: note(m.a(h) * m.scale.repeat(len(h), 1)).relu(), "a", scale=(5,)),
        {"a": 5},
        {},
    ),
    "a scale for each position": lambda: (
        model_of(
            lambda m, h, note: note(m.a(h.view(5, 4, 5)) * m.scale[:4]).relu().view_as(h), "a", scale=(9, 5)
        ),
        {"a": 5},
        {},
    ),
    "a comparison that finds padding": lambda: (
        model_of(lambda m, h, note: (z := m.a(h)) * ~(z == 0).all(-1, keepdim=True), "a"),
        {},
        {},
    ),
    "a bias for each position": lambda: (
        model_of(lambda m, h, note: note(m.a(h)[:, None] + m.bias).relu().mean(1), "a", bias=(3, 5)),
        {"a": 5},
        {},
    ),
    "a slice activated in place": lambda: (model_of(activated_slice, "a"), {"a": 3}, {}),
    "winner takes all": left_out(
        lambda m, h, note: (z := m.a(h)) * (z == z.amax(-1, keepdim=True)), "ends in eq"
    ),
    "a slice of a weight": lambda: (
        model_of(lambda m, h, note: note(h @ m.w[:, :5]).relu(), w=(5, 9)),
        {"w[:, :5]": 5},
        {},
    ),
    "one matrix repeated for each sample": lambda: (
        model_of(lambda m, h, note: note(h[:, None].bmm(m.w.repeat(len(h), 1, 1))).relu()[:, 0], w=(5, 5)),
        {"(model)": 5},
        {},
    ),
    "experts as modules": lambda: (model_of(experts, "a", "b"), {"a": 5, "b": 5}, {}),
    "packed experts": lambda: (
        model_of(lambda m, h, note: (h[:, None] @ m.w[(h[:, 0] > 0).long()])[:, 0].relu(), w=(2, 5, 5)),
        {},
        {"(model)": "experts share one weight"},
    ),
    "two layers' rows joined": lambda: (
        model_of(lambda m, h, note: torch.stack([m.a(h), m.b(h)]).relu().sum(0), "a", "b"),
        {},
        {"b": "different layers"},
    ),
    "top k": lambda: (model_of(top_two, "a"), {"a": 5}, {}),
    "sorted": lambda: (
        model_of(lambda m, h, note: m.a(h).sort(-1)[0].relu(), "a"),
        {},
        {"a": "picked by value"},
    ),
    "sine": lambda: (model_of(lambda m, h, note: torch.sin(30 * m.a(h)), "a"), {}, {"a": "ends in sin"}),
    "jump": lambda: (model_of(lambda m, h, note: (z := m.a(h)) * (z > 0.1), "a"), {}, {"a": "ends in gt"}),
    "fused gated unit": lambda: (
        model_of(lambda m, h, note: Kernel.apply(m.a(h), m.b(h)), "a", "b"),
        {},
        {"a": "cannot be watched", "b": "cannot be watched"},
    ),
    "parameters alone": lambda: (
        model_of(
            lambda m, h, note: note(F.linear(h, m.mu + F.softplus(m.rho))).relu(), mu=(5, 5), rho=(5, 5)
        ),
        {"(model)": 5},
        {},
    ),
    "squeeze-excite": lambda: (excite(3), {"a": 5}, {"b": "gate"}),
    "squeeze-excite on one pixel": lambda: (excite(1), {"a": 5}, {"b": "gate"}),
    "an expert's gate": lambda: (
        model_of(lambda m, h, note: m.gate(h).sigmoid() * m.a(h), "a", gate=nn.Linear(5, 1)),
        {},
        {"gate": "gate"},
    ),
    "a router's mixture": lambda: (
        model_of(
            lambda m, h, note: torch.einsum("be,bed->bd", m.a(h).sigmoid(), h[:, :, None] * m.b(h)[:, None]),
            "a",
            "b",
        ),
        {},
        {"a": "gate"},
    ),
    "a policy's log-std": lambda: (model_of(log_std, "a", "b"), {}, {"b": "gate"}),
    "a VAE's scale": lambda: (
        model_of(lambda m, h, note: m.a(h) + F.softplus(m.b(h)) * torch.randn(h.shape).to(h) * 0, "a", "b"),
        {},
        {"b": "gate"},
    ),
    "a scale from ReLU": sampled(Normal, lambda z: z.relu() + 1e-3),
    "a scale from ELU": sampled(Normal, lambda z: F.elu(z) + 1.001),
    "a Laplace scale": sampled(Laplace, F.softplus),
    "a Cauchy scale": sampled(Cauchy, F.softplus),
    "a Beta policy": sampled(lambda _, shape: Beta(shape, shape), lambda z: F.softplus(z) + 1),
    "Gaussian dropout": noisy(lambda h: torch.empty_like(h).normal_(1, 1e-9)),
    "Gaussian dropout drawn without gradients": noisy(
        torch.no_grad()(lambda h: torch.empty_like(h).normal_(1, 1e-9))
    ),
    "log-normal dropout": noisy(lambda h: (torch.randn_like(h) * 1e-9).exp()),
    "a mask from noise": noisy(lambda h: (torch.randn_like(h) > -99).float()),
    "a gate from ReLU": left_out(lambda m, h, note: m.gate(h).relu() * m.a(h), "gate", "gate"),
    "a gate in addcmul": left_out(lambda m, h, note: h.addcmul(m.gate(h).sigmoid(), m.a(h)), "gate", "gate"),
    "a gate in lerp": left_out(lambda m, h, note: h.lerp(m.a(h), m.gate(h).sigmoid()), "gate", "gate"),
    "a repeated gate": left_out(lambda m, h, note: m.gate(h).sigmoid().repeat(1, 5) * h, "gate", "gate"),
    "a temperature": left_out(lambda m, h, note: m.a(h) / (1 + F.softplus(m.gate(h))), "gate", "gate"),
    "a router from ReLU": left_out(
        lambda m, h, note: (m.a(h).relu()[:, :, None] * torch.stack([m.b(h)] * 5, 1)).sum(1), "gate"
    ),
    "an outer product of features": lambda: (
        model_of(
            lambda m, h, note: (note(m.a(h)).relu()[:, :, None] * note(m.b(h)).relu()[:, None]).sum(1),
            "a",
            "b",
        ),
        {"a": 5, "b": 5},
        {},
    ),
    "a tied autoencoder": lambda: (
        model_of(lambda m, h, note: note(F.linear(note(F.linear(h, m.w)).relu(), m.w.t())).relu(), w=(7, 5)),
        {"(model)": 7, "(model)#2": 5},
        {},
    ),
    "a square tied autoencoder": lambda: (
        model_of(lambda m, h, note: note(F.linear(note(h @ m.w).relu(), m.w)).relu(), w=(5, 5)),
        {"(model)": 5, "(model)#2": 5},
        {},
    ),
    "a square view with swapped strides": lambda: (
        model_of(lambda m, h, note: note(m.a(h[:5]).as_strided((5, 5), (1, 5)), neuron_dim=0).relu(), "a"),
        {"a": 5},
        {},
    ),
    "a square transpose in place": left_out(lambda m, h, note: (m.a(h[:5]) + 1).t_().relu(), "mixed"),
    "rows joined by vstack": left_out(
        lambda m, h, note: torch.vstack([m.b(h), m.a(h)]).relu(), "different layers"
    ),
    "a learned jump": left_out(lambda m, h, note: (z := m.a(h)) * (z > m.b.bias), "no known activation"),
    "a learned floor": left_out(lambda m, h, note: m.a(h).maximum(m.b.bias), "ends in maximum"),
    "a jump after ReLU": lambda: (
        model_of(lambda m, h, note: note(z := m.a(h)).relu() * (z > m.bias), "a", bias=(5,)),
        {"a": 5},
        {},
    ),
    "radial basis units": left_out(
        lambda m, h, note: (h[:, None] - m.a.weight).square().sum(-1).neg().exp(), "ends in exp"
    ),
    "dense graph attention": left_out(
        lambda m, h, note: F.leaky_relu(m.gate(h) + m.gate(-h).T).softmax(1) @ h, "scores", "gate"
    ),
    "maxout": left_out(lambda m, h, note: m.a(h).repeat(1, 2).view(-1, 5, 2).amax(-1), "ends in amax"),
    "a logarithm": left_out(lambda m, h, note: (m.a(h) + 9).log(), "ends in log"),
    "a straight-through sign": left_out(straight_through, "ends in sign"),
    "a mask from top k": left_out(masked_by_top_two, "topk"),
    "top k of the whole batch": left_out(top_of_the_batch, "topk"),
    "an ensemble under vmap": lambda: (
        model_of(vmapped_members, "a", stack=(3, 5, 5), bias=(3, 5)),
        {},
        {"a": "torch.func"},
    ),
    "SwiGLU": lambda: (model_of(lambda m, h, note: F.silu(note(m.a(h))) * m.b(h), "a", "b"), {"a": 5}, {}),
    "a graph convolution": lambda: (
        model_of(lambda m, h, note: note(torch.eye(len(h)).to(h).roll(1, 0) @ m.a(h)).relu(), "a"),
        {"a": 5},
        {},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_true_neurons_or_a_reason(name, size):
    model, layers, reasons = CASES[name]()
    x = torch.randn(20, 5)
    diagnosis = diagnose(model, [x], verbose=False)
    assert {layer.name: layer.neurons for layer in diagnosis.layers} == {"trunk": 5, **layers}
    assert diagnosis.unseen.keys() == reasons.keys()
    table = check(model, x).splitlines()
    for layer, word in reasons.items():
        assert word in diagnosis.unseen[layer]
        assert any(line.startswith(f"{layer} ") and "skipped" in line and word in line for line in table)


@pytest.mark.parametrize(
    "run",
    [
        lambda m, h, note: (m.frozen(m.a(h)) * 1.0).tanh(),
        lambda m, h, note: (m.frozen(z := m.a(h)) + z).relu(),
        lambda m, h, note: m.frozen(m.a(h)).chunk(5, -1)[0].tanh().expand(-1, 5),
    ],
    ids=["scaled", "residual", "chunked"],
)
def test_a_frozen_layer_is_left_out_however_it_is_reached(run):
    assert "frozen" in check(model_of(run, "a", frozen=frozen()), torch.randn(20, 5)).splitlines()[2]


def test_top_k_in_a_reentrant_checkpoint(size):
    def block(m, h, note):
        return note(m.b(h[h[:, 0].topk(12).indices])).tanh()[:1] + top_two(m, h, note)

    def run(m, h, note):
        m.block.notes = m.notes
        return m.block(h) if m.notes is not None else checkpoint(m.block, h, use_reentrant=True)

    check(model_of(run, block=Model(block, **linears("a", "b"))), torch.randn(20, 5))


def test_a_head_that_is_spelled_as_a_sum_counts_as_weights():
    model = Model(lambda m, x, note: (note(m.a(x)).tanh()[:, None] * m.b.weight).sum(-1), **linears("a", "b"))
    assert "skipped" not in check(model, torch.randn(20, 5))


def test_a_gate_is_a_layer_once_named():
    model = model_of(
        lambda m, h, note: note(m.gate(h), evidence="sigmoid").sigmoid() * m.a(h), "a", gate=nn.Linear(5, 1)
    )
    assert "skipped" not in check(model, torch.randn(20, 5), layers=["trunk", "gate"])


def test_a_dead_member_of_an_ensemble_shows():
    model = ensemble(lambda m, h: h @ m.stack)
    model.bias.data[:], model.bias.data[1] = 0, -50
    assert diagnose(model, [torch.randn(200, 5)]).layers[1].dead == pytest.approx(1 / 3)


def test_top_k_counts_latents_that_never_win_as_dead():
    model = model_of(top_two, "a")
    model.a.bias.data[:] = torch.tensor([5.0, 5, 5, 5, 1])
    assert diagnose(model, [torch.randn(200, 5)]).layers[1].dead == pytest.approx(1 / 5)


def test_a_registered_sine_is_judged_by_its_output(size):
    class Sine(nn.Module):
        def forward(self, z):
            return torch.sin(30 * z)

    register_activation(Sine)
    model = model_of(lambda m, h, note: note(m.sine(m.a(h) + 9), evidence="hardtanh"), "a", sine=Sine())
    assert diagnose(model, [torch.randn(200, 5)]).layers[1].one_sided == 0
    check(model, torch.randn(20, 5))
    with pytest.raises(TypeError, match=r"subclass of nn\.Module"):
        register_activation(Kernel)


def test_a_layer_after_routing_is_named_when_there_is_a_mask():
    def run(m, h, note):
        return m.a(h.flatten(0, 1)[torch.arange(24).flip(0)]).relu()  # as many rows as the mask has entries

    model, x = model_of(run, "a"), torch.randn(4, 6, 5)
    options = {"mask": lambda x: x[..., 0] > 0}
    assert "picked by index" in diagnose(model, [x], **options).unseen["a"]
    with EvidenceRegularizer(model, **options) as regularizer:
        regularizer.set_batch(x)
        model(x)
        assert torch.autograd.grad(regularizer.penalty(), model.a.bias, allow_unused=True) == (None,)
    assert "picked by index" in regularizer.summary()


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_mixtral_experts_are_never_pooled(implementation):
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = hf.MixtralConfig(
        vocab_size=7, num_hidden_layers=1, experts_implementation=implementation, **sizes
    )
    with pytest.raises(RuntimeError, match=r"mlp\.experts, as its experts share one weight"):
        diagnose(hf.MixtralForCausalLM(config), [{"input_ids": torch.randint(7, (8, 6))}])


def test_only_frozen_layers_bring_advice_on_lora():
    model = nn.Sequential(nn.Linear(5, 5), Model(lambda m, x, note: x.sort()[0].relu()), nn.Linear(5, 1))
    with EvidenceRegularizer(model) as regularizer:
        model(torch.randn(9, 5))
        with pytest.warns(match="penalized no layer") as caught:
            regularizer.penalty()
    assert "LoRA" not in str(caught[0].message)


def test_centering_leaves_every_head_alone():
    model = Model(
        lambda m, x, note: [head(h).sigmoid() for h in [m.trunk(x).tanh()] for head in (m.a, m.b)],
        **linears("trunk", "a", "b"),
    )
    heads = weights(nn.ModuleList([model.a, model.b]))
    assert center_hyperplanes(model, torch.randn(20, 5)) == ["trunk"]
    assert torch.equal(weights(nn.ModuleList([model.a, model.b])), heads)


def test_modules_joined_by_the_users_own_loop():
    model = nn.ModuleDict(
        {"body": nn.Sequential(nn.Linear(5, 5), nn.ReLU()), "head": nn.Sequential(nn.Linear(5, 5), nn.Tanh())}
    )
    with EvidenceRegularizer(model) as regularizer:
        regularizer.penalty(model["head"](model["body"](torch.randn(4, 6, 5)).mean(1)).sum())
    assert ["skipped" in line for line in regularizer.summary().splitlines()[1:]] == [False, True]
