"""`FisherInformation` as a torchmetrics metric."""

import io
import pickle

import pytest
import torch
from torch import nn
from torchmetrics import MetricCollection

from ebr_lightning.metrics import FisherInformation
from ebr_lightning.metrics.functional import fisher_information
from tests.fisher.models import Net, build
from tests.fisher.reference import assert_same, dense_fisher, norms

STRUCTURES = ["kfac", "diagonal", "full", "trace"]


def exact(model, x, structure="kfac", **options):
    return fisher_information(model, x, structure=structure, fisher_type="exact", **options)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_forward_returns_the_batch_and_keeps_the_total(structure):
    model, x = build("batch norm", samples=7)
    metric = FisherInformation(structure, "exact")
    metric.update(model, x[:0])
    for part in x.split([1, 4, 2]):
        assert_same(metric(model, part), exact(model, part, structure))
    assert_same(metric.compute(), exact(model, x, structure))
    metric.reset()
    with pytest.warns(UserWarning, match="before the ``update``"):
        assert metric.compute()["trace"].isnan()


def test_a_batch_that_fails_loses_nothing():
    model, x = build("mlp")
    metric, y = FisherInformation(fisher_type="empirical"), torch.tensor([0, 1, 2, 0])
    expected = metric(model, x, y)
    for add in (metric, metric.update):
        with pytest.raises(ValueError, match="must lie in"):
            add(model, x, y + 1)
        with pytest.raises(ValueError, match="one metric for each model"):
            add(nn.Sequential(nn.Linear(5, 3).double()), x, y)
    assert_same(metric.compute(), expected)


def test_state_survives_casts():
    model, x = build("mlp")
    metric = FisherInformation("kfac", "exact")
    metric.update(model.float(), x[:2].float())
    nn.ModuleList([metric]).to(torch.bfloat16).half()
    metric.set_dtype(torch.float16)
    metric.update(model, x[2:].float())
    assert_same(metric.compute(), exact(model.double(), x), rel=1e-5)
    assert {value.device.type for value in metric.to("meta").metric_state.values()} == {"meta"}


def test_collection_keeps_metrics_apart_whose_first_states_agree():
    model, x = build("mlp", samples=6)
    names = ("categorical", "bernoulli")
    metrics = MetricCollection({name: FisherInformation("kfac", "exact", likelihood=name) for name in names})
    for part in (x[:0], x[:3], x[3:]):
        metrics.update(model, part)
    expected = {f"{name}_{k}": v for name in names for k, v in exact(model, x, likelihood=name).items()}
    assert_same(metrics.compute(), expected)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_state_round_trips(structure):
    model, x = build("embedding")
    saved, loaded, merged = (nn.ModuleDict({"m": FisherInformation(structure, "exact")}) for _ in range(3))
    saved.m.update(model, x[:1])
    assert not saved.state_dict()
    saved.m.persistent(True)
    file = io.BytesIO()
    torch.save(saved.state_dict(), file)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    merged.m.merge_state(saved.m)
    for metric in (loaded.m, merged.m, saved.m.clone(), pickle.loads(pickle.dumps(saved.m))):
        metric.update(model, x[1:])
        assert_same(metric.compute(), exact(model, x, structure))
    assert_same(saved.m.compute(), exact(model, x[:1], structure))


def test_labels_are_drawn_from_the_seed_and_anew_for_each_batch():
    model, x = build("mlp", samples=30)
    metric = FisherInformation()
    first, second = (metric(model, x)["trace"] for _ in range(2))
    metric.reset()
    assert metric(model, x)["trace"] == first != second
    assert fisher_information(model, x, seed=1)["trace"] != first


def test_masked_positions_and_ignored_samples_do_not_count():
    model, x = nn.Linear(3, 4).double(), torch.randn(3, 5, 3, dtype=torch.float64)
    mask = torch.tensor([[1, 1, 0, 0, 0], [0] * 5, [1, 1, 0, 0, 0]])
    assert_same(exact(model, x, mask=mask), exact(model, x[::2, :2]))
    x, y = x[:, 0], torch.tensor([1, -100, 3])
    expected = fisher_information(model, x[::2], y[::2], fisher_type="empirical")
    assert_same(fisher_information(model, x, y, fisher_type="empirical"), expected)


def test_class_dim_and_soft_targets():
    model, x = nn.Conv2d(2, 3, 2).double(), torch.randn(2, 2, 3, 3, dtype=torch.float64)
    y = torch.randint(3, (2, 2, 2))
    classes_last = Net(lambda m, x: m.conv(x).movedim(1, -1), conv=model)
    expected = norms(dense_fisher(classes_last, x, targets=y)[0])
    for targets in (y, nn.functional.one_hot(y, 3).movedim(-1, 1).double()):
        results = fisher_information(
            model, x, targets, structure="full", fisher_type="empirical", class_dim=1
        )
        assert_same(results, expected)


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("fisher_type", ["exact", "mc"])
def test_finite_on_a_confident_model_and_nan_on_a_broken_one(structure, fisher_type):
    model, x = build("mlp")
    model, x = model.float(), x.float()
    model[-1].weight.data *= 1e5
    results = fisher_information(model, x, structure=structure, fisher_type=fisher_type)
    assert all(value.isfinite() for value in results.values())
    x[0, 0] = torch.nan
    results = fisher_information(model, x, structure=structure, fisher_type=fisher_type)
    assert all(value.isnan() for value in results.values())


def test_a_tiny_fisher_keeps_its_precision():
    model = nn.Linear(1, 3, bias=False)
    model.weight.data = torch.tensor([[0.0], [60.0], [0.0]])
    assert exact(model, torch.ones(1, 1))["trace"].item() * torch.e**60 == pytest.approx(4, rel=1e-4)
    assert exact(model, torch.ones(1, 1))["spectral_norm"].item() * torch.e**60 == pytest.approx(3, rel=1e-4)


def test_plot():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    model, x = build("mlp")
    metric = FisherInformation()
    history = [metric(model, x) for _ in range(3)]
    figure, axes = metric.plot(history)
    curves = {line.get_label(): list(line.get_ydata()) for line in axes.lines}
    assert curves == {key: [values[key].item() for values in history] for key in history[0]}
    pyplot.close(figure)
