"""Reports each activation that a model runs, as a module or as a function, to a listener."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch._dynamo import config as dynamo_config
from torch._ops import HigherOrderOperator
from torch.compiler import is_dynamo_compiling as is_compiling
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from ebr_lightning._core.pause import is_paused
from ebr_lightning.tracing.activations import FUNCTIONS, Kind
from ebr_lightning.tracing.cursor import Cursor, Site, region
from ebr_lightning.tracing.selection import Layers, Masks, as_selectors, matching
from ebr_lightning.tracing.taps import Tap, make_taps

_BACKWARD_FUNCTIONS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_PRODUCTS = {
    F.linear,
    torch.matmul,
    torch.mm,
    torch.addmm,
    Tensor.matmul,
    Tensor.__matmul__,
    Tensor.mm,
}

# A compiled graph has its report built in, but torch.compile's "eager" backend runs it under the mode again.
# These no-ops bracket what must not be reported twice. Other backends trace them away.
_BEGIN_REPORTED, _END_REPORTED = torch.ops.aten.positive.default, torch.ops.aten.resolve_neg.default


class Listener:
    """Receives a tracer's reports. Whatever it computes is hidden from all tracers."""

    def after_source(self, source: Tap, output: Tensor) -> None:
        """A module with parameters has returned."""

    def before_activation(self, site: Site, z: Tensor) -> Tensor | None:
        """May return the activation's output, to be used in place of running it."""
        return None

    def after_activation(self, site: Site, y: Tensor) -> None:
        """Follows every `before_activation`."""


class Tracer:
    """Watches `model` while attached. A context manager.

    Several can watch one model. Activations of fewer than two axes have no batch, and are not reported.
    """

    attached: ClassVar[weakref.WeakSet["Tracer"]] = weakref.WeakSet()
    _compile_setting: ClassVar[bool | None] = None

    def __init__(self, model: nn.Module, listener: Listener, layers: Layers | None = None) -> None:
        self.listener = listener
        self.taps, self.unreachable = make_taps(self, model)
        self.modules = {tap.module for tap in self.taps}
        if layers is not None:
            chosen = {tap for each in as_selectors(layers) for tap in matching(each, self.taps, "layers")}
            for tap in self.taps:
                tap.selected = tap in chosen
        self._mode = _ActivationMode(self)
        self._mask_targets: dict[str, list[Tap]] = {}
        self._host: Tap | None = None  # None while the mode is off
        self.host_region: object = None
        """The `region` in which the innermost host started."""
        self._inside_activation = False
        self._cursor = Cursor(self.taps[0], f"_ebr_{type(listener).__name__}")

    def attach(self) -> None:
        if Tracer._compile_setting is None:
            # Lets a listener's records out of a compiled checkpoint. Recomputation must not repeat them.
            Tracer._compile_setting = dynamo_config.skip_fwd_side_effects_in_bwd_under_checkpoint
            dynamo_config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
        for tap in self.taps:
            tap.install()
        Tracer.attached.add(self)

    def detach(self) -> None:
        if self in Tracer.attached:
            Tracer.attached.remove(self)
            for tap in self.taps:
                tap.remove()
            if not Tracer.attached:
                dynamo_config.skip_fwd_side_effects_in_bwd_under_checkpoint = bool(Tracer._compile_setting)
                Tracer._compile_setting = None

    def __enter__(self) -> Self:
        self.attach()
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def rewind(self) -> None:
        """Call between batches, so that nothing is put down to the previous batch's last layer."""
        self._cursor.rewind()

    def set_masks(self, masks: Masks) -> None:
        """One mask for all layers, or masks by layer name or glob."""
        if not (masks is None or isinstance(masks, Tensor | Mapping)):
            raise TypeError(
                f"mask must return a tensor, or a dict of them by layer, not {type(masks).__name__}."
            )
        for tap in self.taps:
            tap.mask = None if isinstance(masks, Mapping) else masks
        for pattern, mask in masks.items() if isinstance(masks, Mapping) else ():
            if pattern not in self._mask_targets:
                self._mask_targets[pattern] = matching(pattern, self.taps, "mask")
            for tap in self._mask_targets[pattern]:
                tap.mask = mask

    @contextlib.contextmanager
    def watching_functions(self) -> Iterator[None]:
        """Also reports activations called outside any module's forward, as in a `training_step`."""
        if self._host is not None:
            yield
            return
        self._host, self.host_region = self.taps[0], region()
        try:
            with self._mode:
                yield
        finally:
            self._host = self.host_region = None

    def run(self, tap: Tap, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Runs a tapped module."""
        if is_paused() or self._inside_activation:
            return tap.inner(*args, **kwargs)
        run = self._cursor.start(tap) if tap.is_source else None
        is_host = tap.may_activate or tap.kind is not None
        output = self._run_as_host(tap, args, kwargs) if is_host else tap.inner(*args, **kwargs)
        if run is not None and self._cursor.run is run:  # no source inside it ran
            first = output[0] if isinstance(output, tuple) and output else output
            if isinstance(first, Tensor) and not isinstance(first, nn.Parameter):
                with DisableTorchFunction():
                    self._cursor.finish(first)
                    self.listener.after_source(tap, first)
        return output

    def _run_as_host(self, tap: Tap, args: tuple, kwargs: dict[str, Any]) -> Any:
        outer, outer_region = self._host, self.host_region
        self._host, self.host_region = tap, region()
        try:
            if tap.kind is not None:
                return self._run_activation_module(tap, tap.kind, args, kwargs)
            if outer is not None:
                return tap.inner(*args, **kwargs)
            with self._mode:
                return tap.inner(*args, **kwargs)
        finally:
            self._host, self.host_region = outer, outer_region

    def _run_activation_module(self, tap: Tap, kind: Kind, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        self._inside_activation = True
        try:
            if kind.radial:
                return self._report(kind, _identity, (tap.inner(*args, **kwargs),), {})
            return self._report(kind, tap.inner, args, kwargs)
        finally:
            self._inside_activation = False

    def _report(
        self, kind: Kind, activate: Callable[..., Tensor], args: tuple, kwargs: dict[str, Any]
    ) -> Tensor:
        z = args[0] if args else next(iter(kwargs.values()))
        site = y = None
        with DisableTorchFunction():
            if z.ndim >= 2 and z.is_floating_point() and not z.is_nested:
                site = self._cursor.locate(z, kind, self._host or self.taps[0])
                if site is None and not is_compiling():
                    name = f"{self._cursor.run.source.name} ({kind.name})"
                    self.unreachable[name] = "it acts on scores between positions, and not on neurons"
            if is_compiling():
                _BEGIN_REPORTED(z)
            if site is not None:
                y = self.listener.before_activation(site, z)
        if y is None:
            y = activate(*args, **kwargs)
        with DisableTorchFunction():
            if site is not None:
                self.listener.after_activation(site, y)
            if is_compiling():
                _END_REPORTED(y)
        return y

    def _run_without_mode(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        # PyTorch has switched the mode off for this call, so the modules that it runs must switch it on.
        host, self._host = self._host, None
        try:
            return function(*args, **kwargs)
        finally:
            self._host = host


class _ActivationMode(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer
        self.reported_depth = 0

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in FUNCTIONS:
            if not (is_paused() or self.tracer._inside_activation or self.reported_depth):
                return self.tracer._report(FUNCTIONS[func](*args, **kwargs), func, args, kwargs)
        elif func is checkpoint:  # only torch.compile routes it through here
            return func(self._around(args[0]), *args[1:], **kwargs)
        elif func in _BACKWARD_FUNCTIONS or isinstance(func, HigherOrderOperator):
            return self.tracer._run_without_mode(func, args, kwargs)
        elif func in _PRODUCTS:
            self.tracer._cursor.multiply(args)
        elif func is _BEGIN_REPORTED or func is _END_REPORTED:
            self.reported_depth += 1 if func is _BEGIN_REPORTED else -1
        result = func(*args, **kwargs)
        if is_compiling() and args and isinstance(result, Tensor) and result is args[0]:
            self.tracer._cursor.carry_mark(args[0], result)
        return result

    def _around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return watched


def _identity(y: Tensor) -> Tensor:
    return y
