"""The Fisher matrix as each library sums it. Its norms are a second step, so that they are timed apart."""

import math
from collections.abc import Callable
from typing import NamedTuple

import asdl
import backpack
import torch
from backpack.extensions import KFAC, KFLR, BatchGrad, BatchL2Grad, DiagGGNExact, DiagGGNMC
from curvlinops import KFACLinearOperator
from torch import Tensor, nn

from ebr_lightning.metrics import FisherInformation

Batches = list[tuple[Tensor, Tensor]]


class Result(NamedTuple):
    trace: Callable[[], float]
    norms: Callable[[], object]
    """K-FAC's trace, Frobenius norm and top eigenvalue."""


def of_blocks(blocks: list[list[Tensor]]) -> Result:
    """Each block is a list of Kronecker factors, or one diagonal."""

    def trace() -> float:
        return sum(
            math.prod((f.trace() if len(block) > 1 else f.sum()).item() for f in block) for block in blocks
        )

    def top(factor: Tensor) -> Tensor:
        # No peer has a method for it, so this is the quicker of PyTorch's solvers.
        return torch.lobpcg(factor, k=1)[0][0] if len(factor) > 256 else torch.linalg.eigvalsh(factor)[-1]

    def norms() -> object:
        frobenius = math.hypot(*(math.prod(factor.norm() for factor in block) for block in blocks))
        return trace(), frobenius, max(math.prod(map(top, block)) for block in blocks)

    return Result(trace, norms)


def with_ebr_lightning(model: nn.Module, batches: Batches, structure: str, fisher_type: str) -> Result:
    metric = FisherInformation(structure, fisher_type)
    for inputs, _ in batches:
        metric.update(model, inputs)
    return Result(lambda: metric.compute()["trace"].item(), metric.compute)


def with_curvlinops(model: nn.Module, batches: Batches, structure: str, fisher_type: str) -> Result:
    operator = KFACLinearOperator(
        model,
        nn.CrossEntropyLoss(),
        list(model.parameters()),
        batches,
        fisher_type={"exact": "type-2", "mc": "mc"}[fisher_type],
        separate_weight_and_bias=False,
        # These three spare it extra passes over the data.
        check_deterministic=False,
        num_data=sum(len(inputs) for inputs, _ in batches),
        num_per_example_loss_terms=1,
    )
    operator.compute_kronecker_factors()
    state = operator.state_dict()
    return of_blocks(
        [[a, state["gradient_covariances"][name]] for name, a in state["input_covariances"].items()]
    )


def with_backpack(model: nn.Module, batches: Batches, structure: str, fisher_type: str) -> Result:
    """The batches are equally long."""
    if not isinstance(model, nn.Sequential):
        return with_backpack_first_order(model, batches, structure, fisher_type)
    extensions = {"exact": (KFLR, DiagGGNExact), "mc": (KFAC, DiagGGNMC)}[fisher_type]
    extension = extensions[structure != "kfac"]()
    loss = backpack.extend(nn.CrossEntropyLoss())
    sums: dict[nn.Parameter, list[Tensor]] = {}
    for inputs, targets in batches:
        with backpack.backpack(extension):
            loss(model(inputs), targets).backward()
        for parameter in model.parameters():
            result = getattr(parameter, extension.savefield)
            factors = result if structure == "kfac" else [result]
            if parameter in sums:
                torch._foreach_add_(sums[parameter], factors)
            else:
                sums[parameter] = factors
    return of_blocks([[factor / len(batches) for factor in factors] for factors in sums.values()])


def with_backpack_first_order(model: nn.Module, batches: Batches, structure: str, fisher_type: str) -> Result:
    """Its second-order rules do not cover attention, but its per-sample gradients do."""
    extension = BatchL2Grad() if structure == "trace" else BatchGrad()
    sums = dict.fromkeys(model.parameters(), torch.zeros(()))
    for inputs, _ in batches:
        log_p = model(inputs).log_softmax(-1)
        p = log_p.detach().exp()
        losses = (p.sqrt() * log_p).T if fisher_type == "exact" else log_p.gather(1, p.multinomial(1)).T
        for loss in losses:
            with backpack.backpack(extension, retain_graph=True):
                loss.sum().backward(retain_graph=True)
            for parameter in sums:
                found = getattr(parameter, extension.savefield)
                sums[parameter] = sums[parameter] + (found if structure == "trace" else found.square()).sum(0)
    return of_blocks([[total / sum(len(inputs) for inputs, _ in batches)] for total in sums.values()])


def with_asdl(model: nn.Module, batches: Batches, structure: str, fisher_type: str) -> Result:
    config = asdl.FisherConfig(
        fisher_type={"exact": asdl.FISHER_EXACT, "mc": asdl.FISHER_MC}[fisher_type],
        fisher_shapes=[asdl.SHAPE_KRON if structure == "kfac" else asdl.SHAPE_DIAG],
        loss_type=asdl.LOSS_CROSS_ENTROPY,
        data_size=sum(len(inputs) for inputs, _ in batches),
    )
    maker = asdl.get_fisher_maker(model, config)
    maker.zero_fisher()
    for inputs, _ in batches:
        maker.setup_model_call(model, inputs)
        maker.forward_and_backward(accumulate=True)
    blocks = [module.fisher for module in model.modules() if hasattr(module, "fisher")]
    if structure == "kfac":
        return of_blocks([[block.kron.A, block.kron.B] for block in blocks])
    return of_blocks([[diagonal] for block in blocks for diagonal in block.diag.data])


LIBRARIES: dict[str, Callable[[nn.Module, Batches, str, str], Result]] = {
    "ebr-lightning": with_ebr_lightning,
    "curvlinops": with_curvlinops,
    "BackPACK": with_backpack,
    "ASDL": with_asdl,
}


def prepared(library: str, model: nn.Module) -> nn.Module:
    """One-off set-up, which is not timed."""
    return backpack.extend(model) if library == "BackPACK" else model


def supports(library: str, model: nn.Module, structure: str) -> bool:
    has_tokens = not isinstance(model, nn.Sequential)
    return {
        "curvlinops": structure == "kfac",  # It only estimates traces and diagonals.
        "BackPACK": structure != "kfac" or not has_tokens,
        "ASDL": structure == "kfac" or not has_tokens,  # It squares each token's gradient, not each sample's.
    }.get(library, True)
