"""Chooses the layers to center, and finds the output layers that they feed."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor, nn

from ebr_lightning.centering.learned import Writes, count_learned, predicts
from ebr_lightning.centering.limit import HyperplaneLayer
from ebr_lightning.tracing import Layers, Listener, Plan, Tracer, Verdict
from ebr_lightning.tracing.masks import mask_of, why_misplaced
from ebr_lightning.tracing.plan import NOT_LAYERS
from ebr_lightning.tracing.selection import as_selectors, matching
from ebr_lightning.tracing.tape import Weights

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
) -> tuple[dict[Any, Verdict], dict[Any, Tensor | None], list[Any]]:
    """The modules that can be centered and are new or named, with their verdicts; masks; and new heads."""
    ran: dict[Any, None] = {}
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, HyperplaneLayer):
                hooks.enter_context(module.register_forward_hook(lambda layer, *_: ran.setdefault(layer)))
        with Tracer(model, _Survey(), layers) as tracer, tracer.watching():
            outputs = run()
    plan = tracer.plan()
    sites = _possible_sites(plan)

    # A type or a function says which layers are meant, but not that the user will give up what they hold.
    names = [] if layers is None else [each for each in as_selectors(layers) if isinstance(each, str)]
    named = {tap for name in names for tap in matching(name, tracer.taps, "layers")}
    unnamed = [module for module, each in sites.items() if named.isdisjoint(each.taps)]
    trainable = [layer for layer in ran if _is_trained(layer.weight)]
    learned = trainable if predicts(outputs, targets) else trainable[: count_learned(trainable, noted)]
    if kept := [sites.pop(module).name for module in unnamed if module in learned]:
        warnings.warn(
            "The model does not look freshly initialised, so these layers keep their weights: "
            f"{', '.join(kept)}. To center some of them and discard what they hold, name them in `layers`, "
            "or pass layers='*' for all.",
            stacklevel=_CALLER - 1,
        )
    # Rescaling a tied weight would change its other owner too, such as an embedding.
    owners = Counter(each for module in model.modules() for each in module.parameters(recurse=False))
    free = [layer for layer in trainable[len(learned) :] if owners[layer.weight] == 1]
    # A layer that runs twice is centered on its first call.
    calls = [(plan.verdicts.get(call.index), call) for call in reversed(tracer.watcher.tape.calls)]
    masks = {
        each.source.module: mask_of(each, call)
        for each, call in calls
        if each and not why_misplaced(each, call)
    }
    return sites, masks, _heads(plan, sites, free)


def _heads(plan: Plan, sites: Collection[Any], candidates: list[Any]) -> list[Any]:
    """The candidates that are computed from a site, and feed no further `Linear` or convolution."""
    nearest: list[set[Any]] = []  # for each entry, the last such layers on its paths from a site
    reached, hidden = set(), set(sites)
    for step, parents in plan.entries:
        found = set[Any]().union(*(nearest[parent] for parent in parents))
        layer = step.owner.module if isinstance(step, Weights) and step.owner else None
        if isinstance(layer, HyperplaneLayer) and (found or layer in sites):
            reached.add(layer)
            hidden |= found - {layer}
            found = {layer}
        nearest.append(found)
    return [layer for layer in candidates if layer in reached - hidden]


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
