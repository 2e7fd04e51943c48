"""One list of checks for every health metric. Ranks are in tests/monitors/test_ranks."""

import io
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchmetrics import MetricCollection

from ebr_lightning.metrics import (
    DormantNeurons,
    EffectiveRank,
    Evidence,
    OneSidedNeurons,
    Saturation,
    functional,
)
from tests.metrics.cases import CASES, assert_same, data, rank_of
from tests.reference import DEVICE


@pytest.fixture(params=CASES.values(), ids=CASES, scope="module")
def case(request):
    return request.param


def values(result):
    return torch.stack(list(result.values())) if isinstance(result, dict) else result


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_matches_the_definition(case, backend):
    x = data(case, 60).to(DEVICE)
    expected = case.expected(x, per_neuron=True)
    assert values(expected).min() < values(expected).max()
    assert_same(case.function(x, per_neuron=True, backend=backend, **case.options), expected)
    assert_same(case.function(x, backend=backend, **case.options), case.expected(x))


@settings(max_examples=8)
@given(cuts=st.lists(st.integers(0, 60), max_size=5).map(sorted))
def test_the_split_into_batches_does_not_matter(case, cuts):
    x, metric = data(case, 60), case.build(per_neuron=True)
    for batch in x.tensor_split(cuts):
        metric.update(batch)
    assert_same(metric.compute(), case.expected(x, per_neuron=True))
    assert metric.metric_state["neurons"].shape == (4, 11)


def test_calling_gives_the_batch_and_reset_forgets(case):
    x, metric = data(case, 60), case.build()
    for batch in x.split(40):
        assert_same(metric(batch.requires_grad_()), case.expected(batch.detach()))
    assert_same(metric.compute(), case.expected(x))
    metric.reset()
    metric.update(x[:9, :4])
    assert_same(metric.compute(), case.expected(x[:9, :4]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_casting_the_module_loses_nothing(case, dtype):
    x, metric = data(case, 3001).to(dtype), case.build()
    metric.update(x[:2000])
    metric.to(dtype)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        metric.update(x[2000:3000])
    metric.update(x[3000:])
    assert_same(metric.compute(), case.expected(x))


@pytest.mark.parametrize("neuron_dim", [0, 1, -1])
def test_masked_rows_count_for_nothing(case, neuron_dim):
    x = data(case, 6, 5, 2)
    mask = (torch.rand(6, 5) < 0.6).long()
    padded = x.masked_fill(mask[..., None, None] == 0, math.nan).movedim(-1, neuron_dim)
    actual = case.function(padded, mask=mask, neuron_dim=neuron_dim, per_neuron=True, **case.options)
    assert_same(actual, case.expected(x[mask == 1].flatten(0, 1), per_neuron=True))


def test_state_survives_saving_and_pickling(case):
    x, metric, restored = data(case, 60), case.build(), case.build()
    metric.update(x[:25])
    assert not metric.state_dict()
    metric.persistent(True)
    torch.save(metric.state_dict(), file := io.BytesIO())
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for each in (restored, pickle.loads(pickle.dumps(metric)), metric.clone()):
        each.update(x[25:])
        assert_same(each.compute(), case.expected(x))


def test_nan_or_no_rows_give_nan(case):
    x = data(case, 20)
    assert values(case.function(x[:0], **case.options)).isnan().all()
    x[3, 4] = math.nan
    assert values(case.function(x, **case.options)).isnan().all()


def test_a_collection_keeps_metrics_apart_whose_first_batch_agrees():
    collection = MetricCollection(
        {name: case.build() for name, case in CASES.items() if "evidence" not in name}
    )
    x = torch.cat([torch.zeros(4, 11), data(CASES["saturation"], 60)])
    for batch in x.split(4):
        collection.update(batch)
    assert_same(collection.compute(), {name: CASES[name].expected(x) for name in collection})


def test_plots(case):
    plt = pytest.importorskip("matplotlib.pyplot")
    x, metric, each = data(case, 60), case.build(), case.build(per_neuron=True)
    history = [metric(batch) for batch in x.split(20)]
    axes = plt.figure().subplots()
    metric.plot(history, axes)
    assert list(axes.lines[0].get_ydata()) == [values(result).flatten()[0] for result in history]
    expected = values(each(x)).reshape(-1, 11)[0].tolist()
    assert each.plot(ax=axes)[1].patches[0].get_data().values.tolist() == expected
    plt.close("all")


def test_tiny_values_have_a_sign_and_zero_has_none():
    z = torch.tensor([[1e-30, 0.0, 0.0, math.inf], [-1e-30, 1.0, 0.0, -math.inf]])
    assert functional.one_sided_neurons(z, per_neuron=True).tolist() == [0, 1, 1, 0]
    assert functional.dead_neurons(z, per_neuron=True).tolist() == [0, 0, 1, 0]
    assert functional.dormant_neurons(torch.zeros(3, 2)) == 1


def test_a_radial_unit_needs_only_its_own_side():
    result = functional.evidence(
        torch.tensor([[0.0, 0.5], [0.01, 0.1]]), evidence="radial", threshold_fraction=0.1
    )
    assert_same(result, {"evidence": torch.tensor(0.1525), "under_threshold": torch.tensor(0.5)})


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: Saturation(1.5), "below 1"),
        (lambda: Saturation(bounds=(1, 0)), "bounds"),
        (lambda: DormantNeurons(-1), "0 or more"),
        (lambda: Evidence(threshold=1, threshold_fraction=0.1), "only one"),
        (lambda: Evidence(evidence="relu"), "evidence must be one of"),
        (lambda: EffectiveRank(neuron_dim=1.0), "neuron_dim must be an integer"),
        (lambda: Saturation(per_neuron="no"), "per_neuron must be"),
        (lambda: Saturation()(torch.ones(3)), "axis of rows"),
        (lambda: Saturation()(torch.ones(3, 2, dtype=torch.long)), "floating point"),
        (lambda: Saturation(neuron_dim=2)(torch.ones(3, 2)), "neuron_dim=2"),
        (lambda: Saturation()(torch.ones(3, 2), torch.ones(2)), "does not fit"),
    ],
)
def test_bad_input_names_its_cause(action, message):
    with pytest.raises((ValueError, TypeError), match=message):
        action()


def test_another_width_is_refused_and_nothing_is_lost():
    metric = OneSidedNeurons()
    metric.update(torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    with pytest.raises(ValueError, match="one metric for each"):
        metric.update(torch.ones(2, 3))
    assert metric.compute() == 0.5


def test_numpy_scalars_are_options_like_any_other():
    metric = Saturation(np.float32(0.5), bounds=np.array([0, 1]), neuron_dim=np.int64(0))
    assert metric(torch.tensor([[0.1, 0.5, 0.6, 0.8]])) == 0.5


def test_the_state_of_release_0_1_carries_on():
    metric = OneSidedNeurons(per_neuron=True)
    metric.load_state_dict(torch.load(Path(__file__).parents[1] / "data/one_sided_state_0.1.0.pt"))
    assert metric.compute().tolist() == [1, 0, 1]
    metric.update(torch.tensor([[1.0, 1.0, 1.0]]))
    assert metric.compute().tolist() == [1, 0, 0]


@settings(max_examples=20)
@given(rank=st.integers(1, 9), cut=st.integers(0, 12), scale=st.sampled_from([1e-20, 1, 1e20]))
def test_effective_rank_is_that_of_all_unmasked_rows(rank, cut, scale):
    y = scale * torch.randn(12, 5, rank) @ torch.randn(rank, 7)
    mask, metric = torch.rand(12, 5) < 0.7, EffectiveRank(neuron_dim=1)
    padded = y.masked_fill(~mask[..., None], math.nan).mT
    for rows in (slice(cut), slice(cut, None)):
        metric.update(padded[rows], mask[rows])
    assert_same(metric.compute(), torch.tensor(rank_of(y[mask])))
    assert metric.metric_state["gram"].shape == (7, 7)


def test_effective_rank_of_zeros_of_nan_and_of_nothing():
    batches = [torch.zeros(4, 3), torch.tensor([[1, math.nan]]), torch.ones(0, 3), 5 * torch.eye(4).half()]
    ranks = torch.stack([functional.effective_rank(batch) for batch in batches])
    assert_same(ranks, torch.tensor([0, math.nan, math.nan, 4]))


@pytest.mark.parametrize("bounds", [1, (0, 1, 2), ("low", "high")], ids=str)
def test_bounds_that_are_no_pair_are_named(bounds):
    with pytest.raises(TypeError, match="bounds must be a pair"):
        Saturation(bounds=bounds)
