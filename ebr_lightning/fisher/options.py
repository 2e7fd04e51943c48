"""What to measure."""

from dataclasses import dataclass
from typing import Literal, get_args, get_origin, get_type_hints


@dataclass(frozen=True)
class FisherOptions:
    """Options of `FisherInformation` and `fisher_information`.

    Args:
        structure: "kfac" is two Kronecker factors a layer. "trace" gives only the trace, exactly and with no
            matrix. "full" suits models of some thousands of parameters.
        fisher_type: "exact" takes a backward pass for each output. "mc" draws labels from the model, and
            "empirical" uses the given ones.
        likelihood: Whether the outputs are the logits of classes, independent logits, or means of variance 1.
        mc_samples: Labels drawn for each sample, at one backward pass each.
        class_dim: Where categorical outputs have their classes. By default last; needed for 4-D outputs.
        per_layer: Also report each layer, under keys such as "trace/encoder.0".
        dropout: Leave dropout on. Normalisation layers stay in eval mode.
        seed: Seeds the labels of "mc" and the dropout masks.
        max_factor_size: A Kronecker factor wider than this, such as a vocabulary's, is kept as its diagonal.
        max_gigabytes: Matrices that would take more are refused.
        max_backward_passes: An exact Fisher that needs more for one batch is refused.
    """

    structure: Literal["kfac", "diagonal", "full", "trace"] = "kfac"
    fisher_type: Literal["exact", "mc", "empirical"] = "mc"
    likelihood: Literal["categorical", "bernoulli", "gaussian"] = "categorical"
    mc_samples: int = 1
    class_dim: int | None = None
    per_layer: bool = False
    dropout: bool = False
    seed: int = 0
    max_factor_size: int = 8192
    max_gigabytes: float = 2.0
    max_backward_passes: int = 1024

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(FisherOptions).items():
            if get_origin(hint) is Literal and getattr(self, name) not in get_args(hint):
                raise ValueError(f"{name} must be one of {get_args(hint)}, got {getattr(self, name)!r}.")
        for name in ("mc_samples", "max_factor_size", "max_gigabytes", "max_backward_passes"):
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} must be positive, got {getattr(self, name)!r}.")
