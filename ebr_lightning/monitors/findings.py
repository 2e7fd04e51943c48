"""Reads the layers' health as faults, each with its likely cause and a cure.

Sparse, partly dead and saturated layers are common in networks that work well, so a fault is named only
where the signal is lost. `benchmarks.experiments.findings` checks the limits.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ebr_lightning.monitors import cures
from ebr_lightning.monitors.columns import Columns
from ebr_lightning.monitors.cures import Cure
from ebr_lightning.monitors.layer import LayerHealth

Fault = Literal[
    "nan", "unscaled_inputs", "duplicate", "exploding", "dead", "one_sided", "saturated", "vanishing",
    "collapsed_rank",
]  # fmt: skip

# A layer of which this share is silent or saturated passes nearly nothing.
_BLOCKED = 0.95


class Finding(NamedTuple):
    """One fault of a model, and what to do about it. Its consequences in later layers are not listed."""

    fault: Fault
    """The kind of fault, such as "dead" or "exploding"."""
    layers: tuple[str, ...]
    """The names of the layers that it affects, from the one where it starts."""
    summary: str
    """What was seen, in a sentence."""
    cause: str
    """What most likely brought it about."""
    change: str
    """What to do, in words."""
    code: str | None
    """The change as Python, if it has that form. It uses `model`, its inputs `x`, the Trainer's `callbacks`
    and `diagnosis`."""

    def lines(self) -> list[str]:
        """The finding as `diagnose` prints it."""
        code = [f"      {line}" for line in (self.code or "").splitlines()]
        return [self.summary, f"  Likely cause: {self.cause}", f"  Change: {self.change}", *code]


class _Suspect(NamedTuple):
    """What one rule found. It becomes a `Finding` unless an earlier fault explains it."""

    fault: Fault
    places: np.ndarray
    """The indices of the affected layers, in order."""
    summary: str
    cause: str
    cure: Cure


def findings_in(layers: Sequence[LayerHealth]) -> list[Finding]:
    c = Columns(layers)
    suspects = [suspect for rule in _RULES for suspect in rule(c)] if layers else []
    findings, is_explained = [], np.zeros(len(layers), dtype=bool)
    # The sort is stable, so of two faults that start at one layer, the earlier rule gives the cause.
    for fault, places, summary, cause, cure in sorted(suspects, key=lambda suspect: suspect.places[0]):
        if not is_explained[places[0]]:
            findings.append(Finding(fault, tuple(layers[at].name for at in places), summary, cause, *cure))
        # A fault explains all that goes wrong between the layers that it affects, and just after them.
        is_between = c.reaches[places[0]] & c.reaches[:, places].any(1)
        is_explained |= is_between | [is_between[parents].any() for parents in c.parents]
    return findings


def _nan(c: Columns) -> Iterator[_Suspect]:
    for places, first in c.where(np.isnan(c.evidence)):
        summary = f"Pre-activations are NaN from layer {first.name}."
        if first.gain == math.inf:
            cause = "Its weights hold NaN or infinity, as after a step that diverged."
            yield _Suspect("nan", places, summary, cause, cures.ROLL_BACK)
        elif first.reads_data and first.gain is not None:
            yield _Suspect("nan", places, summary, "Its inputs hold NaN or infinity.", cures.FILL_IN)
        else:
            cause = "The data or the weights before it hold NaN, or an operation there has left its domain."
            yield _Suspect("nan", places, summary, cause, cures.FIND_NAN)


def _unscaled_inputs(c: Columns) -> Iterator[_Suspect]:
    """If a first layer's weights are of a usual size, an odd size of their output is due to the data."""
    for places, first in c.where(c.is_first & (c.reads_data == 1) & (c.gain > 0.05) & (c.gain < 3)):
        at = places[0]
        size, spread = (c.magnitude[at] - (first.bias or 0)) / c.gain[at], c.scale[at] / c.gain[at]
        if size == math.inf:
            summary, cause = (
                f"Layer {first.name} computes infinities.",
                "Its inputs are infinite, or overflow it.",
            )
            yield _Suspect("unscaled_inputs", places, summary, cause, cures.MAKE_FINITE)
        elif size > 15 or (spread < 2e-3 and c.has_rows[at]):
            amount = f"are about {size:.3g} in size" if size > 15 else f"vary by only about {spread:.2g}"
            summary = f"The inputs of layer {first.name} {amount}, where 1 is usual."
            yield _Suspect(
                "unscaled_inputs", places, summary, "The data is not normalised.", cures.STANDARDISE
            )


def _duplicate(c: Columns) -> Iterator[_Suspect]:
    for places, first in c.where((c.duplicate > 0.4) & c.has_rows):
        summary = f"{first.duplicate:.0%} of the neurons of layer {first.name} are copies of others."
        cause = (
            "Their weights were set to a constant, or copied. Copies that get equal gradients stay copies."
        )
        yield _Suspect("duplicate", places, summary, cause, cures.restart(c, places[0]))


def _exploding(c: Columns) -> Iterator[_Suspect]:
    # Large weights on normalised inputs, as in T5, give large values that do not grow with depth. So a
    # layer counts only if its values exceed what its own weights explain.
    is_huge = c.magnitude > np.maximum(50, 6 * np.nan_to_num(c.gain, nan=50, posinf=0))
    for places, first in c.where(c.with_lead_up(is_huge, c.magnitude > 5)):
        peak, cure = places[c.magnitude[places].argmax()], cures.restart_drift(c, places[0])
        summary = f"The signal explodes from layer {first.name} on, to a size of {c.magnitude[peak]:.3g}."
        is_on_path = c.reaches[places[0]] | c.reaches[:, places[0]]
        if (silent := (c.silent >= _BLOCKED) & c.has_rows & is_on_path).any():
            summary = f"Layer {c.layers[int(silent.argmax())].name} is dead. {summary}"
            cause = (
                "The learning rate is too high: its steps blew the weights up and threw neurons off the data."
            )
            cure = cure._replace(change=f"Lower the learning rate. {cure.change}")
            yield _Suspect("dead", places, summary, cause, cure)
        elif (first.gain or 0) > 2:
            cause = f"{_weights_of(first)} They started too large, or the learning rate is too high."
            yield _Suspect("exploding", places, summary, cause, cure)
        else:
            cause = "Each layer or residual branch adds to the signal, and no normalisation takes it back."
            yield _Suspect("exploding", places, summary, cause, cure)


def _dead(c: Columns) -> Iterator[_Suspect]:
    silent = np.fmax(c.silent, np.where(c.dormant >= 0.9, c.dormant, c.dead))
    # A neuron that has not fired yet may just fire rarely, above all in a wide layer. So a layer is judged
    # only if its other neurons have fired often, on average.
    is_sparse = c.firing * c.rows < np.where(c.neurons >= 512, 50, 8) * (1 - silent)
    silent = np.where(is_sparse | ~c.has_rows | (c.magnitude == 0), 0, silent)
    limit = np.where(c.overall(silent) > 0.6, 0.5, 0.8)
    for places, first in c.where(silent >= limit):
        summary = f"{silent[places[0]]:.0%} of the neurons of layer {first.name} are dead or dormant."
        cause = _offset_cause(first)
        cure = cures.restart(c, places[0]) if (silent[places] >= _BLOCKED).any() else cures.PENALTY
        yield _Suspect("dead", places, summary, cause, cure)


def _one_sided(c: Columns) -> Iterator[_Suspect]:
    # A ReLU that is always on, as after a residual branch that starts at zero, does harm only if most are.
    is_harmful = (c.saturated > 0.5) | (c.overall(c.one_sided - c.silent) > 0.8)
    for places, first in c.where((c.one_sided >= 0.9) & is_harmful & c.has_rows):
        summary = f"{first.one_sided:.0%} of the neurons of layer {first.name} have all the data on one side."
        yield _Suspect("one_sided", places, summary, _offset_cause(first), cures.restart(c, places[0]))


def _saturated(c: Columns) -> Iterator[_Suspect]:
    is_saturated = (c.saturated >= _BLOCKED) | ((c.saturated > 0.7) & (c.gain > 5))
    for places, first in c.where(is_saturated & c.has_rows):
        summary = f"{first.saturated:.0%} of the outputs of layer {first.name} are saturated."
        cause = _weights_of(first) if (first.gain or 0) > 2 else "What feeds it is too large."
        yield _Suspect("saturated", places, summary, cause, cures.restart(c, places[0]))


def _vanishing(c: Columns) -> Iterator[_Suspect]:
    start = c.so_far(np.where(c.is_first, np.minimum(c.scale, 1), 1), np.minimum)
    is_tiny = (c.scale < np.fmax(1e-5, 1e-3 * start)) & c.has_rows
    # If a later layer has a signal that no other branch gave it, a skip connection or a normalisation has
    # brought it back.
    is_lost = is_tiny.copy()
    for at, parents in reversed(list(enumerate(c.parents))):
        if not is_lost[at] and is_tiny[parents].all():
            is_lost[parents] = False
    is_fading = (c.scale < start / 2) & ~((c.silent >= _BLOCKED) | (c.saturated >= _BLOCKED))
    for places, first in c.where(c.with_lead_up(is_lost, is_fading)):
        summary = f"The signal vanishes from layer {first.name} on, to a scale of {c.scale[places[-1]]:.2g}."
        cause = f"Each layer passes on only a part of its input. {_weights_of(first)}".strip()
        yield _Suspect("vanishing", places, summary, cause, cures.restart_drift(c, places[0]))


def _low_rank(c: Columns) -> Iterator[_Suspect]:
    # A layer is offered the rank of those that feed it, and a first one the number of its inputs.
    rank, offered = c.effective_rank, np.where(c.is_first, c.inputs, c.of_parents(c.effective_rank))
    # Training gradually narrows the last layers to the few directions that the task needs. So only an abrupt
    # or a total collapse counts, and never one in a last layer.
    is_abrupt = (rank < 4) & (offered > 5 * rank) & (c.scale > c.magnitude / 4)
    best = c.of_parents(c.so_far(rank, np.fmax))
    is_total = (rank < 1.5) & (best > 5 * rank)
    is_judged = (c.neurons >= 16) & c.has_rows & (c.reaches.sum(1) > 1)
    is_low = (is_abrupt | is_total) & is_judged
    for places, first in c.where(c.with_lead_up(is_low, rank < best / 2)):
        summary = f"The effective rank collapses from layer {first.name} on, to {rank[places].min():.1f}."
        cause = "Its weights are of low rank, or many layers have drawn all samples into one direction."
        yield _Suspect("collapsed_rank", places, summary, cause, cures.restart_drift(c, places[0]))


def _weights_of(layer: LayerHealth) -> str:
    if layer.gain is None:
        return ""
    return f"Its weights are {layer.gain / 2**0.5:.2g} times the size that He initialisation gives."


def _offset_cause(layer: LayerHealth) -> str:
    if layer.bias and layer.magnitude and layer.bias > layer.magnitude / 2:
        return f"Its biases, of about {layer.bias:.2g}, outweigh its inputs."
    return "Training has pushed its hyperplanes off the data, as a high learning rate or shifting data does."


# Causes come before their symptoms: see `findings_in`.
_RULES = [
    _nan,
    _unscaled_inputs,
    _duplicate,
    _exploding,
    _dead,
    _one_sided,
    _saturated,
    _vanishing,
    _low_rank,
]
