"""The operators that `tracing` puts in a graph. Each calls its function, with all its checks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mnnvl_memory.formats import NVFP4_BLOCK_SIZE
from mnnvl_memory.operators import define, join_scale, owner_of

from . import all_gather, all_reduce, by_token
from .moe_finalize import moe_finalize_rmsnorm_allreduce
from .planned import OUTPUTS


def _as_keywords(operands: dict[str, Any]) -> dict[str, Any]:
    """An operator's arguments, as its function takes them."""
    call = dict(operands)
    call["workspace"] = owner_of(call.pop("handle"))
    if "scale_tensor" in call:
        call["scale_factor"] = join_scale(call.pop("scale_tensor"), call["scale_factor"])
    del call["token"]
    return call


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
    all_reduce.allreduce_fusion(**_as_keywords(locals()))


@define("allreduce_fusion::reduce_scatter", mutates=OUTPUTS)
def reduce_scatter(
    input: Tensor,
    pattern: int,
    output: Tensor | None,
    residual_out: Tensor | None,
    norm_out: Tensor | None,
    quant_out: Tensor | None,
    scale_out: Tensor | None,
    residual_in: Tensor | None,
    rms_gamma: Tensor | None,
    scale_tensor: Tensor | None,
    scale_factor: float | None,
    rms_eps: float,
    weight_bias: float,
    layout_code: int,
    block_quant_group_size: int | None,
    launch_with_pdl: bool,
    trigger_completion_at_end: bool,
    handle: Tensor,
    token: Tensor,
) -> None:
    by_token.reduce_scatter(**_as_keywords(locals()))


@define("allreduce_fusion::all_gather", mutates=("output", "scale_out"))
def gather_rows(
    input: Tensor,
    output: Tensor,
    scale_in: Tensor | None,
    scale_out: Tensor | None,
    num_tokens: int | None,
    layout_code: int,
    launch_with_pdl: bool,
    trigger_completion_at_end: bool,
    handle: Tensor,
    token: Tensor,
) -> None:
    by_token.all_gather(**_as_keywords(locals()))


# An all-gather is told its hidden size, since its fake may not look at the handle.
def _gathered(shard: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    return shard.new_empty((*shard.shape[:-1], columns), dtype=dtype)


def _fake_columns(shard: Tensor, hidden: int, *_: Tensor) -> Tensor:
    return _gathered(shard, hidden, shard.dtype)


def _fake_dual_norm(shard: Tensor, *operands: Any) -> tuple[Tensor, Tensor]:
    *_, hidden, _handle, _token = operands
    return _gathered(shard, hidden, torch.float32), _gathered(shard, hidden, shard.dtype)


def _fake_fp4(shard: Tensor, *operands: Any) -> tuple[Tensor, Tensor]:
    *_, hidden, _handle, _token = operands
    values, scales = (_gathered(shard, hidden // it, torch.uint8) for it in (2, NVFP4_BLOCK_SIZE))
    return values, scales


@define("allreduce_fusion::gather_columns", fake=_fake_columns)
def gather_columns(shard: Tensor, hidden: int, handle: Tensor, token: Tensor) -> Tensor:
    return owner_of(handle).all_gather(shard)  # type: ignore[no-any-return]


@define("allreduce_fusion::gather_dual_norm", fake=_fake_dual_norm)
def gather_dual_norm(
    branch_shard: Tensor,
    residual: Tensor,
    alpha: Tensor,
    beta: Tensor,
    next_weight: Tensor,
    post_weight: Tensor | None,
    post_eps: float,
    post_gain_center: float,
    next_eps: float,
    next_gain_center: float,
    hidden: int,
    handle: Tensor,
    token: Tensor,
) -> tuple[Tensor, Tensor]:
    call: dict[str, Any] = dict(locals(), workspace=owner_of(handle))
    del call["hidden"], call["handle"], call["token"]
    return all_gather.all_gather_gated_residual_next_rmsnorm(**call)


@define("allreduce_fusion::gather_fp4", fake=_fake_fp4)
def gather_fp4(
    shard: Tensor,
    weight: Tensor,
    scale_tensor: Tensor | None,
    scale_number: float | None,
    eps: float,
    gain_center: float,
    num_tokens: int,
    hidden: int,
    handle: Tensor,
    token: Tensor,
) -> tuple[Tensor, Tensor]:
    scale: Any = join_scale(scale_tensor, scale_number)
    options: dict[str, Any] = {"eps": eps, "gain_center": gain_center, "num_tokens": num_tokens}
    workspace = owner_of(handle)
    return all_gather.all_gather_rmsnorm_fp4_quantize(shard, weight, scale, workspace, **options)


@define("allreduce_fusion::moe_finalize", mutates=("output",))
def moe_finalize(
    routed_rows: Tensor,
    route_weights: Tensor,
    permuted_idx: Tensor,
    norm_weight: Tensor,
    output: Tensor,
    eps: float,
    gain_center: float,
    weight_before_norm: bool,
    handle: Tensor,
    token: Tensor,
) -> None:
    call: dict[str, Any] = dict(locals(), workspace=owner_of(handle))
    del call["handle"], call["token"]
    moe_finalize_rmsnorm_allreduce(**call)
