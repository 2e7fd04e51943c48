"""Every sample in the README and the docs runs, and what they point to exists."""

import doctest
import importlib
import importlib.util
import re
from pathlib import Path

import pytest
from lightning.pytorch.cli import LightningCLI

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each_page([page for page in PAGES if SAMPLE.search(page.read_text("utf-8"))])
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "sample"}
    for sample in SAMPLE.findall(page.read_text("utf-8")):
        exec(compile(sample, page.name, "exec"), namespace)


def test_the_yaml_sample_runs_in_lightning_cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [""])
    text, names = (ROOT / "docs/usage.md").read_text("utf-8"), {"__name__": "sample"}
    exec(SAMPLE.findall(text)[0], names)
    (config,) = re.findall(r"^```yaml\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    Path("config.yaml").write_text(config)
    arguments = ["--config", "config.yaml", "--trainer.max_epochs", "1"]
    cli = LightningCLI(names["Classifier"], args=arguments, run=False, seed_everything_default=False)
    cli.trainer.fit(cli.model, names["data"])
    penalty, monitor = cli.trainer.callbacks[:2]
    assert re.search(r"net\.2 .*tanh.* 0\.5\b", penalty.summary())
    assert monitor.history.steps == [0]


@each_page(PAGES)
def test_links_and_commands_exist(page):
    text = page.read_text("utf-8")
    for link in re.findall(r"\]\((?!http|#)([^)#]+)", SAMPLE.sub("", text)):
        assert (page.parent / link).exists(), link
    for module in re.findall(r"python -m ([\w.]+)", text):
        assert importlib.util.find_spec(module), module


@pytest.mark.parametrize(
    "module", re.findall(r"automodule:: (\S+)", (ROOT / "docs/reference.md").read_text("utf-8"))
)
def test_every_public_name_has_a_docstring_for_the_reference(module):
    module = importlib.import_module(module)
    assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []


@pytest.mark.parametrize(
    "path",
    [path for path in (ROOT / "ebr_lightning").rglob("*.py") if ">>> " in path.read_text("utf-8")],
    ids=lambda path: str(path.relative_to(ROOT)),
)
def test_docstring_examples_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    failed, attempted = doctest.testmod(module)
    assert attempted
    assert not failed
