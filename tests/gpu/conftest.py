"""What `make gpu-check` adds for a GPU. With none the same bodies run on the CPU, so that they stay right."""

import pytest
import torch


@pytest.fixture(autouse=True)
def _full_float32():
    """cuDNN would otherwise round a convolution's inputs to 10 bits."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
