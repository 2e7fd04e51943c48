"""What every penalty on predictions has in common."""

import contextlib
import copy
import functools
import gc
import math
import types
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ebr_lightning import EvidenceRegularizer, geometry
from ebr_lightning.geometry import ForwardPass
from ebr_lightning.geometry.probes import random_signs
from tests.fisher.models import Net, build
from tests.geometry.reference import assert_gradient_matches_differences, gradient, relative_error, seeded

PENALTIES = {
    "trace": geometry.fisher_trace_penalty,
    "kfac": geometry.kfac_norm_penalty,
    "dropout": functools.partial(geometry.dropout_penalty, rate=0.2),
    "perturbation": functools.partial(geometry.perturbation_kl, spread=0.1),
    "curvature": geometry.curvature_penalty,
}
each_penalty = pytest.mark.parametrize("penalty", PENALTIES.values(), ids=PENALTIES)


@each_penalty
def test_the_model_and_the_evidence_penalty_are_left_alone(penalty):
    model, x = build("batch norm")
    state = copy.deepcopy(model.state_dict())
    penalty(model, x).backward()
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    with EvidenceRegularizer(model) as regularizer:
        model(x)
        expected = regularizer.penalty()
        model(x)
        penalty(model, 2 * x + 1)
        assert regularizer.penalty() == expected


@each_penalty
def test_a_shared_pass_gives_the_same_and_counts_once(penalty):
    model, x = build("batch norm")
    own = penalty(model, x, generator=seeded())
    shared = penalty(model, ForwardPass(model, x), generator=seeded())
    torch.testing.assert_close(gradient(shared, model), gradient(own, model))
    assert model[1].num_batches_tracked == 1


@each_penalty
def test_a_value_is_given_in_inference_mode(penalty):
    model, x = build("batch norm")
    with torch.inference_mode():
        value = penalty(model, x.clone(), generator=seeded())
    assert not value.requires_grad
    assert value == penalty(model, x, generator=seeded())


@each_penalty
def test_a_model_may_change_its_inputs(penalty):
    model, x = build("mlp")
    halving, before = Net(lambda m, x: m.inner(x.div_(2)), inner=model), x.clone()
    torch.testing.assert_close(
        penalty(halving, x, generator=seeded()), penalty(model, x / 2, generator=seeded())
    )
    assert torch.equal(x, before)


@each_penalty
def test_padding_does_not_count(penalty):
    model, _ = build("mlp")
    tagger = Net(lambda m, x, attention_mask: types.SimpleNamespace(logits=m.inner(x)), inner=model)
    x, mask = torch.randn(4, 2, 5).double(), torch.tensor([[1, 0], [1, 1], [1, 0], [1, 1]])
    first, second = (
        penalty(
            tagger, {"x": x.where(mask[..., None] == 1, filler), "attention_mask": mask}, generator=seeded()
        )
        for filler in (0.0, 5.0)
    )
    torch.testing.assert_close(first, second)


@each_penalty
def test_autocast_changes_little(penalty):
    model, x = build("mlp", samples=32)
    model, x = model.float(), x.float()
    with torch.autocast("cpu", torch.bfloat16):
        value = penalty(model, x, generator=seeded())
    assert value.dtype == torch.float32
    assert (
        relative_error(gradient(value, model), gradient(penalty(model, x, generator=seeded()), model)) < 0.1
    )


@each_penalty
def test_the_graph_is_freed_without_the_garbage_collector(penalty):
    model, x = build("mlp")
    alive = []
    model[1].register_forward_hook(
        lambda module, args, output: alive.append(weakref.ref(output.untyped_storage()))
    )
    gc.disable()
    try:
        penalty(model, x).backward()
        assert not any(reference() is not None for reference in alive)
    finally:
        gc.enable()


@each_penalty
@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_that_would_recompute_wrongly_are_refused(penalty, reentrant):
    inner, x = build("mlp")
    model = Net(lambda m, x: checkpoint(m.inner[1:], m.inner[0](x), use_reentrant=reentrant), inner=inner)
    with pytest.raises(RuntimeError, match="checkpointing"):
        penalty(model, x)


@pytest.mark.parametrize("name", ["trace", "kfac"])
def test_a_shared_pass_may_be_checkpointed(name):
    inner, x = build("batch norm")
    expected = gradient(PENALTIES[name](inner, x, generator=seeded()), inner)
    model = Net(lambda m, x: checkpoint(m.inner, x, use_reentrant=False), inner=inner)
    value = PENALTIES[name](model, ForwardPass(model, x), generator=seeded())
    assert inner[1].num_batches_tracked == 1
    torch.testing.assert_close(gradient(value, model), expected)


@pytest.mark.parametrize("name", ["trace", "dropout", "perturbation", "curvature"])
def test_a_hugging_face_model_with_dropout(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=5, max_position_embeddings=3, initializer_range=0.5, pad_token_id=None, **sizes
    )
    model = transformers.BertForTokenClassification(config).double()
    inputs = {"input_ids": torch.randint(5, (2, 3)), "attention_mask": torch.tensor([[1, 1, 1], [1, 1, 0]])}
    options = {"iterations": 100, "tolerance": 0} if name == "curvature" else {}

    def penalty():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return PENALTIES[name](model, inputs, **options)

    assert_gradient_matches_differences(penalty, model)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m, x: geometry.fisher_trace_penalty(x, m), TypeError, "first argument"),
        (lambda m, x: geometry.fisher_trace_penalty(m, x[:0]), ValueError, "empty"),
        (lambda m, x: geometry.fisher_trace_penalty(m, x, probes=0), ValueError, "probes"),
        (lambda m, x: geometry.fisher_trace_penalty(m, x, probes=1.5), ValueError, "whole number"),
        (lambda m, x: geometry.fisher_trace_penalty(m, x, likelihood="mse"), ValueError, "likelihood"),
        (lambda m, x: geometry.fisher_trace_penalty(m.requires_grad_(False), x), ValueError, "frozen"),
        (lambda m, x: geometry.fisher_trace_penalty(m.append(nn.Softmax(1)), x), ValueError, "probabilities"),
        (lambda m, x: geometry.fisher_trace_penalty(m, ForwardPass(m[:1], x)), ValueError, "another model"),
        (lambda m, x: geometry.kfac_norm_penalty(nn.Linear(5, 999).double(), x), ValueError, "998 backward"),
        (lambda m, x: geometry.dropout_penalty(m, x, rate=1), ValueError, "below 1"),
        (lambda m, x: geometry.dropout_penalty(m, x, rate={"typo": 0.1}), ValueError, "typo"),
        (lambda m, x: geometry.dropout_penalty(m[0], x, rate=0.1), ValueError, "No layer"),
        (lambda m, x: geometry.perturbation_kl(m, x, spread=math.nan), ValueError, "spread"),
        (
            lambda m, x: geometry.distillation_kl(m, x, teacher=m[:1]),
            ValueError,
            r"teacher gave outputs \(4, 6\)",
        ),
        (lambda m, x: geometry.curvature(m, x, damping=0), ValueError, "damping"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(*build("mlp"))


@pytest.mark.parametrize("name", PENALTIES)
def test_synchronized_batch_norm_is_refused_where_it_would_be_differentiated_twice(name, monkeypatch):
    model, x = build("batch norm")
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    monkeypatch.setattr("ebr_lightning.geometry.passes.is_distributed", lambda: True)
    is_refused = name != "perturbation"
    with pytest.raises(ValueError, match="sync_batchnorm") if is_refused else contextlib.nullcontext():
        PENALTIES[name](model, x)
    assert PENALTIES[name](model.eval(), x) > 0


def test_random_signs_are_white():
    signs = random_signs((20_000, 13), torch.empty(0), seeded())
    assert set(signs.unique().tolist()) == {-1, 1}
    torch.testing.assert_close(signs.T @ signs / len(signs), torch.eye(13), rtol=0, atol=0.03)
    assert signs.mean().abs() < 0.01
