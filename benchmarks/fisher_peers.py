"""The Fisher trace as each library computes it."""

from collections.abc import Callable

import asdl
import backpack
import torch
from backpack.extensions import KFAC, KFLR, DiagGGNExact
from curvlinops import KFACLinearOperator
from torch import Tensor, nn

from ebr_lightning.metrics import FisherInformation

Batches = list[tuple[Tensor, Tensor]]


def with_ebr_lightning(model: nn.Module, batches: Batches, structure: str, fisher_type: str) -> float:
    """The only one whose time includes the Frobenius norm and the top eigenvalue."""
    metric = FisherInformation(structure, fisher_type)
    for inputs, _ in batches:
        metric.update(model, inputs)
    return metric.compute()["trace"].item()


def with_curvlinops(model: nn.Module, batches: Batches, structure: str, fisher_type: str) -> float:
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
    return operator.trace.item()


def with_backpack(model: nn.Module, batches: Batches, structure: str, fisher_type: str) -> float:
    """The batches are equally long."""
    extension = DiagGGNExact() if structure == "trace" else KFLR() if fisher_type == "exact" else KFAC()
    loss = backpack.extend(nn.CrossEntropyLoss())
    sums: dict[nn.Parameter, list[Tensor]] = {}
    for inputs, targets in batches:
        with backpack.backpack(extension):
            loss(model(inputs), targets).backward()
        for parameter in model.parameters():
            result = getattr(parameter, extension.savefield)
            factors = [result.sum()] if structure == "trace" else result
            if parameter in sums:
                torch._foreach_add_(sums[parameter], factors)
            else:
                sums[parameter] = factors
    return sum(_product_of_traces([factor / len(batches) for factor in factors]) for factors in sums.values())


def with_asdl(model: nn.Module, batches: Batches, structure: str, fisher_type: str) -> float:
    config = asdl.FisherConfig(
        fisher_type={"exact": asdl.FISHER_EXACT, "mc": asdl.FISHER_MC}[fisher_type],
        fisher_shapes=[asdl.SHAPE_DIAG if structure == "trace" else asdl.SHAPE_KRON],
        loss_type=asdl.LOSS_CROSS_ENTROPY,
        data_size=sum(len(inputs) for inputs, _ in batches),
    )
    maker = asdl.get_fisher_maker(model, config)
    maker.zero_fisher()
    for inputs, _ in batches:
        maker.setup_model_call(model, inputs)
        maker.forward_and_backward(accumulate=True)
    blocks = [module.fisher for module in model.modules() if hasattr(module, "fisher")]
    if structure == "trace":
        return sum(block.diag.trace() for block in blocks)
    return sum(_product_of_traces([block.kron.A, block.kron.B]) for block in blocks)


def _product_of_traces(factors: list[Tensor]) -> float:
    return torch.stack([factor.trace() if factor.ndim else factor for factor in factors]).prod().item()


LIBRARIES: dict[str, Callable[[nn.Module, Batches, str, str], float]] = {
    "ebr-lightning": with_ebr_lightning,
    "curvlinops": with_curvlinops,
    "BackPACK": with_backpack,
    "ASDL": with_asdl,
}


def prepared(library: str, model: nn.Module) -> nn.Module:
    """One-off set-up, which is not timed."""
    return backpack.extend(model) if library == "BackPACK" else model
