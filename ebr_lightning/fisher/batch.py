"""A batch as users hand it over: a tensor, a tuple or a Hugging Face dict, with targets and padding."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from ebr_lightning._core.batches import arguments_for
from ebr_lightning._core.private import BatchNorm, tree_leaves, tree_map_only
from ebr_lightning.fisher.likelihoods import IGNORED_TARGET


@dataclass(frozen=True)
class Batch:
    """Arguments of a model. Tensors whose first dimension is `samples` long hold one entry a sample."""

    args: tuple
    kwargs: dict[str, Any]
    targets: Tensor | None
    mask: Tensor | None
    samples: int | None
    """None if the tensors are inside an object, such as a batch of graphs."""

    @classmethod
    def of(
        cls, model: nn.Module, inputs: Any, targets: Tensor | None = None, mask: Tensor | None = None
    ) -> Self:
        """`inputs` is a tensor, a tuple of positional arguments or a mapping of keyword arguments."""
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"The first argument must be the model, a torch.nn.Module; got {type(model).__name__}."
            )
        return cls.of_call(*arguments_for(model, inputs), targets, mask)

    @classmethod
    def of_call(
        cls, args: tuple, kwargs: dict[str, Any], targets: Tensor | None = None, mask: Tensor | None = None
    ) -> Self:
        leaves = tree_leaves((args, kwargs))
        sizes = [len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim]
        if not sizes and all(isinstance(leaf, Tensor | str | float | int | None) for leaf in leaves):
            raise TypeError("inputs must be a batched tensor, or a tuple or dict with one.")
        # Keyword arguments come in any order, so one of length 1, which may be broadcast, does not decide.
        samples = sizes[0] if sizes and args else next((size for size in sizes if size != 1), 1)
        return cls(args, kwargs, targets, mask, samples if sizes else None)

    def check_fits(self, samples: int) -> None:
        for name, tensor in {"targets": self.targets, "mask": self.mask}.items():
            if tensor is not None and tensor.shape[:1] != (samples,):
                raise ValueError(f"There are {samples} samples, but {name} has shape {tuple(tensor.shape)}.")

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    def has_one_row_each(self, samples: int) -> bool:
        """Whether each input has a row for every sample, or one for all. A batch of graphs does not."""
        return self.samples == samples and all(x.shape[:1] in ((), (1,), (samples,)) for x in self.tensors)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        fields = self.args, self.kwargs, self.targets, self.mask
        return type(self)(*tree_map_only(Tensor, change, fields), self.samples)  # type: ignore[call-arg]

    def take(self, indices: range | list[int]) -> Self:
        index = slice(indices.start, indices.stop) if isinstance(indices, range) else indices
        taken = self.map(lambda t: (t[index] if t.shape[:1] == (self.samples,) else t).detach())
        return replace(taken, samples=len(indices))

    def split(self, size: int) -> list[Self]:
        """Pieces of nearly equal size, at most `size`."""
        indices = range(self.samples or 0)
        size = math.ceil(len(indices) / math.ceil(len(indices) / size))
        return [self.take(indices[start : start + size]) for start in indices[::size]]

    @property
    def masks(self) -> list[Tensor]:
        """Every padding mask, as booleans that are true at real positions."""
        attention = [self.kwargs.get(key) for key in ("attention_mask", "decoder_attention_mask")]
        found = [mask for mask in attention if mask is not None and mask.ndim == 2]
        return [mask != 0 for mask in (found if self.mask is None else [self.mask, *found])]

    def without_padding(self, model: nn.Module, values: Tensor) -> Tensor:
        """`values`, which are shaped like the model's outputs, with zeros at the padded positions."""
        mask = self.mask
        if mask is None and values.ndim > 2:
            configs = (getattr(module, "config", None) for module in model.modules())
            seq2seq = any(getattr(config, "is_encoder_decoder", False) for config in configs)
            mask = self.kwargs.get("decoder_attention_mask" if seq2seq else "attention_mask")
            if mask is None and seq2seq and "labels" in self.kwargs:
                mask = self.kwargs["labels"] != IGNORED_TARGET
        if mask is not None and mask.shape == values.shape[: mask.ndim]:
            is_real = (mask != 0).to(values.device)
            return values.where(is_real.reshape(*mask.shape, *[1] * (values.ndim - mask.ndim)), 0)
        if self.mask is not None and values.ndim > 2:
            shapes = tuple(self.mask.shape), tuple(values.shape)
            raise ValueError("A mask of shape {} does not fit outputs {}.".format(*shapes))
        return values

    def labels(self, returned: Any) -> Tensor:
        """The targets, aligned with the outputs in what the model `returned`."""
        predicts_next_token = "CausalLMOutput" in type(returned).__name__
        if self.targets is not None:
            tokens = self.kwargs.get("input_ids", self.tensors[0])
            if predicts_next_token and self.targets.shape == tokens.shape:
                counted = self.targets != IGNORED_TARGET
                if torch.equal(self.targets[counted], tokens[counted]) and counted[:, -1].any():
                    raise ValueError(
                        "The targets repeat the input tokens, but this model predicts the next one. "
                        "Pass them as inputs['labels'], which are shifted as in the model's own loss."
                    )
            return self.targets
        labels = self.kwargs["labels"]
        return (
            nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED_TARGET) if predicts_next_token else labels
        )


def logits_of(returned: Any) -> Tensor:
    """The tensor itself, or the `logits` of a dict or an output object."""
    logits = (
        returned.get("logits") if isinstance(returned, Mapping) else getattr(returned, "logits", returned)
    )
    if not isinstance(logits, Tensor):
        raise TypeError(
            f"The model must return a tensor, or something with `logits`, but returned "
            f"{type(returned).__name__}. Wrap it in a module that picks the output."
        )
    return logits


def refuse_batch_statistics(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, BatchNorm) and module.running_mean is None:
            raise ValueError(
                f"Layer {name!r} always normalises by the batch's statistics (track_running_stats=False), "
                "so a sample has no output or gradient of its own."
            )
