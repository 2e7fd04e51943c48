"""Chooses the layers to center."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from ebr_lightning.centering.learned import Writes, count_learned, predicts
from ebr_lightning.centering.limit import HyperplaneLayer
from ebr_lightning.tracing import Layers, Listener, Plan, Tracer, Verdict
from ebr_lightning.tracing.plan import NOT_LAYERS
from ebr_lightning.tracing.selection import as_selectors, matching

# Warnings point at the caller of `center_hyperplanes`.
_CALLER = 5


class _Survey(Listener):
    sees_no_grad = True


def find_sites(
    model: nn.Module,
    run: Callable[[], object],
    layers: Layers | None,
    noted: Mapping[nn.Module, Writes],
    targets: object,
) -> dict[Any, Verdict]:
    """The modules that can be centered and are new or named, each with its activation."""
    ran: dict[Any, None] = {}
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, HyperplaneLayer):
                hooks.enter_context(module.register_forward_hook(lambda layer, *_: ran.setdefault(layer)))
        with Tracer(model, _Survey(), layers) as tracer, tracer.watching():
            outputs = run()
    sites = _possible_sites(tracer.plan())

    # A type or a function says which layers are meant, but not that the user will give up what they hold.
    names = [] if layers is None else [each for each in as_selectors(layers) if isinstance(each, str)]
    named = {tap for name in names for tap in matching(name, tracer.taps, "layers")}
    unnamed = [module for module, each in sites.items() if named.isdisjoint((each.source, each.site.host))]
    trainable = [layer for layer in ran if _is_trained(layer.weight)]
    learned = trainable
    if unnamed and not predicts(outputs, targets):
        learned = trainable[: count_learned(trainable, noted)]
    if kept := [sites.pop(module).name for module in unnamed if module in learned]:
        warnings.warn(
            "The model does not look freshly initialised, so these layers keep their weights: "
            f"{', '.join(kept)}. To center some of them and discard what they hold, name them in `layers`, "
            "or pass layers='*' for all.",
            stacklevel=_CALLER - 1,
        )
    return sites


def _possible_sites(plan: Plan) -> dict[Any, Verdict]:
    sites: dict[Any, Verdict] = {}
    left = {}
    for verdict in plan.verdicts.values():
        is_wanted = verdict.is_selected and verdict.is_trainable and verdict.reason not in NOT_LAYERS
        # A normalisation layer already decides where the hyperplanes lie.
        if not is_wanted or verdict.source.is_norm:
            continue
        if obstacle := obstacle_to_centering(verdict):
            left[verdict.name] = f"{verdict.name} {obstacle}"
        else:
            sites.setdefault(verdict.source.module, verdict)
    reasons = "; ".join(left.values())
    if not sites:
        raise ValueError(
            "Found nothing to center: no trainable hidden Linear or convolution with a bias feeds an "
            f"activation directly ({reasons or 'layers that feed a normalisation need no centering'})."
        )
    if left:
        warnings.warn(
            f"Some layers were not centered: {reasons}. Leave them out with `layers`.", stacklevel=_CALLER
        )
    return sites


def obstacle_to_centering(verdict: Verdict) -> str | None:
    module = verdict.source.module
    if verdict.reason is not None:
        return f"is left out, as {verdict.reason}"
    if verdict.site.kind.radial or not isinstance(module, HyperplaneLayer):
        return f"is a {type(module).__name__}"
    if module.bias is None:
        return "has no bias"
    if not (_is_trained(module.weight) and _is_trained(module.bias)):
        return "has a frozen or computed weight or bias"
    return None if verdict.is_direct else "has its output changed before the activation"


def _is_trained(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad
