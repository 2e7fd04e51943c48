"""Padding is left out by default."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ebr_lightning import EBRCallback, EvidenceRegularizer, diagnose
from tests.reference import assert_near
from tests.tracing.harness import gradients
from tests.trainer.harness import SETTINGS, Net, assert_same_weights, by_hand, make_trainer


class Tokens(nn.Module):
    """With the signature of a Hugging Face model."""

    def __init__(self):
        super().__init__()
        self.table, self.first, self.last = nn.Embedding(9, 4), nn.Linear(4, 6), nn.Linear(6, 4)

    def forward(self, input_ids, attention_mask=None, encoder_hidden_states=None):
        return self.last(F.gelu(self.hidden(input_ids)))

    def hidden(self, input_ids):
        return self.first(self.table(input_ids))


def padded(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(9, (8, 5), generator=generator), torch.rand(8, 5, generator=generator) < 0.6


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Tokens(), Tokens()

    def forward(self, input_ids, attention_mask, targets, target_mask):
        memory = self.encoder(input_ids, attention_mask)
        return memory + self.decoder(targets, attention_mask=target_mask, encoder_hidden_states=memory)


@pytest.mark.parametrize("compiled", ["nothing", "all", "parts"])
@pytest.mark.parametrize("has_target_mask", [True, False])
def test_each_model_of_tokens_has_the_mask_that_it_was_called_with(compiled, has_target_mask, size):
    torch.compiler.reset()
    model = Translator()
    for part in {"nothing": [], "all": [model], "parts": [model.encoder, model.decoder]}[compiled]:
        part.compile(backend="aot_eager", fullgraph=True)
    for seed in range(2):
        (source, source_mask), (targets, target_mask) = padded(seed), padded(seed + 5)
        rows = model.decoder.hidden(targets)[target_mask if has_target_mask else ...]
        penalty = by_hand(model.encoder.hidden(source)[source_mask]) + by_hand(rows.flatten(0, -2))
        expected = gradients(model, penalty)
        with EvidenceRegularizer(model, **SETTINGS) as regularizer:
            output = model(source, source_mask.long(), targets, target_mask if has_target_mask else None)
            assert_near(gradients(model, 0 * output.sum() + regularizer.penalty()), expected)


def test_one_encoder_for_two_texts_pools_the_real_rows_of_both(size):
    model, texts = Tokens(), [padded(0), padded(1)]
    expected = gradients(model, by_hand(torch.cat([model.hidden(ids)[mask] for ids, mask in texts])))
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        total = sum(model(input_ids=ids, attention_mask=mask).sum() for ids, mask in texts)
        assert_near(gradients(model, 0 * total + regularizer.penalty()), expected)


@pytest.mark.parametrize("pack", [dict, lambda **batch: (batch, 0)])
def test_the_batchs_mask_counts_though_the_model_is_not_given_it(pack):
    class Tagger(Net):
        def build(self):
            torch.manual_seed(0)
            self.net = Tokens()

        def loss(self, batch):
            batch = batch if isinstance(batch, dict) else batch[0]
            loss = self.net(batch["ids"]).square().mean()
            rows = self.net.hidden(batch["ids"])[batch["attention_mask"]]
            return loss + by_hand(rows) if self.hand_written else loss

    batches = [pack(ids=ids, attention_mask=mask) for ids, mask in map(padded, range(3))]
    make_trainer(callbacks=[EBRCallback(**SETTINGS)]).fit(ours := Tagger(), iter(batches))
    make_trainer().fit(theirs := Tagger(hand_written=True), iter(batches))
    assert_same_weights(ours, theirs)


def test_diagnose_counts_real_rows_unless_told_otherwise():
    ids, mask = padded(0)
    batches = [{"input_ids": ids, "attention_mask": mask}]
    assert diagnose(Tokens(), batches, verbose=False).layers[0].rows == mask.sum()
    assert diagnose(Tokens(), batches, verbose=False, mask=lambda batch: None).layers[0].rows == 40


class Patches(nn.Sequential):
    def forward(self, pixel_values):
        return super().forward(pixel_values)


def test_layers_that_the_default_mask_is_not_about_count_all_rows(size):
    """The images have as many rows, and as many patches, as the text has tokens."""
    model = nn.ModuleDict({"text": Tokens(), "shorter": Tokens()})
    model["image"] = nn.Sequential(nn.Conv2d(1, 3, 1), nn.ReLU(), nn.Conv2d(3, 1, 1))
    model["patches"] = Patches(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 1))
    (ids, mask), image = padded(0), torch.randn(8, 1, 5, 4)
    penalty = by_hand(model.text.hidden(ids)[mask]) + by_hand(model.shorter.hidden(ids[:, :3]))
    penalty += by_hand(model.image[0](image), neuron_dim=1) + by_hand(model.patches[0](image[:, 0]))
    expected = gradients(model, penalty)
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        regularizer.set_batch({"attention_mask": mask})
        model.text(ids), model.shorter(ids[:, :3]), model.image(image), model.patches(image[:, 0])
        assert_near(gradients(model, regularizer.penalty()), expected)
    notes = ["all rows count" in line for line in regularizer.summary().splitlines()[1:]]
    assert notes == [False, True, False, False]


def test_a_decoder_with_no_mask_leaves_out_rows_with_no_label():
    model, (source, source_mask), (targets, is_real) = Translator(), padded(0), padded(1)
    penalty = by_hand(model.encoder.hidden(source)[source_mask]) + by_hand(
        model.decoder.hidden(targets)[is_real]
    )
    expected = gradients(model, penalty)
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        regularizer.set_batch({"attention_mask": source_mask, "labels": targets.where(is_real, -100)})
        model(source, source_mask, targets, None)
        assert_near(gradients(model, regularizer.penalty()), expected)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_sequence_first_rows_take_the_default_mask_transposed(activation, is_compiled, size):
    """The second batch has as many tokens as samples."""
    model = nn.Sequential(nn.Linear(4, 6), activation(), nn.Linear(6, 1))
    torch.compiler.reset()
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if is_compiled else model
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        for tokens in (5, 8, 3):
            x, mask = torch.randn(tokens, 8, 4), torch.rand(8, tokens) < 0.6
            expected = gradients(model, by_hand(F.linear(x, *model[0].parameters())[mask.T]))
            regularizer.set_batch({"attention_mask": mask})
            assert_near(gradients(model, 0 * run(x).sum() + regularizer.penalty()), expected)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("activation", [F.relu, nn.GELU()])
def test_a_stock_transformer_tells_its_order_even_in_a_square_batch(activation, batch_first, size):
    model = nn.TransformerEncoderLayer(4, 2, 6, 0.0, activation, batch_first=batch_first)
    x, mask, inputs = torch.randn(7, 7, 4), torch.rand(7, 7) < 0.6, []
    with model.linear1.register_forward_hook(lambda module, args, z: inputs.append(z)):
        model(x)
    expected = gradients(model, by_hand(inputs[0][mask if batch_first else mask.T]))
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        regularizer.set_batch({"attention_mask": mask})
        model(x)
        assert_near(gradients(model, regularizer.penalty()), expected)


def test_a_lookup_in_fixed_vectors_is_no_routing():
    model, vectors, (ids, mask) = (
        nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 1)),
        torch.randn(9, 4),
        padded(0),
    )
    expected = gradients(model, by_hand(model[0](vectors[ids])[mask]))
    with EvidenceRegularizer(model, **SETTINGS) as regularizer, regularizer.watching():
        regularizer.set_batch({"attention_mask": mask})
        model(vectors[ids])
        assert_near(gradients(model, regularizer.penalty()), expected)


def test_a_mask_that_is_refilled_before_backward_keeps_its_gradient(size):
    model, x = nn.Sequential(nn.Linear(5, 5), nn.ReLU(), nn.Linear(5, 1)), torch.randn(9, 5)
    mask = x[:, 0] > x[:, 0].median()
    expected = gradients(model, by_hand(model[0](x)[mask.clone()]))
    with EvidenceRegularizer(model, **SETTINGS, mask=lambda batch: mask) as regularizer:
        regularizer.set_batch(x)
        model(x)
        penalty = regularizer.penalty()
        mask.logical_not_()
        assert_near(gradients(model, penalty), expected)
