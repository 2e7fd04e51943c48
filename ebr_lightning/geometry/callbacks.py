"""One callback for each penalty. They combine with each other and with `EBRCallback`, in any order.

Each takes the options of its function, and those of `GeometryCallback` or `PassCallback`.
"""

import copy
from collections.abc import Collection, Mapping
from typing import Any, Unpack

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from ebr_lightning._core.graph import graph_of
from ebr_lightning.geometry.callback import GeometryCallback, PassCallback, PassKeywords
from ebr_lightning.geometry.damped import curvature_penalty
from ebr_lightning.geometry.divergences import distillation_kl, perturbation_kl
from ebr_lightning.geometry.dropout import dropout_penalty
from ebr_lightning.geometry.kfac import kfac_norm_penalty, pooled_kfac_norm
from ebr_lightning.geometry.pac_bayes import pac_bayes_penalty
from ebr_lightning.geometry.passes import ForwardPass
from ebr_lightning.geometry.trace import fisher_trace_penalty


class FisherTraceCallback(PassCallback):
    """Adds `fisher_trace_penalty`."""

    name, function = "fisher_trace", fisher_trace_penalty

    def __init__(self, strength: float, *, probes: int | None = 1, **common: Unpack[PassKeywords]) -> None:
        super().__init__(strength, {"probes": probes}, **common)


class KfacNormCallback(PassCallback):
    """Adds `kfac_norm_penalty`, with the factors of all the step's calls and of all ranks pooled."""

    name, function = "kfac_norm", kfac_norm_penalty

    def __init__(self, strength: float, *, sync_ranks: bool = True, **common: Unpack[PassKeywords]) -> None:
        super().__init__(strength, {"sync_ranks": sync_ranks}, **common)

    def value(self, trainer: Trainer, passes: list[ForwardPass]) -> Tensor | None:
        return pooled_kfac_norm(
            passes, trainer.strategy.root_device, generator=self.generator(trainer), **self.options
        )


class DropoutPenaltyCallback(PassCallback):
    """Adds `dropout_penalty`. A strength of 1 stands in for dropout at the given `rate`."""

    name, function = "dropout", dropout_penalty

    def __init__(
        self,
        strength: float = 1.0,
        *,
        rate: float | Mapping[str, float],
        probes: int | None = None,
        **common: Unpack[PassKeywords],
    ) -> None:
        super().__init__(strength, {"rate": rate, "probes": probes}, **common)


class PerturbationKLCallback(PassCallback):
    """Adds `perturbation_kl`. A strength of 1 stands in for training with noisy weights."""

    name, function = "perturbation_kl", perturbation_kl

    def __init__(self, strength: float = 1.0, *, spread: float, **common: Unpack[PassKeywords]) -> None:
        super().__init__(strength, {"spread": spread}, **common)


class DistillationCallback(PassCallback):
    """Adds `distillation_kl`. The teacher is moved to the model's device, and is in no checkpoint."""

    name, function = "distillation_kl", distillation_kl

    def __init__(
        self,
        strength: float = 1.0,
        *,
        teacher: nn.Module,
        temperature: float = 1.0,
        **common: Unpack[PassKeywords],
    ) -> None:
        super().__init__(strength, {"teacher": teacher, "temperature": temperature}, **common)

    def value(self, trainer: Trainer, passes: list[ForwardPass]) -> Tensor | None:
        self.options["teacher"].to(trainer.strategy.root_device)
        return super().value(trainer, passes)


class CurvatureCallback(PassCallback):
    """Adds `curvature_penalty`."""

    name, function = "curvature", curvature_penalty

    def __init__(
        self,
        strength: float,
        *,
        damping: float = 1.0,
        probes: int = 1,
        orthonormal: bool = False,
        iterations: int = 20,
        tolerance: float = 0.01,
        **common: Unpack[PassKeywords],
    ) -> None:
        super().__init__(
            strength,
            {
                "damping": damping,
                "probes": probes,
                "orthonormal": orthonormal,
                "iterations": iterations,
                "tolerance": tolerance,
            },
            **common,
        )


class PacBayesCallback(GeometryCallback):
    """Adds `pac_bayes_penalty`.

    Args:
        prior: By default the model's state before the first batch. It is kept as `prior`, and in checkpoints.
    """

    name, function = "pac_bayes", pac_bayes_penalty

    def __init__(
        self,
        strength: float = 1.0,
        *,
        spread: float,
        samples: int,
        lam: float | None = None,
        epsilon: float = 0.05,
        prior: Mapping[str, Tensor] | None = None,
        every_n_steps: int = 1,
        model: str | None = None,
    ) -> None:
        options = {"spread": spread, "samples": samples, "lam": lam, "epsilon": epsilon}
        super().__init__(strength, options, every_n_steps, model)
        self.prior = copy.deepcopy(prior)

    def state_dict(self) -> dict[str, Any]:
        return {"prior": self.prior}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.prior = state_dict["prior"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:  # type: ignore[override]
        # No batch has been seen yet, so not even `CenteringCallback` has let the data into the weights.
        if self.prior is None:
            if trainer.global_step:
                raise RuntimeError(
                    "These weights have seen the training data, so they are no valid prior. Pass `prior`."
                )
            self.prior = copy.deepcopy(pl_module.get_submodule(self.model or "").state_dict())
        device = trainer.strategy.root_device
        self.prior = {
            name: value.to(device) for name, value in self.prior.items() if isinstance(value, Tensor)
        }

    def penalty(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        loss: Tensor | None,
        ignored: Collection[nn.Parameter],
    ) -> Tensor | None:
        if loss is None or self.prior is None or not self.is_due(trainer):
            return None
        model = pl_module.get_submodule(self.model or "")
        if not pl_module.automatic_optimization:
            trained = {getattr(node, "variable", None) for node in graph_of(loss)}.difference(ignored)
            if trained.isdisjoint(model.parameters()):
                return None
            if len(trainer.optimizers) > 1 and any(
                p.requires_grad and p not in trained for p in model.parameters()
            ):
                raise RuntimeError(
                    "This loss trains only part of the model. Give each part its own model='name'."
                )
        return self.weighted(pac_bayes_penalty(model, self.prior, **self.options))
