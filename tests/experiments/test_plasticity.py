import csv
import itertools
import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from benchmarks.experiments.plasticity import __main__ as command
from benchmarks.experiments.plasticity import cartpole, learner, remedies
from benchmarks.experiments.plasticity.learner import Learner, Method, learn
from benchmarks.experiments.plasticity.methods import METHODS, search
from benchmarks.experiments.plasticity.problems import BATCH_SIZE, PROBLEMS
from benchmarks.experiments.plasticity.remedies import Trial
from benchmarks.harness import redo, spec
from benchmarks.harness.datasets import load_idx_folder
from benchmarks.harness.train_lightning import run_trainer
from ebr_lightning import EBRCallback

TRIALS = [Trial(1, 0.02, 0.2), Trial(2, 0.01, 0.1)]


@pytest.fixture
def data(folder):
    return load_idx_folder(folder)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


class InOrder(list):
    """Batches as `run_trainer` takes them."""

    inputs = torch.zeros(())


def first_task(problem, data, seed=0, steps=6):
    x, y = next(problem.stream(data, steps * BATCH_SIZE, torch.Generator().manual_seed(seed)))
    y = y.double() if y.is_floating_point() else y
    return InOrder(zip(x.double().split(BATCH_SIZE), y.split(BATCH_SIZE), strict=True))


def trained(problem, method, trials, batches, optimizer="Adam"):
    result = Learner(problem.network, optimizer, method, trials)
    for x, y in batches:
        learn(result, *(torch.stack([each] * len(trials), 1) for each in (x, y)), problem.widths[-1])
    return result


def assert_last_net_is(stack, net):
    for stacked, alone in zip(stack.parameters(), net.parameters(), strict=True):
        torch.testing.assert_close(stacked.chunk(stack.nets)[-1], alone, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["permuted", "class-incremental", "drifting"])
@pytest.mark.parametrize(
    ("label", "optimizer", "callback", "weight_decay"),
    [
        ("LayerNorm", "SGD", None, 0.0),
        ("weight decay", "Adam", None, 0.1),
        ("EBR, tuned", "Adam", {"strength": 0.1}, 0.0),
        ("EBR, default", "SGD", {}, 0.0),
    ],
)
def test_a_stack_trains_each_net_as_a_trainer_does(
    data, float64, name, label, optimizer, callback, weight_decay
):
    problem, method = PROBLEMS[name], METHODS[label]
    batches, trial = first_task(problem, data), TRIALS[-1]
    net = problem.network(method.layer_norm, trial.seed)
    task = spec.Task(optimizer=optimizer.lower(), learning_rate=trial.learning_rate, epochs=1)
    callbacks = [] if callback is None else [EBRCallback(verbose=False, **callback)]
    run_trainer(net, task, spec.Method(weight_decay=weight_decay), batches, callbacks)
    assert_last_net_is(trained(problem, method, TRIALS, batches, optimizer).model, net)


@pytest.mark.parametrize("name", ["permuted", "class-incremental"])
@pytest.mark.parametrize(
    "label", ["L2 Init", "shrink and perturb", "ReDo", "continual backprop", "EBR, tuned"]
)
def test_a_remedy_acts_on_a_net_of_a_stack_as_on_one_alone(data, float64, monkeypatch, name, label):
    monkeypatch.setattr(redo, "INTERVAL", 2)
    monkeypatch.setattr(remedies.ShrinkAndPerturb, "INTERVAL", 2)
    monkeypatch.setattr(remedies.ContinualBackprop, "MATURITY", 2)
    problem = PROBLEMS[name]
    batches = first_task(problem, data)
    alone = trained(problem, METHODS[label], TRIALS[-1:], batches).model
    assert_last_net_is(trained(problem, METHODS[label], TRIALS, batches).model, alone)
    plain = trained(problem, Method(), TRIALS[-1:], batches).model
    assert not torch.allclose(alone.layers[1].weight, plain.layers[1].weight)


def test_l2_init_is_a_squared_distance_in_the_loss(data, float64):
    problem, trial = PROBLEMS["permuted"], TRIALS[-1]
    batches, net, start = first_task(problem, data), *(problem.network(False, trial.seed) for _ in range(2))
    optimizer = torch.optim.Adam(net.parameters(), trial.learning_rate)
    for x, y in batches:
        distance = sum(
            (now - old).square().sum() for now, old in zip(net.parameters(), start.parameters(), strict=True)
        )
        optimizer.zero_grad()
        (nn.functional.cross_entropy(net(x), y) + trial.knob / 2 * distance).backward()
        optimizer.step()
    assert_last_net_is(trained(problem, METHODS["L2 Init"], [trial], batches).model, net)


@pytest.mark.parametrize(
    ("label", "knob", "step"), [("ReDo", 0.0, redo.INTERVAL), ("continual backprop", 1 / 32, 101)]
)
def test_recycling_revives_a_dead_channel_and_keeps_the_function(data, float64, label, knob, step):
    problem = PROBLEMS["class-incremental"]
    [(x, _)], run = (
        first_task(problem, data, steps=1),
        Learner(problem.network, "Adam", METHODS[label], [Trial(0, 0.1, knob)]),
    )
    with torch.no_grad():
        for layer, dead in zip(run.model.layers, (None, 5, 7), strict=False):
            layer.weight.mul_(0.01)
            layer.bias.fill_(10)
            if dead is not None:
                layer.bias[dead] = -1000
        before, hidden = run.model(x[:, None])
        run.remedy.after_step(step, hidden)
        torch.testing.assert_close(run.model(x[:, None])[0], before)
    assert (run.model.layers[1].bias == 0).nonzero().tolist() == [[5]]


def test_each_stream_changes_as_its_name_says(data):
    def two_tasks(name, rows):
        return itertools.islice(PROBLEMS[name].stream(data, rows, torch.Generator().manual_seed(0)), 2)

    (first, labels), (second, new_labels) = two_tasks("relabelled", 128)
    order, new_order = first.sum(1).argsort(), second.sum(1).argsort()
    assert torch.equal(first[order], second[new_order])
    assert (labels[order] == new_labels[new_order]).float().mean() < 0.3
    assert [set(y.tolist()) for _, y in two_tasks("class-incremental", 500)] == [
        set(range(10)),
        set(range(10, 20)),
    ]
    (first, _), (second, _) = two_tasks("drifting", 1600)
    assert (first[:, :15] != second[:, :15]).sum(1).tolist() == [1] * 1600


def test_a_runs_errors_do_not_depend_on_its_stack(data):
    problem = replace(PROBLEMS["drifting"], tasks=3, steps=5)
    together, alone = (
        learner.train(problem, data, "SGD", Method(), each)[-1] for each in (TRIALS, TRIALS[-1:])
    )
    assert together.curve == pytest.approx(alone.curve, rel=1e-4)
    dqn = cartpole.Dqn(steps=4, random_steps=20, test_period=2, test_episodes=1)
    together, alone = (cartpole.train(dqn, Method(), each)[-1] for each in (TRIALS, TRIALS[-1:]))
    assert together.curve == alone.curve


def test_the_search_follows_a_baselines_optimum_past_the_edge_of_its_grid():
    method, sizes = METHODS["L2 Init"], []
    best = 1.0, method.knob["SGD"] / 10

    def errors(grid):
        sizes.append(len(set(grid)))
        return [abs(math.log(rate / best[0])) + abs(math.log(knob / best[1])) for rate, knob in grid]

    assert search(method, "SGD", 0.1, errors) == pytest.approx(best)
    assert sizes == [9, 9]


def test_the_command_reports_the_setting_that_was_best_on_another_seed(folder, tmp_path, monkeypatch, capsys):
    arguments = ["--quick", "--data", str(folder), "--out", str(tmp_path), "--part", "drifting", "cartpole"]
    command.main([*arguments, "cost"])
    assert "| nothing | 1.00 | 1.00 |" in capsys.readouterr().out
    with (tmp_path / "plasticity_quick.csv").open(encoding="utf-8") as file:
        rows = [
            row
            for row in csv.DictReader(file)
            if (row["task"], row["method"]) == ("drifting, SGD", "L2 Init")
        ]
    tuning, reported = rows[:-2], rows[-2:]
    best = min(tuning, key=lambda row: sum(map(float, row["curve"].split()[2:])))
    assert {row["seed"] for row in tuning} == {"0"}
    assert [(row["seed"], row["settings"]) for row in reported] == [
        ("100", best["settings"]),
        ("101", best["settings"]),
    ]
    # A second call finds every run on disk.
    monkeypatch.setattr(Learner, "step", None)
    command.main(arguments)
    assert (tmp_path / "plasticity_quick.png").read_bytes().startswith(b"\x89PNG")
