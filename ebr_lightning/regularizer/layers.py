"""Decides which recorded activations are penalized, by what rule, and says so."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ebr_kernels import Rule
from ebr_lightning.options import Options
from ebr_lightning.regularizer.log import Call
from ebr_lightning.settings import Settings
from ebr_lightning.tracing import HiddenTest, Node, Site, Tap, Tracer
from ebr_lightning.tracing.graph import activated
from ebr_lightning.tracing.selection import is_named_exactly, matching

FROZEN = "its weights are frozen, or it has none"
UNREACHED = "its output does not reach the loss"


class Spec(NamedTuple):
    """All that another rank needs to know of a layer."""

    name: str
    activation: str
    width: int
    rule: Rule

    @property
    def label(self) -> str:
        return f"{self.name} ({self.activation})"

    def check_width(self, call: Call) -> None:
        if call.width != self.width:
            raise RuntimeError(
                f"{self.label} had {self.width} neurons and now has {call.width}, so its axis "
                f"{call.site.neuron_dim} does not hold neurons. Leave it out with `layers`."
            )


class Layer:
    def __init__(self, call: Call, rule: Rule) -> None:
        self.spec = Spec(call.site.name, call.site.kind.name, call.width, rule)
        self.neuron_dim = call.site.neuron_dim
        self.is_hidden: bool | None = None
        self.skipped: str | None = UNREACHED
        """Why it was left out when it last ran."""
        self.unused_calls: set[int] = set()
        """Which of a step's calls the loss ignored, when the graph was last visible."""


class Catalogue:
    """Every layer seen so far."""

    def __init__(self, tracer: Tracer, options: Options) -> None:
        self.layers: dict[tuple, Layer] = {}
        self._tracer = tracer
        self._options = options
        self._overrides = [
            (set(matching(selector, tracer.taps, "overrides")), changes)
            for selector, changes in (options.overrides or {}).items()
        ]
        self.hosts: set[Tap] = set()
        """Modules that have called an activation."""
        self._checked_sources: set[Tap] = set()

    def choose(
        self,
        calls: list[Call],
        reached: Collection[Node | None] | None,
        ignored: Collection[Tap],
        is_hidden: HiddenTest,
        partial: bool,
    ) -> tuple[list[tuple[Spec, Call]], list[Call]]:
        """The calls to penalize, and those that the loss does not reach. See `Engine.penalty`."""
        chosen, unreached = [], []
        last_index: dict[Layer, int] = {}
        for call in calls:
            layer = self.layers.get(call.key) or self._add(call)
            index = last_index[layer] = last_index.get(layer, -1) + 1
            if reached is None:
                is_used = True
            elif call.shape_carrier is not None:
                # A compiled graph is one node, so only an eager step shows what the loss ignores in it.
                is_used = index not in layer.unused_calls and call.compiled_node() in reached
            else:
                is_used = call.node in reached
                if is_used:
                    layer.unused_calls.discard(index)
                elif not partial:
                    layer.unused_calls.add(index)
            if not is_used:
                unreached.append(call)
            elif call.site.source not in ignored:
                layer.skipped = self._why_skipped(layer, call, is_hidden)
                if layer.skipped is None:
                    chosen.append((layer.spec, call))
        return chosen, unreached

    def find_missed(self, sources: Sequence[tuple[Tap, Node | None]], calls: Sequence[Call]) -> list[str]:
        """New layers whose activation shows in the graph though the tracer did not see it."""
        new = {tap for tap, _ in sources} - self._checked_sources
        if not new:
            return []
        quiet = {
            tap for tap in new - {call.site.source for call in calls} if tap.selected and tap.is_trainable()
        }
        missed = (
            sorted(tap.name for tap in quiet & activated(sources, {call.node for call in calls}))
            if quiet
            else []
        )
        self._tracer.unreachable |= dict.fromkeys(missed, "its activation runs where it cannot be watched")
        self._checked_sources |= {tap for tap in new if tap.name not in missed}
        return missed

    def candidates(self) -> list[Spec]:
        """The layers that are penalized, or may be at a later step."""
        return [layer.spec for layer in self.layers.values() if layer.skipped in (None, FROZEN, UNREACHED)]

    def _add(self, call: Call) -> Layer:
        return self.layers.setdefault(call.key, Layer(call, self._rule(call.site, call.width)))

    def _why_skipped(self, layer: Layer, call: Call, is_hidden: HiddenTest) -> str | None:
        """For a call that reaches the loss. None if it is penalized."""
        site = call.site
        if not site.selected:
            return "not in `layers`"
        if call.obstacle is not None:
            return call.obstacle
        is_trainable = site.source.is_trainable() or site.weights.is_trainable()
        if not is_trainable or (call.z is None and call.sums is None):
            return FROZEN
        if layer.is_hidden is None:
            is_named = is_named_exactly(site, self._options.layers)
            layer.is_hidden = is_named or is_hidden(site.source, call.node, call.sources_before)
        if not layer.is_hidden:
            return "an output: it feeds no further layer"
        layer.spec.check_width(call)
        return None

    def check_found_any(self) -> None:
        if not any(layer.skipped in (None, FROZEN) for layer in self.layers.values()):
            raise RuntimeError(
                "Found no hidden activation to regularize. Name an output activation exactly in `layers` to "
                f"include it, or declare a custom one with register_activation.\n{self.summary()}"
            )

    def summary(self, layers: Iterable[Layer] | None = None) -> str:
        """A table of the given layers; by default of all, and of the modules that could not be watched."""
        lines = [self._line(layer) for layer in (self.layers.values() if layers is None else layers)]
        if layers is None:
            idle = {
                tap.name: "it has not run with gradients"
                for tap in self._tracer.taps
                if tap.is_activation and tap not in self.hosts
            }
            lines += [
                (name, "", "", "", f"skipped: {why}")
                for name, why in (idle | self._tracer.unreachable).items()
            ]
        return _align([("layer", "activation", "neurons", "axis", "penalty"), *lines])

    def _line(self, layer: Layer) -> tuple[str, ...]:
        name, activation, width, rule = layer.spec
        threshold = (
            f"{rule.threshold:g} rows" if rule.threshold else f"{rule.threshold_fraction:.3g} of the rows"
        )
        status = (
            f"skipped: {layer.skipped}"
            if layer.skipped
            else f"strength {rule.strength:.3g}, threshold {threshold}"
        )
        return name, activation, str(width), str(layer.neuron_dim), status

    def _rule(self, site: Site, neurons: int) -> Rule:
        settings: Settings = self._options
        for taps, changes in self._overrides:
            if site.source in taps or site.host in taps:
                settings = settings.overridden(changes)
        return settings.rule(site.kind.bounded, site.kind.radial, neurons)


def _align(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
