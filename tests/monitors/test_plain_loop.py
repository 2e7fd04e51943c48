import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ebr_lightning import EvidenceRegularizer, HealthMonitor, diagnose
from tests.monitors.models import SickNet, assert_health, mlp
from tests.trainer.harness import assert_same_weights, assert_untouched, dataset, loader, make_trainer


class Checkpointed(SickNet):
    def run_block(self, block, x):
        return checkpoint(block, x, use_reentrant=False)


def train(model, monitor=None, regularizer=None):
    optimizer, logs = model.configure_optimizers(), []
    for batch in loader():
        optimizer.zero_grad()
        with monitor.watching(model, batch) if monitor else contextlib.nullcontext():
            loss = model.loss(batch)
            (loss + regularizer.penalty() if regularizer else loss).backward()
        optimizer.step()
        logs.append(monitor and monitor.step(loss))
    return logs


@pytest.mark.parametrize("model_type", [SickNet, Checkpointed])
def test_the_history_is_that_of_a_trainer(model_type):
    ours, theirs, model = HealthMonitor(2), HealthMonitor(2), model_type()
    logs = train(model, ours)
    make_trainer(callbacks=[theirs], max_epochs=1, limit_val_batches=0).fit(model_type(), loader())
    assert ours.history.steps == theirs.history.steps == [0, 2]
    assert ours.diagnosis == theirs.diagnosis
    assert [bool(each) for each in logs] == [True, False, True, False]
    assert logs[2]["health_effective_rank/blocks.0.first"] == ours.diagnosis.layers[0].effective_rank
    assert_untouched(model)


def test_training_with_the_penalty_is_unchanged():
    models = [SickNet(), SickNet()]
    for model, monitor in zip(models, [HealthMonitor(1), None], strict=True):
        with EvidenceRegularizer(model, strength=1.0) as regularizer:
            train(model, monitor, regularizer)
    assert_same_weights(*models, 0)


def test_the_count_of_steps_survives_saving():
    before, after, model = HealthMonitor(3), HealthMonitor(3), SickNet()
    train(model, before)
    after.load_state_dict(before.state_dict())
    train(model, after)
    assert after.history.steps == [0, 3, 6]


def test_passes_pool_until_the_step_and_a_step_without_any_waits():
    monitor, model, x = HealthMonitor(10), SickNet(), dataset().tensors[0]
    assert monitor.step() == {}
    for batch in x.split(20):
        with monitor.watching(model):
            model(batch)
        model(batch + 9)
    assert "health/loss" not in monitor.step()
    assert monitor.history.steps == [1]
    assert_health(monitor.diagnosis, model.expected(x))


def test_misuse_is_refused():
    monitor = HealthMonitor()
    monitor.watching(SickNet())
    with pytest.raises(ValueError, match="another model"):
        monitor.watching(SickNet())
    with pytest.raises(ValueError, match="call diagnose"):
        HealthMonitor(on="validation").watching(SickNet())


def test_layers_may_come_from_a_generator():
    model, x = SickNet(), dataset().tensors[0]
    monitor = HealthMonitor(layers=(name for name in ["blocks.1.first"]))
    with monitor.watching(model):
        model(x)
    monitor.step()
    diagnosis = diagnose(model, [x], layers=iter(["blocks.1.first"]), verbose=False)
    assert monitor.history.layers("dead") == [layer.name for layer in diagnosis.layers] == ["blocks.1.first"]
    with pytest.raises(KeyError, match=r"not measured for 'first'.*blocks\.1\.first"):
        monitor.history.series("dead", "first")


def test_a_layer_is_not_listed_as_left_out_once_it_is_measured():
    model, monitor = mlp(nn.ReLU()), HealthMonitor(1)
    model.extend(mlp(nn.Tanh(), width=3))

    def measure_with(activation):
        model[1].forward = activation
        with monitor.watching(model):
            model(torch.randn(32, 8))
        monitor.step()

    with pytest.warns(UserWarning, match="Not measured: 0"):
        measure_with(torch.erf)
    measure_with(torch.relu)
    assert (monitor.diagnosis.layers[0].name, monitor.diagnosis.unseen) == ("0", {})


def test_a_loss_for_each_sample_is_refused_by_name():
    with pytest.raises(ValueError, match="loss must be one number"):
        HealthMonitor().step(torch.ones(8))
