"""The whole Fisher matrix, for small models."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ebr_lightning.fisher.layer import parts
from ebr_lightning.fisher.matrices import Norms, add_gram_, gram_norms
from ebr_lightning.fisher.options import FisherOptions
from ebr_lightning.fisher.recording import Recording, measurable
from ebr_lightning.fisher.structure import Passes, Structure, layer_of, of_kind


class Full(Structure):
    """Rows are laid out by the model alone, so batches and ranks that reach different layers still add up."""

    def __init__(self, model: nn.Module, options: FisherOptions) -> None:
        super().__init__(model, options)
        covered = {parameter for module in model.modules() for parameter in measurable(module).values()}
        self.spans: dict[str, slice] = {}
        self.size = 0
        for name, parameter in model.named_parameters():
            if parameter in covered:
                self.spans[name] = slice(self.size, self.size + parameter.numel())
                self.size += parameter.numel()
        what = f"The full Fisher matrix of {self.size:,} parameters"
        self.refuse_if_large(model, self.size**2, what, "structure='kfac', 'diagonal' or 'trace'")

    def add(self, recording: Recording, passes: Passes, masks: list[Tensor]) -> None:
        for gradients in filter(None, passes):
            like = gradients[0][1]
            for part in parts(recording.samples, self.size):
                rows = like.new_zeros(len(like[part]), self.size)
                for layer, g in gradients:
                    for role, parameter in layer.parameters.items():
                        name = recording.names[parameter]
                        rows[:, self.spans[name]] += layer.per_example(role, g, part).flatten(1)
                        self.slot(f"members/{layer_of(name)}", (self.size,), like)[self.spans[name]] = 1
                add_gram_(self.slot("matrix", (1, self.size, self.size), like), rows[None])

    @staticmethod
    def layer_norms(sums: Mapping[str, Tensor]) -> dict[str, Norms]:
        indices = {name: torch.where(members)[0] for name, members in of_kind(sums, "members").items()}
        return {name: gram_norms(sums["matrix"][0, index[:, None], index]) for name, index in indices.items()}

    @staticmethod
    def total_norms(sums: Mapping[str, Tensor], layers: dict[str, Norms]) -> Norms:
        return gram_norms(sums["matrix"][0])
