"""Triton's interpreter hides its compiler and launcher, so `on_the_stub` runs in a process without it."""

from pathlib import Path

import pytest
import torch

from tests.kernels.test_traps import run_without_interpreter

ROOT = Path(__file__).parents[2]
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver runs the kernels")


@without_a_gpu
def test_on_the_stub_driver():
    run_without_interpreter("-m", "pytest", "-q", "--noconftest", ROOT / "tests/fused/on_the_stub.py")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("sys.modules['triton'] = None", "Triton could not be imported"),
        ("os.environ['PATH'] = ''; os.environ.pop('CC', None)", "Failed to find C compiler"),
    ],
    ids=["no Triton", "no C compiler"],
)
def test_what_keeps_triton_from_running_is_named(damage, cause, tmp_path):
    script = f"""
import contextlib, os, sys, torch
os.environ["TRITON_CACHE_DIR"] = os.environ["TRITON_LIBCUDA_PATH"] = {str(tmp_path)!r}
torch.cuda.is_available, torch.cuda.device = lambda: True, contextlib.nullcontext
torch.cuda.get_device_capability = lambda device: (9, 0)
{damage}
from ebr_kernels.fused.support import obstacle
assert {cause!r} in obstacle(0), obstacle(0)
"""
    run_without_interpreter("-c", script)


@without_a_gpu
@pytest.mark.parametrize(
    ("command", "rows"),
    [(["machine_code", "--only", "none"], 2), (["launches", "--seconds", "0", "--against", ROOT], 5)],
    ids=["machine_code", "launches"],
)
def test_the_benchmarks_run(command, rows, tmp_path):
    name, *options = command
    run_without_interpreter("-m", f"benchmarks.speed.{name}", *options, "--out", tmp_path)
    assert len((tmp_path / f"{name}.csv").read_text().splitlines()) == 1 + rows
