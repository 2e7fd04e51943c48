"""Which of a plan's calls are penalized for one loss. Steps that run alike share the answer."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ebr_kernels import Backend, Part, Pool, backend_name
from ebr_lightning.regularizer.table import FROZEN, UNREACHED, UNSELECTED, Layer, Row, Table
from ebr_lightning.tracing import Call, Form, Plan, Tap, Verdict
from ebr_lightning.tracing.dataflow import FEEDS_FROZEN, OUTPUT
from ebr_lightning.tracing.masks import UNMASKED, mask_obstacles, mask_of, rows_of
from ebr_lightning.tracing.tape import Op, Weights


class Pick(NamedTuple):
    """One penalized call."""

    position: int
    """Among the tape's calls."""
    verdict: Verdict
    layer: Layer
    form: Form


Run = tuple[Pick, ...]
"""The calls that the kernels take as one tensor. There are several if a compiled graph has joined them."""


class Choice(NamedTuple):
    """What is penalized for one loss."""

    runs: tuple[Run, ...]
    irregular: tuple[int, ...]
    """The indices of the runs whose kept tensor has a mask, several neuron axes, or other calls in it."""
    layers: tuple[Layer, ...]
    waiting: tuple[int, ...]
    """The positions of the calls that the loss does not reach."""
    skipped: tuple[int, ...]
    """The positions of the calls that it reaches, and whose kept tensor it has no use for."""
    later: Mapping[Layer, frozenset[Layer]]
    """For each layer, those that are computed from its last call."""
    depths: Mapping[Layer, int]
    """For each layer, the most penalized calls on any path through it."""
    exits: frozenset[Layer]
    """The layers that are the last before one of the model's heads."""
    rows: tuple[Row, ...]

    @property
    def picks(self) -> list[Pick]:
        return [pick for run in self.runs for pick in run]

    def pool(self, layers: Sequence[Layer], factors: Sequence[float]) -> Pool:
        """What the kernels take. `layers` include `self.layers`, and `factors` scale their strengths."""
        columns = {layer: at for at, layer in enumerate(layers)}
        parts = []
        for run in self.runs:
            _, kind, axes, _ = run[0].verdict.site
            neuron_dim = axes[0] if len(axes) == 1 else -1
            squash = None if run[0].form.is_sums else kind.squash
            parts.append(Part(tuple(columns[pick.layer] for pick in run), neuron_dim, squash))  # type: ignore[arg-type]
        rules = [
            layer.rule._replace(strength=layer.strength_at(self.depths[layer]) * factor)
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
            picks.append(Pick(at, verdict, layer, call.kept.form))
    runs = _runs(picks, calls)
    layers = {calls[pick.position].index: pick.layer for pick in picks}
    later, depths = _order(plan, layers)
    # A layer that is penalized in any of its calls is listed as penalized.
    rows += [row._replace(depth=depths[row.layer]) for row in rows if row.skipped is None]
    return Choice(
        runs,
        tuple(at for at, run in enumerate(runs) if _is_irregular(run, calls[run[0].position])),
        tuple(dict.fromkeys(pick.layer for run in runs for pick in run)),
        tuple(at for at, call in enumerate(calls) if call.index not in reached),
        tuple(
            at
            for at, call in enumerate(calls)
            if call.kept and call.index in reached and call.index not in layers
        ),
        later,
        depths,
        _exits(plan, layers, later),
        tuple(rows),
    )


def inputs_of(run: Run, call: Call, tensor: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """For an irregular run and its first call: what the kernels take, the mask, and the mask of its rows."""
    _, verdict, _, (is_sums, start) = run[0]
    axes: Any = verdict.site.axes
    if start is not None:
        dim, width = 1 if is_sums else axes[0], sum(pick.layer.width for pick in run)
        tensor = tensor if width == tensor.shape[dim] else tensor.narrow(dim, start, width)
    if is_sums:
        return tensor, None, None
    mask = mask_of(verdict, call)
    tensor, _, rows = rows_of(tensor, axes, mask)
    return tensor, mask, rows


def _runs(picks: Sequence[Pick], calls: Sequence[Call]) -> tuple[Run, ...]:
    runs: list[list[Pick]] = []
    ends: dict[tuple[int, int | None], list[Pick]] = {}  # by the tensor, and the neuron that would come next
    for pick in picks:
        tensor, start = calls[pick.position].kept.tensor, pick.form.start
        if (run := ends.pop((id(tensor), start), None)) is None:
            runs.append(run := [])
        run.append(pick)
        if start is not None and not pick.verdict.site.host.tracer.masks_differ:
            ends[id(tensor), start + pick.layer.width] = run
    return tuple(map(tuple, runs))


def _is_irregular(run: Run, call: Call) -> bool:
    (host, _, axes, _), (is_sums, start) = run[0].verdict.site, run[0].form
    has_mask = call.mask is not None or host.tracer.masks_differ
    return start is not None or (not is_sums and (has_mask or len(axes) > 1))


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


def _exits(plan: Plan, layers: dict[int, Layer], later: dict[Layer, frozenset[Layer]]) -> frozenset[Layer]:
    """`Choice.exits`. A head is a product with weights that no other such product follows."""
    heads_after: dict[int, frozenset[int]] = defaultdict(frozenset)
    for at, (step, _) in reversed(list(enumerate(plan.entries))):
        is_product = isinstance(step, Weights) and step.role is Op.PRODUCT
        for parent in plan.differentiable_parents(at):
            heads_after[parent] |= heads_after[at] or frozenset([at] * is_product)
    heads = {layer: heads_after[at] for at, layer in sorted(layers.items())}  # of each layer's last call
    return frozenset(layer for layer, own in heads.items() if own.difference(*map(heads.get, later[layer])))  # type: ignore[arg-type]
