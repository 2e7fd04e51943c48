"""Which layers and passes `EvidenceRegularizer` counts."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from benchmarks.harness.timing import replayable
from ebr_lightning import EvidenceRegularizer, paused
from tests.reference import DEVICE, assert_near
from tests.tracing.harness import Model, check, gradients, linears, overwritten_later
from tests.trainer.harness import SETTINGS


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
@pytest.mark.needs("triton")
def test_small_layers_take_three_launches_at_any_depth(depth, monkeypatch):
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
    spectral_norm(model[0])
    EvidenceRegularizer(model).penalty(model(torch.randn(9, 5)).sum())
    reference = weakref.ref(model[0])
    del model
    gc.collect()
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


def test_a_pass_that_only_made_an_adversarial_example_does_not_count():
    model, x = mlp(), torch.randn(9, 5, requires_grad=True)
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        clean = model(x)
        (direction,) = torch.autograd.grad(model(x).sum(), x)
        actual = gradients(model, (clean + model(x + direction.sign())).sum() + regularizer.penalty())
        expected = gradients(model, (model(x) + model(x + direction.sign())).sum() + regularizer.penalty())
    assert_near(actual, expected)


def test_two_penalties_share_a_backward_pass_through_reentrant_checkpoints():
    model, views = mlp(), torch.randn(2, 20, 5, requires_grad=True)
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        plain, checkpointed = (
            gradients(model, sum(run(x).sum() + regularizer.penalty() for x in views))
            for run in (model, lambda x: checkpoint(model, x, use_reentrant=True))
        )
    assert_near(checkpointed, plain)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ELU])
def test_a_checkpointed_pass_that_is_paused(activation, size):
    model, x = nn.Sequential(nn.Linear(5, 5), activation(), nn.Linear(5, 1)), torch.randn(20, 5)
    expected = gradients(model, model(x).square().sum())
    with EvidenceRegularizer(model):
        with paused():
            output = checkpoint(model, x, use_reentrant=False)
        assert_near(gradients(model, output.square().sum()), expected)


@pytest.mark.parametrize("size", ["large"], indirect=True)
def test_recomputing_a_fused_layer_after_detaching_is_an_error(size):
    model = mlp()
    with EvidenceRegularizer(model) as regularizer:
        loss = checkpoint(model, torch.randn(20, 5), use_reentrant=False).sum() + regularizer.penalty()
    with pytest.raises(RuntimeError, match="before the regularizer is detached"):
        loss.backward()


def test_compiled_code_inside_a_checkpoint():
    model, x = mlp(), torch.randn(20, 5)
    middle = torch.compile(model[2:6], backend="aot_eager")

    def loss(**arguments):
        return model[6:](checkpoint(middle, model[:2](x), **arguments)).sum() + regularizer.penalty()

    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        expected = gradients(model, model(x).sum() + regularizer.penalty())
        for _ in range(2):
            assert_near(gradients(model, loss(use_reentrant=False)), expected)
        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            loss(use_reentrant=True).backward()


def test_an_activation_inside_an_autograd_function_is_listed():
    class Gate(torch.autograd.Function):
        forward = staticmethod(lambda ctx, z: torch.sigmoid(z))
        backward = staticmethod(lambda ctx, gradient: gradient)

    model = Model(lambda m, x, note: m.c(Gate.apply(m.b(F.relu(note(m.a(x)))))), **linears("a", "b", "c"))
    assert "inside an autograd function" in check(model, torch.randn(20, 5))


def test_outputs_load_with_weights_only(tmp_path):
    with EvidenceRegularizer(model := mlp()[:-1]):
        torch.save(output := model(torch.randn(4, 5)), tmp_path / "output.pt")
    assert torch.equal(torch.load(tmp_path / "output.pt", weights_only=True), output)


def test_a_name_cannot_break_the_table_or_steer_the_terminal():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1))
    model._modules = {f"a\n\x1b[2J{name}": module for name, module in model._modules.items()}
    with EvidenceRegularizer(model) as regularizer:
        regularizer.penalty(model(torch.randn(9, 4)).sum())
    _, line = regularizer.summary().split("\n")
    assert line.startswith(r"a\n\x1b[2J0 ")


def test_a_model_of_the_wrong_type_is_named():
    with pytest.raises(TypeError, match=r"model must be an nn\.Module"):
        EvidenceRegularizer(nn.Linear(2, 2).parameters())
