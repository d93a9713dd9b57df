"""FlashInfer's functions over `workspace_ptrs`, as calls of `allreduce_fusion`.

What FlashInfer hands out as tables of pointers are handles of a workspace here.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mnnvl_memory import CommBackend, formats
from mnnvl_memory.devices import DeviceLike
from mnnvl_memory.operators import owner_of

from .._ops.all_reduce import allreduce_fusion
from .._ops.patterns import AllReduceFusionPattern
from .._workspace import AllReduceFusionWorkspace
from .workspaces import TRTLLMAllReduceFusionWorkspace


def compute_fp4_swizzled_layout_sf_size(total_row: int, total_column: int) -> int:
    """The bytes of `total_row` × `total_column` scales in the `SWIZZLED_128x4` layout."""
    return formats.scale_count(total_row, total_column, formats.ScaleLayout.SWIZZLED_128x4)


def trtllm_create_ipc_workspace_for_all_reduce_fusion(
    tp_rank: int,
    tp_size: int,
    max_token_num: int,
    hidden_dim: int,
    use_fp32_lamport: bool = False,
    group: dist.ProcessGroup | None = None,
    create_metadata: bool = False,
    comm_backend: CommBackend | None = None,
    use_symm_dev_mem: bool = False,
    *,
    device: DeviceLike = None,
    timeout_sec: float | None = None,
) -> tuple[Any, ...]:
    """A `TRTLLMAllReduceFusionWorkspace`, where FlashInfer has IPC handles, and `workspace_ptrs`.

    Collective. With `create_metadata` the workspace's metadata comes last, and with
    `use_symm_dev_mem` too an empty list comes before it: the workspace owns its memory.
    """
    if use_symm_dev_mem and not create_metadata:
        raise ValueError("use_symm_dev_mem needs create_metadata=True")
    shape = (max_token_num, hidden_dim, torch.float32 if use_fp32_lamport else torch.float16)
    workspace = TRTLLMAllReduceFusionWorkspace(
        tp_size, tp_rank, *shape, comm_backend, group, device=device, timeout_sec=timeout_sec
    )
    handles = (workspace, workspace.workspace_tensor)
    if not create_metadata:
        return handles
    return (
        (*handles, [], workspace.metadata) if use_symm_dev_mem else (*handles, workspace.metadata)
    )


def trtllm_destroy_ipc_workspace_for_all_reduce_fusion(
    workspace: AllReduceFusionWorkspace, group: dist.ProcessGroup | None = None
) -> None:
    """Destroy the first result of `trtllm_create_ipc_workspace_for_all_reduce_fusion`. Local."""
    if not isinstance(workspace, AllReduceFusionWorkspace):
        raise TypeError(f"workspace must be what creation returned first, not {type(workspace)}")
    workspace.destroy()


def trtllm_allreduce_fusion(
    allreduce_in: Tensor,
    world_size: int,
    world_rank: int,
    token_num: int,
    hidden_dim: int,
    workspace_ptrs: Tensor,
    launch_with_pdl: bool,
    trigger_completion_at_end: bool,
    fp32_acc: bool,
    pattern_code: int,
    use_oneshot: bool | None,
    allreduce_out: Tensor | None,
    residual_in: Tensor | None,
    residual_out: Tensor | None,
    norm_out: Tensor | None,
    quant_out: Tensor | None,
    scale_out: Tensor | None,
    rms_gamma: Tensor | None,
    rms_eps: float | None,
    scale_factor: Tensor | float | None,
    layout_code: int | None,
    metadata: dict[str, Any] | None = None,
    block_quant_group_size: int | None = None,
    weight_bias: float | None = None,
) -> None:
    """`allreduce_fusion` on tensors that may be flat. The workspace knows its own `metadata`."""
    allreduce_fusion(
        _as_rows("allreduce_in", allreduce_in, token_num, hidden_dim),
        _workspace_of(workspace_ptrs, world_size, world_rank),
        pattern_code,
        launch_with_pdl,
        trigger_completion_at_end,
        output=allreduce_out,
        residual_out=residual_out,
        norm_out=norm_out,
        quant_out=quant_out,
        scale_out=scale_out,
        residual_in=residual_in,
        rms_gamma=rms_gamma,
        rms_eps=1e-6 if rms_eps is None else rms_eps,
        scale_factor=scale_factor.float() if isinstance(scale_factor, Tensor) else scale_factor,
        layout_code=layout_code,
        use_oneshot=use_oneshot,
        block_quant_group_size=block_quant_group_size,
        weight_bias=weight_bias or 0.0,
    )


def trtllm_moe_allreduce_fusion(
    world_size: int,
    world_rank: int,
    token_num: int,
    hidden_dim: int,
    workspace_ptrs: Tensor,
    launch_with_pdl: bool,
    residual_in: Tensor,
    rms_gamma: Tensor,
    rms_eps: float,
    scale_factor: float,
    moe_reduction_device_num_experts: int,
    moe_reduction_scale_input: Tensor,
    moe_reduction_active_experts_token_input: Tensor,
    moe_reduction_token_input: Tensor,
    layout_code: int | None,
    moe_allreduce_out: Tensor | None,
    residual_out: Tensor | None,
    norm_out: Tensor | None,
    quant_out: Tensor | None,
    scale_out: Tensor | None,
    weight_bias: float | None = None,
    *,
    backend: str = "trtllm",
) -> None:
    """`kMoEReductionARResidualRMSNorm` on tensors that may be flat."""
    allreduce_fusion(
        _as_rows("moe_reduction_token_input", moe_reduction_token_input, token_num, hidden_dim),
        _workspace_of(workspace_ptrs, world_size, world_rank),
        AllReduceFusionPattern.kMoEReductionARResidualRMSNorm,
        launch_with_pdl,
        output=moe_allreduce_out,
        residual_out=residual_out,
        norm_out=norm_out,
        quant_out=quant_out,
        scale_out=scale_out,
        residual_in=residual_in,
        rms_gamma=rms_gamma,
        rms_eps=rms_eps,
        scale_factor=scale_factor,
        layout_code=layout_code,
        moe_reduction_device_num_experts=moe_reduction_device_num_experts,
        moe_reduction_scale_input=moe_reduction_scale_input,
        moe_reduction_active_experts_token_input=moe_reduction_active_experts_token_input,
        moe_reduction_token_input=moe_reduction_token_input,
        weight_bias=weight_bias or 0.0,
        moe_finalize_backend=backend,
    )


def trtllm_moe_finalize_allreduce_fusion(
    allreduce_in: Tensor,
    residual_in: Tensor,
    norm_weight: Tensor,
    expanded_idx_to_permuted_idx: Tensor,
    norm_out: Tensor | None,
    residual_out: Tensor | None,
    quant_out: Tensor | None,
    scale_out: Tensor | None,
    workspace_ptrs: Tensor,
    launch_with_pdl: bool,
    world_rank: int,
    world_size: int,
    eps: float,
    shared_expert_output: Tensor | None,
    expert_scale_factor: Tensor | None,
    routed_scaling_factor: float | None,
    weight_bias: float | None = None,
    *,
    backend: str = "trtllm",
) -> None:
    """`kMoEFinalizeARResidualRMSNorm`. A `quant_out` gets NVFP4 with a global scale of 1."""
    allreduce_fusion(
        allreduce_in,
        _workspace_of(workspace_ptrs, world_size, world_rank),
        AllReduceFusionPattern.kMoEFinalizeARResidualRMSNorm,
        launch_with_pdl,
        residual_out=residual_out,
        norm_out=norm_out,
        quant_out=quant_out,
        scale_out=scale_out,
        residual_in=residual_in,
        rms_gamma=norm_weight,
        rms_eps=eps,
        expanded_idx_to_permuted_idx=expanded_idx_to_permuted_idx,
        expert_scale_factor=expert_scale_factor,
        shared_expert_output=shared_expert_output,
        weight_bias=weight_bias or 0.0,
        moe_finalize_backend=backend,
        routed_scaling_factor=1.0 if routed_scaling_factor is None else routed_scaling_factor,
    )


def _as_rows(name: str, tensor: Tensor, tokens: int, hidden: int) -> Tensor:
    if tensor.numel() != tokens * hidden or not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be contiguous and hold {tokens} × {hidden} values, but has shape "
            f"{tuple(tensor.shape)} and strides {tensor.stride()}"
        )
    return tensor.view(tokens, hidden)


def _workspace_of(handle: Tensor, world_size: int, rank: int) -> AllReduceFusionWorkspace:
    is_handle = isinstance(handle, Tensor) and handle.is_cpu and handle.shape == (1,)
    workspace = owner_of(handle) if is_handle else None
    if not isinstance(workspace, AllReduceFusionWorkspace):
        raise TypeError("workspace_ptrs must be the workspace_tensor of one of our workspaces")
    if (rank, world_size) != (workspace.rank, workspace.world_size):
        raise ValueError(
            f"this is rank {workspace.rank} of {workspace.world_size} in the workspace, not rank "
            f"{rank} of {world_size}"
        )
    return workspace
