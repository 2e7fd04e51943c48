"""The penalty's options and their defaults, checked in one place for every interface.

`docs/method.md` gives the reasons for the defaults.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypedDict, get_args

from ebr_kernels import Backend, Mode, Rule
from ebr_lightning._core.checks import check_choice, check_count, check_number, check_type
from ebr_lightning._core.docs import lists_args_of
from ebr_lightning.tracing import Layers, MaskFunction
from ebr_lightning.tracing.selection import as_selectors, check_selector

# The paper's rule gives 0.01 at ten classes, which is too little to hold tanh nets at high learning rates.
THRESHOLD_FRACTION = 0.04

# The default strength of a layer of up to this many neurons. See `default_strength`.
NARROW_NEURONS, NARROW_STRENGTH = 10, 0.2
# ReLU and its kin get that strength in a network of this many layers, and at most so many times as much.
UNBOUNDED_DEPTH, MAX_SHALLOW_GAIN = 4, 2

_THRESHOLD_RULES = ("threshold", "threshold_fraction", "num_classes", "class_counts")

# The paper asks for a tenth of the rarest class on each side.
_SHARE_OF_CLASS = 0.1


def default_strength(bounded: bool, neurons: int, depth: int) -> float:
    """The base of a layer for which the user gives no strength. `depth` counts the layers on its path."""
    # The penalty is a sum over neurons, so a wide layer shares out what a narrow one gets.
    strength = NARROW_STRENGTH * min(NARROW_NEURONS / neurons, 1)
    # The penalty makes a ReLU shut out rows, and a deep stack of those scrambles its signal.
    return strength if bounded else strength * min((UNBOUNDED_DEPTH / depth) ** 2, MAX_SHALLOW_GAIN)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What is asked of a layer's neurons. Give at most one of the four threshold rules.

    Args:
        threshold: The evidence required on each side, in rows.
        threshold_fraction: The same as a share of the batch's rows. The default rule, at 0.04.
        num_classes: Requires `0.1 / num_classes` of the rows, as the paper does.
        class_counts: Samples in each class, as a sequence or by class. Requires a tenth of the rarest
            class's share of the rows.
        strength: The penalty's weight. The default depends on the activation, the width and the depth.
            It follows the size of the loss's gradient, and fades while the neurons have their evidence.
        mode: "softmin", or "min" for the paper's Equation 1.
        revive: Whether to push a hyperplane that has left the data back towards it. The paper does
            not, so False gives its penalty exactly.
    """

    threshold: float | None = None
    threshold_fraction: float | None = None
    num_classes: int | None = None
    class_counts: Sequence[float] | Mapping[Any, float] | None = None
    strength: float | None = None
    mode: Mode = "softmin"
    revive: bool = True

    def __post_init__(self) -> None:
        given = [name for name in _THRESHOLD_RULES if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each set the threshold. Give only one of them.")
        for name in ("threshold", "threshold_fraction", "strength"):
            if getattr(self, name) is not None:
                self._set(
                    name, check_number(name, _plain(getattr(self, name)), allow_zero=name == "strength")
                )
        if self.num_classes is not None:
            self._set("num_classes", check_count("num_classes", _plain(self.num_classes)))
        if self.class_counts is not None:
            counts = _plain(self.class_counts)
            check_type("class_counts", counts, Iterable, "a count for each class")
            counts = counts.values() if isinstance(counts, Mapping) else counts
            self._set("class_counts", [check_number("class_counts", _plain(each)) for each in counts])
            if not self.class_counts:
                raise ValueError("class_counts is empty. Give the number of samples in each class.")
        if self.threshold_fraction is not None and self.threshold_fraction >= 0.5:
            raise ValueError(
                f"No batch can meet threshold_fraction={self.threshold_fraction}: both sides of a hyperplane "
                "cannot hold half of the rows or more. Use less than 0.5, or `threshold` for a row count."
            )
        check_choice("mode", self.mode, get_args(Mode))
        check_choice("revive", self.revive, (True, False))
        self._set("revive", bool(self.revive))

    def overridden(self, changes: Mapping[str, Any]) -> "Settings":
        """A copy with `changes`, in which a new threshold rule replaces the old one."""
        names = [field.name for field in fields(Settings)]
        for name in changes:
            check_choice("A per-layer setting", name, names)
        kept = {name: getattr(self, name) for name in names}
        if changes.keys() & _THRESHOLD_RULES:
            kept |= dict.fromkeys(_THRESHOLD_RULES)
        return Settings(**{**kept, **changes})

    def rule(self, radial: bool, default_strength: float = 1.0) -> Rule:
        """The numbers that the kernels take."""
        return Rule(
            strength=default_strength if self.strength is None else self.strength,
            threshold=self.threshold or 0.0,
            threshold_fraction=self._fraction(),
            softmin=self.mode == "softmin",
            revive=self.revive and not radial,
            two_sided=not radial,
        )

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _fraction(self) -> float:
        if self.threshold is not None:
            return 0.0
        if self.num_classes is not None:
            return _SHARE_OF_CLASS / self.num_classes
        if self.class_counts is not None:
            return _SHARE_OF_CLASS * min(self.class_counts) / sum(self.class_counts)
        return self.threshold_fraction or THRESHOLD_FRACTION


@lists_args_of(Settings)
@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    """`Settings` for a whole model, and which parts of it they apply to.

    Args:
        layers: Names, globs, module types or a function of `(name, module)`; one or a list. A match may be
            the module before an activation, the activation module, or a block around them. The default is
            every hidden activation. An output activation is included only when named exactly. A function
            is asked only about modules that have no children. A type or a function may also be given by its
            path, such as "torch.nn.Tanh".
        overrides: Different `Settings` for some layers, by name, glob or type, such as
            `{"encoder.*": {"strength": 0.01}}`. Later entries win.
        schedule: Maps the optimizer step to a factor on every strength.
        every_n_steps: Apply the penalty at every n-th step only, n times as strongly.
        mask: Maps a batch to a tensor that is nonzero at the rows that count, to a dict of such tensors by
            layer name or glob, or to None for all rows. The default takes the `attention_mask`, if any.
        sync_ranks: Whether to sum evidence over all ranks, so that the split of a batch does not matter.
        backend: "auto" takes Triton on CUDA and Numba on a CPU, and PyTorch where neither can run.

    Example:
        >>> from ebr_lightning import EBRCallback
        >>> shared = Options(num_classes=10, layers="encoder.*")
        >>> EBRCallback(shared, every_n_steps=4).options.num_classes
        10
    """

    layers: Layers | None = None
    overrides: Mapping[Any, Mapping[str, Any]] | None = None
    schedule: Callable[[int], float] | None = None
    every_n_steps: int = 1
    mask: MaskFunction | None = None
    sync_ranks: bool = True
    backend: Backend = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("every_n_steps", check_count("every_n_steps", self.every_n_steps))
        check_choice("backend", self.backend, get_args(Backend))
        check_choice("sync_ranks", self.sync_ranks, (True, False))
        if self.layers is not None:
            selectors = as_selectors(self.layers)
            if isinstance(self.layers, Iterator):  # it can be read only once
                self._set("layers", selectors)
        if not isinstance(self.overrides, Mapping | None):
            raise TypeError(f"overrides must be a dict of settings by layer, not {self.overrides!r}.")
        for selector, changes in (self.overrides or {}).items():
            check_selector(selector, "overrides")
            if not isinstance(changes, Mapping):
                raise TypeError(
                    f"Each of overrides must be a dict such as {{'strength': 0.1}}, not {changes!r}."
                )
            self.overridden(changes)
        for name, argument in (("schedule", "step"), ("mask", "batch")):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise TypeError(f"{name} must be a function of the {argument}, not {getattr(self, name)!r}.")


class OptionKeywords(TypedDict, total=False):
    """The fields of `Options` as keyword arguments, for editors and LightningCLI."""

    threshold: float | None
    threshold_fraction: float | None
    num_classes: int | None
    class_counts: Sequence[float] | Mapping[Any, float] | None
    strength: float | None
    mode: Mode
    revive: bool
    layers: Layers | None
    overrides: Mapping[Any, Mapping[str, Any]] | None
    schedule: Callable[[int], float] | None
    every_n_steps: int
    mask: MaskFunction | None
    sync_ranks: bool
    backend: Backend


def combined(options: Options | None, keywords: OptionKeywords) -> Options:
    """`options`, or the defaults, with `keywords` in place of some."""
    if not isinstance(options, Options | None):
        raise TypeError(f"Give options by keyword or as an Options object, not as {options!r}.")
    return replace(options or Options(), **keywords)


lists_options = lists_args_of(Options)
"""Adds the options' descriptions to the docstring of a class or function that takes them."""


def _plain(value: Any) -> Any:
    """A tensor or an array as a Python number, or as a list of them."""
    return value.tolist() if hasattr(value, "tolist") else value
