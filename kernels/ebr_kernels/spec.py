"""Plain descriptions of what to compute, shared by both backends."""

from typing import Literal, NamedTuple

from torch import Tensor

Backend = Literal["auto", "triton", "torch"]
Mode = Literal["softmin", "min"]

SOFTMIN_SHARPNESS = 0.95
"""The paper's softmin weighs each slack `v` by `exp(-SOFTMIN_SHARPNESS * v / threshold)`."""


class Squash(NamedTuple):
    """How a pre-activation becomes evidence: `curve((z - center) * gain)`. Only "clamp" takes a center."""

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


class Activation(NamedTuple):
    """An activation that the kernels can compute in the same pass as the evidence."""

    name: Literal["tanh", "sigmoid", "relu", "leaky_relu", "gelu", "gelu_tanh", "silu"]
    negative_slope: float = 0.0

    @property
    def squash(self) -> Squash:
        return EVIDENCE_KINDS["sigmoid" if self.name == "sigmoid" else "tanh"]

    @property
    def saves_output(self) -> bool:
        """Whether the output alone gives both the evidence and the derivative."""
        return self.name in ("tanh", "sigmoid")


class Job(NamedTuple):
    """One pass over a tensor, with or without its activation."""

    neuron_dim: int
    squash: Squash
    activation: Activation | None = None

    @property
    def saves_output(self) -> bool:
        return self.activation is not None and self.activation.saves_output


class Rule(NamedTuple):
    """What is asked of one neuron.

    The evidence required on each side is `threshold + threshold_fraction * rows`.
    """

    strength: float
    threshold: float
    threshold_fraction: float
    softmin: bool
    revive: bool
    two_sided: bool


class Rules(NamedTuple):
    """The rules of all neurons. The flags spare the twin the steps that no neuron needs."""

    table: Tensor
    """A row a field of `Rule`, and a column a neuron."""
    has_hard_min: bool
    has_one_sided: bool
