"""Reads a graph of torch.compile's into a program of shapes, and replays it as if it ran eagerly."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ebr_lightning._core.private import HigherOrderOperator, base_of, example_of
from ebr_lightning.tracing.activations import Kind
from ebr_lightning.tracing.axes import has_strides
from ebr_lightning.tracing.listener import Activate, Listener
from ebr_lightning.tracing.operations import Operation, operation_of
from ebr_lightning.tracing.tape import Omission
from ebr_lightning.tracing.taps import Tap
from ebr_lightning.tracing.watcher import Watcher

_DATA_DEPENDENT_SIZE = 8191  # a prime, which no real axis is likely to be confused with


@fx.node.has_side_effect
@torch.compiler.allow_in_graph
def mark_entry(token: Tensor, mask: Tensor | None, is_selected: bool, sets_mask: bool, inputs: list) -> None:
    """Marks where a tapped module starts in a graph. torch.compile traces anew if these arguments change."""


class Entered(NamedTuple):
    """The arguments of a `mark_entry` node."""

    token: Any
    mask: Any
    is_selected: Any
    sets_mask: Any
    inputs: Any


@fx.node.has_side_effect
@torch.compiler.allow_in_graph
def mark_gauge(gauge: Tensor) -> None:
    """Makes `Tracer.gauge` an input of a traced graph."""


@fx.node.has_side_effect
@torch.compiler.allow_in_graph
def mark_exit(outputs: list[Tensor]) -> None:
    """In a traced graph, marks where the innermost tapped module ends."""


class Line(NamedTuple):
    """One operation, or one module or autograd function with its `body`. Tensors are on the meta device."""

    operation: Operation
    args: tuple
    kwargs: dict[str, Any]
    result: Any
    body: tuple["Line", ...] = ()


_MODULE, _FUNCTION, _HIDDEN = (Operation(f"<{name}>") for name in ("module", "function", "hidden"))


class Reader:
    """Reads a graph and its checkpoints' subgraphs. It holds the nodes, so drop it once they are edited."""

    def __init__(self, graph: fx.GraphModule) -> None:
        self.values: dict[fx.Node, Any] = {}
        self.spans: dict[int, list[fx.Node]] = {}
        """The nodes of each line, by its id."""
        self.checkpoints: dict[fx.Graph, fx.Node] = {}
        """The node that calls each checkpointed subgraph."""
        self.gauges: dict[fx.Graph, fx.Node] = {}
        """The gauge, as each graph and subgraph has it."""
        self._stand_ins: dict[int, Tensor] = {}
        self.placeholders = graph.graph.find_nodes(op="placeholder")
        self.inputs = [self._stand_in(node.meta.get("example_value")) for node in self.placeholders]
        self.lines, self.outputs = self._read_graph(graph, self.inputs)

    def _read_graph(self, graph: fx.GraphModule, inputs: Any) -> tuple[list[Line], Any]:
        for node, value in zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True):
            self._bind(node, value)
        nodes = (node for node in graph.graph.nodes if node.op not in ("placeholder", "output"))
        lines = self._read_nodes(graph, nodes, [])
        return lines, self._resolved(graph.graph.output_node().args[0])

    def _read_nodes(self, graph: fx.GraphModule, nodes: Iterator[fx.Node], span: list[fx.Node]) -> list[Line]:
        """Up to the end of the module that is open, if one is. Adds the nodes to `span`."""
        lines: list[Line] = []
        for node in nodes:
            own, target = [node], node.target
            args, kwargs = self._resolved((node.args, node.kwargs))
            if target is mark_exit:
                span.append(node)
                break
            line = None
            if target is mark_entry:
                body = self._read_nodes(graph, nodes, own)
                outputs = self._resolved(own[-1].args[0]) if own[-1].target is mark_exit else []
                token, mask, _, sets_mask, inputs = Entered(*args)
                line = Line(
                    _MODULE, (token, *inputs), {"sets_mask": sets_mask, "mask": mask}, outputs, tuple(body)
                )
            elif target is mark_gauge:
                self.gauges[node.graph] = self.gauges.get(node.graph) or node.all_input_nodes[0]
            elif node.op == "get_attr":
                self.values[node] = operator.attrgetter(str(target))(graph)
            elif target is operator.getitem and isinstance(args[0], tuple | list):
                self._bind(node, args[0][args[1]])
            elif isinstance(target, HigherOrderOperator):
                lines += self._read_higher_order(node, target.name(), args, kwargs)
            else:
                self.values[node] = result = self._stand_in(node.meta.get("example_value"))
                if target is getattr:
                    target, args = args[1], args[:1]
                line = Line(operation_of(target), tuple(args), dict(kwargs), result)
            if line is not None:
                lines.append(line)
                self.spans[id(line)] = own
            span += own
        return lines

    def _read_higher_order(self, node: fx.Node, name: str, args: Any, kwargs: Any) -> list[Line]:
        if name == "tag_activation_checkpoint":
            self.checkpoints[args[0].graph] = node
            lines, self.values[node] = self._read_graph(args[0], args[1:])
            return lines
        if name == "autograd_function_apply":
            lines, (self.values[node], _) = self._read_graph(args[0], args[2:])
            return [Line(_FUNCTION, (), {}, None, tuple(lines))]
        self.values[node] = result = self._stand_in(node.meta.get("example_value"))
        inner = [each for arg in args if isinstance(arg, fx.GraphModule) for each in nodes_of(arg)]
        hides = any(each.op.startswith("call") and operation_of(each.target).is_activation for each in inner)
        args = tuple(None if isinstance(arg, fx.GraphModule) else arg for arg in args)
        return [Line(Operation(name), args, {}, result), *[Line(_HIDDEN, (name,), {}, None)] * hides]

    def _resolved(self, arguments: Any) -> Any:
        return fx.map_arg(arguments, self.values.get)

    def _bind(self, node: fx.Node, value: Any) -> None:
        self.values[node] = value
        if isinstance(value, Tensor) and "example_value" in node.meta:
            self._stand_ins[id(node.meta["example_value"])] = value

    def _stand_in(self, value: Any) -> Any:
        """A meta tensor for a tensor, and a number for a symbol, since comparing symbols would add guards."""
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return _DATA_DEPENDENT_SIZE if example_of(value) is None else example_of(value)
        if isinstance(value, tuple | list):
            return tuple(map(self._stand_in, value))
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._stand_ins:
            memory = torch.empty(0, dtype=value.dtype, device="meta")
            if has_strides(value):
                base = base_of(value)
                is_view = base is not value and base.dtype == value.dtype and has_strides(base)
                layout = self._stand_in((value.shape, value.stride()))
                blank = torch.empty_strided(*layout, dtype=value.dtype, device="meta")
                memory = self._stand_in(base).as_strided(*layout, 0) if is_view else blank
            self._stand_ins[id(value)] = memory
        return self._stand_ins[id(value)]


def nodes_of(graph: fx.GraphModule) -> list[fx.Node]:
    """Those of its subgraphs too."""
    return [node for each in graph.modules() if isinstance(each, fx.GraphModule) for node in each.graph.nodes]


class Replay(Watcher):
    """Writes a program to a tape. In place of a `mask` it has the line that set one, if there is any.

    Args:
        taps: By the id of their token's stand-in. Modules that are not among them run as plain operations.
    """

    def __init__(self, host: Tap, owners: dict[int, tuple[Tap, str]], taps: dict[int, Tap]) -> None:
        super().__init__(host, owners, Listener(), scoped=True)
        self._taps = taps
        self._line: Line | None = None
        self._graphs_mask: Any = None
        """The stand-in for the mask in effect."""
        self.places: dict[int, tuple[Line, Tensor, Any, Tap | None]] = {}
        """The line, the input, the output and the source of each activation, by the index of its entry."""

    def mask_shape(self) -> torch.Size | None:
        mask = self._graphs_mask
        return mask.shape if isinstance(mask, Tensor) and mask.ndim == 2 else None

    def take_outer_mask(self, lines: list[Line], actual: Any) -> None:
        """For the lines outside any module. A stand-in is preferred, as its sizes are those of the others."""
        modules = [line.kwargs for line in lines if line.operation is _MODULE]
        self._graphs_mask = next((each["mask"] for each in modules if not each["sets_mask"]), actual)

    def play(self, lines: Any) -> None:
        for line in lines:
            outer, self._line = self._line, line
            name = line.operation.name
            if line.operation is _MODULE:
                self._play_module(line)
            elif line.operation is _FUNCTION:
                _Body.apply(lambda line=line: self.play(line.body))
            elif line.operation is _HIDDEN:
                self.tape.add(Omission(self.host, f"its activations run inside {line.args[0]}"), ())
            elif name == "set_grad_enabled":
                torch.set_grad_enabled(line.args[0])
            elif name.endswith("crement_nesting"):  # how torch.func starts and ends a transform
                self.transforms += 1 if "increment" in name else -1
            else:
                self.run(
                    line.operation, lambda *args, line=line, **kwargs: line.result, line.args, line.kwargs
                )
            self._line = outer

    def activation(self, kind: Kind, z: Tensor, activate: Activate) -> Any:
        assert self._line is not None
        line, calls, source = self._line, len(self.tape.calls), getattr(self.tape.tag_of(z), "source", None)
        y = super().activation(kind, z, activate)
        if len(self.tape.calls) > calls:
            self.places[self.tape.calls[-1].index] = line, z, y, source
        return y

    def _play_module(self, line: Line) -> None:
        tap, args = self._taps.get(id(line.args[0])), line.args[1:]

        def inner(*args: object) -> Any:
            self.play(line.body)
            return line.result[0] if len(line.result) == 1 else line.result

        if tap is None or self.is_muted:
            inner()
        elif tap.is_whole:
            (self.run_registered if tap.kind else self.run_source)(tap, inner, args, {})
        else:
            outer = self.mask, self._graphs_mask
            self._graphs_mask = line.kwargs["mask"]
            self.use_mask(line if line.kwargs["sets_mask"] else self.mask)
            self.leave(self.enter(tap, args, {}), args, inner())
            self.mask, self._graphs_mask = outer


class _Body(torch.autograd.Function):
    """Runs a function of no arguments as the forward of an autograd function."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], None]) -> None:
        run()
