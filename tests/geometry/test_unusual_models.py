"""Fine-tuning schedules, and teachers as they are shipped."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ebr_lightning.geometry import curvature_penalty, distillation_kl
from tests.fisher.models import build
from tests.geometry.harness import Classifier, callback_for
from tests.geometry.reference import assert_gradient_matches_differences, seeded
from tests.trainer.harness import loader, make_trainer


class Unfreezing(Classifier):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Linear(6, 6).requires_grad_(False)

    def on_train_epoch_start(self):
        self.backbone.requires_grad_(self.current_epoch > 0)

    def loss(self, x, y):
        return F.cross_entropy(self.net(self.backbone(x)), y)


def test_unfreezing_does_not_end_the_penalty_silently():
    trainer = make_trainer(callbacks=[callback_for("trace")])
    with pytest.raises(RuntimeError, match="Pass model="):
        trainer.fit(Unfreezing(), loader())
    assert trainer.current_epoch == 1
    make_trainer(callbacks=[callback_for("trace", model="net")]).fit(Unfreezing(), loader())


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("has_statistics", [True, False])
@pytest.mark.parametrize(
    "ship", [lambda m: m, torch.jit.script, lambda m: torch.jit.freeze(torch.jit.script(m))]
)
def test_any_teacher_will_do(ship, has_statistics):
    model, x = nn.Linear(6, 3), torch.randn(8, 6)
    teacher = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3, track_running_stats=has_statistics)).eval()
    expected = F.kl_div(model(x).log_softmax(1), teacher(x).softmax(1), reduction="batchmean")
    torch.testing.assert_close(distillation_kl(model, x, teacher=ship(teacher)), expected)


def test_curvature_through_weight_norm():
    model, x = build("weight norm")
    options = {"iterations": 100, "tolerance": 0}
    assert_gradient_matches_differences(
        lambda: curvature_penalty(model, x, generator=seeded(), **options), model
    )
