"""The Fisher information of a model. Users reach it through `ebr_lightning.metrics.FisherInformation`.

`estimate` runs these steps:

1. A `Recording` watches the forward pass for torch functions that apply weights, such as `F.linear`.
2. A `Likelihood` turns the outputs into directions, and `Gradients` backpropagates each.
3. Each recorded function has a rule, a subclass of `Layer`, which turns the result into every sample's
   gradient of the weights. Weights with no rule take the general path: a backward pass for each sample.
4. A `Structure` (K-FAC, diagonal, trace or full) adds those gradients up.

All of it is differentiable, so the penalties in `ebr_lightning.geometry` are built from the same parts.
"""

from ebr_lightning.fisher.batch import Batch
from ebr_lightning.fisher.options import FisherOptions

__all__ = ["Batch", "FisherOptions"]
