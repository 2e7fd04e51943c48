"""Random stacks of every layer type in `torch.nn` that has parameters, against the dense Fisher matrix."""

import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from ebr_lightning.geometry import ForwardPass, kfac_norm_penalty
from ebr_lightning.metrics import FisherInformation
from ebr_lightning.metrics.functional import fisher_information
from tests.fisher.models import Net
from tests.fisher.reference import assert_same, dense_fisher, expected_results

# Every block maps (samples, 4, 4) to the same shape, so that sizes say nothing about the layout.
IMAGE = {1: (4, 4), 2: (4, 2, 2), 3: (4, 2, 1, 2)}
TOKENS = {"batch_first": True, "dim_feedforward": 3, "nhead": 2, "d_model": 4}


def block(layer, call=lambda layer, x: layer(x)):
    return Net(lambda m, x: call(m.layer, x).tanh() + x, layer=layer)


def on_images(layer, dims):
    return block(layer, lambda layer, x: layer(x.reshape(-1, *IMAGE[dims])).reshape_as(x))


def recurrent(layer):
    return block(layer, lambda layer, x: layer(x.transpose(0, 1))[0].transpose(0, 1))


def cell(layer):
    def call(layer, x):
        state = layer(x[:, 1], layer(x[:, 0]))
        return (state[0] if isinstance(state, tuple) else state)[:, None]

    return block(layer, call)


def indices(x):
    return (x > 0).sum(-1)


def for_each_dimension(name, *arguments, **options):
    return {
        f"{name}{dims}d": lambda kind, dims=dims: on_images(kind(*arguments, **options), dims)
        for dims in IMAGE
    }


BLOCKS = {
    **for_each_dimension("Conv", 4, 4, 3, padding=1, groups=2),
    **for_each_dimension("ConvTranspose", 4, 4, 3, padding=1),
    **for_each_dimension("BatchNorm", 4),
    **for_each_dimension("InstanceNorm", 4, affine=True),
    **dict.fromkeys(["LayerNorm", "RMSNorm", "SyncBatchNorm", "PReLU"], lambda kind: block(kind(4))),
    **dict.fromkeys(["RNN", "GRU", "LSTM"], lambda kind: recurrent(kind(4, 2, bidirectional=True))),
    **dict.fromkeys(["RNNCell", "GRUCell", "LSTMCell"], lambda kind: cell(kind(4, 4))),
    "Linear": lambda kind: block(kind(4, 4)),
    "Bilinear": lambda kind: block(kind(4, 4, 4), lambda layer, x: layer(x, x.flip(1))),
    "GroupNorm": lambda kind: block(kind(2, 4)),
    "Embedding": lambda kind: block(kind(5, 4, padding_idx=-3), lambda layer, x: layer(indices(x))),
    "EmbeddingBag": lambda kind: block(kind(5, 4, sparse=True), lambda layer, x: layer(indices(x))[:, None]),
    "AdaptiveLogSoftmaxWithLoss": lambda kind: block(
        kind(4, 4, [2], div_value=2), lambda layer, x: layer.log_prob(x.flatten(0, 1)).view_as(x) / 4
    ),
    "MultiheadAttention": lambda kind: block(
        kind(4, 2, kdim=2, batch_first=True), lambda layer, x: layer(x, x[..., :2], x)[0]
    ),
    "TransformerEncoderLayer": lambda kind: block(kind(**TOKENS)),
    "TransformerDecoderLayer": lambda kind: block(kind(**TOKENS), lambda layer, x: layer(x, x.flip(1))),
    "TransformerEncoder": lambda kind: block(kind(nn.TransformerEncoderLayer(**TOKENS), 1)),
    "TransformerDecoder": lambda kind: block(
        kind(nn.TransformerDecoderLayer(**TOKENS), 1), lambda layer, x: layer(x, x.flip(1))
    ),
    "Transformer": lambda kind: block(
        kind(num_encoder_layers=1, num_decoder_layers=1, **TOKENS), lambda layer, x: layer(x.flip(1), x)
    ),
}


def check_stack(names, samples):
    torch.manual_seed(0)
    blocks = {name: BLOCKS[name](getattr(nn, name)) for name in names}  # A name that comes twice is shared.
    model = nn.Sequential(*map(blocks.get, names), nn.Flatten(), nn.Linear(16, 3)).double().eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    x = torch.randn(samples, 4, 4, dtype=torch.float64)
    matrix, layers = dense_fisher(model, x)
    for structure in ("full", "diagonal", "trace"):
        results = fisher_information(model, x, structure=structure, fisher_type="exact", per_layer=True)
        assert_same(results, expected_results(matrix, layers, structure), rel=1e-7)
    kfac = FisherInformation("kfac", "exact", per_layer=True)
    for sample in x.split(1):
        kfac.update(model, sample)
    results = kfac.compute()
    assert {key.removeprefix("trace/") for key in results if key.startswith("trace/")} == set(layers)
    assert_same(fisher_information(model, x, fisher_type="exact", per_layer=True), results, rel=1e-7)
    torch.testing.assert_close(kfac_norm_penalty(model, x), results["frobenius_norm"])


@pytest.mark.parametrize("name", BLOCKS)
def test_each_layer_type(name):
    check_stack([name], samples=4)


@settings(max_examples=20)
@given(st.lists(st.sampled_from(list(BLOCKS)), min_size=2, max_size=4), st.integers(1, 5))
def test_random_stacks(names, samples):
    check_stack(names, samples)


def test_no_layer_type_is_missing():
    kinds = {
        name: kind for name, kind in vars(nn).items() if inspect.isclass(kind) and issubclass(kind, nn.Module)
    }
    with_weights = {name for name, kind in kinds.items() if "dtype" in inspect.signature(kind).parameters}
    # A lazy layer becomes one of the others, and the last is a loss, which gives no outputs to measure.
    others = {name for name in kinds if name.startswith("Lazy") or name.endswith("Base")} | {
        "LinearCrossEntropyLoss"
    }
    assert with_weights - others <= set(BLOCKS)


@pytest.mark.parametrize(
    "kind", [nn.LSTM, nn.GRU, lambda *sizes, **options: nn.RNN(*sizes, "relu", **options)]
)
@pytest.mark.parametrize("shape", [(5, 3, 2), (5, 2)])
def test_a_recorded_recurrent_layer_gives_what_pytorch_does_dropout_included(kind, shape):
    rnn, x, results = kind(2, 4, 3, dropout=0.5, bidirectional=True, batch_first=True), torch.randn(shape), []
    model = Net(lambda m, x: results.append(m.rnn(x)) or results[-1][0], rnn=rnn)
    ForwardPass(model, x).repeat()
    torch.testing.assert_close(*results)
