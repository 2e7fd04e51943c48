"""What the structures share: sums that add up over batches and ranks, and become norms at the end."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from ebr_lightning.fisher.gradients import Pass
from ebr_lightning.fisher.layer import Layer
from ebr_lightning.fisher.matrices import Norms, side_by_side
from ebr_lightning.fisher.options import FisherOptions
from ebr_lightning.fisher.padding import Padding


class Structure(ABC):
    """Collects `sums`, whose keys are "kind/name", where the name is a layer's or a parameter's."""

    reported = Norms._fields
    """The norms that this structure can give."""

    def __init__(self, options: FisherOptions) -> None:
        self.options = options
        self.sums: dict[str, Tensor] = {}

    def prepare(self, model: nn.Module) -> None:  # noqa: B027
        """Comes before the first `add`. Refuses a model whose sums would take too much memory."""

    @abstractmethod
    def add(self, layers: list[Layer], passes: Iterable[Pass], padding: Padding) -> None:
        """Add the backward passes through `layers`."""

    def finish(self) -> None:  # noqa: B027
        """Complete `sums`, after the last call of `add`."""

    @staticmethod
    @abstractmethod
    def blocks(sums: Mapping[str, Tensor]) -> list[tuple[str, Norms]]:
        """For each diagonal block, its module's name and its norms, not yet divided by the sample count."""

    @staticmethod
    def total_norms(sums: Mapping[str, Tensor], layers: dict[str, Norms]) -> Norms:
        """The norms of the whole matrix, which by default is zero outside the layers' blocks."""
        return side_by_side(list(layers.values()))

    def slot(self, key: str, shape: tuple[int, ...], like: Tensor) -> Tensor:
        """The sum under `key`, which starts at zero."""
        if key not in self.sums:
            self.sums[key] = like.new_zeros(shape)
        return self.sums[key]

    def add_to(self, key: str, term: Tensor) -> None:
        """Add `term` to a sum. The tensor may be taken over, so the caller must not use it again."""
        if key in self.sums:
            self.sums[key] += term
        else:
            self.sums[key] = term.contiguous()

    def note(self, key: str, device: torch.device) -> None:
        """Keep a fact as a key of the sums, so that it is saved, merged and reset with them."""
        self.sums[key] = torch.ones((), dtype=torch.long, device=device)

    def refuse_if_large(self, model: nn.Module, elements: int, what: str, instead: str) -> None:
        """Raises if so many `elements`, in the precision of the model's sums, exceed `max_gigabytes`."""
        double = any(parameter.dtype == torch.float64 for parameter in model.parameters())
        gigabytes = elements * (8 if double else 4) / 1e9
        if gigabytes > self.options.max_gigabytes:
            raise ValueError(
                f"{what} would take {gigabytes:,.1f} GB, and the limit is {self.options.max_gigabytes} GB. "
                f"Use {instead}."
            )


def of_kind(sums: Mapping[str, Tensor], kind: str) -> dict[str, Tensor]:
    """The sums of one kind, by name."""
    return {key.removeprefix(f"{kind}/"): value for key, value in sums.items() if key.startswith(f"{kind}/")}
