"""The checks that every backend makes before it writes anything."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from mnnvl_memory import CommBackend
from mnnvl_memory.comm import resolve_comm
from mnnvl_memory.devices import resolve_device
from mnnvl_memory.votes import require_equal, vote
from moe_a2a.shapes import MAX_TOP_K, SUMMABLE_DTYPES
from moe_a2a.tensors import check_output, check_rows, check_stats

from ._params import BootstrapConfig, MoEEpCommParams, as_quant_format

_LOCAL_FIELDS = ("comm_backend", "enable_pdl", "timeout_sec")


def meet(bootstrap: BootstrapConfig, params: MoEEpCommParams, config: Any) -> CommBackend:
    """The group's communicator, once all ranks are seen to create the same backend. Collective."""
    comm = resolve_comm(bootstrap.world_size, config.comm_backend, bootstrap.process_group)

    def check_place() -> None:
        claimed, actual = (bootstrap.rank, bootstrap.world_size), (comm.Get_rank(), comm.Get_size())
        if claimed != actual:
            raise ValueError(f"bootstrap has (rank, size) {claimed}, the communicator {actual}")
        resolve_device(getattr(bootstrap, "device", None))

    vote(comm, "checking the bootstrap", check_place)
    settings = {
        field.name: getattr(holder, field.name)
        for holder in (params, config)
        for field in dataclasses.fields(holder)
        if field.name not in _LOCAL_FIELDS
    }
    settings["dtype"] = params.token_dtype
    if params.dispatch_format is not None:
        settings["dispatch_format"] = as_quant_format(params.dispatch_format).name
    require_equal(comm, "the backend's configuration", settings)
    return comm


def dispatch_row_capacity(params: MoEEpCommParams, extra_bytes: int = 0) -> int:
    """The bytes a token may take in dispatch: row, scales, ids, weights and `extra_bytes`."""
    return params.dispatch_bytes_per_token + 8 * params.top_k + extra_bytes


def check_top_k(params: MoEEpCommParams) -> None:
    if params.top_k > MAX_TOP_K:
        raise ValueError(f"top_k must be at most {MAX_TOP_K}, not {params.top_k}")


def check_room(
    token_bytes: int,
    capacity: int,
    stats: torch.Tensor | None,
    most_stats: int,
    device: torch.device,
) -> int:
    """Raise unless a token and the statistics fit; return the number of statistics."""
    if token_bytes > capacity:
        raise ValueError(
            f"a token takes {token_bytes} bytes with its scales, ids and weights, but the capacity "
            f"is {capacity}: raise hidden_size or extra_payload_bytes_per_token"
        )
    count = check_stats(stats, device)
    if count > most_stats:
        raise ValueError(
            f"eplb_local_stats has {count} entries, but there is room for {most_stats} "
            "(eplb_stats_num_experts, or num_experts in the two-sided backend)"
        )
    return count


def check_dispatch(
    params: MoEEpCommParams,
    device: torch.device,
    hidden_states: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor | None,
    hidden_states_scale: torch.Tensor | None,
    runtime_max_tokens_per_rank: int | None,
) -> int:
    """Raise unless the shapes fit each other and `params`; return the rows for each source."""
    tokens = len(hidden_states)
    check_rows("hidden_states", hidden_states, tokens, device)
    check_rows("topk_ids", topk_ids, tokens, device)
    if topk_ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"topk_ids must be int32 or int64, not {topk_ids.dtype}")
    top_k = topk_ids.shape[1]
    if top_k > params.top_k:
        raise ValueError(f"topk_ids has {top_k} columns, but params.top_k is {params.top_k}")
    if topk_weights is not None:
        check_rows("topk_weights", topk_weights, tokens, device)
        if topk_weights.shape[1] != top_k:
            raise ValueError(f"topk_weights has {topk_weights.shape[1]} columns, topk_ids {top_k}")
        if topk_weights.dtype not in SUMMABLE_DTYPES:
            raise TypeError(f"topk_weights must be FP32, BF16 or FP16, not {topk_weights.dtype}")
    if hidden_states_scale is not None:
        check_rows("hidden_states_scale", hidden_states_scale, tokens, device)
    capacity = params.max_tokens_per_rank
    rows = capacity if runtime_max_tokens_per_rank is None else runtime_max_tokens_per_rank
    if not isinstance(rows, int) or not 1 <= rows <= capacity:
        raise ValueError(
            f"runtime_max_tokens_per_rank must be an int from 1 to max_tokens_per_rank "
            f"({capacity}), not {rows!r}"
        )
    if tokens > rows:
        raise ValueError(f"{tokens} tokens exceed this round's maximum of {rows} a rank")
    return rows


def _check_partials(params: MoEEpCommParams, device: torch.device, partials: torch.Tensor) -> None:
    if partials.device != device:
        raise ValueError(f"expert_output is on {partials.device}, the backend on {device}")
    if partials.dtype not in SUMMABLE_DTYPES:
        raise TypeError(f"expert_output must be BF16, FP16 or FP32, not {partials.dtype}")
    row_bytes = partials.shape[-1] * partials.itemsize
    if not 0 < row_bytes <= params.combine_bytes_per_token:
        raise ValueError(
            f"a row of expert_output takes {row_bytes} bytes, but params.hidden_size and "
            f"params.dtype allow 1 to {params.combine_bytes_per_token}"
        )


def check_grouped_output(
    params: MoEEpCommParams, device: torch.device, expert_output: torch.Tensor, rows: int
) -> None:
    if expert_output.shape[:-1] != (rows,):
        raise ValueError(f"expert_output must be [{rows}, hidden], not {list(expert_output.shape)}")
    _check_partials(params, device, expert_output)


def check_combine(
    params: MoEEpCommParams,
    device: torch.device,
    expert_output: torch.Tensor,
    output: torch.Tensor | None,
    round_shape: tuple[int, int, int],
) -> None:
    """Raise unless the tensors fit the open round: (ranks, rows for each source, own tokens)."""
    ranks, rows, tokens = round_shape
    if expert_output.shape[:-1] not in ((ranks * rows,), (ranks, rows)):
        raise ValueError(
            f"expert_output must be [{ranks * rows}, hidden] or [{ranks}, {rows}, hidden], not "
            f"{list(expert_output.shape)}"
        )
    _check_partials(params, device, expert_output)
    if output is not None:
        check_output(
            "output", output, (tokens, expert_output.shape[-1]), expert_output.dtype, device
        )
