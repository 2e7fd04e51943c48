"""`LayerHealth`: all that is known of one hidden layer."""

from typing import NamedTuple


class LayerHealth(NamedTuple):
    """Means over a layer's neurons. None where a quantity does not apply, as saturation to a ReLU.

    From `scale` to `firing` they come from a sample of the rows. Format version 1 ends at the quantiles.
    """

    name: str
    activation: str
    neurons: int
    rows: int
    one_sided: float | None
    dead: float
    dormant: float
    saturated: float | None
    under_threshold: float
    evidence: float
    evidence_quantiles: tuple[float, float, float]
    """At 10%, 50% and 90% of the neurons."""
    silent: float | None = None
    """The share of neurons whose output was never positive. Unlike `dead`, this suits GELU and its like."""
    can_center: bool = False
    """Whether `center_hyperplanes` can start the layer afresh."""
    scale: float | None = None
    """The standard deviation of a pre-activation from one sample to the next."""
    magnitude: float | None = None
    """The root mean square of the pre-activations, which also counts their offset."""
    effective_rank: float | None = None
    """Of the outputs."""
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
