"""What to measure. `FisherInformation` says what each option means."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypedDict, get_args

from torch import nn

from ebr_lightning._core.checks import check_choice, check_count, check_integer, check_number

StructureName = Literal["kfac", "diagonal", "full", "trace"]
FisherType = Literal["exact", "mc", "empirical"]
LikelihoodName = Literal["categorical", "bernoulli", "gaussian"]


class FisherKeywords(TypedDict, total=False):
    """The keyword-only options, typed so that editors and LightningCLI see them behind `**options`."""

    likelihood: LikelihoodName
    mc_samples: int
    class_dim: int | None
    per_layer: bool
    dropout: bool
    seed: int
    max_factor_size: int
    max_gigabytes: float
    max_backward_passes: int


@dataclass(frozen=True)
class FisherOptions:
    """The checked options, with their defaults."""

    structure: StructureName = "kfac"
    fisher_type: FisherType = "mc"
    likelihood: LikelihoodName = "categorical"
    mc_samples: int = 1
    class_dim: int | None = None
    per_layer: bool = False
    dropout: bool = False
    seed: int = 0
    max_factor_size: int = 8192
    max_gigabytes: float = 2.0
    max_backward_passes: int = 1024

    def __post_init__(self) -> None:
        check_choice("structure", self.structure, get_args(StructureName))
        check_choice("fisher_type", self.fisher_type, get_args(FisherType))
        check_choice("likelihood", self.likelihood, get_args(LikelihoodName))
        for name in ("per_layer", "dropout"):
            check_choice(name, getattr(self, name), (True, False))
        # NumPy scalars are replaced by plain numbers, which a frozen dataclass allows only this way.
        plain = partial(object.__setattr__, self)
        for name in ("mc_samples", "max_factor_size", "max_backward_passes"):
            plain(name, check_count(name, getattr(self, name)))
        plain("seed", check_integer("seed", self.seed))
        if self.max_gigabytes != math.inf:
            plain("max_gigabytes", check_number("max_gigabytes", self.max_gigabytes))
        if self.class_dim is not None:
            plain("class_dim", check_integer("class_dim", self.class_dim))
        if self.class_dim == 0:
            raise ValueError("class_dim cannot be 0, where the outputs have their samples.")


def chosen_model(module: nn.Module, name: str | None) -> nn.Module:
    """The submodule that a callback's option `model` names, or else `module` itself."""
    try:
        return module.get_submodule(name or "")
    except AttributeError as error:
        children = [child for child, _ in module.named_children()]
        raise ValueError(
            f"model={name!r} names no submodule. The module's children are {children}."
        ) from error
