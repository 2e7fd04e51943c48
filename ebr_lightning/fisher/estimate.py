"""From a model and a batch to sums, and from the sums of any number of batches to norms."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from ebr_lightning._core.isolation import (
    awaits_first_call,
    in_eval_mode,
    isolated,
    unfused_recurrence,
    unwrapped,
)
from ebr_lightning._core.pause import paused
from ebr_lightning.fisher import onednn
from ebr_lightning.fisher.batch import Batch, refuse_batch_statistics
from ebr_lightning.fisher.diagonal import Diagonal, Trace
from ebr_lightning.fisher.forward import Forward, forward_passes
from ebr_lightning.fisher.full import Full
from ebr_lightning.fisher.kfac import Kfac
from ebr_lightning.fisher.likelihoods import IGNORED_TARGET, LIKELIHOODS, Likelihood
from ebr_lightning.fisher.options import FisherOptions
from ebr_lightning.fisher.structure import Structure, of_kind

STRUCTURES: dict[str, type[Structure]] = {"kfac": Kfac, "diagonal": Diagonal, "full": Full, "trace": Trace}


def fisher_sums(model: nn.Module, batch: Batch, options: FisherOptions, seed: int) -> dict[str, Tensor]:
    """Sums over one batch. Those of other batches and ranks are added key by key."""
    model = unwrapped(model)
    if any(map(awaits_first_call, model.modules())):
        raise ValueError("The model has lazy layers with no weights yet. Run it on a batch first.")
    refuse_batch_statistics(model)
    trained = next((parameter for parameter in model.parameters() if parameter.requires_grad), None)
    if trained is None:
        raise ValueError("No parameter of the model requires a gradient, so there is nothing to measure.")
    if options.fisher_type == "empirical" and batch.targets is None and "labels" not in batch.kwargs:
        raise ValueError("fisher_type='empirical' needs targets.")
    structure = STRUCTURES[options.structure](model, options)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        paused(),
        isolated(model, seed=seed),
        in_eval_mode(model, options.dropout),
        unfused_recurrence(model),
        onednn.preferred(model),
    ):
        for forward in forward_passes(model, _without_ignored_samples(batch, options), options):
            recording = forward.recording
            with torch.no_grad(), torch.autocast(trained.device.type, enabled=False):
                passes = map(recording.backward, _directions(model, forward, options))
                structure.add(recording, passes, forward.batch.masks)
            structure.add_to("samples", torch.tensor(recording.samples, device=trained.device))
            for name, reason in recording.left_out.items():
                structure.note(f"left_out/{reason}/{name}", trained.device)
            del forward, recording, passes  # Free this graph before the next is built.
    sums = structure.sums
    if sums and not any(value.is_floating_point() for value in sums.values()):
        raise ValueError(f"The outputs depend on no parameter that can be measured: {left_out(sums)}")
    return sums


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


def diagonal_factors(sums: Mapping[str, Tensor]) -> list[str]:
    """The layers with a Kronecker factor so wide that only its diagonal was kept."""
    return list(of_kind(sums, "diagonal_factor"))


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


def _directions(model: nn.Module, forward: Forward, options: FisherOptions) -> Iterator[Tensor]:
    """One direction in output space for each backward pass."""
    outputs = forward.recording.outputs.detach()
    mask = forward.batch.output_mask(model, outputs)
    for direction in _unmasked_directions(LIKELIHOODS[options.likelihood](outputs), forward, options):
        yield direction if mask is None else direction.where(mask, 0)


def _unmasked_directions(
    likelihood: Likelihood, forward: Forward, options: FisherOptions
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
            f"The exact Fisher of outputs of shape {tuple(likelihood.outputs.shape[1:])} takes "
            f"{likelihood.rank:,} backward passes a batch, more than "
            f"max_backward_passes={options.max_backward_passes}. Use fisher_type='mc'."
        )
    else:
        yield from likelihood.columns()
