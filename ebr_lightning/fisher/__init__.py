"""The Fisher information of a model. `ebr_lightning.metrics.FisherInformation` is the usual way in.

A `Recording` notes the torch functions that apply weights, and a `Likelihood` turns the outputs into
directions. `Gradients` backpropagates them, and the function's rule (`Layer`, `rule_for`) turns the result
into per-example gradients. Weights with no rule take a backward pass for each sample. All of it is
differentiable. The structures (`kfac`, `diagonal`, `full`) add the gradients up; `estimate` runs the whole.
"""

from ebr_lightning.fisher.batch import Batch
from ebr_lightning.fisher.estimate import diagonal_factors, fisher_norms, fisher_sums, left_out
from ebr_lightning.fisher.layer import Layer, Use, rule_for
from ebr_lightning.fisher.likelihoods import LIKELIHOODS
from ebr_lightning.fisher.options import FisherOptions

__all__ = [
    "LIKELIHOODS",
    "Batch",
    "FisherOptions",
    "Layer",
    "Use",
    "diagonal_factors",
    "fisher_norms",
    "fisher_sums",
    "left_out",
    "rule_for",
]
