"""A run's measurements by step, layer and quantity, in bounded memory."""

import math
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

TOTAL = ""
"""Stands for the whole model, in place of a layer's name."""

MAX_POINTS = 256

Measurement = Mapping[str, Mapping[str, float]]
"""By quantity, then by layer."""


class History:
    """A monitor's measurements over a run. The attribute `steps` lists the optimizer steps that are kept.

    It keeps at most 256: the newest, and others spread evenly from the first on. A `quantity` is one of the
    names that the monitor logs, such as "dead" or "trace".

    Example:
        >>> history = History()
        >>> history.append(0, {"dead": {"": 0.25, "encoder.0": 0.5}})
        >>> history.steps, history.series("dead"), history.series("dead", "encoder.0")
        ([0], tensor([0.2500]), tensor([0.5000]))
    """

    def __init__(self) -> None:
        self.steps: list[int] = []
        self._columns: dict[tuple[str, str], int] = {}
        self._rows: list[Tensor] = []
        # Of the `_count` measurements so far, every `_stride`-th is kept.
        self._stride = 1
        self._count = 0

    def append(self, step: int, measurement: Measurement) -> None:
        """Adds values by quantity and layer, with "" for the whole model. A repeated step is replaced."""
        values = {
            self._columns.setdefault((quantity, layer), len(self._columns)): value
            for quantity, by_layer in measurement.items()
            for layer, value in by_layer.items()
        }
        row = [values.get(column, math.nan) for column in range(len(self._columns))]
        if self.steps and step == self.steps[-1]:
            self._count -= 1
            del self.steps[-1], self._rows[-1]
        elif (self._count - 1) % self._stride:  # The last one was kept only because it was the newest.
            del self.steps[-1], self._rows[-1]
        if len(self.steps) >= MAX_POINTS:
            self.steps, self._rows, self._stride = self.steps[::2], self._rows[::2], 2 * self._stride
        self.steps.append(step)
        self._rows.append(torch.tensor(row, dtype=torch.float32, device="cpu"))
        self._count += 1

    def layers(self, quantity: str) -> list[str]:
        """The names of the layers for which `quantity` was ever measured."""
        return [layer for each, layer in self._columns if each == quantity and layer != TOTAL]

    def series(self, quantity: str, layer: str = TOTAL) -> Tensor:
        """A value for each of `steps`, by default the whole model's. NaN where the layer did not run."""
        if (quantity, layer) not in self._columns:
            known = self.layers(quantity) if quantity in self else sorted({each for each, _ in self._columns})
            raise KeyError(f"{quantity!r} was not measured for {layer or 'the model'!r}. There are {known}.")
        return self._table()[:, self._columns[quantity, layer]]

    def by_layer(self, quantity: str) -> Tensor:
        """Every layer's `series`, as a [layers, steps] tensor in the order of `layers(quantity)`."""
        return self._table().T[[self._columns[quantity, layer] for layer in self.layers(quantity)]]

    def __contains__(self, quantity: str) -> bool:
        return (quantity, TOTAL) in self._columns

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": list(self.steps),
            "columns": list(self._columns),
            "values": self._table(),
            "stride": self._stride,
            "count": self._count,
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        history = cls()
        history.steps, history._rows = list(state["steps"]), list(state["values"].cpu().clone())
        history._columns = {(quantity, layer): i for i, (quantity, layer) in enumerate(state["columns"])}
        history._stride, history._count = state["stride"], state["count"]
        return history

    def _table(self) -> Tensor:
        """[steps, columns]. A row from before some column was first measured is padded with NaN."""
        return pad_sequence(self._rows, True, math.nan) if self._rows else torch.empty(0, 0)
