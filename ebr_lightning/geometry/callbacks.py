"""One callback for each penalty. They combine with each other and with `EBRCallback`, in any order."""

import copy
import os
from collections.abc import Collection, Mapping
from typing import Any, Unpack

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from ebr_lightning._core.checks import check_count, check_format_version
from ebr_lightning._core.docs import lists_args_of
from ebr_lightning._core.graph import leaves_of
from ebr_lightning.centering.marks import centered_layers, mark_centered
from ebr_lightning.fisher.options import chosen_model
from ebr_lightning.geometry.callback import GeometryCallback, PassCallback, PassKeywords
from ebr_lightning.geometry.damped import curvature_penalty
from ebr_lightning.geometry.divergences import distillation_kl, perturbation_kl
from ebr_lightning.geometry.dropout import dropout_penalty
from ebr_lightning.geometry.kfac import kfac_norm_penalty, pooled_kfac_norm
from ebr_lightning.geometry.pac_bayes import checked_prior, pac_bayes_penalty
from ebr_lightning.geometry.passes import ForwardPass
from ebr_lightning.geometry.trace import fisher_trace_penalty


@lists_args_of(fisher_trace_penalty, PassCallback)
class FisherTraceCallback(PassCallback):
    """Adds `fisher_trace_penalty` to the loss, and logs it as "geometry/fisher_trace".

    Example:
        >>> callback = FisherTraceCallback(0.003, likelihood="gaussian", every_n_steps=4)
        >>> trainer = Trainer(callbacks=[callback], logger=False)
    """

    name, function = "fisher_trace", fisher_trace_penalty

    def __init__(self, strength: float, *, probes: int | None = 1, **common: Unpack[PassKeywords]) -> None:
        super().__init__(strength, {"probes": probes}, **common)


@lists_args_of(kfac_norm_penalty, PassCallback)
class KfacNormCallback(PassCallback):
    """Adds `kfac_norm_penalty` to the loss, and logs it as "geometry/kfac_norm".

    Args:
        sync_ranks: Pool the factors of all ranks. Those of a step's calls of the model are always pooled.
    """

    name, function = "kfac_norm", kfac_norm_penalty

    def __init__(self, strength: float, *, sync_ranks: bool = True, **common: Unpack[PassKeywords]) -> None:
        super().__init__(strength, {"sync_ranks": sync_ranks}, **common)

    def value(self, trainer: Trainer, passes: list[ForwardPass]) -> Tensor | None:
        return pooled_kfac_norm(
            passes, trainer.strategy.root_device, generator=self.generator(trainer), **self.options
        )


@lists_args_of(dropout_penalty, PassCallback)
class DropoutPenaltyCallback(PassCallback):
    """Adds `dropout_penalty` to the loss, and logs it as "geometry/dropout".

    Args:
        strength: The penalty's weight. At 1 it stands in for dropout at the given `rate`.

    Example:
        >>> trainer = Trainer(callbacks=[DropoutPenaltyCallback(rate={"net.2": 0.5})], logger=False)
    """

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


@lists_args_of(perturbation_kl, PassCallback)
class PerturbationKLCallback(PassCallback):
    """Adds `perturbation_kl` to the loss, and logs it as "geometry/perturbation_kl".

    Args:
        strength: The penalty's weight. At 1 it stands in for training with noisy weights.
    """

    name, function = "perturbation_kl", perturbation_kl

    def __init__(self, strength: float = 1.0, *, spread: float, **common: Unpack[PassKeywords]) -> None:
        super().__init__(strength, {"spread": spread}, **common)


@lists_args_of(distillation_kl, PassCallback)
class DistillationCallback(PassCallback):
    """Adds `distillation_kl` to the loss, and logs it as "geometry/distillation_kl".

    Args:
        strength: The penalty's weight.
        teacher: The model to imitate. It is moved to the model's device, and is saved in no checkpoint.
    """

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


@lists_args_of(curvature_penalty, PassCallback)
class CurvatureCallback(PassCallback):
    """Adds `curvature_penalty` to the loss, and logs it as "geometry/curvature"."""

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
        probing = {"probes": check_count("probes", probes), "orthonormal": orthonormal}
        solving = {"damping": damping, "iterations": iterations, "tolerance": tolerance}
        super().__init__(strength, probing | solving, **common)


@lists_args_of(pac_bayes_penalty, PassCallback)
class PacBayesCallback(GeometryCallback):
    """Adds `pac_bayes_penalty` to the loss, and logs it as "geometry/pac_bayes".

    Args:
        strength: The penalty's weight. At 1 the sum with the loss has the form of Catoni's bound.
        prior: The state dict that the weights are drawn towards, or the file that `torch.save` wrote it to.
            By default the model's before the first batch. It is kept as the attribute `prior`, for
            `pac_bayes_bound`, and saved in checkpoints.
        model: The name of the submodule to penalize. By default the LightningModule.

    Example:
        >>> callbacks = [PacBayesCallback(spread=0.1, samples=60_000), PerturbationKLCallback(spread=0.1)]
        >>> trainer = Trainer(callbacks=callbacks, logger=False)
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
        prior: Mapping[str, Tensor] | str | os.PathLike | None = None,
        every_n_steps: int = 1,
        model: str | None = None,
    ) -> None:
        options = {"spread": spread, "samples": samples, "lam": lam, "epsilon": epsilon}
        super().__init__(strength, options, every_n_steps, model)
        if isinstance(prior, str | os.PathLike):
            prior = torch.load(prior, map_location="cpu", weights_only=True)
        self.prior = None if prior is None else copy.deepcopy(checked_prior(prior))
        self._is_prior_centered = False

    def state_dict(self) -> dict[str, Any]:
        return {"version": 2, "prior": self.prior, "is_prior_centered": self._is_prior_centered}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_format_version(type(self).__name__, state_dict.get("version", 1), 2)
        self.prior = state_dict["prior"]
        self._is_prior_centered = state_dict.get("is_prior_centered", self._is_prior_centered)

    def on_load_checkpoint(  # type: ignore[override]
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # A run that stored version 1 took its default prior after centering, so that prior has seen data.
        # `on_train_start` marks it so, and `pac_bayes_bound` then refuses it.
        states = checkpoint["callbacks"]
        is_first_version = self.state_key in states and "version" not in states[self.state_key]
        self._is_prior_centered = is_first_version and self.prior is None and "CenteringCallback" in states

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:  # type: ignore[override]
        model = chosen_model(pl_module, self.model)
        # No batch has been seen yet, so `CenteringCallback` has not let this run's data into the weights.
        if self.prior is None:
            if trainer.global_step or centered_layers(model):
                raise RuntimeError(
                    "These weights have seen data, in training or in centering, so they are no valid prior. "
                    "Pass as `prior` a copy of the state_dict from before that."
                )
            self.prior = copy.deepcopy(checked_prior(model.state_dict()))
        self.prior = {name: value.to(trainer.strategy.root_device) for name, value in self.prior.items()}
        for name, bias in self.prior.items() if self._is_prior_centered else ():
            if name.endswith(".bias"):
                mark_centered(model.get_submodule(name.removesuffix(".bias")), bias)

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
        model = chosen_model(pl_module, self.model)
        if not pl_module.automatic_optimization:
            # A step may have several losses, and the penalty belongs only to one that trains this model.
            trained = leaves_of(loss).difference(ignored)
            if trained.isdisjoint(model.parameters()):
                return None
            if len(trainer.optimizers) > 1 and any(
                p.requires_grad and p not in trained for p in model.parameters()
            ):
                raise RuntimeError(
                    "This loss trains only part of the model. Give each part its own model='name'."
                )
        return self.weighted(pac_bayes_penalty(model, self.prior, **self.options))
