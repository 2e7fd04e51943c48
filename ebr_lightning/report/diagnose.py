"""`diagnose`: one call that says what a model's neurons are doing."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn

from ebr_lightning._core.batches import check_has_forward, default_inputs, run_on
from ebr_lightning._core.checks import check_choice, check_count
from ebr_lightning._core.isolation import in_eval_mode, isolated, unwrapped
from ebr_lightning._core.patching import patched
from ebr_lightning._core.private import NormBase
from ebr_lightning.monitors.diagnosis import Diagnosis
from ebr_lightning.monitors.probe import Probe
from ebr_lightning.options import THRESHOLD_FRACTION, Options
from ebr_lightning.report.write import write_report
from ebr_lightning.tracing import Layers, Masks


def diagnose(
    model: nn.Module,
    dataloader: Iterable[Any],
    *,
    inputs: Callable[[Any], Any] = default_inputs,
    layers: Layers | None = None,
    mask: Callable[[Any], Masks] | None = None,
    threshold_fraction: float = THRESHOLD_FRACTION,
    max_batches: int | None = 100,
    report: str | os.PathLike | None = None,
    verbose: bool = True,
) -> Diagnosis:
    """Measures the hidden layers of `model` on some batches, and says what is wrong with them, if anything.

    The model runs in eval mode, on this rank alone. A normalisation with no running statistics yet uses each
    batch's. The model and the random number generators are left as they were.

    Args:
        model: Any PyTorch module.
        dataloader: Any iterable of batches. They are moved to the model's device.
        inputs: Maps a batch to a tensor, a tuple of arguments or a dict of keyword arguments. The default
            takes the first item of a tuple or list, and any other batch whole.
        layers: Which layers to measure: names, globs, module types or a function of `(name, module)`, as for
            `EBRCallback`. By default every hidden activation.
        mask: Maps a batch to a tensor that is nonzero at the rows that count, or to a dict of such tensors by
            layer. The default takes the batch's `attention_mask`, if it has one.
        threshold_fraction: A neuron is "under threshold" if its evidence is less than this share of the rows.
        max_batches: How many batches to measure at most. None takes them all.
        report: A path to write the HTML page to, as `write_report` does.
        verbose: Whether to print the table and the findings.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
        >>> finding, = diagnose(model, [255 * torch.rand(64, 8)], verbose=False).findings
        >>> finding.fault, finding.layers
        ('unscaled_inputs', ('0',))
    """
    if isinstance(dataloader, Tensor | Mapping | torch.utils.data.TensorDataset):
        raise TypeError(
            f"diagnose takes batches, not a {type(dataloader).__name__}. Pass a DataLoader, or [batch]."
        )
    if max_batches is not None:
        max_batches = check_count("max_batches", max_batches)
    if not callable(inputs):
        raise TypeError(f"inputs must be a function of the batch, not a {type(inputs).__name__}.")
    if not isinstance(report, str | os.PathLike | None):
        raise TypeError(f"report must be the path of the page to write, not {report!r}.")
    check_choice("verbose", verbose, (True, False))
    options = Options(layers=layers, mask=mask, threshold_fraction=threshold_fraction, sync_ranks=False)
    model = unwrapped(model)
    check_has_forward(model, "pass the network inside it")
    device = next(itertools.chain(model.parameters(), model.buffers()), torch.empty(0)).device
    probe = Probe(model, options)
    with contextlib.closing(probe.tracer), _evaluating(model):
        for batch in itertools.islice(dataloader, max_batches):
            batch = move_data_to_device(batch, device)
            with probe.watching(batch):
                run_on(model, inputs(batch))
    diagnosis = probe.diagnosis()
    if diagnosis is None or not diagnosis.layers:
        raise ValueError("Nothing was measured: the dataloader is empty, all is masked, or no layer ran.")
    if verbose:
        print(diagnosis)
    if report is not None:
        write_report(report, diagnosis)
    return diagnosis


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """The loader must run inside too, because it draws its seed from the global generator."""
    with torch.no_grad(), isolated(model), in_eval_mode(model), contextlib.ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, NormBase):
                stack.enter_context(patched(module, "forward", functools.partial(_normalise, module)))
        yield


def _normalise(norm: NormBase, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Uses the batch's statistics if the layer has none of its own yet.

    In eval mode such a layer would not normalise at all, and a sound new network would look broken.
    """
    x = next(iter((*args, *kwargs.values())))
    before = mean, variance, _ = norm.running_mean, norm.running_var, norm.track_running_stats
    is_new = mean is not None and variance is not None and not mean.any() and (variance == 1).all()
    try:
        if is_new and x.numel() > x.shape[1]:  # A single row has no variance.
            # Train mode would do too, but a SyncBatchNorm would then wait for the other ranks.
            norm.running_mean, norm.running_var, norm.track_running_stats = None, None, False
        return forward(*args, **kwargs)
    finally:
        norm.running_mean, norm.running_var, norm.track_running_stats = before
