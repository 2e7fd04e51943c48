"""Kernels and autograd operations for evidence-based regularization. Triton is imported on first use."""

from ebr_kernels.inplace import activate_in_place_with_sums
from ebr_kernels.ops import activate_with_sums, penalty_from_sums, rule_table, signed_sums
from ebr_kernels.spec import EVIDENCE_KINDS, Activation, Backend, Mode, Rule, Rules, Squash

__all__ = [
    "EVIDENCE_KINDS",
    "Activation",
    "Backend",
    "Mode",
    "Rule",
    "Rules",
    "Squash",
    "activate_in_place_with_sums",
    "activate_with_sums",
    "penalty_from_sums",
    "rule_table",
    "signed_sums",
]
