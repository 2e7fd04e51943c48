"""Decides from a tape which activations are layers.

A layer is what weights compute from the batch, where it enters an elementwise nonlinearity whose output goes
on to further weights. Every candidate is a layer, or is left out by name with the reason.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ebr_lightning.tracing.axes import NO_WEIGHTS, UNTRACED
from ebr_lightning.tracing.dataflow import FEEDS_FROZEN, GATE, OUTPUT, Downstream, Upstream
from ebr_lightning.tracing.tape import Entry, Omission, Op, Site, Unknown, Weights
from ebr_lightning.tracing.taps import Tap, why_unreachable

FOLLOWS_ACTIVATION = "its input comes from another nonlinearity, and not from weights"
JOINED = "its rows come from different layers"
UNWATCHED = "its activation runs where it cannot be watched"

NOT_LAYERS = (OUTPUT, FEEDS_FROZEN, GATE, FOLLOWS_ACTIVATION, NO_WEIGHTS)
"""The reasons that follow from the rule. Any other says that a true layer cannot be measured."""


class Verdict(NamedTuple):
    """On one call of an activation. Calls with the same name and kind are one layer, and pool their rows."""

    name: str
    site: Site
    source: Tap
    """The module that names it: the last with weights before the activation."""
    reason: str | None
    """Why it is no layer, or None."""
    is_trainable: bool
    is_direct: bool
    """Whether the activation takes the source's output untouched."""
    is_routed: bool
    """Whether its rows were picked by index, so that a mask of the batch says nothing about them."""
    precedes_weights: bool

    @property
    def is_selected(self) -> bool:
        return self.source.selected or self.site.host.selected

    @property
    def label(self) -> str:
        return f"{self.name} ({self.site.kind.name})"

    def changed_width(self, before: int) -> RuntimeError:
        return RuntimeError(
            f"{self.label} had {before} neurons and now has {self.site.width}. Leave it out with `layers`."
        )


@dataclass(frozen=True, eq=False)
class Plan:
    """What one tape holds."""

    verdicts: Mapping[int, Verdict]
    """One for each call of an activation, by the index of its entry."""
    unseen: Mapping[str, str]
    """The candidates that have no known activation to give a verdict on, by name, with the reason."""
    missed: tuple[Tap, ...]
    """The sources whose output went through a known activation that was not reported."""
    sources: frozenset[Tap]
    """All modules whose weights ran."""
    entries: Sequence[Entry]

    def behind(self, index: int | None) -> set[int]:
        """The entries that a gradient reaches from this one."""
        found = set() if index is None else {index}
        for at in reversed(range(0 if index is None else index + 1)):
            if at in found:
                found.update(self.differentiable_parents(at))
        # A loss on the derivative of the output reads an activation's input, and may never read its output.
        derived = {parents for at in found for step, parents in [self.entries[at]] if step is Op.MISSED}
        return found | {at for at in self.verdicts if self.entries[at][1] in derived}

    def differentiable_parents(self, index: int) -> tuple[int, ...]:
        step, parents = self.entries[index]
        return () if step is Op.DISCRETE else parents


class Planner:
    """Plans a model's tapes. It remembers the names that it gave, so that they hold from step to step."""

    def __init__(self, named: Collection[str]) -> None:
        self._named = named
        """Modules that the user named exactly, whose activation is wanted even as an output or a gate."""
        self._names: dict[tuple, str] = {}
        self._uses: Counter[str] = Counter()

    def plan(self, entries: Sequence[Entry], ignored: Collection[Tap] = ()) -> Plan:
        """`ignored` are sources that count as no part of the model."""
        entries = _with_orphans_adopted(entries)
        upstream = Upstream(entries)
        downstream = Downstream(entries, upstream, ignored)
        last_weights = max(
            (at for at, (step, _) in enumerate(entries) if isinstance(step, Weights)), default=0
        )
        verdicts, unseen, missed = {}, {}, []
        activated = {
            each
            for step, parents in entries
            if isinstance(step, Site)
            for each in upstream.origins[parents[0]]
        }
        inputs: dict[int, list[int]] = {}  # for each run of weights, the tensors from it that were activated

        def name_after(origin: int | None, host: Tap, z: int) -> tuple[str, Tap]:
            weights = None if origin is None else entries[origin][0]
            source, slot = (
                (weights.owner or host, weights.slot) if isinstance(weights, Weights) else (host, ())
            )
            earlier = [z] if origin is None else inputs.setdefault(origin, [])
            if z not in earlier:
                earlier.append(z)
            return self._name(source, slot, earlier.index(z)), source

        for at, (step, parents) in enumerate(entries):
            if isinstance(step, Site):
                (parent,) = parents
                origins = upstream.origins[parent]
                name, source = name_after(upstream.nearest[parent], step.host, parent)
                reason = self._reason(step, source, upstream, parent, downstream.role(at, step, source))
                # Most uses of topk, such as routing and accuracy, are no candidates.
                if step.kind.name != "topk" or reason not in (OUTPUT, FOLLOWS_ACTIVATION):
                    is_trainable = any(upstream.is_trainable[origin] for origin in origins)
                    flags = is_trainable, origins == (parent,), upstream.is_routed[parent], at < last_weights
                    verdicts[at] = Verdict(name, step, source, reason, *flags)
            elif isinstance(step, Omission):
                unseen[step.host.name or "(model)"] = step.reason
            elif downstream.is_bare[at]:
                for origin in upstream.origins[at]:
                    weights, why = (
                        entries[origin][0],
                        _why_unseen(step, downstream.is_seen[origin], origin in activated),
                    )
                    assert isinstance(weights, Weights)
                    if (
                        why
                        and weights.owner
                        and weights.owner.selected
                        and weights.owner not in ignored
                        and not why_unreachable(weights.owner)
                    ):
                        unseen.setdefault(weights.owner.name or "(model)", why)
                        if step is Op.MISSED and weights.is_trainable:
                            missed.append(weights.owner)
        sources = frozenset(step.owner for step, _ in entries if isinstance(step, Weights) and step.owner)
        return Plan(verdicts, unseen, tuple(dict.fromkeys(missed)), sources, entries)

    def _name(self, source: Tap, slot: tuple, ordinal: int) -> str:
        key = source, slot, ordinal
        if key not in self._names:
            name = source.name or "(model)"
            if len(slot) > 1:  # a part of a parameter, such as one expert's
                name = f"{source.name}.{slot[0]}[{', '.join(slot[1:])}]".lstrip(".")
            self._uses[name] += 1
            self._names[key] = name + (f"#{self._uses[name]}" if self._uses[name] > 1 else "")
        return self._names[key]

    def _reason(
        self, site: Site, source: Tap, upstream: Upstream, parent: int, role: str | None
    ) -> str | None:
        is_named = source.name in self._named or (site.host.is_activation and site.host.name in self._named)
        if upstream.nearest[parent] is None and site.axes in (NO_WEIGHTS, UNTRACED):
            return NO_WEIGHTS
        if role == OUTPUT and not is_named:
            return OUTPUT
        if not upstream.origins[parent]:
            return FOLLOWS_ACTIVATION
        if isinstance(site.axes, str):
            return site.axes
        return JOINED if upstream.is_joined[parent] else None if is_named else role


def _why_unseen(step: object, is_seen_elsewhere: bool, is_activated: bool) -> str | None:
    """For a step between weights and further weights: why it may be a nonlinearity that gave no `Site`."""
    if isinstance(step, Unknown) and not why_unreachable(step.host):
        return f"it ends in {step.name}, which is no known activation: see register_activation"
    # The derivative of an activation, which a physics loss holds, may be built from other activations.
    is_missed = step is Op.MISSED and not is_activated
    return UNWATCHED if is_missed or (step is Op.UNSEEN and not is_seen_elsewhere) else None


def _with_orphans_adopted(entries: Sequence[Entry]) -> Sequence[Entry]:
    """Without gradients, a tensor from unseen code is taken to come from those that nothing has read."""
    read = {parent for _, parents in entries for parent in parents}
    adopted: list[Entry] = []
    unread: list[int] = []
    for at, (step, parents) in enumerate(entries):
        if step is Op.ORPHAN:
            step, parents, unread = Op.UNSEEN, tuple(unread), []
        elif step is Op.INPUT:
            unread = []
        elif at not in read:
            unread.append(at)
        adopted.append((step, parents))
    return adopted
