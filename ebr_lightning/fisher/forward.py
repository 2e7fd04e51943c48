"""The recorded forward passes of the metric, and the directions to backpropagate through them."""

import contextlib
import functools
import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ebr_lightning._core.private import node_of
from ebr_lightning.fisher import onednn
from ebr_lightning.fisher.batch import Batch, logits_of
from ebr_lightning.fisher.gradients import Gradients
from ebr_lightning.fisher.layer import widened
from ebr_lightning.fisher.likelihoods import IGNORED_TARGET, LIKELIHOODS, Likelihood
from ebr_lightning.fisher.options import FisherOptions
from ebr_lightning.fisher.recording import Recording
from ebr_lightning.fisher.rows import noise_like
from ebr_lightning.fisher.samples import is_squeezed

# On a CPU, images are taken in pieces of about this many pixels, so that their activations stay in the cache.
_PIXELS_AT_ONCE = 2**17
_FEWEST_IMAGES = 8


def _max_pool(*args: Any, **kwargs: Any) -> Tensor:
    """Makes the gradient channels-last like the output. One that comes back through `flatten` is not."""
    output, last = functional.max_pool2d(*args, **kwargs), torch.channels_last
    if output.requires_grad and output.is_contiguous(memory_format=last):
        output.register_hook(lambda g: None if g is None else g.contiguous(memory_format=last))
    return output


_FASTER = {functional.linear: onednn.linear, functional.max_pool2d: _max_pool}


def autocasts_to_fp16(device: str) -> bool:
    return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16


def _stand_in(device: str, func: Any) -> Any:
    """What the metric runs in place of the torch function `func`."""
    # A model may turn float16 autocast back on in its own `forward`, as those that Accelerate prepares do.
    if autocasts_to_fp16(device):
        return torch.autocast(device, enabled=False)(func)
    return _FASTER.get(func, func)


class Forward:
    """Runs the model on a batch, and records how it used its parameters.

    Args:
        only: The names of the parameters to follow. By default all that are trainable.
        layout: The memory format in which the model gets its images.
    """

    def __init__(
        self,
        model: nn.Module,
        batch: Batch,
        options: FisherOptions,
        only: Collection[str] | None = None,
        layout: torch.memory_format = torch.preserve_format,
    ) -> None:
        self.model, self.batch, self.options = model, batch, options
        # The model gets a copy, as it may write to its inputs, and autograd refuses inference-mode tensors.
        copy = batch.map(lambda x: x.clone(memory_format=layout) if x.ndim == 4 else x.clone())
        device = next(model.parameters()).device.type
        with Recording(model, batch.masks, only, functools.partial(_stand_in, device)) as self.recording:
            self.returned = model(*copy.args, **copy.kwargs)
        logits = logits_of(self.returned)
        if is_squeezed(logits, batch, self.recording.sequences, self._logits_for):
            logits = logits[None]
        self.likelihood = likelihood_of(logits, model, batch, options.likelihood, options.class_dim)
        self.outputs = self.likelihood.outputs
        with torch.autocast(device, enabled=False):
            self.gradients = Gradients(self.recording, self.outputs, batch)

    def _logits_for(self, batch: Batch) -> Tensor:
        return logits_of(self.model(*batch.args, **batch.kwargs))

    def directions(self) -> Iterator[Tensor]:
        """One direction in output space for each backward pass that the `fisher_type` takes."""
        likelihood, options = self.likelihood, self.options
        if options.fisher_type == "mc":
            scores = (likelihood.score(likelihood.sample()) for _ in range(options.mc_samples))
            directions: Iterable[Tensor] = (score.div_(math.sqrt(options.mc_samples)) for score in scores)
        elif options.fisher_type == "empirical":
            targets = self.batch.labels(self.returned)
            if options.likelihood == "categorical" and targets.ndim == self.outputs.ndim:
                targets = targets.movedim(options.class_dim or -1, -1)  # Soft targets have classes too.
            directions = [likelihood.score(targets)]
        elif likelihood.rank <= options.max_backward_passes:
            directions = likelihood.columns()
        else:
            raise ValueError(
                f"The exact Fisher of outputs of shape {tuple(self.outputs.shape[1:])} takes "
                f"{likelihood.rank:,} backward passes a batch, more than "
                f"max_backward_passes={options.max_backward_passes}. Use fisher_type='mc'."
            )
        yield from map(likelihood.without_padding, directions)

    @property
    def is_separable(self) -> bool:
        """Whether it is worth trying the model on some of the samples alone."""
        # A graph's edges would point past a slice of its nodes. On a GPU that error ends the process.
        samples = self.batch.samples
        has_edges = any(
            x.dtype == torch.long and x.ndim > 1 and len(x) not in (1, samples) for x in self.batch.tensors
        )
        return len(self.outputs) == samples and not (has_edges or self.gradients.mixes_samples)

    def counted(self) -> list[int]:
        """The samples that count in the mean: not those that are all padding, or have no target."""
        entries = [] if self.likelihood.mask is None else [self.likelihood.mask]
        if (self.options.fisher_type, self.options.likelihood) == ("empirical", "categorical"):
            entries.append(self.batch.labels(self.returned).long() != IGNORED_TARGET)
        counted = torch.ones(len(self.outputs), dtype=torch.bool, device="cpu")
        for each in entries:
            counted &= each.reshape(len(each), -1).any(1).cpu()
        return counted.nonzero()[:, 0].tolist()

    def apart(self, groups: list[list[int]], only: Collection[str]) -> Iterator["Forward"]:
        """A pass for each group of samples alone, which follows the parameters in `only`.

        It stops at the first group for which the model fails, or gives other results than in the whole batch.
        """
        for samples in groups if self.is_separable else []:
            try:
                part = Forward(self.model, self.batch.take(samples), self.options, only)
            except Exception:  # The whole batch ran, so its inputs cannot be sliced like this.
                return
            if part.outputs.shape != self.outputs[samples].shape:
                return
            pairs = [(part.outputs.detach(), self.outputs.detach()[samples])]
            # A weight that is still zero can hide a difference in the outputs, but not in its own gradient.
            if only and samples is groups[0] and part.outputs.requires_grad:
                direction = torch.zeros_like(self.outputs)
                direction[samples] = noise_like(part.outputs)
                pairs.append(
                    (part._summed_gradient(direction[samples], only), self._summed_gradient(direction, only))
                )
            # With dropout on, no two passes agree, so only their shapes can be compared.
            if not (self.options.dropout or all(self._is_same(*pair) for pair in pairs)):
                return
            yield part

    def _summed_gradient(self, direction: Tensor, names: Collection[str]) -> Tensor:
        """The gradients of these parameters, summed over the samples, as one vector."""
        (found,) = self.gradients.passes(self.gradients.without_rules(names), [direction])
        return torch.cat([gradient.flatten() for _, (gradient,) in found])

    def _is_same(self, first: Tensor, second: Tensor) -> bool:
        """Whether they differ by no more than the rounding errors of the precision that the model ran in."""
        dtype = (
            torch.bfloat16 if torch.is_autocast_enabled(first.device.type) else logits_of(self.returned).dtype
        )
        first, second = (each.where(second.isfinite(), 0) for each in (first, second))
        return bool((first - second).norm() <= torch.finfo(dtype).eps ** 0.4 * second.norm())


def forward_passes(model: nn.Module, batch: Batch, options: FisherOptions) -> Iterator[Forward]:
    """Passes that together cover the batch: one, or on a CPU several over pieces of a batch of images.

    Each is made only when it is asked for, so that the caller can free the last one's graph first.
    """
    images = [tensor for tensor in batch.tensors if tensor.is_cpu and tensor.ndim == 4 and tensor.numel()]
    if images and any(isinstance(module, nn.Conv2d) for module in model.modules()):
        # Smaller pieces cost more time in Python, which only the exact Fisher's many backward passes repay.
        pixels = _PIXELS_AT_ONCE // (2 if options.fisher_type == "exact" else 1)
        pieces = batch.split(max(_FEWEST_IMAGES, pixels // images[0][0].numel()))
        # With the channels last a CPU pools several times faster, but a model that calls `view` refuses it.
        for layout in (torch.channels_last, torch.preserve_format):
            trial = []  # Popping the pass from a list leaves this generator with no reference to its graph.
            with contextlib.suppress(Exception):  # A real error is raised again by the last line.
                trial.append(Forward(model, pieces[0], options, layout=layout))
            # Pieces are right only if a sample's outputs do not depend on the others, so one is tried alone.
            if trial and (len(pieces) == 1 or any(trial[0].apart([[0]], only=()))):
                yield trial.pop()
                yield from (Forward(model, piece, options, layout=layout) for piece in pieces[1:])
                return
    yield Forward(model, batch, options)


def _are_probabilities(outputs: Tensor) -> bool:
    """Whether they come from a softmax or a sigmoid, apart from views, casts and copies after it."""
    step = node_of(outputs)
    while step and step.name().startswith(("ToCopy", "Clone", "View", "Squeeze")):
        step = step.next_functions[0][0]
    return step is not None and step.name().startswith(("SoftmaxBackward", "SigmoidBackward"))


def likelihood_of(
    outputs: Tensor, model: nn.Module, batch: Batch, name: str, class_dim: int | None
) -> Likelihood:
    """The likelihood of a model's outputs, with any classes moved last, in float32 or wider."""
    if name != "gaussian" and _are_probabilities(outputs):
        raise ValueError(f"The model returns probabilities; a {name} likelihood takes logits.")
    outputs = widened(outputs)
    shape, has_classes = tuple(outputs.shape), name == "categorical"
    batch.check_fits(len(outputs))
    if has_classes:
        if class_dim is None and outputs.ndim > 3:
            raise ValueError(f"Say with class_dim where outputs of shape {shape} have their classes.")
        if class_dim is not None and abs(class_dim) >= outputs.ndim:
            raise ValueError(f"class_dim={class_dim} is no dimension after the first in outputs {shape}.")
        outputs = outputs.movedim(class_dim or -1, -1)
    return LIKELIHOODS[name](outputs, batch.output_mask(model, outputs.shape, has_classes))
