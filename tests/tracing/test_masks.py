"""Padding is left out by default."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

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


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 6), nn.Linear(6, 4)

    def forward(self, h):
        return self.last(self.first(h).tanh())


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, inputs_embeds, attention_mask=None):
        return checkpoint(self.block, inputs_embeds, use_reentrant=False)


@pytest.mark.parametrize("given", ["in the call", "in the batch", "by layer"])
def test_a_compiled_block_is_recomputed_with_the_mask_of_its_own_pass(given, size):
    """Its graph sums the evidence, so it saves the mask for backward."""
    torch.compiler.reset()
    model, texts = Checkpointed(), [(torch.randn(8, 5, 4), padded(seed)[1]) for seed in range(2)]
    penalty = by_hand(torch.cat([model.block.first(x)[mask] for x, mask in texts]))
    expected = gradients(model, sum(model(x).sum() for x, _ in texts) + penalty)
    model.block.compile(backend="aot_eager", fullgraph=True)
    options = {"mask": lambda batch: {"block": batch["attention_mask"]}} if given == "by layer" else {}
    with EvidenceRegularizer(model, **SETTINGS, **options) as regularizer:
        loss = 0
        for x, mask in texts:
            regularizer.set_batch({} if given == "in the call" else {"attention_mask": mask})
            loss += model(x, mask if given == "in the call" else None).sum()
        with ThreadPoolExecutor(1) as pool:  # CUDA runs backward on a thread of its own
            assert_near(pool.submit(gradients, model, loss + regularizer.penalty()).result(), expected)


def test_each_pass_keeps_the_masks_by_layer_that_it_ran_with(size):
    model, texts = Tokens(), [padded(0), padded(1)]
    expected = gradients(model, by_hand(torch.cat([model.hidden(ids)[mask] for ids, mask in texts])))
    with EvidenceRegularizer(model, **SETTINGS, mask=lambda text: {"first": text[1]}) as regularizer:
        for text in texts:
            regularizer.set_batch(text)
            model(text[0])
        assert_near(gradients(model, regularizer.penalty()), expected)


def test_a_serving_thread_keeps_its_mask_to_itself():
    model, (ids, mask), both_inside, is_done = Tokens(), padded(0), threading.Barrier(2), threading.Event()
    expected = gradients(model, by_hand(model.hidden(ids)[mask]))
    server = threading.Thread(target=model, args=padded(1))

    def meet(*_):
        if threading.current_thread() is server:
            both_inside.wait(60)
            is_done.wait(60)
        else:
            server.start()
            both_inside.wait(60)

    with EvidenceRegularizer(model, **SETTINGS) as regularizer, model.table.register_forward_hook(meet):
        model(ids, mask)
        is_done.set()
        server.join()
        assert_near(gradients(model, regularizer.penalty()), expected)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(("real", "padding"), [(1.0, 0.0), (0.0, -torch.inf), (0.0, -1e4)])
def test_an_attention_mask_of_floats_may_be_additive(real, padding, is_compiled):
    torch.compiler.reset()
    model, (ids, mask) = Tokens(), padded(0)
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if is_compiled else model
    for is_real in (mask, torch.ones_like(mask)):
        expected = gradients(model, by_hand(model.hidden(ids)[is_real]))
        with EvidenceRegularizer(model, **SETTINGS) as regularizer:
            output = run(ids, torch.where(is_real, real, padding))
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
