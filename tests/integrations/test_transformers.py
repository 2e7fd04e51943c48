"""The callback in the real Trainer, against a model that adds the reference penalty to its own loss."""

import os

import pytest
import torch
from accelerate.state import AcceleratorState
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from ebr_lightning.integrations.transformers import EBRCallback
from tests.trainer.harness import SETTINGS, assert_same_weights, by_hand, weights


def texts(count=20):
    """Padded to 8 tokens from different lengths, so that batches differ in their number of tokens."""
    generator = torch.Generator().manual_seed(0)
    for at in range(count):
        ids, mask = torch.randint(16, (8,), generator=generator), (torch.arange(8) < 3 + at % 6).long()
        yield {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask.bool(), -100)}


def build(folder, kind=Trainer, **arguments):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 16,
        "n_positions": 8,
        "n_embd": 8,
        "n_layer": 2,
        "n_head": 2,
        "initializer_range": 0.3,
    }
    plain = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"], 0)
    model = GPT2LMHeadModel(GPT2Config(activation_function="gelu", use_cache=False, **sizes, **plain))
    # Five batches make one step of three and one of two.
    defaults = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3, "num_train_epochs": 2}
    defaults |= {
        "optim": "sgd",
        "learning_rate": 0.1,
        "use_cpu": True,
        "disable_tqdm": True,
        "save_strategy": "no",
    }
    data = list(texts())
    return kind(
        model, TrainingArguments(folder, **defaults | arguments), train_dataset=data, eval_dataset=data
    )


def trained(trainer, resume=None, **options):
    trainer.add_callback(EBRCallback(trainer, **options))
    trainer.train(resume_from_checkpoint=resume)
    return trainer


class ByHand(Trainer):
    """Its loss is already a share of the whole step's, so the penalty is divided by the step's batches."""

    def compute_loss(self, model, inputs, **arguments):
        found, blocks = [], self.model.transformer.h
        hooks = [
            block.mlp.c_fc.register_forward_hook(lambda *call: found.append(call[2])) for block in blocks
        ]
        loss = super().compute_loss(model, inputs, **arguments)
        for hook in hooks:
            hook.remove()
        penalty = sum(by_hand(z, mask=inputs["attention_mask"]) for z in found)
        self.penalties = [*getattr(self, "penalties", []), penalty.item()]
        return loss + penalty / self.current_gradient_accumulation_steps


def by_hand_run(folder, **arguments):
    trainer = build(folder, ByHand, **arguments)
    trainer.train()
    return trainer


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"gradient_accumulation_steps": 1},
        {"eval_strategy": "steps", "eval_steps": 1, "eval_on_start": True},
        {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": False}},
        {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}},
    ],
    ids=["accumulation", "plain", "evaluation", "checkpointing", "reentrant"],
)
def test_equals_a_hand_written_loss(arguments, tmp_path):
    trainer = trained(build(tmp_path, **arguments), **SETTINGS)
    steps = trainer.args.gradient_accumulation_steps
    assert_same_weights(trainer.model, by_hand_run(tmp_path, gradient_accumulation_steps=steps).model)
    assert {"training_step", "log"}.isdisjoint(vars(trainer))


def test_a_loss_that_the_trainer_divides_gets_the_same_penalty(tmp_path):
    class OwnLoss(Trainer):
        def compute_loss(self, model, inputs, **arguments):
            return 0 * model(**inputs).loss

    class Silent(ByHand, OwnLoss):
        pass

    ours, expected = build(tmp_path, OwnLoss), build(tmp_path, Silent)
    ours.loss_is_scaled_for_ga, expected.loss_is_scaled_for_ga = False, True
    expected.train()
    assert_same_weights(trained(ours, **SETTINGS).model, expected.model)


def test_the_default_strength_is_free_of_accumulation_and_follows_the_loss(tmp_path):
    def strength(size, batch, steps):
        class Sized(Trainer):
            def compute_loss(self, *args, **kwargs):
                return size * super().compute_loss(*args, **kwargs)

        arguments = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": steps}
        trainer = trained(build(tmp_path, Sized, learning_rate=0.0, logging_steps=1, **arguments))
        return trainer.state.log_history[1]["ebr/strength"]

    whole = strength(1, 20, 1)
    assert whole > 0
    assert strength(1, 4, 5) == pytest.approx(whole, rel=1e-4)
    assert strength(1e-3, 4, 5) == pytest.approx(1e-3 * whole, rel=1e-4)


def test_bfloat16(tmp_path):
    start, expected = weights(build(tmp_path).model), weights(by_hand_run(tmp_path, bf16=True).model)
    actual = weights(trained(build(tmp_path, bf16=True), **SETTINGS).model)
    assert (actual - expected).norm() < 0.02 * (expected - start).norm()


def test_loss_scaling_covers_the_penalty(tmp_path):
    trainer = build(tmp_path)
    # Accelerate makes a scaler only for a GPU, so this one is set as it would be.
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    trainer.args.max_grad_norm = 0
    assert_same_weights(trained(trainer, **SETTINGS).model, by_hand_run(tmp_path, max_grad_norm=0).model)
    assert trainer.accelerator.scaler.get_scale() > 2**16


@pytest.mark.parametrize("restores", [False, True])
def test_resuming_equals_an_unbroken_run(restores, tmp_path):
    arguments = {
        "save_strategy": "steps",
        "save_steps": 1,
        "restore_callback_states_from_checkpoint": restores,
    }
    options = {"schedule": lambda step: 1 + step}
    unbroken = trained(build(tmp_path, **arguments), **options)
    resumed = trained(build(tmp_path, **arguments), str(tmp_path / "checkpoint-1"), **options)
    assert_same_weights(resumed.model, unbroken.model, tolerance=0)


def test_loggers_and_the_history_get_the_mean_penalty(tmp_path):
    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            seen.append(dict(logs))

    seen, trainer = [], build(tmp_path, logging_steps=1)
    trainer.add_callback(Logger())
    trained(trainer, **SETTINGS)
    expected = by_hand_run(tmp_path, logging_steps=1)
    for logs in (seen[0], trainer.state.log_history[0]):
        assert logs["ebr/penalty"] == pytest.approx(sum(expected.penalties[:3]) / 3, rel=1e-4)
        assert logs["loss"] + logs["ebr/penalty"] == pytest.approx(
            expected.state.log_history[0]["loss"], rel=1e-4
        )


@pytest.mark.parametrize("calls", [0, 2])
def test_a_training_step_of_unknown_scale_is_refused(calls, tmp_path):
    class OwnStep(Trainer):
        def training_step(self, model, inputs, *arguments):
            for _ in range(calls):
                self.accelerator.backward(model(**inputs).loss)
            return torch.zeros(())

    with pytest.raises(RuntimeError, match=r"OwnStep.training_step .* is unknown"):
        trained(build(tmp_path, OwnStep))


def test_the_callback_needs_its_own_trainer(tmp_path):
    with pytest.raises(TypeError, match="add_callback"):
        EBRCallback(None)
    trainer = build(tmp_path)
    trainer.add_callback(EBRCallback(build(tmp_path)))
    with pytest.raises(ValueError, match="another Trainer"):
        trainer.train()


def on_rank(rank, folder, port):
    ranks = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    os.environ.update(ranks, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    trainer = trained(build(folder, per_device_train_batch_size=2, ddp_backend="gloo"), **SETTINGS)
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    torch.save(weights(trainer.model), folder / f"{rank}.pt")


@pytest.mark.needs("fork")
def test_two_ranks_equal_one_process_with_both_their_batches(tmp_path):
    expected = weights(by_hand_run(tmp_path).model)
    AcceleratorState._reset_state(reset_partial_state=True)
    torch.multiprocessing.start_processes(
        on_rank, (tmp_path, find_free_network_port()), 2, start_method="fork"
    )
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, rtol=0, atol=2e-6)
