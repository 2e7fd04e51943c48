"""Walks of the autograd graph."""

from torch import Tensor
from torch.autograd.graph import Node

__all__ = ["Node", "graph_of", "leaves_of"]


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


def leaves_of(loss: Tensor) -> set[Tensor]:
    """The parameters and other tensors to which backward would give a gradient."""
    return {leaf for node in graph_of(loss) if (leaf := getattr(node, "variable", None)) is not None}
