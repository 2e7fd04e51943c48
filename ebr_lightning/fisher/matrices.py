"""Gram matrices kept as their upper triangle, and their norms."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ebr_lightning.fisher import onednn

# Up to this size, finding all eigenvalues is quicker than iterating for the top one.
_EIGENSOLVER_SIZE = 64
_LANCZOS_STEPS = 256


class Norms(NamedTuple):
    """A matrix's norms. As Python floats they are doubles, so products of tiny norms do not underflow."""

    trace: float
    frobenius_norm: float
    spectral_norm: float


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left^T right` for each group: (G, R, I) and (G, R, O) give (G, I, O)."""
    if len(left) == 1 and not torch.is_grad_enabled() and onednn.suits(left, right.shape[-1]):
        return onednn.product(left[0], right[0])[None]
    return left.mT @ right


def add_gram_(upper: Tensor, rows: Tensor) -> None:
    """Add `rows^T rows` to (G, D, D) matrices, for rows (G, R, D). The lower triangle is undefined."""
    size = rows.shape[-1]
    if len(rows) == 1 and onednn.suits(rows, size):
        onednn.add_gram_(upper[0], rows[0])
        return
    # Narrow strips skip nearly all of the lower triangle. On a GPU, fewer launches matter more.
    strip = max(48, size // 128 * 16) if rows.is_cpu else 2048
    for start in range(0, size, strip):
        left, right = rows[..., start : start + strip].mT, rows[..., start:]
        target = upper[:, start : start + strip, start:]
        if len(rows) == 1:
            target[0].addmm_(left[0], right[0])
        else:
            target += left @ right


def symmetric(upper: Tensor) -> Tensor:
    """The symmetric matrices that have these upper triangles."""
    whole = upper.triu()
    for start in range(0, whole.shape[-1], 64):  # In strips, the transposed reads stay in the cache.
        stop = start + 64
        whole[..., start:, start:stop] += upper[..., start:stop, start:].triu(1).mT
    return whole


def diagonal_norms(diagonal: Tensor) -> Norms:
    """Norms of a diagonal matrix with no negative entry. It is scaled first, so that no square underflows."""
    largest = diagonal.max().item()
    if not largest > torch.finfo(diagonal.dtype).tiny:
        return Norms(largest, largest, largest)
    scaled = diagonal / largest
    return Norms(largest * scaled.sum().item(), largest * scaled.square().sum().sqrt().item(), largest)


def gram_norms(upper: Tensor) -> Norms:
    """Norms of one positive semidefinite matrix, given its upper triangle."""
    trace = upper.diagonal().sum().item()
    if not torch.finfo(upper.dtype).tiny < trace < math.inf:
        return Norms(trace, trace, trace)
    scaled = symmetric(upper).div_(trace)
    return Norms(trace, trace * scaled.norm(dim=1).norm().item(), trace * _top_eigenvalue(scaled))


def _top_eigenvalue(matrix: Tensor) -> float:
    """Uses Lanczos iteration, which takes tens of matrix-vector products and no decomposition."""
    size = len(matrix)
    if size <= _EIGENSOLVER_SIZE:
        return torch.linalg.eigvalsh(matrix.cpu().double())[-1].item()
    steps = min(size, _LANCZOS_STEPS)
    tolerance = 10 * torch.finfo(matrix.dtype).eps
    basis = matrix.new_empty(steps, size)
    projected = torch.zeros(steps, steps, dtype=torch.float64, device="cpu")
    vector = torch.randn(size, generator=torch.Generator().manual_seed(0), dtype=matrix.dtype, device="cpu")
    vector = (vector / vector.norm()).to(matrix.device)
    for step in range(steps):
        basis[step] = vector
        known = basis[: step + 1]
        vector = matrix @ vector
        overlaps = known @ vector
        projected[step, : step + 1] = overlaps.cpu()  # Apple's GPUs cannot convert to float64.
        vector = vector - overlaps @ known
        vector -= (known @ vector) @ known  # A second time, to remove the rounding errors of the first.
        length = vector.norm().item()
        values, vectors = torch.linalg.eigh(projected[: step + 1, : step + 1])
        if length * abs(vectors[-1, -1].item()) <= tolerance * values[-1].item():
            break
        vector /= length
    return values[-1].item()


def side_by_side(blocks: list[Norms]) -> Norms:
    """Norms of a block-diagonal matrix."""
    traces, frobenius, spectral = zip(*blocks, strict=True)
    trace = sum(traces)
    return Norms(trace, math.hypot(*frobenius), trace if math.isnan(trace) else max(spectral))
