"""From a model's recorded passes to its penalty. The regularizer and the callback each drive one of these."""

import contextlib
import functools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction

from ebr_kernels import Part, Pool, pooled_penalty
from ebr_lightning._core.checks import check_format_version, check_number
from ebr_lightning._core.ranks import is_distributed
from ebr_lightning.options import Options
from ebr_lightning.regularizer.checks import check_batch_size, check_masks
from ebr_lightning.regularizer.layers import Catalogue, Spec
from ebr_lightning.regularizer.log import Call
from ebr_lightning.regularizer.pooling import arrange, concatenate, sum_calls
from ebr_lightning.regularizer.ranks import RankSum
from ebr_lightning.regularizer.recorder import Recorder
from ebr_lightning.tracing import HiddenTest, Node, Tap, Tracer

FORMAT_VERSION = 1


class Engine:
    """With `follows_train_mode`, passes count only while `model.training`. A Trainer knows when it trains."""

    def __init__(self, model: nn.Module, options: Options, follows_train_mode: bool) -> None:
        self.options = options
        self.shortfall: Tensor | None = None
        self.has_real_batches = True
        """False while a tuner tries out batch sizes."""
        self._model = model
        self._recorder = Recorder(model, options.layers, options.backend, follows_train_mode)
        self.tracer = self._recorder.tracer
        self.catalogue = Catalogue(self.tracer, options)
        self._rank_sum = RankSum(
            [tap.name for tap in self.tracer.taps if tap.is_source and not tap.is_container]
        )
        self._calls: list[Call] = []
        self._sources: list[tuple[Tap, Node | None]] = []
        self._has_batch = self._batch_size_checked = False

    def attach(self) -> None:
        if self.tracer in Tracer.attached:
            return
        for other in Tracer.attached:
            if isinstance(other.listener, Recorder) and not other.modules.isdisjoint(self.tracer.modules):
                raise RuntimeError(
                    "This model already has an evidence regularizer, so its layers would count twice. Detach "
                    "that one first, and use `overrides` for settings that differ between layers."
                )
        self.tracer.attach()

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        self.attach()
        try:
            yield
        finally:
            self.tracer.detach()

    def set_batch(self, batch: Any) -> None:
        if self.options.mask is not None:
            self.tracer.set_masks(self.options.mask(batch))
            self._has_batch = True

    def penalty(
        self,
        step: int | None,
        reached: Collection[Node | None] | None,
        ignored: Collection[Tap] = (),
        partial: bool = False,
        remainder: bool = False,
    ) -> Tensor:
        """The penalty of the calls recorded so far, which it uses up.

        Args:
            step: The optimizer step, for the schedule.
            reached: The loss's graph. Calls outside it are not penalized, and wait for another loss.
            ignored: Sources that count as no part of the model.
            partial: The step has other losses too, so this one need not reach any layer.
            remainder: The user has just taken the penalty, and this is only for what ran since.
        """
        with DisableTorchFunction():
            scale = self._scale(step)
            is_synced = self.options.sync_ranks and is_distributed()
            self._collect()
            missed = self.catalogue.find_missed(self._sources, self._calls)
            if missed and self._recorder.follows_train_mode:  # a Trainer prints them in its table
                raise RuntimeError(
                    f"The activations after {', '.join(missed)} ran outside any module's forward. Put such "
                    "calls inside `with regularizer.watching():`, or leave these layers out with `layers`."
                )
            if not (self._calls or partial or is_synced):
                raise RuntimeError(self._why_nothing_ran())
            hosts = {call.site.host for call in self._calls}
            self.catalogue.hosts |= hosts
            is_hidden = HiddenTest(self._sources, ignored)
            chosen, self._calls = self.catalogue.choose(self._calls, reached, ignored, is_hidden, partial)
            if is_synced and remainder:  # ranks that took no penalty by hand make no second all-reduce
                if chosen:
                    raise RuntimeError(
                        f"{chosen[0][0].label} ran after ebr_penalty(), the step's one all-reduce. Call "
                        "it after the last forward pass."
                    )
                return self._no_sums().sum()
            specs, sums = self._pool(chosen, is_synced)
            if not (self._batch_size_checked or partial):
                self.catalogue.check_found_any()
            if not specs:
                return sums.sum()
            pool = _pool_of(tuple(specs))
            value, self.shortfall = pooled_penalty(
                pool, sums.split(pool.widths, 1), scale=scale, backend=self.options.backend
            )
            if value.requires_grad:
                self._recorder.guard_backward(value, hosts)
            return value

    def check_manual_step(self) -> None:
        """After a step of `partial` losses: none had to reach a layer, but the first step as a whole must."""
        if self._sources and not self._batch_size_checked:
            self.catalogue.check_found_any()

    def end_step(self) -> None:
        """Lets go of every tensor."""
        self._recorder.drain()
        self._calls, self._sources = [], []
        if self._has_batch:
            self.tracer.set_masks(None)
            self._has_batch = False

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "batch_size_checked": self._batch_size_checked}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_format(state)
        self._batch_size_checked = state["batch_size_checked"]

    def _collect(self) -> None:
        if self.options.mask is not None and not self._has_batch:
            raise RuntimeError(
                "The `mask` option needs the batch: call set_batch(batch) before the forward pass."
            )
        self._recorder.replay.reset()
        for event in self._recorder.drain():
            if isinstance(event, Call):
                event.sources_before = len(self._sources)
                self._calls.append(event)
            else:
                self._sources.append(event)

    def _pool(self, chosen: list[tuple[Spec, Call]], is_synced: bool) -> tuple[list[Spec], Tensor]:
        """The penalized layers and their sums, over repeated calls and over ranks."""
        for _, call in chosen:
            self._recorder.prepare(call)
        if self._has_batch:
            check_masks(chosen)
        specs, blocks = sum_calls(chosen, self.options.backend)
        sums = concatenate(blocks, 1) if blocks else self._no_sums()
        rows = functools.partial(_count_rows, chosen)
        if is_synced:
            sources = {tap.name for tap, _ in self._sources}
            sums, total_rows = self._rank_sum(specs, sums, rows, sources, self.catalogue.candidates)
            order = self._rank_sum.order
        else:
            order = list(dict.fromkeys(specs))
            sums, total_rows = arrange(specs, sums, order), {} if self._batch_size_checked else rows()
        # Only the first batch is judged, so that a short last one is never an error.
        if total_rows and not self._batch_size_checked and self.has_real_batches:
            check_batch_size(total_rows)
            self._batch_size_checked = True
        return order, sums

    def _no_sums(self) -> Tensor:
        like = next(self._model.parameters(), torch.empty(0))
        return torch.zeros(3, 0, dtype=torch.promote_types(like.dtype, torch.float32), device=like.device)

    def _scale(self, step: int | None) -> float:
        if self.options.schedule is None:
            return 1.0
        if step is None:
            raise TypeError("The `schedule` option needs the step: call penalty(step=...).")
        scale = float(self.options.schedule(step))
        check_number(f"schedule({step})", scale, allow_zero=True)
        return scale

    def _why_nothing_ran(self) -> str:
        if self._recorder.follows_train_mode and not self._model.training:
            return "The model is in eval mode, which is never regularized. Call model.train() first."
        return (
            "No activation ran with gradients since the last penalty or backward pass, so there is nothing "
            "to regularize. Call the model as model(x), outside no_grad; declare a custom activation with "
            "register_activation; checkpoint compiled code with use_reentrant=False; "
            "return None from a training_step to skip a batch.\n" + self.catalogue.summary()
        )


def check_format(state: Mapping[str, Any]) -> None:
    check_format_version("the evidence regularizer", state.get("format_version"), FORMAT_VERSION)


def _count_rows(chosen: list[tuple[Spec, Call]]) -> dict[Spec, int]:
    rows: Counter[Spec] = Counter()
    for spec, call in chosen:
        rows[spec] += call.rows
    return rows


@functools.lru_cache(maxsize=32)
def _pool_of(specs: tuple[Spec, ...]) -> Pool:
    parts = [Part(layer, 1, None) for layer in range(len(specs))]
    return Pool([spec.rule for spec in specs], [spec.width for spec in specs], parts)
