"""The whole Fisher matrix, for small models."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from ebr_lightning.fisher.gradients import Pass
from ebr_lightning.fisher.layer import Layer, parts
from ebr_lightning.fisher.matrices import Norms, add_gram_, gram_norms
from ebr_lightning.fisher.padding import Padding
from ebr_lightning.fisher.structure import Structure, of_kind
from ebr_lightning.fisher.weights import as_real, layer_of


class Full(Structure):
    """Keeps the upper triangle under "matrix", and under "members/<layer>" a mask of each layer's rows."""

    def prepare(self, model: nn.Module) -> None:
        # Every trainable parameter gets rows, so that batches and ranks that reach different layers add up.
        self.spans: dict[str, slice] = {}
        self.size = 0
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                self.spans[name] = slice(self.size, self.size + as_real(parameter).numel())
                self.size = self.spans[name].stop
        what = f"The full Fisher matrix of {self.size:,} parameters"
        self.refuse_if_large(
            model, self.size**2, what, "structure='kfac', 'diagonal' or 'trace', or raise max_gigabytes"
        )

    def add(self, layers: list[Layer], passes: Iterable[Pass], padding: Padding) -> None:
        for gradients in passes:
            by_layer = [(layer, layer.g(each)) for layer, each in gradients]
            like = by_layer[0][1]
            # Each addition reads the whole matrix, so the parts are 32 times the size that suits the cache.
            for part in parts(like, max(1, self.size // 32)):
                rows = like.new_zeros(len(like[part]), self.size)
                for layer, g in by_layer:
                    for role, weight in layer.weights.items():
                        span = self.spans[weight.name]
                        weight.within(rows[:, span]).add_(layer.per_example(role, g, part))
                        self.slot(f"members/{layer_of(weight.name)}", (self.size,), like)[span] = 1
                add_gram_(self.slot("matrix", (1, self.size, self.size), like), rows[None])

    @staticmethod
    def blocks(sums: Mapping[str, Tensor]) -> list[tuple[str, Norms]]:
        indices = {name: torch.where(members)[0] for name, members in of_kind(sums, "members").items()}
        return [
            (name, gram_norms(sums["matrix"][0, index[:, None], index])) for name, index in indices.items()
        ]

    @staticmethod
    def total_norms(sums: Mapping[str, Tensor], layers: dict[str, Norms]) -> Norms:
        return gram_norms(sums["matrix"][0])
