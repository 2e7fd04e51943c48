import csv
import pickle

import lightning.pytorch as pl
import numpy as np
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.data import DataLoader
from torchmetrics import Metric

from ebr_lightning import EBRCallback, FisherMonitor, HealthMonitor
from ebr_lightning.metrics.functional import fisher_information
from ebr_lightning.monitors import History, history
from tests.monitors.models import RELEASED, SickNet, assert_health, health
from tests.trainer.harness import (
    Steps,
    assert_same_weights,
    assert_untouched,
    dataset,
    loader,
    make_trainer,
    treat_layers_as_large,
)

X = dataset().tensors[0]


class Noisy(SickNet):
    def build(self):
        super().build()
        # Saturated units hardly vary, so with the default eps this would magnify rounding 300 times.
        self.head = nn.Sequential(nn.BatchNorm1d(6, eps=0.1), nn.Dropout(0.3), self.head)


class Checkpointed(SickNet):
    def run_block(self, block, x):
        return checkpoint(block, x, use_reentrant=False)


class Reentrant(SickNet):
    def run_block(self, block, x):
        return checkpoint(block, x if x.requires_grad else x.clone().requires_grad_(), use_reentrant=True)


class Selective(SickNet):
    def run_block(self, block, x):
        def contexts():
            return create_selective_checkpoint_contexts([torch.ops.aten.tanh.default])

        return checkpoint(block, x, use_reentrant=False, context_fn=contexts)


class Compiled(SickNet):
    def build(self):
        super().build()
        for block in self.blocks:
            block.compile(backend="aot_eager", fullgraph=True)


class Manual(Checkpointed):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


def fit(module, *callbacks, **arguments):
    trainer = make_trainer(callbacks=list(callbacks), **arguments)
    trainer.fit(module, loader(), loader())
    assert_untouched(module)
    assert not torch.overrides._get_current_function_mode_stack()
    assert not vars(trainer.strategy).keys() & {"training_step", "validation_step", "backward"}
    return module


@pytest.mark.parametrize("penalty", ["none", "small layers", "fused layers"])
@pytest.mark.parametrize("module_type", [Noisy, Checkpointed, Reentrant, Compiled, Manual])
def test_measures_each_row_once_and_leaves_training_alone(module_type, penalty, monkeypatch):
    if penalty == "fused layers":
        treat_layers_as_large(monkeypatch)

    def train(*monitors):
        regularizer = [] if penalty == "none" else [EBRCallback(verbose=False, strength=1.0)]
        return fit(module_type(), *monitors[:1], *regularizer, *monitors[1:], max_epochs=1)

    first, later, validation = HealthMonitor(), HealthMonitor(2), HealthMonitor(on="validation")
    fisher = [] if module_type is Reentrant else [FisherMonitor(2)]
    expected = train()
    # On a measured batch the penalty is neither fused nor compiled, and so rounds differently.
    tolerance = 1e-6 if penalty == "fused layers" or (penalty != "none" and module_type is Compiled) else 0
    assert_same_weights(train(first), expected, tolerance)
    assert_same_weights(train(later, validation, *fisher), expected, tolerance)
    assert_health(first.diagnosis, module_type().expected(X[:16]))
    assert_health(validation.diagnosis, expected.expected(X))
    assert (later.history.steps, validation.history.steps) == ([0, 2], [4])


def test_selective_checkpointing_replays_only_the_models_own_results():
    assert_same_weights(fit(Selective(), HealthMonitor(1)), fit(Selective()), 0)


def test_a_module_compiled_whole_is_compiled_once():
    graphs = []
    torch.compiler.reset()
    module, monitor = SickNet(), HealthMonitor(2)
    compiled = torch.compile(module, backend=lambda graph, inputs: graphs.append(graph) or graph)
    make_trainer(callbacks=[monitor], limit_val_batches=0).fit(compiled, loader(48))
    assert (len(graphs), monitor.history.steps, len(monitor.diagnosis.layers)) == (1, [0, 2, 4], 4)


def test_fisher_is_the_metric_on_the_same_batch():
    train, validation = (
        FisherMonitor(fisher_type="exact"),
        FisherMonitor(on="validation", fisher_type="empirical"),
    )
    module = fit(SickNet(), train, validation, max_epochs=1)
    for monitor, expected in [
        (train, fisher_information(SickNet(), X[:16], fisher_type="exact", per_layer=True)),
        (validation, fisher_information(module, *dataset().tensors, fisher_type="empirical", per_layer=True)),
    ]:
        for key, value in expected.items():
            assert monitor.history.series(*key.split("/")).item() == pytest.approx(value.item(), rel=1e-4)


def test_real_loggers_get_every_measurement(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    loggers = [CSVLogger(tmp_path / "csv"), TensorBoardLogger(tmp_path / "tensorboard")]
    monitors = [HealthMonitor(3), FisherMonitor(3), HealthMonitor(on="validation", validation_batches=2)]
    best = ModelCheckpoint(tmp_path, monitor="val_health/one_sided")
    fit(SickNet(), *monitors, best, logger=loggers, enable_checkpointing=True)
    assert best.best_model_score == monitors[2].history.series("one_sided").min()
    assert monitors[2].diagnosis.layers[0].rows == 32
    board = events.EventAccumulator(loggers[1].log_dir).Reload()
    rows = list(
        csv.DictReader((tmp_path / "csv/lightning_logs/version_0/metrics.csv").read_text().splitlines())
    )
    for key, steps, values in [
        ("health/one_sided", [0, 3, 6], monitors[0].history.series("one_sided")),
        (
            "health_saturated/blocks.1.second",
            [0, 3, 6],
            monitors[0].history.series("saturated", "blocks.1.second"),
        ),
        ("health/effective_rank", [0, 3, 6], monitors[0].history.series("effective_rank")),
        ("fisher_trace/head", [0, 3, 6], monitors[1].history.series("trace", "head")),
        ("val_health/evidence", [4, 8], monitors[2].history.series("evidence")),
    ]:
        expected = pytest.approx(dict(zip(steps, values.tolist(), strict=True)))
        assert {event.step: event.value for event in board.Scalars(key)} == expected
        assert {int(row["step"]): float(row[key]) for row in rows if row[key]} == expected


def test_history_survives_resuming(tmp_path):
    whole, before, after = ([HealthMonitor(3), FisherMonitor(3)] for _ in range(3))
    options = {"limit_val_batches": 0, "accumulate_grad_batches": 2}
    make_trainer(callbacks=whole, max_epochs=4, **options).fit(SickNet(), loader())
    trainer = make_trainer(callbacks=before, max_epochs=2, **options)
    trainer.fit(SickNet(), loader())
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    trainer = make_trainer(callbacks=after, max_epochs=4, **options)
    trainer.fit(SickNet(), loader(), ckpt_path=tmp_path / "last.ckpt", weights_only=True)
    for resumed, expected in zip(after, whole, strict=True):
        assert resumed.history.steps == [0, 3, 6]
        torch.testing.assert_close(*(each.history.state_dict()["values"] for each in (resumed, expected)))
        with pytest.raises(ValueError, match="format version 3"):
            resumed.load_state_dict(resumed.state_dict() | {"format_version": 3})
    assert pickle.loads(pickle.dumps(after[0])).diagnosis == whole[0].diagnosis

    make_trainer(callbacks=after, max_epochs=1, **options).fit(SickNet(), loader())
    assert after[0].history.steps == [0]


def test_a_run_of_release_0_1_resumes():
    class Released(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 2))

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return self(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    health, fisher = HealthMonitor(2), FisherMonitor(2)
    trainer = make_trainer(callbacks=[health, fisher], max_epochs=2)
    trainer.fit(Released(), DataLoader(torch.randn(64, 4), 16), ckpt_path=RELEASED, weights_only=True)
    assert health.history.steps == fisher.history.steps == [0, 2, 4, 6]
    assert health.history.series("evidence")[:2].tolist() == pytest.approx([0.0394, 0.0450], abs=1e-4)
    assert health.history.series("scale").isnan().tolist() == [True, True, False, False]
    assert fisher.history.series("trace").min() > 0


def test_numpy_options_leave_a_checkpoint_that_loads(tmp_path):
    monitor = HealthMonitor(np.int64(2), threshold_fraction=np.float64(0.02), sync_ranks=np.True_)
    trainer = make_trainer(callbacks=[monitor], limit_val_batches=0)
    trainer.fit(SickNet(), loader())
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    state = torch.load(tmp_path / "last.ckpt", weights_only=True)["callbacks"][monitor.state_key]
    assert state["diagnosis"]["threshold_fraction"] == 0.02


def test_options_come_from_yaml():
    parser = pytest.importorskip("jsonargparse").ArgumentParser(exit_on_error=False)
    parser.add_argument("--callback", type=pl.Callback)
    parser.add_argument("--metric", type=Metric)
    options = "{'on': validation, validation_batches: 2, layers: [blocks.0], sync_ranks: false}"
    made = parser.instantiate(
        parser.parse_string(
            f"callback: {{class_path: ebr_lightning.HealthMonitor, init_args: {options}}}\n"
            "metric: {class_path: ebr_lightning.metrics.Saturation, init_args: {neuron_dim: 1}}"
        )
    )
    fit(SickNet(), made.callback)
    assert [(layer.name, layer.rows) for layer in made.callback.diagnosis.layers] == [
        ("blocks.0.first", 32),
        ("blocks.0.second", 32),
    ]
    assert made.metric.neuron_dim == 1


@pytest.mark.parametrize("order", [1, -1])
def test_the_loss_is_the_modules_own_whatever_the_penalty_and_the_accumulation(order):
    callbacks = [monitor := HealthMonitor(), EBRCallback(verbose=False, strength=1.0)]
    fit(SickNet(), *callbacks[::order], accumulate_grad_batches=2)
    assert monitor.history.series("loss").item() == pytest.approx(SickNet().loss(next(iter(loader()))).item())


def test_history_is_bounded_even_and_current(monkeypatch):
    monkeypatch.setattr(history, "MAX_POINTS", 8)
    kept = History()
    for step in range(100):
        kept.append(step, {"value": {"": step, **({"late": -step} if step > 50 else {})}})
        kept = History.from_state_dict(kept.state_dict())
        assert (kept.steps[0], kept.steps[-1]) == (0, step)
        assert len(kept.steps) <= 8
    assert kept.steps == kept.series("value").tolist() == [0, 16, 32, 48, 64, 80, 96, 99]
    assert kept.by_layer("value").nan_to_num(1).tolist() == [[1, 1, 1, 1, -64, -80, -96, -99]]


class Inline(pytorch_lightning.LightningModule):
    """No forward method, a padded batch, and an output activation."""

    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(3, 5), nn.Linear(5, 1)

    def training_step(self, batch):
        return self.head(F.gelu(self.first(batch[0].view(-1, 2, 3)))).sigmoid().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def test_follows_training_step_and_masks_under_the_old_import_name():
    module, monitor = Inline(), HealthMonitor(mask=lambda batch: batch[0][:, :2] > 0)
    make_trainer(pytorch_lightning, callbacks=[monitor]).fit(module, loader())
    z = module.first(X[:16].view(-1, 2, 3))[X[:16, :2] > 0].detach()
    assert_health(monitor.diagnosis, {"first": health(z, F.gelu(z))})
    with pytest.raises(TypeError, match="no forward method"):
        make_trainer(pytorch_lightning, callbacks=[FisherMonitor()]).fit(module, loader())


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_validate_alone_in_any_precision(precision):
    monitors = [HealthMonitor(on="validation"), FisherMonitor(on="validation", fisher_type="exact")]
    make_trainer(callbacks=monitors, precision=precision).validate(SickNet(), [loader()] * 2, verbose=False)
    assert monitors[0].diagnosis.layers[0].rows == 112
    expected = fisher_information(SickNet(), X, fisher_type="exact")["trace"].item()
    assert monitors[1].history.series("trace").item() == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("hook", ["training_step", "on_train_batch_start"])
def test_an_exception_or_a_skipped_batch_leaves_nothing_behind(order, hook):
    module = SickNet()
    trainer = make_trainer(callbacks=[EBRCallback(), HealthMonitor()][::order], limit_val_batches=0)
    if hook == "training_step":
        module.loss = lambda batch: module(batch[0]).sum() + 1 / 0
        with pytest.raises(ZeroDivisionError):
            trainer.fit(module, loader())
    else:
        module.on_train_batch_start = lambda batch, batch_idx: -1
        trainer.fit(module, loader())
    assert_untouched(module)
    assert not torch.overrides._get_current_function_mode_stack()
    assert not vars(trainer.strategy).keys() & {"training_step", "backward"}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: HealthMonitor(0), "above 0"),
        (lambda: HealthMonitor(2.5), "whole number"),
        (lambda: HealthMonitor(5, on="validation"), "second monitor"),
        (lambda: FisherMonitor(on="test"), "on must be"),
        (lambda: FisherMonitor(structure="dense"), "structure must be"),
        (lambda: HealthMonitor(on="validation"), "needs a validation_step"),
        (lambda: HealthMonitor(layers="block.7"), "matches no layer"),
        (lambda: HealthMonitor(layers="head"), "no hidden activation"),
        (lambda: HealthMonitor(mask=lambda batch: torch.ones(3)), "does not fit"),
    ],
)
def test_bad_options_name_their_cause(make, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        make_trainer(callbacks=[make()]).fit(type("Plain", (Steps, pl.LightningModule), {})(), loader())
