"""K-FAC: each layer's block is A (x) G, with A = sum a a^T / (N T) and G = sum g g^T / N.

The bias is a last column of ones in `a`. A grouped convolution has a block for each group, and an embedding's
A is diagonal by nature. Weights that are not a product's matrix, such as a norm's, keep their diagonal.
"""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from ebr_lightning.fisher.convolutions import Convolution
from ebr_lightning.fisher.diagonal import Diagonal
from ebr_lightning.fisher.gradients import NAME_SUFFIX, Pass
from ebr_lightning.fisher.layer import Call, Layer, joined
from ebr_lightning.fisher.linear import Affine, Embedding
from ebr_lightning.fisher.matrices import Norms, add_gram_, diagonal_norms, gram_norms
from ebr_lightning.fisher.options import FisherOptions
from ebr_lightning.fisher.padding import Padding
from ebr_lightning.fisher.structure import of_kind

# Adding to a factor reads and writes all of it, so rows are held back until there are this many.
_FEWEST_ROWS = 1024


class Kfac(Diagonal):
    """Keeps "A/<layer>", "G/<layer>" and the number of positions in A, "rows/<layer>".

    A factor has a matrix for each group, as (G, D, D), or only their diagonals, as (G, D).
    """

    if_too_large = (
        "structure='diagonal', structure='trace', a smaller max_factor_size or a larger max_gigabytes"
    )

    def __init__(self, options: FisherOptions) -> None:
        super().__init__(options)
        self._waiting: dict[str, list[Tensor]] = {}

    def prepare(self, model: nn.Module) -> None:
        elements = 0
        for module in model.modules():
            groups = module.groups if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) else 1
            for weight in module.parameters(recurse=False):
                if weight.ndim > 1 and weight.requires_grad and not Embedding.is_rule_of(module):
                    sizes = len(weight) // groups, weight.shape[1:].numel()
                    elements += sum(
                        groups * size**2 for size in sizes if size <= self.options.max_factor_size
                    )
        self.refuse_if_large(model, elements, "The Kronecker factors", self.if_too_large)

    def add(self, layers: list[Layer], passes: Iterable[Pass], padding: Padding) -> None:
        # A mask may fit by chance, so only the (R, P) positions that get no gradient can be padding.
        idle: dict[Call, Tensor] = {}
        factored = dict.fromkeys(layer for layer in layers if isinstance(layer, Affine | Embedding))

        def unfactored() -> Iterator[Pass]:
            """Adds each pass to the factors G, and hands its other layers on to the diagonal."""
            for gradients in passes:
                for layer, each in gradients:
                    if layer in factored:
                        by_call = list(map(layer.gradient_rows, layer.calls, each))
                        self._add_factor(f"G/{layer.name}", _flat(by_call), ones=False)
                        for call, rows in zip(layer.calls, by_call, strict=True) if padding.masks else ():
                            idle[call] = ~rows.any(dim=(1, 3)) & idle.get(call, True)
                yield [(layer, each) for layer, each in gradients if layer not in factored]

        super().add(layers, unfactored(), padding)
        for layer in factored:
            padded = [padding.among(idle[call], call) for call in layer.calls if call in idle]
            is_padded = any(each.any() for each in padded)
            if is_padded or not self._add_moments(layer):
                rows = _flat(list(map(layer.input_rows, layer.calls)))
                self._add_inputs(layer, rows[:, ~torch.cat(padded)] if is_padded else rows)

    def _add_moments(self, layer: Layer) -> bool:
        """Add a convolution's A without cutting patches, if that can be done. Returns whether it was."""
        weight = layer.weights.get("weight")
        is_whole = weight is not None and weight.shape[1:].numel() <= self.options.max_factor_size
        moments = layer.input_moments() if is_whole and isinstance(layer, Convolution) else None
        if moments is None:
            return False
        factor, column, count = moments
        if "bias" in layer.weights:
            row = functional.pad(column, (0, 1), value=count)[:, None]
            factor = torch.cat([torch.cat([factor, column[..., None]], 2), row], 1)
        self.add_to(f"A/{layer.name}", factor)
        self.add_to(f"rows/{layer.name}", torch.full((), count, device=factor.device))
        return True

    def _add_inputs(self, layer: Layer, rows: Tensor) -> None:
        """Add (G, positions, I) inputs to the layer's A. That of an embedding counts each row's lookups."""
        self.add_to(f"rows/{layer.name}", torch.full((), rows.shape[1], device=rows.device))
        if isinstance(layer, Embedding):
            counts = rows.flatten().bincount(minlength=layer.weights["weight"].shape[0])
            if (padding := layer.calls[0].use.settings["padding_idx"]) is not None:
                counts[padding] = 0
            self.add_to(f"A/{layer.name}", counts[None].to(self.sums[f"G/{layer.name}"].dtype))
        else:
            rows = rows if "weight" in layer.weights else rows[..., :0]
            self._add_factor(f"A/{layer.name}", rows, ones="bias" in layer.weights)

    def _add_factor(self, key: str, rows: Tensor, ones: bool) -> None:
        """Add `rows^T rows` to a factor. With `ones`, the rows get a last column of ones for the bias."""
        groups, count, size = rows.shape
        if size > self.options.max_factor_size:
            diagonal = self.slot(key, (groups, size + ones), rows)
            diagonal[:, :size] += rows.square().sum(1)
            diagonal[:, size:] += count
            self.note(f"diagonal_factor/{_module_of(key.partition('/')[2])}", rows.device)
            return
        factor = self.slot(key, (groups, size + ones, size + ones), rows)
        self._waiting.setdefault(key, []).append(rows.detach())
        if sum(each.shape[1] for each in self._waiting[key]) >= _FEWEST_ROWS:
            self._add_waiting(key)
        if ones:
            factor[:, :size, size] += rows.sum(1)
            factor[:, size, size] += count

    def _add_waiting(self, key: str) -> None:
        rows = joined(self._waiting.pop(key), dim=1)
        with torch.no_grad(), torch.autocast(rows.device.type, enabled=False):
            add_gram_(self.sums[key][:, : rows.shape[-1], : rows.shape[-1]], rows)

    def finish(self) -> None:
        for key in list(self._waiting):
            self._add_waiting(key)

    @staticmethod
    def blocks(sums: Mapping[str, Tensor]) -> list[tuple[str, Norms]]:
        blocks = []
        for name, rows in of_kind(sums, "rows").items():
            groups = zip(sums[f"A/{name}"], sums[f"G/{name}"], strict=True)
            blocks += [(_module_of(name), _kronecker_norms(a, g, max(int(rows), 1))) for a, g in groups]
        return blocks + Diagonal.blocks(sums)


def _module_of(layer_name: str) -> str:
    return layer_name.partition(NAME_SUFFIX)[0]


def _kronecker_norms(a: Tensor, g: Tensor, rows: int) -> Norms:
    """Each of the three norms of a Kronecker product is the product of the factors' norms."""
    of_a, of_g = (gram_norms(factor) if factor.ndim == 2 else diagonal_norms(factor) for factor in (a, g))
    return Norms(*(left / rows * right for left, right in zip(of_a, of_g, strict=True)))


def _flat(calls: list[Tensor]) -> Tensor:
    """Joins the (R, G, P, D) rows of several calls into one (G, positions, D)."""
    return joined([rows.transpose(0, 1).flatten(1, 2) for rows in calls], dim=1)
