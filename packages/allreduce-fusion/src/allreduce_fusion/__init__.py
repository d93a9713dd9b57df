"""Tensor-parallel collectives with fused epilogues.

A token's result has the same bits on every rank, in any batch and with any strategy.
"""

from ._ops import operator as _operator  # noqa: F401  (It registers itself with torch.)
from ._ops.all_gather import (
    AllGatherDualNormWorkspace,
    AllGatherNormQuantWorkspace,
    LLAllGatherDualNormTuning,
    all_gather_gated_residual_next_rmsnorm,
    all_gather_rmsnorm_fp4_quantize,
    supports_all_gather_gated_residual_next_rmsnorm,
    supports_all_gather_rmsnorm_fp4_quantize,
)
from ._ops.all_reduce import allreduce_fusion, trtllm_mnnvl_fused_allreduce_add_rmsnorm
from ._ops.moe_finalize import (
    MoEFinalizeAllReduceWorkspace,
    moe_finalize_rmsnorm_allreduce,
    supports_moe_finalize_rmsnorm_allreduce,
)
from ._ops.patterns import (
    AllReduceFusionPattern,
    MNNVLAllreduceFusionStrategy,
    QuantizationSFLayout,
)
from ._workspace import AllReduceFusionWorkspace, create_allreduce_fusion_workspace

__all__ = [
    "AllGatherDualNormWorkspace",
    "AllGatherNormQuantWorkspace",
    "AllReduceFusionPattern",
    "AllReduceFusionWorkspace",
    "LLAllGatherDualNormTuning",
    "MNNVLAllreduceFusionStrategy",
    "MoEFinalizeAllReduceWorkspace",
    "QuantizationSFLayout",
    "all_gather_gated_residual_next_rmsnorm",
    "all_gather_rmsnorm_fp4_quantize",
    "allreduce_fusion",
    "create_allreduce_fusion_workspace",
    "moe_finalize_rmsnorm_allreduce",
    "supports_all_gather_gated_residual_next_rmsnorm",
    "supports_all_gather_rmsnorm_fp4_quantize",
    "supports_moe_finalize_rmsnorm_allreduce",
    "trtllm_mnnvl_fused_allreduce_add_rmsnorm",
]
