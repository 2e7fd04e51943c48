"""The options that the callback, the mixin and the regularizer share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from ebr_kernels import Backend
from ebr_lightning._core.checks import check_choice
from ebr_lightning.settings import Settings
from ebr_lightning.tracing import Layers, Masks


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    """`Settings` for a whole model, and which parts of it they apply to.

    Args:
        layers: Names, globs, module types or a function of `(name, module)`; one or a list. A match may be
            the module before an activation, the activation module, or a block around them. The default is
            every hidden activation. An output activation is included only when named exactly.
        overrides: Different `Settings` for some layers, by name, glob or type, such as
            `{"encoder.*": {"strength": 0.01}}`. Later entries win.
        schedule: Maps the optimizer step to a factor on every strength.
        mask: Maps a batch to a tensor that is nonzero at the rows that count, such as an attention mask; or
            to a dict of such tensors by layer name or glob.
        sync_ranks: Whether to sum evidence over all ranks, so that the split of a batch does not matter.
        backend: "auto" takes Triton for CUDA tensors other than float64, and PyTorch elsewhere.
    """

    layers: Layers | None = None
    overrides: Mapping[Any, Mapping[str, Any]] | None = None
    schedule: Callable[[int], float] | None = None
    mask: Callable[[Any], Masks] | None = None
    sync_ranks: bool = True
    backend: Backend = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("backend", self.backend, get_args(Backend))
        check_choice("sync_ranks", self.sync_ranks, (True, False))
        for changes in (self.overrides or {}).values():
            if not isinstance(changes, Mapping):
                raise TypeError(
                    f"Each of overrides must be a dict such as {{'strength': 0.1}}, not {changes!r}."
                )
            self.overridden(changes)
        for name, argument in (("schedule", "step"), ("mask", "batch")):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise TypeError(f"{name} must be a function of the {argument}, not {getattr(self, name)!r}.")
