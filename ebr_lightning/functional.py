"""The penalty as a function of one tensor of pre-activations."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from ebr_kernels import EVIDENCE_KINDS, Backend, Mode, Part, Pool, Rule, pooled_penalty, signed_sums
from ebr_lightning._core.checks import check_choice, check_integer, check_type
from ebr_lightning._core.docs import lists_args_of
from ebr_lightning._core.masks import row_mask
from ebr_lightning.options import Settings, default_strength
from ebr_lightning.tracing.activations import EvidenceKind


def evidence_sums(
    z: Tensor,
    neuron_dim: int = -1,
    mask: Tensor | None = None,
    backend: Backend = "auto",
    *,
    evidence: EvidenceKind = "tanh",
) -> tuple[Tensor, Tensor]:
    """Each neuron's evidence on the positive and on the negative side, in float32 or wider. Differentiable.

    Args:
        z: Pre-activations, or for `evidence="radial"` the units' outputs.
        neuron_dim: The neuron axis, such as 1 for a convolution. All other axes count rows.
        mask: True or nonzero for the rows that count. Its shape is that of the rows, or their leading axes.
        backend: "auto" takes Numba on a CPU and Triton on CUDA, except in float64, and PyTorch elsewhere.
        evidence: The activation that follows `z`. Use "tanh" for unbounded ones too, such as ReLU.
    """
    rows = _checked_rows(z, neuron_dim, mask, backend, evidence)
    positive, negative, _ = signed_sums(z, neuron_dim, EVIDENCE_KINDS[evidence], rows, backend)
    return positive, negative


@lists_args_of(Settings, evidence_sums)
def evidence_penalty(
    z: Tensor,
    threshold: float | None = None,
    threshold_fraction: float | None = None,
    strength: float | None = None,
    mode: Mode = "softmin",
    revive: bool = True,
    neuron_dim: int = -1,
    mask: Tensor | None = None,
    backend: Backend = "auto",
    *,
    num_classes: int | None = None,
    class_counts: Sequence[float] | Mapping[Any, float] | None = None,
    evidence: EvidenceKind = "tanh",
) -> Tensor:
    """The penalty of one layer: a scalar in float32 or wider, to add to the loss.

    Args:
        strength: The penalty's weight. A function sees neither the network nor its loss, so the default is a
            constant, for a loss near 1. With `evidence="tanh"` it is gentle enough for ReLU.

    Example:
        >>> z = torch.randn(32, 16, requires_grad=True)
        >>> evidence_penalty(z, strength=0.1).backward()
    """
    settings = Settings(
        threshold=threshold,
        threshold_fraction=threshold_fraction,
        num_classes=num_classes,
        class_counts=class_counts,
        strength=strength,
        mode=mode,
        revive=revive,
    )
    rows = _checked_rows(z, neuron_dim, mask, backend, evidence)
    width = z.shape[neuron_dim]
    rule = settings.rule(evidence == "radial", _fixed_strength(evidence, width))
    # Strength travels as the scale, so that a caller's schedule reuses one pool.
    build = _pool if torch.compiler.is_compiling() else _cached_pool
    pool = build(Rule(1.0, *rule[1:]), width, neuron_dim, evidence)
    return pooled_penalty(pool, [z], [rows], rule.strength, backend=backend)[0]


def checked_mask(z: Tensor, neuron_dim: int, mask: Tensor | None) -> Tensor | None:
    """Checks a batch and its mask, which comes back as booleans in the shape of the rows."""
    check_type("z", z, Tensor, "a tensor")
    check_type("mask", mask, (Tensor, type(None)), "a tensor")
    check_integer("neuron_dim", neuron_dim)
    if not z.is_floating_point():
        raise TypeError(f"Pre-activations must be floating point, not {z.dtype}. Convert them with .float().")
    if z.ndim < 2:
        raise ValueError(
            f"Pre-activations need an axis of rows and one of neurons, but the shape is {tuple(z.shape)}. "
            "Pass a batch; for a single neuron, use z[:, None]."
        )
    if not -z.ndim <= neuron_dim < z.ndim:
        raise ValueError(f"neuron_dim={neuron_dim} is not an axis of a tensor of shape {tuple(z.shape)}.")
    if z.shape[neuron_dim] == 0:
        raise ValueError(f"A tensor of shape {tuple(z.shape)} has no neurons along neuron_dim={neuron_dim}.")
    rows = None if mask is None else row_mask(mask, z, neuron_dim)
    if mask is not None and rows is None:
        raise ValueError(
            f"A mask of shape {tuple(mask.shape)} does not fit pre-activations of shape {tuple(z.shape)}. "
            f"It needs their shape without axis {neuron_dim}, which holds the neurons."
        )
    return rows


def _checked_rows(
    z: Tensor, neuron_dim: int, mask: Tensor | None, backend: Backend, evidence: str
) -> Tensor | None:
    check_choice("backend", backend, get_args(Backend))
    check_choice("evidence", evidence, list(EVIDENCE_KINDS))
    return checked_mask(z, neuron_dim, mask)


def _fixed_strength(evidence: str, width: int) -> float:
    bounded = default_strength(True, width, depth=1)
    return min(0.0003 * max(width, 10), bounded) if evidence == "tanh" else bounded


def _pool(rule: Rule, width: int, neuron_dim: int, evidence: str) -> Pool:
    return Pool([rule], [width], [Part(0, neuron_dim, EVIDENCE_KINDS[evidence])])


_cached_pool = functools.lru_cache(maxsize=256)(_pool)
