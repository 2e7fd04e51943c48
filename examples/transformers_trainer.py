"""Teaches a small GPT-2 to count, in `transformers.Trainer` with the penalty. It downloads nothing.

python -m examples.transformers_trainer [--steps N]
"""

import argparse
import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from ebr_lightning.integrations.transformers import EBRCallback

NUMBERS, LENGTH = 64, 16


def counting(start: int) -> dict[str, torch.Tensor]:
    """Numbers that rise from `start`, padded from a length of their own."""
    ids = (start + torch.arange(LENGTH)) % NUMBERS
    is_real = torch.arange(LENGTH) < LENGTH - start % 8
    return {"input_ids": ids, "attention_mask": is_real.long(), "labels": ids.where(is_real, -100)}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100, help="of the optimizer")
    steps = parser.parse_args(arguments).steps

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=NUMBERS, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder, max_steps=steps, learning_rate=3e-3, gradient_accumulation_steps=2, logging_steps=0.2
        )
        trainer = Trainer(
            GPT2LMHeadModel(config), settings, train_dataset=list(map(counting, range(NUMBERS)))
        )
        callback = EBRCallback(trainer)
        trainer.add_callback(callback)
        trainer.train()
    print(callback.summary())


if __name__ == "__main__":
    main()
