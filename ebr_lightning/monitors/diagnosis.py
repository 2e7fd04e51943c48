"""The health of every hidden layer at one moment, as numbers, as a table and as findings."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from ebr_lightning._core.text import in_columns, printable
from ebr_lightning.monitors.findings import Finding, findings_in
from ebr_lightning.monitors.layer import LayerHealth

SHARES = {
    "one_sided": "one-sided",
    "dead": "dead",
    "dormant": "dormant",
    "saturated": "saturated",
    "under_threshold": "under threshold",
}
HEADINGS = SHARES | {"evidence": "evidence", "scale": "scale", "effective_rank": "rank"}


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The result of `diagnose`, or of a `HealthMonitor`'s measurement. It prints as a table and findings.

    Args:
        layers: The hidden layers, in the order that they ran.
        threshold_fraction: The evidence, as a share of the rows, that `under_threshold` is judged by.
        unseen: The names of the layers that could not be measured, each with the reason.
        loss: The loss of the measured training batch, if a monitor saw it.
    """

    layers: list[LayerHealth]
    threshold_fraction: float
    unseen: dict[str, str]
    loss: float | None = None

    def total(self, quantity: str) -> float | None:
        """The mean over all neurons that `quantity`, a field of `LayerHealth`, applies to."""
        layers = [layer for layer in self.layers if getattr(layer, quantity) is not None]
        neurons = sum(layer.neurons for layer in layers)
        return sum(getattr(layer, quantity) * layer.neurons for layer in layers) / neurons if layers else None

    @property
    def findings(self) -> list[Finding]:
        """What is wrong, in the order of the layers. Empty for a healthy model."""
        return findings_in(self.layers)

    @property
    def verdict(self) -> str:
        """The findings, in a sentence each."""
        return " ".join(finding.summary for finding in self.findings) or "Nothing stands out."

    def table(self) -> list[list[str]]:
        """The headings, a row for each layer, and the totals."""
        rows = [["layer", "activation", "neurons", "rows", *HEADINGS.values()]]
        for layer in self.layers:
            values = [shown(quantity, getattr(layer, quantity)) for quantity in HEADINGS]
            rows.append([layer.name, layer.activation, f"{layer.neurons:,}", f"{layer.rows:,}", *values])
        totals = [shown(quantity, self.total(quantity)) for quantity in HEADINGS]
        return [*rows, ["all", "", f"{sum(layer.neurons for layer in self.layers):,}", "", *totals]]

    def __repr__(self) -> str:
        advice = [line for finding in self.findings for line in finding.lines()] or [self.verdict]
        return "\n".join([in_columns(self.table(), 2), "", *map(printable, [*self.omissions(), *advice])])

    def omissions(self, names: Iterable[str] | None = None) -> list[str]:
        """A sentence for each of `names` that says why it was not measured. By default, for all `unseen`."""
        return [f"Not measured: {name}, as {self.unseen[name]}." for name in names or self.unseen]

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"layers": [tuple(layer) for layer in self.layers]}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        return cls(**{**state, "layers": [LayerHealth(*layer) for layer in state["layers"]]})


def shown(quantity: str, value: float | None) -> str:
    """A value as the table and the report print it."""
    if value is None:
        return "-"
    if math.isnan(value):
        return "NaN"
    return format(value, ".1%" if quantity in SHARES else ".4f" if quantity == "evidence" else ".3g")
