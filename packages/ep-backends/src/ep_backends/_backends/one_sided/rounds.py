"""Turns a one-sided backend's arguments into checked plans, once for each distinct shape."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from moe_a2a import SfLayout
from moe_a2a.exchange import DispatchPlan, Exchange
from moe_a2a.protocols import Options
from moe_a2a.quantization import Format, Quantization
from moe_a2a.shapes import DispatchShape

from ..._checks import check_dispatch, check_room
from ..._params import MoEEpCommParams, MoEEpDispatchResult, QuantFormat, as_quant_format

_FUSED_FORMATS: dict[QuantFormat, Format] = {
    QuantFormat.DeepSeekFp8: "block_fp8",
    QuantFormat.MXFP8: "mxfp8",
    QuantFormat.NVFP4: "nvfp4",
}


class Round(NamedTuple):
    """A dispatch plan, what it returns, and the combines and buffers that have followed it."""

    plan: DispatchPlan
    result: MoEEpDispatchResult
    combines: dict[Any, Any]


def quantization_for(
    hidden_states: torch.Tensor, scale: torch.Tensor | None, quantize: Any, sf_layout: int
) -> Quantization | None:
    if quantize is None:
        if sf_layout != SfLayout.layout_linear:
            raise ValueError("sf_layout needs quantize: given scales arrive as they were sent")
        return None
    if scale is not None:
        raise ValueError("pass either hidden_states_scale or quantize, not both")
    wanted = as_quant_format(quantize)
    if wanted not in _FUSED_FORMATS:
        known = ", ".join(member.name for member in _FUSED_FORMATS)
        raise ValueError(f"dispatch can quantise to {known}, not to {wanted.name}")
    hidden, layout = hidden_states.shape[1], SfLayout(sf_layout)
    return Quantization(_FUSED_FORMATS[wanted], hidden_states.dtype, hidden, layout)


def plan_round(
    exchange: Exchange,
    options: Options,
    params: MoEEpCommParams,
    tensors: tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | None],
    stats: torch.Tensor | None,
    runtime_max_tokens_per_rank: int | None,
    rank_mask: int,
    quantize: Any,
    sf_layout: int,
) -> Round:
    """Payloads are ids, weights, scales and rows, in that order, less those not given."""
    hidden_states, topk_ids, weights, scale = tensors
    rows = check_dispatch(params, exchange.device, *tensors, runtime_max_tokens_per_rank)
    quantization = quantization_for(hidden_states, scale, quantize, sf_layout)
    top_k = topk_ids.shape[1]
    given = [it for it in (weights, scale, hidden_states) if it is not None]
    row_bytes = [4 * top_k, *(it.shape[1] * it.itemsize for it in given)]
    dtypes = [torch.int32, *(it.dtype for it in given)]
    token_bytes = sum(row_bytes)
    if quantization is not None:
        row_bytes[-1], dtypes[-1] = quantization.row_bytes, quantization.values_dtype
        token_bytes = sum(row_bytes) + quantization.scales(1).row_bytes
    layout = exchange.layout
    stats_count = check_room(
        token_bytes, layout.dispatch_row_bytes, stats, layout.stats_count, exchange.device
    )
    shape = DispatchShape(
        len(hidden_states),
        rows,
        top_k,
        params.num_experts,
        tuple(row_bytes),
        tuple(dtypes),
        ids_payload=0,
        invalid_id=params.invalid_expert_id,
        stats_count=stats_count,
        rank_mask=rank_mask,
        quantization=quantization,
    )
    plan = exchange.plan_dispatch(shape, options)
    views = plan.payloads
    result = MoEEpDispatchResult(
        hidden_states=views[-1],
        topk_ids=views[0],
        topk_weights=None if weights is None else views[1],
        tokens_per_rank=rows,
        hidden_states_scale=plan.scales if scale is None else views[-2],
        eplb_gathered_stats=plan.stats,
    )
    return Round(plan, result, {})
