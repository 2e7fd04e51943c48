"""Sums evidence over ranks with one all-reduce, whichever layers each rank happened to run."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ebr_lightning._core.ranks import gathered, with_gradient_of
from ebr_lightning.regularizer.layers import Spec
from ebr_lightning.regularizer.pooling import arrange


class RankSum:
    """Keeps the layout of the all-reduce's buffer, on which all ranks must agree.

    A rank that meets a new layer says so in the buffer's last column, and all then agree on a new layout.
    Reading that flag waits for the GPU, so it stops once every module with parameters has run somewhere.
    """

    def __init__(self, sources: Sequence[str]) -> None:
        self.order: list[Spec] = []
        self._known: set[Spec] = set()
        self._unseen_sources = set(sources)
        self._is_open = True

    def __call__(
        self,
        specs: list[Spec],
        sums: Tensor,
        rows: Callable[[], dict[Spec, int]],
        sources: set[str],
        candidates: Callable[[], list[Spec]],
    ) -> tuple[Tensor, dict[Spec, int]]:
        """The sums over all ranks, in `self.order`, and the total rows if a new layout was agreed.

        All `candidates` get their place at once, as a frozen one may join at any step.
        """
        has_news = not self._known.issuperset(specs) or not self._unseen_sources.isdisjoint(sources)
        if has_news and not self._is_open:
            new = ", ".join(spec.label for spec in specs if spec not in self._known)
            raise RuntimeError(
                f"{new} first ran after the ranks had agreed on the model's layers. Run it in the first "
                "step too, leave it out with `layers`, or pass sync_ranks=False."
            )
        if self._is_open and (has_news or not self.order):
            self._all_reduce(sums.new_zeros(3, sum(spec.width for spec in self.order)), has_news=True)
        else:
            local = arrange(specs, sums, self.order)
            total, anyone_has_news = self._all_reduce(local, has_news=False)
            if not (self._is_open and anyone_has_news):
                return with_gradient_of(local, total), {}
        total_rows = self._agree(rows(), sources, candidates())
        local = arrange(specs, sums, self.order)
        return with_gradient_of(local, self._all_reduce(local, has_news=False)[0]), total_rows

    def _agree(self, rows: dict[Spec, int], sources: set[str], candidates: list[Spec]) -> dict[Spec, int]:
        total: Counter[Spec] = Counter()
        for their_rows, their_sources, their_candidates in gathered((rows, sources, candidates)):
            total.update(their_rows)
            self._unseen_sources -= their_sources
            self.order = list(dict.fromkeys([*self.order, *their_rows, *their_candidates]))
        self._known = set(self.order)
        self._is_open = bool(self._unseen_sources) or not self.order
        return dict(total)

    @staticmethod
    def _all_reduce(local: Tensor, has_news: bool) -> tuple[Tensor, Tensor]:
        buffer = torch.cat([local.detach(), local.new_full((3, 1), has_news)], 1)
        dist.all_reduce(buffer)
        return buffer[:, :-1], buffer[0, -1]
