"""Which positions and samples count, however the mask and the labels arrive."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ebr_lightning.geometry import (
    curvature_penalty,
    distillation_kl,
    dropout_penalty,
    fisher_trace_penalty,
    kfac_norm_penalty,
    perturbation_kl,
)
from ebr_lightning.metrics import FisherInformation
from ebr_lightning.metrics.functional import fisher_information
from tests.fisher.models import Net
from tests.fisher.reference import assert_same, dense_fisher
from tests.geometry.reference import gradient, seeded

LENGTHS = [4, 2, 1]
MASK = torch.arange(4) < torch.tensor(LENGTHS)[:, None]


class Tagger(nn.Module):
    """It has as many outputs as the mask has positions, so shapes cannot tell the two apart."""

    def __init__(self, pools=False):
        super().__init__()
        self.layer, self.pools = nn.Linear(3, 4, dtype=torch.float64), pools

    def forward(self, x, attention_mask=None, labels=None):
        return self.layer(x.mean(1) if self.pools else x)


def trace(model, inputs, targets=None, mask=None, fisher_type="exact"):
    return fisher_information(model, inputs, targets, mask, structure="trace", fisher_type=fisher_type)[
        "trace"
    ]


@pytest.fixture
def x():
    return torch.randn(3, 4, 3, dtype=torch.float64, generator=seeded())


def test_an_attention_mask_may_come_by_position(x):
    model = Tagger()
    expected = dense_fisher(model, [row[None, :n] for row, n in zip(x, LENGTHS, strict=True)])[0].trace()
    torch.testing.assert_close(trace(model, (x, MASK)), expected)
    torch.testing.assert_close(fisher_trace_penalty(model, (x, MASK), probes=None), expected)


def test_an_additive_attention_mask_needs_a_mask_beside_it(x):
    model, additive = Tagger(), MASK.double().log()
    with pytest.raises(ValueError, match="attention_mask is additive"):
        trace(model, (x, additive))
    torch.testing.assert_close(trace(model, (x, additive), mask=MASK), trace(model, (x, MASK)))


def test_a_mask_never_applies_to_the_classes(x):
    model = Tagger(pools=True)
    torch.testing.assert_close(trace(model, x, mask=MASK), dense_fisher(model, x)[0].trace())


def test_an_attention_mask_never_applies_to_pooled_independent_logits(x):
    model, teacher = Tagger(pools=True), Tagger(pools=True)
    for penalty in (
        lambda inputs: distillation_kl(model, inputs, teacher=teacher, likelihood="bernoulli"),
        lambda inputs: curvature_penalty(model, inputs, likelihood="bernoulli", generator=seeded()),
    ):
        torch.testing.assert_close(penalty({"x": x, "attention_mask": MASK}), penalty(x))


def test_a_sample_that_is_all_padding_or_has_no_label_does_not_count(x):
    model, labels, mask = Tagger(), torch.randint(4, (3, 4)), torch.ones(3, 4)
    labels[0], mask[0] = -100, 0
    exact = dense_fisher(model, x[1:])[0].trace()
    torch.testing.assert_close(trace(model, {"x": x, "attention_mask": mask}), exact)
    empirical = dense_fisher(model, x[1:], targets=labels[1:])[0].trace()
    torch.testing.assert_close(trace(model, {"x": x, "labels": labels}, fisher_type="empirical"), empirical)


@pytest.mark.parametrize(
    "penalty",
    [
        partial(fisher_trace_penalty, probes=None),
        kfac_norm_penalty,
        partial(dropout_penalty, rate={"layer": 0.5}),
        partial(distillation_kl, teacher=Tagger()),
        lambda *given: perturbation_kl(*given, spread=0.1, generator=seeded()),
        lambda *given: curvature_penalty(*given, generator=seeded()),
    ],
    ids=["trace", "kfac", "dropout", "distillation", "perturbation", "curvature"],
)
def test_nor_does_such_a_sample_count_in_a_penalty(x, penalty):
    model, mask = Tagger(), torch.ones(3, 4)
    mask[0] = 0
    torch.testing.assert_close(penalty(model, (x, mask)), penalty(model, x[1:]))
    assert penalty(model, (x, 0 * mask)) == 0


@pytest.mark.parametrize(
    "targets",
    [torch.tensor([156], dtype=torch.uint8), torch.linspace(0, 1, 200, dtype=torch.float64)[None]],
    ids=["the byte that -100 wraps to", "soft targets that do not sum to 1"],
)
def test_targets_mean_what_they_do_in_cross_entropy(x, targets):
    model = nn.Linear(3, 200, dtype=torch.float64)
    expected = gradient(F.cross_entropy(model(x[0, :1]), targets), model).square().sum()
    torch.testing.assert_close(trace(model, x[0, :1], targets, fisher_type="empirical"), expected)


def by_index(experts, tokens, choice):
    out = torch.zeros(tokens.shape, dtype=tokens.dtype)
    for number, expert in enumerate(experts):
        rows = (choice == number).nonzero()[:, 0].flip(0)
        out.index_add_(0, rows, expert(tokens[None, rows].reshape(-1, 3)))
    return out


def by_sorting(experts, tokens, choice):
    order = choice.argsort()
    groups = tokens.index_select(0, order).split(choice.bincount(minlength=2).tolist())
    return torch.cat([expert(group) for expert, group in zip(experts, groups, strict=True)])[order.argsort()]


def mixture(route, m, x):
    tokens = x.flatten(0, 1)
    return route(m.experts, tokens, (tokens[:, 0] > 0).long()).view_as(x)


MOVED_ROWS = {
    "experts by index": partial(mixture, by_index),
    "experts by sorting": partial(mixture, by_sorting),
    "experts with the sequence first": lambda m, x: mixture(by_index, m, x.transpose(0, 1)).transpose(0, 1),
    "one expert for all": partial(
        mixture, lambda experts, tokens, choice: by_index(experts, tokens, 0 * choice)
    ),
    "a reversed batch": lambda m, x: m.experts[0](x.flip(0)).flip(0),
    "heads": lambda m, x: m.experts[0](torch.stack([x, -x], 2)).sum(2),
    "a token in front": lambda m, x: m.experts[0](torch.cat([x.new_ones(len(x), 1, 3), x], 1)).cumsum(1)[
        :, 1:
    ],
}


@pytest.mark.parametrize("pools", [False, True], ids=["every token", "the first token"])
@pytest.mark.parametrize("case", MOVED_ROWS)
def test_kfac_leaves_padding_out_wherever_the_rows_go(x, case, pools):
    def wiring(m, x, attention_mask=None):
        hidden = MOVED_ROWS[case](m, x)
        return m.head(hidden[:, 0] if pools else hidden)

    torch.manual_seed(0)
    experts = nn.ModuleList(nn.Sequential(nn.Linear(3, 2), nn.ReLU(), nn.Linear(2, 3)) for _ in range(2))
    model, padded = (
        Net(wiring, experts=experts, head=nn.Linear(3, 2)).double(),
        {"x": x, "attention_mask": MASK},
    )
    unpadded = FisherInformation("kfac", "exact", per_layer=True)
    for row, length in zip(x, LENGTHS, strict=True):
        unpadded.update(model, row[None, :length])
    assert_same(fisher_information(model, padded, fisher_type="exact", per_layer=True), unpadded.compute())
    torch.testing.assert_close(kfac_norm_penalty(model, padded), unpadded.compute()["frobenius_norm"])
