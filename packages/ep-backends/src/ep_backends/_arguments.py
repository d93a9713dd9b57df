"""The checks that every backend makes before it writes anything."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from mnnvl_memory import CommBackend
from mnnvl_memory.comm import resolve_comm
from mnnvl_memory.devices import resolve_device
from mnnvl_memory.votes import require_equal, vote

from .params import BootstrapConfig, MoEEpCommParams, as_quant_format

COMBINE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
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


def _check_rows(name: str, tensor: torch.Tensor, tokens: int, device: torch.device) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the backend is on {device}")
    if tensor.dim() != 2 or len(tensor) != tokens or tensor.shape[1] == 0:
        raise ValueError(f"{name} must be [{tokens}, columns], not {list(tensor.shape)}")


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
    _check_rows("hidden_states", hidden_states, tokens, device)
    _check_rows("topk_ids", topk_ids, tokens, device)
    if topk_ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"topk_ids must be int32 or int64, not {topk_ids.dtype}")
    top_k = topk_ids.shape[1]
    if top_k > params.top_k:
        raise ValueError(f"topk_ids has {top_k} columns, but params.top_k is {params.top_k}")
    if topk_weights is not None:
        _check_rows("topk_weights", topk_weights, tokens, device)
        if topk_weights.shape[1] != top_k:
            raise ValueError(f"topk_weights has {topk_weights.shape[1]} columns, topk_ids {top_k}")
        if topk_weights.dtype not in COMBINE_DTYPES:
            raise TypeError(f"topk_weights must be FP32, BF16 or FP16, not {topk_weights.dtype}")
    if hidden_states_scale is not None:
        _check_rows("hidden_states_scale", hidden_states_scale, tokens, device)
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


def as_int32_ids(topk_ids: torch.Tensor, params: MoEEpCommParams) -> torch.Tensor:
    """Contiguous int32 ids. An id too large for int32 stays invalid instead of wrapping."""
    if topk_ids.dtype != torch.int32:
        narrow = topk_ids.int()
        topk_ids = torch.where(narrow == topk_ids, narrow, params.invalid_expert_id)
    return topk_ids.contiguous()


def check_combine(
    params: MoEEpCommParams,
    device: torch.device,
    expert_output: torch.Tensor,
    output: torch.Tensor | None,
    round_shape: tuple[int, int, int],
) -> None:
    """Raise unless the tensors fit the open round: (ranks, rows for each source, own tokens)."""
    ranks, rows, tokens = round_shape
    if expert_output.device != device:
        raise ValueError(f"expert_output is on {expert_output.device}, the backend on {device}")
    if expert_output.dtype not in COMBINE_DTYPES:
        raise TypeError(f"expert_output must be BF16, FP16 or FP32, not {expert_output.dtype}")
    if expert_output.shape[:-1] not in ((ranks * rows,), (ranks, rows)):
        raise ValueError(
            f"expert_output must be [{ranks * rows}, hidden] or [{ranks}, {rows}, hidden], not "
            f"{list(expert_output.shape)}"
        )
    hidden = expert_output.shape[-1]
    if not 0 < hidden * expert_output.itemsize <= params.combine_bytes_per_token:
        raise ValueError(
            f"a row of expert_output takes {hidden * expert_output.itemsize} bytes, but "
            f"params.hidden_size and params.dtype allow 1 to {params.combine_bytes_per_token}"
        )
    if output is not None:
        wanted = ((tokens, hidden), expert_output.dtype, device, True)
        if (output.shape, output.dtype, output.device, output.is_contiguous()) != wanted:
            raise ValueError(
                f"output must be a contiguous {expert_output.dtype} [{tokens}, {hidden}] on "
                f"{device}, not {output.dtype} {list(output.shape)} on {output.device}"
            )
