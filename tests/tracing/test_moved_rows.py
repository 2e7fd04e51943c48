"""A mask is never applied to rows that have moved, or that are another sequence's."""

import pytest
import torch
from torch import nn

from ebr_lightning import EvidenceRegularizer, diagnose
from tests.reference import assert_near
from tests.tracing.harness import gradients
from tests.tracing.test_masks import Block, Tokens, padded
from tests.trainer.harness import SETTINGS, by_hand

either_mode = pytest.mark.parametrize("is_compiled", [False, True])


def runner(model, is_compiled):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True) if is_compiled else model


class TwoWays(nn.Module):
    """`plain` reads the tokens as they came, and `moved` reads them after the moves."""

    def __init__(self, move_ids, move_states):
        super().__init__()
        self.move_ids, self.move_states = move_ids, move_states
        self.table, self.positions = nn.Embedding(9, 4), nn.Embedding(1, 4)
        self.plain, self.moved = Block(), Block()

    def embedded(self, ids):
        return self.table(ids) + self.positions(torch.zeros(1, dtype=torch.long))

    def forward(self, ids, attention_mask=None):
        moved = self.move_states(self.embedded(self.move_ids(ids)))
        return self.plain(self.embedded(ids)).sum() + self.moved(moved).sum()


def same(x):
    return x


def run_two_ways(model, is_compiled, **options):
    ids, mask = padded(0)
    batch, run = {"ids": ids, "attention_mask": mask}, runner(model, is_compiled)
    with EvidenceRegularizer(model, **SETTINGS, **options) as regularizer:
        for _ in range(2):
            regularizer.set_batch(batch)
            found = gradients(model, 0 * run(ids) + regularizer.penalty())
    return found, regularizer.summary(), diagnose(model, [batch], verbose=False, **options)


@either_mode
@pytest.mark.parametrize(
    "moves",
    [
        (lambda ids: ids.flip(1), same),
        (same, lambda h: torch.flip(h, dims=[-2])),
        (same, torch.flipud),
        (same, lambda h: h.roll(2, 1)),
        (lambda ids: ids.roll(1, 1), lambda h: h.roll(1, 1)),
        (torch.fliplr, torch.flipud),
        (lambda ids: ids.t().flatten(), same),
        (same, lambda h: h.transpose(0, 1).reshape(-1, 4)),
        (same, lambda h: torch.stack(h.unbind(1)).view(-1, 4)),
        (same, lambda h: h.permute(2, 0, 1).permute(2, 1, 0).flatten(0, 1)),
    ],
)
def test_reordered_rows_are_left_out_by_name(moves, is_compiled, size):
    model, (ids, mask) = TwoWays(*moves), padded(0)
    expected = gradients(model, by_hand(model.plain.first(model.embedded(ids))[mask]))
    found, table, diagnosis = run_two_ways(model, is_compiled)
    assert_near(found, expected)
    assert ["reordered" in line for line in table.splitlines()[1:]] == [False, True]
    assert "reordered" in diagnosis.unseen["moved.first"]


@either_mode
@pytest.mark.parametrize(
    "moves",
    [
        (lambda ids: ids.flip(1), lambda h: h.flip(1)),
        (same, lambda h: h.flip(-1)),
        (same, lambda h: h + h.roll(1, 1)),
        (same, lambda h: h.mT.mT.flatten(0, 1)),
        (same, lambda h: torch.stack(h.unbind(1)).transpose(0, 1).reshape(-1, 4)),
        (torch.t, lambda h: h.flatten(0, 1).view(5, 8, 4).transpose(0, 1).flatten(0, 1)),
        (torch.t, lambda h: h.transpose(0, 1).flatten(0, 1)),
    ],
)
def test_rows_that_are_back_in_place_take_the_mask(moves, is_compiled, size):
    model, (ids, mask) = TwoWays(*moves), padded(0)
    moved = model.moved.first(moves[1](model.embedded(moves[0](ids)))).reshape(*mask.shape, -1)
    plain = model.plain.first(model.embedded(ids))
    expected = gradients(model, by_hand(plain[mask]) + by_hand(moved[mask]))
    assert_near(run_two_ways(model, is_compiled)[0], expected)


def test_reordered_rows_take_a_mask_that_the_user_gives_them(size):
    model, (ids, mask) = TwoWays(torch.fliplr, same), padded(0)
    rows = [block.first(model.embedded(ids))[mask] for block in (model.plain, model.moved)]
    expected = gradients(model, sum(map(by_hand, rows)))
    masks = {"plain": mask, "moved": mask.flip(1)}
    assert_near(run_two_ways(model, False, mask=lambda batch: masks)[0], expected)


@either_mode
@pytest.mark.parametrize("move", [torch.fliplr, lambda x: x[torch.tensor([5, 0, 2])]])
def test_a_model_may_be_called_with_tokens_and_a_mask_that_moved_together(move, is_compiled, size):
    model, (ids, mask) = Tokens(), padded(0)
    expected, run = gradients(model, by_hand(model.hidden(move(ids))[move(mask)])), runner(model, is_compiled)
    with EvidenceRegularizer(model, **SETTINGS) as regularizer, regularizer.watching():
        regularizer.set_batch({"input_ids": ids, "attention_mask": mask})
        assert_near(gradients(model, 0 * run(move(ids), move(mask)).sum() + regularizer.penalty()), expected)


def test_a_head_on_an_encoders_output_is_no_decoder():
    class Head(Block):
        def forward(self, encoder_output):
            return super().forward(encoder_output)

    model, x, (ids, mask) = Head(), torch.randn(8, 5, 4), padded(0)
    expected = gradients(model, by_hand(model.first(x)[mask]))
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        regularizer.set_batch({"attention_mask": mask, "labels": ids})
        model(x)
        assert_near(gradients(model, regularizer.penalty()), expected)


def test_mixing_samples_into_others_is_no_routing(size):
    model, x, (_, mask) = Block(), torch.randn(8, 5, 4), padded(0)
    order = torch.randperm(8)
    expected = gradients(model, by_hand(model.first(x + 0.1 * x[order])[mask]))
    with EvidenceRegularizer(model, **SETTINGS) as regularizer, regularizer.watching():
        regularizer.set_batch({"x": x, "attention_mask": mask})
        model(x + 0.1 * x[order])
        assert_near(gradients(model, regularizer.penalty()), expected)


@pytest.mark.parametrize(("tokens", "is_noted"), [([0], False), ([0, 4], False), (range(5), True)])
def test_a_layer_that_runs_for_each_token_says_that_it_counts_padding(tokens, is_noted):
    model, x, (_, mask) = Block(), torch.randn(8, 5, 4), padded(0)
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        regularizer.set_batch({"attention_mask": mask})
        regularizer.penalty(sum(model(x[:, at]).sum() for at in tokens))
    assert ("all rows count" in regularizer.summary()) == is_noted


@either_mode
@pytest.mark.parametrize("key", ["decoder_attention_mask", "labels", None])
def test_a_decoder_as_long_as_its_encoder_does_not_take_the_encoders_mask(key, is_compiled, size):
    model = nn.Transformer(4, 2, 1, 1, 6, dropout=0.0, batch_first=True)
    texts, source_mask, is_real = torch.randn(2, 8, 5, 4), padded(0)[1], padded(1)[1]
    inputs = []
    hooks = [
        half.layers[0].linear1.register_forward_hook(lambda module, args, z: inputs.append(z))
        for half in (model.encoder, model.decoder)
    ]
    model(*texts)
    for hook in hooks:
        hook.remove()
    expected = gradients(model, by_hand(inputs[0][source_mask]) + by_hand(inputs[1][is_real if key else ...]))
    given = torch.where(is_real, 0, -100) if key == "labels" else is_real
    run = runner(model, is_compiled)
    with EvidenceRegularizer(model, **SETTINGS) as regularizer:
        regularizer.set_batch({"attention_mask": source_mask, key: given})
        assert_near(gradients(model, 0 * run(*texts).sum() + regularizer.penalty()), expected)
