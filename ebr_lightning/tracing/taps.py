"""Stand-ins for `module.forward`, which tell a tracer where in the model execution is.

They are instance attributes and not hooks, as `torch.compile` guards on the former only: a graph compiled
before hooks were added would skip them.
"""

import copy
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ebr_lightning.tracing.activations import UNREACHABLE, kind_of_module
from ebr_lightning.tracing.axes import NORMS

if TYPE_CHECKING:
    from ebr_lightning.tracing.tracer import Tracer

Lineage = tuple[tuple[str, nn.Module], ...]

# Children under which compile, DDP, FSDP, Fabric and checkpointing keep the user's module.
_WRAPPED = {
    "_orig_mod",
    "_forward_module",
    "_original_module",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
}


class Tap:
    """One module's stand-in. A *source* is a module with parameters of its own, such as a `Linear`."""

    def __init__(self, tracer: "Tracer", lineage: Lineage) -> None:
        self.tracer = tracer
        self.lineage = lineage
        self.name, self.module = lineage[-1]
        self.kind = kind_of_module(self.module)
        self.is_container = bool(_children(self.module))
        own = self.module.modules() if not self.is_container else [self.module]
        self._parameters = [module._parameters for module in own]
        self.is_activation = self.kind is not None or _is_stock_activation(self.module)
        is_radial = self.kind is not None and self.kind.radial
        self.is_source = bool(self.parameters()) and (is_radial or not self.is_activation)
        self.is_norm = isinstance(self.module, NORMS)
        self.may_activate = _may_activate(self.module)
        self.selected = True
        self._is_copy = False
        self.mask: Tensor | None = None
        self.inner: Callable[..., Any] = self.module.forward
        self._replaced: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner(*args, **kwargs) if self._is_copy else self.tracer.run(self, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tap":
        """A copy of the model runs its plain forward."""
        clone = object.__new__(type(self))
        clone._is_copy = True
        clone.inner = clone._replaced = copy.deepcopy(self._plain_forward(), memo)
        return clone

    def __reduce__(self) -> tuple:
        """So does a pickle, which loads without this library."""
        return functools.partial, (self._plain_forward(),)

    def _plain_forward(self) -> Callable[..., Any]:
        return self._replaced or functools.partial(type(self.module).forward, self.module)

    def parameters(self) -> list[nn.Parameter]:
        return [value for table in self._parameters for value in table.values() if value is not None]

    def is_trainable(self) -> bool:
        for table in self._parameters:
            for parameter in table.values():
                if parameter is not None and parameter.requires_grad:
                    return True
        return False

    def install(self) -> None:
        attributes = self.module.__dict__
        self._replaced, self.inner = attributes.get("forward"), self.module.forward
        # torch.compile guards on a callable object's identity but on a method's code, which blocks share.
        attributes["forward"] = self.__call__

    def remove(self) -> None:
        attributes = self.module.__dict__
        above = _tap_behind(attributes.get("forward"))
        if above is not self:  # another tracer came later and is still attached
            while above is not None and _tap_behind(above.inner) is not self:
                above = _tap_behind(above.inner)
            if above is not None:
                above.inner, above._replaced = self.inner, self._replaced
        elif self._replaced is None:
            del attributes["forward"]
        else:
            attributes["forward"] = self._replaced


def _tap_behind(forward: object) -> Tap | None:
    owner = getattr(forward, "__self__", None)
    return owner if isinstance(owner, Tap) and not owner._is_copy else None


def make_taps(tracer: "Tracer", model: nn.Module) -> tuple[list[Tap], dict[str, str]]:
    """A tap for each module that matters, the model's own first, and why any others cannot be seen into."""
    taps: list[Tap] = []
    unreachable = {}
    seen = set()

    def visit(lineage: Lineage) -> None:
        name, module = lineage[-1]
        if module in seen:
            return
        seen.add(module)
        if isinstance(module, nn.DataParallel):
            raise TypeError("nn.DataParallel runs copies of the model that cannot be followed. Use DDP.")
        tap = _tap_class(type(module))(tracer, lineage)
        for types_, reason in UNREACHABLE.items():
            if isinstance(module, types_) and tap.kind is None:
                unreachable[name] = reason
        if not taps or tap.is_source or tap.may_activate or tap.kind:
            taps.append(tap)
        for key, child in _children(module):
            is_wrapped = key in _WRAPPED or isinstance(module, nn.parallel.DistributedDataParallel)
            visit((*lineage, (name if is_wrapped else f"{name}.{key}".lstrip("."), child)))

    visit((("", model),))
    return taps, unreachable


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Those that are layers in their own right, and not parts of this one."""
    if isinstance(module, nn.MultiheadAttention | torch.jit.ScriptModule):
        return []
    return [(key, child) for key, child in module.named_children() if key != "parametrizations"]


def _is_stock_activation(module: nn.Module) -> bool:
    others = nn.MultiheadAttention | nn.Softmax | nn.Softmax2d | nn.LogSoftmax | nn.Softmin
    return type(module).__module__ == nn.ReLU.__module__ and not isinstance(module, others)


def _may_activate(module: nn.Module) -> bool:
    """False for most of `torch.nn`, whose forward calls no activation and so need not be watched."""
    forward = (
        getattr(type(module), "forward", None) if not isinstance(module, torch.jit.ScriptModule) else None
    )
    home = getattr(forward, "__module__", None) or ""
    is_plain = home.startswith("torch.nn.modules.") and not home.endswith((".activation", ".transformer"))
    replaced = module.__dict__.get("forward")
    while (tap := _tap_behind(replaced)) is not None:
        replaced = tap._replaced
    return replaced is not None or not is_plain


# Weak, as a parametrized module has a class of its own that refers to it.
_TAP_CLASSES: weakref.WeakKeyDictionary[type, type[Tap]] = weakref.WeakKeyDictionary()


def _tap_class(module_type: type) -> type[Tap]:
    """`torch.compile` caches by code object, a few entries each, so every module class needs its own."""
    if module_type not in _TAP_CLASSES:
        call = types.FunctionType(Tap.__call__.__code__.replace(), globals())
        if inspect.isfunction(forward := inspect.getattr_static(module_type, "forward")):
            vars(call)["__wrapped__"] = forward  # Hugging Face and Lightning inspect its signature
        _TAP_CLASSES[module_type] = type(Tap.__name__, (Tap,), {"__call__": call})
    return _TAP_CLASSES[module_type]
