import logging
import os

import pytest
import torch
from hypothesis import settings

# Triton reads this when a kernel is defined, so it is set before any test imports one.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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
