import csv
import re

import pytest

from benchmarks.__main__ import commands
from benchmarks.experiments import paper, suite
from benchmarks.experiments.suite_tasks import HARD, ORDINARY, SMALL_LOSSES
from benchmarks.harness.results import cell
from benchmarks.harness.train_stacked import StackedRun
from ebr_lightning.regularizer import strength


@pytest.fixture
def places(folder, tmp_path):
    return ["--data", str(folder), "--out", str(tmp_path)]


def rows_of(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_quick_suite_fills_every_row(places, tmp_path):
    offline = [name for name in HARD | ORDINARY | SMALL_LOSSES if "fine-tuning" not in name]
    suite.main([*places, "--quick", "--task", *offline])
    assert {row["task"] for row in rows_of(tmp_path / "suite_quick.csv")} == set(offline)
    assert "early stopping" in (tmp_path / "suite_quick.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("experiment", paper.EXPERIMENTS)
def test_each_paper_experiment_gives_a_table_and_a_figure(places, tmp_path, capsys, experiment):
    paper.main([experiment, *places, "--quick"])
    assert re.search(r"\| BatchNorm \| [01]\.\d{3} \|", capsys.readouterr().out)
    [figure] = tmp_path.glob("*.png")
    assert figure.read_bytes().startswith(b"\x89PNG")


def test_an_interrupted_run_resumes_and_changed_defaults_run_again(places, tmp_path, monkeypatch):
    command = [*places, "--part", "hard", "--task", "SGD", "--epochs", "1", "--method", "none", "defaults"]
    trained, train = [], StackedRun.train

    def interrupted_once(run, *arguments):
        trained.append((run.method.penalty, list(run.seeds)))
        if len(trained) == 2:
            raise KeyboardInterrupt
        return train(run, *arguments)

    monkeypatch.setattr(StackedRun, "train", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        suite.main([*command, "--seeds", "1"])
    suite.main([*command, "--seeds", "2"])
    assert trained[2:] == [(None, [101]), ({}, [100, 101])]
    assert len(rows_of(tmp_path / "suite.csv")) == 4
    monkeypatch.setattr(strength, "GAIN", 7.0)
    suite.main([*command, "--seeds", "2"])
    assert trained[4:] == [({}, [100, 101])]


def test_missing_data_and_foreign_files_stop_with_a_message(places, tmp_path):
    with pytest.raises(SystemExit, match=r"cs\.toronto\.edu"):
        paper.main(["wide", *places, "--dataset", "cifar10"])
    (tmp_path / "suite.csv").write_text("my,own\n1,2\n")
    with pytest.raises(ValueError, match="not a results file"):
        suite.main(places)
    assert (tmp_path / "suite.csv").read_text() == "my,own\n1,2\n"


def test_a_cell_shows_the_standard_error():
    assert cell([0.7, 0.9]) == "0.800 ±0.100"
    assert cell([0.8]) == cell([0.799, 0.801]) == "0.800"


def test_the_list_of_commands_names_every_experiment_with_its_summary():
    listed = commands()
    assert {"benchmarks.speed.kernels", "benchmarks.experiments.plasticity"} <= listed.keys()
    assert "benchmarks.experiments.suite_tasks" not in listed
    assert listed["benchmarks.experiments.suite"] == suite.__doc__.splitlines()[0]
