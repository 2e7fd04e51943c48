"""Spares small layers most of the watcher's work when they run just as they did in an earlier step.

What a call writes to the tape is remembered under a key that holds what the watcher decides by. When the key
comes again, the same is written again. Anything new, such as another batch size or an unfrozen layer, gives a
new key, and the call goes through the `Watcher` as usual. A *stock* module is one of `torch.nn`'s own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Size, Tensor, is_grad_enabled

from ebr_kernels.memo import Memo
from ebr_lightning._core.pause import is_paused
from ebr_lightning._core.private import (
    DisableTorchFunction,
    in_func_transform,
    mode_at,
    mode_count,
    never_compiled,
    node_of,
    pop_mode,
    push_mode,
)
from ebr_lightning.tracing.listener import Keep
from ebr_lightning.tracing.operations import Operation
from ebr_lightning.tracing.tape import Call, Entry, Flow, Op, Tag, new_record
from ebr_lightning.tracing.taps import Tap
from ebr_lightning.tracing.watcher import Place, Watcher

_MAX_REMEMBERED = 2**14
_NO_KEYWORDS: dict[str, Any] = {}


class Repeat(NamedTuple):
    """What one call on one tensor did to the tape and to the watcher."""

    entries: list[Entry]
    call: tuple[int, Size, Keep] | None
    """If it was an activation: the index of its entry, its shape, and the listener's shortcut."""
    tag: Tag | None
    """The tag of its output."""
    landmark: tuple[Flow, Size] | None
    """If it made its output a landmark: see `Tape.landmarks`."""
    place: Place
    """The watcher's place afterwards."""


class Repeater(Watcher):
    """A watcher that remembers what recurring calls wrote."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.remembered: Memo[tuple | None, Any] = Memo()
        """By key: a function's `Repeat`, a list of them for a module, or a compiled graph's recording."""
        self.remembered.limit = _MAX_REMEMBERED

    def run_activation(
        self, operation: Operation, function: Callable[..., Any], z: Tensor, kwargs: dict[str, Any]
    ) -> Any:
        """Does what `run` does, for `function(z, **kwargs)`."""
        options = self.host, *kwargs, *kwargs.values()
        key = None if self.is_muted or is_paused() else self._key(z, function, options)
        if repeat := self.remembered.get(key):
            return self._repeat(repeat, function, z, kwargs)
        # A key would keep a tensor among the options alive.
        if key is None or any(isinstance(option, Tensor) for option in kwargs.values()):
            return self.run(operation, function, (z,), kwargs)
        y, repeat = self._observed(self.run, operation, function, (z,), kwargs)
        self.remembered[key] = repeat
        return y

    @never_compiled
    def run_stock(self, tap: Tap, x: Tensor, run: Callable[[Tap, tuple, dict], Any]) -> Any:
        """Runs a stock layer, or a `Sequential` of them. `run` runs one module through the `Watcher`."""
        count, key, done = mode_count(), None, 0
        if count and mode_at(count - 1) is self:
            try:
                # Nothing needs to be seen, so the operations are spared the detour through this mode.
                self.is_muted = True
                pop_mode()
                state = tap.state()
                key = None if state is None else self._key(x, tap, state)
                for part, shape, repeat in (known := self.remembered.get(key, ())):
                    if done and x.shape != shape:  # the part before has changed its stride or its width
                        break
                    x, done = self._repeat(repeat, part.inner, x, _NO_KEYWORDS), done + 1
                if done and done == len(known):
                    return x
            finally:
                self.is_muted = False
                if mode_count() < count:
                    push_mode(self)
        if key is None:
            return run(tap, (x,), {})
        repeats = list(known[:done])
        for part in tap.parts[done:] or [tap]:
            shape = x.shape if type(x) is Tensor else None
            if part is tap:
                x, repeat = self._observed(run, tap, (x,), {})
            else:  # each part has a memory of its own, which still serves if another part is too large
                x, repeat = self._observed(self.run_stock, part, x, run)
            repeats.append((part, shape, repeat))
        if all(repeat for *_, repeat in repeats):
            self.remembered[key] = repeats
        return x

    def _key(self, x: Tensor, callee: object, options: object) -> tuple | None:
        """None if the call cannot be repeated."""
        if self.is_recomputing or type(x) is not Tensor or x.is_nested or in_func_transform():
            return None
        if self.listener.sees_no_grad or not is_grad_enabled():
            return None
        tape = self.tape
        tag = tape.tag_of(x) or self.tag_of(x)  # this may add entries, so it comes before their count
        return callee, options, len(tape.entries), tag, x.shape, x.requires_grad

    def _repeat(self, repeat: Repeat, function: Callable[..., Any], x: Tensor, kwargs: dict[str, Any]) -> Any:
        tape, (entries, call, tag, landmark, self.place) = self.tape, repeat
        if call is not None:
            index, shape, keep = call
            tape.calls.append(new_record(Call, (index, shape, keep(tape, x), self.mask)))
        y = function(x, **kwargs)
        tape.entries += entries
        if tag is not None:
            tape.tag(y, tag)
        if landmark is not None:
            tape.landmarks[node_of(y)] = landmark
        return y

    def _observed(self, run: Callable[..., Any], *args: Any) -> tuple[Any, Repeat | None]:
        """The result of `run(*args)`, and how to repeat it if that can be done."""
        tape, entry_count, call_count = self.tape, len(self.tape.entries), len(self.tape.calls)
        y, call = run(*args), None
        for index, shape, kept, _ in tape.calls[call_count:]:
            if call is not None or (keep := self.listener.shortcut(kept)) is None:
                return y, None
            call = index, shape, keep
        with DisableTorchFunction():
            # A write to a view has also tagged its base, which a repeat would not do.
            has_written = any(step is Op.SCATTER for step, _ in tape.entries[entry_count:])
            if type(y) is not Tensor or y.is_nested or has_written:
                return y, None
            landmark = tape.landmarks.get(node_of(y))
            landmark = landmark if landmark and landmark[0].index >= entry_count else None
            return y, Repeat(tape.entries[entry_count:], call, tape.tag_of(y), landmark, self.place)
