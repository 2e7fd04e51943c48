import contextlib

import pytest
from torch.utils.checkpoint import checkpoint

from ebr_lightning import EvidenceRegularizer, HealthMonitor
from tests.monitors.models import SickNet, assert_health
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
