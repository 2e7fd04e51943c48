"""Follows the batch through one PyTorch operation: writes its entry to the tape, and tags its outputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ebr_lightning._core.private import base_of, in_function_forward
from ebr_lightning.tracing import operations as names
from ebr_lightning.tracing.activations import UNKNOWN
from ebr_lightning.tracing.axes import (
    GENERATED,
    LAST,
    MIXED,
    NO_WEIGHTS,
    PACKED,
    SCORES,
    Applied,
    Axes,
    has_strides,
    of_product,
    stored_axes,
    takes_columns,
    width,
)
from ebr_lightning.tracing.operations import Operation, operation_of, tensors_in
from ebr_lightning.tracing.tape import Flow, Op, Step, Tag, Tape, Unknown, Weights
from ebr_lightning.tracing.taps import Tap


def follow(
    tape: Tape,
    host: Tap,
    mask_shape: Sequence[int] | None,
    tag_of: Callable[[Tensor], Tag | None],
    operation: Operation,
    args: tuple,
    kwargs: dict[str, Any],
    result: object,
) -> None:
    """Call once the operation has given `result`."""
    name = operation.name
    outputs = (
        [result] if isinstance(result, Tensor) else tensors_in(args[:1] if name == "setitem" else [result])
    )
    if not outputs or name in names.CONSTANTS or (args and outputs[0] is args[0] and not operation.in_place):
        return
    if is_lazy(outputs[0]):  # a lazy module is making its weights
        return
    if name in names.NOISES:
        tape.tag(outputs[0], noise_tag(name, args, kwargs))
        return
    operands = tensors_in((*args, *kwargs.values()))
    if operation.is_reversed:
        operands.reverse()
    if name == "broadcast_tensors":
        for x, output in zip(operands, outputs, strict=True):
            follow(tape, host, mask_shape, tag_of, operation_of("expand"), (x,), {}, output)
        return
    call = Applied(name, args, kwargs, operands, mask_shape)
    tagged = [
        (x, tag) for x in (operands[:1] if name in names.READ_FIRST else operands) if (tag := tag_of(x))
    ]
    # Most operations take one tensor from the batch and no weights. A product may also make it a gate.
    is_alone = len(operands) == 1 or operation.step is not Op.MULTIPLY
    if operation.is_ordinary and is_alone and len(tagged) == 1 and type(flow := tagged[0][1]) is Flow:
        for output in outputs:
            axes = operation.axes_after(call, tagged[0][0], flow.axes, output)
            step = operation.step_for(call, tagged[0][0], flow.axes, output)
            tape.tag(output, Flow(tape.add(step, (flow.index,)), axes, flow.source))
        return
    if operands:
        _Application(tape, host, operation, call, tagged).tag(outputs)
    if operation.in_place:
        note_write(tape, outputs[0])


def note_write(tape: Tape, written: Tensor) -> None:
    """Writing to a view also changes the tensor that it views."""
    if (base := base_of(written)) is not written:
        parents = tuple(tag.index for x in (base, written) if isinstance(tag := tape.tag_of(x), Flow))
        tape.tag(base, Flow(tape.add(Op.SCATTER, parents), getattr(tape.tag_of(base), "axes", MIXED), None))


def noise_tag(name: str, args: tuple, kwargs: dict[str, Any]) -> Op:
    """Noise around 0 is a deviation, and its factor a scale. Other noise is a factor itself, like dropout."""
    mean_or_low = kwargs.get("mean", next((each for each in args if isinstance(each, int | float)), 0))
    if name in ("normal", "uniform") and isinstance(mean_or_low, int | float):
        return Op.NOISE if (mean_or_low == 0 if name == "normal" else mean_or_low < 0) else Op.PLAIN
    return Op.NOISE


class _Application:
    """One call of an operation, with its operands sorted by their tags."""

    def __init__(
        self, tape: Tape, host: Tap, operation: Operation, call: Applied, tagged: list[tuple[Tensor, Tag]]
    ) -> None:
        self.tape, self.host, self.operation, self.call, self.name = tape, host, operation, call, call.name
        self.flows = [(x, tag) for x, tag in tagged if type(tag) is Flow]
        self.weights = [(x, tag) for x, tag in tagged if type(tag) is Weights]
        self.noises = sum(tag is Op.NOISE for _, tag in tagged)

    def tag(self, outputs: list[Tensor]) -> None:
        # Inside an autograd function all is detached, and its output still depends on its input.
        is_cut = self.name in names.DETACHES and not in_function_forward()
        for position, output in enumerate(outputs):
            tag: Tag
            if self.weights and not self._meets_the_batch(output):
                tag = self._derived_weights(output, is_cut, position if len(outputs) > 1 else None)
            elif self.weights or (len(self.flows) > 1 and self.name in names.WEIGHTED):
                tag = self._through_weights(output)
            elif is_cut:
                tag = self.tape.constant()
            elif self.flows or self._picks_rows():
                tag = self._without_weights(output)
            elif self.noises:  # It stays a deviation until it is moved off 0, or turned into a mask.
                is_moved = self.name in ("add", "sub", "exp") or not output.is_floating_point()
                tag = Op.PLAIN if is_moved else Op.NOISE
            else:
                continue
            self.tape.tag(output, tag)

    def _meets_the_batch(self, output: Tensor) -> bool:
        """Whether the weights act on the batch. An untagged operand may also be a buffer or noise."""
        if self.name in names.READ_FIRST:  # a lookup in a table
            return self.weights[0][0].ndim <= 2 and self._picks_rows()
        if self.flows or len(self.weights) == len(self.call.operands):
            return bool(self.flows)
        return output.ndim >= 2 and (self._role() is not Op.AFFINE or output.shape != self._main()[0].shape)

    def _derived_weights(self, output: Tensor, is_cut: bool, position: int | None) -> Weights:
        weight, (role, owner, slot, _, is_transposed, is_fitted) = self._main()
        if self.name in ("getitem", "index_select") and len(self.call.operands) > 1:
            role = Op.ROUTE  # an expert's weights, picked by a tensor
        elif self.name in ("getitem", "select", "narrow"):
            index = self.call.index if self.name == "getitem" else self.call.args[1:]
            slot += (", ".join(map(_as_written, index)),)
        elif self.name in names.COPIES and _matrices_in(output) > _matrices_in(weight):
            role = Op.COPIED if _matrices_in(weight) == 1 else Op.ROUTE  # copies are no ensemble's members
        elif position is not None:
            slot += (str(position),)
        is_trainable = not is_cut and any(tag.is_trainable for _, tag in self.weights)
        is_fitted |= role is Op.COPIED or self._fits(weight, output)
        is_transposed ^= self.name in names.TRANSPOSES
        return Weights(role, owner, slot, is_trainable, is_transposed, is_fitted)

    def _fits(self, weight: Tensor, output: Tensor) -> bool:
        """Whether it cuts `weight` to a length, or repeats one vector."""
        if self.name == "getitem":
            return any(isinstance(each, slice) and each.stop is not None for each in self.call.index)
        if self.name == "stack" or self.name in names.COPIES:
            is_one_vector = weight.numel() in weight.shape and all(each is weight for each, _ in self.weights)
            return is_one_vector and output.numel() > weight.numel()
        return self.name == "narrow"

    def _main(self) -> tuple[Tensor, Weights]:
        """The weight matrix, and not the bias."""
        is_bias_first = self.name in ("addmm", "baddbmm") and len(self.weights) > 1
        return max(self.weights[is_bias_first:], key=lambda pair: pair[0].ndim)

    def _role(self) -> Op:
        if self.name.endswith("_norm"):
            return Op.NORM
        is_elementwise = self.name in names.ELEMENTWISE or self._main()[0].ndim < 2
        return Op.AFFINE if is_elementwise and self.name not in names.CONTRACTIONS else Op.PRODUCT

    def _through_weights(self, output: Tensor) -> Flow:
        axes: Axes
        if not self.weights:
            step, axes = Weights(Op.PRODUCT, self.host, (), output.requires_grad), GENERATED
        else:
            role, (weight, tag) = self._role(), self._main()
            is_trainable = any(each.is_trainable for _, each in self.weights)
            step = Weights(role, tag.owner, tag.slot[:1], is_trainable)
            if role is Op.PRODUCT:
                is_transposed = tag.is_transposed != takes_columns(self.call, weight)
                step = step._replace(slot=tag.slot, is_transposed=is_transposed)
            axes = self._axes_of(role, weight, tag, output) if tag.role is not Op.ROUTE else PACKED
            if role is Op.AFFINE and (added := self._axes_added_by(weight)):
                step = step._replace(role=Op.MULTIPLY if self.name == "mul" else Op.PRODUCT)
                axes = tuple(sorted({*axes, *added}))
            axes = axes[-1:] if tag.role is Op.COPIED and not isinstance(axes, str) else axes
        parents = self._parents(output) if step.role is Op.AFFINE else [flow.index for _, flow in self.flows]
        if self.name in UNKNOWN and parents and not isinstance(axes, str):  # such as a learned threshold
            parents = [self.tape.add(Unknown(self.name, self.host), tuple(parents))]
        flow = Flow(self.tape.add(step, tuple(parents)), axes, None)
        self.tape.tag_landmark(output, flow)
        return flow

    def _axes_added_by(self, weight: Tensor) -> list[int]:
        """In `h[..., None] * W` and `h[:, None] - centers`, each of the weights' rows meets all of `h`."""
        if self.name not in ("mul", "sub") or len(self.flows) != 1 or weight.ndim < 2:
            return []
        ((x, flow),) = self.flows
        if isinstance(flow.axes, str) or width(x.shape, flow.axes) == 1:
            return []
        return [dim for dim in stored_axes(weight) if -dim > x.ndim or x.shape[dim] == 1]

    def _axes_of(self, role: Op, weight: Tensor, tag: Weights, output: Tensor) -> Axes:
        if role is Op.PRODUCT:
            return of_product(self.call, weight, output)
        if role is Op.NORM and self.name.removesuffix("_norm").endswith(("batch", "instance", "group")):
            return (1 - output.ndim,)
        axes = self._axes(output)
        if role is Op.NORM and isinstance(axes, str):
            return LAST
        if self.name == "mul" and not tag.is_fitted and not isinstance(axes, str) and has_strides(weight):
            # The members of a BatchEnsemble share a product, and each scales it with weights of its own.
            own = stored_axes(weight)
            if set(axes) < set(own):
                return own if len(own) < output.ndim else PACKED
        spanned = tuple(dim for dim in range(-weight.ndim, 0) if weight.shape[dim] > 1)
        return spanned if axes is NO_WEIGHTS and spanned and weight.ndim <= output.ndim else axes

    def _without_weights(self, output: Tensor) -> Flow:
        axes, parents = self._axes(output), tuple(self._parents(output))
        is_square = self.name == "mul" and len(self.flows) == 2 and self.flows[0][0] is self.flows[1][0]
        has_neurons = not isinstance(axes, str)
        # The larger of two tensors, or of a few neurons as in maxout, is a nonlinearity and no pooling.
        is_larger = self.name in names.EXTREMES and (
            len(self.call.operands) > 1 or (has_neurons and len(axes) < len(self.flows[0][1].axes))
        )
        # `z == z.max()` picks a winner, whereas `z == 0` only finds padding, and `z == z` only NaN.
        is_unknown = self.name in UNKNOWN and (self.name != "eq" or len({id(x) for x, _ in self.flows}) > 1)
        if (is_unknown or is_square or is_larger) and (has_neurons or self.name == "topk"):
            parents = (self.tape.add(Unknown("square" if is_square else self.name, self.host), parents),)
        source = self.flows[0][1].source if len(self.flows) == 1 else None
        return Flow(self.tape.add(Op.PLAIN if is_larger else self._step(output), parents), axes, source)

    def _step(self, output: Tensor) -> Step:
        if self._picks_rows():
            return Op.ROUTE
        x, flow = self.flows[0]
        step = self.operation.step_for(self.call, x, flow.axes, output)
        joins_rows = self.name == "cat" and step is Op.PLAIN and not self.call.acts_on(x, flow.axes)
        return Op.JOIN if joins_rows else step

    def _parents(self, output: Tensor) -> list[int]:
        """The entries read, with a `GATE` or a `SCALE` after each that is used as one."""
        uses = [(self._use_of(x, flow, output), flow.index) for x, flow in self.flows]
        return [index if use is None else self.tape.add(use, (index,)) for use, index in uses]

    def _use_of(self, x: Tensor, flow: Flow, output: Tensor) -> Op | None:
        operands = self.call.operands
        if self.name in names.CONTRACTIONS:
            is_summed = isinstance(self.operation.axes_after(self.call, x, flow.axes, output), str)
            return Op.GATE if self.noises or (is_summed and len(self.flows) > 1) else None
        factors = operands[names.FIRST_FACTOR.get(self.name, len(operands)) :]
        if len(operands) < 2 or not any(each is x for each in factors) or not has_strides(x):
            return None
        if self.noises:
            return Op.SCALE
        if x.numel() >= output.numel() and 0 not in x.stride():
            return None
        for other, (_, axes, _) in self.flows:
            if other is not x and other.shape == output.shape and not isinstance(axes, str):
                spanned = [axis for axis in axes if -axis <= x.ndim and x.stride(axis)]
                return Op.SCALE if width(x.shape, spanned) == 1 < width(other.shape, axes) else Op.GATE
        return Op.GATE

    def _axes(self, output: Tensor) -> Axes:
        """Those of an operand whose neurons are still the output's, or else why none are."""
        found = [(x, self.operation.axes_after(self.call, x, flow.axes, output)) for x, flow in self.flows]
        if found and found[0][1] == found[-1][1] and len(found) <= 2:
            return found[0][1]
        reasons = [axes for _, axes in found if isinstance(axes, str) and axes is not NO_WEIGHTS]
        known = [(x, axes) for x, axes in found if not isinstance(axes, str)]
        if PACKED in reasons or not known:
            return PACKED if PACKED in reasons else next(iter(reasons), NO_WEIGHTS)
        # In `a + b.T`, as in graph attention, each operand's single neuron is spread over the other's rows.
        is_sum = self.name == "add" and len(known) == 2
        if is_sum and all(width(x.shape, axes) < width(output.shape, axes) for x, axes in known):
            return SCORES
        # The largest operand decides, and not one that only conditions it, as a time embedding does.
        return max(known, key=lambda pair: (pair[0].numel(), -len(pair[1])))[1]

    def _picks_rows(self) -> bool:
        """Whether it routes rows by index. `x[arange(B), last]` does not: it takes one from each sample."""
        if self.name == "getitem":
            indices = [each for each in self.call.index if isinstance(each, Tensor | list)]
            if len(indices) != 1 or not isinstance(index := indices[0], Tensor):
                return len(indices) == 1
            # A table that is read for each token keeps the batch's rows.
            is_lookup = not (self.flows or self.weights) and index.ndim > 1 and index.dtype is not torch.bool
            return index.ndim > 0 and not is_lookup
        return self.name in ("index_select", "gather", "take_along_dim") and self.call.dim != -1


def _as_written(index: object) -> str:
    if not isinstance(index, slice):
        return "..." if index is Ellipsis else str(index)
    ends = [index.start, index.stop] + [index.step] * (index.step is not None)
    return ":".join("" if each is None else str(each) for each in ends)


def _matrices_in(weight: Tensor) -> int:
    """How many it stores. An expanded axis stores one."""
    if not has_strides(weight):
        return 1
    return math.prod(weight.shape[dim] for dim in range(weight.ndim - 2) if weight.stride(dim))
