"""Moves a new network's hyperplanes into its data. Opt-in, as it rewrites weights."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ebr_lightning._core.isolation import isolated, unwrapped
from ebr_lightning._core.pause import paused
from ebr_lightning._core.ranks import is_distributed
from ebr_lightning.centering.limit import HyperplaneLayer
from ebr_lightning.tracing import Kind, Layers, Listener, Tracer, Verdict
from ebr_lightning.tracing.plan import NOT_LAYERS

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
) -> list[str]:
    """Re-initialises each hidden layer so that its neurons cut through one batch, in different directions.

    Applies to every trainable `Linear` or convolution that feeds an activation directly. What these layers
    had learned is lost, so on a pretrained model pass the new ones as `layers`. Buffers and random state
    stay as they were, and after an error so do the weights.

    Args:
        model: The network, before any training.
        forward: A batch of inputs for `model`, or a function of no arguments that runs it on one.
        layers: Names, globs, module types or a function of `(name, module)`. The default is all.
        sync_ranks: In a distributed run, all ranks must call this, and all get rank 0's parameters.

    Returns:
        The names of the layers that were moved.
    """
    model = unwrapped(model)
    run = functools.partial(model, forward) if isinstance(forward, Tensor) else forward
    if not callable(run):
        raise TypeError(
            "forward must be a tensor or a function such as `lambda: model(**batch)`, "
            f"not a {type(run).__name__}."
        )
    with torch.no_grad():
        with isolated(model, rewrites_weights=True):
            sites = _find_sites(model, run, layers)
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
                hooks.enter_context(module.register_forward_hook(functools.partial(_center, pending)))
            run()
        if sync_ranks and is_distributed():
            for parameter in model.parameters():
                if parameter.requires_grad:
                    dist.broadcast(parameter, src=0)
    # A surrounding autocast block would go on using its casts of the old weights.
    torch.clear_autocast_cache()
    return [verdict.name for verdict in sites.values()]


class _Survey(Listener):
    sees_no_grad = True


def _find_sites(model: nn.Module, run: Callable[[], object], layers: Layers | None) -> dict[Any, Verdict]:
    with Tracer(model, _Survey(), layers) as tracer, tracer.watching():
        run()
    sites: dict[Any, Verdict] = {}
    left = {}
    for verdict in tracer.plan().verdicts.values():
        source = verdict.source
        # A normalisation layer already decides where the hyperplanes lie.
        if (
            verdict.reason in NOT_LAYERS
            or not (verdict.is_selected and verdict.is_trainable)
            or source.is_norm
        ):
            continue
        if obstacle := _obstacle(verdict):
            left[verdict.name] = f"{verdict.name} {obstacle}"
        else:
            sites.setdefault(source.module, verdict)
    reasons = "; ".join(left.values())
    if not sites:
        raise ValueError(
            "Found nothing to center: no trainable hidden Linear or convolution with a bias feeds an "
            f"activation directly ({reasons or 'layers that feed a normalisation need no centering'})."
        )
    if left:
        warnings.warn(
            f"Some layers were not centered: {reasons}. Leave them out with `layers`.", stacklevel=3
        )
    return sites


def _obstacle(verdict: Verdict) -> str | None:
    module = verdict.source.module
    if verdict.reason is not None:
        return f"is left out, as {verdict.reason}"
    if verdict.site.kind.radial or not isinstance(module, HyperplaneLayer):
        return f"is a {type(module).__name__}"
    if module.bias is None:
        return "has no bias"
    if not all(
        isinstance(each, nn.Parameter) and each.requires_grad for each in (module.weight, module.bias)
    ):
        return "has a frozen or computed weight or bias"
    return None if verdict.is_direct else "has its output changed before the activation"


def _orthogonalize(layer: HyperplaneLayer) -> None:
    """A product of many random matrices keeps one direction of its input; orthogonal ones keep them all."""
    matrix = _widened(layer.weight.flatten(1))
    is_wide = matrix.shape[0] < matrix.shape[1]
    basis, triangle = torch.linalg.qr(matrix.T if is_wide else matrix)
    basis = basis * torch.where(triangle.diagonal() < 0, -1, 1)
    layer.weight.copy_((basis.T if is_wide else basis).reshape(layer.weight.shape))


def _center(pending: dict[Any, Verdict], layer: Any, inputs: object, z: Tensor) -> Tensor:
    """Rescales and shifts `layer`, and returns its new output, so that one pass serves all layers."""
    verdict = pending.pop(layer, None)
    if verdict is None:  # a layer that runs twice is centered on its first input
        return z
    axis = z.ndim - (layer.weight.ndim - 1)
    neurons_last = _widened(z.movedim(axis, -1))
    rows = neurons_last.reshape(-1, z.shape[axis])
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
