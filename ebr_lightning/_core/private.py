"""Every private name of PyTorch and Lightning that this package uses. None has a public equivalent."""

from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["BatchNorm", "NormBase", "tree_leaves", "tree_map_only"]


def in_backward() -> bool:
    """Whether a backward pass is running, so that a forward pass is checkpointing's recomputation."""
    return torch._C._current_graph_task_id() != -1


def tensor_tables(module: nn.Module) -> tuple[Any, Any]:
    """The module's own parameters and buffers by name. Unlike `setattr`, they take any tensor as a weight."""
    return module._parameters, module._buffers


def wrapped_module(wrapper: nn.Module) -> nn.Module | None:
    """The user's model, if `wrapper` is Fabric's or that of `torch.compile`."""
    children = wrapper._modules
    return next((children[name] for name in ("_original_module", "_orig_mod") if name in children), None)
