"""A batch as users hand it over: a tensor, a tuple or a Hugging Face dict, with targets and padding."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ebr_lightning._core.batches import arguments_for, map_tensors, positional_names
from ebr_lightning._core.checks import check_type
from ebr_lightning._core.private import BatchNorm, tree_leaves
from ebr_lightning.fisher.likelihoods import IGNORED_TARGET


@dataclass(frozen=True)
class Batch:
    """The arguments of one call of a model, with the user's targets and padding mask.

    A tensor whose first dimension is `samples` long is taken to hold one entry for each sample.
    """

    args: tuple
    kwargs: dict[str, Any]
    targets: Tensor | None
    mask: Tensor | None
    samples: int | None
    """None if all tensors are inside an object, such as a batch of graphs."""
    arg_names: tuple[str, ...]
    """What the model's `forward` calls its positional arguments."""

    @classmethod
    def of(
        cls, model: nn.Module, inputs: Any, targets: Tensor | None = None, mask: Tensor | None = None
    ) -> Self:
        """`inputs` is a tensor, a tuple of positional arguments or a mapping of keyword arguments."""
        check_type("The first argument", model, nn.Module, "the model, a torch.nn.Module")
        if isinstance(inputs, DataLoader):
            raise TypeError("inputs must be one batch, not a DataLoader. Pass its batches in turn.")
        check_type("targets", targets, Tensor | None, "a tensor")
        check_type("mask", mask, Tensor | None, "a tensor")
        return replace(cls.of_call(model, *arguments_for(model, inputs)), targets=targets, mask=mask)

    @classmethod
    def of_call(cls, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Self:
        """The batch in `model(*args, **kwargs)`."""
        leaves = tree_leaves((args, kwargs))
        sizes = [len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim]
        if not sizes and all(isinstance(leaf, Tensor | str | float | int | None) for leaf in leaves):
            raise TypeError("inputs must be a batched tensor, or a tuple or dict with one.")
        # The first tensor gives the number of samples. One of length 1 is passed over, as it may be a single
        # row that is broadcast to all samples.
        samples = next((size for size in sizes if size != 1), 1)
        return cls(args, kwargs, None, None, samples if sizes else None, positional_names(model))

    def argument(self, name: str) -> Any:
        """The argument of this name, whether it came by keyword or by position. None if there is none."""
        return (dict(zip(self.arg_names, self.args, strict=False)) | self.kwargs).get(name)

    def check_fits(self, samples: int) -> None:
        """Refuses targets or a mask that are for another number of samples."""
        for name, tensor in {"targets": self.targets, "mask": self.mask}.items():
            if tensor is not None and tensor.shape[:1] != (samples,):
                raise ValueError(f"There are {samples} samples, but {name} has shape {tuple(tensor.shape)}.")

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    def has_one_row_each(self, samples: int) -> bool:
        """Whether each input has a row for every sample, or one row for all. A batch of graphs has not."""
        return self.samples == samples and all(x.shape[:1] in ((), (1,), (samples,)) for x in self.tensors)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """A copy with `change` applied to every tensor."""
        args, kwargs, targets, mask = map_tensors(change, (self.args, self.kwargs, self.targets, self.mask))
        return replace(self, args=args, kwargs=kwargs, targets=targets, mask=mask)

    def take(self, indices: range | list[int]) -> Self:
        """The batch of these samples alone."""
        index = slice(indices.start, indices.stop) if isinstance(indices, range) else indices
        taken = self.map(lambda t: (t[index] if t.shape[:1] == (self.samples,) else t).detach())
        return replace(taken, samples=len(indices))

    def split(self, size: int) -> list[Self]:
        """Pieces of nearly equal length, with at most `size` samples each."""
        indices = range(self.samples or 0)
        size = math.ceil(len(indices) / math.ceil(len(indices) / size))
        return [self.take(indices[start : start + size]) for start in indices[::size]]

    @property
    def masks(self) -> list[Tensor]:
        """Every padding mask, as booleans that are true at real positions."""
        attention = map(self._attention_mask, ("attention_mask", "decoder_attention_mask"))
        found = [mask for mask in attention if mask is not None]
        return [mask != 0 for mask in (found if self.mask is None else [self.mask, *found])]

    def output_mask(self, model: nn.Module, shape: torch.Size, has_classes: bool) -> Tensor | None:
        """Booleans for the leading dimensions of outputs of this shape, false at padding. None if all count.

        Args:
            has_classes: The last dimension holds classes, so a mask never applies to it.
        """
        has_positions = len(shape) > 2
        if self.mask is None:
            mask = self._implied_mask(model) if has_positions else None
            return mask != 0 if isinstance(mask, Tensor) and mask.shape == shape[:2] else None
        if self.mask.shape == (shape[:-1] if has_classes else shape)[: self.mask.ndim]:
            return self.mask != 0
        if has_positions:
            raise ValueError(f"A mask of shape {tuple(self.mask.shape)} does not fit outputs {tuple(shape)}.")
        # The model has pooled the positions, so only a sample that is all padding drops out.
        return (self.mask != 0).flatten(1).any(1)

    def _attention_mask(self, name: str) -> Tensor | None:
        mask = self.argument(name)
        if not (isinstance(mask, Tensor) and mask.ndim == 2):
            return None
        # An additive mask is 0 at real positions, so one with no padding cannot be told from all padding.
        if mask.is_floating_point() and self.mask is not None and mask.max() <= 0:
            return None
        if mask.is_floating_point() and mask.min() < 0:
            raise ValueError(f"The {name} is additive. Also pass `mask`, which is true at real positions.")
        return mask

    def _implied_mask(self, model: nn.Module) -> Any:
        """The outputs' mask by Hugging Face's conventions. In a seq2seq model that is the decoder's."""
        configs = (getattr(module, "config", None) for module in model.modules())
        if not any(getattr(config, "is_encoder_decoder", False) for config in configs):
            return self._attention_mask("attention_mask")
        mask, labels = self._attention_mask("decoder_attention_mask"), self.argument("labels")
        return labels != IGNORED_TARGET if mask is None and labels is not None else mask

    def labels(self, returned: Any) -> Tensor:
        """The targets, or else the inputs' `labels`, aligned with the outputs that the model `returned`."""
        labels = self.argument("labels") if self.targets is None else self.targets
        if "CausalLMOutput" not in type(returned).__name__:
            return labels
        # A causal language model's output at one position predicts the label at the next.
        if self.targets is None:
            return nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED_TARGET)
        tokens: Any = self.kwargs.get("input_ids", next(iter(self.tensors), None))
        counted = labels != IGNORED_TARGET
        is_comparable = tokens is not None and tokens.shape == labels.shape and counted[:, -1].any()
        if is_comparable and torch.equal(labels[counted], tokens[counted]):
            raise ValueError(
                "The targets repeat the input tokens, but this model predicts the next one. "
                "Pass them as inputs['labels'], which are shifted as in the model's own loss."
            )
        return labels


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
    """Refuses a BatchNorm that mixes the samples even in eval mode."""
    for name, module in model.named_modules():
        if isinstance(module, BatchNorm) and module.running_mean is None:
            raise ValueError(
                f"Layer {name!r} always normalises by the batch's statistics (track_running_stats=False), "
                "so a sample has no output or gradient of its own."
            )
