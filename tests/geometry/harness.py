"""A LightningModule that can add each penalty by hand, from the plain functions."""

import copy

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn

from ebr_lightning import geometry

torch.manual_seed(1)
TEACHER = nn.Linear(6, 3)

# The callback, its strength and its options.
PENALTIES = {
    "trace": (geometry.FisherTraceCallback, 0.3, {}),
    "kfac": (geometry.KfacNormCallback, 0.5, {}),
    "dropout": (geometry.DropoutPenaltyCallback, 1.0, {"rate": 0.8}),
    "perturbation": (geometry.PerturbationKLCallback, 2.0, {"spread": 0.3}),
    "distillation": (geometry.DistillationCallback, 1.0, {"teacher": TEACHER, "temperature": 2.0}),
    "curvature": (geometry.CurvatureCallback, 0.3, {"iterations": 2}),
    "pac_bayes": (geometry.PacBayesCallback, 1.0, {"spread": 0.1, "samples": 56}),
}


def callback_for(name, **changes):
    kind, strength, options = PENALTIES[name]
    return kind(strength, **options, **changes)


class Classifier(pl.LightningModule):
    """Like many, it has no `forward`. `by_hand` names the penalties that it adds itself."""

    def __init__(self, by_hand=(), every_n_steps=1):
        super().__init__()
        torch.manual_seed(0)
        self.net = self.build()
        self.by_hand, self.every_n_steps = by_hand, every_n_steps
        self.prior = None

    def build(self):
        return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))

    def on_train_start(self):
        self.prior = copy.deepcopy(self.net.state_dict())

    def penalty(self, name, x):
        kind, strength, options = PENALTIES[name]
        if name == "pac_bayes":
            return strength * kind.function(self.net, self.prior, **options)
        if name != "distillation":
            options = options | {"generator": callback_for(name).generator(self.trainer)}
        return strength * kind.function(self.net, x, **options)

    def penalties(self, x):
        is_due = self.global_step % self.every_n_steps == 0
        return self.every_n_steps * sum(self.penalty(name, x) for name in self.by_hand) if is_due else 0

    def loss(self, x, y):
        return F.cross_entropy(self.net(x), y) + self.penalties(x)

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.03, momentum=0.5)
