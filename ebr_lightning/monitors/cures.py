"""The changes that findings advise, in words and as code."""

from collections.abc import Sequence
from typing import NamedTuple

from ebr_lightning.monitors.layer import LayerHealth

_RESET = 'for module in model.modules(): getattr(module, "reset_parameters", lambda: None)()'
_MAX_LISTED = 6


class Cure(NamedTuple):
    change: str
    code: str | None = None


ROLL_BACK = Cure("Go back to a sound checkpoint or to new weights, and lower the learning rate.", _RESET)
FIND_NAN = Cure("Check those with torch.isfinite, then look for a division, a log or a float16 overflow.")
FILL_IN = Cure("Fill in the missing values.", "x = x.nan_to_num(0, 0, 0)")
STANDARDISE = Cure(
    "Standardise each feature, by the training set's statistics.",
    "x = (x - x.mean(0)) / x.std(0).clamp_min(1e-12)",
)
MAKE_FINITE = Cure("Replace infinite values, then standardise.", f"{FILL_IN.code}\n{STANDARDISE.code}")
PENALTY = Cure(
    "Train on with the evidence penalty, which revives neurons. Outside Lightning, use EvidenceRegularizer.",
    "callbacks.append(EBRCallback())",
)


def restart(layers: Sequence[LayerHealth], start: int) -> Cure:
    """Advises new weights from layer `start` on. Earlier layers are kept, as they may be pretrained."""
    # A drift is measured against the first layer, so one that shows in the second may stem from the first.
    start = 0 if start == 1 else start
    names = [layer.name for layer in layers[start:]]
    listed = repr(names)
    if len(names) > _MAX_LISTED:
        listed = f"[layer.name for layer in diagnosis.layers{f'[{start}:]' if start else ''}]"
    which = f"layer {names[0]} and those after it" if start else "the hidden layers"
    change = f"Start {which} afresh. They lose what they have learned."
    if all(layer.can_center for layer in layers[start:]):
        return Cure(change, f"center_hyperplanes(model, x, layers={listed})")
    if all(layer.gain is not None and layer.bias is None for layer in layers[start:]):
        return Cure(
            change, f"for name in {listed}: nn.init.kaiming_normal_(model.get_submodule(name).weight)"
        )
    return (
        Cure(change) if start else Cure("Start the whole model afresh, with PyTorch's own weights.", _RESET)
    )
