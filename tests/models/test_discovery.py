"""Each model's gradients must equal those of a penalty on pre-activations that the test names itself."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import checkpoint_sequential

from benchmarks.timing import replayable
from ebr_lightning import EvidenceRegularizer, paused, register_activation
from ebr_lightning.regularizer import recorder
from tests.reference import DEVICE, assert_near
from tests.trainer.harness import SETTINGS, assert_untouched, by_hand


class Model(nn.Module):
    """`run(self, x, note)` calls `note(z, ...)` on each tensor that should be penalized."""

    def __init__(self, run, **modules):
        super().__init__()
        self.run, self.notes = run, None
        for name, module in modules.items():
            self.add_module(name, module)

    def note(self, z, **options):
        if self.notes is not None:
            self.notes.append(by_hand(z.clone(), **options))
        return z

    def forward(self, x):
        return self.run(self, x, self.note)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


def check(model, x, backend="auto", **options):
    model, x = model.to(DEVICE), x.to(DEVICE)
    reference = copy.deepcopy(model)
    with EvidenceRegularizer(model, **SETTINGS, backend=backend, **options) as regularizer:
        for _ in range(2):  # the first step takes a more careful path
            regularizer.set_batch(x)
            reference.notes = []
            expected = gradients(reference, reference(x).square().mean() + sum(reference.notes))
            assert_near(gradients(model, model(x).square().mean() + regularizer.penalty()), expected)
    assert_untouched(model)
    return regularizer.summary()


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(recorder, "is_large", lambda z: True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def linears(*names):
    return {name: nn.Linear(5, 5) for name in names}


ACTIVATIONS = [
    *(
        (each, "tanh")
        for each in (torch.tanh, F.tanh, torch.Tensor.tanh_, F.relu, torch.relu_, F.silu, F.mish)
    ),
    *(
        (each, "tanh")
        for each in (nn.Tanh(), nn.ReLU(True), nn.SiLU(True), nn.GELU(), nn.GELU("tanh"), nn.PReLU())
    ),
    *(
        (each, "tanh")
        for each in (nn.LeakyReLU(0.3), nn.LeakyReLU(0.3, True), nn.ELU(inplace=True), nn.ReLU6())
    ),
    *(
        (each, "tanh")
        for each in (nn.SELU(True), nn.CELU(), nn.Softplus(), nn.Hardswish(True), nn.Mish(True))
    ),
    *((each, "sigmoid") for each in (nn.Sigmoid(), torch.sigmoid, torch.sigmoid_)),
    (nn.Softsign(), "softsign"),
    (nn.Hardtanh(), "hardtanh"),
    (nn.Hardtanh(-0.5, 1.0, True), lambda z: (F.hardtanh(z, -0.5, 1.0) - 0.25) / 0.75),
    (nn.Hardsigmoid(), lambda z: 2 * F.hardsigmoid(z) - 1),
]


@pytest.mark.parametrize(
    ("activation", "evidence"), ACTIVATIONS, ids=lambda each: getattr(each, "__name__", str(each))
)
@pytest.mark.parametrize("shape", [(20, 5), (4, 5, 5)], ids=["matrix", "tokens"])
def test_every_activation(activation, evidence, shape, size):
    model = Model(lambda m, x, note: m.b(m.act(note(m.a(x), evidence=evidence))), **linears("a", "b"))
    model.act = activation
    check(model, torch.randn(shape) * 2)


def residual(m, x, note):
    out = m.relu(note(m.bn1(m.conv1(x)), neuron_dim=1))
    out = m.bn2(m.conv2(out))
    out += x
    return m.head(m.relu(note(out, neuron_dim=1)).mean((2, 3)))


def unassigned_in_place(m, x, note):
    z = note(m.a(x))
    alias = z[:, :2]
    z.relu_()
    return m.b(z) * alias.sum(1, keepdim=True)


def overwritten_later(m, x, note):
    z = note(m.a(x))
    y = torch.tanh(z)
    z += y
    return m.b(z)


def gated(m, x, note):
    value, gate = m.wide(x).chunk(2, -1)
    return m.b(torch.tanh(note(value)) * torch.sigmoid(note(gate, evidence="sigmoid")))


def recurrent(m, x, note):
    steps = []
    for _ in range(3):
        steps.append(m.a(x))
        x = torch.tanh(steps[-1])
    note(torch.cat(steps))
    return m.b(x)


def two_heads(m, x, note):
    hidden = F.relu(note(m.a(x)))
    return torch.sigmoid(m.b(hidden)) + m.c(hidden)


def convolution(dimensions):
    kind = getattr(nn, f"Conv{dimensions}d")
    model = Model(
        lambda m, x, note: m.b(F.relu(note(m.a(x), neuron_dim=1))), a=kind(2, 4, 1), b=kind(4, 2, 1)
    )
    return model, (4, 2, *[4] * dimensions)


MODELS = {
    "residual": lambda: (
        Model(
            residual,
            **{f"conv{i}": nn.Conv2d(4, 4, 3, padding=1) for i in (1, 2)},
            **{f"bn{i}": nn.BatchNorm2d(4) for i in (1, 2)},
            relu=nn.ReLU(inplace=True),
            head=nn.Linear(4, 2),
        ),
        (4, 4, 4, 4),
    ),
    "conv1d": lambda: convolution(1),
    "conv2d": lambda: convolution(2),
    "conv3d": lambda: convolution(3),
    "transposed, all axes alike": lambda: (
        Model(
            lambda m, x, note: m.b(F.gelu(note(m.conv(x).transpose(1, 2)))),
            conv=nn.Conv1d(5, 5, 1),
            **linears("b"),
        ),
        (5, 5, 5),
    ),
    "conditioned convolution": lambda: (
        Model(
            lambda m, x, note: m.b(F.silu(note(m.conv(x) + m.a(x[:, 0, 0])[..., None, None], neuron_dim=1))),
            conv=nn.Conv2d(5, 5, 1),
            **linears("a", "b"),
        ),
        (5, 5, 5, 5),
    ),
    "in place, result unused": lambda: (Model(unassigned_in_place, **linears("a", "b")), (20, 5)),
    "overwritten later": lambda: (Model(overwritten_later, **linears("a", "b")), (20, 5)),
    "in-place ops after a view": lambda: (
        Model(lambda m, x, note: m.b(F.silu(note(m.a(x)), inplace=True).mul_(2)), **linears("a", "b")),
        (4, 5, 5),
    ),
    "gated": lambda: (Model(gated, wide=nn.Linear(5, 10), **linears("b")), (20, 5)),
    "recurrent": lambda: (Model(recurrent, **linears("a", "b")), (20, 5)),
    "two heads": lambda: (Model(two_heads, **linears("a", "b", "c")), (20, 5)),
    "parametrized": lambda: (
        Model(lambda m, x, note: m.b(F.relu(note(m.a(x)))), a=spectral_norm(nn.Linear(5, 5)), **linears("b")),
        (20, 5),
    ),
    "frozen norm": lambda: (
        Model(
            lambda m, x, note: m.b(F.relu(note(m.norm(m.a(x))))),
            norm=nn.LayerNorm(5).requires_grad_(False),
            **linears("a", "b"),
        ),
        (20, 5),
    ),
    "perceptual loss": lambda: (
        Model(
            lambda m, x, note: m.critic(torch.sigmoid(m.b(F.relu(note(m.a(x)))))),
            critic=nn.Sequential(nn.Linear(5, 5), nn.ReLU(), nn.Linear(5, 5)).requires_grad_(False),
            **linears("a", "b"),
        ),
        (20, 5),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_architectures(name, size):
    model, shape = MODELS[name]()
    check(model, torch.randn(shape))


def test_in_place_residual_block_through_triton(size):
    pytest.importorskip("triton")
    model, shape = MODELS["residual"]()
    check(model, torch.randn(shape), backend="triton")


def test_stock_transformer_with_padding(size):
    def run(m, x, note):
        keep = x[..., 0] > -0.5
        hooks = [
            layer.linear1.register_forward_hook(lambda _, inputs, z: note(z, mask=keep))
            for layer in m.encoder.layers
        ]
        pooled = m.encoder(x).mean(1)
        for hook in hooks:
            hook.remove()
        return m.head(torch.tanh(note(m.pooler(pooled))))

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True), 2)
    model = Model(run, encoder=encoder, pooler=nn.Linear(8, 8), head=nn.Linear(8, 2))
    check(model, torch.randn(6, 7, 8), mask=lambda x: x[..., 0] > -0.5)
    check(model, torch.randn(6, 7, 8), mask=lambda x: {"encoder": x[..., 0] > -0.5})


class Radial(nn.Module):
    def __init__(self):
        super().__init__()
        self.centers = nn.Parameter(torch.randn(7, 5))

    def forward(self, x):
        return (-(x[:, None] - self.centers).square().mean(-1)).exp()


class Swish(nn.Module):
    def forward(self, z):
        return z * torch.sigmoid(z)


def test_registered_activations(size):
    register_activation(Radial, "radial")
    register_activation(Swish)
    model = Model(
        lambda m, x, note: m.b(m.swish(note(m.a(note(m.units(x), evidence="radial"))))),
        units=Radial(),
        a=nn.Linear(7, 5),
        swish=Swish(),
        b=nn.Linear(5, 5),
    )
    check(model, torch.randn(20, 5))


def mlp():
    layers = [nn.Linear(5, 5), nn.ReLU(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.GELU()]
    return nn.Sequential(*layers, nn.Linear(5, 1), nn.Sigmoid())


def penalized(model, x, **options):
    with EvidenceRegularizer(model, **options) as regularizer:
        regularizer.penalty(model(x).sum())
    return [line.split()[0] for line in regularizer.summary().splitlines()[1:] if "skipped" not in line]


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (None, "024"),
        ("2", "2"),
        ("3", "2"),
        ("[0-3]", "02"),
        ("*", "024"),
        ([nn.ReLU, "4"], "04"),
        (lambda name, module: name not in ("0", "1"), "24"),
        ("7", "6"),
    ],
)
def test_choosing_layers(layers, expected):
    assert penalized(mlp(), torch.randn(9, 5), layers=layers) == list(expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_segments_that_start_at_an_activation(reentrant, size):
    model, x = mlp(), torch.randn(20, 5, requires_grad=True)
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        expected = gradients(model, model(x).sum() + regularizer.penalty())
        for segments in (2, 4, 8):
            output = checkpoint_sequential(model, segments, x, use_reentrant=reentrant)
            assert_near(gradients(model, output.sum() + regularizer.penalty()), expected)


def test_the_table_gives_a_reason_for_everything_skipped():
    model = Model(
        lambda m, x, note: m.b(m.rnn(F.relu(m.a(x)))[0]),
        rnn=nn.GRU(5, 5),
        spare=nn.ELU(),
        **linears("a", "b"),
    )
    with EvidenceRegularizer(model) as regularizer:
        regularizer.penalty(model(torch.randn(9, 5)).sum())
    lines = dict(line.split(maxsplit=1) for line in regularizer.summary().splitlines())
    assert "has not run" in lines["spare"]
    assert "fused PyTorch op" in lines["rnn"]
    assert "skipped" not in lines["a"]


def test_only_this_steps_training_passes_count():
    model, x = mlp(), torch.randn(9, 5)
    with EvidenceRegularizer(model) as regularizer:
        model(x)
        expected = regularizer.penalty()
        model(x + 1).sum().backward()
        model.eval()(x + 2)
        with pytest.raises(RuntimeError, match="eval mode"):
            regularizer.penalty()
        model.train()(x + 1).sum().backward()
        copy.deepcopy(model)(x + 3)
        with torch.no_grad():
            model(x + 4)
        with torch.inference_mode():
            model(x + 5)
        with paused():
            model(x + 6)
        model(x)
        assert regularizer.penalty() == expected


def test_a_late_in_place_write_is_an_error_and_not_a_wrong_gradient():
    model = Model(
        lambda m, x, note: overwritten_later(m, x, note) if x[0, 0] else m.b(m.a(x).tanh()),
        **linears("a", "b"),
    )
    with EvidenceRegularizer(model) as regularizer:
        regularizer.penalty(model(torch.zeros(4, 5)).sum())
        with pytest.raises(RuntimeError, match="modified in place"):
            regularizer.penalty(model(torch.ones(4, 5)).sum())


def test_nan_reaches_the_penalty():
    with EvidenceRegularizer(model := mlp()) as regularizer:
        assert regularizer.penalty(model(torch.full((4, 5), torch.nan)).sum()).isnan()


@pytest.mark.parametrize("depth", [3, 30])
def test_small_layers_take_three_launches_at_any_depth(depth, monkeypatch):
    pytest.importorskip("triton")
    from ebr_kernels.fused import launch

    launches, start = [], launch.start
    monkeypatch.setattr(launch, "start", lambda *a, **k: launches.append(a[0]) or start(*a, **k))
    model = nn.Sequential(
        *(each for _ in range(depth) for each in (nn.Linear(5, 5), nn.ReLU())), nn.Linear(5, 1)
    )
    with EvidenceRegularizer(model.to(DEVICE), backend="triton") as regularizer:
        (model(torch.randn(9, 5, device=DEVICE)).sum() + regularizer.penalty()).backward()
    assert len(launches) == 3


def test_activations_outside_forward_are_never_silently_missed():
    model, x = (
        Model(lambda m, x, note: m.c(F.relu(m.b(F.relu(m.a(x))))), **linears("a", "b", "c")),
        torch.randn(9, 5),
    )
    with EvidenceRegularizer(model) as regularizer:
        for _ in range(2):
            model.run(model, x, None)
            with pytest.raises(RuntimeError, match=r"after a, b ran outside.*watching"):
                regularizer.penalty()
        with regularizer.watching():
            model.run(model, x, None)
        assert regularizer.penalty() == regularizer.penalty(model(x).sum())


def test_a_forgotten_regularizer_does_not_keep_its_model_alive():
    model = mlp()
    EvidenceRegularizer(model).penalty(model(torch.randn(9, 5)).sum())
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("how", ["captured", "reduce-overhead"])
def test_cuda_graphs(how, size):
    model, x = mlp().cuda(), torch.randn(64, 5, device="cuda")
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:

        def step(network=model):
            return torch.autograd.grad(network(x).sum() + regularizer.penalty(), model[0].weight)[0]

        if how == "captured":
            results = []
            replay = replayable(lambda: results.append(step()))
            x.normal_()
            replay()
        else:
            compiled = torch.compile(model, mode=how, fullgraph=True)
            results = [step(compiled).clone() for _ in range(4)]
        assert_near(results[-1], step())
