import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ebr_lightning.metrics import FisherInformation
from ebr_lightning.metrics.functional import fisher_information
from tests.fisher.models import Net
from tests.fisher.reference import assert_same, dense_fisher, norms


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_only_frozen_parameters_are_left_out():
    def wiring(m, x):
        hidden = m.normed(m.doubled(m.slope(m.frozen(m.first(x)))))
        return m.head(m.reused(hidden) @ m.reused.weight)

    layers = {name: nn.Linear(3, 3) for name in ("first", "frozen", "reused", "head", "unused")}
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
    model = Net(wiring, slope=nn.PReLU(), doubled=Doubled(3, 3), normed=normed, **layers).double()
    model.frozen.requires_grad_(False)
    x, metric = torch.randn(4, 3, dtype=torch.float64), FisherInformation("full", "exact")
    metric.update(model, x)
    assert metric.left_out == {"frozen.weight": "frozen", "frozen.bias": "frozen"}
    assert_same(metric.compute(), norms(dense_fisher(model, x)[0]))


@pytest.mark.parametrize("structure", ["kfac", "full"])
def test_checkpointed_layers_are_measured(structure):
    layers = {"body": nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True)), "head": nn.Linear(3, 2)}
    plain = Net(lambda m, x: m.head(m.body(x)), **layers)
    saving = Net(lambda m, x: m.head(checkpoint(m.body, x, use_reentrant=False)), **layers)
    x = torch.randn(4, 2, 3)
    assert_same(*(fisher_information(model, x, structure=structure) for model in (saving, plain)))


@pytest.mark.parametrize("body", [nn.Linear(3, 3), nn.PReLU()], ids=["with a rule", "without"])
def test_layers_run_without_gradients_are_named(body):
    model = Net(lambda m, x: m.head(torch.no_grad()(m.body)(x)), body=body, head=nn.Linear(3, 2))
    with pytest.warns(UserWarning, match=r"body\.weight \(its layer runs without gradients"):
        fisher_information(model, torch.randn(4, 3))


@pytest.mark.parametrize(
    ("structure", "instead"), [("full", "structure='kfac'"), ("kfac", "structure='diagonal'")]
)
def test_too_large_is_refused_before_the_model_runs(structure, instead):
    model = Net(pytest.fail, body=nn.Sequential(*(nn.Linear(8000, 8000, device="meta") for _ in range(8))))
    with pytest.raises(ValueError, match=f"GB.*{instead}"):
        fisher_information(model, torch.ones(1, 8000), structure=structure)


def _overwrites_input(m, x):
    return x.add_(m.layer(x))


def _reentrant(m, x):
    return checkpoint(m.layer, m.layer(x), use_reentrant=True)


LINEAR, X = nn.Linear(3, 3), torch.randn(4, 3)


@pytest.mark.parametrize(
    ("model", "inputs", "options", "message"),
    [
        (nn.Linear(3, 50_000), X, {"fisher_type": "exact"}, "49,999 backward passes.*fisher_type='mc'"),
        (LINEAR, X, {"structure": "block"}, "structure must be one of"),
        (LINEAR, X, {"mc_samples": 0}, "mc_samples must be finite and above 0"),
        (LINEAR, X, {"sturcture": "full"}, "sturcture"),
        (LINEAR, X, {"fisher_type": "empirical"}, "needs targets"),
        (LINEAR, X, {"targets": torch.zeros(3)}, "4 samples, but targets"),
        (
            LINEAR,
            X,
            {"fisher_type": "empirical", "likelihood": "gaussian", "targets": X[:, 0]},
            "do not match",
        ),
        (LINEAR, X.view(2, 2, 3), {"mask": torch.ones(2, 5)}, "does not fit"),
        (LINEAR, X.view(2, 2, 1, 3), {}, "class_dim"),
        (LINEAR, "text", {}, "inputs must be"),
        (LINEAR, torch.utils.data.DataLoader(X), {}, "inputs must be one batch"),
        (X, X, {}, "must be the model"),
        (nn.Linear(3, 1), X, {}, "likelihood='bernoulli'"),
        (nn.Linear(3, 3).requires_grad_(False), X, {}, "No parameter"),
        (Net(lambda m, x: torch.no_grad()(m.layer)(x), layer=LINEAR), X, {}, "has a gradient.*weight"),
        (nn.Sequential(LINEAR, nn.Softmax(-1)), X, {}, "returns probabilities"),
        (
            Net(lambda m, x: m.layer(x).sigmoid().squeeze(), layer=nn.Linear(3, 1)),
            X,
            {"likelihood": "bernoulli"},
            "returns probabilities",
        ),
        (Net(lambda m, x: m.layer(x).softmax(1).double(), layer=LINEAR), X, {}, "returns probabilities"),
        (nn.Sequential(LINEAR, nn.Flatten(0)), X, {}, "first dimension"),
        (nn.BatchNorm1d(3, track_running_stats=False), X, {}, "batch's statistics"),
        (Net(lambda m, x: (m.layer(x), x), layer=LINEAR), X, {}, "returned tuple"),
        (Net(_overwrites_input, layer=LINEAR), X, {}, "'layer' was later changed in place"),
        (Net(_reentrant, layer=LINEAR), X, {}, "use_reentrant=False"),
        (LINEAR, X, {"class_dim": 0}, "class_dim cannot be 0"),
        (LINEAR, X, {"class_dim": -2}, "class_dim=-2 is no dimension"),
        (LINEAR, X, {"class_dim": 2}, "class_dim=2 is no dimension"),
        (LINEAR, X, {"targets": [0, 1, 2, 0]}, "targets must be a tensor"),
        (LINEAR, X, {"mask": X.numpy()}, "mask must be a tensor"),
        (LINEAR, X, {"seed": 0.5}, "seed must be an integer"),
        (LINEAR, X.T, {}, "cannot be multiplied"),
    ],
)
def test_bad_requests_name_their_cause(model, inputs, options, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        fisher_information(model, inputs, **options)
