"""`allreduce_fusion` under `torch.compile`.

The function hands over to `trace`, which puts an operator in the graph. When the graph runs, the
operator calls the same function, with all its checks. An operator may not return one of its
arguments, so `trace` allocates the result and the operator only writes.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mnnvl_memory.operators import TOKEN, define, detached, owner_of, split_scale

from .._round.abi import Quantizer
from .._workspace import AllReduceFusionWorkspace
from . import all_reduce as _fusion
from .patterns import FINALIZE_PATTERNS, QUANTIZER_OF_PATTERN, AllReduceFusionPattern


def trace(
    input: Tensor,
    workspace: AllReduceFusionWorkspace,
    pattern: int,
    outputs: Sequence[Tensor | None],
    operands: Sequence[Tensor | None],
    scale_factor: Tensor | float | None,
    settings: Sequence[object],
) -> Tensor:
    """`outputs`, `operands` and `settings` are in the order of the operator's parameters."""
    output, residual_out, norm_out, quant_out, scale_out = outputs
    indices = operands[5]
    is_finalize = pattern in FINALIZE_PATTERNS and indices is not None
    tokens, hidden = (indices if is_finalize else input).shape[0], input.shape[-1]  # type: ignore[union-attr]
    quantizer = QUANTIZER_OF_PATTERN.get(pattern)
    if pattern == AllReduceFusionPattern.kAllReduce:
        result = output = input.new_empty(tokens, hidden) if output is None else output
    elif quantizer is None:
        result = norm_out = input.new_empty(tokens, hidden) if norm_out is None else norm_out
        if quant_out is not None and outputs[2] is None:  # An MoE pattern, asked for NVFP4.
            result, norm_out = quant_out, None
    else:
        if quant_out is None and quantizer == Quantizer.NVFP4:
            quant_out = input.new_empty(tokens, hidden // 2, dtype=torch.uint8)
        elif quant_out is None:
            quant_out = input.new_empty(tokens, hidden, dtype=torch.float8_e4m3fn)
        result = quant_out
        if norm_out is not None and _fusion._returns_norm_out(workspace, pattern):
            result = norm_out
    torch.ops.allreduce_fusion.allreduce_fusion(
        input.detach(),
        pattern,
        *(output, residual_out, norm_out, quant_out, scale_out),
        *[detached(operand) for operand in operands],
        *split_scale(scale_factor),
        *settings,
        workspace._handle,
        TOKEN,
    )
    return result


@define(
    "allreduce_fusion::allreduce_fusion",
    mutates=("output", "residual_out", "norm_out", "quant_out", "scale_out"),
)
def allreduce_fusion(
    input: Tensor,
    pattern: int,
    output: Tensor | None,
    residual_out: Tensor | None,
    norm_out: Tensor | None,
    quant_out: Tensor | None,
    scale_out: Tensor | None,
    residual_in: Tensor | None,
    rms_gamma: Tensor | None,
    reduction_scales: Tensor | None,
    reduction_rows: Tensor | None,
    reduction_shared: Tensor | None,
    finalize_indices: Tensor | None,
    finalize_weights: Tensor | None,
    finalize_shared: Tensor | None,
    scale_tensor: Tensor | None,
    scale: float | None,
    launch_with_pdl: bool,
    trigger_completion_at_end: bool,
    rms_eps: float,
    layout_code: int | None,
    use_oneshot: bool | None,
    reduction_experts: int | None,
    block_quant_group_size: int | None,
    weight_bias: float,
    moe_finalize_backend: str,
    routed_scaling_factor: float,
    handle: Tensor,
    token: Tensor,
) -> None:
    _fusion.allreduce_fusion(
        input,
        owner_of(handle),
        pattern,
        launch_with_pdl=launch_with_pdl,
        trigger_completion_at_end=trigger_completion_at_end,
        output=output,
        residual_out=residual_out,
        norm_out=norm_out,
        quant_out=quant_out,
        scale_out=scale_out,
        residual_in=residual_in,
        rms_gamma=rms_gamma,
        rms_eps=rms_eps,
        scale_factor=scale if scale_tensor is None else scale_tensor,
        layout_code=layout_code,
        use_oneshot=use_oneshot,
        moe_reduction_device_num_experts=reduction_experts,
        moe_reduction_scale_input=reduction_scales,
        moe_reduction_active_experts_token_input=reduction_rows,
        moe_reduction_token_input=reduction_shared,
        expanded_idx_to_permuted_idx=finalize_indices,
        expert_scale_factor=finalize_weights,
        shared_expert_output=finalize_shared,
        block_quant_group_size=block_quant_group_size,
        weight_bias=weight_bias,
        moe_finalize_backend=moe_finalize_backend,
        routed_scaling_factor=routed_scaling_factor,
    )
