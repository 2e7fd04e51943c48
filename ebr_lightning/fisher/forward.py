"""Recorded forward passes that cover a batch, each taken the fastest way that is right for the model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ebr_lightning.fisher.batch import Batch, logits_of
from ebr_lightning.fisher.layer import widened
from ebr_lightning.fisher.options import FisherOptions
from ebr_lightning.fisher.recording import Recording

# A CPU convolves about this many pixels at a time, so that their activations stay in its cache.
_PIXELS_AT_ONCE = 2**16
_FEWEST_IMAGES = 8


@dataclass
class Forward:
    batch: Batch
    returned: Any
    recording: Recording


def forward_passes(model: nn.Module, batch: Batch, options: FisherOptions) -> Iterator[Forward]:
    """Many samples a pass where their gradients stay apart, otherwise one."""
    size, layouts = batch.samples, [torch.preserve_format]
    images = [tensor for tensor in batch.tensors if tensor.is_cpu and tensor.ndim == 4 and tensor.numel()]
    if images and any(isinstance(module, nn.Conv2d) for module in model.modules()):
        size = max(_FEWEST_IMAGES, _PIXELS_AT_ONCE // images[0][0].numel())
        # With the channels last a CPU pools several times faster, but a model that calls `view` refuses it.
        layouts.insert(0, torch.channels_last)
    for piece in batch.split(size):
        together = None
        while layouts:
            forward = _attempt(model, piece, layouts[0], options)
            if forward and forward.recording.separates_samples(
                forward.batch.tensors, options.structure == "full"
            ):
                yield forward
                del forward  # Free this graph before the next is built.
                break
            together = forward.recording.outputs.detach() if forward and not options.dropout else None
            del forward, layouts[0]
        else:
            yield from _one_by_one(model, piece, together, options)


def _attempt(
    model: nn.Module, batch: Batch, layout: torch.memory_format, options: FisherOptions
) -> Forward | None:
    # The model may change a copy, and autograd accepts a copy of a tensor made in inference mode.
    batch = batch.map(lambda x: x.clone(memory_format=layout if x.ndim == 4 else torch.preserve_format))
    try:
        return _record(model, batch, options)
    except RuntimeError:  # An error of the model's own comes again when it runs sample by sample.
        return None


def _one_by_one(
    model: nn.Module, batch: Batch, together: Tensor | None, options: FisherOptions
) -> Iterator[Forward]:
    """`together` holds the outputs of the whole batch, which each sample must give alone too."""
    for index, sample in enumerate(batch.split(1)):
        forward = _record(model, sample.map(torch.clone), options)
        if together is not None:
            alone, expected = forward.recording.outputs.detach()[0], together[index]
            # The margin is wide enough for the rounding of bfloat16.
            if (alone - expected).norm() > 0.05 * expected.norm():
                raise ValueError(
                    "A sample's outputs depend on the rest of its batch or on chance, so it has no gradient "
                    "of its own. The samples must lie along the first dimension of the inputs and outputs."
                )
        yield forward


def _record(model: nn.Module, batch: Batch, options: FisherOptions) -> Forward:
    with Recording(model, batch.samples) as recording:
        returned = model(*batch.args, **batch.kwargs)
    recording.finish(for_likelihood(logits_of(returned), batch.samples, options))
    return Forward(batch, returned, recording)


def for_likelihood(outputs: Tensor, samples: int, options: FisherOptions) -> Tensor:
    """The outputs with the samples first, any classes last, and at least float32's precision."""
    last_step = outputs.grad_fn.name() if outputs.grad_fn else ""
    if options.likelihood != "gaussian" and last_step.startswith(("SoftmaxBackward", "SigmoidBackward")):
        raise ValueError(f"The model returns probabilities; a {options.likelihood} likelihood takes logits.")
    if samples == 1 and outputs.shape[:1] != (1,):
        outputs = outputs.unsqueeze(0)  # The model's `squeeze()` took the batch dimension too.
    shape = tuple(outputs.shape)
    if shape[:1] != (samples,):
        raise ValueError(
            f"Inputs and outputs must have the samples along their first dimension, but {samples} samples "
            f"gave outputs of shape {shape}."
        )
    if options.likelihood != "categorical":
        return widened(outputs)
    if options.class_dim is None and outputs.ndim > 3:
        raise ValueError(f"Say with class_dim where outputs of shape {shape} have their classes.")
    return widened(outputs).movedim(options.class_dim or -1, -1)
