"""Stand-ins for `module.forward`, which tell a tracer where in the model execution is.

They are instance attributes and not hooks. torch.compile notices a new `forward` and compiles again, but a
graph that was compiled before a hook was added would skip that hook.
"""

import inspect
import types
import weakref
from collections.abc import Hashable
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ebr_lightning._core.patching import Patch, is_replaced
from ebr_lightning._core.private import (
    WRAPPED_CHILDREN,
    NormBase,
    base_of,
    call_forward_directly,
    has_plain_call,
    in_function_forward,
    never_compiled,
    only_callees_compiled,
    tensor_tables,
)
from ebr_lightning.tracing.activations import UNREACHABLE, kind_of_module
from ebr_lightning.tracing.signatures import mask_inputs_of

Lineage = tuple[tuple[str, nn.Module], ...]


class Runner(Protocol):
    """What a tap needs of its `Tracer`."""

    listener: Any
    decoder_mask: Tensor | None
    masks_differ: bool
    follows_calls: bool
    steps: int
    gauge: Tensor | None

    @property
    def watcher(self) -> Any: ...

    @property
    def mask(self) -> Any: ...

    def keep_masks_for_recomputation(self) -> None: ...

    def run(self, tap: "Tap", args: tuple, kwargs: dict[str, Any]) -> Any: ...


class Tap(Patch):
    """One module's stand-in. A *source* is a module with weights of its own, such as a `Linear`.

    Args:
        lineages: For each place where the model holds this module: the name and module of each block around
            it, the model first and itself last. The first place names it.
        sees_no_grad: Whether passes without gradients go to the tracer too.
    """

    def __init__(self, lineages: list[Lineage], tracer: Runner, sees_no_grad: bool) -> None:
        self.lineages, self.tracer, self.sees_no_grad = lineages, tracer, sees_no_grad
        self.name, self.module = _, module = lineages[0][-1]
        super().__init__(module, "forward")
        self.kind = kind_of_module(module)
        self.is_container = bool(children_of(module))
        self.is_activation = self.kind is not None or _is_stock_activation(module)
        self.is_norm = isinstance(module, NormBase | nn.GroupNorm | nn.LayerNorm | nn.RMSNorm)
        self._tables = [
            tensor_tables(each)[0] for each in ([module] if self.is_container else module.modules())
        ]
        # FSDP may hold a Linear's parameters elsewhere, and leave it plain tensors.
        has_weights = bool(self.parameters()) or (_is_stock(module) and "weight" in vars(module))
        self.is_source = has_weights and (not self.is_activation or bool(self.kind and self.kind.radial))
        self.is_whole = self.kind is not None or (self.is_source and _is_stock(module))
        """Whether what it does is known, so that its operations need not be followed."""
        self.is_stock = self.kind is None and _is_stock(module)
        """Whether it is one of PyTorch's own layers or a `Sequential` of them, so that it has a `state`."""
        self.parts: list[Tap] = []
        """For such a `Sequential`: a tap for each of its modules. A Dropout's, say, is not installed."""
        self._type = type(module)
        # An activation's options are its `__constants__`, such as `inplace` and `negative_slope`.
        self._options = attrgetter(
            "training", *(getattr(module, "__constants__", ()) if self.is_activation else ())
        )
        self.is_periodic = False
        """Whether it is a registered activation that was seen to return a sine or a cosine."""
        self.selected = True
        self.own_mask: Tensor | None = None
        """Its entry in `MasksByTap`. Compiled code reads it here, so that identical blocks share a graph."""
        self.sequence_first_widths: set[int] = set()
        """The widths of those of its activations whose rows were seen to have tokens before samples."""
        self.mask_inputs = None if self.is_whole else mask_inputs_of([each for _, each in lineages[0]])
        """Set if its call decides which mask applies inside it."""
        self.ran_without_grad = False
        """Whether it has run without gradients during training, as a teacher network does."""
        self.token = torch.empty(0, device="cpu")
        """Identical blocks share one compiled graph. This input tells the graph which of them is running."""
        self.token.tap = weakref.ref(self)  # type: ignore[attr-defined]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_on and (torch.is_grad_enabled() or self.sees_no_grad or self._note_run()):
            return self.tracer.run(self, args, kwargs)
        return self.inner(*args, **kwargs)

    @never_compiled
    def _note_run(self) -> bool:
        """Notes a call without gradients, and returns whether it may be part of a reentrant checkpoint."""
        if torch.compiler.is_dynamo_compiling():
            return False
        self.ran_without_grad = self.ran_without_grad or self.tracer.listener.is_listening()
        return in_function_forward()

    def state(self) -> Hashable | None:
        """All about a stock module that decides what it writes to the tape. None if other code may run."""
        if self.replaced is not None or type(self.module) is not self._type:
            return None
        if not self.parts:
            return self.is_trainable() if self.is_source else self._options(self.module)
        modules = [part.module for part in self.parts]
        if modules != [*self.module] or not call_forward_directly(modules):  # type: ignore[misc]
            return None
        states = tuple([part.state() if part.is_outermost() else None for part in self.parts])
        return None if None in states else states

    def parameters(self) -> list[Tensor]:
        return [value for table in self._tables for value in table.values() if value is not None]

    def is_trainable(self) -> bool:
        for table in self._tables:
            for parameter in table.values():
                if parameter is not None and parameter.requires_grad:
                    return True
        if type(self.module) is not self._type:  # it has been parametrized since, which moves its weights
            return any(parameter.requires_grad for parameter in self.module.parameters())
        return getattr(self.module.__dict__.get("weight"), "requires_grad", False)

    def name_of(self, tensor: Tensor) -> str | None:
        """The name under which this module holds `tensor` as a parameter, or as FSDP's view of one."""
        for table in (*self._tables, self.module.__dict__ if tensor.requires_grad else {}):
            for name, value in table.items():
                if value is tensor and (table is not self.module.__dict__ or _views_a_parameter(tensor)):
                    return name
        return None


def make_taps(model: nn.Module, tracer: Runner, sees_no_grad: bool) -> list[Tap]:
    """A tap for each module that has weights or may call an activation, and first for the model itself."""
    taps = {
        module: _tap_class(type(module))(lineages, tracer, sees_no_grad)
        for module, lineages in _lineages((("", model),), {}).items()
        # What torch.compile returns keeps its compiled code in `forward`.
        if not any(key == "_orig_mod" for key, _ in children_of(module))
    }
    for tap in taps.values():
        children: Any = tap.module if _is_plain_sequential(tap.module) else ()
        if children and all(
            _is_stock(each) and taps[each].is_stock and has_plain_call(each) for each in children
        ):
            tap.is_stock, tap.parts = True, [taps[each] for each in children]
    first, *others = taps.values()
    # A layer such as Dropout needs no tap, as its operation tells all there is to know.
    return [
        first,
        *[tap for tap in others if tap.is_source or tap.is_activation or not _is_stock(tap.module)],
    ]


def why_unreachable(tap: Tap) -> str | None:
    """If this module has activations that cannot be seen, the reason."""
    reasons = (reason for types_, reason in UNREACHABLE.items() if isinstance(tap.module, types_))
    return None if tap.kind else next(reasons, None)


def _lineages(lineage: Lineage, found: dict[nn.Module, list[Lineage]]) -> dict[nn.Module, list[Lineage]]:
    """Adds the last module of `lineage` to `found`, and all inside it."""
    name, module = lineage[-1]
    if isinstance(module, nn.DataParallel):
        raise TypeError("nn.DataParallel runs copies of the model that cannot be followed. Use DDP.")
    found.setdefault(module, []).append(lineage)
    for key, child in children_of(module):
        is_wrapped = key in WRAPPED_CHILDREN or isinstance(module, nn.parallel.DistributedDataParallel)
        _lineages((*lineage, (name if is_wrapped else f"{name}.{key}".lstrip("."), child)), found)
    return found


def children_of(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """The children that are layers in their own right, and not parts of this module."""
    if isinstance(module, nn.MultiheadAttention | torch.jit.ScriptModule):
        return []
    return [(key, child) for key, child in module.named_children() if key != "parametrizations"]


def _is_stock(module: nn.Module) -> bool:
    """Whether it runs the forward of one of `torch.nn`'s layers."""
    forward = inspect.getattr_static(type(module), "forward", None)
    home = getattr(forward, "__module__", None) or ""
    return (
        home.startswith("torch.nn.modules.")
        and not is_replaced(module, "forward")
        and not children_of(module)
    )


def _is_plain_sequential(module: nn.Module) -> bool:
    methods = ("forward", "__iter__")
    is_plain = all(
        inspect.getattr_static(type(module), name, None) is vars(nn.Sequential)[name] for name in methods
    )
    return is_plain and bool(children_of(module))


def _is_stock_activation(module: nn.Module) -> bool:
    others = nn.MultiheadAttention | nn.Softmax | nn.Softmax2d | nn.LogSoftmax | nn.Softmin
    home = getattr(inspect.getattr_static(type(module), "forward", None), "__module__", None)
    return home == nn.ReLU.__module__ and not isinstance(module, others)


def _views_a_parameter(tensor: Tensor) -> bool:
    return isinstance(base_of(tensor), nn.Parameter)


# The keys are weak, because a parametrized module has a class of its own, which would keep it alive.
_TAP_CLASSES: weakref.WeakKeyDictionary[type, type[Tap]] = weakref.WeakKeyDictionary()


def _tap_class(module_type: type) -> type[Tap]:
    """A subclass whose `__call__` shows the module's signature, which Hugging Face and Lightning inspect."""
    if module_type not in _TAP_CLASSES:
        call = types.FunctionType(Tap.__call__.__code__, globals())
        if inspect.isfunction(forward := inspect.getattr_static(module_type, "forward", None)):
            vars(call)["__wrapped__"] = forward
        _TAP_CLASSES[module_type] = type(Tap.__name__, (Tap,), {"__call__": only_callees_compiled(call)})
    return _TAP_CLASSES[module_type]
