"""Models that reorder their batch, keep caches, or have had a layer's forward replaced."""

import copy
import types

import pytest
import torch
from torch import nn

from ebr_lightning.fisher import forward, onednn
from ebr_lightning.geometry import fisher_trace_penalty
from ebr_lightning.metrics import FisherInformation
from ebr_lightning.metrics.functional import fisher_information
from tests.fisher.models import Net, build
from tests.fisher.reference import assert_same, dense_fisher, expected_results, joint_fisher


def layers(*names):
    torch.manual_seed(0)
    return {name: nn.Linear(3, 3, dtype=torch.float64) for name in names}


def squared_gradients(values, model):
    by_value = (
        torch.autograd.grad(each, list(model.parameters()), retain_graph=True, materialize_grads=True)
        for each in values
    )
    return sum(gradient.square().sum() for gradients in by_value for gradient in gradients)


def reverses(m, x):
    return m.head(m.second(m.first(x).tanh().flip(0)).flip(0))


def sorts_and_shares(m, x):
    order = x[:, 0].argsort()
    return m.head(m.first(m.first(x).tanh()[order])[order.argsort()]) + m.second(x)


@pytest.mark.parametrize("samples", [2, 3, 5, 8])
@pytest.mark.parametrize(("wiring", "structure"), [(reverses, "full"), (sorts_and_shares, "trace")])
def test_a_batch_that_is_reordered_inside(wiring, structure, samples):
    model, x = Net(wiring, **layers("first", "second", "head")), torch.randn(samples, 3).double()
    x[:, 0] = x[:, 0].sort(descending=True).values
    actual = fisher_information(model, x, structure=structure, fisher_type="exact", per_layer=True)
    assert_same(actual, expected_results(*dense_fisher(model, x), structure))


def test_an_adapter_in_a_replaced_forward_is_measured_with_its_host():
    model, x = (
        Net(lambda m, x: m.head(m.host(x).tanh()), **layers("host", "head")),
        torch.randn(4, 3).double(),
    )
    model.host.adapter = nn.Linear(3, 3).double()
    model.host.forward = types.MethodType(lambda m, x: nn.Linear.forward(m, x) + m.adapter(x), model.host)
    metric = FisherInformation("trace", "exact", per_layer=True)
    metric.update(model, x)
    assert not metric.left_out
    assert_same(metric.compute(), expected_results(*dense_fisher(model, x), "trace"))


class Rotary(nn.Module):
    """Grows its table on demand, and notes the length beside it."""

    def __init__(self):
        super().__init__()
        self.layer, self.length = nn.Linear(3, 3), 0
        self.register_buffer("table", torch.empty(0, 1))

    def forward(self, x):
        if x.shape[1] > self.length:
            self.length = x.shape[1]
            self.register_buffer("table", torch.arange(self.length)[:, None].cos())
        self.features = self.layer(x) * self.table[: x.shape[1]]
        return self.features.mean(1)


@pytest.mark.parametrize("measure", [fisher_information, fisher_trace_penalty])
def test_a_cache_and_its_length_are_put_back_together(measure):
    model, x = Rotary(), torch.randn(4, 5, 3)
    expected = copy.deepcopy(model)(x)
    measure(model, x)
    assert not hasattr(model, "features")
    assert torch.equal(model(x), expected)


def test_a_tensor_cached_in_inference_mode():
    model, x = Net(lambda m, x: m.layer(x) * m.scale, layer=nn.Linear(3, 3)), torch.randn(4, 3)
    model.scale = torch.arange(3.0)
    expected = fisher_information(model, x)
    with torch.inference_mode():
        model.scale = torch.arange(3.0)
        assert_same(fisher_information(model, x), expected)


def test_lazy_layers_are_refused_and_stay_lazy():
    model = nn.LazyLinear(3)
    with pytest.raises(ValueError, match="lazy layers"):
        fisher_information(model, torch.randn(4, 3))
    assert model.has_uninitialized_params()


def test_what_one_batch_showed_of_the_rows_is_not_trusted_after_a_sort():
    model, x = Net(sorts_and_shares, **layers("first", "second", "head")), torch.randn(4, 3).double()
    for batch in (x[x[:, 0].argsort()], x[x[:, 0].argsort(descending=True)]):
        actual = fisher_information(model, batch, structure="trace", fisher_type="exact")
        assert_same(actual, {"trace": dense_fisher(model, batch)[0].trace()})


def test_nor_is_it_while_a_zero_gate_hides_that_samples_mix():
    def wiring(m, x):
        hidden = m.first(x).tanh()
        return m.head(hidden + m.gate * hidden.mean(0))

    model = Net(wiring, gate=nn.Parameter(torch.zeros(1).double()), **layers("first", "head"))
    x = torch.randn(4, 3).double()
    for gate in (0, 1):
        model.gate.data += gate
        actual = fisher_information(model, x, structure="trace", fisher_type="exact")
        assert_same(actual, {"trace": joint_fisher(model, model(x))[0].trace()})


EDGES = torch.tensor([[0, 1, 3, 4, 6, 7], [1, 2, 4, 5, 7, 8]])


def passes_messages(m, x, edges, graph=None):
    hidden = m.slope(m.first(x))
    hidden = hidden.index_add(0, edges[1], m.second(hidden[edges[0]])).tanh()
    return m.head(hidden if graph is None else hidden.new_zeros(3, 3).index_add(0, graph, hidden))


def pools_each(m, samples):
    return torch.stack([m.slope(m.first(rows)).sum(0) for rows in samples])


GRAPHS = {
    "graphs": (passes_messages, lambda x: (x, EDGES, torch.tensor([0, 0, 0, 1, 1, 1, 2, 2, 2]))),
    "nodes": (passes_messages, lambda x: (x, EDGES)),
    "nodes, edges in the model": (lambda m, x: passes_messages(m, x, EDGES), lambda x: (x,)),
    "a sparse adjacency matrix": (
        lambda m, x, adjacency: m.head(adjacency @ m.slope(m.first(x))),
        lambda x: (x, torch.ones(9, 9).double().triu().to_sparse()),
    ),
    "a shared first argument": (lambda m, t, x: m.head(m.first(x) * t), lambda x: (x[:1], x)),
    "a list of samples of length 1": (pools_each, lambda x: (list(x.split(1)),)),
    "a list of samples as long as the list": (pools_each, lambda x: (list(x.split(3)),)),
    "a list of twice as many": (pools_each, lambda x: (list(x[:8].split(2)),)),
    "an object": (
        lambda m, data: passes_messages(m, **vars(data)),
        lambda x: (types.SimpleNamespace(x=x, edges=EDGES, graph=torch.arange(9) // 3),),
    ),
    "mixed before any weight": (lambda m, x: m.head(m.slope(m.first(x - x.mean(0)))), lambda x: (x,)),
    "reversed outputs": (lambda m, x: m.slope(m.first(x)).flip(0), lambda x: (x,)),
}


@pytest.mark.parametrize("case", GRAPHS)
@pytest.mark.parametrize("structure", ["full", "diagonal", "trace"])
def test_inputs_that_do_not_have_one_row_a_sample(case, structure):
    wiring, make = GRAPHS[case]
    model = Net(wiring, slope=nn.PReLU().double(), **layers("first", "second", "head"))
    inputs = make(torch.randn(9, 3).double())
    actual = fisher_information(model, inputs, structure=structure, fisher_type="exact")
    expected = expected_results(*joint_fisher(model, model(*inputs)), structure)
    assert_same(actual, {key: expected[key] for key in actual})
    if structure == "trace":
        assert_same({"trace": fisher_trace_penalty(model, inputs, probes=None).detach()}, actual)


def test_graphs_of_equal_size_say_nothing_about_the_next_batch():
    model = Net(lambda m, x, members: m.head(members.T @ m.first(x).tanh()), **layers("first", "head"))
    x = torch.randn(6, 3).double()
    for graphs in ([0, 0, 1, 1, 2, 2], [0, 1, 1, 1, 2, 2]):
        inputs = x, nn.functional.one_hot(torch.tensor(graphs)).double()
        actual = fisher_information(model, inputs, structure="trace", fisher_type="exact")
        assert_same(actual, {"trace": joint_fisher(model, model(*inputs))[0].trace()})


def test_nor_do_bags_of_equal_size_that_the_model_cuts_out_itself():
    def wiring(m, x, lengths):
        lengths = lengths.tolist()
        items = m.first(torch.cat([bag[:length] for bag, length in zip(x, lengths, strict=True)])).tanh()
        return m.head(torch.stack([bag.sum(0) for bag in items.split(lengths)]))

    model, x = Net(wiring, **layers("first", "head")), torch.randn(3, 4, 3).double()
    for lengths in ([2, 2, 2], [1, 1, 4]):
        inputs = x, torch.tensor(lengths)
        actual = fisher_information(model, inputs, structure="trace", fisher_type="exact")
        assert_same(actual, {"trace": joint_fisher(model, model(*inputs))[0].trace()})


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x, texts: m.conv(x).mean((2, 3)) @ texts.T,
        lambda m, x, texts: m.conv(x - x.mean(0)).mean((2, 3)),
    ],
    ids=["contrastive", "centered on the batch"],
)
def test_images_that_depend_on_their_batch_are_not_taken_in_pieces(wiring, monkeypatch):
    monkeypatch.setattr(forward, "_PIXELS_AT_ONCE", 1)
    model = Net(wiring, conv=nn.Conv2d(1, 2, 2)).double()
    inputs = torch.randn(10, 1, 2, 2).double(), torch.randn(10, 2).double()
    actual = fisher_information(model, inputs, structure="trace", fisher_type="exact")
    assert_same(actual, {"trace": joint_fisher(model, model(*inputs))[0].trace()})


def overwrites_its_batch(m, data):
    data.x = m.first(data.x).tanh()
    return m.head(data.x)


def test_a_batch_object_from_inference_mode_is_measured_and_left_alone():
    model, targets = Net(overwrites_its_batch, **layers("first", "head")), torch.tensor([0, 1, 2, 0])
    with torch.inference_mode():
        x = torch.randn(4, 3).double()
        data = types.SimpleNamespace(x=x)
        actual = fisher_information(model, data, targets, structure="trace", fisher_type="empirical")
    assert data.x is x
    outputs = model(types.SimpleNamespace(x=x.clone()))
    losses = nn.functional.cross_entropy(outputs, targets, reduction="none")
    assert_same(actual, {"trace": squared_gradients(losses, model) / 4})


def predicts_forces(m, x):
    x = x.detach().requires_grad_()
    energy = m.head(m.first(x).tanh()).sum()
    return torch.autograd.grad(energy, x, create_graph=True)[0].sum(1)[:, :2]


@pytest.mark.parametrize(
    "wiring",
    [
        predicts_forces,
        lambda m, x: m.head(torch.vmap(m.first)(x).tanh()).sum(1),
        lambda m, x: m.head(m.first(x.transpose(0, 1)).relu_()).sum(0),
    ],
    ids=["forces", "vmap", "in place"],
)
def test_products_by_onednn_serve_wherever_linear_does(wiring, monkeypatch):
    monkeypatch.setattr(onednn, "ENABLED", torch.backends.mkldnn.is_available())
    model, x = Net(wiring, first=nn.Linear(128, 128), head=nn.Linear(128, 2)), torch.randn(2, 170, 128)
    options = {"structure": "trace", "fisher_type": "exact", "likelihood": "gaussian"}
    actual = fisher_information(model, x, **options)
    assert_same(
        actual, {"trace": squared_gradients(model.double()(x.double()).flatten(), model) / 2}, rel=1e-4
    )


def test_a_parameter_with_no_entries():
    model = Net(
        lambda m, x: m.first(x) + m.dummy.sum(), dummy=nn.Parameter(torch.empty(0)), **layers("first")
    )
    x = torch.randn(4, 3).double()
    actual = fisher_information(model, x, structure="trace", fisher_type="exact")
    assert_same(actual, {"trace": dense_fisher(model.first, x)[0].trace()})


def test_unlabelled_nodes_do_not_count_but_still_send_messages():
    model = Net(passes_messages, slope=nn.PReLU().double(), **layers("first", "second", "head"))
    x, targets = torch.randn(9, 3).double(), torch.tensor([-100, 1, 2] * 3)
    losses = nn.functional.cross_entropy(model(x, EDGES), targets, reduction="none")
    actual = fisher_information(model, (x, EDGES), targets, structure="trace", fisher_type="empirical")
    assert_same(actual, {"trace": squared_gradients(losses, model) / 6})


def test_a_complex_parameter_counts_as_two_real_ones():
    def filters(weight, m, x):
        return torch.fft.irfft(torch.fft.rfft(m.first(x)) * weight, 3)

    first, x, weight = layers("first"), torch.randn(4, 3).double(), torch.randn(2, 2).double()
    as_real = Net(lambda m, x: filters(torch.view_as_complex(m.w), m, x), w=nn.Parameter(weight), **first)
    as_complex = Net(lambda m, x: filters(m.w, m, x), w=nn.Parameter(torch.view_as_complex(weight)), **first)
    actual = fisher_information(as_complex, x, structure="full", fisher_type="exact", per_layer=True)
    assert_same(actual, expected_results(*dense_fisher(as_real, x), "full"))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_a_scripted_model():
    model, x = build("mlp")
    actual = fisher_information(
        torch.jit.script(model), x, structure="diagonal", fisher_type="exact", per_layer=True
    )
    assert_same(actual, expected_results(*dense_fisher(model, x), "diagonal"))
