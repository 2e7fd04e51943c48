"""The tape records what one thread's forward passes computed from what. The plan then finds the layers."""

import functools
import re
import weakref
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import Size, Tensor
from torch.autograd.function import BackwardCFunction

from ebr_lightning._core.private import node_of, version_of
from ebr_lightning.tracing.activations import Kind
from ebr_lightning.tracing.axes import NO_WEIGHTS, UNTRACED, Axes, has_strides
from ebr_lightning.tracing.taps import Tap

# `new_record(Call, (a, b, c, d))` is `Call(a, b, c, d)` in a third of the time. It is for code that runs for
# every layer at every step.
new_record: Callable[[type, tuple], Any] = tuple.__new__

UNWATCHED = "its activation runs where it cannot be watched"


class Op(Enum):
    """What an operation means for the plan."""

    PLAIN = auto()
    PRODUCT = auto()  # weights that mix features: a matrix product, a convolution, a lookup
    NORM = auto()  # a normalisation with weights
    AFFINE = auto()  # weights applied elementwise, such as a bias
    COPIED = auto()  # repeated along an axis; of weights: one matrix, repeated along leading axes
    MULTIPLY = auto()  # of weights: each of their rows times all of the input, a product once it is summed
    GATE = auto()  # its input is used as a factor for many values, as features may be too
    SCALE = auto()  # its input sizes noise, or is one factor for all of a row's neurons, as no feature is
    POOL = auto()  # a reduction
    SOFTMAX = auto()
    DISCRETE = auto()  # the result is no float, so no gradient passes
    ROUTE = auto()  # picks rows by index
    SCATTER = auto()  # puts rows back by index
    FLIP = auto()  # reverses the tokens, which a second one undoes
    SHUFFLE = auto()  # rolls rows, or reverses the samples
    SWAP = auto()  # flattens rows that have tokens before samples, or unflattens them again
    NEW_MASK = auto()  # a model is called with a mask of its own, which fits its rows as they are now
    JOIN = auto()  # sets several tensors' rows one after another
    UNSEEN = auto()  # ran out of sight, and may hold an activation
    MISSED = auto()  # ran out of sight, and does hold one
    INPUT = auto()  # the batch, as it enters the model
    ORPHAN = auto()  # a tensor of unknown origin, in a pass with no autograd graph to ask
    NOISE = auto()


class Weights(NamedTuple):
    """As an entry, weights meet the batch. As a tag, the tensor was computed from parameters alone."""

    role: Op
    owner: Tap | None
    """None if they are not the model's."""
    slot: tuple
    """Tells apart one owner's weights: the parameter's name, then any indices into it."""
    is_trainable: bool
    is_transposed: bool = False
    """Tells apart the two ways in which a tied autoencoder applies one matrix."""
    is_fitted: bool = False
    """Whether they were cut or repeated to a size, as weights for each position are to the batch's length."""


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
    """The index of the entry that made it."""
    axes: Axes
    source: Tap | None
    """The module that gave it, if that is sure to name its layer."""


Tag = Flow | Weights | Op


class Call(NamedTuple):
    """One run of an activation."""

    index: int  # type: ignore[assignment]
    """The index of the entry that holds its `Site`."""
    shape: Size
    kept: Any
    """Whatever the listener keeps of it."""
    mask: Any
    """`Watcher.mask` when it ran."""


_ACTIVATION_NODE = re.compile(
    r"(Relu|LeakyRelu|Gelu|Silu|Elu|Mish|Tanh|Sigmoid|Hardtanh|Hardswish|Softplus)(Backward)+\d"
)
_TRANSPOSING_NODE = re.compile("(T|Transpose|Permute)Backward")


class Tape:
    """Entries are free of tensors and equal from step to step, so that they can key a cached plan.

    Args:
        checks_versions: Whether code out of sight may write to a tensor between passes, as a user's loop can.
    """

    def __init__(self, checks_versions: bool = False) -> None:
        self.entries: list[Entry] = []
        self.calls: list[Call] = []
        self.first_place: object = None
        """For the listener: where its first activation ran. When that runs again, a new pass has begun."""
        self.landmarks: dict[object, tuple[Flow, Size]] = {}
        """Autograd nodes and edges whose flow is known, where a walk back from an untagged tensor stops."""
        self.without_graph: list[int] = []
        """The activations that ran without gradients, as in a reentrant checkpoint."""
        self._checks_versions = checks_versions
        # Tags are held by id and with a weak reference, so that tensors are neither changed nor kept alive.
        # The number is the tensor's version when it was tagged.
        self._tags: dict[int, tuple[weakref.ref[Tensor], Tag, int]] = {}
        self._earlier_tags: dict[int, tuple[weakref.ref[Tensor], Tag, int]] = {}

    def add(self, step: Step, parents: tuple[int, ...]) -> int:
        self.entries.append((step, parents))
        return len(self.entries) - 1

    def constant(self) -> Flow:
        """A flow that comes from no weights."""
        return Flow(self.add(Op.PLAIN, ()), NO_WEIGHTS, None)

    def tag(self, tensor: Tensor, tag: Tag) -> None:
        version = self._checks_versions and not tensor.is_inference() and version_of(tensor)
        self._tags[id(tensor)] = weakref.ref(tensor), tag, version

    def tag_landmark(self, tensor: Tensor, flow: Flow) -> None:
        """Tags a layer's input or output, and makes its autograd node a landmark."""
        self.tag(tensor, flow)
        if not tensor.is_nested:
            self.landmarks[node_of(tensor)] = flow, tensor.shape

    def tag_of(self, tensor: Tensor) -> Tag | None:
        found = self._tags.get(id(tensor))
        if found is not None and found[0]() is tensor:
            return found[1]
        found = self._earlier_tags.get(id(tensor))
        is_valid = found is not None and found[0]() is tensor and not tensor.is_inference()
        return found[1] if found and is_valid and version_of(tensor) == found[2] else None

    def nodes(self) -> dict[int, Any]:
        """By entry, the autograd node that gave each activation's output, if that ran eagerly."""
        return {flow.index: node for node, (flow, _) in self.landmarks.items() if not isinstance(node, tuple)}

    def end_pass(self) -> None:
        """From now on, a tag holds only for as long as its tensor is not written to."""
        if self._checks_versions:
            self._earlier_tags |= self._tags
            self._tags = {}

    def keep_only(self, calls: list[Call]) -> None:
        """Forgets all but these calls, what was computed from them, and what all that was computed from."""
        kept = {call.index for call in calls}
        for at, (step, parents) in enumerate(self.entries):
            if step is not Op.DISCRETE and not kept.isdisjoint(parents):
                kept.add(at)
        for at in reversed(range(len(self.entries))):
            kept.update(self.entries[at][1] if at in kept else ())
        moved = {old: new for new, old in enumerate(sorted(kept))}
        self.entries = [
            (self.entries[at][0], tuple(map(moved.__getitem__, self.entries[at][1]))) for at in moved
        ]
        self.calls = [call._replace(index=moved[call.index]) for call in calls]
        self.without_graph = [moved[at] for at in self.without_graph if at in moved]
        self.landmarks = {
            node: (flow._replace(index=moved[flow.index]), shape)
            for node, (flow, shape) in self.landmarks.items()
            if flow.index in moved
        }
        for tags in (self._tags, self._earlier_tags):
            for key, (tensor, tag, version) in list(tags.items()):
                if tensor() is None or (isinstance(tag, Flow) and tag.index not in moved):
                    del tags[key]
                elif isinstance(tag, Flow):
                    tags[key] = tensor, tag._replace(index=moved[tag.index]), version

    def bridge(self, tensor: Tensor, owners: Mapping[int, tuple[Tap, str]]) -> Flow | None:
        """Finds the flow of a tensor that unseen code made, by walking its autograd graph to landmarks.

        `owners` has the tap and the name of each of the model's parameters, by id.
        """
        if tensor.grad_fn is None:
            return None
        parents: dict[tuple[Op, int], None] = {}
        axes: Axes = NO_WEIGHTS
        shape, is_transposed = tensor.shape if has_strides(tensor) else Size(), False
        stack: list[tuple[Any, int, Op]] = [(tensor.grad_fn, tensor.output_nr, Op.PLAIN)]
        seen = set(stack)
        for node, output, passed in stack:
            if found := self.landmarks.get(node) or self.landmarks.get((node, output)):
                parents[passed, found[0].index] = None
                if isinstance(axes, str):
                    axes = found[0].axes if found[1] == shape and not is_transposed else UNTRACED
                continue
            if passed is Op.MISSED and (owner := owners.get(id(getattr(node, "variable", None)))):
                # The whole layer ran unseen, as it does in another thread.
                self.add(Omission(owner[0], UNWATCHED), ())
            if node.name() == "CheckpointFunctionBackward":  # the graph does not show what ran inside
                parents |= {(passed, index): None for index in self.without_graph}
            step, transposes = _meaning(node.name(), isinstance(node, BackwardCFunction))
            passed = step if step is Op.MISSED or passed is Op.PLAIN else passed
            is_transposed |= transposes
            for parent, at in node.next_functions:
                if parent is not None and (edge := (parent, at, passed)) not in seen:
                    seen.add(edge)
                    stack.append(edge)
        flow = Flow(self.add(Op.PLAIN, tuple([self.add(op, (index,)) for op, index in parents])), axes, None)
        self.tag(tensor, flow)
        self.landmarks[tensor.grad_fn, tensor.output_nr] = flow, shape
        return flow


@functools.lru_cache(maxsize=1024)
def _meaning(node_name: str, is_custom: bool) -> tuple[Op, bool]:
    """An autograd node's step on the tape, and whether it may move axes without changing the shape."""
    if _ACTIVATION_NODE.match(node_name):
        return Op.MISSED, False
    # Nodes with a namespace are TorchScript's or a C++ extension's, apart from autograd's own for copies.
    is_opaque = is_custom or ("::" in node_name and not node_name.endswith(("CopySlices", "CopyBackwards")))
    return Op.UNSEEN if is_opaque else Op.PLAIN, bool(_TRANSPOSING_NODE.match(node_name))
