"""Record a forward pass, so that directions can be backpropagated to each layer's output.

Only activations are differentiated: no parameter's gradient is computed, and `.grad` is never touched.
"""

from collections import defaultdict
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from ebr_lightning.fisher.layer import Call, Layer, find_rule
from ebr_lightning.fisher.rules import Embedding

FROZEN = "frozen"
NO_RULE = "no rule for its layer"
USED_OUTSIDE = "used outside its layer"
NO_GRADIENT = "its layer runs without gradients"


def measurable(module: nn.Module) -> dict[str, nn.Parameter]:
    """The module's own parameters that a rule covers, by role."""
    own = module._parameters
    # A weight or bias that is computed, as by weight_norm or pruning, is not the parameter.
    if find_rule(module) is None or "weight" not in own or ("bias" not in own and hasattr(module, "bias")):
        return {}
    return {role: p for role in ("weight", "bias") if (p := own.get(role)) is not None and p.requires_grad}


class Recording:
    """Hooks that watch one forward pass of `samples` samples.

        with Recording(model, len(x)) as recording:
            logits = model(x)
        recording.finish(logits)
        for layer, g in recording.backward(direction): ...

    `finish` sets `layers`, and `left_out`, which maps each parameter that they do not cover to the reason.
    """

    def __init__(self, model: nn.Module, samples: int) -> None:
        self.model = model
        self.samples = samples
        self.names = {parameter: name for name, parameter in model.named_parameters()}
        self.layers: list[Layer] = []
        self.left_out = {
            name: FROZEN for parameter, name in self.names.items() if not parameter.requires_grad
        }
        self._modules = {module: name for name, module in model.named_modules() if measurable(module)}
        # By the node that made the output: the call, and its input's node and version at that time.
        self._calls: dict[Node, tuple[Call, Node | None, int]] = {}

    def __enter__(self) -> Self:
        self._hooks = [
            module.register_forward_hook(self._watch, prepend=True, with_kwargs=True)
            for module in self._modules
        ]
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def _watch(self, module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Tensor) -> Tensor:
        if not output.requires_grad:
            self.left_out.update(
                {self.names[parameter]: NO_GRADIENT for parameter in measurable(module).values()}
            )
            return output
        input = (*args, *kwargs.values())[0]
        if find_rule(module) is Embedding and input.ndim > 1 and len(input) == 1 < self.samples:
            # Position embeddings are looked up once and broadcast, which would add up the samples' gradients.
            input, output = (tensor.expand(self.samples, *tensor.shape[1:]) for tensor in (input, output))
        if output._is_view():
            # An in-place operation on a view reroutes the graph around the view's node.
            output = output.clone()
        call = Call(module, input, get_gradient_edge(output), output.shape)
        source = get_gradient_edge(input).node if input.requires_grad else None
        self._calls[call.output.node] = call, source, input._version
        return output

    def finish(self, outputs: Tensor) -> None:
        """Work out which calls and parameters `outputs` depend on."""
        self.outputs = outputs
        reached = self._walk_graph()
        calls_by_weights = defaultdict(list)
        for node, (call, _, version) in self._calls.items():
            if node not in reached or 0 in call.output_shape:
                continue
            if call.input._version != version:
                raise ValueError(
                    f"The input of layer {self._modules[call.module]!r} was later changed in place."
                )
            calls_by_weights[_identity(call.module)].append(call)
        # Going by the model's order names a shared layer alike whichever of its modules were called.
        for module, name in self._modules.items():
            calls, rule = calls_by_weights.pop(_identity(module), None), find_rule(module)
            kept = {role: p for role, p in measurable(module).items() if self.names[p] not in self.left_out}
            if calls and rule and kept:
                self.layers.append(rule(name, kept, calls, self.samples))

    def _walk_graph(self) -> set[Node]:
        """Walk back from the outputs, over recorded calls. A parameter met on the way has another use."""
        covered = {parameter for module in self._modules for parameter in measurable(module).values()}
        reached: set[Node] = set()
        pending = [self.outputs.grad_fn]
        while pending:
            node = pending.pop()
            if node is None or node in reached:
                continue
            reached.add(node)
            if node in self._calls and self._uses_only_its_own(node):
                pending.append(self._calls[node][1])
            elif (parameter := getattr(node, "variable", None)) in self.names:
                self.left_out[self.names[parameter]] = USED_OUTSIDE if parameter in covered else NO_RULE
            else:
                pending.extend(source for source, _ in node.next_functions)
        return reached

    def _uses_only_its_own(self, output: Node) -> bool:
        """False for a call that reads other parameters, as when an adapter has replaced its `forward`."""
        call, source, _ = self._calls[output]
        if "forward" not in vars(call.module):
            return True
        own = set(call.module._parameters.values())
        pending: list[Node | None] = [output]
        seen = {source, None}
        while pending:
            if (node := pending.pop()) is None or node in seen:
                continue
            seen.add(node)
            if (parameter := getattr(node, "variable", None)) in self.names and parameter not in own:
                return False
            pending.extend(parent for parent, _ in node.next_functions)
        return True

    def backward(self, direction: Tensor, create_graph: bool = False) -> list[tuple[Layer, Tensor]]:
        """Each layer with `g`, the (N, G, T, O) gradient of `<outputs, direction>` at its output."""
        if not self.layers:
            return []
        edges = [call.output for layer in self.layers for call in layer.calls]
        gradients = iter(
            torch.autograd.grad(self.outputs, edges, direction, retain_graph=True, create_graph=create_graph)
        )
        return [(layer, layer.g([next(gradients) for _ in layer.calls])) for layer in self.layers]

    def separates_samples(self, inputs: list[Tensor], across_layers: bool = False) -> bool:
        """Whether each layer's rows are the samples in order. If in doubt, a backward pass tells.

        It is not so for sequence-first layers, routed experts or a table shared by the batch. Such a model's
        gradients are right only in recordings of one sample. Shapes cannot show a change of order, which
        matters where a sample's gradients are joined: for shared weights, or `across_layers`.
        """
        samples = self.samples
        shapes = [
            layer.row_shape(call.module, call.output_shape) for layer in self.layers for call in layer.calls
        ]
        if samples == 1:
            return True
        if any(not shape or shape[0] % samples for shape in shapes):
            return False
        uses = [p for layer in self.layers for p in layer.parameters.values() for _ in layer.calls]
        order_matters = across_layers or len(set(uses)) < len(uses)
        is_plain = all(shape[0] == samples and samples not in shape[1:] for shape in shapes)
        if is_plain and not order_matters and self._fed_only_by(inputs):
            return True
        # Send a gradient from some samples only: the rows of the others must get none.
        # The pattern is lopsided, so that it also shows a batch that was reversed.
        silent = [*range(0, samples - 1, 2), *([samples - 1 - samples % 2] if samples > 2 else [])]
        with torch.no_grad():
            direction = torch.rand_like(self.outputs)
            direction[silent] = 0
            return not any(g[silent].any() for _, g in self.backward(direction))

    def _fed_only_by(self, inputs: list[Tensor]) -> bool:
        """False if a layer might read a constant table that is as long as the batch by chance."""
        batched = {x.untyped_storage().data_ptr() for x in inputs if x.shape[:1] == (self.samples,)}
        first = [call.input for call, source, _ in self._calls.values() if source is None]
        no_loose_parameter = set(self.left_out.values()) <= {FROZEN}
        return no_loose_parameter and all(x.untyped_storage().data_ptr() in batched for x in first)


def _identity(module: nn.Module) -> tuple:
    """Equal for modules that are one layer called twice in all but name."""
    return find_rule(module), *map(id, measurable(module).values())
