"""Adds up what a `Probe` sees of each layer, over batches and ranks, and turns it into a `Diagnosis`."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ebr_lightning._core.ranks import gathered, summed_over_ranks
from ebr_lightning.centering.sites import obstacle_to_centering
from ebr_lightning.metrics import neurons
from ebr_lightning.monitors.diagnosis import Diagnosis
from ebr_lightning.monitors.layer import LayerHealth
from ebr_lightning.monitors.sample import SAMPLE_ROWS, Seen, describe
from ebr_lightning.tracing import Verdict

Fields = dict[str, Any]
"""Some of the fields of a `LayerHealth`, by name."""


class _Layer(NamedTuple):
    """Identifies a layer on every rank, also on one that did not run it."""

    name: str
    activation: str
    bounded: bool
    radial: bool


class Totals:
    """One measurement in the making. The sums cover every row, and each layer's sample only the first."""

    def __init__(self) -> None:
        self.has_run = False
        """Whether the model has run, even if no layer was found in it."""
        self.unseen: dict[str, str] = {}
        """The layers that could not be measured, each with the reason."""
        self._sums: dict[_Layer, Tensor] = {}
        self._fields: dict[_Layer, Fields] = {}
        self._unfilled_samples: dict[_Layer, list[tuple[Seen, Seen]]] = {}

    @property
    def wants_rows(self) -> bool:
        return bool(self._unfilled_samples) or not self._sums

    def add(
        self, verdict: Verdict, before: Seen, after: Seen, *, reads_data: bool, follows: tuple[str, ...]
    ) -> None:
        """Takes what was seen of the input and the output of one call of an activation."""
        kind, sums = verdict.site.kind, torch.stack([before.sums, after.sums])
        layer = _Layer(verdict.name, kind.name, kind.bounded, kind.radial)
        if layer not in self._sums:
            self._sums[layer], self._unfilled_samples[layer] = sums, []
            self._fields[layer] = {"reads_data": reads_data, "follows": follows, **_describe_module(verdict)}
        elif self._sums[layer].shape == sums.shape:
            self._sums[layer] = self._sums[layer] + sums
        else:
            raise verdict.changed_width(self._sums[layer].shape[-1])
        if layer in self._unfilled_samples and before.rows is not None and len(before.rows):
            sample = self._unfilled_samples[layer]
            sample.append((before, after))
            if sum(len(each.rows) for each, _ in sample if each.rows is not None) >= SAMPLE_ROWS:
                self._fields[layer] |= describe(self._unfilled_samples.pop(layer))

    def diagnosis(self, threshold_fraction: float, loss: float | None, is_synced: bool) -> Diagnosis | None:
        """None if the model did not run. With `is_synced`, every rank must call this."""
        for layer, sample in self._unfilled_samples.items():
            self._fields[layer] |= describe(sample) if sample else {}
        own = self.has_run, self.unseen, {"loss": loss}, self._fields
        has_run, omissions, losses, fields = zip(*(gathered(own) if is_synced else [own]), strict=True)
        if not any(has_run):
            return None
        sums = summed_over_ranks(self._sums) if is_synced else self._sums
        found = dict(_describe_sums(sums, threshold_fraction))
        uses = Counter(layer.name for layer in sums)
        layers = []
        listed_as: dict[str, tuple[str, ...]] = {}  # What stands for each name in later layers' `follows`.
        for layer in sums:
            known = found[layer] | _averaged(of_rank.get(layer, {}) for of_rank in fields)
            name = layer.name
            if uses[name] > 1:
                # This name is no module's, so a finding's code must not try to start the layer afresh by it.
                name, known["can_center"], known["gain"] = f"{name} ({layer.activation})", False, None
            # Two activations of one module share its faults, so the second counts as following the first.
            sources = [layer.name] if layer.name in listed_as else known["follows"]
            known["follows"] = tuple(each for source in sources for each in listed_as.get(source, ()))
            listed_as[layer.name] = (name,) if known["rows"] else known["follows"]
            if known["rows"]:  # A layer whose rows were all masked has nothing to report.
                layers.append(LayerHealth(name, layer.activation, **known))
        unseen = {name: reason for of_rank in omissions for name, reason in of_rank.items()}
        diagnosis = Diagnosis(layers, threshold_fraction, unseen, _averaged(losses).get("loss"))
        if not sums:
            advice = (
                "Found no hidden activation to measure. Name an output activation exactly in `layers` to "
                "include it, or declare a custom one with register_activation."
            )
            raise RuntimeError("\n".join([advice, *diagnosis.omissions()]))
        return diagnosis


def _averaged(by_rank: Iterable[Fields]) -> Fields:
    """Each number's mean over the ranks that know it. Others take the least: a flag must hold on all."""
    values = defaultdict(list)
    for fields in by_rank:
        for name, value in fields.items():
            if value is not None:
                values[name].append(value)
    return {
        name: sum(each) / len(each) if isinstance(each[0], float) else min(each)
        for name, each in values.items()
    }


def _describe_sums(sums: dict[_Layer, Tensor], threshold_fraction: float) -> Iterator[tuple[_Layer, Fields]]:
    """Layers of one width and kind go through the formulas together, so that depth costs little."""
    groups = defaultdict(list)
    for layer, each in sums.items():
        groups[each.shape[-1], layer.bounded, layer.radial].append(layer)
    for (width, bounded, radial), layers in groups.items():
        inputs, outputs = torch.stack([sums[layer].cpu() for layer in layers], 2)  # [4, layers, neurons] each
        evidence = neurons.evidence(inputs, radial)
        per_neuron = {
            "one_sided": None if radial else neurons.one_sided(inputs),
            "dead": neurons.dead(outputs),
            "dormant": neurons.dormant(outputs, neurons.DORMANCY_THRESHOLD),
            "saturated": neurons.saturation(inputs) if bounded and not radial else None,
            "under_threshold": neurons.under(evidence, threshold_fraction),
            "evidence": evidence,
            "silent": None if bounded else (outputs[0] == 0).double(),
        }
        columns = {
            field: [None] * len(layers) if values is None else values.mean(1).tolist()
            for field, values in per_neuron.items()
        }
        quantiles = evidence.quantile(evidence.new_tensor([0.1, 0.5, 0.9]), 1).T.tolist()
        columns["evidence_quantiles"] = list(map(tuple, quantiles))
        columns["rows"] = inputs[2, :, 0].long().tolist()
        for at, layer in enumerate(layers):
            yield layer, {"neurons": width} | {field: column[at] for field, column in columns.items()}


def _describe_module(verdict: Verdict) -> Fields:
    """What the module that computes a layer tells of it, if the layer has that module to itself."""
    module, width = verdict.source.module, verdict.site.width
    if verdict.name != verdict.source.name:
        return {}
    fields: Fields = {"can_center": obstacle_to_centering(verdict) is None}
    # A sharded or computed weight has another type than `Parameter`, and is left alone.
    own = {name: each for name, each in module.named_parameters(recurse=False) if type(each) is nn.Parameter}
    if "weight" in own and own["weight"].ndim > 1 and not isinstance(module, nn.Embedding):
        fields["inputs"] = own["weight"].numel() / width
        fields["gain"] = _length_per_neuron(own["weight"], width)
        fields["bias"] = _length_per_neuron(own["bias"], width) if "bias" in own else None
    return fields


def _length_per_neuron(parameter: Tensor, width: int) -> float:
    """Infinite if the parameter holds a NaN, because the findings take NaN to mean "unknown"."""
    length = torch.linalg.vector_norm(parameter.detach().float()).item()
    return math.inf if math.isnan(length) else length / math.sqrt(width)
