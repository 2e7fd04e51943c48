"""Regularizers from the information geometry of dropout (Kimura and Hino), as functions and callbacks."""

from ebr_lightning.geometry.callbacks import (
    CurvatureCallback,
    DistillationCallback,
    DropoutPenaltyCallback,
    FisherTraceCallback,
    KfacNormCallback,
    PacBayesCallback,
    PerturbationKLCallback,
)
from ebr_lightning.geometry.damped import curvature, curvature_penalty
from ebr_lightning.geometry.divergences import distillation_kl, perturbation_kl
from ebr_lightning.geometry.dropout import dropout_penalty
from ebr_lightning.geometry.exact import second_fundamental_form_norm
from ebr_lightning.geometry.kfac import kfac_norm_penalty
from ebr_lightning.geometry.pac_bayes import Certificate, pac_bayes_bound, pac_bayes_penalty
from ebr_lightning.geometry.passes import ForwardPass
from ebr_lightning.geometry.trace import fisher_trace_penalty

__all__ = [
    "Certificate",
    "CurvatureCallback",
    "DistillationCallback",
    "DropoutPenaltyCallback",
    "FisherTraceCallback",
    "ForwardPass",
    "KfacNormCallback",
    "PacBayesCallback",
    "PerturbationKLCallback",
    "curvature",
    "curvature_penalty",
    "distillation_kl",
    "dropout_penalty",
    "fisher_trace_penalty",
    "kfac_norm_penalty",
    "pac_bayes_bound",
    "pac_bayes_penalty",
    "perturbation_kl",
    "second_fundamental_form_norm",
]
