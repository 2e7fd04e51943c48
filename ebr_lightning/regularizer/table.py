"""Gives each layer its rule, and keeps the table that tells users what is penalized and why not."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ebr_kernels import Rule
from ebr_lightning._core.text import in_columns
from ebr_lightning.options import Options, Settings, default_strength
from ebr_lightning.tracing import Tap, Tracer, Verdict
from ebr_lightning.tracing.axes import NO_WEIGHTS as FROZEN
from ebr_lightning.tracing.selection import matching

UNREACHED = "its output does not reach the loss"
UNSELECTED = "not in `layers`"
_HEADINGS = ("layer", "activation", "neurons", "axis", "back end", "penalty")


class Layer(NamedTuple):
    """All that another rank needs to know of a layer."""

    name: str
    activation: str
    width: int
    rule: Rule
    follows_task: bool
    """Whether its strength is the default, which `TaskScale` multiplies."""
    is_bounded: bool

    @property
    def label(self) -> str:
        return f"{self.name} ({self.activation})"

    def strength_at(self, depth: int) -> float:
        """Before `TaskScale`'s factor. The depth is no field, as it may differ between steps and ranks."""
        if self.follows_task:
            return default_strength(self.is_bounded, self.width or 1, max(depth, 1))
        return self.rule.strength


class Row(NamedTuple):
    layer: Layer
    axes: str
    backend: str
    skipped: str | None
    note: str | None
    depth: int = 0

    def cells(self) -> tuple[str, ...]:
        name, activation, width, rule, follows_task, _ = self.layer
        threshold = (
            f"{rule.threshold:g} rows" if rule.threshold else f"{rule.threshold_fraction:.3g} of the rows"
        )
        strength = f"{self.layer.strength_at(self.depth):.3g}{' x task' * follows_task}"
        status = f"skipped: {self.skipped}" if self.skipped else f"strength {strength}, threshold {threshold}"
        return (
            name,
            activation,
            str(width or ""),
            self.axes,
            self.backend,
            f"{status}; {self.note}" if self.note else status,
        )


class Table:
    """Every layer seen so far, as it was when it last ran."""

    def __init__(self, tracer: Tracer, options: Options) -> None:
        self._tracer, self._options = tracer, options
        self._overrides = [
            (set(matching(selector, tracer.taps, "overrides")), changes)
            for selector, changes in (options.overrides or {}).items()
        ]
        self.rows: dict[tuple[str, str], Row] = {}
        self.unseen = dict(tracer.unreachable)
        self._hosts: set[Tap] = set()
        """The modules that have called an activation."""
        self.revision = 0
        """Rises whenever the rows may have changed."""
        self._penalized: dict[tuple[str, str], Layer] = {}

    def layer(self, verdict: Verdict, is_penalized: bool) -> Layer:
        host, kind, _, width = verdict.site
        self._hosts.add(host)
        known = self._penalized.get((verdict.name, kind.name))
        if known is not None and known.width == width:
            return known
        if known is not None and is_penalized:
            raise verdict.changed_width(known.width)
        settings: Settings = self._options
        for taps, changes in self._overrides:
            if not taps.isdisjoint(verdict.taps):
                settings = settings.overridden(changes)
        rule = settings.rule(kind.radial)
        layer = Layer(verdict.name, kind.name, width, rule, settings.strength is None, kind.bounded)
        if is_penalized:
            self._penalized[layer[:2]] = layer
        return layer

    def update(self, rows: Iterable[Row], unseen: Mapping[str, str]) -> None:
        """A pass that the loss ignores, such as a teacher's, says nothing new of a layer."""
        self.revision += 1
        self.unseen |= unseen
        for row in rows:
            if row.skipped != UNREACHED or row.layer[:2] not in self.rows:
                self.rows[row.layer[:2]] = row

    def candidates(self) -> list[Layer]:
        """The layers that are penalized, or may well be at a later step."""
        rows = self.rows.values()
        return [row.layer for row in rows if row.layer.width and row.skipped in (None, FROZEN, UNREACHED)]

    def lines(self) -> list[tuple[str, ...]]:
        taps = self._tracer.taps
        idle = {
            tap.name: "it has not run with gradients"
            for tap in taps
            if tap.is_activation and tap not in self._hosts
        }
        unseen = [(name, "", "", "", "", f"skipped: {why}") for name, why in (idle | self.unseen).items()]
        return [*(row.cells() for row in self.rows.values()), *unseen]

    def __str__(self) -> str:
        return aligned(self.lines())


def aligned(lines: Sequence[Sequence[str]]) -> str:
    return in_columns([_HEADINGS, *lines])
