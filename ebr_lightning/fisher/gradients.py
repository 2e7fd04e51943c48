"""From a recording to each sample's gradients.

Where a weight has a rule, and each row of its layer belongs to one sample, one backward pass serves the whole
batch: the rule forms each sample's gradient from the layer's inputs and the gradients of its outputs. All
other weights take the general path, which is a backward pass for each sample.
"""

import dataclasses
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from ebr_kernels.memo import Memo
from ebr_lightning._core.private import tensor_tables
from ebr_lightning.fisher.batch import Batch
from ebr_lightning.fisher.elementwise import Elementwise, by_feature
from ebr_lightning.fisher.layer import Call, Layer, widened
from ebr_lightning.fisher.recording import Recording
from ebr_lightning.fisher.rows import Layout, find_owners, layout_of, shows_every_sample
from ebr_lightning.fisher.weights import Weight, as_real, layer_of

# From one backward pass: each layer, with the gradient of the output of each of its calls.
Pass = list[tuple[Layer, list[Tensor]]]

# A module may hold several layers, such as attention's projections. Their names differ after this mark.
NAME_SUFFIX = " @ "

# Finding which sample owns each row takes extra backward passes. So the answer is kept for later passes with
# the same autograd steps and tensor sizes, unless a step could move the rows elsewhere on other data.
_KNOWN_LAYOUTS: weakref.WeakKeyDictionary[nn.Module, dict[int, list[Layout]]] = weakref.WeakKeyDictionary()
_ROUTING_STEPS = ("Index", "Gather", "Scatter", "Sort", "Take", "Topk", "Masked", "Sparse", "Roll", "Flip")


class Gradients:
    """Sorts the recorded parameters by path, and backpropagates from `outputs`, which have a row a sample.

    Args:
        general: Rules that are not to be used, so that their weights take the general path.
    """

    def __init__(
        self, recording: Recording, outputs: Tensor, batch: Batch, general: tuple[type[Layer], ...] = ()
    ) -> None:
        self.outputs, self._model = outputs, recording.model
        self._parameters = {name: parameter for parameter, name in recording.names.items()}
        self._calls, self._loose, steps = recording.reached(outputs)
        self.names = self._loose.union(*map(_names, self._calls))
        """The parameters that the outputs depend on."""
        candidates = [call for call in self._calls if not issubclass(call.use.rule, general)]
        layouts = dict(zip(candidates, self._layouts(candidates, steps, recording.sizes, batch), strict=True))
        shared = [call for call in self._calls if layouts.get(call) is None]
        self.mixes_samples = any(call.shape[:1] == outputs.shape[:1] for call in shared)
        """Whether a sample's outputs seem to depend on another's inputs, as a node's on its neighbours'."""
        self.rest = self._loose.union(*map(_names, shared))
        """The parameters that `layers` leaves to the general path."""
        # A call's weight and bias go the same way, and take along every other call that shares one.
        while more := {n for c in self._calls if _names(c) & self.rest for n in _names(c)} - self.rest:
            self.rest |= more
        calls = (
            dataclasses.replace(call, layout=layout)
            for call, layout in layouts.items()
            if layout is not None and not _names(call) & self.rest
        )
        self.layers = self._grouped(calls, len(outputs))
        """The layers that one backward pass serves for all samples."""

    def of_one_sample(self, names: Collection[str]) -> list[Layer]:
        """The layers of these parameters, for directions that are zero for all samples but one."""
        calls = [call for call in self._calls if not _names(call).isdisjoint(names)]
        return self._grouped(calls, samples=1) + self.without_rules(self._loose.intersection(names))

    def without_rules(self, names: Collection[str]) -> list[Layer]:
        """Like `of_one_sample`, but autograd computes the gradients of these parameters itself.

        Each is wrapped as a layer with only a bias, as a bias's gradient is that of the layer's output.
        """
        layers: list[Layer] = []
        for name, parameter in self._parameters.items():
            if name in names:
                shape = as_real(parameter.detach()).shape
                use, weight = by_feature(None, None, parameter, len(shape)), Weight.whole(name, shape)
                layers.append(
                    Elementwise(name, [Call(use, {"bias": weight}, get_gradient_edge(parameter), shape)], 1)
                )
        return layers

    def passes(
        self, layers: Sequence[Layer], directions: Iterable[Tensor], create_graph: bool = False
    ) -> Iterator[Pass]:
        """A backward pass for each direction, made when it is asked for. No `.grad` is touched."""
        calls = [call for layer in layers for call in layer.calls]

        def backward(direction: Tensor) -> Pass:
            found = iter(self._backward(calls, direction, create_graph))
            return [(layer, [widened(next(found)) for _ in layer.calls]) for layer in layers]

        return map(backward, directions)

    def _backward(self, calls: list[Call], direction: Tensor, create_graph: bool = False) -> list[Tensor]:
        edges = [call.output for call in calls]
        found = (
            torch.autograd.grad(self.outputs, edges, direction, True, create_graph, allow_unused=True)
            if edges
            else ()
        )
        return [
            direction.new_zeros(call.shape) if g is None else as_real(g.to_dense()).reshape(call.shape)
            for call, g in zip(calls, found, strict=True)
        ]

    def _layouts(
        self, calls: list[Call], steps: tuple[str, ...], sizes: list[int], batch: Batch
    ) -> Sequence[Layout | None]:
        """How each call's rows belong to the samples. None where a row serves several."""
        samples = len(self.outputs)
        if samples == 1 or not calls:
            return ["by sample"] * len(calls)
        known = _KNOWN_LAYOUTS.setdefault(self._model, Memo())
        uses = ((call.shape, *call.weights.values()) for call in calls)
        graph = hash((steps, self.outputs.shape, *sizes, *uses))
        # In a batch of graphs, the same shapes may come with other sizes of graph.
        is_fixed = batch.has_one_row_each(samples)
        if is_fixed and graph in known:
            return known[graph]

        def backward(direction: Tensor) -> Iterator[Tensor]:
            # Reshaping copies a channels-last gradient, so it is done for one call at a time.
            for call, gradient in zip(calls, self._backward(calls, direction), strict=True):
                yield gradient.reshape(call.rows, -1)

        with torch.no_grad():
            owners = find_owners(self.outputs, backward)
        layouts = [None if each is None else layout_of(each, samples) for each in owners]
        regular: list[Layout] = [layout for layout in layouts if isinstance(layout, str)]
        # A weight that is still zero may hide a path that mixes the samples, and will show it once trained.
        gates = [call.use.weight for call in calls if "weight" in call.weights]
        if (
            is_fixed
            and len(regular) == len(calls)
            and not any(step.startswith(_ROUTING_STEPS) for step in steps)
            and all(each is not None and shows_every_sample(each, samples) for each in owners)
            and all(weight.any() for weight in (*gates, *map(self._parameters.__getitem__, self._loose)))
        ):
            known[graph] = regular
        return layouts

    def _grouped(self, calls: Iterable[Call], samples: int) -> list[Layer]:
        """Gathers the calls that apply the same weights by the same rule into layers, and names those."""
        groups = defaultdict(list)
        for call in calls:
            groups[call.use.rule, *call.weights.items()].append(call)
        owners = defaultdict(list)
        for name, module in self._model.named_modules():
            trained = (p for p in tensor_tables(module)[0].values() if p is not None and p.requires_grad)
            owners[frozenset(trained)].append((name, module))
        layers = []
        for group in groups.values():
            rule, weights = group[0].use.rule, list(group[0].weights.values())
            parameters = frozenset(self._parameters[weight.name] for weight in weights)
            is_whole = all(weight.is_whole for weight in weights)
            # The name keys K-FAC's factors, so it must be unique, and the same on every batch and rank. It is
            # the module's where the layer is a whole stock module, and otherwise spells out the weights.
            own = (name for name, module in owners[parameters] if is_whole and rule.is_rule_of(module))
            details = [rule.__name__, *(f"{w.name} {list(w.shape)} {w.strides} {w.offset}" for w in weights)]
            layers.append(
                rule(next(own, layer_of(weights[0].name) + NAME_SUFFIX + " ".join(details)), group, samples)
            )
        return layers


def in_turn(directions: Iterable[Tensor], samples: Sequence[int | slice]) -> Iterator[Tensor]:
    """Each direction for each of `samples` in turn, with zeros for all the others."""
    for direction in directions:
        for chosen in samples:
            alone = torch.zeros_like(direction)
            alone[chosen] = direction[chosen]
            yield alone


def _names(call: Call) -> set[str]:
    return {weight.name for weight in call.weights.values()}
