"""Which of a plan's calls are penalized for one loss. Steps that run alike share the answer."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import Tensor

from ebr_kernels import Backend, backend_name
from ebr_kernels.memo import Memo
from ebr_lightning.regularizer.inputs import Inputs, Pick
from ebr_lightning.regularizer.order import Order, order_of
from ebr_lightning.regularizer.table import FROZEN, UNREACHED, UNSELECTED, Layer, Row, Table
from ebr_lightning.tracing import Call, Plan, Tap, Tracer, Verdict
from ebr_lightning.tracing.dataflow import FEEDS_FROZEN, OUTPUT
from ebr_lightning.tracing.masks import UNMASKED, mask_obstacles
from ebr_lightning.tracing.tape import Flow

_ALL = -1  # in place of the entry of a loss, when none is given


@dataclass(frozen=True, eq=False)
class Choice:
    """What is penalized for one loss. Calls go by their position on the tape."""

    plan: Plan
    picks: Sequence[Pick]
    inputs: Inputs
    order: Order
    waiting: Sequence[int]
    """The calls that the loss does not reach. They stay on the tape for another loss."""
    unused: Sequence[int]
    """The calls that it reaches, and whose kept tensor it has no use for."""
    rows: Sequence[Row]

    def row_counts(self, calls: Sequence[Call]) -> dict[Layer, int]:
        counts: Counter[Layer] = Counter()
        for pick in self.picks:
            counts[pick.layer] += calls[pick.position].shape.numel() // pick.layer.width
        return counts


class Chooser:
    """Makes the choices for one model, remembers them, and keeps its table up to date."""

    def __init__(self, tracer: Tracer, table: Table, backend: Backend) -> None:
        self._tracer, self._table, self._backend = tracer, table, backend
        self._known: Memo[tuple, Choice] = Memo()
        self.last: Choice | None = None

    def take(self, loss: Tensor | None, ignored: Collection[Tap]) -> tuple[Choice, list[Call]]:
        """The choice for this thread's tape, and its calls. Only the waiting ones stay on the tape.

        Args:
            loss: None stands for a loss that reaches every call.
            ignored: Sources that count as no part of the model.
        """
        tracer = self._tracer
        watcher = tracer.watcher
        end = _ALL if loss is None else tag.index if isinstance(tag := watcher.tag_of(loss), Flow) else None
        plan, calls = tracer.plan(ignored), watcher.tape.calls
        # Shapes matter only where a mask has to fit them, so a new batch size seldom needs a new choice.
        key: tuple = (
            plan,
            end,
            *[call.index for call in calls],
            *[call.kept and call.kept.form for call in calls],
            *[(index, shape, mask.shape) for index, shape, _, mask in calls if mask is not None],
        )
        if (choice := self._known.get(key)) is None:
            reached = range(len(plan.entries)) if end == _ALL else plan.behind(end)
            choice = self._known[key] = self._choose(plan, calls, reached, ignored)
        if choice is not self.last:
            self.last = choice
            self._table.update(choice.rows, plan.unseen)
        watcher.tape.calls = [calls[position] for position in choice.waiting]
        return choice, calls

    def _choose(
        self, plan: Plan, calls: Sequence[Call], reached: Collection[int], ignored: Collection[Tap]
    ) -> Choice:
        verdicts = {at: each for at, call in enumerate(calls) if (each := plan.verdicts.get(call.index))}
        verdicts = {at: each for at, each in verdicts.items() if each.source not in ignored}
        reasons = {
            at: _why_skipped(each, calls[at], calls[at].index in reached) for at, each in verdicts.items()
        }
        wanted = [at for at, reason in reasons.items() if reason is None]
        reasons.update(zip(wanted, mask_obstacles([(verdicts[at], calls[at]) for at in wanted]), strict=True))
        picks, rows = [], []
        for at, verdict in verdicts.items():
            _, shape, kept, _ = calls[at]
            skipped, note = (None, UNMASKED) if reasons[at] is UNMASKED else (reasons[at], None)
            layer, axes = self._table.layer(verdict, skipped is None), verdict.site.axes
            shown_axes = "" if isinstance(axes, str) else ", ".join(str(len(shape) + axis) for axis in axes)
            backend = "" if skipped else backend_name(self._backend, kept.tensor)
            rows.append(Row(layer, shown_axes if shape else "", backend, skipped, note))
            if skipped is None:
                picks.append(Pick(at, verdict, layer, kept.form))
        layers = {calls[pick.position].index: pick.layer for pick in picks}
        order = order_of(plan, layers)
        # Later rows replace earlier ones, so a layer that is penalized in any of its calls is listed as such.
        rows += [row._replace(depth=order.depths[row.layer]) for row in rows if row.skipped is None]
        waiting = [at for at, call in enumerate(calls) if call.index not in reached]
        unused = [
            at
            for at, (index, _, kept, _) in enumerate(calls)
            if kept and index in reached and index not in layers
        ]
        return Choice(plan, picks, Inputs(picks, calls), order, waiting, unused, rows)


def _why_skipped(verdict: Verdict, call: Call, is_reached: bool) -> str | None:
    if not verdict.is_selected:
        return UNSELECTED
    if verdict.reason not in (None, OUTPUT, FEEDS_FROZEN):
        return verdict.reason
    if not verdict.is_trainable or (call.kept is None and verdict.reason is None):
        return FROZEN
    return verdict.reason if is_reached else UNREACHED
