"""Every private name of PyTorch and Lightning that this package uses. None has a public equivalent."""

import torch


def in_backward() -> bool:
    """Whether a backward pass is running, so that a forward pass is checkpointing's recomputation."""
    return torch._C._current_graph_task_id() != -1
