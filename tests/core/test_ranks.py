"""The sums themselves are tested on two processes, through the metrics and the K-FAC penalty."""

import pytest
import torch

from ebr_lightning._core import ranks


@pytest.mark.parametrize(
    ("backends", "in_use", "own", "expected"),
    [
        ("cuda:nccl", ["cuda"], [], "cuda"),
        ("cuda:nccl", ["cpu"], ["cpu"], "cuda"),
        ("cuda:nccl", ["cpu", "cuda"], ["cpu", "cuda:1"], "cuda:1"),
        ("cpu:gloo,cuda:nccl", ["cuda"], [], "cuda"),
        ("cpu:gloo,cuda:gloo", ["mps"], ["mps"], "cpu"),
    ],
)
def test_every_rank_reduces_on_a_device_that_the_group_accepts(backends, in_use, own, expected, monkeypatch):
    monkeypatch.setattr(ranks.dist, "get_backend_config", lambda group: backends)
    assert ranks._reduction_device(in_use, list(map(torch.device, own)), None) == torch.device(expected)
