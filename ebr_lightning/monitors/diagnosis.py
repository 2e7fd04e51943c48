"""The health of every hidden layer at one moment, as numbers, as a table and as a sentence."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

HEADINGS = {
    "one_sided": "one-sided",
    "dead": "dead",
    "dormant": "dormant",
    "saturated": "saturated",
    "under_threshold": "under threshold",
    "evidence": "evidence",
}

# A fault is named beyond the first share in the whole model, or the second in one layer. Rules of thumb.
_FAULTS = {
    "one_sided": (0.1, 0.5, "neurons are one-sided, with all the data on one side of their hyperplane"),
    "saturated": (0.25, 0.9, "bounded outputs are saturated, and so pass little gradient"),
    "under_threshold": (0.5, 0.9, "neurons have less evidence than the threshold on one side"),
    "dormant": (0.25, 0.5, "neurons are dormant, with almost no output"),
}


class LayerHealth(NamedTuple):
    """Means over a layer's neurons. None where a quantity does not apply, as saturation to a ReLU."""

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


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Prints as a table with a verdict.

    Args:
        layers: In the order that they ran.
        threshold_fraction: The evidence that `under_threshold` is judged by.
        unseen: The modules that could not be watched, each with the reason.
    """

    layers: list[LayerHealth]
    threshold_fraction: float
    unseen: dict[str, str]

    def total(self, quantity: str) -> float | None:
        """The mean over all neurons that `quantity`, a field of `LayerHealth`, applies to."""
        layers = self._having(quantity)
        neurons = sum(layer.neurons for layer in layers)
        return sum(getattr(layer, quantity) * layer.neurons for layer in layers) / neurons if layers else None

    @property
    def verdict(self) -> str:
        """The gravest fault, in a sentence."""
        for layer in self.layers:
            if math.isnan(layer.evidence):
                return (
                    f"Layer {layer.name} is the first with NaN pre-activations: check its weights and inputs."
                )
        for layer in self.layers:
            if layer.dead == 1:
                return (
                    f"Layer {layer.name} is dead: it outputs only zeros, so no signal or gradient passes it."
                )
        findings = [(1.0, "Nothing stands out: few neurons are one-sided, saturated or dormant.")]
        for quantity, (model_limit, layer_limit, fault) in _FAULTS.items():
            if (share := self.total(quantity)) is None:
                continue
            worst = max(self._having(quantity), key=lambda layer: getattr(layer, quantity))
            worst_share = getattr(worst, quantity)
            sentence = f"{share:.1%} of {fault}; the worst layer is {worst.name}, at {worst_share:.0%}."
            findings.append((max(share / model_limit, worst_share / layer_limit), sentence))
        return max(findings, key=lambda finding: finding[0])[1]

    def table(self) -> list[list[str]]:
        """The headings, a row for each layer, and the totals."""
        rows = [["layer", "activation", "neurons", "rows", *HEADINGS.values()]]
        for layer in self.layers:
            values = [shown(quantity, getattr(layer, quantity)) for quantity in HEADINGS]
            rows.append([layer.name, layer.activation, f"{layer.neurons:,}", f"{layer.rows:,}", *values])
        totals = [shown(quantity, self.total(quantity)) for quantity in HEADINGS]
        return [*rows, ["all", "", f"{sum(layer.neurons for layer in self.layers):,}", "", *totals]]

    def __repr__(self) -> str:
        rows = [[_printable(cell) for cell in row] for row in self.table()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([*map(str.ljust, row[:2], widths), *map(str.rjust, row[2:], widths[2:])])
            for row in rows
        ]
        return "\n".join([*lines, "", *map(_printable, [*self.omissions(), self.verdict])])

    def omissions(self, names: Iterable[str] | None = None) -> list[str]:
        return [f"Not measured: {name}, as {self.unseen[name]}." for name in names or self.unseen]

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"layers": [tuple(layer) for layer in self.layers]}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        return cls(**{**state, "layers": [LayerHealth(*layer) for layer in state["layers"]]})

    def _having(self, quantity: str) -> list[LayerHealth]:
        return [layer for layer in self.layers if getattr(layer, quantity) is not None]


def shown(quantity: str, value: float | None) -> str:
    if value is None:
        return "-"
    if math.isnan(value):
        return "NaN"
    return f"{value:.4f}" if quantity == "evidence" else f"{value:.1%}"


def _printable(text: str) -> str:
    """A name must not break a line, or send the terminal an escape sequence."""
    return text if text.isprintable() else repr(text)[1:-1]
