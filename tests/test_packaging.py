import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_works_outside_the_checkout_and_beside_transformers(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("ebr_lightning", "kernels", "benchmarks", "tests"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True
    )

    packages = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert packages == {"ebr_lightning", "ebr_kernels"}
    assert all((site / package / "py.typed").exists() for package in packages)
    script = f"""
import torch, ebr_kernels, ebr_lightning, ebr_lightning.geometry, ebr_lightning.metrics
from transformers import BertModel
assert ebr_kernels.__file__.startswith({str(site)!r}) and ebr_lightning.__file__.startswith({str(site)!r})
assert ebr_lightning.evidence_penalty(torch.ones(8, 2)) > 0
"""
    subprocess.run([sys.executable, "-c", script], cwd=site, check=True)
