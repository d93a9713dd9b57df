"""Tensor-parallel collectives with fused epilogues.

A token's result has the same bits on every rank, in any batch and with any strategy.
"""

from ._create import create_allreduce_fusion_workspace
from ._flashinfer.mnnvl import (
    mpi_barrier,
    trtllm_mnnvl_allreduce,
    trtllm_mnnvl_fused_allreduce_add_rmsnorm,
    trtllm_mnnvl_fused_allreduce_add_rmsnorm_quant,
)
from ._flashinfer.trtllm import (
    compute_fp4_swizzled_layout_sf_size,
    trtllm_allreduce_fusion,
    trtllm_create_ipc_workspace_for_all_reduce_fusion,
    trtllm_destroy_ipc_workspace_for_all_reduce_fusion,
    trtllm_moe_allreduce_fusion,
    trtllm_moe_finalize_allreduce_fusion,
)
from ._flashinfer.workspaces import MNNVLAllReduceFusionWorkspace, TRTLLMAllReduceFusionWorkspace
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
from ._ops.all_reduce import allreduce_fusion
from ._ops.by_token import all_gather, reduce_scatter
from ._ops.moe_finalize import (
    MoEFinalizeAllReduceWorkspace,
    moe_finalize_rmsnorm_allreduce,
    supports_moe_finalize_rmsnorm_allreduce,
)
from ._ops.patterns import (
    AllReduceFusionPattern,
    MNNVLAllreduceFusionStrategy,
    MNNVLQuantType,
    QuantizationSFLayout,
)
from ._workspace import AllReduceFusionWorkspace

__all__ = [
    "AllGatherDualNormWorkspace",
    "AllGatherNormQuantWorkspace",
    "AllReduceFusionPattern",
    "AllReduceFusionWorkspace",
    "LLAllGatherDualNormTuning",
    "MNNVLAllReduceFusionWorkspace",
    "MNNVLAllreduceFusionStrategy",
    "MNNVLQuantType",
    "MoEFinalizeAllReduceWorkspace",
    "QuantizationSFLayout",
    "TRTLLMAllReduceFusionWorkspace",
    "all_gather",
    "all_gather_gated_residual_next_rmsnorm",
    "all_gather_rmsnorm_fp4_quantize",
    "allreduce_fusion",
    "compute_fp4_swizzled_layout_sf_size",
    "create_allreduce_fusion_workspace",
    "moe_finalize_rmsnorm_allreduce",
    "mpi_barrier",
    "reduce_scatter",
    "supports_all_gather_gated_residual_next_rmsnorm",
    "supports_all_gather_rmsnorm_fp4_quantize",
    "supports_moe_finalize_rmsnorm_allreduce",
    "trtllm_allreduce_fusion",
    "trtllm_create_ipc_workspace_for_all_reduce_fusion",
    "trtllm_destroy_ipc_workspace_for_all_reduce_fusion",
    "trtllm_mnnvl_allreduce",
    "trtllm_mnnvl_fused_allreduce_add_rmsnorm",
    "trtllm_mnnvl_fused_allreduce_add_rmsnorm_quant",
    "trtllm_moe_allreduce_fusion",
    "trtllm_moe_finalize_allreduce_fusion",
]
