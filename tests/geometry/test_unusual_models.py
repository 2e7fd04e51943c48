"""Fine-tuning schedules, teachers as they are shipped, and unusual weights and inputs."""

import copy
import math
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ebr_lightning.geometry import (
    DropoutPenaltyCallback,
    ForwardPass,
    curvature_penalty,
    distillation_kl,
    dropout_penalty,
    pac_bayes_bound,
    pac_bayes_penalty,
    perturbation_kl,
)
from tests.fisher.models import Net, build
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


def test_a_callback_drops_the_inputs_of_the_model_itself():
    class ByHand(Classifier):
        def penalties(self, x):
            return dropout_penalty(self.net, x, rate={"": 0.5, "2": 0.2})

    modules = Classifier(), ByHand()
    make_trainer(callbacks=[DropoutPenaltyCallback(rate={"": 0.5, "2": 0.2})]).fit(modules[0], loader())
    make_trainer().fit(modules[1], loader())
    torch.testing.assert_close(*(module.state_dict() for module in modules))


def test_a_repeat_has_the_modes_and_the_precision_of_its_pass():
    model = nn.Sequential(nn.Linear(3, 9), nn.Dropout(), nn.Linear(9, 3)).eval()
    with torch.autocast("cpu"):
        forward = ForwardPass(model, torch.randn(4, 3))
    model.train()
    torch.testing.assert_close(forward.repeat(), forward.returned, rtol=0, atol=0)
    assert model[1].training


def test_a_repeat_starts_from_the_batch_object_as_it_was():
    def wiring(m, data):
        data.x = m.layer(data.x)
        return data.x

    forward = ForwardPass(Net(wiring, layer=nn.Linear(3, 3)), types.SimpleNamespace(x=torch.randn(4, 3)))
    torch.testing.assert_close(forward.repeat(), forward.returned)


def test_a_scalar_weight_is_perturbed():
    model, x = Net(lambda m, x: m.gain * x, gain=nn.Parameter(torch.tensor(1.0))), torch.randn(4, 3)
    expected = (0.1 * x).square().sum() / 2 / 4
    torch.testing.assert_close(perturbation_kl(model, x, spread=0.1, likelihood="gaussian"), expected)


def test_a_complex_weight_counts_as_two_real_ones():
    def filters(weight, x):
        return torch.fft.irfft(torch.fft.rfft(x) * weight, 3)

    weight, x, results = torch.randn(2, 2).double(), torch.randn(4, 3).double(), []
    for model in (
        Net(lambda m, x: filters(torch.view_as_complex(m.w), x), w=nn.Parameter(weight)),
        Net(lambda m, x: filters(m.w, x), w=nn.Parameter(torch.view_as_complex(weight))),
    ):
        prior = {"w": torch.zeros_like(model.w)}
        results += [
            (
                perturbation_kl(model, x, spread=0.1, generator=seeded()),
                curvature_penalty(model, x, generator=seeded()),
                pac_bayes_penalty(model, prior, spread=1, samples=4),
                *pac_bayes_bound(model, prior, x, x.argmax(1), spread=1, draws=10),
            )
        ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel])
def test_a_prior_may_be_the_wrappers_or_the_inner_models(wrap):
    inner = nn.Linear(2, 2)
    model = wrap(inner)
    priors = [copy.deepcopy(each.state_dict()) for each in (model, inner)]
    inner.bias.data += 1  # The KL is then 1.
    for prior in priors:
        penalty = pac_bayes_penalty(model, prior, spread=1, samples=8)
        assert penalty.item() == pytest.approx(1 / 8 + (1 - math.log(0.05)) / 8)


def test_curvature_through_weight_norm():
    model, x = build("weight norm")
    options = {"iterations": 100, "tolerance": 0}
    assert_gradient_matches_differences(
        lambda: curvature_penalty(model, x, generator=seeded(), **options), model
    )
