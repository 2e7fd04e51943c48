"""Follows the batch through one PyTorch operation: writes its entry to the tape, and tags its outputs."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ebr_lightning._core.private import HigherOrderOperator, base_of, in_function_forward
from ebr_lightning.tracing import axes as on_axes
from ebr_lightning.tracing.activations import OPTIONS, UNKNOWN
from ebr_lightning.tracing.axes import CHOSEN, GENERATED, LAST, MIXED, NO_WEIGHTS, PACKED, Axes, has_strides
from ebr_lightning.tracing.tape import Flow, Op, Step, Tag, Tape, Unknown, Weights
from ebr_lightning.tracing.taps import Tap


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ALIASES = {
    **{"iadd": "add", "radd": "add", "isub": "sub", "rsub": "sub", "imul": "mul", "rmul": "mul"},
    **dict.fromkeys(["truediv", "itruediv", "rtruediv", "rdiv", "idiv", "true_divide"], "div"),
    **{"multiply": "mul", "ipow": "pow", "expit": "sigmoid", "get_data_attr": "data", "rmatmul": "matmul"},
    **{"concat": "cat", "concatenate": "cat", "rrelu_with_noise": "rrelu"},
}
_BACKWARD_FUNCTIONS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_IN_PLACE_OPERATORS = _names("iadd isub imul itruediv idiv ipow setitem")

_NOISES = _names("randn randn_like normal standard_normal")
_CONSTANTS = _names(
    "empty_like zeros_like ones_like full_like rand_like new_empty new_zeros new_ones new_full grad"
)
_DETACHES = _names("detach data")
_VIEWS = _names(
    "t T mT H mH transpose swapaxes swapdims permute movedim moveaxis squeeze unsqueeze select unbind getitem"
)
_RESHAPES = _names("view view_as reshape reshape_as flatten unflatten ravel")
_REDUCTIONS = _names(
    "sum nansum mean nanmean amax amin max min prod logsumexp std var median norm vector_norm"
)
_PICKS = _names("index_select gather take_along_dim masked_select take sort topk kthvalue")
_SCATTERS = _names("setitem index_add index_put index_copy scatter scatter_add scatter_reduce masked_scatter")
_SHUFFLES = _names("pixel_shuffle pixel_unshuffle unfold fold im2col col2im diagonal rot90 diag_embed outer")
_CONTRACTIONS = _names("matmul mm bmm addmm baddbmm einsum")
# Their other tensors give only a shape, a dtype or indices.
_READ_FIRST = _names("to type_as expand_as view_as reshape_as getitem") | _PICKS
# With weights, these act elementwise. Any other function of a weight matrix is taken for a product.
_ELEMENTWISE = _names(
    "add sub mul div pow addcmul addcdiv lerp where masked_fill cat stack copy maximum minimum clamp "
    "gt ge lt le scaled_dot_product_attention"
)


class Operation(NamedTuple):
    """A function, by the one name of all its spellings."""

    name: str
    in_place: bool = False
    is_activation: bool = False
    is_reversed: bool = False
    runs_modules: bool = False
    """As a backward pass does for checkpoints."""


@functools.lru_cache(maxsize=4096)
def operation_of(function: Callable[..., Any] | str) -> Operation:
    """For a function, or the name of a tensor's method or property."""
    spelled = function if isinstance(function, str) else getattr(function, "__name__", "")
    if spelled == "__get__":
        spelled = getattr(function.__self__, "__name__", "")  # type: ignore[union-attr]
    spelled = spelled.partition(".")[0]  # ATen's overloads are named like "relu.default"
    name = spelled.strip("_").removeprefix("special_").removeprefix("linalg_")
    in_place = name in _IN_PLACE_OPERATORS or (spelled.endswith("_") and not spelled.endswith("__"))
    known = _ALIASES.get(name, name)
    runs_modules = function in _BACKWARD_FUNCTIONS or isinstance(function, HigherOrderOperator)
    return Operation(known, in_place, known in OPTIONS or known == "topk", name == "rmatmul", runs_modules)


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    """The tensors among `values`, and in the tuples and lists among them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += tensors_in(value)
    return found


def follow(
    tape: Tape,
    host: Tap,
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
    if not outputs or name in _CONSTANTS or (args and outputs[0] is args[0] and not operation.in_place):
        return
    operands = tensors_in((*args, *kwargs.values()))[:: -1 if operation.is_reversed else 1]
    if name in _NOISES:
        tape.tag(outputs[0], Op.NOISE)
    elif name == "broadcast_tensors":
        for x, output in zip(operands, outputs, strict=True):
            follow(tape, host, tag_of, operation_of("expand"), (x,), {}, output)
    elif operands:
        read = operands[:1] if name in _READ_FIRST else operands
        _Application(tape, host, name, args, kwargs, operands, [(x, tag_of(x)) for x in read]).tag(outputs)
        base = base_of(outputs[0]) if operation.in_place else outputs[0]
        if base is not outputs[0]:  # a write to a view is a write to its base
            parents = tuple(tag.index for x in (base, outputs[0]) if isinstance(tag := tape.tag_of(x), Flow))
            tape.tag(
                base, Flow(tape.add(Op.SCATTER, parents), getattr(tape.tag_of(base), "axes", MIXED), None)
            )


class _Application:
    """One call of an operation, with its operands sorted by their tags."""

    def __init__(
        self,
        tape: Tape,
        host: Tap,
        name: str,
        args: tuple,
        kwargs: dict[str, Any],
        operands: list[Tensor],
        tagged: list[tuple[Tensor, Tag | None]],
    ) -> None:
        self.tape, self.host, self.name, self.args, self.kwargs = tape, host, name, args, kwargs
        self.operands, self.tagged = operands, tagged
        self.flows = [(x, tag) for x, tag in tagged if type(tag) is Flow]
        self.weights = [(x, tag) for x, tag in tagged if type(tag) is Weights]

    def tag(self, outputs: list[Tensor]) -> None:
        # Inside an autograd function all is detached, and its output still depends on its input.
        is_cut = self.name in _DETACHES and not in_function_forward()
        for position, output in enumerate(outputs):
            tag: Tag | None
            if self.weights and not self._meets_the_batch(output):
                tag = self._derived_weights(is_cut, position if len(outputs) > 1 else None)
            elif self.weights or (
                len(self.flows) > 1 and self.name in ("linear", "conv1d", "conv2d", "conv3d")
            ):
                tag = self._through_weights(output)
            elif is_cut:
                tag = Flow(self.tape.add(Op.PLAIN, ()), NO_WEIGHTS, None)
            elif self.flows or self._picks_rows():
                tag = self._without_weights(output)
            else:
                tag = Op.NOISE if all(tag is Op.NOISE for _, tag in self.tagged) else None
            if tag is not None:
                self.tape.tag(output, tag)

    def _meets_the_batch(self, output: Tensor) -> bool:
        """An untagged operand may be the batch, or a buffer or noise that only changes the weights."""
        weight = self.weights[0][0]
        if self.name in _READ_FIRST:  # a lookup in a table
            return weight.ndim <= 2 and self._picks_rows()
        if self.flows or len(self.weights) == len(self.tagged):
            return bool(self.flows)
        return output.ndim >= 2 and (self._role() is not Op.AFFINE or output.shape != self._main()[0].shape)

    def _derived_weights(self, is_cut: bool, position: int | None) -> Weights:
        role, owner, slot, _ = self._main()[1]
        if self.name in _READ_FIRST and len(self.operands) > 1 and self.name.endswith(("getitem", "select")):
            role = Op.ROUTE  # an expert's weights, picked by a tensor
        elif self.name in ("getitem", "select", "narrow"):
            slot += (str(self.args[1:]).strip("(,)"),)
        elif position is not None:
            slot += (str(position),)
        return Weights(role, owner, slot, not is_cut and any(tag.is_trainable for _, tag in self.weights))

    def _main(self) -> tuple[Tensor, Weights]:
        """The weight matrix, and not the bias."""
        is_bias_first = self.name in ("addmm", "baddbmm") and len(self.weights) > 1
        return max(self.weights[is_bias_first:], key=lambda pair: pair[0].ndim)

    def _role(self) -> Op:
        if self.name.endswith("_norm"):
            return Op.NORM
        is_elementwise = self.name in _ELEMENTWISE or self.name in _SCATTERS or self._main()[0].ndim < 2
        return Op.AFFINE if is_elementwise and self.name not in _CONTRACTIONS else Op.PRODUCT

    def _through_weights(self, output: Tensor) -> Flow:
        axes: Axes
        if not self.weights:
            step, axes = Weights(Op.PRODUCT, self.host, (), output.requires_grad), GENERATED
        else:
            role, (weight, tag) = self._role(), self._main()
            is_trainable = any(each.is_trainable for _, each in self.weights)
            step = Weights(role, tag.owner, tag.slot if role is Op.PRODUCT else tag.slot[:1], is_trainable)
            axes = self._axes_of(role, weight, output) if tag.role is not Op.ROUTE else PACKED
        parents = self._parents(output) if step.role is Op.AFFINE else [flow.index for _, flow in self.flows]
        flow = Flow(self.tape.add(step, tuple(parents)), axes, None)
        self.tape.tag_landmark(output, flow)
        return flow

    def _axes_of(self, role: Op, weight: Tensor, output: Tensor) -> Axes:
        if role is Op.PRODUCT:
            return on_axes.of_product(self.name, self.args, self.operands, weight, output)
        if role is Op.NORM and self.name.removesuffix("_norm").endswith(("batch", "instance", "group")):
            return (1 - output.ndim,)
        axes = self._axes(output)
        if role is Op.NORM and isinstance(axes, str):
            return LAST
        spanned = tuple(dim for dim in range(-weight.ndim, 0) if weight.shape[dim] > 1)
        return spanned if axes is NO_WEIGHTS and spanned and weight.ndim <= output.ndim else axes

    def _without_weights(self, output: Tensor) -> Flow:
        axes, parents = self._axes(output), tuple(self._parents(output))
        if self.name in UNKNOWN and not isinstance(axes, str):
            parents = (self.tape.add(Unknown(self.name, self.host), parents),)
        source = self.flows[0][1].source if len(self.flows) == 1 else None
        return Flow(self.tape.add(self._step(output), parents), axes, source)

    def _step(self, output: Tensor) -> Step:
        name = self.name
        if self._picks_rows():
            return Op.ROUTE
        if not output.is_floating_point():
            return Op.DISCRETE
        if name == "mul":
            is_square = len(self.flows) == 2 and self.flows[0][0] is self.flows[1][0]
            return Unknown("a square", self.host) if is_square else Op.MULTIPLY
        if name in ("cat", "stack"):
            return Op.PLAIN if name == "cat" and self._acts_on_neurons(self._dim(0)) else Op.JOIN
        if self._is_reduction() or "pool" in name:
            return Op.POOL
        if name in ("max", "min"):
            return Unknown(name, self.host)
        return Op.SCATTER if name in _SCATTERS else Op.SOFTMAX if "softmax" in name else Op.PLAIN

    def _parents(self, output: Tensor) -> list[int]:
        """The entries read, with a `GATE` after each that scales more values than it has, or noise."""
        parents = []
        for x, flow in self.flows:
            is_gate = False
            if self.name == "mul" and len(self.tagged) == 2 and has_strides(x):
                is_spread = x.numel() < output.numel() or 0 in x.stride()
                is_gate = is_spread or any(tag is Op.NOISE for _, tag in self.tagged)
            elif self.name in _CONTRACTIONS and len(self.flows) > 1:
                is_gate = isinstance(self._moved(x, flow.axes, output), str)
            parents.append(self.tape.add(Op.GATE, (flow.index,)) if is_gate else flow.index)
        return parents

    def _axes(self, output: Tensor) -> Axes:
        """Those of an operand whose neurons are still the output's, or else why none are."""
        found = [(x, self._moved(x, flow.axes, output)) for x, flow in self.flows]
        if len(found) == 1:
            return found[0][1]
        reasons = [axes for _, axes in found if isinstance(axes, str) and axes is not NO_WEIGHTS]
        known = [(x, axes) for x, axes in found if not isinstance(axes, str)]
        if PACKED in reasons or not known:
            return PACKED if PACKED in reasons else next(iter(reasons), NO_WEIGHTS)
        # The largest operand decides, and not one that only conditions it, as a time embedding does.
        return max(known, key=lambda pair: pair[0].numel())[1]

    def _moved(self, x: Tensor, axes: Axes, output: Tensor) -> Axes:
        name = self.name
        if isinstance(axes, str):
            return axes
        if name in _PICKS or (name == "getitem" and self._indices()):
            return self._picked(x, axes, output)
        if name in _VIEWS or name in _RESHAPES:
            move = on_axes.viewed if name in _VIEWS else on_axes.reshaped
            return move(x, axes, output) if has_strides(x) and has_strides(output) else MIXED
        if self._is_reduction():
            return on_axes.reduced(x, axes, self._dim(None, 2 if "norm" in name else 1), output)
        if name in _CONTRACTIONS:
            factors = self.operands[name in ("addmm", "baddbmm") :]
            position = next((at for at, each in enumerate(factors) if each is x), None)
            return (
                axes if position is None else on_axes.of_contraction(name, self.args, position, axes, output)
            )
        if name == "stack":
            return on_axes.stacked(axes, self._dim(0), output)
        return MIXED if name in _SHUFFLES else on_axes.broadcast(x, axes, output)

    def _picked(self, x: Tensor, axes: tuple[int, ...], output: Tensor) -> Axes:
        if self.name != "getitem":
            is_flat = self.name in ("masked_select", "take") or output.ndim != x.ndim
            return CHOSEN if is_flat or self._acts_on_neurons(self._pick_dim()) else axes
        # Indexing keeps the axes that come after all that it names, or else the ones before its first tensor.
        index = self.args[1] if isinstance(self.args[1], tuple) else (self.args[1],)
        while index and (index[-1] is Ellipsis or _is_whole(index[-1])):
            index = index[:-1]
        named = sum(each.ndim if _is_mask(each) else each is not None for each in index)
        if not any(each is Ellipsis for each in index) and x.ndim + axes[0] >= named:
            return axes
        leading = next(at for at, each in enumerate(index) if not _is_whole(each))
        return tuple(axis + x.ndim - output.ndim for axis in axes) if x.ndim + axes[-1] < leading else CHOSEN

    def _picks_rows(self) -> bool:
        """Several index tensors, as in `x[arange(B), last]`, pool positions and route nothing."""
        if self.name == "getitem":
            return len(indices := self._indices()) == 1 and getattr(indices[0], "ndim", 1) > 0
        return self.name in ("index_select", "gather", "take_along_dim") and self._pick_dim() != -1

    def _indices(self) -> list[Any]:
        index = self.args[1]
        return [
            each
            for each in (index if isinstance(index, tuple) else [index])
            if isinstance(each, Tensor | list)
        ]

    def _is_reduction(self) -> bool:
        return self.name in _REDUCTIONS and len(self.operands) == 1

    def _acts_on_neurons(self, dim: int) -> bool:
        x, flow = self.flows[0]
        return not isinstance(flow.axes, str) and dim % max(x.ndim, 1) - x.ndim in flow.axes

    def _pick_dim(self) -> int:
        return self._dim(-1, 2 if self.name in ("topk", "kthvalue", "take_along_dim") else 1) or 0

    def _dim(self, default: int | None, position: int = 1) -> Any:
        given = self.args[position] if len(self.args) > position else default
        return self.kwargs.get("dim", self.kwargs.get("axis", default if isinstance(given, bool) else given))


def _is_whole(index: object) -> bool:
    return isinstance(index, slice) and index.start is index.stop is index.step is None


def _is_mask(index: object) -> bool:
    return isinstance(index, Tensor) and index.dtype is torch.bool
