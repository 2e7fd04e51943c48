"""What counts as an activation, and the evidence that each one gives.

PyTorch's activation modules need no entry: they call the functions below.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ebr_kernels import EVIDENCE_KINDS, Activation, Squash
from ebr_lightning._core.checks import check_choice
from ebr_lightning.functional import EvidenceKind


class Kind(NamedTuple):
    """One call's activation. Unbounded ones have no usable negative side, so their evidence is `tanh(z)`."""

    name: str
    squash: Squash = EVIDENCE_KINDS["tanh"]
    bounded: bool = False
    fused: Activation | None = None
    in_place: bool = False

    @property
    def radial(self) -> bool:
        return self.squash.curve == "identity"


def register_activation(module_type: type[nn.Module], evidence: EvidenceKind | None = None) -> None:
    """Declares a module class to be one activation, whatever it calls inside.

    Args:
        module_type: The class. Its first argument holds the pre-activations.
        evidence: None for an unbounded activation, else the bounded curve that it resembles. With "radial",
            the module is a layer of radial basis units and its output is the evidence.
    """
    check_choice("evidence", evidence, [None, *EVIDENCE_KINDS])
    _MODULES[module_type] = Kind(
        module_type.__name__, EVIDENCE_KINDS[evidence or "tanh"], evidence is not None
    )


def kind_of_module(module: nn.Module) -> Kind | None:
    """The activation that this module is as a whole, if it is a registered one or Hugging Face's."""
    cls = type(module)
    for base in cls.__mro__:
        if base in _MODULES:
            return _MODULES[base]._replace(in_place=getattr(module, "inplace", False))
    if cls.__module__ == "transformers.activations" and cls.__name__ != "LinearActivation":
        return _HUGGING_FACE.get(cls.__name__, Kind(cls.__name__))
    return None


def _fusable(name: Any, bounded: bool = False) -> Kind:
    return Kind(name, Activation(name).squash, bounded, Activation(name))


def _always(kind: Kind) -> Callable[..., Kind]:
    return lambda *args, **kwargs: kind


def _maybe_in_place(kind: Kind, position: int = 1) -> Callable[..., Kind]:
    in_place = kind._replace(in_place=True)

    def describe(*args: Any, inplace: bool = False, **kwargs: Any) -> Kind:
        return in_place if inplace or (len(args) > position and args[position]) else kind

    return describe


def _leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Kind:
    return Kind("leaky_relu", fused=Activation("leaky_relu", negative_slope), in_place=inplace)


def _gelu(input: Tensor, approximate: str = "none") -> Kind:
    return _GELU_TANH if approximate == "tanh" else _GELU


def _hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Kind:
    if (min_val, max_val) == (0, 6):  # how nn.ReLU6 runs; its hyperplane is at 0, not at 3
        return Kind("relu6", in_place=inplace)
    return Kind(
        "hardtanh", Squash("clamp", 2 / (max_val - min_val), (max_val + min_val) / 2), True, None, inplace
    )


_TANH, _SIGMOID = _fusable("tanh", bounded=True), _fusable("sigmoid", bounded=True)
_RELU, _SILU, _GELU, _GELU_TANH = map(_fusable, ("relu", "silu", "gelu", "gelu_tanh"))

FUNCTIONS: dict[Callable[..., Any], Callable[..., Kind]] = {
    **dict.fromkeys([torch.tanh, Tensor.tanh], _always(_TANH)),
    **dict.fromkeys([torch.tanh_, Tensor.tanh_], _always(_TANH._replace(in_place=True))),
    **dict.fromkeys([torch.sigmoid, Tensor.sigmoid, torch.special.expit], _always(_SIGMOID)),
    **dict.fromkeys([torch.sigmoid_, Tensor.sigmoid_], _always(_SIGMOID._replace(in_place=True))),
    **dict.fromkeys([torch.relu, Tensor.relu], _always(_RELU)),
    **dict.fromkeys([torch.relu_, Tensor.relu_], _always(_RELU._replace(in_place=True))),
    **dict.fromkeys([torch.prelu, Tensor.prelu], _always(Kind("prelu"))),
    F.relu: _maybe_in_place(_RELU),
    F.silu: _maybe_in_place(_SILU),
    F.gelu: _gelu,
    F.leaky_relu: _leaky_relu,
    F.leaky_relu_: lambda *args, **kwargs: _leaky_relu(*args, **kwargs)._replace(in_place=True),
    F.hardtanh: _hardtanh,
    F.hardtanh_: lambda *args, **kwargs: _hardtanh(*args, **kwargs)._replace(in_place=True),
    F.hardsigmoid: _maybe_in_place(Kind("hardsigmoid", Squash("clamp", 1 / 3), bounded=True)),
    F.softsign: _always(Kind("softsign", EVIDENCE_KINDS["softsign"], bounded=True)),
    F.softplus: _always(Kind("softplus")),
    F.relu6: _maybe_in_place(Kind("relu6")),
    F.mish: _maybe_in_place(Kind("mish")),
    F.hardswish: _maybe_in_place(Kind("hardswish")),
    F.selu: _maybe_in_place(Kind("selu")),
    F.elu: _maybe_in_place(Kind("elu"), position=2),
    F.celu: _maybe_in_place(Kind("celu"), position=2),
    F.rrelu: _maybe_in_place(Kind("rrelu"), position=4),
    torch.selu: _always(Kind("selu")),
    torch.celu: _always(Kind("celu")),
    F.selu_: _always(Kind("selu", in_place=True)),
    F.celu_: _always(Kind("celu", in_place=True)),
    F.elu_: _always(Kind("elu", in_place=True)),
}

UNREACHABLE: dict[type | tuple[type, ...], str] = {
    (nn.RNNBase, nn.RNNCellBase, nn.GLU): "its activations are inside one fused PyTorch op",
    torch.jit.ScriptModule: "TorchScript hides what it runs",
    (nn.Threshold, nn.Hardshrink, nn.Softshrink, nn.Tanhshrink, nn.LogSigmoid): "see register_activation",
}

_MODULES: dict[type, Kind] = {}

_HUGGING_FACE = {
    "GELUActivation": _GELU,
    "SiLUActivation": _SILU,
    **dict.fromkeys(
        ["GELUTanh", "PytorchGELUTanh", "NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation"],
        _GELU_TANH,
    ),
}
