import pytest
import torch

from ebr_lightning.fisher import layer
from ebr_lightning.metrics import FisherInformation
from ebr_lightning.metrics.functional import fisher_information
from tests.fisher.models import CASES, build
from tests.fisher.reference import assert_same, dense_fisher, expected_results


def assert_all_structures(model, x, matrix, layers, **options):
    for structure in ("full", "diagonal", "trace"):
        results = fisher_information(model, x, structure=structure, per_layer=True, **options)
        assert_same(results, expected_results(matrix, layers, structure))


@pytest.mark.parametrize("case", CASES)
def test_exact_fisher_of_every_layer_type(case):
    model, x = build(case)
    assert_all_structures(model, x, *dense_fisher(model, x), fisher_type="exact")


@pytest.mark.parametrize("case", ["cnn", "many channels", "tied"])
def test_per_example_gradients_formed_in_parts(case, monkeypatch):
    monkeypatch.setattr(layer, "_ELEMENTS_AT_ONCE", 40)
    model, x = build(case)
    assert_all_structures(model, x, *dense_fisher(model, x), fisher_type="exact")


@pytest.mark.parametrize("case", ["mlp", "tied"])
@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli", "gaussian"])
def test_likelihoods_and_fisher_types(case, likelihood):
    model, x = build(case)
    outputs = model(x).detach()
    targets = {
        "categorical": outputs.argmin(-1),
        "bernoulli": torch.rand_like(outputs).round(),
        "gaussian": torch.randn_like(outputs),
    }[likelihood]
    exact, layers = dense_fisher(model, x, likelihood)
    empirical, _ = dense_fisher(model, x, likelihood, targets)
    assert_all_structures(model, x, exact, layers, fisher_type="exact", likelihood=likelihood)
    assert_all_structures(
        model, x, empirical, layers, fisher_type="empirical", likelihood=likelihood, targets=targets
    )
    many = torch.cat([x] * 1000)
    sampled = fisher_information(
        model, many, structure="full", mc_samples=4, likelihood=likelihood, per_layer=True
    )
    assert_same(sampled, expected_results(exact, layers, "full"), rel=0.06)


@pytest.mark.parametrize("case", CASES)
def test_kfac_does_not_depend_on_the_batch_size(case):
    model, x = build(case)
    metric = FisherInformation("kfac", "exact", per_layer=True)
    for part in x.split([1, 3]):
        metric.update(model, part)
    assert_same(metric.compute(), fisher_information(model, x, fisher_type="exact", per_layer=True))
