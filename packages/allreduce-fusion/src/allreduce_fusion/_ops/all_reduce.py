"""`allreduce_fusion`, the all-reduce with any of its fusions."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mnnvl_memory import nvtx

from .._workspace import AllReduceFusionWorkspace
from .call import ALL_REDUCE, Call
from .patterns import AllReduceFusionPattern, read_use_oneshot
from .planned import run_planned
from .tracing import trace

_PLAIN = AllReduceFusionPattern.kAllReduce


@nvtx.annotate
def allreduce_fusion(
    input: Tensor,
    workspace: AllReduceFusionWorkspace,
    pattern: int,
    launch_with_pdl: bool = False,
    trigger_completion_at_end: bool = True,
    output: Tensor | None = None,
    residual_out: Tensor | None = None,
    norm_out: Tensor | None = None,
    quant_out: Tensor | None = None,
    scale_out: Tensor | None = None,
    residual_in: Tensor | None = None,
    rms_gamma: Tensor | None = None,
    rms_eps: float = 1e-6,
    scale_factor: Tensor | float | None = None,
    layout_code: int | None = None,
    use_oneshot: bool | None = None,
    fp32_acc: bool = False,
    moe_reduction_device_num_experts: int | None = None,
    moe_reduction_scale_input: Tensor | None = None,
    moe_reduction_active_experts_token_input: Tensor | None = None,
    moe_reduction_token_input: Tensor | None = None,
    expanded_idx_to_permuted_idx: Tensor | None = None,
    expert_scale_factor: Tensor | None = None,
    shared_expert_output: Tensor | None = None,
    block_quant_group_size: int | None = None,
    weight_bias: float = 0.0,
    *,
    moe_finalize_backend: str = "trtllm",
    routed_scaling_factor: float = 1.0,
) -> Tensor:
    """Sum `[..., hidden]` rows over all ranks and apply `pattern`, in one kernel. Collective.

    With T the dtype of `input`:

        output       = T(Σ inputs)
        residual_out = T(output + residual_in)
        norm_out     = T(residual_out / sqrt(mean(residual_out²) + rms_eps)
                         · (rms_gamma + weight_bias))
        quant_out, scale_out = the pattern's quantisation of norm_out

    Each of the pattern's outputs that is given is written. Its last one is returned, and is
    allocated if it is not given. Tensors that it has no use for are ignored. `output`,
    `residual_out` and `norm_out` may each be `input` or `residual_in`.
    Sums are FP32 whatever `fp32_acc` says. docs/all-reduce.md describes each pattern.

    `kAllReduce` is differentiable. The loss is the sum of all ranks' losses, so the gradient of
    `input` is the all-reduce of the result's. `backward()` through another pattern raises.
    """
    number = None
    if scale_factor is not None and not isinstance(scale_factor, Tensor):
        number, scale_factor = float(scale_factor), None
    tensors: list[Any] = [  # As in ALL_REDUCE.
        input,
        output,
        residual_out,
        norm_out,
        quant_out,
        scale_out,
        residual_in,
        rms_gamma,
        scale_factor,
        moe_reduction_scale_input,
        moe_reduction_active_experts_token_input,
        moe_reduction_token_input,
        expanded_idx_to_permuted_idx,
        expert_scale_factor,
        shared_expert_output,
    ]
    if use_oneshot is not None and type(use_oneshot) is not bool:
        use_oneshot = read_use_oneshot(use_oneshot)
    options: list[Any] = [  # Numbers are copied: a caller's may be mutable.
        pattern,
        bool(launch_with_pdl),
        bool(trigger_completion_at_end),
        0.0 if pattern == _PLAIN else float(rms_eps),
        layout_code,
        use_oneshot,
        moe_reduction_device_num_experts,
        block_quant_group_size,
        0.0 if pattern == _PLAIN else float(weight_bias),
        moe_finalize_backend,
        float(routed_scaling_factor),
    ]
    if is_dynamo_compiling():
        return trace(workspace, ALL_REDUCE.by_name(tensors, options, number))
    return run_planned(Call, ALL_REDUCE, workspace, tensors, options, number)
