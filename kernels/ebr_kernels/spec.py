"""Plain descriptions of what to compute, shared by all back ends."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

Backend = Literal["auto", "numba", "triton", "torch"]
Mode = Literal["softmin", "min"]
ActivationName = Literal[
    "tanh", "sigmoid", "relu", "leaky_relu", "gelu", "gelu_tanh", "silu", "elu", "celu", "selu", "mish",
    "hardswish", "relu6", "softplus", "softsign", "hardtanh", "hardsigmoid",
]  # fmt: skip


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which tensors of `dtype` are computed and summed."""
    return dtype if dtype == torch.float64 else torch.float32


class Squash(NamedTuple):
    """How a pre-activation becomes evidence: `curve((z - center) * gain)`.

    The penalty's kernels take a center only with "clamp". `neuron_statistics` takes one with any curve.
    """

    curve: Literal["tanh", "softsign", "clamp", "identity"] = "tanh"
    gain: float = 1.0
    center: float = 0.0


EVIDENCE_KINDS = {
    "tanh": Squash(),
    "sigmoid": Squash(gain=0.5),
    "softsign": Squash("softsign"),
    "hardtanh": Squash("clamp"),
    # A radial unit has no hyperplane: its output, in [0, 1], is the evidence.
    "radial": Squash("identity"),
}

_BOUNDED = {name: EVIDENCE_KINDS[name] for name in ("sigmoid", "softsign", "hardtanh")}
_BOUNDED["hardsigmoid"] = Squash("clamp", 1 / 3)


class Activation(NamedTuple):
    """An activation that the kernels can compute in the same pass as the evidence."""

    name: ActivationName
    parameter: float = 0.0
    """The slope of leaky_relu, the alpha of elu and celu, or the beta of softplus."""

    @property
    def squash(self) -> Squash:
        """A bounded activation is its own evidence, scaled to [-1, 1]. The others use tanh."""
        return _BOUNDED.get(self.name, EVIDENCE_KINDS["tanh"])

    @property
    def saves_output(self) -> bool:
        """Whether the output alone gives both the evidence and the derivative."""
        return self.name in ("tanh", "sigmoid")


class Job(NamedTuple):
    """One pass over a tensor, which sums its evidence and, if `activation` is given, computes that too."""

    neuron_dim: int
    squash: Squash
    activation: Activation | None = None

    @property
    def saves_output(self) -> bool:
        return self.activation is not None and self.activation.saves_output

    @property
    def activation_name(self) -> str:
        return "none" if self.activation is None else self.activation.name

    def broadcast(self, mask: Tensor | None) -> Tensor | None:
        """Gives a mask of rows an axis of size 1 for the neurons, so that it broadcasts over them."""
        return None if mask is None else mask.unsqueeze(self.neuron_dim)


class Rule(NamedTuple):
    """What is asked of one neuron.

    The evidence required on each side is `threshold + threshold_fraction * rows`. Without `two_sided`, only
    the positive side needs it, as for a radial unit.
    """

    strength: float
    threshold: float
    threshold_fraction: float
    softmin: bool
    revive: bool
    two_sided: bool
