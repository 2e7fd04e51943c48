"""Walks of the autograd graph."""

from torch import Tensor
from torch.autograd.graph import Node

__all__ = ["Node", "graph_of"]


def graph_of(loss: Tensor) -> set[Node | None]:
    """Every node that backward would visit, and None."""
    root = loss.grad_fn
    found, stack = {None, root}, [] if root is None else [root]
    for node in stack:
        for parent, _ in node.next_functions:
            if parent not in found:
                found.add(parent)
                stack.append(parent)  # type: ignore[arg-type]
    return found
