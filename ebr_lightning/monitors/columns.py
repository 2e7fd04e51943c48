"""The layers' health as arrays, with the wiring that says which layer can affect which."""

from collections.abc import Iterator, Sequence

import numpy as np

from ebr_lightning.monitors.layer import LayerHealth

# Fewer rows than this cannot show that a neuron never fires, or that a signal does not vary.
ENOUGH_ROWS = 16


class Columns:
    """Each field of `LayerHealth` as an array over the layers. NaN stands for None, and fails every test."""

    def __init__(self, layers: Sequence[LayerHealth]) -> None:
        self.layers, self.has_rows = layers, np.array([layer.rows >= ENOUGH_ROWS for layer in layers])
        self.parents: list[list[int]] = []
        """For each layer, those that feed it."""
        self.reaches = np.eye(len(layers), dtype=bool)
        """`reaches[i, j]` says whether layer j is layer i, or comes after it on some path."""
        places: dict[str, int] = {}
        for at, layer in enumerate(layers):
            # A diagnosis from release 0.1.0 has no wiring, and is read as a chain.
            follows = [each.name for each in layers[at - 1 : at]] if layer.follows is None else layer.follows
            self.parents.append([places[name] for name in follows if name in places])
            self.reaches[:, at] |= self.reaches[:, self.parents[at]].any(1)
            places[layer.name] = at
        self.is_first = np.array([not parents for parents in self.parents])

    def __getattr__(self, field: str) -> np.ndarray:
        setattr(self, field, np.array([getattr(layer, field) for layer in self.layers], dtype=float))
        return getattr(self, field)

    def overall(self, shares: np.ndarray) -> np.ndarray:
        """For each layer, the share of all neurons on the paths through it."""
        counts = np.stack([np.nan_to_num(shares) * self.neurons, self.neurons], 1)
        part, whole = ((self.reaches | self.reaches.T) @ counts).T
        return part / whole

    def of_parents(self, values: np.ndarray) -> np.ndarray:
        """For each layer, the largest value among those that feed it. NaN if there is none."""
        return np.array([np.fmax.reduce(values[parents], initial=np.nan) for parents in self.parents])

    def so_far(self, values: np.ndarray, combine: np.ufunc) -> np.ndarray:
        """Combines each layer's value with those of all layers that lead to it."""
        values = values.copy()
        for at, parents in enumerate(self.parents):
            values[at] = combine.reduce(values[[at, *parents]])
        return values

    def starts(self, is_affected: np.ndarray) -> np.ndarray:
        """The affected layers that no other affected layer leads to."""
        return np.flatnonzero(is_affected & (self.reaches[is_affected].sum(0) == 1))

    def where(self, is_affected: np.ndarray) -> Iterator[tuple[np.ndarray, LayerHealth]]:
        """For each layer at which a fault starts: the affected indices from there on, and that layer."""
        for start in self.starts(is_affected):
            yield np.flatnonzero(is_affected & self.reaches[start]), self.layers[start]

    def with_lead_up(self, is_affected: np.ndarray, is_leading: np.ndarray) -> np.ndarray:
        """Also marks the layers just before the first affected ones, back to where `is_leading` last failed.

        A signal drifts for several layers before it passes a limit, and the fault lies where the drift began.
        """
        marked, pending = is_affected.copy(), list(self.starts(is_affected))
        for at in pending:
            leading = [each for each in self.parents[at] if is_leading[each] and not marked[each]]
            marked[leading] = True
            pending += leading
        return marked
