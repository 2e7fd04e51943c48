"""From a model and a batch to sums, and from the sums of any number of batches to norms."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from ebr_lightning._core.isolation import (
    awaits_first_call,
    in_eval_mode,
    isolated,
    scratch_state,
    unfused_recurrence,
    unwrapped,
)
from ebr_lightning._core.pause import paused
from ebr_lightning.fisher.batch import Batch, refuse_batch_statistics
from ebr_lightning.fisher.diagonal import Diagonal, Trace
from ebr_lightning.fisher.forward import Forward, autocasts_to_fp16, forward_passes
from ebr_lightning.fisher.full import Full
from ebr_lightning.fisher.gradients import in_turn
from ebr_lightning.fisher.kfac import Kfac
from ebr_lightning.fisher.layer import Layer, widened
from ebr_lightning.fisher.matrices import side_by_side
from ebr_lightning.fisher.options import FisherOptions
from ebr_lightning.fisher.structure import Structure, of_kind

# The reasons for which a parameter is left out.
FROZEN = "frozen"
NO_GRADIENT = "its layer runs without gradients"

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
    if options.fisher_type == "empirical" and batch.targets is None and batch.argument("labels") is None:
        raise ValueError("fisher_type='empirical' needs targets.")
    structure = STRUCTURES[options.structure](options)
    structure.prepare(model)
    if batch.samples == 0:
        return {}
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        paused(),
        isolated(model, seed=seed),
        in_eval_mode(model, options.dropout),
        unfused_recurrence(model),
        _out_of_fp16(model, batch) as batch,
    ):
        for forward in forward_passes(model, batch, options):
            _add_pass(structure, forward)
            del forward  # Free this graph before the next is built.
        structure.finish()
    sums = structure.sums
    if sums and not any(value.is_floating_point() for value in sums.values()):
        raise ValueError(f"The outputs depend on no parameter that has a gradient: {left_out(sums)}")
    for name, parameter in model.named_parameters():
        if sums and not parameter.requires_grad:
            structure.note(f"left_out/{FROZEN}/{name}", trained.device)
    return sums


def fisher_norms(sums: Mapping[str, Tensor], options: FisherOptions) -> dict[str, Tensor]:
    """The norms of the mean Fisher, in total and on request for each layer. NaN if there were no samples."""
    structure = STRUCTURES[options.structure]
    if not sums:
        return {name: torch.tensor(math.nan, dtype=torch.float32) for name in structure.reported}
    like = next(value for value in sums.values() if value.is_floating_point())
    with torch.autocast(like.device.type, enabled=False):
        by_module = defaultdict(list)
        for name, norms in structure.blocks(sums):
            by_module[name].append(norms)
        layers = {name: side_by_side(each) for name, each in by_module.items()}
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


def _add_pass(structure: Structure, forward: Forward) -> None:
    """Adds the samples of one forward pass to the sums."""
    counted, device = forward.counted(), forward.outputs.device
    if not counted:
        return
    structure.add_to("samples", torch.tensor(len(counted), device=device))
    for name in forward.recording.without_gradient - forward.gradients.names:
        structure.note(f"left_out/{NO_GRADIENT}/{name}", device)
    if len(counted) < len(forward.outputs) and forward.gradients.names:
        # Samples that do not count have no gradient, but their inputs would still enter K-FAC's factors.
        for smaller in forward.apart([counted], forward.gradients.names):
            forward, counted = smaller, list(range(len(counted)))
    gradients = forward.gradients
    layers, rest = gradients.layers, gradients.rest
    # The full matrix multiplies the gradients of different layers, so they must all come from one pass.
    if rest and isinstance(structure, Full):
        layers, rest = [], gradients.names
    _add_layers(structure, forward, layers, forward.directions())
    if not rest:
        return
    # The general path. Running each sample alone is cheapest. Where the model does not allow that, each
    # remaining sample takes a backward pass through the whole batch's graph.
    singles = [[sample] for sample in counted] if len(forward.outputs) > 1 else []
    for alone in forward.apart(singles, rest):
        _add_layers(structure, alone, alone.gradients.of_one_sample(rest), alone.directions())
        del counted[0]
    if counted:
        _add_layers(structure, forward, gradients.of_one_sample(rest), in_turn(forward.directions(), counted))


def _add_layers(
    structure: Structure, forward: Forward, layers: list[Layer], directions: Iterator[Tensor]
) -> None:
    with torch.no_grad(), torch.autocast(forward.outputs.device.type, enabled=False):
        if layers:
            structure.add(layers, forward.gradients.passes(layers, directions), forward.recording.padding)


@contextlib.contextmanager
def _out_of_fp16(model: nn.Module, batch: Batch) -> Iterator[Batch]:
    """Runs a float16 model, or one under float16 autocast, in float32. Yields the batch to give it.

    In float16 the gradients of small layers underflow, and no one scale for the loss suits all layers.
    """
    halves = [each for each in (*model.parameters(), *model.buffers()) if each.dtype == torch.float16]
    device = next(model.parameters()).device.type
    if not (halves or autocasts_to_fp16(device)):
        yield batch
        return
    wide = {each: each.detach().float().requires_grad_(each.requires_grad) for each in halves}
    with torch.autocast(device, enabled=False), scratch_state(model, wide):
        yield batch.map(widened)
