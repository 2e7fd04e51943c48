"""Checks that a model's outputs have the samples along their first dimension."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from ebr_lightning.fisher.batch import Batch

_ADVICE = "Wrap the model so that it takes and returns tensors with the samples along their first dimension."


def is_squeezed(
    outputs: Tensor, batch: Batch, sequences: Collection[tuple[int, ...]], run: Callable[[Batch], Tensor]
) -> bool:
    """Whether `outputs` are of one sample, and lack its dimension. Refuses samples in another dimension.

    Args:
        sequences: The (length, batch size) that each attention or recurrent layer saw.
        run: Gives the model's outputs for another batch. It is called only where shapes cannot tell.
    """
    rows, shape = batch.samples, tuple(outputs.shape)
    leading = {x.shape[:2] for x in batch.tensors}
    if shape[:2] in sequences and shape[1::-1] not in sequences and shape[:2] in leading:
        raise ValueError(
            f"Outputs of shape {shape} have their sequence first, by batch_first=False. {_ADVICE}"
        )
    if not shape:
        return True
    # A list may hold a tensor for each sample, and then the tensors' lengths say nothing.
    lists = (each for each in (*batch.args, *batch.kwargs.values()) if isinstance(each, list | tuple))
    if not rows or shape[0] == rows or shape[0] in map(len, lists):
        return False
    # A graph network may have fewer outputs than nodes. But if every input has the same number of rows, and
    # that shows up elsewhere in the shape, the model may have flattened or transposed its outputs.
    is_misplaced = shape[0] % rows == 0 or rows in shape[1:-1]
    if rows > 1 and not (is_misplaced and all(x.shape[:1] == (rows,) for x in batch.tensors)):
        return False
    if (rows, shape[0]) in leading:
        # The inputs may have their sequence first. If so, another length leaves the outputs' shape as it is.
        try:
            with torch.no_grad():
                if run(batch.take([0, 0] if rows == 1 else [0])).shape == shape:
                    return False
        except Exception as error:
            raise ValueError(
                f"Outputs of shape {shape} may be of {rows} or of {shape[0]} samples. {_ADVICE}"
            ) from error
    if rows > 1:
        raise ValueError(f"{rows} samples gave outputs of shape {shape}. {_ADVICE}")
    return True
