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
    monkeypatch.setattr(sys, "argv", ["", "--out", str(folder), *arguments])
    command.main()
    with next(folder.glob("*.csv")).open() as file:
        return list(csv.DictReader(file))


@pytest.fixture
def easy_images(monkeypatch):
    """Each class lights a pixel of its own, so a network that trains at all learns them."""
    labels = torch.arange(500) % 10
    images = 10 * torch.eye(10)[labels].view(-1, 2, 5)
    monkeypatch.setattr(dropout_runs, "load_idx_folder", lambda _: Splits(images, labels, images, labels))


@pytest.mark.usefixtures("easy_images")
def test_the_rates_experiment_trains_and_measures_both_modes(tmp_path, monkeypatch):
    monkeypatch.setattr(dropout_rates, "RATES", [0.0, 0.9])
    without, heavy = run(dropout_rates, tmp_path, monkeypatch, "--seeds", "1", "--epochs", "2")
    assert float(without["test accuracy"]) == 1
    assert without["dropout left on"] == without["eval mode"]
    assert float(heavy["dropout left on"]) > 2 * float(heavy["eval mode"])
    assert next(tmp_path.glob("*.png")).stat().st_size > 1000


@pytest.mark.usefixtures("easy_images")
def test_the_noisy_experiment_applies_each_method_at_its_best_setting(tmp_path, monkeypatch):
    monkeypatch.setattr(dropout_noisy, "TRAINING", 400)
    monkeypatch.setattr(dropout_noisy, "HELD_OUT", 100)
    table = run(dropout_noisy, tmp_path, monkeypatch, "--seeds", "1", "--epochs", "1")
    for row in table:
        tried = dict(map(float, each.split(":")) for each in row["held-out accuracy by setting"].split(";"))
        assert tried[float(row["setting"])] == max(tried.values())
    # 40% of the training labels are wrong, and no test label is.
    assert float(table[0]["fit to training labels"]) < 0.65 < float(table[0]["test accuracy"])
    assert len({(row["Fisher norm"], row["curvature"]) for row in table}) == len(dropout_noisy.ARMS)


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
