import pytest
import torch

from tests.trainer.harness import treat_layers_as_large


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    if request.param == "large":
        treat_layers_as_large(monkeypatch)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
