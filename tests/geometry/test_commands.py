"""The example and the benchmarks, at a small size."""

import csv
import sys

import pytest
import torch

from benchmarks.experiments import dropout_noisy, dropout_rates, dropout_runs
from benchmarks.harness.datasets import Splits
from benchmarks.speed import geometry_cost
from examples import dropout_projections


def test_averaging_weights_is_averaging_predictions_only_if_the_model_is_flat(monkeypatch):
    monkeypatch.setattr(dropout_projections, "TRIALS", 2)
    monkeypatch.setattr(dropout_projections, "STEPS", 60)
    flat, curved = (dropout_projections.compare(is_flat) for is_flat in (True, False))
    weights, predictions = (
        f"test error: projections, {what} averaged" for what in ("weights", "predictions")
    )
    assert flat[weights] == pytest.approx(flat[predictions])
    assert curved[weights] > 1.2 * curved[predictions]
    assert flat["curvature after plain training"] == 0 < curved["curvature after plain training"]


def run(command, folder, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["", "--output", str(folder), *arguments])
    command.main()
    with next(folder.glob("*.csv")).open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(("command", "rows"), [(dropout_rates, 10), (dropout_noisy, 5)])
def test_an_experiment_writes_its_table_and_plot(command, rows, tmp_path, monkeypatch):
    images, labels = torch.randn(30, 2, 2), torch.arange(30) % 10
    monkeypatch.setattr(dropout_runs, "load_idx_folder", lambda _: Splits(images, labels, images, labels))
    monkeypatch.setattr(dropout_noisy, "TRAINING", 20)
    monkeypatch.setattr(dropout_noisy, "HELD_OUT", 10)
    table = run(command, tmp_path, monkeypatch, "--seeds", "1", "--epochs", "1")
    assert len(table) == rows
    assert all(0 <= float(row["test accuracy"]) <= 1 for row in table)
    assert next(tmp_path.glob("*.png")).stat().st_size > 1000


def test_the_cost_benchmark_times_steps_that_really_have_each_penalty():
    torch.manual_seed(0)
    model, x, y = geometry_cost.mlp(), torch.randn(4, 1, 28, 28), torch.arange(4)
    penalties = geometry_cost.penalties(geometry_cost.mlp())  # Another model is the teacher and the prior.
    plain = geometry_cost.training_step(model, None, x, y)()
    assert plain == torch.nn.functional.cross_entropy(model(x), y)
    for penalty in penalties.values():
        assert geometry_cost.training_step(model, penalty, x, y)() > plain


def test_the_cost_benchmark_writes_a_row_for_each_model_and_penalty(tmp_path, monkeypatch):
    monkeypatch.setattr(geometry_cost, "BATCH_SIZE", 2)
    table = run(geometry_cost, tmp_path, monkeypatch, "--rounds", "1", "--only", "perturbation_kl")
    for plain, penalized in (table[:2], table[2:]):
        assert (plain["penalty"], penalized["penalty"]) == ("plain", "perturbation_kl")
        ratio = float(penalized["ms"]) / float(plain["ms"])
        assert float(penalized["times a plain step"]) == pytest.approx(ratio, rel=0.02)
