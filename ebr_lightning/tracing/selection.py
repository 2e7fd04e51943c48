"""Matches modules against users' names, globs, types and predicates."""

import difflib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from ebr_lightning.tracing.taps import Lineage, Tap, children_of

Selector = str | type[nn.Module] | Callable[[str, nn.Module], bool]
# LightningCLI can write a list of names back to its config only if that type is spelled out.
Layers = str | list[str] | Selector | Sequence[Selector]
Masks = Tensor | Mapping[str, Tensor] | None
# It returns `Masks`. If its type said so, LightningCLI would expect a subclass of Tensor, not a function.
MaskFunction = Callable[[Any], Any]


def as_selectors(layers: Layers) -> list[Selector]:
    """The option `layers` as a list, checked."""
    is_many = isinstance(layers, Iterable) and not isinstance(layers, str | Mapping | nn.Module)
    selectors: list = list(layers) if is_many else [layers]  # type: ignore[arg-type]
    if not selectors:
        raise ValueError("layers is empty. Name some layers, or pass None for all hidden ones.")
    for selector in selectors:
        check_selector(selector, "layers")
    return selectors


def check_selector(selector: object, option: str) -> None:
    if isinstance(selector, nn.Module) or not (isinstance(selector, str) or callable(selector)):
        raise TypeError(
            f"{option} takes names, globs, module types or a function of (name, module), not {selector!r}."
        )


def matching(selector: Selector, taps: Sequence[Tap], option: str) -> list[Tap]:
    """The taps that `selector` picks. A name, glob or type also picks all that lies inside a match."""
    check_selector(selector, option)
    found = []
    for test in _readings(selector):
        found = [tap for tap in taps if any(map(test, tap.lineages))]
        # One ReLU may serve many blocks. Picking it for one of them would pick the layers of all.
        if found := [tap for tap in found if tap.is_source or all(map(test, tap.lineages))] or found:
            break
    if not found:
        names = [tap.name for tap in taps if tap.name]
        close = difflib.get_close_matches(str(selector), names, n=5, cutoff=0.3) or names[:5]
        raise ValueError(
            f"{option}: {selector!r} matches no layer or activation. Names are those of "
            f"model.named_modules(), such as {', '.join(map(repr, close))}."
        )
    return found


def _readings(selector: Selector) -> Iterator[Callable[[Lineage], bool]]:
    """The ways to read `selector` as a test of a module's place. The first that picks anything counts."""
    if isinstance(selector, str):
        # A module's own name, such as "head[1]", is never read as a glob.
        yield lambda lineage: any(name == selector for name, _ in lineage)
        yield lambda lineage: any(fnmatchcase(name, selector) for name, _ in lineage)
        # YAML can give a type or a function only by its path, as "torch.nn.Tanh".
        home, _, name = selector.rpartition(".")
        if isinstance(named := getattr(sys.modules.get(home), name, None), type | FunctionType):
            yield from _readings(named)
    elif isinstance(selector, type):
        yield lambda lineage: any(isinstance(module, selector) for _, module in lineage)
    else:
        # A predicate such as `"head" not in name` is true of every container, and would pick all.
        yield lambda lineage: not children_of(lineage[-1][1]) and selector(*lineage[-1])
