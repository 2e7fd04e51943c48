"""Turns what was kept of the penalized calls into the tensors and masks that the kernels take."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ebr_kernels import Part
from ebr_lightning._core.masks import row_mask
from ebr_lightning._core.private import version_of
from ebr_lightning.regularizer.recorder import Recorder
from ebr_lightning.regularizer.table import Layer
from ebr_lightning.tracing import Call, Form, Verdict
from ebr_lightning.tracing.masks import MasksByTap, mask_of, rows_of


class Pick(NamedTuple):
    """One penalized call."""

    position: int
    """Among the tape's calls."""
    verdict: Verdict
    layer: Layer
    form: Form


Run = list[Pick]
"""The calls that the kernels take as one tensor. There are several if a compiled graph has joined them."""


class Inputs:
    """Built from one step's calls, and good for all steps whose calls are alike."""

    def __init__(self, picks: Sequence[Pick], calls: Sequence[Call]) -> None:
        self._runs = _runs(picks, calls)
        self._positions = [run[0].position for run in self._runs]
        self._irregular = [at for at, run in enumerate(self._runs) if _is_irregular(run[0], calls)]
        self.layers = tuple(dict.fromkeys(pick.layer for run in self._runs for pick in run))
        """In the order of the tensors, in which the kernels take them fastest."""

    def parts(self, columns: Mapping[Layer, int]) -> list[Part]:
        """Describes each tensor to a `Pool` that has each layer at this index."""
        parts = []
        for run in self._runs:
            _, kind, axes, _ = run[0].verdict.site
            neuron_dim: Any = axes[0] if len(axes) == 1 else -1
            squash = None if run[0].form.is_sums else kind.squash
            parts.append(Part(tuple(columns[pick.layer] for pick in run), neuron_dim, squash))
        return parts

    def of(self, calls: Sequence[Call], recorder: Recorder) -> tuple[list[Tensor], list[Tensor | None]]:
        """One tensor and one mask for each part."""
        kept = [calls[position].kept for position in self._positions]
        tensors = [each.tensor for each in kept]
        if [*map(version_of, tensors)] != [each.version for each in kept]:
            tensors = [*map(recorder.tensor_of, kept, [run[0].verdict.name for run in self._runs])]
        masks: list[Tensor | None] = [None] * len(tensors)
        # Fitting a mask copies it, so layers with the same rows share one. They can then share a launch too.
        fitted: dict[tuple, Tensor | None] = {}
        for at in self._irregular:
            run = self._runs[at]
            position, verdict, _, (is_sums, start, _) = run[0]
            axes: Any = verdict.site.axes
            dim, width = 1 if is_sums else axes[0], sum(pick.layer.width for pick in run)
            if start is not None and width != tensors[at].shape[dim]:
                tensors[at] = tensors[at].narrow(dim, start, width)
            if not is_sums:
                z, dim, _ = rows_of(tensors[at], axes, None)
                tensors[at], mask = z, mask_of(verdict, calls[position])
                if mask is not None:
                    key = mask, z.device, *z.shape[:dim], *z.shape[dim + 1 :]
                    if key not in fitted:
                        fitted[key] = row_mask(mask, z, dim)
                    masks[at] = fitted[key]
        return tensors, masks


def _runs(picks: Sequence[Pick], calls: Sequence[Call]) -> list[Run]:
    runs: list[Run] = []
    ends: dict[tuple[int, int | None], Run] = {}  # by the tensor, and the neuron that would come next
    for pick in picks:
        tensor, start = calls[pick.position].kept.tensor, pick.form.start
        if (run := ends.pop((id(tensor), start), None)) is None:
            runs.append(run := [])
        run.append(pick)
        if start is not None and type(calls[pick.position].mask) is not MasksByTap:
            ends[id(tensor), start + pick.layer.width] = run
    return runs


def _is_irregular(pick: Pick, calls: Sequence[Call]) -> bool:
    """Whether its kept tensor has a mask, several neuron axes, or other calls in it."""
    (is_sums, start, _), axes = pick.form, pick.verdict.site.axes
    has_mask = calls[pick.position].mask is not None
    return start is not None or (not is_sums and (has_mask or len(axes) > 1))
