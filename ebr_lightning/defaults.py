"""Default settings. `docs/method.md` gives the measurements behind them."""

# The paper's rule gives 0.01 at ten classes, which is too little to hold tanh nets at high learning rates.
THRESHOLD_FRACTION = 0.04

# The strengths of a layer of up to this many neurons. See `strength` for wider ones.
NARROW_NEURONS = 10
# Tanh, sigmoid and other activations whose own output is the evidence.
BOUNDED_STRENGTH = 0.2
# ReLU, GELU and the like.
UNBOUNDED_STRENGTH = 0.003

# Where centering puts pre-activations. Both choices keep a new network close to linear, however deep it is:
# tanh on its straight part, and ReLU open for five rows in six.
BOUNDED_SPREAD = 0.3
UNBOUNDED_MEAN = 1.0
UNBOUNDED_SPREAD = 1.0

# The longest optimizer step that `StepLimit` lets a neuron take, relative to the length of its weights.
STEP_LIMIT = 0.01


def strength(bounded: bool, neurons: int) -> float:
    """The strength of a layer for which the user gives none."""
    # The penalty is a sum over neurons, so a wide layer shares out what a narrow bounded one gets.
    ceiling = BOUNDED_STRENGTH * min(NARROW_NEURONS / neurons, 1)
    if bounded:
        return ceiling
    # A narrow ReLU layer loses signal with every row that a neuron shuts out. A wider one can afford to, and
    # at high learning rates a weak penalty there revives neurons without holding them.
    return min(UNBOUNDED_STRENGTH * max(neurons / NARROW_NEURONS, 1), ceiling)
