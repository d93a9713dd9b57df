"""The operator that `tracing` puts in a graph. It calls the function, with all its checks."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from mnnvl_memory.operators import define, join_scale, owner_of

from . import all_reduce
from .tracing import OUTPUTS


@define("allreduce_fusion::allreduce_fusion", mutates=OUTPUTS)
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
    moe_reduction_scale_input: Tensor | None,
    moe_reduction_active_experts_token_input: Tensor | None,
    moe_reduction_token_input: Tensor | None,
    expanded_idx_to_permuted_idx: Tensor | None,
    expert_scale_factor: Tensor | None,
    shared_expert_output: Tensor | None,
    scale_tensor: Tensor | None,
    scale_factor: float | None,
    launch_with_pdl: bool,
    trigger_completion_at_end: bool,
    rms_eps: float,
    layout_code: int | None,
    use_oneshot: bool | None,
    moe_reduction_device_num_experts: int | None,
    block_quant_group_size: int | None,
    weight_bias: float,
    moe_finalize_backend: str,
    routed_scaling_factor: float,
    handle: Tensor,
    token: Tensor,
) -> None:
    call: dict[str, Any] = dict(locals(), scale_factor=join_scale(scale_tensor, scale_factor))
    del call["scale_tensor"], call["handle"], call["token"]
    all_reduce.allreduce_fusion(workspace=owner_of(handle), **call)
