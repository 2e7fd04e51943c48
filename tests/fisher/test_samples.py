"""Which dimension holds the samples."""

import pytest
import torch
from torch import nn

from ebr_lightning.geometry import fisher_trace_penalty
from ebr_lightning.metrics.functional import fisher_information
from tests.fisher.models import Net
from tests.fisher.reference import dense_fisher


def net(wiring):
    torch.manual_seed(0)
    attention = nn.TransformerEncoderLayer(2, 1, 2, dropout=0)
    return Net(wiring, rnn=nn.GRU(2, 2), attention=attention, head=nn.Linear(2, 3)).double()


def traces(model, x):
    metric = fisher_information(model, x, structure="trace", fisher_type="exact")["trace"]
    return metric.item(), fisher_trace_penalty(model, x, probes=None).item()


@pytest.mark.parametrize("length", [1, 2, 3, 4])
@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x: m.head(m.rnn(x)[1]).squeeze(0),
        lambda m, x: m.head(m.attention(x).mean(0)),
        lambda m, x: m.head(x.sum(0)),
    ],
    ids=["recurrent", "attention", "by hand"],
)
def test_inputs_may_have_their_sequence_first(wiring, length):
    model, x = net(wiring), torch.randn(length, 4, 2).double()
    expected = dense_fisher(model, x.split(1, dim=1))[0].trace().item()
    assert traces(model, x) == pytest.approx((expected, expected))


def test_one_squeezed_sample_is_still_one():
    model, x = net(lambda m, x: m.head(x).squeeze()), torch.randn(1, 4, 2).double()
    expected = dense_fisher(model.head, x)[0].trace().item()
    assert traces(model, x) == pytest.approx((expected, expected))


@pytest.mark.parametrize("measure", [fisher_information, fisher_trace_penalty])
@pytest.mark.parametrize(
    ("wiring", "length", "message"),
    [
        (lambda m, x: m.head(m.rnn(x)[0]), 1, "sequence first"),
        (lambda m, x: m.head(m.rnn(x)[0]), 3, "sequence first"),
        (lambda m, x: m.head(m.attention(x)), 3, "sequence first"),
        (lambda m, x: m.head(x).transpose(0, 1), 3, "3 samples gave"),
        (lambda m, x: m.head(x.view(4, 2)), 1, "of 1 or of 4 samples"),
    ],
)
def test_outputs_whose_rows_may_not_be_samples_are_refused(measure, wiring, length, message):
    with pytest.raises(ValueError, match=message):
        measure(net(wiring), torch.randn(length, 4, 2).double())


def test_a_model_may_turn_its_batch_for_a_sequence_first_layer():
    model = net(lambda m, x: m.head(m.rnn(x.transpose(0, 1))[0]).transpose(0, 1))
    x = torch.randn(3, 2, 2).double()
    expected = dense_fisher(model, x)[0].trace().item()
    assert traces(model, x) == pytest.approx((expected, expected))
