"""K-FAC: each layer's block is A (x) G, with A = sum a a^T / (N T) and G = sum g g^T / N.

The bias is a last column of ones in `a`. A grouped convolution has a block for each group, an embedding's A
is diagonal by nature, and a normalisation layer's block is its exact diagonal.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ebr_lightning.fisher.diagonal import Diagonal
from ebr_lightning.fisher.layer import Layer, find_rule
from ebr_lightning.fisher.matrices import Norms, add_gram_, diagonal_norms, gram_norms, side_by_side
from ebr_lightning.fisher.options import FisherOptions
from ebr_lightning.fisher.recording import Recording, measurable
from ebr_lightning.fisher.rules import Affine, Embedding
from ebr_lightning.fisher.structure import Passes, Structure, of_kind


class Kfac(Structure):
    """A factor is (G, D, D), or (G, D) if only its diagonal is kept."""

    def __init__(self, model: nn.Module, options: FisherOptions) -> None:
        super().__init__(model, options)
        elements = 0
        for module in filter(measurable, model.modules()):
            rule = find_rule(module)
            if rule and issubclass(rule, Affine):
                groups, *sizes = rule.sizes(module)
                elements += sum(groups * size**2 for size in sizes if size <= options.max_factor_size)
        instead = "structure='diagonal', structure='trace' or a smaller max_factor_size"
        self.refuse_if_large(model, elements, "The Kronecker factors", instead)

    def add(self, recording: Recording, passes: Passes, masks: list[Tensor]) -> None:
        factored = [layer for layer in recording.layers if isinstance(layer, Affine | Embedding)]
        padding = {layer: rows for layer in factored if (rows := _padding(layer, masks)) is not None}
        for gradients in passes:
            for layer, g in gradients:
                if layer not in factored:
                    for role, parameter in layer.parameters.items():
                        self.add_to(f"diagonal/{recording.names[parameter]}", layer.squares(role, g))
                    continue
                self._add_factor(f"G/{layer.name}", _rows(g), ones=False)
                if layer in padding:
                    # A position that reaches the outputs is not this layer's padding, whatever a mask says.
                    padding[layer] &= ~g.any(dim=(1, 3)).flatten()
        for layer in factored:
            rows = _rows(layer.a)
            self._add_inputs(layer, rows[:, ~padding[layer]] if layer in padding else rows)
            del layer.a  # A convolution's patches are many times the size of its input.

    def _add_inputs(self, layer: Layer, rows: Tensor) -> None:
        self.add_to(f"rows/{layer.name}", torch.full((), rows.shape[1], device=rows.device))
        if isinstance(layer, Embedding):
            counts = rows.flatten().bincount(minlength=layer.module.num_embeddings)
            if layer.module.padding_idx is not None:
                counts[layer.module.padding_idx] = 0
            self.add_to(f"A/{layer.name}", counts[None].to(self.sums[f"G/{layer.name}"].dtype))
        else:
            rows = rows if "weight" in layer.parameters else rows[..., :0]
            self._add_factor(f"A/{layer.name}", rows, ones="bias" in layer.parameters)

    def _add_factor(self, key: str, rows: Tensor, ones: bool) -> None:
        groups, count, size = rows.shape
        if size > self.options.max_factor_size:
            diagonal = self.slot(key, (groups, size + ones), rows)
            diagonal[:, :size] += rows.square().sum(1)
            diagonal[:, size:] += count
            self.note(f"diagonal_factor/{key.partition('/')[2]}", rows.device)
            return
        factor = self.slot(key, (groups, size + ones, size + ones), rows)
        add_gram_(factor[:, :size, :size], rows)
        if ones:
            factor[:, :size, size] += rows.sum(1)
            factor[:, size, size] += count

    @staticmethod
    def layer_norms(sums: Mapping[str, Tensor]) -> dict[str, Norms]:
        layers = {}
        for name, rows in of_kind(sums, "rows").items():
            count = max(int(rows), 1)
            groups = zip(sums[f"A/{name}"], sums[f"G/{name}"], strict=True)
            layers[name] = side_by_side([_kronecker_norms(a, g, count) for a, g in groups])
        return layers | Diagonal.layer_norms(sums)


def _kronecker_norms(a: Tensor, g: Tensor, rows: int) -> Norms:
    """Each of the three norms of a Kronecker product is the product of the factors' norms."""
    of_a, of_g = (gram_norms(factor) if factor.ndim == 2 else diagonal_norms(factor) for factor in (a, g))
    return Norms(*(left / rows * right for left, right in zip(of_a, of_g, strict=True)))


def _rows(tensor: Tensor) -> Tensor:
    """(N, G, T, D) as (G, N T, D)."""
    return tensor.transpose(0, 1).flatten(1, 2)


def _padding(layer: Layer, masks: list[Tensor]) -> Tensor | None:
    """Which of the layer's N T rows a mask of their shape marks as padding. None if no mask does."""
    if not masks:
        return None
    calls = []
    for call in layer.calls:
        rows = layer.arrange_gradient(torch.empty(call.output_shape, device="meta"))[:, 0, :, 0]
        padded = torch.zeros_like(rows, dtype=torch.bool, device=call.input.device)
        for mask in masks:
            if mask.numel() == padded.numel():
                padded |= ~mask.reshape_as(padded).to(padded.device)
        calls.append(padded)
    padding = torch.cat(calls, dim=1).flatten()
    return padding if padding.any() else None
