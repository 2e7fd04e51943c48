"""What counts as an activation, and the evidence that each one gives.

Functions go by name, so `F.relu`, `torch.relu_` and `x.relu()` are one entry. PyTorch's activation modules
need none, as they call these functions.
"""

import functools
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from ebr_kernels import EVIDENCE_KINDS, Activation, Squash
from ebr_lightning._core.checks import check_choice

EvidenceKind = Literal["tanh", "sigmoid", "softsign", "hardtanh", "radial"]


class Kind(NamedTuple):
    """One call's activation. Unbounded ones have no usable negative side, so their evidence is `tanh(z)`."""

    name: str
    squash: Squash = EVIDENCE_KINDS["tanh"]
    bounded: bool = False
    fused: Activation | None = None
    """What the kernels call it, if they can compute it."""
    in_place: bool = False

    @property
    def radial(self) -> bool:
        return self.squash.curve == "identity"

    @property
    def gives_evidence(self) -> bool:
        """Whether its output alone gives the evidence and its derivative, as a tanh's does."""
        return self.fused is not None and self.fused.saves_output

    @property
    def may_gate(self) -> bool:
        """Whether models use it to make a factor or a scale, and not only features."""
        return self.bounded or self.name in ("softplus", "relu6", "topk")


# Each function's options with their defaults, in order. `inplace` follows them where it is taken.
OPTIONS: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("tanh", "sigmoid", "softsign", "hardsigmoid", "prelu")},
    **{name: {} for name in ("relu", "relu6", "silu", "mish", "hardswish", "selu")},
    "leaky_relu": {"negative_slope": 0.01},
    "elu": {"alpha": 1.0},
    "celu": {"alpha": 1.0},
    "gelu": {"approximate": "none"},
    "softplus": {"beta": 1.0, "threshold": 20.0},
    "hardtanh": {"min_val": -1.0, "max_val": 1.0},
    "rrelu": {"lower": 1 / 8, "upper": 1 / 3, "training": False},
}
_BOUNDED = ("tanh", "sigmoid", "softsign", "hardtanh", "hardsigmoid")

# Nonlinear functions that are no known activation. A layer that ends in one is left out by name.
STEPS = {
    *("sign", "sgn", "round", "floor", "ceil", "heaviside"),
    *("gt", "ge", "lt", "le", "eq", "greater", "less", "greater_equal", "less_equal"),
}
UNKNOWN = STEPS | {
    *("sin", "cos", "tan", "asin", "acos", "atan", "arctan", "sinh", "cosh", "asinh", "sinc", "erf", "erfc"),
    *("exp", "expm1", "exp2", "log", "log1p", "logaddexp", "pow", "square", "sqrt", "abs", "bernoulli"),
    *("clamp", "clip", "clamp_min", "clamp_max", "maximum", "minimum", "fmax", "fmin", "topk", "glu"),
    *("threshold", "hardshrink", "softshrink", "tanhshrink", "log_sigmoid", "ndtr"),
}

UNREACHABLE: dict[type | tuple[type, ...], str] = {
    (nn.RNNBase, nn.RNNCellBase, nn.GLU): "its activations are inside one fused PyTorch op",
    torch.jit.ScriptModule: "TorchScript hides what it runs",
    (nn.Threshold, nn.Hardshrink, nn.Softshrink, nn.Tanhshrink, nn.LogSigmoid): (
        "it is no known activation: see register_activation"
    ),
}

_REGISTERED: dict[type, Kind] = {}


def register_activation(module_type: type[nn.Module], evidence: EvidenceKind | None = None) -> None:
    """Declares a module class to be one activation, whatever it calls inside.

    Args:
        module_type: The class. Its first argument holds the pre-activations. If it returns a sine or a
            cosine, as in `sin(30 * z)`, its output is the evidence.
        evidence: None for an unbounded activation, else the bounded curve that it resembles. With "radial",
            the module is a layer of radial basis units and its output is the evidence.
    """
    if not (isinstance(module_type, type) and issubclass(module_type, nn.Module)):
        raise TypeError(
            f"register_activation takes a subclass of nn.Module, not {module_type!r}. Wrap a function, or an "
            "autograd.Function, in a module of its own."
        )
    check_choice("evidence", evidence, [None, *EVIDENCE_KINDS])
    squash = EVIDENCE_KINDS[evidence or "tanh"]
    _REGISTERED[module_type] = Kind(module_type.__name__, squash, bounded=evidence is not None)


def kind_of_module(module: nn.Module) -> Kind | None:
    """The activation that this module is as a whole, if it is a registered one or Hugging Face's."""
    cls = type(module)
    for base in cls.__mro__:
        if base in _REGISTERED:
            return _REGISTERED[base]._replace(in_place=getattr(module, "inplace", False))
    if cls.__module__ == "transformers.activations" and cls.__name__ != "LinearActivation":
        return _HUGGING_FACE.get(cls.__name__, Kind(cls.__name__))
    return _HUGGING_FACE.get(cls.__name__) if cls.__module__.startswith("transformers.") else None


@functools.lru_cache(maxsize=256)
def kind_of_call(name: str, in_place: bool, *args: Any, **kwargs: Any) -> Kind:
    """For a function in `OPTIONS`, given all its arguments but the input."""
    options = OPTIONS[name] | dict(zip([*OPTIONS[name], "inplace"], args, strict=False)) | kwargs
    in_place = in_place or bool(options.get("inplace"))
    values = [options[option] for option in OPTIONS[name]]
    match name, values:
        case "hardtanh", [0, 6]:  # how nn.ReLU6 runs; its hyperplane is at 0, not at 3
            name, values = "relu6", []
        case "hardtanh", [low, high] if (low, high) != (-1, 1):
            return Kind(name, Squash("clamp", 2 / (high - low), (high + low) / 2), True, None, in_place)
        case "gelu", [approximate]:
            name, values = "gelu_tanh" if approximate == "tanh" else "gelu", []
        case ("prelu" | "rrelu", _) | ("softplus", _) if values[1:] != [20]:
            return Kind(name, in_place=in_place)
    fused = Activation(name, float(values[0]) if values and name != "hardtanh" else 0.0)  # type: ignore[arg-type]
    return Kind(name, fused.squash, name in _BOUNDED, fused, in_place)


_HUGGING_FACE = {
    "GELUActivation": kind_of_call("gelu", False),
    "BloomGelu": kind_of_call("gelu", False, "tanh"),
    "SiLUActivation": kind_of_call("silu", False),
    **dict.fromkeys(
        ["GELUTanh", "PytorchGELUTanh", "NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation"],
        kind_of_call("gelu", False, "tanh"),
    ),
}
