"""No certificate rests on a prior that centering made, and what release 0.1.0 stored still resumes."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch

from ebr_lightning import CenteringCallback, center_hyperplanes
from ebr_lightning.geometry import PacBayesCallback, pac_bayes_bound
from tests.trainer.harness import Net, assert_same_weights, dataset, loader, make_trainer

# One epoch of `Net` with `CenteringCallback` and `PacBayesCallback`.
STORED = Path(__file__).parents[1] / "data" / "centering_0.1.0.ckpt"
X, Y = dataset()[:]


def pac_bayes(**options):
    return PacBayesCallback(spread=0.1, samples=len(X), **options)


def bound(model, prior, **options):
    return pac_bayes_bound(model, prior, X, Y, **{"spread": 0.1, "draws": 3, **options})


def test_a_prior_from_before_centering_pays_for_it_in_the_kl():
    model, callback = Net(), pac_bayes()
    make_trainer(callbacks=[CenteringCallback(), callback]).fit(model, loader())
    moves = [now - start for now, start in zip(model.parameters(), Net().parameters(), strict=True)]
    expected = sum(move.square().sum() for move in moves).item() / (2 * 0.1**2)
    assert bound(model, callback.prior).kl == pytest.approx(expected, rel=1e-5)


def test_a_prior_from_after_centering_is_refused_unless_the_batch_was_held_out():
    model = Net()
    center_hyperplanes(model, lambda: model(X))
    prior = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="no valid prior"):
        make_trainer(callbacks=[pac_bayes()]).fit(model, loader())
    for each in (model, copy.deepcopy(model).double()):
        with pytest.raises(ValueError, match=r"Centering made the prior's blocks\.0\.first"):
            bound(each, prior)
    assert bound(model, prior, centered_on_other_data=True).kl == 0


def test_the_releases_centering_state_resumes_and_nothing_is_centered_again():
    stored = torch.load(STORED, weights_only=True)
    model, expected, callback = Net(), Net(), CenteringCallback(layers="*", step_limit=1e-9)
    make_trainer(callbacks=[callback, pac_bayes()]).fit(model, loader(), ckpt_path=STORED)
    expected.load_state_dict(stored["state_dict"])
    assert_same_weights(model, expected)
    assert callback.state_dict() == stored["callbacks"]["CenteringCallback"]


def test_the_releases_centered_prior_resumes_but_never_certifies(tmp_path):
    stored = torch.load(STORED, weights_only=True)["callbacks"][pac_bayes().state_key]["prior"]
    for epochs, path in enumerate((STORED, tmp_path / "again.ckpt"), start=2):
        model, callback = Net(), pac_bayes()
        trainer = make_trainer(callbacks=[CenteringCallback(), callback], max_epochs=epochs)
        trainer.fit(model, loader(), ckpt_path=path)
        trainer.save_checkpoint(tmp_path / "again.ckpt")
        torch.testing.assert_close(callback.prior, dict(stored), rtol=0, atol=0)
        with pytest.raises(ValueError, match="Centering made"):
            bound(model, callback.prior)


def test_options_are_checked_and_numpy_values_work():
    model, prior = Net(), Net().state_dict()
    certificate = bound(model, prior, spread=np.float32(0.125), draws=3.0, seed=np.int64(1))
    assert certificate == bound(model, prior, spread=0.125, seed=1)
    assert {type(each) for each in certificate} == {float}
    with pytest.raises(TypeError, match="seed"):
        bound(model, prior, seed=0.5)
    with pytest.raises(TypeError, match="prior must be"):
        pac_bayes(prior=model)
