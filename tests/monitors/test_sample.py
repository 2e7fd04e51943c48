import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ebr_lightning.monitors.sample import SAMPLE_ROWS, sampled_rows


class Results(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.tensors += [result] if isinstance(result, torch.Tensor) and not function.is_view else []
        return result


@pytest.mark.parametrize("shape", [(1, 5), (300, 5), (3, 5, 7), (8, 20, 9, 9)], ids=str)
@pytest.mark.parametrize("kept", [None, 0.8, 0])
def test_rows_are_spread_evenly_with_no_whole_copy_and_no_float64(shape, kept):
    """Apple's MPS has no float64."""
    x = torch.randn(shape)
    mask = None if kept is None else torch.rand(x[:, 0].shape) < kept
    rows = x.movedim(1, -1).flatten(0, -2) if mask is None else x.movedim(1, -1)[mask]
    count = min(len(rows), SAMPLE_ROWS)
    with Results() as results:
        sample = sampled_rows(x, 1, mask)
    assert torch.equal(sample, rows[[at * (len(rows) - 1) // max(count - 1, 1) for at in range(count)]])
    assert all(each.dtype != torch.float64 for each in results.tensors)
    assert all(each.numel() <= sample.numel() for each in results.tensors if each.is_floating_point())
