"""Matches modules against users' names, globs, types and predicates."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn

from ebr_lightning.tracing.cursor import Site
from ebr_lightning.tracing.taps import Tap

Selector = str | type[nn.Module] | Callable[[str, nn.Module], bool]
# LightningCLI can write a list of names back to its config only if that type is spelled out.
Layers = str | list[str] | Selector | Sequence[Selector]
Masks = Tensor | Mapping[str, Tensor] | None


def as_selectors(layers: Layers) -> list[Selector]:
    return [layers] if isinstance(layers, str) or callable(layers) else list(layers)


def matching(selector: Selector, taps: Sequence[Tap], option: str) -> list[Tap]:
    """The taps that `selector` picks. A name, glob or type also picks all that lies inside a match."""
    if isinstance(selector, nn.Module) or not (isinstance(selector, str) or callable(selector)):
        raise TypeError(
            f"{option} takes names, globs, module types or a function of (name, module), not {selector!r}."
        )
    found = [tap for tap in taps if _picks(selector, tap)]
    if not found:
        names = [tap.name for tap in taps if tap.name]
        close = difflib.get_close_matches(str(selector), names, n=5, cutoff=0.3) or names[:5]
        raise ValueError(
            f"{option}: {selector!r} matches no layer or activation. Names are those of "
            f"model.named_modules(), such as {', '.join(map(repr, close))}."
        )
    return found


def is_named_exactly(site: Site, layers: Layers | None) -> bool:
    """Such a layer is wanted even if it is an output."""
    names = as_selectors(layers or [])
    return site.source.name in names or (site.host.is_activation and site.host.name in names)


def _picks(selector: Selector, tap: Tap) -> bool:
    if isinstance(selector, str):
        return any(name == selector or fnmatchcase(name, selector) for name, _ in tap.lineage)
    if isinstance(selector, type):
        return any(isinstance(module, selector) for _, module in tap.lineage)
    # A predicate such as `"head" not in name` is true of every container, and would pick all.
    return not tap.is_container and selector(tap.name, tap.module)
