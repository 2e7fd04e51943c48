"""Kernels and autograd operations for evidence-based regularization. A compiler is imported on first use."""

from ebr_kernels.backends import backend_name, worth_fusing
from ebr_kernels.inplace import activate_in_place_with_sums
from ebr_kernels.ops import activate_with_sums, signed_sums
from ebr_kernels.penalty import pooled_penalty
from ebr_kernels.pool import Part, Pool
from ebr_kernels.spec import EVIDENCE_KINDS, Activation, Backend, Mode, Rule, Squash
from ebr_kernels.statistics import neuron_statistics

__all__ = [
    "EVIDENCE_KINDS",
    "Activation",
    "Backend",
    "Mode",
    "Part",
    "Pool",
    "Rule",
    "Squash",
    "activate_in_place_with_sums",
    "activate_with_sums",
    "backend_name",
    "neuron_statistics",
    "pooled_penalty",
    "signed_sums",
    "worth_fusing",
]
