"""Works out whose neurons an activation acts on."""

from collections import OrderedDict
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling as is_compiling

from ebr_lightning.functional import row_mask
from ebr_lightning.tracing.activations import Kind
from ebr_lightning.tracing.axes import derived_axis, output_axis
from ebr_lightning.tracing.taps import Tap

NO_GRAD = "no_grad"


class Site(NamedTuple):
    """One run of an activation. Runs that share a `key` act on the same neurons, and so are one *layer*."""

    source: Tap
    """The module whose output the activation takes, or else the last one with parameters to start."""
    ordinal: int
    """Tells apart the activations that follow one source."""
    weights: Tap
    """Another source that can move these hyperplanes, such as the convolution before a normalisation."""
    host: Tap
    """The module whose forward called the activation."""
    kind: Kind
    neuron_dim: int
    mask: Tensor | None
    """As the user gave it: see `row_mask`."""
    source_region: object
    """The `region` in which the source ran."""

    @property
    def key(self) -> tuple[Tap, int, str]:
        return self.source, self.ordinal, self.kind.name

    @property
    def name(self) -> str:
        return (self.source.name or "(model)") + (f"#{self.ordinal + 1}" if self.ordinal else "")

    @property
    def selected(self) -> bool:
        return self.source.selected or self.host.selected

    def row_mask(self, z: Tensor) -> Tensor | None:
        """Which rows of `z` count. None if there is no mask, or it does not fit, as after pooling."""
        return None if self.mask is None else row_mask(self.mask, z, self.neuron_dim)


def region() -> object:
    """Identifies the enclosing checkpoint: by its saved-tensor hooks or, if reentrant, by `NO_GRAD`."""
    if is_compiling():
        return None
    return torch._C._autograd._top_saved_tensors_default_hooks(True) if torch.is_grad_enabled() else NO_GRAD


class _Run:
    """One run of a source."""

    next_ordinal = 0
    output_ordinal: int | None = None
    """That of the activations which take the output itself. They share it, so the output counts once."""
    matrices: tuple[tuple[Tensor, int], ...] = ()

    def __init__(self, source: Tap, previous: tuple[Tap]) -> None:
        # The last source before it that is no normalisation. Boxed, or torch.compile would guard on it.
        self.source, self.previous, self.region = source, previous, region()

    def __reduce__(self) -> tuple:
        return OrderedDict, ()  # a saved tensor that carries this still loads anywhere


class Cursor:
    """Follows the sources as they run.

    Each one's output is marked with its run, under the attribute `mark`. Unlike a table of outputs, that
    keeps no tensor alive, and works the same under `no_grad` and `torch.compile`.
    """

    def __init__(self, root: Tap, mark: str) -> None:
        self._root, self._mark = root, mark
        self.rewind()

    def rewind(self) -> None:
        self._last_weights = (self._root,)
        self.run = _Run(self._root, self._last_weights)
        self._output: Tensor | None = None

    def start(self, source: Tap) -> _Run:
        run = self.run = _Run(source, self._last_weights)
        self._output = None
        if not source.is_norm:
            self._last_weights = (source,)
        return run

    def finish(self, output: Tensor) -> None:
        setattr(output, self._mark, self.run)
        self._output = output.detach() if is_compiling() else output

    def carry_mark(self, before: Tensor, after: Tensor) -> None:
        """torch.compile forgets a tensor's attributes when an op such as `+=` returns it."""
        run = getattr(before, self._mark, None)
        if run is not None:
            setattr(after, self._mark, run)

    def multiply(self, args: tuple) -> None:
        """A loop that comes back to the same bare weight matrix comes back to the same neurons."""
        run = self.run
        if self._output is None and not run.source.may_activate:
            return
        for operand in args:
            base = operand._base if isinstance(operand, Tensor) else None
            matrix = base if base is not None and base.numel() == operand.numel() else operand  # a transpose
            if isinstance(matrix, nn.Parameter) and matrix.ndim == 2:
                earlier = [ordinal for other, ordinal in run.matrices if other is matrix]
                if earlier:
                    run.next_ordinal = earlier[0]
                else:
                    run.matrices = (*run.matrices, (matrix, run.next_ordinal))

    def locate(self, z: Tensor, kind: Kind, host: Tap) -> Site | None:
        """None if `z` has no neuron axis."""
        marked = getattr(z, self._mark, None)
        is_output = isinstance(marked, _Run)
        run = marked if isinstance(marked, _Run) else self.run
        source, output, axis = run.source, self._output, None
        if is_output or z.ndim == 2 or output is None or output.ndim < 2 or output.is_nested:
            axis = output_axis(source.module, z.shape)
        elif (axis := derived_axis(z, source.module, output, run.previous[0].module)) is None:
            return None

        ordinal = run.output_ordinal if is_output else None
        if ordinal is None:
            ordinal = run.next_ordinal
            run.next_ordinal = ordinal + 1
        if is_output:
            run.output_ordinal = None if kind.in_place else ordinal
        weights = source if is_output and not source.is_norm else run.previous[0]
        mask = host.mask if source.mask is None else source.mask
        return Site(source, ordinal, weights, host, kind, axis, mask, run.region)
