"""Every private name of PyTorch and Lightning that this package uses. None has a public equivalent."""

import copy
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch._C import DisableTorchFunction
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._ops import HigherOrderOperator
from torch.autograd.graph import Node
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.nn.modules.conv import _ConvNd as Convolution
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "BatchNorm",
    "Convolution",
    "DisableTorchFunction",
    "HigherOrderOperator",
    "NormBase",
    "tree_leaves",
    "tree_map_only",
    "without_dispatch_modes",
]

Function = TypeVar("Function", bound=Callable[..., Any])

# The children under which torch.compile, Fabric, FSDP and checkpointing keep the user's module.
WRAPPED_CHILDREN = {
    "_orig_mod",
    "_forward_module",
    "_original_module",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
}

# This thread's stack of `TorchFunctionMode`s.
push_mode = torch._C._push_on_torch_function_stack
pop_mode = torch._C._pop_torch_function_stack
mode_count = torch._C._len_torch_function_stack
mode_at = torch._C._get_function_stack_at

in_func_transform = torch._C._are_functorch_transforms_active
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph

# Counts the in-place writes to a tensor's memory.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")

_around_forward = operator.attrgetter(
    "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks", "_compiled_call_impl"
)

fused_weight_norm = torch._weight_norm
# The function in `torch` that a `GradScaler` calls before each optimizer step.
UNSCALE_GRADIENTS = "_amp_foreach_non_finite_check_and_unscale_"


def in_backward() -> bool:
    """Whether a backward pass is running, so that a forward pass is checkpointing's recomputation."""
    return torch._C._current_graph_task_id() != -1


def nodes_made() -> int:
    """How many autograd nodes this thread has made."""
    return torch._C._autograd._get_sequence_nr()


def nodes_made_before_running_node() -> int:
    """In backward: what `nodes_made` was just before the node that is running was made."""
    return torch._C._current_autograd_node()._sequence_nr()


def tensor_tables(module: nn.Module) -> tuple[Any, Any]:
    """The module's own parameters and buffers by name. Unlike `setattr`, they take any tensor as a weight."""
    return module._parameters, module._buffers


def has_plain_call(module: nn.Module) -> bool:
    """Whether calling it works as in `nn.Module`."""
    return type(module).__call__ is nn.Module.__call__ and type(module)._call_impl is nn.Module._call_impl


def call_forward_directly(modules: Iterable[nn.Module]) -> bool:
    """Whether calling these modules runs their `forward` and nothing else, such as a hook."""
    if nn.modules.module._has_any_global_hook() or torch._C._get_tracing_state():
        return False
    return not any(map(any, map(_around_forward, modules)))


def wrapped_module(wrapper: nn.Module) -> nn.Module | None:
    """The user's model, if `wrapper` is Fabric's or that of `torch.compile`."""
    children = wrapper._modules
    return next((children[name] for name in ("_original_module", "_orig_mod") if name in children), None)


def in_function_forward() -> bool:
    """Whether the forward of an autograd function is running, such as a reentrant checkpoint's.

    That turns forward-mode differentiation off, where `no_grad` leaves it on.
    """
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def checkpoint_region() -> object:
    """Identifies the enclosing non-reentrant checkpoint by its saved-tensor hooks. None outside one."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def wrap_recomputation(wrapper: Callable[..., Any]) -> None:
    """Has the enclosing non-reentrant checkpoint, if any, run again as `wrapper(function, *arguments)`."""
    hooks: Any = checkpoint_region()
    if hooks and getattr(hooks[0], "__qualname__", "").startswith("_checkpoint_hook."):
        frame = hooks[0].__closure__[hooks[0].__code__.co_freevars.index("frame")].cell_contents
        frame.recompute_fn = functools.partial(wrapper, frame.recompute_fn)


def after_backward(callback: Callable[[], None]) -> None:
    """Calls `callback` at the end of the backward pass that is running."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def reshaped_as_new(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Like `view`, but autograd takes the result for a new tensor. Nothing else may use `tensor`."""
    return torch.ops.aten._unsafe_view(tensor, shape)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    base = tensor._base
    return tensor if base is None else base


def node_of(tensor: Tensor) -> Node | None:
    """The node that made `tensor`. A view's own node leaves the graph when the view is written to."""
    base = tensor._base
    return (tensor if base is None else base).grad_fn


def never_compiled(function: Function, *, callees_too: bool = True) -> Function:
    """Keeps torch.compile from starting a graph at `function`, which it may still inline into one.

    Unlike `torch.compiler.disable`, this adds nothing to a call.
    """
    callees = FrameAction.SKIP if callees_too else FrameAction.DEFAULT
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, callees))
    return function


def only_callees_compiled(function: Function) -> Function:
    return never_compiled(function, callees_too=False)


def wrap_backend(wrapper: Callable[..., Callable[..., Any]]) -> None:
    """Has the graph that torch.compile is tracing compiled by `wrapper(backend, graph, example_inputs)`."""
    tracing: Any = InstructionTranslator.current_tx().output
    if getattr(tracing.compiler_fn, "func", None) is not wrapper:
        tracing.compiler_fn = functools.partial(wrapper, tracing.compiler_fn)


def editable_copy(graph: fx.GraphModule) -> fx.GraphModule:
    """torch.compile reads its own graph's inputs again after the back end has run, so those must stay."""
    twin = fx.GraphModule(graph, copy.deepcopy(graph.graph))
    vars(twin).update({name: value for name, value in vars(graph).items() if name not in vars(twin)})
    twin.meta = graph.meta
    for node, original in zip(twin.graph.nodes, graph.graph.nodes, strict=True):
        if hasattr(original, "_dynamo_source"):
            node._dynamo_source = original._dynamo_source
    return twin


def example_of(symbol: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    """Its value in the call being compiled, with no guard on it. None if it depends on the data."""
    return symbol.node.hint


def logs_this_step(trainer: Any) -> bool:
    return trainer._logger_connector.should_update_logs


def trainer_of(module: object) -> Any:
    """A LightningModule's Trainer, or None."""
    return getattr(module, "_trainer", None)


def device_mesh_of(strategy: object) -> Any:
    return getattr(strategy, "_device_mesh", None)
