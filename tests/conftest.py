import logging
import os
import shutil
import sys
from importlib.util import find_spec

import pytest
import torch
from hypothesis import settings

# Triton reads this when a kernel is defined, so it is set before any test imports one.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Trainers would pick an Apple GPU by themselves, and GitHub's runners report one that cannot allocate.
if torch.backends.mps.is_available():
    torch.backends.mps.is_available = lambda: False
os.environ.setdefault("MPLBACKEND", "Agg")

torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# What `@pytest.mark.needs(...)` can ask for, and whether this machine has it.
IS_LINUX = sys.platform == "linux"
HAS = {
    "linux": IS_LINUX,
    "gloo": IS_LINUX,  # The tests join their ranks on Linux's loopback interface, "lo".
    "fork": IS_LINUX and not torch.cuda.is_available(),  # A process that has used CUDA cannot fork.
    "triton": find_spec("triton") is not None,
    "deepspeed": find_spec("deepspeed") is not None,
    "inductor": shutil.which("cl" if sys.platform == "win32" else "c++") is not None,
}


def pytest_runtest_setup(item):
    """Skips a test that needs what is missing here. A parameter with such a name, as "triton", asks too."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    needs = [each for each in parameters if isinstance(each, str) and each in HAS]
    needs += [each for mark in item.iter_markers("needs") for each in mark.args]
    if missing := [each for each in needs if not HAS[each]]:
        pytest.skip(f"needs {' and '.join(missing)}")


@pytest.fixture(autouse=True)
def _seeded_and_quiet():
    torch.manual_seed(0)
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """Runs a test once with layers that share a kernel, and once with layers that are fused."""
    from tests.trainer.harness import treat_layers_as_large  # Lightning imports Triton, so not above

    treat_layers_as_large(monkeypatch, request.param == "large")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
