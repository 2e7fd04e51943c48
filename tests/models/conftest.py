import pytest
import torch

from ebr_lightning.regularizer import recorder


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(recorder, "is_large", lambda z: True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
