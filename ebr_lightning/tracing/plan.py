"""Decides from a tape which activations are layers.

A layer is what weights compute from the batch, where it enters an elementwise nonlinearity whose output goes
on to further weights. Every candidate is a layer, or is left out by name with the reason.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ebr_lightning.tracing.activations import STEPS
from ebr_lightning.tracing.axes import IN_TRANSFORM, NO_WEIGHTS, UNTRACED
from ebr_lightning.tracing.dataflow import FEEDS_FROZEN, GATE, OUTPUT, Downstream, Upstream
from ebr_lightning.tracing.tape import UNWATCHED, Entry, Omission, Op, Site, Unknown, Weights
from ebr_lightning.tracing.taps import Tap, why_unreachable

FOLLOWS_ACTIVATION = "its input comes from another nonlinearity, and not from weights"
JOINED = "its rows come from different layers"
_UNKNOWN = "it ends in {}, which is no known activation: see register_activation"

NOT_LAYERS = (OUTPUT, FEEDS_FROZEN, GATE, FOLLOWS_ACTIVATION, NO_WEIGHTS)
"""The reasons that follow from the rule. Any other says that a true layer cannot be measured."""


class Verdict(NamedTuple):
    """On one call of an activation. Calls with the same name and kind are one layer, and pool their rows."""

    name: str
    site: Site
    sources: tuple[Tap, ...]
    """The last module with weights on each branch that feeds the activation, in the order that they ran."""
    reason: str | None
    """Why it is no layer, or None."""
    is_trainable: bool
    is_direct: bool
    """Whether the activation takes the source's output untouched."""
    row_moves: frozenset[Op]
    """What has moved its rows from where a mask of the batch has them."""
    precedes_weights: bool

    @property
    def source(self) -> Tap:
        """The module that names it."""
        return self.sources[-1]

    @property
    def taps(self) -> tuple[Tap, ...]:
        """The modules by which users can pick it."""
        return *self.sources, self.site.host

    @property
    def is_selected(self) -> bool:
        return any(tap.selected for tap in self.taps)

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
        weights = {at: step for at, (step, _) in enumerate(entries) if isinstance(step, Weights)}
        sites = {at: (step, parents[0]) for at, (step, parents) in enumerate(entries) if type(step) is Site}
        activated = {origin for _, z in sites.values() for origin in upstream.origins[z]}
        ran = frozenset(each.owner for each in weights.values() if each.owner)
        last_weights = max(weights, default=0)
        inputs: dict[int | None, dict[int, int]] = {}  # numbers the tensors that each run of weights gave
        verdicts, unseen, missed = {}, {}, []

        for at, (site, z) in sites.items():
            origins, last = upstream.origins[z], upstream.nearest[z]
            sources = tuple(weights[each].owner or site.host for each in origins[:-1])
            namer = Weights(Op.PLAIN, None, (), False) if last is None else weights[last]
            sources += (namer.owner or site.host,)
            numbers = {} if last is None else inputs.setdefault(last, {})
            name = self._name(sources[-1], namer, numbers.setdefault(z, len(numbers)))
            reason = self._reason(site, sources, upstream, z, downstream.role(at, site, sources[-1]))
            # Most uses of topk, such as routing and accuracy, are no candidates. Some only make a mask.
            if site.kind.name != "topk" or reason not in (OUTPUT, FOLLOWS_ACTIVATION):
                is_trainable = any(upstream.is_trainable[origin] for origin in origins)
                flags = is_trainable, origins == (z,), upstream.row_moves[z], at < last_weights
                verdicts[at] = Verdict(name, site, sources, reason, *flags)
            elif origins and downstream.is_bare[z] and sources[-1].selected:
                unseen[name] = _UNKNOWN.format("a mask from topk")

        for at, (step, parents) in enumerate(entries):
            # A module that ran both in and out of sight is judged by the run that was seen.
            if isinstance(step, Omission) and not (step.reason is UNWATCHED and step.host in ran):
                unseen[step.host.name or "(model)"] = step.reason
            # A straight-through estimator detaches a step function's output, and passes its input on.
            is_passed_by = isinstance(step, Unknown) and step.name in STEPS and downstream.is_bare[parents[0]]
            for origin in upstream.origins[at] if downstream.is_bare[at] or is_passed_by else ():
                why = _why_unseen(step, downstream.is_seen[origin], origin in activated)
                owner = weights[origin].owner
                if why and owner and owner.selected and owner not in ignored and not why_unreachable(owner):
                    unseen.setdefault(owner.name or "(model)", why)
                    if step is Op.MISSED and weights[origin].is_trainable:
                        missed.append(owner)
        return Plan(verdicts, unseen, tuple(dict.fromkeys(missed)), ran, entries)

    def _name(self, source: Tap, weights: Weights, number: int) -> str:
        slot = weights.slot
        key = source, slot, weights.is_transposed, number
        if key not in self._names:
            name = source.name or "(model)"
            if len(slot) > 1:  # a part of a parameter, such as one expert's
                name = f"{source.name}.{slot[0]}[{', '.join(slot[1:])}]".lstrip(".")
            self._uses[name] += 1
            self._names[key] = name + (f"#{self._uses[name]}" if self._uses[name] > 1 else "")
        return self._names[key]

    def _reason(
        self, site: Site, sources: tuple[Tap, ...], upstream: Upstream, z: int, role: str | None
    ) -> str | None:
        is_named = any(tap.name in self._named for tap in sources + (site.host,) * site.host.is_activation)
        if site.axes is IN_TRANSFORM:  # neither its weights nor the use of its output can be followed
            return IN_TRANSFORM
        if upstream.nearest[z] is None and site.axes in (NO_WEIGHTS, UNTRACED):
            return NO_WEIGHTS
        if role == OUTPUT and not is_named:
            return OUTPUT
        if not upstream.origins[z]:
            return FOLLOWS_ACTIVATION
        if isinstance(site.axes, str):
            return site.axes
        return JOINED if upstream.is_joined[z] else None if is_named else role


def _why_unseen(step: object, is_seen_elsewhere: bool, is_activated: bool) -> str | None:
    """For a step between weights and further weights: why it may be a nonlinearity that gave no `Site`."""
    if isinstance(step, Unknown) and not why_unreachable(step.host):
        # Next to a known activation, a step function is only a mask on the same layer.
        return None if is_activated and step.name in STEPS else _UNKNOWN.format(step.name)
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
