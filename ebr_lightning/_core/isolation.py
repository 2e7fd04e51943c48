"""Run a model from anywhere in a training loop, and leave no mark on it or on the process."""

import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parameter import is_lazy

from ebr_lightning._core.private import NormBase, tensor_tables, wrapped_module

RandomStates = Mapping[torch.device, Tensor]


class SharedSwitch:
    """A process-wide setting of PyTorch's, held for as long as any thread is inside.

    If each thread saved and restored it, two that overlap would leave it changed for good.
    """

    def __init__(self, setting: Callable[[], AbstractContextManager]) -> None:
        self._setting, self._undo = setting, ExitStack()
        self._lock, self._holders = threading.RLock(), set[object]()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        holder = object()  # Unlike a count, this stays right if Ctrl-C comes before it is added.
        try:
            with self._lock:
                if not self._holders:
                    self._undo.enter_context(self._setting())
                self._holders.add(holder)
            yield
        finally:
            with self._lock:
                self._holders.discard(holder)
                if not self._holders:
                    self._undo.close()


@contextmanager
def _cudnn_off() -> Iterator[None]:
    # `cudnn.flags` also reads the precision settings, and raises once those differ between operations.
    before = torch.backends.cudnn.enabled
    try:
        torch.backends.cudnn.enabled = False
        yield
    finally:
        torch.backends.cudnn.enabled = before


uncompiled = SharedSwitch(lambda: torch.compiler.set_stance("force_eager"))
"""Inside, compiled code runs eagerly, and so calls the hooks that were added after it was compiled."""
unfused_attention = SharedSwitch(lambda: sdpa_kernel(SDPBackend.MATH))
"""Inside, attention has a second derivative."""
_without_cudnn = SharedSwitch(_cudnn_off)


def unfused_recurrence(model: nn.Module) -> AbstractContextManager:
    """cuDNN's recurrent layers have no second derivative, and in eval mode not even a first."""
    return _without_cudnn() if any(isinstance(each, nn.RNNBase) for each in model.modules()) else ExitStack()


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DDP, Fabric and `torch.compile`. DDP would wait for a backward pass in vain."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    inner = wrapped_module(model)
    return model if inner is None else unwrapped(inner)


def check_unsharded(model: nn.Module) -> None:
    # Importing FSDP takes a second, and a model can be sharded only once someone has.
    fsdp = sys.modules.get("torch.distributed.fsdp")
    has_wrapper = fsdp and any(isinstance(each, fsdp.FullyShardedDataParallel) for each in model.modules())
    # DTensors have a mesh, and the partitioned weights of DeepSpeed's ZeRO-3 an id.
    if has_wrapper or any(hasattr(p, "device_mesh") or hasattr(p, "ds_id") for p in model.parameters()):
        raise ValueError("This needs whole weights, but the model is sharded. Use DDP, or a whole copy.")


def awaits_first_call(module: nn.Module) -> bool:
    """Whether it is a lazy module that has yet to learn its sizes."""
    return any(is_lazy(each) for table in tensor_tables(module) for each in table.values())


@contextmanager
def isolated(model: nn.Module, *, seed: int | None = None, rewrites_weights: bool = False) -> Iterator[None]:
    """Passes inside run eagerly, and leave buffers, attributes and random number generators as they were.

    Args:
        seed: Where random numbers start. By default they go on from where they are.
        rewrites_weights: The caller changes parameters on purpose, so none is replaced by a copy.
    """
    check_unsharded(model)
    devices = {each.device for each in itertools.chain(model.parameters(), model.buffers())}
    start = None if seed is None else _seeded_states(devices, seed)
    stand_ins = {} if rewrites_weights else _copies_of_weights(model)
    with uncompiled(), own_random_numbers(start or random_states(devices)), scratch_state(model, stand_ins):
        yield


def in_eval_mode(model: nn.Module, dropout: bool = False) -> AbstractContextManager:
    """With `dropout`, only normalisation is in eval mode."""
    return in_modes({module: dropout and not isinstance(module, NormBase) for module in model.modules()})


@contextmanager
def in_modes(training: Mapping[nn.Module, bool]) -> Iterator[None]:
    """Inside, each module has the given `training` flag. No module's own `train` method is called."""
    # A frozen TorchScript module has no mode.
    before = {module: module.training for module in training if hasattr(module, "training")}
    try:
        for module in before:
            module.training = training[module]
        yield
    finally:
        for module, was_training in before.items():
            module.training = was_training


def random_states(devices: Iterable[torch.device]) -> RandomStates:
    """Of the global generators of the CPU and of `devices`."""
    others = {each: torch.get_device_module(each).get_rng_state(each) for each in _accelerators(devices)}
    return {torch.device("cpu"): torch.get_rng_state(), **others}


@contextmanager
def own_random_numbers(start: RandomStates) -> Iterator[None]:
    """Inside, the global generators go on from `start`. Afterwards they are as before."""
    before = random_states(start)
    try:
        _set_random_states(start)
        yield
    finally:
        _set_random_states(before)


@contextmanager
def scratch_state(model: nn.Module, replacements: Mapping[Tensor, Tensor] | None = None) -> Iterator[None]:
    """Swaps in `replacements`, and copies of buffers and of tensors cached in inference mode.

    Afterwards plain attributes are as they were too, so that a cache in a buffer still fits its noted length.
    """
    modules = [module for module in model.modules() if not awaits_first_call(module)]
    stand_ins = dict(replacements or {})
    for module in modules:
        cached = [each for each in vars(module).values() if isinstance(each, Tensor) and each.is_inference()]
        for tensor in (*module.buffers(recurse=False), *cached):
            if tensor not in stand_ins:
                stand_ins[tensor] = tensor.clone()
    tables: list[Any] = [table for module in modules for table in (vars(module), *tensor_tables(module))]
    saved = [dict(table.items()) for table in tables]
    was_caching = torch.is_autocast_cache_enabled()
    try:
        # A weight's cast that autocast cached here, perhaps without a graph, would be reused outside.
        torch.set_autocast_cache_enabled(False)
        for table, entries in zip(tables, saved, strict=True):
            for name, old in entries.items():
                if isinstance(old, Tensor) and old in stand_ins:
                    table[name] = stand_ins[old]
        yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)
        for table, entries in zip(tables, saved, strict=True):
            for name in set(table.keys()) - set(entries):
                del table[name]
            for name, old in entries.items():
                table[name] = old


def _copies_of_weights(model: nn.Module) -> dict[Tensor, Tensor]:
    """Of those that a forward pass rewrites, or that were made in inference mode."""
    tables = (each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    renormalised = {table.weight for table in tables if table.max_norm is not None}
    return {
        weight: nn.Parameter(weight.detach().clone(), weight.requires_grad)
        for weight in model.parameters()
        if not is_lazy(weight) and (weight.is_inference() or weight in renormalised)
    }


def _accelerators(devices: Iterable[torch.device]) -> list[torch.device]:
    return [device for device in devices if device.type not in ("cpu", "meta")]


def _seeded_states(devices: Iterable[torch.device], seed: int) -> RandomStates:
    # `torch.manual_seed` would also reseed the devices that the model does not use.
    used = [torch.device("cpu"), *_accelerators(devices)]
    return {device: torch.Generator(device).manual_seed(seed).get_state() for device in used}


def _set_random_states(states: RandomStates) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
