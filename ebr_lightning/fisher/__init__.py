"""The Fisher information of a model. `ebr_lightning.metrics.FisherInformation` is the usual way in.

A `Likelihood` turns outputs into directions, a `Recording` backpropagates them to each layer, and a rule for
the layer's type (`Layer`, `rule_for`) turns that into per-example gradients. All three are differentiable.
The structures (`kfac`, `diagonal`, `full`) add them up, and `estimate` runs the whole.
"""

from ebr_lightning.fisher.batch import Batch
from ebr_lightning.fisher.diagonal import squared_gradients, squared_norms
from ebr_lightning.fisher.estimate import diagonal_factors, fisher_norms, fisher_sums, left_out
from ebr_lightning.fisher.layer import Layer, rule_for
from ebr_lightning.fisher.likelihoods import LIKELIHOODS, Likelihood
from ebr_lightning.fisher.options import FisherOptions
from ebr_lightning.fisher.recording import Recording

__all__ = [
    "LIKELIHOODS",
    "Batch",
    "FisherOptions",
    "Layer",
    "Likelihood",
    "Recording",
    "diagonal_factors",
    "fisher_norms",
    "fisher_sums",
    "left_out",
    "rule_for",
    "squared_gradients",
    "squared_norms",
]
