"""Dispatch and combine under `torch.compile`.

A backend's method hands over to a `trace_*` function, which puts an operator in the graph. When the
graph runs, the operator calls the same method, with all its checks.

No view of the workspace enters a graph: the compiler would take it for memory of its own, reuse it
while peers write to it, or read it after combine.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from mnnvl_memory.operators import (
    TOKEN,
    define,
    detached,
    join_scale,
    owner_of,
    split_scale,
)
from moe_a2a import SfLayout, grouping
from moe_a2a.quantization import GlobalScale, ScaleMatrix

from ._checks import quantization_for
from ._params import MoEEpDispatchResult, MoEEpGroupedResult, QuantFormat, as_quant_format

Method = TypeVar("Method", bound=Callable[..., Any])
#: A `MoEEpCommunication`, which is built on this module.
Backend = Any
_LINEAR = int(SfLayout.layout_linear)


class TracedRound(NamedTuple):
    """A round that compiled code has opened."""

    tokens: int
    rows: int


def trace_dispatch(
    backend: Backend,
    hidden_states: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor | None,
    scale: Tensor | None,
    stats: Tensor | None,
    runtime_max_tokens_per_rank: int | None,
    quantize: Any,
    global_scale: GlobalScale,
    wait: bool,
    sf_layout: int,
    mask: Tensor | None,
) -> MoEEpDispatchResult:
    if mask is not None or not wait:
        backend._traced_round = None
        return untraced(backend.dispatch)(  # type: ignore[no-any-return]
            hidden_states,
            topk_ids,
            topk_weights,
            hidden_states_scale=scale,
            runtime_max_tokens_per_rank=runtime_max_tokens_per_rank,
            eplb_local_stats=stats,
            active_rank_mask=mask,
            quantize=quantize,
            global_scale=global_scale,
            sf_layout=sf_layout,
            wait=wait,
        )
    round = _open_round(backend, runtime_max_tokens_per_rank, hidden_states)
    if topk_weights is not None and backend._weights_arrive_as_fp32:
        topk_weights = topk_weights.float()
    values, ids, weights, scales, all_stats = dispatch(
        hidden_states.detach(),
        topk_ids,
        detached(topk_weights),
        detached(scale),
        stats,
        backend.ep_size,
        round.rows,
        None if quantize is None else as_quant_format(quantize).name,
        *split_scale(global_scale),
        int(sf_layout),
        backend._handle,
        TOKEN,
    )
    return MoEEpDispatchResult(
        values,
        ids,
        None if topk_weights is None else weights,
        round.rows,
        None if scale is None and quantize is None else scales,
        None if stats is None else all_stats,
    )


def trace_dispatch_grouped(
    backend: Backend,
    hidden_states: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor | None,
    scale: Tensor | None,
    stats: Tensor | None,
    runtime_max_tokens_per_rank: int | None,
    layout: grouping.GroupLayout,
    quantize: Any,
    global_scale: GlobalScale,
    wait: bool,
) -> MoEEpGroupedResult:
    if not wait:
        backend._traced_round = None
        return untraced(backend.dispatch_grouped)(  # type: ignore[no-any-return]
            hidden_states,
            topk_ids,
            topk_weights,
            alignment=layout.alignment,
            hidden_states_scale=scale,
            runtime_max_tokens_per_rank=runtime_max_tokens_per_rank,
            quantize=quantize,
            global_scale=global_scale,
            sf_layout=layout.sf_layout,
            rows_per_expert=layout.rows_per_expert,
            max_rows=layout.max_rows,
            eplb_local_stats=stats,
            wait=False,
        )
    round = _open_round(backend, runtime_max_tokens_per_rank, hidden_states)
    values, offsets, counts, scales, all_stats = dispatch_grouped(
        hidden_states.detach(),
        topk_ids,
        detached(topk_weights),
        detached(scale),
        stats,
        backend.ep_size,
        round.rows,
        backend.num_local_experts,
        layout.alignment,
        layout.rows_per_expert,
        layout.max_rows,
        None if quantize is None else as_quant_format(quantize).name,
        *split_scale(global_scale),
        int(layout.sf_layout),
        backend._handle,
        TOKEN,
    )
    has_scales = scale is not None or quantize is not None
    return MoEEpGroupedResult(
        values,
        offsets,
        counts,
        scales if has_scales else None,
        None if stats is None else all_stats,
    )


def trace_combine_input_buffer(
    backend: Backend, dtype: torch.dtype, hidden_size: int | None
) -> Tensor:
    """Ordinary memory, which combine treats like any other."""
    if backend._traced_round is None:
        eagerly: Callable[..., Tensor] = untraced(backend.get_combine_input_buffer)
        return torch.empty_like(eagerly(dtype, hidden_size=hidden_size))
    rows = backend._traced_round.rows
    hidden = backend.params.hidden_size if hidden_size is None else hidden_size
    return torch.empty(backend.ep_size * rows, hidden, dtype=dtype, device=backend.device)


def trace_combine(
    backend: Backend,
    expert_output: Tensor,
    output: Tensor | None,
    output_dtype: torch.dtype | None = None,
    output_scales: Tensor | None = None,
    global_scale: GlobalScale = 1.0,
    sf_layout: int = _LINEAR,
    mask: Tensor | None = None,
    wait: bool = True,
) -> Tensor:
    if backend._traced_round is None or mask is not None or not wait:
        backend._traced_round = None
        options = _output_options(output_dtype, output_scales, global_scale, sf_layout)
        if mask is not None or not wait:
            options.update(active_rank_mask=mask, wait=wait)
        eagerly: Callable[..., Tensor] = untraced(backend.combine)
        return eagerly(expert_output, output=output, **options)
    output = _close_round(backend, expert_output, output, output_dtype)
    combine(
        expert_output.detach(),
        output.detach(),
        output_dtype,
        output_scales,
        *split_scale(global_scale),
        int(sf_layout),
        backend._handle,
        TOKEN,
    )
    return output


def trace_combine_grouped(
    backend: Backend, partials: Tensor, output: Tensor | None, weights: Tensor | None, wait: bool
) -> Tensor:
    if backend._traced_round is None or not wait:
        backend._traced_round = None
        eagerly: Callable[..., Tensor] = untraced(backend.combine_grouped)
        return eagerly(partials, output=output, topk_weights=weights, wait=wait)
    output = _close_round(backend, partials, output, None)
    combine_grouped(partials.detach(), output.detach(), detached(weights), backend._handle, TOKEN)
    return output


def untraced(method: Method) -> Method:
    """`method`, run eagerly between two graphs. So is the rest of a round that it opens."""
    return torch.compiler.disable(method)  # type: ignore[no-any-return]


def _open_round(backend: Backend, given: int | None, hidden_states: Tensor) -> TracedRound:
    rows = backend.params.max_tokens_per_rank if given is None else given
    round = backend._traced_round = TracedRound(hidden_states.shape[0], rows)
    return round


def _close_round(
    backend: Backend, partials: Tensor, output: Tensor | None, dtype: torch.dtype | None
) -> Tensor:
    round, backend._traced_round = backend._traced_round, None
    if output is None:
        columns = partials.shape[-1] // 2 if dtype == torch.uint8 else partials.shape[-1]
        output = partials.new_empty(round.tokens, columns, dtype=dtype or partials.dtype)
    return output


def _quantize_options(
    quantize: str | None, scale_tensor: Tensor | None, scale: float | None, sf_layout: int
) -> dict[str, Any]:
    """Only what was asked for, since not every backend's dispatch takes these."""
    options: dict[str, Any] = {} if sf_layout == _LINEAR else {"sf_layout": sf_layout}
    if quantize is not None:
        global_scale = join_scale(scale_tensor, scale)
        options.update(quantize=QuantFormat[quantize], global_scale=global_scale)
    return options


def _output_options(
    dtype: torch.dtype | None, scales: Tensor | None, scale: GlobalScale | None, sf_layout: int
) -> dict[str, Any]:
    """Likewise for combine."""
    if dtype is None and scales is None:
        return {}
    return {
        "output_dtype": dtype,
        "output_scales": scales,
        "output_scalar_scale": scale,
        "sf_layout": sf_layout,
    }


def _or_empty(tensor: Tensor | None, like: Tensor) -> Tensor:
    """An operator that mutates cannot return None."""
    return like.new_empty(0) if tensor is None else tensor


def _copy(view: Tensor) -> Tensor:
    copy = view.new_empty_strided(view.shape, view.stride())
    kind = torch.uint8 if view.itemsize == 1 else view.dtype  # Torch cannot copy every FP4 tensor.
    copy.view(kind).copy_(view.view(kind))
    return copy


def _fake_rows(
    shape: tuple[int, ...],
    hidden_states: Tensor,
    scale: Tensor | None,
    quantize: str | None,
    sf_layout: int,
) -> tuple[Tensor, Tensor]:
    """Received rows of `shape`, and their scales."""
    values, rows = hidden_states.new_empty(*shape, hidden_states.shape[1]), shape[-1]
    matrix: ScaleMatrix
    if quantize is not None:
        quantization = quantization_for(hidden_states, scale, QuantFormat[quantize], sf_layout)
        assert quantization is not None
        values = values.new_empty(*shape, quantization.row_bytes, dtype=quantization.values_dtype)
        matrix = quantization.scales(rows)
    elif scale is not None:
        matrix = grouping.scale_matrix(scale, rows, sf_layout)
    else:
        return values, hidden_states.new_empty(0)
    scales = matrix.view(values.new_empty(*shape[:-1], matrix.size, dtype=torch.uint8))
    return values, scales.new_empty_strided(scales.shape, scales.stride())


def _fake_dispatch(
    hidden_states: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor | None,
    scale: Tensor | None,
    stats: Tensor | None,
    ranks: int,
    rows: int,
    quantize: str | None,
    _scale_tensor: Tensor | None,
    _scale: float | None,
    sf_layout: int,
    *_: Tensor,
) -> tuple[Tensor, ...]:
    values, scales = _fake_rows((ranks * rows,), hidden_states, scale, quantize, sf_layout)
    ids = topk_ids.new_empty(ranks * rows, topk_ids.shape[1], dtype=torch.int32)
    weights = None if topk_weights is None else topk_weights.new_empty(ids.shape)
    all_stats = None if stats is None else stats.new_empty(ranks, stats.shape[0])
    return values, ids, _or_empty(weights, ids), scales, _or_empty(all_stats, ids)


def _fake_dispatch_grouped(
    hidden_states: Tensor,
    topk_ids: Tensor,
    _weights: Tensor | None,
    scale: Tensor | None,
    stats: Tensor | None,
    ranks: int,
    rows: int,
    experts: int,
    alignment: int,
    rows_per_expert: int | None,
    max_rows: int | None,
    quantize: str | None,
    _scale_tensor: Tensor | None,
    _scale: float | None,
    sf_layout: int,
    *_: Tensor,
) -> tuple[Tensor, ...]:
    layout = grouping.GroupLayout(range(experts), alignment, sf_layout, rows_per_expert, max_rows)
    shape = layout.shape(ranks * rows * topk_ids.shape[1])
    values, scales = _fake_rows(shape, hidden_states, scale, quantize, sf_layout)
    offsets = topk_ids.new_empty(experts, dtype=torch.int32)
    all_stats = None if stats is None else stats.new_empty(ranks, stats.shape[0])
    return values, offsets, torch.empty_like(offsets), scales, _or_empty(all_stats, offsets)


@define("ep_backends::dispatch", fake=_fake_dispatch)
def dispatch(
    hidden_states: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor | None,
    scale: Tensor | None,
    stats: Tensor | None,
    ranks: int,
    rows: int,
    quantize: str | None,
    global_scale_tensor: Tensor | None,
    global_scale: float | None,
    sf_layout: int,
    handle: Tensor,
    token: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    backend = owner_of(handle)
    received = backend.dispatch(
        hidden_states,
        topk_ids,
        topk_weights,
        hidden_states_scale=scale,
        runtime_max_tokens_per_rank=rows,
        eplb_local_stats=stats,
        **_quantize_options(quantize, global_scale_tensor, global_scale, sf_layout),
    )

    def own(tensor: Tensor | None, like: Tensor) -> Tensor:
        is_view = tensor is not None and backend._dispatch_returns_views
        return _copy(tensor) if is_view else _or_empty(tensor, like)  # type: ignore[arg-type]

    ids = received.topk_ids
    return (
        own(received.hidden_states, ids),
        own(ids, ids),
        own(received.topk_weights, ids),
        own(received.hidden_states_scale, hidden_states),
        own(received.eplb_gathered_stats, ids),
    )


@define("ep_backends::dispatch_grouped", fake=_fake_dispatch_grouped)
def dispatch_grouped(
    hidden_states: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor | None,
    scale: Tensor | None,
    stats: Tensor | None,
    ranks: int,
    rows: int,
    experts: int,
    alignment: int,
    rows_per_expert: int | None,
    max_rows: int | None,
    quantize: str | None,
    global_scale_tensor: Tensor | None,
    global_scale: float | None,
    sf_layout: int,
    handle: Tensor,
    token: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    grouped = owner_of(handle).dispatch_grouped(
        hidden_states,
        topk_ids,
        topk_weights,
        alignment=alignment,
        hidden_states_scale=scale,
        runtime_max_tokens_per_rank=rows,
        rows_per_expert=rows_per_expert,
        max_rows=max_rows,
        eplb_local_stats=stats,
        **_quantize_options(quantize, global_scale_tensor, global_scale, sf_layout),
    )
    scales = _or_empty(grouped.hidden_states_scale, hidden_states)
    offsets, gathered = grouped.expert_offsets, grouped.eplb_gathered_stats
    all_stats = offsets.new_empty(0) if gathered is None else gathered.clone()
    return grouped.hidden_states, offsets, grouped.expert_counts, scales, all_stats


@define("ep_backends::combine", mutates=("output", "output_scales"))
def combine(
    expert_output: Tensor,
    output: Tensor,
    output_dtype: torch.dtype | None,
    output_scales: Tensor | None,
    global_scale_tensor: Tensor | None,
    global_scale: float | None,
    sf_layout: int,
    handle: Tensor,
    token: Tensor,
) -> None:
    scale = join_scale(global_scale_tensor, global_scale)
    options = _output_options(output_dtype, output_scales, scale, sf_layout)
    owner_of(handle).combine(expert_output, output=output, **options)


@define("ep_backends::combine_grouped", mutates=("output",))
def combine_grouped(
    expert_output: Tensor, output: Tensor, weights: Tensor | None, handle: Tensor, token: Tensor
) -> None:
    owner_of(handle).combine_grouped(expert_output, output=output, topk_weights=weights)
