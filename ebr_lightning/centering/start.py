"""Moves a new network's hyperplanes into its data. Opt-in, as it rewrites weights."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ebr_lightning._core.checks import check_choice, check_type
from ebr_lightning._core.isolation import isolated, unwrapped
from ebr_lightning._core.masks import row_mask
from ebr_lightning._core.pause import paused
from ebr_lightning._core.ranks import is_distributed
from ebr_lightning.centering.learned import Writes
from ebr_lightning.centering.limit import HyperplaneLayer
from ebr_lightning.centering.marks import mark_centered
from ebr_lightning.centering.sites import find_sites
from ebr_lightning.tracing import Kind, Layers, Verdict

# Where centering puts pre-activations. Both choices keep a new network close to linear, however deep it is:
# tanh on its straight part, and ReLU open for five rows in six.
BOUNDED_SPREAD = 0.3
UNBOUNDED_MEAN = 1.0
UNBOUNDED_SPREAD = 1.0

# Fewer rows give a spread so uncertain that dividing by it can blow a neuron up.
_MIN_ROWS = 8


def center_hyperplanes(
    model: nn.Module,
    forward: Tensor | Callable[[], object],
    layers: Layers | None = None,
    sync_ranks: bool = True,
    *,
    targets: Tensor | None = None,
) -> list[str]:
    """Re-initialises each new hidden layer so that its neurons cut one batch in different directions.

    Applies to every trainable `Linear` or convolution that feeds an activation directly. Layers that have
    learned something are kept, with a warning, unless `layers` names them. Buffers and random state stay as
    they were, and after an error so do the weights.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
        >>> center_hyperplanes(model, torch.randn(64, 4))
        ['0']

    Args:
        model: The network.
        forward: A batch of inputs for `model`, or a function of no arguments that runs it on one.
        layers: Names, globs, module types or a function of `(name, module)`. The default is all. A layer
            that a name or a glob picks is centered even if it has learned something.
        sync_ranks: In a distributed run, all ranks must call this, and all get rank 0's parameters.
        targets: The batch's labels or values. A new output layer is scaled down to values that are smaller
            than 1. A model that predicts them has learned, whatever its weights look like.

    Returns:
        The names of the layers that were centered.
    """
    check_choice("sync_ranks", sync_ranks, (True, False))
    check_type("targets", targets, (Tensor, type(None)), "a tensor")
    model = unwrapped(model)
    run = functools.partial(model, forward) if isinstance(forward, Tensor) else forward
    if not callable(run):
        raise TypeError(
            "forward must be a tensor or a function such as `lambda: model(**batch)`, "
            f"not a {type(run).__name__}."
        )
    return center(model, run, layers, sync_ranks, {}, targets)


def center(
    model: nn.Module,
    run: Callable[[], object],
    layers: Layers | None,
    sync_ranks: bool,
    noted: Mapping[nn.Module, Writes],
    targets: object,
) -> list[str]:
    """`center_hyperplanes`, for a caller that ran `note_writes` earlier."""
    with torch.no_grad():
        with isolated(model, rewrites_weights=True):
            sites, masks, heads = find_sites(model, run, layers, noted, targets)
        moved = [parameter for module in sites for parameter in module.parameters()]
        with (
            isolated(model, rewrites_weights=True),
            _restored_on_error(moved),
            paused(),
            contextlib.ExitStack() as hooks,
        ):
            pending = dict(sites)
            for module in sites:
                _orthogonalize(module)
                hook = functools.partial(_center, pending, masks.get(module))
                hooks.enter_context(module.register_forward_hook(hook))
            outputs = run()
        # A centered net's output is near 1 in size. What stays of that random start swamps small targets.
        # A model that scales its own output down needs less of this.
        if (scale := _size_of(targets) / min(_size_of(outputs), 1)) < 1:
            for parameter in {each for head in heads for each in head.parameters() if each.requires_grad}:
                parameter.mul_(scale)
        if sync_ranks and is_distributed():
            for parameter in model.parameters():
                if parameter.requires_grad:
                    dist.broadcast(parameter, src=0)
    for module in sites:
        mark_centered(module, module.bias)
    # A surrounding autocast block would go on using its casts of the old weights.
    torch.clear_autocast_cache()
    return [verdict.name for verdict in sites.values()]


def _size_of(values: object) -> float:
    """The largest magnitude, which is near 1 for probabilities. Labels and the like count as 1."""
    if not (isinstance(values, Tensor) and values.is_floating_point() and values.numel()):
        return 1.0
    return values.nan_to_num().abs().max().item() or 1.0


def _orthogonalize(layer: HyperplaneLayer) -> None:
    """A product of many random matrices keeps one direction of its input; orthogonal ones keep them all."""
    matrix = _widened(layer.weight.flatten(1).cpu())  # not every device has a QR decomposition
    is_wide = matrix.shape[0] < matrix.shape[1]
    basis, triangle = torch.linalg.qr(matrix.T if is_wide else matrix)
    basis = basis * torch.where(triangle.diagonal() < 0, -1, 1)
    layer.weight.copy_((basis.T if is_wide else basis).reshape(layer.weight.shape))


def _center(
    pending: dict[Any, Verdict], mask: Tensor | None, layer: Any, inputs: object, z: Tensor
) -> Tensor:
    """Rescales and shifts `layer`, and returns its new output, so that one pass serves all layers."""
    verdict = pending.pop(layer, None)
    if verdict is None:  # a layer that runs twice is centered on its first input
        return z
    axis = z.ndim - (layer.weight.ndim - 1)
    neurons_last = _widened(z.movedim(axis, -1))
    rows = neurons_last.reshape(-1, z.shape[axis])
    if mask is not None and (is_real := row_mask(mask, z, axis)) is not None:
        rows = rows[is_real.flatten()]
    if len(rows) < _MIN_ROWS:
        raise ValueError(f"Centering needs {_MIN_ROWS} rows or more, but {verdict.name} saw {len(rows)}.")
    spread, mean = torch.std_mean(rows, dim=0)
    if not spread.isfinite().all():
        raise ValueError(f"Cannot center {verdict.name}: its output holds NaN or infinity. Check the batch.")
    varies = spread > 4 * torch.finfo(z.dtype).eps * mean.abs()
    if not varies.any():
        raise ValueError(f"Cannot center {verdict.name}: its output is the same for every row of the batch.")

    target_mean, target_spread = _target(verdict.site.kind)
    scale = torch.where(varies, target_spread / spread, 1)
    layer.weight.mul_(scale.view(-1, *[1] * (layer.weight.ndim - 1)))
    layer.bias.copy_((layer.bias - mean) * scale + target_mean)
    return z.copy_(((neurons_last - mean) * scale + target_mean).movedim(-1, axis))


def _target(kind: Kind) -> tuple[float, float]:
    """The pre-activations' mean and standard deviation."""
    if kind.bounded:
        return kind.squash.center, BOUNDED_SPREAD / kind.squash.gain
    return UNBOUNDED_MEAN, UNBOUNDED_SPREAD


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@contextlib.contextmanager
def _restored_on_error(parameters: list[nn.Parameter]) -> Iterator[None]:
    saved = [parameter.clone() for parameter in parameters]
    try:
        yield
    except BaseException:
        for parameter, before in zip(parameters, saved, strict=True):
            parameter.copy_(before)
        raise
