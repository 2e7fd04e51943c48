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
from ebr_lightning._core.checks import check_choice, check_count, check_type
from ebr_lightning._core.docs import lists_args_of
from ebr_lightning._core.isolation import in_eval_mode, isolated, unwrapped
from ebr_lightning._core.patching import patched
from ebr_lightning._core.private import NormBase
from ebr_lightning.monitors import FisherMonitor, HealthMonitor
from ebr_lightning.monitors.diagnosis import Diagnosis
from ebr_lightning.monitors.probe import Probe
from ebr_lightning.options import THRESHOLD_FRACTION, Options
from ebr_lightning.report.write import write_report
from ebr_lightning.tracing import Layers, MaskFunction


@lists_args_of(HealthMonitor, FisherMonitor)
def diagnose(
    model: nn.Module,
    dataloader: Iterable[Any],
    *,
    inputs: Callable[[Any], Any] = default_inputs,
    layers: Layers | None = None,
    mask: MaskFunction | None = None,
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
        max_batches: How many batches to measure at most. None takes them all.
        report: A path to write the HTML page to, as `write_report` does.
        verbose: Whether to print the table and the findings.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
        >>> finding, = diagnose(model, [255 * torch.rand(64, 8)], verbose=False).findings
        >>> finding.fault, finding.layers
        ('unscaled_inputs', ('0',))
    """
    is_iterable = isinstance(dataloader, Iterable) or hasattr(dataloader, "__getitem__")
    if not is_iterable or isinstance(dataloader, Tensor | Mapping | torch.utils.data.TensorDataset):
        raise TypeError(
            f"dataloader must be batches, not a {type(dataloader).__name__}. Pass a DataLoader, or [batch]."
        )
    if max_batches is not None:
        max_batches = check_count("max_batches", max_batches)
    check_type("inputs", inputs, Callable, "a function of the batch")
    check_type("report", report, str | os.PathLike | None, "the path of the page to write")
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
