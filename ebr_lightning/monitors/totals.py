"""Adds up what a `Probe` sees of each layer, over batches and ranks, and turns it into `LayerHealth`."""

import json
import math
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ebr_lightning.centering.sites import obstacle_to_centering
from ebr_lightning.metrics import neurons
from ebr_lightning.metrics.base import AdditiveMetric
from ebr_lightning.monitors.layer import LayerHealth
from ebr_lightning.monitors.sample import SAMPLE_ROWS, SAMPLED, Sample, describe
from ebr_lightning.tracing import Verdict


class Seen(NamedTuple):
    """Of one tensor: its `neuron_statistics`, and some rows if those were wanted."""

    sums: Tensor
    sample: Sample | None


class _Layer(NamedTuple):
    """As JSON, this keys a layer's sums. It is all that a rank learns of a layer that it did not run."""

    name: str
    activation: str
    bounded: bool
    radial: bool
    can_center: bool


class Totals:
    """Sums cover every row. Each rank describes its own sample of them, and their values are averaged."""

    def __init__(self, threshold_fraction: float, sync_ranks: bool) -> None:
        self._threshold_fraction = threshold_fraction
        self._sums = _Sums(sync_on_compute=sync_ranks)
        self._keys: dict[tuple[str, str], str] = {}
        self._samples: dict[str, tuple[list[float], list[tuple[Sample, Sample]]]] = {}
        """For each layer whose sample is not full yet: what is known of its weights, and the sample."""
        self._described: set[str] = set()

    @property
    def wants_rows(self) -> bool:
        return bool(self._samples) or not self._described

    def add_layers(self, calls: list[tuple[Verdict, Seen, Seen]]) -> None:
        """Takes what was seen of the input and the output of each activation of one pass."""
        terms: dict[str, Tensor] = {}
        for verdict, before, after in calls:
            key, sums = self._key(verdict), torch.stack([before.sums, after.sums])
            if (width := terms.get(key, self._sums.sums.get(key, sums)).shape[-1]) != verdict.site.width:
                raise verdict.changed_width(width)
            terms[key] = terms[key] + sums if key in terms else sums
            if key in self._described:
                continue
            if key not in self._samples:
                self._samples[key] = _describe_weights(verdict), []
            if before.sample and after.sample and len(before.sample.rows):
                self._samples[key][1].append((before.sample, after.sample))
        self._sums.update(terms)
        self._describe(least_rows=SAMPLE_ROWS)

    def add_mean(self, name: str, values: list[float]) -> None:
        """`take` gives the mean of all the values under this name."""
        self._sums.update({f"mean {name}": torch.tensor([1, *values], dtype=torch.float64, device="cpu")})

    def take(self) -> tuple[list[LayerHealth], dict[str, list[float]]]:
        """The layers and the means. This uses them up. With `sync_ranks`, every rank must call it."""
        self._describe(least_rows=1)
        self._samples, self._described = {}, set()
        self._sums.update({})
        sums = self._sums.compute()
        self._sums.reset()
        means = {}
        for key in [key for key in sums if key.startswith("mean ")]:
            count, *values = sums.pop(key).tolist()
            means[key.removeprefix("mean ")] = [value / count for value in values]
        return self._summarize(sums, means), means

    def _key(self, verdict: Verdict) -> str:
        name, kind = verdict.name, verdict.site.kind
        if (name, kind.name) not in self._keys:
            can_center = name == verdict.source.name and not obstacle_to_centering(verdict)
            layer = _Layer(name, kind.name, kind.bounded, kind.radial, can_center)
            self._keys[name, kind.name] = json.dumps(layer)
        return self._keys[name, kind.name]

    def _describe(self, least_rows: int) -> None:
        for key, (weights, samples) in list(self._samples.items()):
            if sum(len(before.rows) for before, _ in samples) >= least_rows:
                self.add_mean(key, [*describe(samples), *weights])
                self._described.add(key)
                del self._samples[key]

    def _summarize(self, sums: dict[str, Tensor], means: dict[str, list[float]]) -> list[LayerHealth]:
        """Layers that are alike go through the formulas together, so that depth costs little."""
        described = {key: _Layer(*json.loads(key)) for key in sums}
        uses = Counter(layer.name for layer in described.values())
        groups: dict[tuple, list[str]] = {}
        for key, layer in described.items():
            groups.setdefault((sums[key].shape[-1], layer.bounded, layer.radial), []).append(key)
        found = {}
        for (width, bounded, radial), keys in groups.items():
            inputs, outputs = torch.stack([sums[key].cpu() for key in keys], 2)
            evidence = neurons.evidence(inputs, radial)
            per_neuron = {
                "one_sided": None if radial else neurons.one_sided(inputs),
                "dead": neurons.dead(outputs),
                "dormant": neurons.dormant(outputs, neurons.DORMANCY_THRESHOLD),
                "saturated": neurons.saturation(inputs) if bounded and not radial else None,
                "under_threshold": neurons.under(evidence, self._threshold_fraction),
                "evidence": evidence,
                "silent": None if bounded else (outputs[0] == 0).double(),
            }
            columns = {
                field: [None] * len(keys) if each is None else each.mean(1).tolist()
                for field, each in per_neuron.items()
            }
            quantiles = evidence.quantile(evidence.new_tensor([0.1, 0.5, 0.9]), 1).T.tolist()
            columns["evidence_quantiles"] = list(map(tuple, quantiles))
            for at, (key, rows) in enumerate(zip(keys, inputs[2, :, 0].tolist(), strict=True)):
                name, activation, *_, can_center = described[key]
                name = name if uses[name] == 1 else f"{name} ({activation})"
                fields: dict[str, Any] = {field: column[at] for field, column in columns.items()}
                if key in means:
                    *sampled, fan_in, gain, bias = means.pop(key)
                    fields.update(zip(SAMPLED, sampled, strict=True))
                    of_weights = {"inputs": fan_in, "gain": gain, "bias": bias}
                    fields |= {field: value for field, value in of_weights.items() if not math.isnan(value)}
                if rows:  # Otherwise all were masked.
                    found[key] = LayerHealth(
                        name, activation, width, int(rows), can_center=can_center, **fields
                    )
        return [found[key] for key in sums if key in found]


class _Sums(AdditiveMetric):
    def update(self, terms: dict[str, Tensor]) -> None:
        self.accumulate(terms)

    def compute(self) -> dict[str, Tensor]:
        return dict(self.sums)


def _describe_weights(verdict: Verdict) -> list[float]:
    """The `inputs`, `gain` and `bias` of `LayerHealth`, with NaN for None, and infinity for a NaN weight."""
    module, width = verdict.source.module, verdict.site.width
    # A sharded or computed weight is of another type.
    own = {name: each for name, each in module.named_parameters(recurse=False) if type(each) is nn.Parameter}
    is_matrix = "weight" in own and own["weight"].ndim > 1 and not isinstance(module, nn.Embedding)
    if not is_matrix or verdict.name != verdict.source.name:
        return [math.nan] * 3

    def per_neuron(values: Tensor) -> float:
        length = torch.linalg.vector_norm(values.detach().float()).item()
        return math.inf if math.isnan(length) else length / math.sqrt(width)

    bias = per_neuron(own["bias"]) if "bias" in own else math.nan
    return [own["weight"].numel() / width, per_neuron(own["weight"]), bias]
