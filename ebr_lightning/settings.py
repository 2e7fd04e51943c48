"""The settings of the penalty itself, checked in one place for every interface."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, get_args

from ebr_kernels import Mode, Rule
from ebr_lightning import defaults
from ebr_lightning._core.checks import check_choice, check_number

_THRESHOLD_RULES = ("threshold", "threshold_fraction", "num_classes", "class_counts")

# The paper asks for a tenth of the rarest class on each side.
_SHARE_OF_CLASS = 0.1


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What is asked of a layer's neurons. Give at most one of the four threshold rules.

    Args:
        threshold: The evidence required on each side, in rows.
        threshold_fraction: The same as a share of the batch's rows. The default rule.
        num_classes: Requires `0.1 / num_classes` of the rows, as the paper does.
        class_counts: Samples in each class. Requires a tenth of the rarest class's share of the rows.
        strength: The penalty's weight. The default depends on the activation and the layer's width.
        mode: "softmin", or "min" for the paper's Equation 1.
        revive: Whether to push a hyperplane that has left the data back towards it.
    """

    threshold: float | None = None
    threshold_fraction: float | None = None
    num_classes: int | None = None
    class_counts: Sequence[float] | None = None
    strength: float | None = None
    mode: Mode = "softmin"
    revive: bool = True

    def __post_init__(self) -> None:
        given = [name for name in _THRESHOLD_RULES if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each set the threshold. Give only one of them.")
        for name in given:
            values = list(self.class_counts) if self.class_counts is not None else [getattr(self, name)]
            if not values:
                raise ValueError("class_counts is empty. Give the number of samples in each class.")
            for value in values:
                check_number(name, value.item() if hasattr(value, "item") else value)
        if self.num_classes is not None and self.num_classes % 1:
            raise ValueError(f"num_classes must be a whole number, not {self.num_classes}.")
        if self.threshold_fraction is not None and self.threshold_fraction >= 0.5:
            raise ValueError(
                f"No batch can meet threshold_fraction={self.threshold_fraction}: both sides of a hyperplane "
                "cannot hold half of the rows or more. Use less than 0.5, or `threshold` for a row count."
            )
        if self.strength is not None:
            check_number("strength", self.strength, allow_zero=True)
        check_choice("mode", self.mode, get_args(Mode))
        check_choice("revive", self.revive, (True, False))

    def overridden(self, changes: Mapping[str, Any]) -> "Settings":
        """A copy with `changes`, in which a new threshold rule replaces the old one."""
        names = [field.name for field in fields(Settings)]
        for name in changes:
            check_choice("A per-layer setting", name, names)
        kept = {name: getattr(self, name) for name in names}
        if changes.keys() & _THRESHOLD_RULES:
            kept |= dict.fromkeys(_THRESHOLD_RULES)
        return Settings(**{**kept, **changes})

    def rule(self, bounded: bool, radial: bool, neurons: int) -> Rule:
        """The numbers that the kernels take, for a layer of this kind and width."""
        return Rule(
            strength=defaults.strength(bounded, neurons) if self.strength is None else self.strength,
            threshold=self.threshold or 0.0,
            threshold_fraction=self._fraction(),
            softmin=self.mode == "softmin",
            revive=self.revive and not radial,
            two_sided=not radial,
        )

    def _fraction(self) -> float:
        if self.threshold is not None:
            return 0.0
        if self.num_classes is not None:
            return _SHARE_OF_CLASS / self.num_classes
        if self.class_counts is not None:
            return _SHARE_OF_CLASS * float(min(self.class_counts)) / float(sum(self.class_counts))
        return self.threshold_fraction or defaults.THRESHOLD_FRACTION
