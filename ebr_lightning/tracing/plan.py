"""Decides from a tape which activations are layers.

A layer is what weights compute from the batch, where it enters an elementwise nonlinearity whose output goes
on to further weights. Every candidate is a layer, or is left out by name with the reason.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from ebr_lightning.tracing.axes import NO_WEIGHTS, UNTRACED
from ebr_lightning.tracing.tape import Entry, Omission, Op, Site, Unknown, Weights
from ebr_lightning.tracing.taps import Tap, why_unreachable

OUTPUT = "it is an output"
FEEDS_FROZEN = "it is an output that feeds only a separate, frozen network"
GATE = "it is a gate or a scale: name it exactly in `layers` to include it"
FOLLOWS_ACTIVATION = "its input comes from another nonlinearity, and not from weights"
JOINED = "its rows come from different layers"
UNWATCHED = "its activation runs where it cannot be watched"

NOT_LAYERS = (OUTPUT, FEEDS_FROZEN, GATE, FOLLOWS_ACTIVATION, NO_WEIGHTS)
"""The reasons that follow from the rule. Any other says that a true layer cannot be measured."""

_ANY_NETWORK = 1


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
    """By the index of the activation's entry."""
    unseen: Mapping[str, str]
    """The candidates that have no known activation to give a verdict on, by name, with the reason."""
    missed: tuple[Tap, ...]
    """The sources whose output went through a known activation that was not reported."""
    sources: frozenset[Tap]
    """All whose weights ran."""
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
        upstream = _Upstream(entries)
        downstream = _Downstream(entries, upstream, ignored)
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
        self, site: Site, source: Tap, upstream: "_Upstream", parent: int, role: str | None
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


class _Upstream:
    """What each entry was computed from."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.origins: list[tuple[int, ...]] = []
        """The runs of weights that computed it, with no nonlinearity since."""
        self.nearest: list[int | None] = []
        """The last run of weights before it, nonlinearities or not."""
        self.is_routed: list[bool] = []
        self.is_joined: list[bool] = []
        self.is_trainable: dict[int, bool] = {}
        """Of each origin."""
        # Sets of weights and pools, as the bits of an integer.
        self.ancestors: list[int] = []
        self.pools_of: Counter[int] = Counter()
        self._bits: dict[int, int] = {}
        self._entries = entries
        for at, (step, parents) in enumerate(entries):
            self._add(at, step, parents)

    def _add(self, at: int, step: object, parents: tuple[int, ...]) -> None:
        ancestors = 0
        for parent in parents:
            ancestors |= self.ancestors[parent]
        origins = self.origins[parents[0]] if len(parents) == 1 else self._merged(parents)
        nearest = max((found for each in parents if (found := self.nearest[each]) is not None), default=None)
        is_joined = any(self.is_joined[parent] for parent in parents)
        if isinstance(step, Weights) or step is Op.POOL:
            self._bits[at] = 1 << len(self._bits)
            ancestors |= self._bits[at]
        if isinstance(step, Weights):
            # A bias or a norm moves the hyperplanes of the product before it.
            inherited = step.role is not Op.PRODUCT and any(self.is_trainable[each] for each in origins)
            self.is_trainable[at] = step.is_trainable or inherited
            if self._starts_a_layer(step, origins):
                origins, is_joined = (at,), False
            elif step.is_trainable:
                self.is_trainable[max(origins)] = True
        elif isinstance(step, Site) or step in (Op.SOFTMAX, Op.DISCRETE):
            origins, is_joined = (), False
        elif step is Op.JOIN:
            is_joined |= (
                len({self._entries[max(own)][0] for each in parents if (own := self.origins[each])}) > 1
            )
        elif step is Op.POOL and parents:
            self.pools_of[parents[0]] |= self._bits[at]
        is_routed = bool(parents) and step is not Op.SCATTER and all(self.is_routed[each] for each in parents)
        self.origins.append(origins)
        self.nearest.append(max(origins) if origins else nearest)
        self.is_routed.append(is_routed or step is Op.ROUTE)
        self.is_joined.append(is_joined)
        self.ancestors.append(ancestors)

    def _merged(self, parents: tuple[int, ...]) -> tuple[int, ...]:
        """In `f(h) + h`, the weights behind `h` are an earlier layer's."""
        found = {origin for parent in parents for origin in self.origins[parent]}
        behind = 0
        for origin in found:
            behind |= self.ancestors[origin] & ~self._bits[origin]
        return tuple(sorted(origin for origin in found if not behind & self._bits[origin]))

    def _starts_a_layer(self, weights: Weights, origins: tuple[int, ...]) -> bool:
        """A bias does not, but a module that only scales, such as a hand-written norm, names its layer."""
        if weights.role is not Op.AFFINE or not origins:
            return True
        before = self._entries[max(origins)][0]
        is_leaf = weights.owner is not None and not weights.owner.is_container
        return is_leaf and isinstance(before, Weights) and before.owner is not weights.owner


class _Downstream:
    """Which weights each entry goes on to.

    A frozen network counts only for its own activations, as to any other it is part of the loss. So what is
    reached is a set of networks, as the bits of an integer.
    """

    def __init__(self, entries: Sequence[Entry], upstream: _Upstream, ignored: Collection[Tap]) -> None:
        self._networks: dict[str, int] = {"": _ANY_NETWORK}
        paths = [
            step.owner.name.split(".")[:-1] for step, _ in entries if isinstance(step, Weights) and step.owner
        ]
        self._shared_depth = len(
            list(takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False)))
        )
        """How many modules lie around all the weights, as `self.model` does in a LightningModule."""
        self._direct = direct = [0] * len(entries)
        """The networks that it reaches as features."""
        self._gated = gated = [0] * len(entries)
        """The networks that it reaches only as a factor on other values."""
        pooled = {parents[0] for step, parents in entries if step is Op.POOL and parents}
        self.is_bare = [False] * len(entries)
        """Whether it reaches weights with no known activation, reduction or gate between."""
        self.is_seen = [False] * len(entries)
        """Whether it reaches weights or an activation without passing out of sight."""
        for at in reversed(range(len(entries))):
            step, parents = entries[at]
            to_weights, to_gates, is_bare, is_seen = direct[at], gated[at], self.is_bare[at], self.is_seen[at]
            # (h * w).sum(-1) is a product with weights, spelled in two steps.
            is_readout = at in pooled and any(isinstance(entries[each][0], Site) for each in parents)
            if isinstance(step, Weights) and (step.role is not Op.AFFINE or is_readout):
                to_weights, to_gates, is_seen = to_weights | to_gates, 0, True
                is_bare = step.owner not in ignored
                if step.owner is not None and step.owner not in ignored:
                    to_weights |= _ANY_NETWORK if step.is_trainable else self._network(step.owner)
            elif isinstance(step, Site):
                is_bare, is_seen = False, True
            elif step is Op.DISCRETE:
                to_weights = to_gates = 0
            elif step in (Op.UNSEEN, Op.MISSED):
                is_seen = False
            elif step in (Op.POOL, Op.SOFTMAX):
                is_bare = False
            for parent in parents:
                # Squeeze-excite scales the very tensor that it pooled, even where that is a single pixel.
                is_gate = step is Op.GATE or (
                    step is Op.MULTIPLY
                    and any(upstream.pools_of[other] & upstream.ancestors[parent] for other in parents)
                )
                direct[parent] |= 0 if is_gate else to_weights
                gated[parent] |= to_gates | to_weights if is_gate else to_gates
                self.is_bare[parent] |= is_bare and not is_gate
                self.is_seen[parent] |= is_seen

    def role(self, at: int, site: Site, source: Tap) -> str | None:
        """Why the activation at this entry is not hidden, or None."""
        reached = self._direct[at] | (0 if site.kind.may_gate else self._gated[at])
        if reached & (_ANY_NETWORK | self._network(source)):
            return None
        return FEEDS_FROZEN if reached else GATE if self._gated[at] else OUTPUT

    def _network(self, tap: Tap) -> int:
        name = next(iter(tap.name.split(".")[self._shared_depth : -1]), "")
        return self._networks.setdefault(name, 1 << len(self._networks))


def _why_unseen(step: object, is_seen_elsewhere: bool, is_activated: bool) -> str | None:
    """For a step between weights and further weights: why it may be a nonlinearity that gave no `Site`."""
    if isinstance(step, Unknown) and not why_unreachable(step.host):
        return f"it ends in {step.name}, which is no known activation: see register_activation"
    # The derivative of an activation, which a physics loss holds, may be built from other activations.
    is_missed = step is Op.MISSED and not is_activated
    return UNWATCHED if is_missed or (step is Op.UNSEEN and not is_seen_elsewhere) else None


def _with_orphans_adopted(entries: Sequence[Entry]) -> Sequence[Entry]:
    """With no graph to ask, a tensor of unknown origin is taken to come from those that nothing else read."""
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
