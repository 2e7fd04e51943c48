import pytest
import torch

from ebr_lightning.fisher.likelihoods import LIKELIHOODS
from tests.fisher.reference import output_fisher


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("scale", [1, 10, 1000])
def test_columns_are_a_root_of_the_output_fisher(likelihood, scale):
    outputs = scale * torch.randn(1, 2, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    root = torch.stack([column.flatten() for column in LIKELIHOODS[likelihood](outputs).columns()])
    torch.testing.assert_close(root.T @ root, output_fisher(outputs, likelihood), rtol=1e-9, atol=1e-14)
