from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.experiments.paper import equation_1
from benchmarks.experiments.suite_tasks import RECIPE
from benchmarks.harness import train_lightning
from benchmarks.harness.data import prepare
from benchmarks.harness.datasets import Splits, load_idx_folder
from benchmarks.harness.models import build
from benchmarks.harness.spec import Method, Task
from benchmarks.harness.stacked import _dropout_mask
from benchmarks.harness.train_stacked import StackedRun

TASK = Task(widths=(16, 6, 6), init="default", epochs=2, batch_size=50, learning_rate=0.01)
SEEDS = [3, 4]


@pytest.fixture
def data(folder):
    return Splits(*(each.double() if each.is_floating_point() else each for each in load_idx_folder(folder)))


@pytest.mark.parametrize(
    ("task", "method"),
    [
        (TASK, Method(penalty={})),
        (replace(TASK, activation="relu"), Method(penalty={})),
        (replace(TASK, optimizer="sgd", learning_rate=0.5, decay=True), Method(penalty={})),
        (TASK, equation_1(5.0)),
        (TASK, RECIPE),
        (replace(TASK, activation="relu"), RECIPE),
        (replace(TASK, optimizer="sgd"), Method(batch_norm=True)),
        (TASK, Method(weight_decay=1.0)),
    ],
)
def test_a_stack_trains_each_net_as_the_callbacks_do(data, task, method):
    run = StackedRun(task, method, data, SEEDS, bfloat16=False)
    last = run.train()[-1]
    net = train_lightning.fit(task, method, data, SEEDS[-1], bfloat16=False)
    linears = [each for each in net if isinstance(each, nn.Linear)]
    for stacked, alone in zip(run.model.layers, linears, strict=True):
        torch.testing.assert_close(stacked.weight.chunk(2)[-1], alone.weight, rtol=0, atol=1e-6)
        torch.testing.assert_close(stacked.bias.chunk(2)[-1], alone.bias, rtol=0, atol=1e-6)
    assert last[:6] == pytest.approx(
        train_lightning.train(task, method, data, SEEDS[-1], False)[:6], abs=1e-5
    )


def test_l1_and_l2_add_their_gradients_to_hidden_weights(data):
    task = replace(TASK, optimizer="sgd", learning_rate=1.0, epochs=1, batch_size=120)
    plain, penalised = (
        StackedRun(task, each, data, SEEDS, False) for each in (Method(), Method(l1=0.1, l2=0.2))
    )
    start = plain.model.layers[1].weight.detach().clone()
    plain.train(), penalised.train()
    difference = plain.model.layers[1].weight - penalised.model.layers[1].weight
    torch.testing.assert_close(difference, 0.1 * start.sign() + 0.4 * start)


def test_neuron_shares_count_each_net_apart(data):
    run = StackedRun(TASK, Method(), data, SEEDS, False)
    run.model.layers[1].bias.detach()[6:9] = 50
    for row, seed in zip(run._measure(0), SEEDS, strict=True):
        net = build(TASK, Method(), 784, seed).double()
        net[5].bias.detach()[: 3 * (seed == SEEDS[1])] = 50
        y = torch.cat([net[:end](data.test_images) for end in (4, 8, 12)], dim=1)
        assert row.saturated == pytest.approx((y.abs() > 0.9).double().mean().item())
        assert row.one_sided == pytest.approx(((y > 0).all(0) | (y < 0).all(0)).double().mean().item())


def test_redo_recycles_a_dead_neuron_and_keeps_the_function(data):
    task = replace(TASK, activation="relu", epochs=1)
    run, fresh = (StackedRun(task, Method(), data, seeds, False) for seeds in (SEEDS, [5, 6]))
    run.train()
    for layer in run.model.layers:
        layer.bias.detach().fill_(5)
        layer.weight.detach().mul_(0.1)
    second = run.model.layers[1]
    second.bias.detach()[8] = -100
    logits, pre_activations = run.model(run.first_batch)
    run._redo(fresh.model, pre_activations)
    torch.testing.assert_close(run.model(run.first_batch)[0], logits)
    assert (second.weight == fresh.model.layers[1].weight).all(1).nonzero().tolist() == [[8]]
    assert not run.optimizer.state[second.weight]["exp_avg_sq"][8].any()


def test_early_stopping_reports_the_epoch_that_is_best_on_held_out_data(data):
    task, method = replace(TASK, epochs=8), Method(early_stopping=True)
    [chosen] = StackedRun(task, method, data, [3], False).train()
    run = StackedRun(task, method, data, [3], False)
    scores = [run._evaluate(*run.held_out)[1].item() for _ in run._epochs()]
    assert chosen.epoch == 1 + scores.index(max(scores))
    assert len(run.batches.inputs) + len(run.held_out[0]) == 120


def test_dropout_mask_matches_pytorch_in_values_and_rate():
    ones = torch.ones(301, 333)
    mask = _dropout_mask(ones, 0.2)
    torch.testing.assert_close(mask.unique(), F.dropout(ones, 0.2).unique())
    assert mask.mean().item() == pytest.approx(1, abs=0.01)


def test_label_noise_is_exact_and_validation_never_sees_the_test_set(data):
    noisy = prepare(data, Task(label_noise=0.4), validation=True)
    assert (noisy.train_labels != data.train_labels[:100]).sum() == 40
    assert torch.equal(noisy.test_labels, data.train_labels[100:])
    assert torch.equal(noisy.test_images, data.train_images[100:])
