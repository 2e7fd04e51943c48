"""A forward pass that penalties can differentiate twice, or repeat with other weights."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ParamSpec

import torch
from torch import Tensor, nn

from ebr_lightning._core.graph import graph_of
from ebr_lightning._core.isolation import (
    check_unsharded,
    in_modes,
    own_random_numbers,
    random_states,
    scratch_state,
    uncompiled,
    unfused_attention,
    unfused_recurrence,
    unwrapped,
)
from ebr_lightning._core.pause import paused
from ebr_lightning._core.private import BatchNorm, version_of
from ebr_lightning._core.ranks import is_distributed
from ebr_lightning.fisher import Batch
from ebr_lightning.fisher.batch import logits_of
from ebr_lightning.fisher.forward import likelihood_of
from ebr_lightning.fisher.gradients import Gradients
from ebr_lightning.fisher.layer import Layer
from ebr_lightning.fisher.likelihoods import Likelihood
from ebr_lightning.fisher.recording import Recording, check_not_reentrant
from ebr_lightning.fisher.samples import is_squeezed
from ebr_lightning.geometry.options import checked

P = ParamSpec("P")

_NO_CHECKPOINTS = (
    "This penalty runs the model a second time, which activation checkpointing would recompute wrongly "
    "in the backward pass. Turn checkpointing off."
)


class ForwardPass:
    """Runs `model(inputs)`. Given to a penalty in place of the inputs, it saves that penalty a forward pass.

    Args:
        model: Returns a tensor with the samples along its first dimension, or something with `logits`.
        inputs: A tensor, a tuple of positional arguments or a dict of keyword arguments.
        call: What to run in place of `model`. The callbacks pass the `forward` method that they wrap.

    Attributes:
        returned: What the model returned, to compute the loss from.

    Example:
        >>> from ebr_lightning.geometry import fisher_trace_penalty
        >>> model = nn.Linear(4, 3)
        >>> forward = ForwardPass(model, torch.randn(8, 4))
        >>> loss = forward.returned.square().mean() + 0.01 * fisher_trace_penalty(model, forward)
        >>> loss.backward()
    """

    def __init__(self, model: nn.Module, inputs: Any, call: Callable[..., Any] | None = None) -> None:
        self.model = unwrapped(model)
        check_unsharded(self.model)
        self.batch = inputs if isinstance(inputs, Batch) else Batch.of(model, inputs)
        if self.batch.samples == 0:
            raise ValueError("The batch is empty.")
        self.device = next(self.model.parameters(), torch.empty(0)).device
        self._call = call or self.model
        # `repeat` must start from the same state as this pass, which the pass or the caller may change.
        self._inputs = self.batch.map(torch.clone)
        self._buffers = {buffer: buffer.clone() for buffer in self.model.buffers()}
        self._random_states = random_states([self.device])
        self._modes = {each: each.training for each in self.model.modules() if hasattr(each, "training")}
        kind = self.device.type
        self._autocast_dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self.recording = Recording(self.model, self.batch.masks)
        # Differentiating what DDP returns would set off its reduction, so the outputs are taken inside it.
        inner: list[Any] = []
        with (
            twice_differentiable(self.model),
            self.recording,
            self.model.register_forward_hook(lambda module, args, returned: inner.append(returned)),
        ):
            self.returned = (call or model)(*self.batch.args, **self.batch.kwargs)
        self.logits = logits_of(inner[-1] if inner else self.returned)
        self.node, self._version = self.logits.grad_fn, version_of(self.logits)

    @functools.cached_property
    def parameters(self) -> list[nn.Parameter]:
        """The model's trainable parameters that the outputs depend on."""
        nodes = graph_of(self.logits)
        check_not_reentrant(node.name() for node in nodes if node)
        leaves = {getattr(node, "variable", None) for node in nodes}
        return [parameter for parameter in self.model.parameters() if parameter in leaves]

    @property
    def samples(self) -> int:
        """The number of samples in the outputs."""
        return 1 if self._is_squeezed else len(self.logits)

    @functools.cached_property
    def _is_squeezed(self) -> bool:
        sequences = self.recording.sequences
        return is_squeezed(self.logits, self._inputs, sequences, lambda batch: self.repeat(batch=batch))

    def likelihood(self, name: str, class_dim: int | None, logits: Tensor | None = None) -> Likelihood:
        """The distribution that this pass predicts, or that other `logits` for the same batch do."""
        if logits is None and version_of(self.logits) != self._version:
            raise RuntimeError(
                "The model's outputs were changed in place before the penalty could read them."
            )
        logits = self.logits if logits is None else logits
        return likelihood_of(
            logits[None] if self._is_squeezed else logits, self.model, self.batch, name, class_dim
        )

    def gradients(self, outputs: Tensor, general: tuple[type[Layer], ...] = ()) -> Gradients:
        """Prepares backward passes from `outputs`, without using the rules in `general`."""
        general = (Layer,) if self.uses_batch_statistics() else general
        return Gradients(self.recording, outputs, self.batch, general)

    def uses_batch_statistics(self) -> bool:
        """Whether a sample's outputs depend on the other samples."""
        return any(
            isinstance(module, BatchNorm) and (was_training or module.running_mean is None)
            for module, was_training in self._modes.items()
        )

    def check_has_second_derivative(self) -> None:
        """Refuses a pass through SyncBatchNorm, whose backward pass cannot be differentiated."""
        trained = (module for module, was_training in self._modes.items() if was_training)
        if is_distributed() and any(isinstance(module, nn.SyncBatchNorm) for module in trained):
            raise ValueError(
                "This penalty differentiates the model twice, which SyncBatchNorm does not support. Turn "
                "sync_batchnorm off, or use perturbation_kl, which approximates the Fisher trace."
            )

    def inputs(self) -> Batch:
        """A copy of the inputs as they were before the pass."""
        return self._inputs.map(torch.clone)

    def repeat(
        self,
        weights: Mapping[Tensor, Tensor] | None = None,
        batch: Batch | None = None,
        autocast: bool = True,
    ) -> Tensor:
        """The logits of the same pass once more, with the same modes, precision and dropout masks.

        Args:
            weights: Maps parameters to the tensors to use in their place.
            batch: Inputs to use in place of `inputs()`.
            autocast: False turns autocast off, even if the pass ran under it.
        """
        batch = batch or self.inputs()
        buffers = {buffer: before.clone() for buffer, before in self._buffers.items()}
        dtype = self._autocast_dtype if autocast else None
        with (
            unnoticed(self.model, {**buffers, **(weights or {})}),
            in_modes(self._modes),
            torch.autocast(self.device.type, dtype, enabled=dtype is not None),
            twice_differentiable(self.model),
            own_random_numbers(self._random_states),
            torch.autograd.graph.disable_saved_tensors_hooks(_NO_CHECKPOINTS),
        ):
            return logits_of(self._call(*batch.args, **batch.kwargs))


def penalty_function(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Decorates a penalty so that it checks its options and is never compiled.

    Where gradients are off, as in validation, it turns them on for its own passes and returns a plain value.
    """

    @torch.compiler.disable
    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        kwargs.update(checked(**kwargs))
        if torch.is_grad_enabled():
            return function(*args, **kwargs)
        with torch.inference_mode(False), torch.enable_grad():
            return function(*args, **kwargs).detach()

    return wrapper


def pass_of(model: nn.Module, inputs: Any) -> ForwardPass:
    """`inputs` if it is a `ForwardPass` already, otherwise a new one that leaves no mark on the model."""
    batch = inputs.batch if isinstance(inputs, ForwardPass) else Batch.of(model, inputs)
    model = unwrapped(model)
    if not isinstance(inputs, ForwardPass):
        no_checkpoints = torch.autograd.graph.disable_saved_tensors_hooks(_NO_CHECKPOINTS)
        with unnoticed(model), no_checkpoints:
            inputs = ForwardPass(model, batch.map(torch.clone))
    elif inputs.model is not model:
        raise ValueError("This ForwardPass ran another model.")
    if not inputs.parameters:
        raise ValueError(
            "The outputs depend on no trainable parameter. The model is frozen, or ran without gradients."
        )
    return inputs


@contextlib.contextmanager
def unnoticed(model: nn.Module, replacements: Mapping[Tensor, Tensor] | None = None) -> Iterator[None]:
    """Hides the model from regularizers and monitors, and gives it `replacements` and scratch buffers."""
    with scratch_state(model, replacements), paused():
        yield


@contextlib.contextmanager
def twice_differentiable(model: nn.Module | None = None) -> Iterator[None]:
    """Turns off what has no second derivative: compiled code, fused attention and cuDNN's RNNs."""
    recurrence = contextlib.nullcontext() if model is None else unfused_recurrence(model)
    with uncompiled(), unfused_attention(), recurrence:
        yield


@contextlib.contextmanager
def own_arithmetic(device: torch.device) -> Iterator[None]:
    """Keeps a penalty's own arithmetic out of autocast, and out of sight of regularizers and monitors."""
    with torch.autocast(device.type, enabled=False), paused():
        yield


def cast(batch: Batch, weight: Tensor) -> Batch:
    """`batch` with its floating-point tensors in the precision of `weight`."""
    return batch.map(lambda x: x.to(weight.dtype.to_real()) if x.is_floating_point() else x)
