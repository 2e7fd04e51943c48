import pytest
import torch
import transformers
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    GPT2Config,
    GPT2LMHeadModel,
    T5Config,
    T5ForConditionalGeneration,
)

from ebr_lightning.metrics import FisherInformation
from ebr_lightning.metrics.functional import fisher_information
from tests.fisher.reference import assert_same, dense_fisher, expected_results

TOKENS = torch.tensor([[1, 3, 2], [2, 2, 0], [3, 1, 0]])
PADDED = {"input_ids": TOKENS, "attention_mask": (TOKENS != 0).long()}
UNPADDED = [{"input_ids": row[row != 0][None]} for row in TOKENS]
# Eager attention would round to float32.
SIZES = {"vocab_size": 4, "initializer_range": 0.5, "attn_implementation": "sdpa"}


def gpt2():
    torch.manual_seed(0)
    config = GPT2Config(n_positions=3, n_embd=4, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1, **SIZES)
    return GPT2LMHeadModel(config).double()


def bert():
    torch.manual_seed(0)
    widths = {"hidden_size": 4, "intermediate_size": 4, "max_position_embeddings": 3}
    config = BertConfig(num_hidden_layers=1, num_attention_heads=2, num_labels=3, **widths, **SIZES)
    return BertForSequenceClassification(config).double()


@pytest.mark.parametrize("make", [gpt2, bert])
def test_padded_batch_matches_the_dense_fisher_of_unpadded_samples(make):
    model = make()
    matrix, layers = dense_fisher(model, UNPADDED)
    for structure in ("full", "diagonal", "trace"):
        metric = FisherInformation(structure, "exact", per_layer=True)
        assert_same(metric(model, PADDED), expected_results(matrix, layers, structure))
        assert not metric.left_out


@pytest.mark.parametrize("make", [gpt2, bert])
def test_padding_does_not_change_kfac(make):
    model, metric = make(), FisherInformation("kfac", "exact", per_layer=True)
    for sample in UNPADDED:
        metric.update(model, sample)
    assert_same(fisher_information(model, PADDED, fisher_type="exact", per_layer=True), metric.compute())


def test_a_batch_takes_one_forward_pass():
    model, calls = gpt2(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    fisher_information(model, PADDED)
    assert len(calls) == 1


def test_labels_mean_what_they_do_in_the_models_own_loss():
    model, squares = gpt2().eval(), 0
    for sample in UNPADDED:
        loss = model(**sample, labels=sample["input_ids"]).loss * (sample["input_ids"].numel() - 1)
        squares += sum(g.square().sum() for g in torch.autograd.grad(loss, list(model.parameters())))
    labels = TOKENS.masked_fill(TOKENS == 0, -100)
    options = {"structure": "trace", "fisher_type": "empirical"}
    shifted = torch.cat([labels[:, 1:], torch.full((3, 1), -100)], dim=1)
    expected = {"trace": squares / 3}
    assert_same(fisher_information(model, {**PADDED, "labels": labels}, **options), expected, rel=1e-5)
    assert_same(fisher_information(model, PADDED, shifted, **options), expected, rel=1e-5)
    with pytest.raises(ValueError, match="predicts the next"):
        fisher_information(model, PADDED, labels, **options)


def test_encoder_padding_does_not_mask_the_decoder():
    widths = {"d_model": 4, "d_kv": 2, "d_ff": 2, "num_heads": 1, "relative_attention_num_buckets": 4}
    config = T5Config(vocab_size=4, num_layers=1, decoder_start_token_id=0, **widths)
    model = T5ForConditionalGeneration(config).double()
    labels = torch.tensor([[1, -100, -100], [2, 1, 3], [3, 2, -100]])
    unpadded = [
        {**sample, "labels": row[row >= 0][None]} for sample, row in zip(UNPADDED, labels, strict=True)
    ]
    metric = FisherInformation("trace", "exact")
    metric.update(model, {**PADDED, "labels": labels})
    assert not metric.left_out
    expected = dense_fisher(model, unpadded)[0].trace()
    assert_same(metric.compute(), {"trace": expected}, rel=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Llama", {}),
        ("Gemma", {"head_dim": 2}),
        ("Mixtral", {"num_local_experts": 3, "experts_implementation": "eager"}),
    ],
)
def test_hand_written_norms_and_packed_experts(family, options):
    sizes = {"hidden_size": 4, "intermediate_size": 3, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = getattr(transformers, f"{family}Config")(num_hidden_layers=1, **sizes, **SIZES, **options)
    model = getattr(transformers, f"{family}ForCausalLM")(config).double()
    matrix, layers = dense_fisher(model, UNPADDED)
    for structure in ("full", "diagonal", "trace"):
        results = fisher_information(model, PADDED, structure=structure, fisher_type="exact", per_layer=True)
        assert_same(results, expected_results(matrix, layers, structure), rel=1e-5)  # Its norms use float32.
    unpadded = FisherInformation("kfac", "exact", per_layer=True)
    for sample in UNPADDED:
        unpadded.update(model, sample)
    assert_same(
        fisher_information(model, PADDED, fisher_type="exact", per_layer=True), unpadded.compute(), 1e-5
    )
