"""`LayerHealth`: all that is known of one hidden layer."""

from typing import NamedTuple


class LayerHealth(NamedTuple):
    """One layer of a `Diagnosis`. A quantity is None where it does not apply, as saturation to a ReLU.

    The fields from `scale` to `firing` come from a sample of 256 rows, and those before them from all rows.
    """

    # Checkpoints store these fields by position, so a new one goes last and needs a default.
    name: str
    """That of the last module with weights before the activation."""
    activation: str
    """Such as "relu"."""
    neurons: int
    """The layer's width, or a convolution's channels."""
    rows: int
    """How many were measured. A row is one sample, or one sample at one position."""
    one_sided: float | None
    """The share of neurons whose pre-activation never changed sign."""
    dead: float
    """The share of neurons whose output was always zero."""
    dormant: float
    """The share of neurons whose mean absolute output is at most 0.025 times the layer's."""
    saturated: float | None
    """The share of a bounded activation's outputs that lie beyond 0.9, once scaled to [-1, 1]."""
    under_threshold: float
    """The share of neurons whose evidence is less than `threshold_fraction`."""
    evidence: float
    """A neuron's evidence on its weaker side as a share of the rows, on average over the neurons."""
    evidence_quantiles: tuple[float, float, float]
    """The 10%, 50% and 90% quantiles of that evidence over the neurons."""
    silent: float | None = None
    """The share of neurons whose output was never positive. Unlike `dead`, this suits GELU and its like."""
    can_center: bool = False
    """Whether `center_hyperplanes` can start the layer afresh."""
    scale: float | None = None
    """The standard deviation of a pre-activation from one sample to the next."""
    magnitude: float | None = None
    """The root mean square of the pre-activations, which also counts their offset."""
    effective_rank: float | None = None
    """How many directions the outputs span, as `EffectiveRank` measures it."""
    duplicate: float | None = None
    """The share of neurons whose pre-activation is a copy of another's, but for its bias."""
    firing: float | None = None
    """The share of outputs that are positive."""
    inputs: float | None = None
    """How many weights a neuron has. This and the next two are None unless one matrix computes the layer."""
    gain: float | None = None
    """The root mean square length of a neuron's weight vector: 0.58 by PyTorch's default, 1.41 by He's."""
    bias: float | None = None
    """The root mean square of the biases."""
    reads_data: bool = False
    """Whether no other activation and no embedding lies between the batch and this layer."""
    follows: tuple[str, ...] | None = None
    """The measured layers that feed it, less any that also leads to another of those."""
