"""Tiny, random versions of ResNet-50, DistilBERT, DistilGPT2 and BLOOM, unchanged."""

import copy
import re

import pytest
import torch
import transformers as hf

from ebr_lightning import EvidenceRegularizer
from tests.reference import assert_near
from tests.tracing.harness import gradients
from tests.trainer.harness import SETTINGS, by_hand, treat_layers_as_large

MASK = torch.arange(6) < torch.tensor([[6], [4], [2], [5]])


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 16], depths=[1, 2], layer_type="bottleneck")
    batch = {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.tensor([0, 1, 1, 0])}
    return hf.ResNetForImageClassification(config), batch, torch.nn.ReLU, 10


def distilbert():
    dropouts = dict.fromkeys(["dropout", "attention_dropout", "seq_classif_dropout"], 0.0)
    config = hf.DistilBertConfig(vocab_size=20, dim=8, n_heads=2, n_layers=2, hidden_dim=12, **dropouts)
    batch = {
        "input_ids": torch.randint(20, (4, 6)),
        "attention_mask": MASK,
        "labels": torch.tensor([0, 1, 1, 0]),
    }
    return hf.DistilBertForSequenceClassification(config), batch, hf.activations.GELUActivation, 3


def distilgpt2():
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = hf.GPT2Config(vocab_size=20, n_embd=8, n_head=2, n_layer=2, use_cache=False, **dropouts)
    tokens = torch.randint(20, (4, 6))
    batch = {"input_ids": tokens, "attention_mask": MASK, "labels": tokens}
    return hf.GPT2LMHeadModel(config), batch, hf.activations.NewGELUActivation, 2


def bloom():
    """Its GELU is an autograd function."""
    config = hf.BloomConfig(vocab_size=20, hidden_size=8, n_head=2, n_layer=2, use_cache=False)
    return hf.BloomForCausalLM(config), distilgpt2()[1], hf.models.bloom.modeling_bloom.BloomGelu, 2


@pytest.mark.parametrize("variant", ["small", "large", "checkpointed", "reentrant"])
@pytest.mark.parametrize("build", [resnet, distilbert, distilgpt2, bloom])
def test_every_hidden_activation_is_penalized(build, variant, monkeypatch):
    model, batch, activation, count = build()
    reference, penalties = copy.deepcopy(model), []
    options = {"neuron_dim": 1} if build is resnet else {"mask": MASK}
    for name, module in reference.named_modules():
        if isinstance(module, activation):
            module.register_forward_pre_hook(
                lambda _, inputs: penalties.append(by_hand(inputs[0], **options))
            )
        elif name == "pre_classifier":  # its ReLU is created inside forward
            module.register_forward_hook(lambda _, inputs, z: penalties.append(by_hand(z)))
    expected = gradients(reference, reference(**batch).loss + sum(penalties))

    if variant != "small":
        treat_layers_as_large(monkeypatch)
    if variant in ("checkpointed", "reentrant") and model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": variant == "reentrant"})
    with EvidenceRegularizer(
        model, **SETTINGS, mask=lambda batch: batch.get("attention_mask")
    ) as regularizer:
        regularizer.set_batch(batch)
        assert_near(gradients(model, model(**batch).loss + regularizer.penalty()), expected)
    assert len(re.findall("strength 2", regularizer.summary())) == len(penalties) == count
    assert "skipped" not in regularizer.summary()


@pytest.mark.parametrize("build", [resnet, distilbert])
def test_compiling_changes_neither_the_layers_nor_the_gradients(build):
    model, batch, *_ = build()
    torch.compiler.reset()
    results = []
    for run in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        with EvidenceRegularizer(
            model, **SETTINGS, mask=lambda batch: batch.get("attention_mask")
        ) as regularizer:
            regularizer.set_batch(batch)
            results.append(
                (gradients(model, run(**batch).loss + regularizer.penalty()), regularizer.summary())
            )
    (expected, eager_table), (actual, compiled_table) = results
    assert compiled_table == eager_table
    assert_near(actual, expected)


@pytest.mark.parametrize("kind", ["mamba", "mamba2"])
def test_a_state_space_models_step_size_is_no_layer(kind):
    sizes = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "state_size": 4}
    heads = {"num_heads": 2, "head_dim": 8, "n_groups": 1, "chunk_size": 4} if kind == "mamba2" else {}
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **sizes, **heads))
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        regularizer.penalty(model(torch.randint(20, (4, 6))).logits.sum())
    lines = regularizer.summary().splitlines()
    assert ["gate or a scale" in line for line in lines if "softplus" in line] == [True]
    assert ["strength" in line for line in lines if "silu" in line] == [True, True]
