"""Tells from the parameters of a module's `forward` which mask applies inside it."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

# What decoders call the output of their encoder.
_MEMORY_NAMES = ("memory", "encoder_hidden_states", "encoder_output", "encoder_out", "enc_output", "enc_out")


class Parameter(NamedTuple):
    name: str
    position: int

    def given(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        return args[self.position] if len(args) > self.position else kwargs.get(self.name)


class MaskInputs(NamedTuple):
    """The parameters that decide which mask applies inside a module. A model of images has neither."""

    attention_mask: Parameter | None
    memory: Parameter | None


def mask_inputs_of(lineage: Sequence[nn.Module]) -> MaskInputs | None:
    """For the last of these modules, each of which holds the next.

    Only a whole model or decoder counts, as its inner blocks get the mask in other forms.
    """
    own = _parameters(lineage[-1])
    memory = next((own[name] for name in _MEMORY_NAMES if name in own), None)
    if "attention_mask" in own and ("input_ids" in own or "inputs_embeds" in own):
        return MaskInputs(own["attention_mask"], memory)
    # Heads and attention modules take an encoder's output too, but they keep its rows.
    if memory and memory.position and "Decoder" in type(lineage[-1]).__name__:
        around = [mask_inputs_of(lineage[:end]) for end in range(1, len(lineage))]
        return None if any(each and each.memory for each in around) else MaskInputs(None, memory)
    takes_images = next(iter(own), None) == "pixel_values" and "input_ids" not in own
    return MaskInputs(None, None) if takes_images else None


def _parameters(module: nn.Module) -> dict[str, Parameter]:
    forward = inspect.getattr_static(type(module), "forward", None)
    names = list(inspect.signature(forward).parameters)[1:] if inspect.isfunction(forward) else []
    return {name: Parameter(name, position) for position, name in enumerate(names)}
