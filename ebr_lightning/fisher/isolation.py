"""Run a model with gradients from anywhere in a training loop, and leave no mark on it."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from ebr_lightning.tracing import paused


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DDP, Fabric and `torch.compile`. DDP would wait for a backward pass in vain."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    for key in ("_original_module", "_orig_mod"):
        if (inner := model._modules.get(key)) is not None:
            return unwrapped(inner)
    for module in model.modules():
        sharded = any(hasattr(parameter, "device_mesh") for parameter in module.parameters(recurse=False))
        if sharded or "_fsdp_wrapped_module" in module._modules:
            raise ValueError(
                "The Fisher information of a sharded model is not supported. Measure a whole copy."
            )
    return model


@contextmanager
def isolated(model: nn.Module, device: torch.device, seed: int, dropout: bool) -> Iterator[None]:
    """Inside, gradients are on, the model is in eval mode and random numbers come from `seed`."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(paused())
        stack.enter_context(_own_random_numbers(device, seed))
        stack.enter_context(_scratch_state(model, dropout))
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
def _scratch_state(model: nn.Module, dropout: bool) -> Iterator[None]:
    """Set the mode, and swap in copies of tensors that the model may change or autograd may refuse."""
    modules = dict(model.named_modules())
    for name, module in modules.items():
        if isinstance(module, _BatchNorm) and module.running_mean is None:
            raise ValueError(
                f"Layer {name!r} always normalises by the batch's statistics (track_running_stats=False), "
                "so a sample has no gradient of its own and the Fisher information is not defined."
            )
    renormalised = {
        m.weight for m in modules.values() if isinstance(m, nn.Embedding) and m.max_norm is not None
    }
    copies = {
        parameter: nn.Parameter(parameter.detach().clone(), parameter.requires_grad)
        for parameter in model.parameters()
        if parameter.is_inference() or parameter in renormalised
    }
    saved = [(m, m.training, dict(m._parameters), dict(m._buffers)) for m in modules.values()]
    try:
        for module, _, parameters, buffers in saved:
            module.training = dropout and not isinstance(module, _NormBase)
            module._parameters.update({name: copies[p] for name, p in parameters.items() if p in copies})
            module._buffers.update({name: b.clone() for name, b in buffers.items() if b is not None})
        yield
    finally:
        for module, training, parameters, buffers in saved:
            module.training = training
            module._parameters.update(parameters)
            module._buffers.update(buffers)
