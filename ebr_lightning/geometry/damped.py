"""The second fundamental form of a network, damped and estimated without a matrix.

The second fundamental form says how much a surface bends. Here the surface is the graph
(sqrt(damping) theta, phi(theta)), where theta holds the weights, and phi places the batch's predictions so
that lengths are those of the Fisher metric. With J the Jacobian of phi, the surface's own metric is
g = J^T J + damping I.

For two directions u and v, let h = d2 phi[u, v] be the second derivative. The squared length of its part that
is normal to the surface is min_w |h - J w|^2 + damping |w|^2. The mean of that over random u and v of
covariance g^-1 is the squared norm of the form.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ebr_lightning._core.checks import check_count
from ebr_lightning._core.docs import lists_args_of
from ebr_lightning.fisher.layer import widened
from ebr_lightning.fisher.norms import PlainNorms
from ebr_lightning.fisher.options import LikelihoodName
from ebr_lightning.fisher.weights import as_real
from ebr_lightning.geometry.passes import ForwardPass, cast, own_arithmetic, pass_of, penalty_function
from ebr_lightning.geometry.probes import random_signs
from ebr_lightning.geometry.trace import fisher_trace_penalty


@lists_args_of(fisher_trace_penalty)
@penalty_function
def curvature_penalty(
    model: nn.Module,
    inputs: Any,
    *,
    damping: float = 1.0,
    probes: int = 1,
    orthonormal: bool = False,
    iterations: int = 20,
    tolerance: float = 0.01,
    likelihood: LikelihoodName = "categorical",
    class_dim: int | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """An estimate of the squared norm of the damped second fundamental form, unbiased in value and gradient.

    Args:
        damping: What is added to the Fisher matrix's diagonal. Bending along directions whose eigenvalue is
            well above it counts as tangent to the surface, and is not penalized.
        probes: The number of pairs of random directions.
        orthonormal: Draw the directions in the surface's own frame, at five linear solves for each pair. By
            default they are drawn as if the Fisher matrix were zero, which takes one solve and estimates an
            upper bound.
        iterations: The most steps of conjugate gradients in a solve. Stopping early overestimates.
        tolerance: The relative residual at which a solve stops.
    """
    surface = _Surface(pass_of(model, inputs), damping, iterations, tolerance, likelihood, class_dim)
    return surface.mean_squared_normal(probes, orthonormal, generator, needs_gradient=True)


@lists_args_of(curvature_penalty)
@penalty_function
def curvature(
    model: nn.Module,
    inputs: Any,
    *,
    damping: float = 1.0,
    probes: int = 16,
    iterations: int = 200,
    tolerance: float = 0.01,
    likelihood: LikelihoodName = "categorical",
    class_dim: int | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The norm of the damped second fundamental form in an orthonormal frame, as a metric with no gradient.

    It tends to `second_fundamental_form_norm` of the graph as `probes` grows.
    """
    surface = _Surface(pass_of(model, inputs), damping, iterations, tolerance, likelihood, class_dim)
    return surface.mean_squared_normal(probes, True, generator, needs_gradient=False).sqrt()


class _Surface:
    """Products with the derivatives of phi, which is `points`, by the weights.

    All of them use backward passes, since many operations have no forward-mode derivative.
    """

    def __init__(
        self,
        forward: ForwardPass,
        damping: float,
        iterations: int,
        tolerance: float,
        likelihood: str,
        class_dim: int | None,
    ) -> None:
        self.damping, self.iterations, self.tolerance = damping, iterations, tolerance
        forward.check_has_second_derivative()
        self.weights = forward.parameters
        # Conjugate gradients do not converge on products that autocast has rounded.
        with own_arithmetic(forward.device):
            with PlainNorms():
                logits = forward.repeat(batch=cast(forward.inputs(), self.weights[0]), autocast=False)
            predicted = forward.likelihood(likelihood, class_dim, logits)
            self.points = predicted.without_padding(predicted.points()).flatten() / predicted.samples**0.5
            # `pulled` is J^T c. It is linear in c, so backpropagating a vector to c multiplies that by J.
            self.cotangent = torch.zeros_like(self.points, requires_grad=True)
            self.pulled = self.pull(self.cotangent, create_graph=True)

    def mean_squared_normal(
        self, probes: int, orthonormal: bool, generator: torch.Generator | None, needs_gradient: bool
    ) -> Tensor:
        check_count("probes", probes)  # The other penalties accept None, but here nothing is exact.
        with own_arithmetic(self.points.device):
            estimates = [self._squared_normal(orthonormal, needs_gradient, generator) for _ in range(probes)]
            return torch.stack(estimates).mean()

    def pull(self, vector: Tensor, create_graph: bool = False) -> Tensor:
        """J^T vector."""
        return _derivative(self.points, self.weights, vector, create_graph)

    def push(self, vector: Tensor, create_graph: bool = False) -> Tensor:
        """J vector."""
        return _derivative(self.pulled, [self.cotangent], vector, create_graph)

    def solve(self, target: Tensor) -> Tensor:
        """g^-1 target, by conjugate gradients."""
        solution, residual, direction = torch.zeros_like(target), target.clone(), target.clone()
        size = residual.dot(residual)
        goal = size * max(self.tolerance, torch.finfo(target.dtype).eps) ** 2
        for _ in range(self.iterations):
            if size <= goal:
                break
            product = self.pull(self.push(direction)).add_(direction, alpha=self.damping)
            step = size / direction.dot(product)
            solution.addcmul_(direction, step)
            residual.addcmul_(product, step, value=-1)
            size, last_size = residual.dot(residual), size
            direction.mul_(size / last_size).add_(residual)
        return solution

    def _squared_normal(
        self, orthonormal: bool, needs_gradient: bool, generator: torch.Generator | None
    ) -> Tensor:
        """One estimate, from one pair of directions."""
        starts = [
            random_signs(self.pulled.shape, self.pulled, generator) / math.sqrt(self.damping) for _ in "uv"
        ]
        directions = starts
        if orthonormal:
            # u = g^-1 (J^T noise + damping start) has covariance g^-1.
            noises = [random_signs(self.points.shape, self.points, generator) for _ in starts]
            directions = [
                (start + self.solve(self.pull(noise - self.push(start)))).requires_grad_(needs_gradient)
                for start, noise in zip(starts, noises, strict=True)
            ]
        u, v = directions
        # Differentiating <c, J u> by the weights, and that by c along v, gives h = d2 phi[u, v].
        bend = _derivative(self.push(u, create_graph=True), self.weights, self.cotangent, create_graph=True)
        h = _derivative(bend, [self.cotangent], v, needs_gradient)
        # At the minimum over w the derivative by w vanishes, so w may be a constant.
        w = self.solve(self.pull(h.detach()))
        value = (h - self.push(w, needs_gradient)).square().sum() + self.damping * w.dot(w)
        if orthonormal and needs_gradient:
            # The directions depend on the weights too, through the equations that they solve. Implicit
            # differentiation gives that part of the gradient, which is added as a term of value zero.
            slopes = torch.autograd.grad(value, directions, retain_graph=True, materialize_grads=True)
            for slope, direction, noise in zip(slopes, directions, noises, strict=True):
                adjoint = self.push(self.solve(slope), create_graph=True)
                moved = adjoint.dot(noise - self.push(direction.detach(), create_graph=True))
                value = value + (moved - moved.detach())
        return value


def _derivative(of: Tensor, by: Sequence[Tensor], vector: Tensor, create_graph: bool) -> Tensor:
    """A vector-Jacobian product, flattened. It is zero if `of` is constant, as J is in a linear model."""
    if not of.requires_grad:
        return vector.new_zeros(sum(as_real(each).numel() for each in by))
    parts = torch.autograd.grad(
        of, by, vector, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )
    return widened(torch.cat([as_real(part.to_dense()).flatten() for part in parts]))
