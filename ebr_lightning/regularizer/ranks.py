"""Sums evidence over ranks with one all-reduce, whichever layers each rank happened to run."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ebr_lightning._core.ranks import gathered
from ebr_lightning.regularizer.table import Layer
from ebr_lightning.tracing import Tap

T = TypeVar("T")
AllReduce = Callable[[Tensor], tuple[Tensor, float]]


class _NewsElsewhereError(Exception):
    """Another rank has met a layer that has no column yet."""


class RankSum:
    """Keeps the order of the layers in the all-reduce's buffer, on which all ranks must agree.

    A rank that meets a new layer says so in the buffer's last column, and all then agree on a new order.
    Reading that flag waits for the GPU, so it stops once every trainable module has run on some rank.
    From then on a new layer must come to all ranks at the same step, as one that is unfrozen does.
    """

    def __init__(self, taps: Collection[Tap]) -> None:
        self.order: tuple[Layer, ...] = ()
        self.total_rows: dict[Layer, int] = {}
        """Each layer's rows on all ranks, in the step in which the ranks last agreed on the order."""
        self._known: set[Layer] = set()
        self._awaited = {tap for tap in taps if tap.is_source and not tap.is_container and tap.is_trainable()}
        self._is_open = True

    def __call__(
        self,
        penalty: Callable[[tuple[Layer, ...], AllReduce], T],
        layers: Collection[Layer],
        sources: Collection[Tap],
        report: Callable[[], tuple[dict[Layer, int], list[Layer]]],
        like: Tensor,
    ) -> T:
        """Returns `penalty(order, all_reduce)`.

        Args:
            layers: Those that this rank penalizes now.
            sources: The modules whose weights ran on this rank.
            report: Gives the rows of those layers, and all layers that may join later, as a frozen one can.
            like: Has the dtype and the device of the sums.
        """
        ran = {tap.name for tap in self._awaited if tap in sources or tap.ran_without_grad}
        if self.order and not ran and self._known.issuperset(layers):
            with contextlib.suppress(_NewsElsewhereError):
                return penalty(self.order, self._all_reduce)
        else:
            flags = _with_flag(like.new_zeros(3, sum(layer.width for layer in self.order)), True)[1]
            if not self._is_open and flags != dist.get_world_size():
                new = ", ".join(layer.label for layer in layers if layer not in self._known)
                raise RuntimeError(
                    f"{new} first ran, on some ranks only, after the ranks had agreed on the model's "
                    "layers. Run it in the first step too, leave it out with `layers`, or pass "
                    "sync_ranks=False."
                )
        self._agree(ran, *report())
        return penalty(self.order, lambda local: (_with_flag(local, False)[0], dist.get_world_size()))

    def _agree(self, ran: set[str], rows: dict[Layer, int], candidates: list[Layer]) -> None:
        total: Counter[Layer] = Counter()
        for their_sources, their_rows, their_candidates in gathered((ran, rows, candidates)):
            total.update(their_rows)
            self._awaited = {tap for tap in self._awaited if tap.name not in their_sources}
            self.order = tuple(dict.fromkeys([*self.order, *their_rows, *their_candidates]))
        self._known, self.total_rows = set(self.order), dict(total)
        self._is_open = bool(self._awaited) or not self.order

    def _all_reduce(self, local: Tensor) -> tuple[Tensor, float]:
        total, flags = _with_flag(local, False)
        if self._is_open and flags:
            raise _NewsElsewhereError
        # Data parallelism averages the ranks' gradients, and these must add up.
        return total, dist.get_world_size()


def _with_flag(local: Tensor, has_news: bool) -> tuple[Tensor, Tensor]:
    """The sum over ranks, and how many of them have news."""
    buffer = torch.cat([local, local.new_full((3, 1), has_news)], 1)
    dist.all_reduce(buffer)
    return buffer[:, :-1].contiguous(), buffer[0, -1]
