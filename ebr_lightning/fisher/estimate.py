"""From a model and a batch to sums, and from the sums of any number of batches to norms."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ebr_lightning.fisher.batch import Batch, logits_of
from ebr_lightning.fisher.diagonal import Diagonal, Trace
from ebr_lightning.fisher.full import Full
from ebr_lightning.fisher.isolation import isolated, unwrapped
from ebr_lightning.fisher.kfac import Kfac
from ebr_lightning.fisher.layer import widened
from ebr_lightning.fisher.likelihoods import IGNORED_TARGET, LIKELIHOODS, Likelihood
from ebr_lightning.fisher.options import FisherOptions
from ebr_lightning.fisher.recording import Recording
from ebr_lightning.fisher.structure import Structure, of_kind

STRUCTURES: dict[str, type[Structure]] = {"kfac": Kfac, "diagonal": Diagonal, "full": Full, "trace": Trace}

# A CPU takes images about this many pixels at a time, so that their activations stay in its cache.
_PIXELS_AT_ONCE = 2**16
_FEWEST_IMAGES = 8


def fisher_sums(model: nn.Module, batch: Batch, options: FisherOptions, seed: int) -> dict[str, Tensor]:
    """Sums over one batch. Those of other batches and ranks are added key by key."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"The first argument must be the model, a torch.nn.Module; got {type(model).__name__}."
        )
    model = unwrapped(model)
    trained = next((parameter for parameter in model.parameters() if parameter.requires_grad), None)
    if trained is None:
        raise ValueError("No parameter of the model requires a gradient, so there is nothing to measure.")
    if options.fisher_type == "empirical" and batch.targets is None and "labels" not in batch.kwargs:
        raise ValueError("fisher_type='empirical' needs targets.")
    structure = STRUCTURES[options.structure](model, options)
    with isolated(model, trained.device, seed, options.dropout):
        for forward in _forward_passes(model, _without_ignored_samples(batch, options), options):
            recording = forward.recording
            with torch.no_grad(), torch.autocast(trained.device.type, enabled=False):
                passes = map(recording.backward, _directions(model, forward, options))
                structure.add(recording, passes, forward.batch.masks)
            structure.add_to("samples", torch.tensor(recording.samples, device=trained.device))
            for name, reason in recording.left_out.items():
                structure.sums[f"left_out/{reason}/{name}"] = torch.tensor(1, device=trained.device)
            if not recording.layers and not structure.sums.keys() - _bookkeeping(structure.sums):
                raise ValueError(
                    f"The outputs depend on no parameter that can be measured: {recording.left_out}"
                )
            del forward, recording, passes  # Free this graph before the next is built.
    return structure.sums


def fisher_norms(sums: Mapping[str, Tensor], options: FisherOptions) -> dict[str, Tensor]:
    """The norms of the mean Fisher, in total and on request for each layer. NaN if there were no samples."""
    structure = STRUCTURES[options.structure]
    if not sums:
        return {name: torch.tensor(math.nan, dtype=torch.float32) for name in structure.reported}
    like = next(value for value in sums.values() if value.is_floating_point())
    with torch.autocast(like.device.type, enabled=False):
        layers = structure.layer_norms(sums)
        blocks = {"": structure.total_norms(sums, layers)}
    if options.per_layer:
        blocks |= {f"/{name}": norms for name, norms in layers.items()}
    samples = int(sums["samples"])
    return {
        name + suffix: like.new_tensor(getattr(norms, name) / samples)
        for suffix, norms in blocks.items()
        for name in structure.reported
    }


def left_out(sums: Mapping[str, Tensor]) -> dict[str, str]:
    """The parameters that the sums do not cover, each with the reason."""
    return {name: reason for reason, _, name in (key.partition("/") for key in of_kind(sums, "left_out"))}


def _bookkeeping(sums: Mapping[str, Tensor]) -> set[str]:
    return {key for key, value in sums.items() if not value.is_floating_point()}


def _without_ignored_samples(batch: Batch, options: FisherOptions) -> Batch:
    """Samples that are all padding, or have no target, do not count in the mean."""
    counted = [] if batch.mask is None else [batch.mask != 0]
    if batch.targets is not None and (options.fisher_type, options.likelihood) == (
        "empirical",
        "categorical",
    ):
        counted.append(batch.targets != IGNORED_TARGET)
    if not counted or not batch.samples:
        return batch
    kept = torch.stack([flags.reshape(batch.samples, -1).any(1).cpu() for flags in counted]).all(0)
    return batch if kept.all() else batch.take(kept.nonzero().flatten().tolist())


@dataclass
class _Forward:
    batch: Batch
    returned: Any
    recording: Recording


def _forward_passes(model: nn.Module, batch: Batch, options: FisherOptions) -> Iterator[_Forward]:
    """Forward passes that cover the batch, each the fastest way that is right for this model."""
    images = [t for t in batch.tensors if t.is_cpu and t.ndim == 4 and t.is_floating_point() and t.numel()]
    size = max(_FEWEST_IMAGES, _PIXELS_AT_ONCE // images[0][0].numel()) if images else max(batch.samples, 1)
    # With the channels last, a CPU pools and convolves several times faster. Models that call `view` refuse it.
    layouts = [_channels_last, lambda tensor: tensor] if images else [lambda tensor: tensor]
    for piece in batch.split(size):
        while layouts:
            with suppress(RuntimeError):  # An error of the model's own comes again below.
                forward = _forward(model, piece.map(layouts[0]), options)
                if forward.recording.separates_samples(forward.batch.tensors):
                    break
            del layouts[0]
        if layouts:
            yield forward
        else:
            yield from (_forward(model, sample, options) for sample in piece.split(1))
        forward = None  # type: ignore[assignment]


def _channels_last(tensor: Tensor) -> Tensor:
    return (
        torch.empty_like(tensor, memory_format=torch.channels_last).copy_(tensor)
        if tensor.ndim == 4
        else tensor
    )


def _forward(model: nn.Module, batch: Batch, options: FisherOptions) -> _Forward:
    with Recording(model, batch.samples) as recording:
        returned = model(*batch.args, **batch.kwargs)
    outputs = logits_of(returned)
    if batch.samples == 1 and outputs.shape[:1] != (1,):
        outputs = outputs.unsqueeze(0)  # The model's `squeeze()` took the batch dimension too.
    if outputs.shape[:1] != (batch.samples,):
        raise ValueError(
            f"Inputs and outputs must have the samples along their first dimension, but {batch.samples} samples "
            f"gave outputs of shape {tuple(outputs.shape)}."
        )
    last_step = outputs.grad_fn.name() if outputs.grad_fn else ""
    if options.likelihood != "gaussian" and last_step.startswith(("SoftmaxBackward", "SigmoidBackward")):
        raise ValueError(
            f"The model returns probabilities, but a {options.likelihood} likelihood takes logits."
        )
    outputs = widened(outputs)
    if options.likelihood == "categorical":
        if options.class_dim is None and outputs.ndim > 3:
            raise ValueError(
                f"Say with class_dim where outputs of shape {tuple(outputs.shape)} have their classes."
            )
        outputs = outputs.movedim(options.class_dim or -1, -1)
    recording.finish(outputs)
    return _Forward(batch, returned, recording)


def _directions(model: nn.Module, forward: _Forward, options: FisherOptions) -> Iterator[Tensor]:
    """One direction in output space for each backward pass."""
    outputs = forward.recording.outputs.detach()
    mask = forward.batch.output_mask(model, outputs)
    for direction in _unmasked_directions(LIKELIHOODS[options.likelihood](outputs), forward, options):
        yield direction if mask is None else direction.where(mask, 0)


def _unmasked_directions(
    likelihood: Likelihood, forward: _Forward, options: FisherOptions
) -> Iterator[Tensor]:
    if options.fisher_type == "mc":
        for _ in range(options.mc_samples):
            yield likelihood.score(likelihood.sample()).div_(math.sqrt(options.mc_samples))
    elif options.fisher_type == "empirical":
        targets = forward.batch.labels(forward.returned)
        if options.likelihood == "categorical" and targets.ndim == likelihood.outputs.ndim:
            targets = targets.movedim(options.class_dim or -1, -1)
        yield likelihood.score(targets)
    elif likelihood.rank > options.max_backward_passes:
        raise ValueError(
            f"The exact Fisher of outputs of shape {tuple(likelihood.outputs.shape[1:])} takes {likelihood.rank:,} "
            f"backward passes a batch, more than max_backward_passes={options.max_backward_passes}. "
            "Use fisher_type='mc'."
        )
    else:
        yield from likelihood.columns()
