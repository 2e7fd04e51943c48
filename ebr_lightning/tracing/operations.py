"""What each PyTorch function means for the tape. Functions go by name, which all their spellings share."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ebr_lightning._core.private import HigherOrderOperator
from ebr_lightning.tracing import axes
from ebr_lightning.tracing.activations import OPTIONS, UNKNOWN
from ebr_lightning.tracing.axes import Applied, Axes, Move
from ebr_lightning.tracing.tape import Op


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ALIASES = {
    **{"iadd": "add", "radd": "add", "isub": "sub", "rsub": "sub", "imul": "mul", "rmul": "mul"},
    **dict.fromkeys(["truediv", "itruediv", "rtruediv", "rdiv", "idiv", "true_divide"], "div"),
    **{"multiply": "mul", "ipow": "pow", "expit": "sigmoid", "get_data_attr": "data", "rmatmul": "matmul"},
    **{"concat": "cat", "concatenate": "cat", "vstack": "cat", "rrelu_with_noise": "rrelu"},
}
_BACKWARD_FUNCTIONS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_IN_PLACE_OPERATORS = _names("iadd isub imul itruediv idiv ipow setitem")
_QUERIES = _names("shape size ndim dim dtype device requires_grad numel stride len item grad_fn")

NOISES = _names("randn randn_like normal standard_normal uniform cauchy")
CONSTANTS = _names(
    "empty_like zeros_like ones_like full_like rand_like new new_empty new_zeros new_ones new_full grad"
)
TRANSPOSES = _names("t T mT H mH adjoint transpose swapaxes swapdims permute movedim moveaxis")
EXTREMES = _names("max min amax amin")
COPIES = _names("repeat tile repeat_interleave contiguous clone")
DETACHES = _names("detach data tensor new_tensor")
REDUCTIONS = EXTREMES | _names("sum nansum mean nanmean prod logsumexp std var median norm vector_norm")
PICKS = _names("index_select gather take_along_dim masked_select take sort topk kthvalue")
SCATTERS = _names("setitem index_add index_put index_copy scatter scatter_add scatter_reduce masked_scatter")
CONTRACTIONS = _names("matmul mm bmm addmm baddbmm einsum")
FIRST_FACTOR = {"mul": 0, "div": 0, "addcmul": 1, "addcdiv": 1, "lerp": 2}
"""From this position on, the operands of these functions scale other values."""
WEIGHTED = _names("linear conv1d conv2d conv3d")
"""These apply weights even if those are computed from the batch."""
READ_FIRST = _names("to type_as expand_as view_as reshape_as getitem") | PICKS
"""Their other tensors give only a shape, a dtype or indices."""
ELEMENTWISE = SCATTERS | _names(
    "add sub mul div pow addcmul addcdiv lerp where masked_fill cat stack copy maximum minimum clamp "
    "gt ge lt le eq scaled_dot_product_attention"
)
"""With weights, these act elementwise. Any other function of a weight matrix is taken for a product."""

_RESHAPES = _names("view view_as reshape reshape_as flatten unflatten ravel")
_MOVES: list[tuple[frozenset[str], Move]] = [
    (TRANSPOSES | _names("squeeze unsqueeze select unbind as_strided"), axes.viewed),
    (_RESHAPES, axes.reshaped),
    (_names("pixel_shuffle pixel_unshuffle unfold fold diagonal rot90 diag_embed outer"), axes.shuffled),
    (_names("dstack t_copy transpose_copy permute_copy"), axes.shuffled),
    (_names("getitem"), axes.indexed),
    (_names("stack"), axes.stacked),
    (
        frozenset(f"fft_{kind}fft{dims}" for kind in ("", "i", "r", "ir") for dims in ("", "2", "n")),
        axes.transformed,
    ),
    (PICKS, axes.picked),
    (REDUCTIONS, axes.reduced),
    (CONTRACTIONS, axes.contracted),
]
_STEPS = {
    **dict.fromkeys(REDUCTIONS, Op.POOL),
    **dict.fromkeys(SCATTERS, Op.SCATTER),
    **dict.fromkeys(_RESHAPES, Op.SWAP),
    **dict.fromkeys(["flip", "flipud", "fliplr", "roll"], Op.FLIP),
    **dict.fromkeys(["repeat", "tile", "repeat_interleave"], Op.COPIED),
    **{"mul": Op.MULTIPLY, "stack": Op.JOIN, "sample_dirichlet": Op.SCALE},
}
_NEEDS_A_CLOSER_LOOK = _names("getitem cat stack broadcast_tensors").union(
    NOISES, CONSTANTS, DETACHES, EXTREMES, PICKS, SCATTERS, WEIGHTED, UNKNOWN
)


class Operation(NamedTuple):
    name: str
    step: Op = Op.PLAIN
    """Its entry on the tape, where it has no weights and its arguments do not say otherwise."""
    move: Move = axes.broadcast
    """What it does to the neuron axes."""
    is_ordinary: bool = False
    """Whether `step` and `move` say all there is of a call on one tensor from the batch."""
    in_place: bool = False
    is_activation: bool = False
    is_query: bool = False
    """Whether it only describes a tensor, as `x.shape` does."""
    is_reversed: bool = False
    """Whether it takes its operands in reverse, as `a.__rmatmul__(b)` does."""
    runs_modules: bool = False
    """Whether modules may run inside it, as checkpointed ones do in a backward pass."""

    def axes_after(self, call: Applied, x: Tensor, before: Axes, output: Tensor) -> Axes:
        """Where the neurons of the operand `x` are in an output."""
        return before if isinstance(before, str) else self.move(call, x, before, output)

    def step_for(self, call: Applied, x: Tensor, before: Axes, output: Tensor) -> Op:
        """Its entry for this output. `before` are the neuron axes of the operand `x`."""
        step, mask_shape = self.step, call.mask_shape
        if mask_shape and step is Op.FLIP and (sizes := axes.flipped_rows(call, x, before, mask_shape)):
            return Op.FLIP if call.name != "roll" and sizes == [mask_shape[1]] else Op.SHUFFLE
        if mask_shape and step is Op.SWAP and axes.flattens_tokens_first(x, output, mask_shape):
            return Op.SWAP
        if step is Op.FLIP or step is Op.SWAP:
            step = Op.PLAIN
        return step if output.is_floating_point() or output.is_complex() else Op.DISCRETE


@functools.lru_cache(maxsize=4096)
def operation_of(function: Callable[..., Any] | str) -> Operation:
    """For a function, or the name of a tensor's method or property."""
    spelled = function if isinstance(function, str) else getattr(function, "__name__", "")
    if spelled == "__get__":
        spelled = getattr(function.__self__, "__name__", "")  # type: ignore[union-attr]
    spelled = spelled.partition(".")[0]  # ATen's overloads are named like "relu.default"
    bare = spelled.strip("_").removeprefix("special_").removeprefix("linalg_")
    name = _ALIASES.get(bare, bare)
    in_place = bare in _IN_PLACE_OPERATORS or (spelled.endswith("_") and not spelled.endswith("__"))
    move = next((move for names, move in _MOVES if name in names), axes.broadcast)
    return Operation(
        name,
        step=Op.POOL if "pool" in name else Op.SOFTMAX if "softmax" in name else _STEPS.get(name, Op.PLAIN),
        move=axes.shuffled if in_place and name in TRANSPOSES else move,  # the old strides are gone
        is_ordinary=not in_place and name not in _NEEDS_A_CLOSER_LOOK,
        in_place=in_place,
        is_activation=name in OPTIONS or name == "topk",
        is_query=name in _QUERIES or name.startswith("is_"),
        is_reversed=bare == "rmatmul",
        runs_modules=function in _BACKWARD_FUNCTIONS or isinstance(function, HigherOrderOperator),
    )


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    """The tensors among `values`, and in the tuples and lists among them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple | list):
            found += tensors_in(value)
    return found
