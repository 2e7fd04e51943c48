"""Run a model with gradients from anywhere in a training loop, and leave no mark on it."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.parameter import is_lazy

from ebr_lightning._core.pause import paused


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DDP, Fabric and `torch.compile`. DDP would wait for a backward pass in vain."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    for key in ("_original_module", "_orig_mod"):
        if key in model._modules and (inner := model._modules[key]) is not None:
            return unwrapped(inner)
    for module in model.modules():
        sharded = any(hasattr(parameter, "device_mesh") for parameter in module.parameters(recurse=False))
        if sharded or "_fsdp_wrapped_module" in module._modules:
            raise ValueError(
                "The Fisher information of a sharded model is not supported. Measure a whole copy."
            )
    return model


def refuse_batch_statistics(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, _BatchNorm) and module.running_mean is None:
            raise ValueError(
                f"Layer {name!r} always normalises by the batch's statistics (track_running_stats=False), "
                "so a sample has no output or gradient of its own."
            )


@contextmanager
def isolated(model: nn.Module, device: torch.device, seed: int, dropout: bool) -> Iterator[None]:
    """Inside, gradients are on, the model is in eval mode and random numbers come from `seed`."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(paused())
        stack.enter_context(_own_random_numbers(device, seed))
        stack.enter_context(scratch_state(model, copies_of_weights(model)))
        stack.enter_context(_eval_mode(model, dropout))
        # Autocast's cache would mix up this pass's casts of the weights with those of the surrounding step.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            # cuDNN's recurrent layers have no backward pass in eval mode.
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        if "torch._dynamo" in sys.modules:  # Compiled code skips new hooks; without Dynamo there is none.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def _own_random_numbers(device: torch.device, seed: int) -> Iterator[None]:
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        # torch.manual_seed would also reseed the devices that were not forked.
        torch.default_generator.manual_seed(seed)
        if not on_cpu:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


@contextmanager
def _eval_mode(model: nn.Module, dropout: bool) -> Iterator[None]:
    with ExitStack() as stack:
        for module in model.modules():
            if hasattr(module, "training"):  # A frozen TorchScript module has no mode.
                stack.callback(setattr, module, "training", module.training)
                module.training = dropout and not isinstance(module, _NormBase)
        yield


@contextmanager
def scratch_state(model: nn.Module, replacements: Mapping[Tensor, Tensor] | None = None) -> Iterator[None]:
    """Swaps in `replacements`, and copies of buffers and of tensors cached in inference mode.

    Afterwards plain attributes are as they were too, so that a cache in a buffer still fits its noted length.
    """
    modules = [module for module in model.modules() if not awaits_first_call(module)]
    stand_ins = dict(replacements or {})
    for module in modules:
        attributes = [each for each in vars(module).values() if isinstance(each, Tensor)]
        for tensor in (*module._buffers.values(), *filter(Tensor.is_inference, attributes)):
            if tensor is not None and tensor not in stand_ins:
                stand_ins[tensor] = tensor.clone()
    tables: list[Any] = [table for m in modules for table in (vars(m), m._parameters, m._buffers)]
    saved = [(table, dict(table.items())) for table in tables]
    try:
        for table, entries in saved:
            for name, old in entries.items():
                if isinstance(old, Tensor) and old in stand_ins:
                    table[name] = stand_ins[old]
        yield
    finally:
        for table, entries in saved:
            for name in set(table.keys()) - set(entries):
                del table[name]
            for name, old in entries.items():
                table[name] = old


def copies_of_weights(model: nn.Module) -> dict[Tensor, Tensor]:
    """Of those that a forward pass rewrites, or that were made in inference mode."""
    renormalised = {
        m.weight for m in model.modules() if isinstance(m, nn.Embedding) and m.max_norm is not None
    }
    return {
        weight: nn.Parameter(weight.detach().clone(), weight.requires_grad)
        for weight in model.parameters()
        if not is_lazy(weight) and (weight.is_inference() or weight in renormalised)
    }


def awaits_first_call(module: nn.Module) -> bool:
    """Whether it is a lazy module that has yet to learn its sizes."""
    tensors = (*module._parameters.values(), *module._buffers.values())
    return any(each is not None and is_lazy(each) for each in tensors)
