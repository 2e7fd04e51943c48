"""What a step penalizes: its layers, their rules, and the tensors that hold their rows."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ebr_kernels.memo import Memo
from ebr_kernels.spec import Rule, Squash

T = TypeVar("T")


class Part(NamedTuple):
    """One input of `pooled_penalty`: a layer's pre-activations or, with no `squash`, its [3, width] sums."""

    layer: int | tuple[int, ...]
    """Its index in the pool. Several layers lie side by side along the neuron axis."""
    neuron_dim: int
    squash: Squash | None

    @property
    def layers(self) -> tuple[int, ...]:
        return self.layer if isinstance(self.layer, tuple) else (self.layer,)


class Pool:
    """Layers and their parts. The rows of a layer's parts pool, and a layer with no part has no rows.

    Build it once and use it at every step: it remembers what it worked out for the shapes that it has seen.
    """

    def __init__(self, rules: Sequence[Rule], widths: Sequence[int], parts: Sequence[Part]) -> None:
        self.rules, self.widths, self.parts = tuple(rules), tuple(widths), tuple(parts)
        if len(self.rules) != len(self.widths):
            raise ValueError(f"Each layer needs a rule and a width: got {len(rules)} and {len(widths)}.")
        if not all(0 <= layer < len(self.widths) for part in self.parts for layer in part.layers):
            raise ValueError(f"A part names a layer that is not among the {len(widths)} given.")
        # The column of each layer's first neuron, and the number of all neurons.
        *self.starts, self.neurons = itertools.accumulate(self.widths, initial=0)
        self._remembered: Memo[Hashable, Any] = Memo()

    def __reduce__(self) -> tuple:
        return Pool, (self.rules, self.widths, self.parts)

    def remember(self, key: Hashable, build: Callable[..., T], *arguments: object) -> T:
        """Returns `build(self, *arguments)`, which runs only the first time that `key` is given."""
        found = self._remembered.get(key)
        if found is None:
            # A tensor made in inference mode could not take part in a later training step.
            with torch.inference_mode(False):
                found = self._remembered[key] = build(self, *arguments)
        return found

    def knows(self, key: Hashable) -> bool:
        """Whether `remember` has an answer for this key."""
        return key in self._remembered

    def rule_table(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """The rules as a matrix, with one row for each field of `Rule` and one column for each neuron."""
        fields = [[float(field) for field in rule] for rule in self.rules]
        columns = torch.tensor(fields, dtype=dtype, device=device)
        blocks = [columns[layer, :, None].expand(-1, width) for layer, width in enumerate(self.widths)]
        return torch.cat(blocks, 1) if blocks else columns.reshape(len(Rule._fields), 0)

    def width_of(self, part: Part) -> int:
        return sum(self.widths[layer] for layer in part.layers)

    def check(self, tensors: Sequence[Tensor]) -> None:
        """Raises unless there is one tensor for each part, with its layer's number of neurons."""
        if len(tensors) != len(self.parts):
            raise ValueError(f"The pool has {len(self.parts)} parts, but {len(tensors)} tensors were given.")
        for part, tensor in zip(self.parts, tensors, strict=True):
            (layer, neuron_dim, squash), width = part, self.width_of(part)
            if squash is None and tensor.element_size() < 4:
                raise TypeError(f"The sums of layer {layer} must be float32 or wider, not {tensor.dtype}.")
            if tensor.shape != (3, width) if squash is None else tensor.shape[neuron_dim] != width:
                raise ValueError(
                    f"Layer {layer} has {width} neurons, but its part has shape {tuple(tensor.shape)}."
                )
