"""Watches a forward pass for the torch functions that apply weights, such as `F.linear`.

Watching functions needs no hook on any module, and also finds the weights that a model applies by hand.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ebr_lightning._core.private import base_of, checkpoint_region, version_of
from ebr_lightning.fisher.layer import RULES, Call, Use
from ebr_lightning.fisher.linear import Embedding
from ebr_lightning.fisher.padding import Padding
from ebr_lightning.fisher.unfused import UNFUSED, sequence_shape
from ebr_lightning.fisher.weights import Weight, layer_of

_ADDITIONS = {torch.add, Tensor.add, Tensor.add_}


class _Recorded(NamedTuple):
    """One call of a torch function that has a rule."""

    calls: list[Call]
    sources: list[Any]
    """The autograd nodes, or leaf tensors, of all its operands but the weights in `calls`."""
    versions: list[int | None]
    """For each of `calls`, how often its input had been written to in place by then."""


class Reached(NamedTuple):
    """The recorded calls and other uses of parameters that lead to some outputs."""

    calls: list[Call]
    loose: set[str]
    """The parameters that are used in a way that no rule covers. No call counts them among its weights."""
    steps: tuple[str, ...]
    """The names of the autograd nodes that were passed."""


class Recording(TorchFunctionMode):
    """A context that records the calls of one forward pass.

    Args:
        masks: The batch's padding masks, which are true at real positions.
        only: The names of the parameters to follow. By default all that are trainable.
        stand_in: Maps each torch function to what is to run in its place.
    """

    def __init__(
        self,
        model: nn.Module,
        masks: list[Tensor],
        only: Collection[str] | None = None,
        stand_in: Callable[[Any], Any] = lambda func: func,
    ) -> None:
        self.model, self._stand_in = model, stand_in
        named = model.named_parameters()
        self.names: dict[Tensor, str] = {
            p: name for name, p in named if p.requires_grad and p.numel() and (only is None or name in only)
        }
        self.without_gradient: set[str] = set()
        """The parameters that were applied while gradients were off."""
        self.sizes: list[int] = []
        """The number of entries in each tensor that the pass computed, in order."""
        self.sequences: set[tuple[int, ...]] = set()
        """The (length, batch size) that each attention or recurrent layer saw."""
        device = next(model.parameters(), torch.empty(0)).device
        self.padding = Padding([mask.to(device) for mask in masks])
        self._recorded: dict[Node, _Recorded] = {}

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A checkpointed block runs again in backward, without this mode, so it must not be rewritten here.
        may_rewrite = checkpoint_region() is None
        if func in UNFUSED and (shape := sequence_shape(func, args)):
            self.sequences.add(shape)
        if func in UNFUSED and may_rewrite:
            with self:
                return UNFUSED[func](*args, **kwargs)
        if func in _ADDITIONS and may_rewrite and len(args) == 2:
            args = self._with_own_lookups(*args), self._with_own_lookups(*args[::-1])
        # Only a function with a rule is recorded, but any may use a parameter while gradients are off.
        is_watched = func in RULES or not torch.is_grad_enabled()
        operands = (
            [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)] if is_watched else []
        )
        weights = {each: weight for each in operands if (weight := Weight.of(each, self.names))}
        # The nodes are read before the call, as an in-place function gives its operand a new one.
        sources = [(each, each.grad_fn or each) for each in operands] if weights else []
        output = (self._stand_in(func) if may_rewrite else func)(*args, **kwargs)
        results = list(filter(torch.is_tensor, output if isinstance(output, tuple) else [output]))
        self.sizes += (each.numel() for each in results)
        if results and self.padding.masks:
            self.padding.note(func, args, kwargs, results)
        if weights and isinstance(output, Tensor):
            if not output.requires_grad:
                self.without_gradient.update(weight.name for weight in weights.values())
            elif func in RULES and output.is_floating_point():
                self._record(output, RULES[func](output, *args, **kwargs), weights, sources)
        return output

    def reached(self, outputs: Tensor) -> Reached:
        """Walks the autograd graph back from `outputs`, skipping the weights of recorded calls.

        So any parameter that the walk still meets is also used in a way that no rule covers.
        """
        calls: list[tuple[Call, int | None]] = []
        loose, steps, seen = set(), [], set[Any]([None])
        pending: list[Any] = [outputs.grad_fn]
        for node in pending:
            if node in seen:
                continue
            seen.add(node)
            leaf = node if isinstance(node, Tensor) else getattr(node, "variable", None)
            if leaf is not None:
                loose.update([self.names[leaf]] if leaf in self.names else [])
                continue
            steps.append(node.name())
            if recorded := self._recorded.get(node):
                calls += zip(recorded.calls, recorded.versions, strict=True)
            pending += recorded.sources if recorded else [source for source, _ in node.next_functions]
        check_not_reentrant(steps)
        kept = []
        for call, version in reversed(calls):
            weights = {role: weight for role, weight in call.weights.items() if weight.name not in loose}
            if "weight" in weights and version_of(call.use.input) != version:
                raise ValueError(
                    f"The input of layer {layer_of(weights['weight'].name)!r} was later changed in place."
                )
            if weights and call.shape.numel():
                kept.append(Call(call.use, weights, call.output, call.shape))
        return Reached(kept, loose, tuple(steps))

    def _record(
        self,
        output: Tensor,
        uses: list[Use],
        weights: dict[Tensor, Weight],
        sources: list[tuple[Tensor, Any]],
    ) -> None:
        # `F.linear` may return a view. Writing to it, as an in-place ReLU does, takes the view's own node
        # out of the graph, so the gradient is read at its base where that holds the same entries.
        base = base_of(output)
        is_whole_base = base.numel() == output.numel() and base.is_contiguous() and output.is_contiguous()
        edge, calls, versions = get_gradient_edge(base if is_whole_base else output), [], []
        for use in uses:
            given = {"weight": use.weight, "bias": use.bias}
            if roles := {role: weights[tensor] for role, tensor in given.items() if tensor in weights}:
                calls.append(Call(use, roles, edge, output.shape))
                versions.append(version_of(use.input) if "weight" in roles else None)
            for role in roles:  # Drop one mention only, as the same tensor may be the input too.
                del sources[[tensor is given[role] for tensor, _ in sources].index(True)]
        if calls:
            self._recorded[edge.node] = _Recorded(calls, [source for _, source in sources], versions)

    def _with_own_lookups(self, term: Any, other: Any) -> Any:
        """`term` of a sum, looked up again for each sample if it is an embedding that all would share.

        A row that is broadcast to all samples belongs to none, which would send the table down the general
        path. That gives the same result, but far more slowly.
        """
        recorded = self._recorded.get(term.grad_fn) if isinstance(term, Tensor) and term.grad_fn else None
        if recorded is None or not isinstance(other, Tensor):
            return term
        use = recorded.calls[0].use
        is_unchanged = use.rule is Embedding and version_of(use.input) == recorded.versions[0]
        if not is_unchanged or use.settings["sparse"]:
            return term
        rows = torch.broadcast_shapes(term.shape, other.shape)[:-1]
        if rows == term.shape[:-1]:
            return term
        with self:
            return functional.embedding(use.input.expand(rows), use.weight, use.settings["padding_idx"])


def check_not_reentrant(node_names: Iterable[str]) -> None:
    """Refuses a graph with a reentrant checkpoint, through which `autograd.grad` cannot go."""
    if "CheckpointFunctionBackward" in node_names:
        raise RuntimeError("Reentrant checkpointing hides its layers' gradients. Pass use_reentrant=False.")
