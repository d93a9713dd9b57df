"""The checks that every backend makes before it writes anything."""

from __future__ import annotations

from typing import Any, NamedTuple, cast

import torch

from mnnvl_memory.settings import whole_number
from moe_a2a import SfLayout
from moe_a2a.quantization import Format, Quantization
from moe_a2a.tensors import MAX_TOP_K, SUMMABLE_DTYPES, check_rows, check_stats

from ._params import ROW_FORMAT_OF, MoEEpCommParams, QuantFormat, as_quant_format

_DISPATCH_FORMATS = {
    member: cast(Format, row.name)
    for member, row in ROW_FORMAT_OF.items()
    if row.block and member != QuantFormat.MXFP4
}


class Payload(NamedTuple):
    row_bytes: int
    dtype: torch.dtype


class Request(NamedTuple):
    """A dispatch without its data. Payloads are as they travel."""

    tokens: int
    rows: int
    top_k: int
    values: Payload
    weights: Payload | None
    scales: Payload | None
    stats_count: int
    rank_mask: int
    #: What the backend does to the values. Its scales are then no payload.
    quantization: Quantization | None
    #: What torch does to them before the backend sees them.
    by_torch: Quantization | None = None

    def quantized_by_torch(self) -> Request:
        if self.quantization is None:
            return self
        scales = self.quantization.scales(1)
        return self._replace(
            scales=Payload(scales.row_bytes, scales.dtype),
            quantization=None,
            by_torch=self.quantization,
        )


def not_offered(backend: str, what: str) -> NotImplementedError:
    return NotImplementedError(
        f"the {backend} backend does not offer {what}: docs/all-to-all.md says which backend does"
    )


def dispatch_row_capacity(params: MoEEpCommParams, extra_bytes: int = 0) -> int:
    """The bytes a token may take in dispatch: row, scales, ids, weights and `extra_bytes`."""
    return params.dispatch_bytes_per_token + 8 * params.top_k + extra_bytes


def check_top_k(params: MoEEpCommParams) -> None:
    if params.top_k > MAX_TOP_K:
        raise ValueError(f"top_k must be at most {MAX_TOP_K}, not {params.top_k}")


def round_size(params: MoEEpCommParams, given: Any) -> int:
    """The rows for each source that `runtime_max_tokens_per_rank` asks for."""
    capacity = params.max_tokens_per_rank
    if given is None:
        return capacity
    return whole_number("runtime_max_tokens_per_rank", given, 1, capacity)


def quantization_for(
    hidden_states: torch.Tensor, scale: torch.Tensor | None, quantize: Any, sf_layout: int
) -> Quantization | None:
    layout = SfLayout(sf_layout)
    if quantize is None:
        if layout != SfLayout.layout_linear:
            raise ValueError("sf_layout needs quantize: given scales arrive as they were sent")
        return None
    if scale is not None:
        raise ValueError("pass either hidden_states_scale or quantize, not both")
    wanted = as_quant_format(quantize)
    if wanted not in _DISPATCH_FORMATS:
        known = ", ".join(member.name for member in _DISPATCH_FORMATS)
        raise ValueError(f"dispatch can quantise to {known}, not to {wanted.name}")
    if hidden_states.dtype not in SUMMABLE_DTYPES:
        raise TypeError(f"dispatch quantises BF16, FP16 or FP32, not {hidden_states.dtype}")
    hidden = hidden_states.shape[1]
    return Quantization(_DISPATCH_FORMATS[wanted], hidden_states.dtype, hidden, layout)


def _payload(name: str, tensor: torch.Tensor, tokens: int, device: torch.device) -> Payload:
    check_rows(name, tensor, tokens, device)
    return Payload(tensor.shape[1] * tensor.itemsize, tensor.dtype)


def check_dispatch(
    params: MoEEpCommParams,
    device: torch.device,
    room: tuple[int, int],
    hidden_states: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor | None,
    scale: torch.Tensor | None,
    stats: torch.Tensor | None,
    runtime_max_tokens_per_rank: int | None,
    rank_mask: int,
    quantize: Any,
    sf_layout: int,
) -> Request:
    """Raise unless the arguments fit each other, `params` and `room`: (token bytes, statistics)."""
    tokens = len(hidden_states)
    values = _payload("hidden_states", hidden_states, tokens, device)
    check_ids(params, topk_ids, tokens, device)
    top_k = topk_ids.shape[1]
    weights = None
    if topk_weights is not None:
        check_weights(topk_weights, tokens, top_k, device)
        weights = Payload(top_k * topk_weights.itemsize, topk_weights.dtype)
    scales = None if scale is None else _payload("hidden_states_scale", scale, tokens, device)
    rows = round_size(params, runtime_max_tokens_per_rank)
    if tokens > rows:
        raise ValueError(f"{tokens} tokens exceed this round's maximum of {rows} a rank")
    quantization = quantization_for(hidden_states, scale, quantize, sf_layout)
    if quantization is not None:
        values = Payload(quantization.row_bytes, quantization.values_dtype)
    stats_count = check_stats(stats, device)
    request = Request(
        tokens, rows, top_k, values, weights, scales, stats_count, rank_mask, quantization
    )
    _check_room(request.quantized_by_torch(), *room)
    return request


def _check_room(request: Request, capacity: int, most_stats: int) -> None:
    payloads = filter(None, (request.values, request.weights, request.scales))
    token_bytes = 4 * request.top_k + sum(payload.row_bytes for payload in payloads)
    if token_bytes > capacity:
        raise ValueError(
            f"a token takes {token_bytes} bytes with its scales, ids and weights, but the capacity "
            f"is {capacity}: raise hidden_size or extra_payload_bytes_per_token"
        )
    if request.stats_count > most_stats:
        raise ValueError(
            f"eplb_local_stats has {request.stats_count} entries, but there is room for "
            f"{most_stats}: raise eplb_stats_num_experts"
        )


def check_counts(config: object, *names: str) -> None:
    """Make these fields of `config`, unless they are None, plain ints that are not negative."""
    for name in names:
        if (value := getattr(config, name)) is not None:
            setattr(config, name, whole_number(name, value, 0, 1 << 31))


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
    params: MoEEpCommParams, device: torch.device, expert_output: torch.Tensor, rows: torch.Size
) -> None:
    if expert_output.shape[:-1] not in (rows, (rows.numel(),)):
        wanted = ", ".join(map(str, rows))
        raise ValueError(
            f"expert_output must be [{wanted}, hidden], not {list(expert_output.shape)}"
        )
    _check_partials(params, device, expert_output)


def check_ids(
    params: MoEEpCommParams, ids: torch.Tensor, tokens: int, device: torch.device
) -> None:
    check_rows("topk_ids", ids, tokens, device)
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"topk_ids must be int32 or int64, not {ids.dtype}")
    if ids.shape[1] > params.top_k:
        raise ValueError(f"topk_ids has {ids.shape[1]} columns, but params.top_k is {params.top_k}")


def check_weights(weights: torch.Tensor, tokens: int, top_k: int, device: torch.device) -> None:
    check_rows("topk_weights", weights, tokens, device)
    if weights.shape[1] != top_k:
        raise ValueError(f"topk_weights has {weights.shape[1]} columns, topk_ids {top_k}")
    if weights.dtype not in SUMMABLE_DTYPES:
        raise TypeError(f"topk_weights must be FP32, BF16 or FP16, not {weights.dtype}")


def check_combine(
    params: MoEEpCommParams,
    device: torch.device,
    expert_output: torch.Tensor,
    ranks: int,
    rows: int,
) -> None:
    """Raise unless `expert_output` fits a round with `rows` for each source."""
    if expert_output.shape[:-1] not in ((ranks * rows,), (ranks, rows)):
        raise ValueError(
            f"expert_output must be [{ranks * rows}, hidden] or [{ranks}, {rows}, hidden], not "
            f"{list(expert_output.shape)}"
        )
    _check_partials(params, device, expert_output)
