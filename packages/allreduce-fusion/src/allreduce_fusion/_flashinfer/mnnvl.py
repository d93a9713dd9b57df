"""FlashInfer's `trtllm_mnnvl_*` functions, as calls of `allreduce_fusion`."""

from __future__ import annotations

import torch
from torch import Tensor

from mnnvl_memory import MPIBackend

from .._ops.all_reduce import allreduce_fusion
from .._ops.patterns import (
    QUANTIZER_OF_PATTERN,
    AllReduceFusionPattern,
    MNNVLAllreduceFusionStrategy,
    MNNVLQuantType,
    QuantizationSFLayout,
    as_use_oneshot,
    last_output,
)
from .._ops.quantized import empty_scales
from .._workspace import AllReduceFusionWorkspace

_P = AllReduceFusionPattern
_PATTERN_OF_QUANT_TYPE = {
    MNNVLQuantType.FP8: _P.kARResidualRMSNormFP8Quant,
    MNNVLQuantType.NVFP4: _P.kARResidualRMSNormFP4Quant,
    MNNVLQuantType.DYNAMIC_FP8: _P.kARResidualRMSNormDynamicFP8Quant,
    MNNVLQuantType.MXFP8: _P.kARResidualRMSNormMXFP8Quant,
    MNNVLQuantType.PER_TOKEN_GROUP_FP8_PACKED: _P.kARResidualRMSNormPerTokenGroupFP8PackedQuant,
}


def mpi_barrier() -> None:
    """Return once every MPI rank has called."""
    MPIBackend().barrier()


def trtllm_mnnvl_allreduce(
    input: Tensor,
    workspace: AllReduceFusionWorkspace,
    launch_with_pdl: bool,
    output: Tensor | None = None,
    strategy: MNNVLAllreduceFusionStrategy = MNNVLAllreduceFusionStrategy.AUTO,
) -> Tensor:
    """`kAllReduce`."""
    one_shot = as_use_oneshot(strategy)
    return allreduce_fusion(
        input, workspace, _P.kAllReduce, launch_with_pdl, output=output, use_oneshot=one_shot
    )


def trtllm_mnnvl_fused_allreduce_add_rmsnorm(
    input: Tensor,
    residual_in: Tensor,
    gamma: Tensor,
    workspace: AllReduceFusionWorkspace,
    epsilon: float | None = None,
    output: Tensor | None = None,
    residual_out: Tensor | None = None,
    launch_with_pdl: bool = False,
    strategy: MNNVLAllreduceFusionStrategy = MNNVLAllreduceFusionStrategy.AUTO,
    weight_bias: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`kARResidualRMSNorm`, returning (norm, residual). `epsilon` defaults to the dtype's."""
    residual_out = torch.empty_like(input) if residual_out is None else residual_out
    normed = allreduce_fusion(
        input,
        workspace,
        _P.kARResidualRMSNorm,
        launch_with_pdl,
        residual_out=residual_out,
        norm_out=output,
        residual_in=residual_in,
        rms_gamma=gamma,
        rms_eps=torch.finfo(input.dtype).eps if epsilon is None else epsilon,
        use_oneshot=as_use_oneshot(strategy),
        weight_bias=weight_bias,
    )
    return normed, residual_out


def trtllm_mnnvl_fused_allreduce_add_rmsnorm_quant(
    input: Tensor,
    residual_in: Tensor,
    gamma: Tensor,
    workspace: AllReduceFusionWorkspace,
    epsilon: float | None = None,
    output: Tensor | None = None,
    residual_out: Tensor | None = None,
    quant_out: Tensor | None = None,
    scale_out: Tensor | None = None,
    output_scale: Tensor | float | None = None,
    layout_code: int = QuantizationSFLayout.SWIZZLED_128x4,
    quant_type: int = MNNVLQuantType.NONE,
    launch_with_pdl: bool = False,
    strategy: MNNVLAllreduceFusionStrategy = MNNVLAllreduceFusionStrategy.AUTO,
    weight_bias: float = 0.0,
    block_quant_group_size: int | None = None,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:
    """The pattern of `quant_type`, returning (`quant_out`, `scale_out`, `residual_out`, `output`).

    The first three are allocated if they are not given; static FP8 has no scales. The norm is
    written only to a given `output`.
    """
    if quant_type not in _PATTERN_OF_QUANT_TYPE:
        raise ValueError(f"quant_type must be an MNNVLQuantType but NONE, not {quant_type!r}")
    pattern = _PATTERN_OF_QUANT_TYPE[quant_type]
    if scale_out is None or quant_type == MNNVLQuantType.FP8:
        quantizer = QUANTIZER_OF_PATTERN[pattern]
        scale_out = empty_scales(input, quantizer, layout_code, block_quant_group_size)
    if quant_out is None:
        _, shape, dtype = last_output({"pattern": pattern, "input": input})
        quant_out = input.new_empty(shape, dtype=dtype)
    residual_out = torch.empty_like(input) if residual_out is None else residual_out
    if isinstance(output_scale, Tensor):
        output_scale = output_scale.to(input.device, torch.float32)
    allreduce_fusion(
        input,
        workspace,
        pattern,
        launch_with_pdl,
        residual_out=residual_out,
        norm_out=output,
        quant_out=quant_out,
        scale_out=scale_out,
        residual_in=residual_in,
        rms_gamma=gamma,
        rms_eps=torch.finfo(input.dtype).eps if epsilon is None else epsilon,
        scale_factor=output_scale,
        layout_code=layout_code,
        use_oneshot=as_use_oneshot(strategy),
        block_quant_group_size=block_quant_group_size,
        weight_bias=weight_bias,
    )
    return quant_out, scale_out, residual_out, output
