"""Which of a plan's calls are penalized for one loss. Steps that run alike share the answer."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ebr_kernels import Backend, Part, Pool, backend_name
from ebr_lightning.regularizer.table import FROZEN, UNREACHED, UNSELECTED, Layer, Row, Table
from ebr_lightning.tracing import Call, Plan, Tap, Verdict
from ebr_lightning.tracing.dataflow import FEEDS_FROZEN, OUTPUT
from ebr_lightning.tracing.masks import UNMASKED, mask_obstacles


class Pick(NamedTuple):
    """One penalized call."""

    position: int
    """Among the tape's calls."""
    verdict: Verdict
    layer: Layer
    is_sums: bool


class Choice(NamedTuple):
    picks: tuple[Pick, ...]
    layers: tuple[Layer, ...]
    waiting: tuple[int, ...]
    """The positions of the calls that the loss does not reach."""
    later: Mapping[Layer, frozenset[Layer]]
    """For each layer, those that are computed from its last call."""
    depths: Mapping[Layer, int]
    """For each layer, the most penalized calls on any path through it."""
    rows: tuple[Row, ...]

    def pool(self, layers: Sequence[Layer], factors: Sequence[float]) -> Pool:
        """What the kernels take. `layers` include `self.layers`, and `factors` scale their strengths."""
        columns = {layer: at for at, layer in enumerate(layers)}
        parts = []
        for _, verdict, layer, is_sums in self.picks:
            kind, axes = verdict.site.kind, verdict.site.axes
            neuron_dim = axes[0] if len(axes) == 1 else -1
            parts.append(Part(columns[layer], neuron_dim, None if is_sums else kind.squash))  # type: ignore[arg-type]
        rules = [
            layer.rule._replace(strength=layer.rule.strength * factor)
            for layer, factor in zip(layers, factors, strict=True)
        ]
        return Pool(rules, [layer.width for layer in layers], parts)

    def row_counts(self, calls: Sequence[Call]) -> dict[Layer, int]:
        counts: Counter[Layer] = Counter()
        for pick in self.picks:
            counts[pick.layer] += calls[pick.position].shape.numel() // pick.layer.width
        return counts


def choose(
    plan: Plan,
    calls: Sequence[Call],
    reached: Collection[int],
    ignored: Collection[Tap],
    table: Table,
    backend: Backend,
) -> Choice:
    """`reached` are the entries that the loss depends on. `ignored` sources count as no part of the model."""
    verdicts = {at: each for at, call in enumerate(calls) if (each := plan.verdicts.get(call.index))}
    verdicts = {at: each for at, each in verdicts.items() if each.source not in ignored}
    reasons = {at: _why_skipped(each, calls[at], calls[at].index in reached) for at, each in verdicts.items()}
    wanted = [at for at, reason in reasons.items() if reason is None]
    reasons.update(zip(wanted, mask_obstacles([(verdicts[at], calls[at]) for at in wanted]), strict=True))
    picks, rows = [], []
    for at, verdict in verdicts.items():
        call, axes = calls[at], verdict.site.axes
        skipped, note = (None, UNMASKED) if reasons[at] is UNMASKED else (reasons[at], None)
        layer = table.layer(verdict, skipped is None)
        has_axes = call.shape and not isinstance(axes, str)
        shown_axes = ", ".join(str(len(call.shape) + axis) for axis in axes) if has_axes else ""  # type: ignore[operator]
        rows.append(
            Row(layer, shown_axes, "" if skipped else backend_name(backend, call.kept.tensor), skipped, note)
        )
        if skipped is None:
            picks.append(Pick(at, verdict, layer, call.kept.is_sums))
    rows += [row for row in rows if row.skipped is None]  # penalized in any of its calls is penalized
    return Choice(
        tuple(picks),
        tuple(dict.fromkeys(pick.layer for pick in picks)),
        tuple(at for at, call in enumerate(calls) if call.index not in reached),
        *_order(plan, {calls[pick.position].index: pick.layer for pick in picks}),
        tuple(rows),
    )


def _why_skipped(verdict: Verdict, call: Call, is_reached: bool) -> str | None:
    if not verdict.is_selected:
        return UNSELECTED
    if verdict.reason not in (None, OUTPUT, FEEDS_FROZEN):
        return verdict.reason
    if not verdict.is_trainable or (call.kept is None and verdict.reason is None):
        return FROZEN
    return verdict.reason if is_reached else UNREACHED


def _order(plan: Plan, layers: dict[int, Layer]) -> tuple[dict[Layer, frozenset[Layer]], dict[Layer, int]]:
    """`Choice.later` and `Choice.depths`. `layers` are by the index of each call's entry."""
    following: dict[int, frozenset[Layer]] = defaultdict(frozenset)
    calls_after: Counter[int] = Counter()
    later: dict[Layer, frozenset[Layer]] = {}
    for at in reversed(range(len(plan.entries))):
        own = following.pop(at, frozenset())
        if at in layers:
            later.setdefault(layers[at], own)
            own |= {layers[at]}
        for parent in plan.differentiable_parents(at):
            following[parent] = following[parent] | own if following[parent] else own
            calls_after[parent] = max(calls_after[parent], calls_after[at] + (at in layers))
    calls_up_to: list[int] = []
    depths: Counter[Layer] = Counter()
    for at in range(len(plan.entries)):
        before = max((calls_up_to[parent] for parent in plan.differentiable_parents(at)), default=0)
        calls_up_to.append(before + (at in layers))
        if at in layers:
            depths[layers[at]] = max(depths[layers[at]], calls_up_to[at] + calls_after[at])
    return later, depths
