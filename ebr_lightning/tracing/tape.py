"""The tape: what one thread's forward passes computed from what. It holds no opinion on layers."""

import re
import weakref
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import Size, Tensor, nn
from torch.autograd.function import BackwardCFunction

from ebr_lightning._core.graph import Node, graph_of
from ebr_lightning._core.private import node_of
from ebr_lightning.tracing.activations import Kind
from ebr_lightning.tracing.axes import NO_WEIGHTS, UNTRACED, Axes, has_strides
from ebr_lightning.tracing.taps import Tap


class Op(Enum):
    """What an operation means for the plan."""

    PLAIN = auto()
    PRODUCT = auto()  # weights that mix features: a matrix product, a convolution, a lookup
    NORM = auto()  # a normalisation with weights
    AFFINE = auto()  # weights applied elementwise, such as a bias
    MULTIPLY = auto()
    GATE = auto()  # its input is used as a factor for many values, or for noise
    POOL = auto()  # a reduction
    SOFTMAX = auto()
    DISCRETE = auto()  # the result is no float, so no gradient passes
    ROUTE = auto()  # picks rows by index
    SCATTER = auto()  # puts rows back by index
    JOIN = auto()  # sets several tensors' rows one after another
    UNSEEN = auto()  # ran out of sight, and may hold an activation
    MISSED = auto()  # ran out of sight, and does hold one
    INPUT = auto()  # the batch, as it enters the model
    ORPHAN = auto()  # a tensor of unknown origin, in a pass with no autograd graph to ask
    NOISE = auto()


class Weights(NamedTuple):
    """Weights meet the batch. As a tensor's tag: it is a parameter, or was computed from parameters alone."""

    role: Op
    owner: Tap | None
    """None if they are not the model's."""
    slot: tuple
    """Tells apart one owner's weights: the parameter's name, then any indices into it."""
    is_trainable: bool


class Site(NamedTuple):
    """An activation ran in `host`, on `width` neurons along `axes`."""

    host: Tap
    kind: Kind
    axes: Axes
    width: int


class Unknown(NamedTuple):
    """A nonlinear function ran that is no known activation."""

    name: str
    host: Tap


class Omission(NamedTuple):
    """Activations ran in `host` that cannot be followed at all."""

    host: Tap
    reason: str


Step = Op | Weights | Site | Unknown | Omission
Entry = tuple[Step, tuple[int, ...]]
"""An operation, and the indices of the entries that it read."""


class Flow(NamedTuple):
    """The tag of a tensor that was computed from the batch."""

    index: int  # type: ignore[assignment]
    """Of the entry that made it."""
    axes: Axes
    source: Tap | None
    """The module that gave it, if that is sure to name its layer."""


Tag = Flow | Weights | Op


class Call(NamedTuple):
    """One run of an activation."""

    index: int  # type: ignore[assignment]
    """Of its `Site` among the entries."""
    shape: Size
    ends: tuple
    """The autograd nodes or edges of which a loss that depends on this call reaches at least one."""
    kept: Any
    """Whatever the listener keeps of it."""


_ACTIVATION_NODE = re.compile(
    "(Relu|LeakyRelu|Gelu|Silu|Elu|Mish|Tanh|Sigmoid|Hardtanh|Hardswish|Softplus)Backward"
)
_TRANSPOSING_NODE = re.compile("(T|Transpose|Permute)Backward")


class Tape:
    """Entries are free of tensors and equal from step to step, so that they can key a cached plan."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.calls: list[Call] = []
        self.first_place: object = None
        """For the listener: where its first activation ran. When that runs again, a new pass has begun."""
        # By id and weakly, so that tensors are neither changed nor kept alive.
        self.tags: dict[int, tuple[weakref.ref[Tensor], Tag]] = {}
        self.landmarks: dict[object, tuple[Flow, Size]] = {}
        """Autograd nodes and edges whose flow is known, where a walk back from an untagged tensor stops."""
        self.shortcuts: dict[tuple, list[tuple]] = {}
        """A compiled graph is one autograd node. For each output's edge, those of the inputs it read."""

    def add(self, step: Step, parents: tuple[int, ...]) -> int:
        self.entries.append((step, parents))
        return len(self.entries) - 1

    def tag(self, tensor: Tensor, tag: Tag) -> None:
        self.tags[id(tensor)] = weakref.ref(tensor), tag

    def tag_landmark(self, tensor: Tensor, flow: Flow) -> Node | None:
        """Tags a layer's input or output. Returns its autograd node."""
        self.tags[id(tensor)] = weakref.ref(tensor), flow
        node = node_of(tensor)
        if node is not None and not tensor.is_nested:
            self.landmarks[node] = flow, tensor.shape
        return node

    def tag_of(self, tensor: Tensor) -> Tag | None:
        found = self.tags.get(id(tensor))
        return found[1] if found is not None and found[0]() is tensor else None

    def reached_by(self, loss: Tensor) -> set:
        """What backward would visit: a call counts for this loss if one of its `ends` is among it."""
        if not self.shortcuts:
            return graph_of(loss)
        stack: list[tuple] = [(loss.grad_fn, loss.output_nr)]
        found: set = {None, *stack}
        for edge in stack:
            node, earlier = edge[0], self.shortcuts.get(edge)
            if earlier is None and node is not None:
                found.add(node)
                earlier = node.next_functions
            stack += [each for each in earlier or () if each not in found]
            found.update(earlier or ())
        return found

    def bridge(self, tensor: Tensor) -> Flow | None:
        """The flow of a tensor from TorchScript, a kernel or the user's loop, by its autograd graph."""
        if tensor.grad_fn is None or isinstance(tensor, nn.Parameter):
            return None
        parents: dict[tuple[Op, int], None] = {}
        axes: Axes = NO_WEIGHTS
        is_transposed = False
        stack: list[tuple[Any, int, Op]] = [(tensor.grad_fn, tensor.output_nr, Op.PLAIN)]
        seen = set(stack)
        for node, output, passed in stack:
            if found := self.landmarks.get((node, output)) or self.landmarks.get(node):
                parents[passed, found[0].index] = None
                if isinstance(axes, str):
                    is_alike = has_strides(tensor) and found[1] == tensor.shape and not is_transposed
                    axes = found[0].axes if is_alike else UNTRACED
                continue
            is_transposed |= bool(_TRANSPOSING_NODE.match(node.name()))
            if _ACTIVATION_NODE.match(node.name()):
                passed = Op.MISSED
            elif passed is Op.PLAIN and (isinstance(node, BackwardCFunction) or "::" in node.name()):
                passed = Op.PLAIN if "CopySlices" in node.name() else Op.UNSEEN
            earlier = [(parent, at, passed) for parent, at in node.next_functions if parent is not None]
            stack += [each for each in earlier if each not in seen]
            seen.update(earlier)
        flow = Flow(self.add(Op.PLAIN, tuple(self.add(op, (index,)) for op, index in parents)), axes, None)
        self.tag(tensor, flow)
        self.landmarks[tensor.grad_fn, tensor.output_nr] = (
            flow,
            tensor.shape if has_strides(tensor) else Size(),
        )
        return flow
