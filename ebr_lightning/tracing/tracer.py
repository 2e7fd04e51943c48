"""`Tracer`: puts taps on a model, and hands each thread's passes to a watcher of its own."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Self

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ebr_lightning._core.checks import check_type
from ebr_lightning._core.pause import is_paused
from ebr_lightning._core.private import (
    mode_at,
    mode_count,
    never_compiled,
    only_callees_compiled,
    pop_mode,
    push_mode,
    wrap_recomputation,
)
from ebr_lightning.tracing import compiled
from ebr_lightning.tracing.listener import Listener
from ebr_lightning.tracing.masks import (
    MasksByTap,
    attention_mask_of,
    decoder_mask_of,
    mask_in_call,
    masked_tensors,
)
from ebr_lightning.tracing.operations import operation_of
from ebr_lightning.tracing.plan import Plan, Planner
from ebr_lightning.tracing.repeats import Repeater
from ebr_lightning.tracing.selection import Layers, Masks, as_selectors, matching
from ebr_lightning.tracing.tape import Entry
from ebr_lightning.tracing.taps import Tap, make_taps, why_unreachable

_MAX_PLANS = 16


class Tracer:
    """Watches `model` while attached. A context manager. Several can watch one model.

    Args:
        layers: Marks the taps that it picks as `selected`. By default all are.
        scoped: See `Watcher`.
        mask: Maps a batch to its masks. By default an `attention_mask` is looked for, in the batch and in
            the arguments of each model of tokens.
    """

    def __init__(
        self,
        model: nn.Module,
        listener: Listener,
        layers: Layers | None,
        scoped: bool = True,
        mask: Callable[[Any], Masks] | None = None,
    ) -> None:
        check_type("model", model, nn.Module, "an nn.Module")
        self.listener = listener
        self.taps = make_taps(model, self, listener.sees_no_grad)
        self.unreachable = {tap.name: reason for tap in self.taps if (reason := why_unreachable(tap))}
        self._masks_of, self.follows_calls = mask or attention_mask_of, mask is None
        self.decoder_mask: Tensor | None = None
        self.masks_differ = False
        """Whether layers have masks of their own, in place of one for all."""
        self.gauge: Tensor | None = None
        """If this is a vector of zeros that requires a gradient, compiled graphs report through it.

        Each run of a graph gets a copy. After backward, the copy's gradient has one number for each
        activation: the sum of the magnitudes of the gradient of that activation's output.
        """
        self.steps = 0
        """How often any thread has called `rewind`."""
        selectors = [] if layers is None else as_selectors(layers)
        if layers is not None:
            chosen = {tap for each in selectors for tap in matching(each, self.taps, "layers")}
            for tap in self.taps:
                tap.selected = tap in chosen
        owners = {id(each): (tap, tap.name_of(each) or "") for tap in self.taps for each in tap.parameters()}
        self._planner = Planner([each for each in selectors if isinstance(each, str)])
        self._plans: list[tuple[list[Entry], Collection[Tap], Plan]] = []
        self._mask_targets: dict[str, list[Tap]] = {}
        self._threads = _PerThread(self.taps[0], owners, listener, scoped)

    @property
    def watcher(self) -> "_Mode":
        """The calling thread's watcher."""
        return self._threads.watcher

    @property
    def mask(self) -> Any:
        """See `Watcher.mask`."""
        return self._threads.watcher.mask

    def attach(self) -> None:
        for tap in self.taps:
            tap.install()

    def detach(self) -> None:
        """Takes the taps off. It is safe to repeat, so it also finishes what Ctrl-C cut short."""
        for tap in self.taps:
            tap.remove()
        self._threads.watcher.stop()

    def __enter__(self) -> Self:
        self.attach()
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def close(self) -> None:
        """Ends its use. It and its taps form a cycle, which would keep the model alive for a while."""
        self.detach()
        for tap in {part for each in self.taps for part in (each, *each.parts)}:
            del tap.tracer
        vars(self).clear()

    def rewind(self) -> None:
        """Starts this thread on an empty tape, with no masks."""
        watcher = self._threads.watcher
        watcher.tape, watcher.expiry = watcher.new_tape(), math.inf
        self.steps += 1
        self._set_masks(None, None)

    def plan(self, ignored: Collection[Tap] = ()) -> Plan:
        """The plan of this thread's tape. A late branch or an unfrozen layer gives a new tape and plan."""
        entries = self.watcher.tape.entries
        for known, their_ignored, plan in self._plans:
            if known == entries and their_ignored == ignored:
                return plan
        plan = self._planner.plan(entries, ignored)
        self._plans = [(entries.copy(), ignored, plan), *self._plans[: _MAX_PLANS - 1]]
        return plan

    def taps_holding(self, parameters: Collection[Tensor]) -> set[Tap]:
        return {tap for tap in self.taps if any(each in parameters for each in tap.parameters())}

    def set_batch(self, batch: Any) -> None:
        """Applies this batch's masks until `rewind`."""
        masks: Any = self._masks_of(batch)
        if isinstance(masks, Tensor):
            self._note_masked(batch, masks)
        elif masks is not None:
            masks = self._by_tap(masks)
        self._set_masks(masks, decoder_mask_of(batch) if self.follows_calls and masks is not None else None)

    def keep_masks_for_recomputation(self) -> None:
        """A compiled graph depends on its mask, so a checkpoint must run it again with the same one."""
        wrap_recomputation(functools.partial(self._with_masks, (self.mask, self.decoder_mask)))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Also reports what runs outside any module's forward, as in a `training_step`."""
        watcher = self._threads.watcher
        is_outermost = not watcher.is_watching
        try:
            if is_outermost:
                watcher.start(is_scope=True)
            yield
        finally:
            if is_outermost:
                watcher.stop()

    @only_callees_compiled
    def run(self, tap: Tap, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Runs a tapped module."""
        if is_dynamo_compiling():
            return compiled.trace_module(tap, args, kwargs)
        watcher = self._threads.watcher
        if watcher.is_muted or is_paused():
            return tap.inner(*args, **kwargs)
        if not watcher.is_watching:
            return self._run_outermost(watcher, tap, args, kwargs)
        if tap.is_stock and len(args) == 1 and not kwargs:
            return watcher.run_stock(tap, args[0], self._run_module)
        return self._run_module(tap, args, kwargs)

    @only_callees_compiled
    def _run_module(self, tap: Tap, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Runs a tapped module inside a watched pass, with no shortcut."""
        watcher = self._threads.watcher
        if tap.is_whole:
            return (watcher.run_registered if tap.kind else watcher.run_source)(tap, tap.inner, args, kwargs)
        outer, outer_mask, output = watcher.enter(tap, args, kwargs), watcher.mask, None
        try:
            if tap.mask_inputs and self.follows_calls:
                watcher.use_mask(mask_in_call(tap, args, kwargs))
            output = tap.inner(*args, **kwargs)
            return output
        finally:
            if tap.mask_inputs:
                watcher.mask = outer_mask
            watcher.leave(outer, args, output)

    @only_callees_compiled
    def _with_masks(self, masks: tuple, run: Callable[..., Any], *args: Any) -> Any:
        outer = self._threads.watcher.mask, self.decoder_mask
        try:
            self._set_masks(*masks)
            return run(*args)
        finally:
            self._set_masks(*outer)

    @never_compiled
    def _set_masks(self, masks: Any, decoder_mask: Tensor | None) -> None:
        self._threads.watcher.mask, self.decoder_mask = masks, decoder_mask
        differed, self.masks_differ = self.masks_differ, type(masks) is MasksByTap
        for tap in self.taps if differed or self.masks_differ else ():
            tap.own_mask = masks.get(tap) if self.masks_differ else None

    @never_compiled
    def _note_masked(self, batch: Any, mask: Tensor) -> None:
        """Tags the masked tensors, so that a move of their rows is seen before they reach any weights."""
        self._threads.watcher.note_batch(masked_tensors(batch, mask))

    def _by_tap(self, masks: object) -> MasksByTap:
        if not isinstance(masks, Mapping):
            raise TypeError(
                f"mask must return a tensor, or a dict of them by layer, not {type(masks).__name__}."
            )
        found = MasksByTap()
        found.shape = tuple((pattern, getattr(mask, "shape", None)) for pattern, mask in masks.items())
        for pattern, mask in masks.items():
            if pattern not in self._mask_targets:
                self._mask_targets[pattern] = matching(pattern, self.taps, "mask")
            found |= dict.fromkeys(self._mask_targets[pattern], mask)
        return found

    @only_callees_compiled
    def _run_outermost(self, watcher: "_Mode", tap: Tap, args: tuple, kwargs: dict[str, Any]) -> Any:
        try:
            if not watcher.start(is_scope=False):
                return tap.inner(*args, **kwargs)
            output = self.run(tap, args, kwargs)
            watcher.stop()  # inside `try`, in case Ctrl-C comes just now
            return output
        except BaseException:
            if watcher.is_watching and not watcher.is_recomputing:
                watcher.tape = watcher.new_tape()  # half a pass must not join the next step
            watcher.stop()
            raise


class _Mode(Repeater, TorchFunctionMode):
    """A watcher that PyTorch calls for every operation, while it is on the thread's stack of modes."""

    @never_compiled
    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return compiled.trace_operation(self.root.tracer.gauge, function, args, kwargs)
        operation = operation_of(function)
        if not self.is_watching or operation.is_query:
            return function(*args, **kwargs)
        if operation.is_activation and len(args) == 1:
            return self.run_activation(operation, function, args[0], kwargs)
        if not operation.runs_modules:
            return self.run(operation, function, args, kwargs)
        # PyTorch has taken this mode off its stack for the call, so modules that run in it must put it back.
        with self.suspended():
            return function(*args, **kwargs)

    @never_compiled
    def start(self, is_scope: bool) -> bool:
        """Starts to watch operations, unless the pass that begins now does not count. Returns which."""
        if self.begin_pass(is_scope):
            self.is_watching = True
            push_mode(self)
        return self.is_watching

    @never_compiled
    def stop(self) -> None:
        count = mode_count()
        if count and mode_at(count - 1) is self:
            pop_mode()
        elif count and any(mode_at(at) is self for at in range(count)):
            # Ctrl-C has left another mode above this one, so this one is taken out from under it.
            for other in reversed([pop_mode() for _ in range(count)]):
                if other is not self:
                    push_mode(other)
        self.is_watching = self.is_muted = False
        self.tape.end_pass()


class _PerThread(threading.local):
    @never_compiled
    def __init__(
        self, root: Tap, owners: dict[int, tuple[Tap, str]], listener: Listener, scoped: bool
    ) -> None:
        self.watcher = _Mode(root, owners, listener, scoped)
