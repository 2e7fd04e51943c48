"""Peak memory of the Fisher information on pretrained models, each case in a process of its own."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import nn

from benchmarks.harness.tables import Row
from ebr_lightning.metrics import FisherInformation

RESNET, GPT2 = "microsoft/resnet-50", "distilbert/distilgpt2"
BATCHES = 2


def peaks() -> list[Row]:
    cases = [(name, structure) for name in (RESNET, GPT2) for structure in ("kfac", "diagonal", "trace")]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return [pool.submit(_measure, *case).result() for case in cases]


def _load(name: str) -> tuple[nn.Module, dict[str, Any]]:
    import transformers

    if name == RESNET:
        images = {"pixel_values": torch.randn(8, 3, 224, 224)}
        return transformers.AutoModelForImageClassification.from_pretrained(name), images
    tokens = {"input_ids": torch.randint(50_257, (4, 128))}
    return transformers.AutoModelForCausalLM.from_pretrained(name), tokens


def _measure(name: str, structure: str) -> Row:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, inputs = _load(name)
    metric = FisherInformation(structure, "mc")
    for _ in range(BATCHES):
        metric.update(model, inputs)
    trace = metric.compute()["trace"].item()
    import resource  # Windows has none, and can still run the other Fisher benchmarks

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "model": name,
        "batch": " x ".join(map(str, next(iter(inputs.values())).shape)),
        "structure": structure,
        "peak GB": round(peak / 1e9, 1),
        "trace": f"{trace:.4g}",
        "left out": len(metric.left_out),
    }
