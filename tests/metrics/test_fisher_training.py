"""The metric inside a training loop."""

import copy

import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ebr_lightning import EvidenceRegularizer
from ebr_lightning.metrics import FisherInformation
from ebr_lightning.metrics.functional import fisher_information
from tests.fisher.models import build
from tests.fisher.reference import assert_same


class Classifier(lightning.LightningModule):
    def __init__(self, measure):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 3))
        self.measure = measure
        self.in_training = FisherInformation("diagonal", dropout=True)
        self.in_validation = FisherInformation(fisher_type="exact")

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        if self.measure:
            self.in_training.update(self, batch[0])
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        if self.measure:
            self.in_training.update(self, batch[0])
        return loss

    def validation_step(self, batch):
        self(batch[0])
        if self.measure:
            self.in_validation.update(self, batch[0])

    def on_validation_epoch_end(self):
        if self.measure:
            self.log_dict(self.in_validation.compute())
            self.in_validation.reset()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.filterwarnings("ignore:.*(does not have many workers|LeafSpec)")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_a_run_with_the_metric_ends_with_the_same_weights(precision):
    models = []
    for measure in (False, True):
        torch.manual_seed(0)
        data = TensorDataset(torch.randn(32, 5), torch.randint(3, (32,)))
        models.append(Classifier(measure))
        quiet = dict.fromkeys(
            ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
        )
        trainer = lightning.Trainer(
            accelerator="cpu", precision=precision, max_epochs=2, accumulate_grad_batches=2, **quiet
        )
        trainer.fit(models[-1], DataLoader(data, 8, shuffle=True), DataLoader(data, 12))
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), rtol=0, atol=0)
    (logged,) = trainer.validate(models[1], DataLoader(data, 12), verbose=False)  # In inference mode.
    expected = fisher_information(models[1].double(), data.tensors[0].double(), fisher_type="exact")
    assert_same(logged, expected, rel=1e-5 if precision == "32-true" else 0.03)


def test_leaves_no_mark_on_the_model_or_the_inputs():
    model = nn.Sequential(
        nn.Embedding(5, 4, max_norm=0.1), nn.BatchNorm1d(4), nn.Dropout().eval(), nn.Linear(4, 3)
    )
    before, x = copy.deepcopy(model), torch.arange(5)
    rng = torch.get_rng_state()
    fisher_information(model, x, dropout=True)
    assert torch.equal(torch.get_rng_state(), rng)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not any(module._forward_hooks for module in model.modules())
    x = -torch.ones(2, 4)
    fisher_information(nn.Sequential(nn.ReLU(inplace=True), model[-1]), x)
    assert (x == -1).all()


def test_dropout_can_be_left_on():
    # Dropping half of the inputs and doubling the rest doubles their mean square.
    model, x = nn.Sequential(nn.Dropout(0.5), nn.Linear(100, 1, bias=False)).eval(), torch.ones(200, 100)
    for dropout, trace in ((False, 100), (True, 200)):
        results = fisher_information(model, x, fisher_type="exact", likelihood="gaussian", dropout=dropout)
        assert results["trace"].item() == pytest.approx(trace, rel=0.03)


def test_model_and_data_made_in_inference_mode():
    model, x = build("batch norm")
    expected, metric = (
        fisher_information(model, x, fisher_type="exact"),
        FisherInformation(fisher_type="exact"),
    )
    with torch.inference_mode():
        metric.update(*build("batch norm"))
    metric.update(model, x)
    assert_same(metric.compute(), expected)


def test_compiled_model():
    model, x = build("mlp")
    expected = fisher_information(model, x, per_layer=True)
    compiled = torch.compile(model, backend="eager")
    compiled(x)
    assert_same(fisher_information(compiled, x, per_layer=True), expected)


def test_a_regularizer_neither_sees_nor_changes_the_metric():
    model, x = build("mlp", samples=8)
    model, x = model.float(), x.float()
    expected = fisher_information(model, x)
    with EvidenceRegularizer(model) as regularizer:
        model(x)
        alone = regularizer.penalty()
        model(x)
        assert_same(fisher_information(model, x, dropout=True), expected)
        assert regularizer.penalty() == alone


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_model_set_up_by_fabric(precision):
    model, x = build("mlp")
    expected = fisher_information(model.float(), x.float(), per_layer=True)
    wrapped = lightning.Fabric(accelerator="cpu", precision=precision).setup(model)
    assert_same(fisher_information(wrapped, x.float(), per_layer=True), expected)


@pytest.mark.parametrize("way", ["autocast", "autocast in forward", "weights"])
def test_small_layers_do_not_underflow_in_float16(way):
    layers = [module for _ in range(16) for module in (nn.Linear(4, 4), nn.Sigmoid())]
    model, x = nn.Sequential(*layers, nn.Linear(4, 3)).half(), torch.randn(8, 4).half()
    options = {"structure": "trace", "fisher_type": "exact", "per_layer": True}
    expected = fisher_information(copy.deepcopy(model).double(), x.double(), **options)
    dtype = torch.float16 if way == "weights" else torch.float32
    if way == "autocast in forward":
        model.forward, x = torch.autocast("cpu", torch.float16)(model.forward), x.float()
    with torch.autocast("cpu", torch.float16, enabled=way == "autocast"):
        actual = fisher_information(model.to(dtype), x, **options)
    assert 0 < expected["trace/0"] < 1e-20
    ratios = {key: float(value / expected[key]) for key, value in actual.items()}
    assert ratios == pytest.approx(dict.fromkeys(expected, 1), rel=1e-4)
    assert model[0].weight.dtype == dtype


@pytest.mark.parametrize("structure", ["kfac", "diagonal", "full", "trace"])
def test_a_float32_model_needs_no_float64_state_which_apple_gpus_lack(structure):
    model, x = build("batch norm")
    metric = FisherInformation(structure)
    results = metric(model.float(), x.float())
    dtypes = {each.dtype for each in (*results.values(), *metric.metric_state.values())}
    assert dtypes == {torch.float32, torch.int64}
