"""The second fundamental form of a small map, from its whole Hessian."""

from collections.abc import Callable

import torch
from torch import Tensor

from ebr_lightning._core.checks import check_type
from ebr_lightning.fisher.norms import PlainNorms

MAX_PARAMETERS = 256
MAX_HESSIAN_ELEMENTS = 2**24


def second_fundamental_form_norm(f: Callable[[Tensor], Tensor], theta: Tensor) -> Tensor:
    """How much the surface that `f` traces bends at `f(theta)`, whichever way it is parametrised.

    It is the Frobenius norm, in an orthonormal frame of the tangent space, of the part of the Hessian that
    is normal to the surface. Directions in which `f` does not move are no part of the frame. A surface that
    fills its space has no normal, and gives 0: see `curvature` for networks.

    Args:
        f: A function that `torch.func` can differentiate. Outputs x parameters^2 may be at most 2^24.
        theta: A floating-point tensor of at most 256 entries. The result is differentiable in it.

    Example:
        >>> def circle(angle):
        ...     return 4 * torch.cat([angle.cos(), angle.sin()])
        >>> second_fundamental_form_norm(circle, torch.tensor([0.3]))
        tensor(0.2500)
    """
    check_type("f", f, Callable, "a function of theta")
    if not (isinstance(theta, Tensor) and theta.is_floating_point() and theta.numel()):
        raise TypeError(f"theta must be a floating-point tensor with at least one entry, not {theta!r}.")

    def flat(point: Tensor) -> Tensor:
        with PlainNorms():
            return f(point.view_as(theta)).flatten()

    point = theta.flatten()
    outputs = len(flat(point))
    if len(point) > MAX_PARAMETERS or outputs * len(point) ** 2 > MAX_HESSIAN_ELEMENTS:
        raise ValueError(
            f"f has {len(point):,} parameters and {outputs:,} outputs. The limits are {MAX_PARAMETERS} "
            f"parameters and {MAX_HESSIAN_ELEMENTS:,} entries of the Hessian. Use `curvature` instead."
        )
    # Forward mode costs a pass for each parameter, and the size limit allows far more outputs than those.
    jacobian_at = torch.func.jacfwd(flat)
    jacobian = jacobian_at(point)
    hessian = torch.func.vmap(
        lambda axis: torch.func.jvp(jacobian_at, (point,), (axis,))[1], out_dims=-1, chunk_size=16
    )(torch.eye(len(point)).to(point))
    if not (jacobian.isfinite().all() and hessian.isfinite().all()):
        raise ValueError("The derivatives of f at theta are not finite.")
    # The pseudo-inverse gives the inverse metric as J^+ J^+T. An orthonormal frame of eigenvectors would have
    # no gradient where eigenvalues repeat, as on a sphere.
    inverse = torch.linalg.pinv(jacobian)
    normal = hessian - torch.tensordot(jacobian, torch.tensordot(inverse, hessian, 1), 1)
    mixed = normal @ (inverse @ inverse.T)
    squared = (mixed * mixed.mT).sum()
    is_flat = squared <= 0  # The square root has no finite gradient there.
    return squared.masked_fill(is_flat, 1).sqrt().masked_fill(is_flat, 0)
