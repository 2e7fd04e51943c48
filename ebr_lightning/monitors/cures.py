"""The changes that findings advise, in words and as code."""

from typing import NamedTuple

from ebr_lightning.monitors.columns import Columns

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


def restart(c: Columns, start: int) -> Cure:
    """Advises new weights for a layer and all that it leads to. Others may be pretrained, and are kept."""
    places = c.reaches[start].nonzero()[0].tolist()
    layers, stop = [c.layers[at] for at in places], places[-1] + 1
    is_all, listed = len(layers) == len(c.layers), repr([layer.name for layer in layers])
    if len(layers) > _MAX_LISTED and len(layers) == stop - start:
        listed = f"[layer.name for layer in diagnosis.layers{'' if is_all else f'[{start}:{stop}]'}]"
    which = "the hidden layers" if is_all else f"layer {layers[0].name} and those that it leads to"
    change = f"Start {which} afresh. They lose what they have learned."
    if all(layer.can_center for layer in layers):
        return Cure(change, f"center_hyperplanes(model, x, layers={listed})")
    if all(layer.gain is not None and layer.bias is None for layer in layers):
        return Cure(
            change, f"for name in {listed}: nn.init.kaiming_normal_(model.get_submodule(name).weight)"
        )
    return (
        Cure("Start the whole model afresh, with PyTorch's own weights.", _RESET) if is_all else Cure(change)
    )


def restart_drift(c: Columns, start: int) -> Cure:
    """A drift is measured against the first layer, so one that shows in the second may stem from the first.

    That layer starts afresh too, unless it also feeds others, which would then be wiped with it.
    """
    parents = c.parents[start]
    is_second = len(parents) == 1 and c.is_first[parents[0]]
    is_only_child = is_second and c.reaches[parents[0]].sum() == c.reaches[start].sum() + 1
    return restart(c, parents[0] if is_only_child else start)
