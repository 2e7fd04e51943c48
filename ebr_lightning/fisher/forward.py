"""Recorded forward passes that cover a batch, each taken the fastest way that is right for the model."""

import contextlib
import functools
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ebr_lightning.fisher import onednn
from ebr_lightning.fisher.batch import Batch, logits_of
from ebr_lightning.fisher.gradients import Gradients
from ebr_lightning.fisher.layer import widened
from ebr_lightning.fisher.likelihoods import IGNORED_TARGET
from ebr_lightning.fisher.options import FisherOptions
from ebr_lightning.fisher.recording import Recording
from ebr_lightning.fisher.rows import noise_like

# A CPU convolves about this many pixels at a time, so that their activations stay in its cache.
_PIXELS_AT_ONCE = 2**17
_FEWEST_IMAGES = 8


def _max_pool(*args: Any, **kwargs: Any) -> Tensor:
    """Keeps the backward pass channels-last too. A gradient that comes back through `flatten` is not."""
    output, last = functional.max_pool2d(*args, **kwargs), torch.channels_last
    if output.requires_grad and output.is_contiguous(memory_format=last):
        output.register_hook(lambda g: None if g is None else g.contiguous(memory_format=last))
    return output


_FASTER = {functional.linear: onednn.linear, functional.max_pool2d: _max_pool}


def autocasts_to_fp16(device: str) -> bool:
    return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16


def _stand_in(device: str, func: Any) -> Any:
    # A model may turn float16 autocast back on in its own `forward`, as those that Accelerate prepares do.
    return (
        torch.autocast(device, enabled=False)(func) if autocasts_to_fp16(device) else _FASTER.get(func, func)
    )


class Forward:
    """One pass, which follows the parameters in `only`, or all."""

    def __init__(
        self,
        model: nn.Module,
        batch: Batch,
        options: FisherOptions,
        only: Collection[str] | None = None,
        layout: torch.memory_format = torch.preserve_format,
    ) -> None:
        self.model, self.batch, self.options = model, batch, options
        # The model gets a copy, as it may write to its inputs, and autograd refuses inference-mode tensors.
        copy = batch.map(lambda x: x.clone(memory_format=layout if x.ndim == 4 else torch.preserve_format))
        device = next(model.parameters()).device.type
        with Recording(model, only, functools.partial(_stand_in, device)) as self.recording:
            self.returned = model(*copy.args, **copy.kwargs)
        self.outputs = for_likelihood(logits_of(self.returned), batch, options.likelihood, options.class_dim)
        batch.check_fits(len(self.outputs))
        with torch.autocast(device, enabled=False):
            self.gradients = Gradients(self.recording, self.outputs, batch)

    @property
    def is_separable(self) -> bool:
        """Whether it is worth trying the model on some of the samples alone."""
        # On a GPU, a graph's edges that point past a slice of its nodes would end the process.
        samples = self.batch.samples
        has_edges = any(
            x.dtype == torch.long and x.ndim > 1 and len(x) not in (1, samples) for x in self.batch.tensors
        )
        return len(self.outputs) == samples and not (has_edges or self.gradients.mixes_samples)

    def counted(self) -> list[int]:
        """The samples that count in the mean: not those that are all padding, or have no target."""
        mask, targets, options = self.batch.mask, self.batch.targets, self.options
        entries = [] if mask is None else [mask != 0]
        if targets is not None and (options.fisher_type, options.likelihood) == ("empirical", "categorical"):
            entries.append(targets != IGNORED_TARGET)
        counted = torch.ones(len(self.outputs), dtype=torch.bool, device="cpu")
        for each in entries:
            counted &= each.reshape(len(each), -1).any(1).cpu()
        return counted.nonzero()[:, 0].tolist()

    def apart(self, groups: list[list[int]], only: Collection[str]) -> Iterator["Forward"]:
        """A pass for each group of samples alone, for as long as the model gives them the same results."""
        for samples in groups if self.is_separable else []:
            try:
                part = Forward(self.model, self.batch.take(samples), self.options, only)
            except Exception:  # The whole batch ran, so its inputs cannot be sliced like this.
                return
            if part.outputs.shape != self.outputs[samples].shape:
                return
            pairs = [(part.outputs.detach(), self.outputs.detach()[samples])]
            # A weight that is still zero can hide a difference, so the first group's gradient is checked too.
            if samples is groups[0] and part.outputs.requires_grad:
                direction = torch.zeros_like(self.outputs)
                direction[samples] = noise_like(part.outputs)
                pairs.append(
                    (part._summed_gradient(direction[samples], only), self._summed_gradient(direction, only))
                )
            if not (self.options.dropout or all(self._is_same(*pair) for pair in pairs)):
                return
            yield part

    def _summed_gradient(self, direction: Tensor, names: Collection[str]) -> Tensor:
        found = self.gradients.backward(self.gradients.without_rules(names), direction)
        return torch.cat([gradient.flatten() for _, (gradient,) in found])

    def _is_same(self, first: Tensor, second: Tensor) -> bool:
        dtype = (
            torch.bfloat16 if torch.is_autocast_enabled(first.device.type) else logits_of(self.returned).dtype
        )
        first, second = (each.where(second.isfinite(), 0) for each in (first, second))
        return bool((first - second).norm() <= torch.finfo(dtype).eps ** 0.4 * second.norm())


def forward_passes(model: nn.Module, batch: Batch, options: FisherOptions) -> Iterator[Forward]:
    """Each is made only when it is asked for, so that the caller can free the last one's graph first."""
    images = [tensor for tensor in batch.tensors if tensor.is_cpu and tensor.ndim == 4 and tensor.numel()]
    if images and any(isinstance(module, nn.Conv2d) for module in model.modules()):
        # Many backward passes make up for the Python time that smaller pieces cost.
        pixels = _PIXELS_AT_ONCE // (2 if options.fisher_type == "exact" else 1)
        pieces = batch.split(max(_FEWEST_IMAGES, pixels // images[0][0].numel()))
        # With the channels last a CPU pools several times faster, but a model that calls `view` refuses it.
        for layout in (torch.channels_last, torch.preserve_format):
            trial = []
            with contextlib.suppress(Exception):  # A real error is raised again by the last line.
                trial.append(Forward(model, pieces[0], options, layout=layout))
            if trial and (len(pieces) == 1 or trial[0].is_separable):
                yield trial.pop()
                yield from (Forward(model, piece, options, layout=layout) for piece in pieces[1:])
                return
    yield Forward(model, batch, options)


def for_likelihood(outputs: Tensor, batch: Batch, likelihood: str, class_dim: int | None) -> Tensor:
    """The outputs with the samples first, any classes last, and at least float32's precision."""
    last_step = outputs.grad_fn.name() if outputs.grad_fn else ""
    if likelihood != "gaussian" and last_step.startswith(("SoftmaxBackward", "SigmoidBackward")):
        raise ValueError(f"The model returns probabilities; a {likelihood} likelihood takes logits.")
    samples = batch.samples
    if not outputs.ndim or (samples == 1 and len(outputs) != 1):
        outputs = outputs.unsqueeze(0)  # The model's `squeeze()` took the batch dimension too.
    shape = tuple(outputs.shape)
    # A graph network may have fewer outputs than nodes. Other models have flattened or transposed theirs.
    is_misplaced = samples and shape[0] != samples and (shape[0] % samples == 0 or samples in shape[1:-1])
    if is_misplaced and all(x.shape[:1] == (samples,) for x in batch.tensors):
        raise ValueError(
            f"The outputs must have the samples along their first dimension, but {samples} samples gave "
            f"outputs of shape {shape}."
        )
    if likelihood != "categorical":
        return widened(outputs)
    if class_dim is None and outputs.ndim > 3:
        raise ValueError(f"Say with class_dim where outputs of shape {shape} have their classes.")
    return widened(outputs).movedim(class_dim or -1, -1)
