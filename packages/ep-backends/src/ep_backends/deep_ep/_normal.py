"""The normal mode: any number of tokens, received without gaps. It synchronises the host.

Tokens travel in chunks of what the workspace holds. Any number of handles may be live, so a
dispatch ends its rounds at once, and a combine opens them again with the routes alone. To the
backend each rank is one expert, and the real ids are part of a payload.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from mnnvl_memory.settings import whole_number
from mnnvl_memory.sizes import ceil_div, round_up
from moe_a2a import ExpertPlacement
from moe_a2a.tensors import MAX_TOP_K, as_bytes, check_output, check_rows

from .._backends.one_sided.backend import NVLinkOneSidedAlltoAll
from .._backends.one_sided.low_latency import close_unused
from .._params import MoEEpCommParams
from ._ranks import Ranks

_FEWEST_TOKENS = 16
_MOST_TOKENS = 16384
_HINTED_TOKENS = 2048
_MOST_HINTED_BYTES = 1 << 30


@dataclass
class Config:
    """How many SMs the normal mode may use. The other fields tune DeepEP, and have no effect."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def __post_init__(self) -> None:
        self.num_sms = whole_number("num_sms", self.num_sms, 1, 1 << 31)

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """A `num_nvl_bytes` with room for 2048 tokens a rank at once, within 1 GiB."""
        return min(2 * hidden_bytes * num_ranks * _HINTED_TOKENS, _MOST_HINTED_BYTES)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Zero: nothing travels by RDMA."""
        return 0


def dispatch_layout(
    ids: torch.Tensor, num_experts: int, ranks: Ranks
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The tokens for each rank, those for each expert, and whom each token goes to."""
    check_rows("topk_idx", ids, None, ranks.device)
    if ids.shape[1] > MAX_TOP_K:
        raise ValueError(f"top-k must be at most {MAX_TOP_K}, not {ids.shape[1]}")
    num_experts = whole_number("num_experts", num_experts, 1, (1 << 16) - 1)
    goes_to = ExpertPlacement(num_experts, ranks.size).destinations(ids).contiguous()
    return goes_to.sum(0, dtype=torch.int32), count_picks(ids, num_experts), goes_to


def count_picks(ids: torch.Tensor, experts: int) -> torch.Tensor:
    bins = torch.where((ids >= 0) & (ids < experts), ids, experts).flatten().long()
    counts = ids.new_zeros(experts + 1, dtype=torch.int32)
    return counts.scatter_add_(0, bins, torch.ones_like(bins, dtype=torch.int32))[:experts]


class Chunk(NamedTuple):
    tokens: slice
    #: The backend's rows that hold a token, and where those lie among all that were received.
    rows: torch.Tensor
    places: torch.Tensor | None = None


@dataclass(eq=False)
class Handle:
    params: MoEEpCommParams
    #: For each token, the ranks that it goes to, or -1.
    routes: torch.Tensor
    chunks: list[Chunk]

    @property
    def received(self) -> int:
        return sum(len(chunk.rows) for chunk in self.chunks)


class Normal:
    def __init__(self, ranks: Ranks, budget_bytes: int) -> None:
        self._ranks, self._budget_bytes = ranks, budget_bytes
        self._backends: dict[tuple[MoEEpCommParams, int], NVLinkOneSidedAlltoAll] = {}
        self._stats_counts: dict[MoEEpCommParams, int] = {}

    def __iter__(self) -> Iterator[NVLinkOneSidedAlltoAll]:
        return iter(self._backends.values())

    def dispatch(
        self,
        payloads: Sequence[torch.Tensor],
        goes_to: torch.Tensor,
        per_expert: torch.Tensor,
        sms: int,
    ) -> tuple[list[torch.Tensor], list[int], Handle]:
        """The received payloads, the picks of each expert on all ranks, and a handle."""
        ranks, tokens = self._ranks, len(payloads[0])
        check_output("is_token_in_rank", goes_to, (tokens, ranks.size), torch.bool, ranks.device)
        routes = torch.where(goes_to, torch.arange(ranks.size, device=ranks.device), -1).int()
        if ranks.size > MAX_TOP_K:
            if tokens and goes_to.sum(1).max() > MAX_TOP_K:
                raise ValueError(f"a token can go to at most {MAX_TOP_K} ranks")
            routes = routes.topk(MAX_TOP_K).values
        stats = torch.cat((per_expert.new_full((1,), tokens), per_expert)).int()
        handle = Handle(self._params_for(payloads, len(stats)), routes, [])
        backend, size = self._backend(handle.params, sms), handle.params.max_tokens_per_rank
        packed, most_tokens = _pack(payloads), 1
        parts: list[list[torch.Tensor]] = []
        while (start := len(parts) * size) < most_tokens:
            own = slice(start, start + size)
            received = backend.dispatch(
                payloads[0][own],
                routes[own],
                hidden_states_scale=None if packed is None else packed[own],
                eplb_local_stats=None if start else stats,
            )
            rows = (received.topk_ids >= 0).any(1).nonzero().flatten()
            if received.eplb_gathered_stats is not None:
                gathered = received.eplb_gathered_stats.cpu()
                most_tokens, totals = int(gathered[:, 0].max()), gathered[:, 1:].sum(0).tolist()
            backend.check()
            handle.chunks.append(Chunk(own, rows))
            parts.append(_select(rows, received.hidden_states, received.hidden_states_scale))
            close_unused(backend)
        _order_by_source(handle)
        return _unpack(_join(handle, parts), payloads), totals, handle

    def dispatch_again(
        self, payloads: Sequence[torch.Tensor], handle: Handle, sms: int
    ) -> list[torch.Tensor]:
        check_rows("x", payloads[0], len(handle.routes), self._ranks.device)
        backend, packed, parts = self._backend(handle.params, sms), _pack(payloads), []
        for own, rows, _ in handle.chunks:
            scale = None if packed is None else packed[own]
            got = backend.dispatch(payloads[0][own], handle.routes[own], hidden_states_scale=scale)
            parts.append(_select(rows, got.hidden_states, got.hidden_states_scale))
            close_unused(backend)
        return _unpack(_join(handle, parts), payloads)

    def combine(self, x: torch.Tensor, handle: Handle, sms: int) -> torch.Tensor:
        """`x` has been checked."""
        backend = self._backend(handle.params, sms)
        combined = x.new_empty(len(handle.routes), x.shape[1])
        for own, rows, places in handle.chunks:
            routes = handle.routes[own]
            backend.dispatch(routes[:, :1], routes)
            partials = backend.get_combine_input_buffer(x.dtype, hidden_size=x.shape[1])
            partials.index_copy_(0, rows, x.detach() if places is None else x.detach()[places])
            backend.combine(partials, output=combined[own])
        return combined

    def _params_for(self, payloads: Sequence[torch.Tensor], stats_count: int) -> MoEEpCommParams:
        """Those of a workspace that fits, which also has room for the answers in BF16."""
        row_bytes = sum(it.shape[1] * it.itemsize for it in payloads)
        hidden = round_up(max(payloads[0].shape[1], ceil_div(row_bytes, 2), 2 * MAX_TOP_K), 256)
        for params, room in self._stats_counts.items():
            if params.hidden_size >= hidden and room >= stats_count:
                return params
        ranks = self._ranks.size
        tokens = min(max(self._budget_bytes // (4 * hidden * ranks), _FEWEST_TOKENS), _MOST_TOKENS)
        params = MoEEpCommParams(ranks, min(ranks, MAX_TOP_K), tokens, hidden)
        self._stats_counts[params] = stats_count
        for key in [it for it in self._backends if it[0] == params]:
            self._backends.pop(key).destroy()
        return params

    def _backend(self, params: MoEEpCommParams, sms: int) -> NVLinkOneSidedAlltoAll:
        """Those that differ only in their SMs share a workspace."""
        if (params, sms) not in self._backends:
            self._backends[params, sms] = self._ranks.create(
                NVLinkOneSidedAlltoAll,
                params,
                "normal",
                num_sms=sms,
                sync_protocol="fence",
                eplb_stats_num_experts=self._stats_counts[params],
            )
        return self._backends[params, sms]


def _pack(payloads: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """All but the first, as one."""
    return torch.cat([as_bytes(it) for it in payloads[1:]], dim=1) if payloads[1:] else None


def _select(rows: torch.Tensor, *received: torch.Tensor | None) -> list[torch.Tensor]:
    return [as_bytes(it).index_select(0, rows) for it in received if it is not None]


def _order_by_source(handle: Handle) -> None:
    if len(handle.chunks) > 1:
        sources = torch.cat([it.rows for it in handle.chunks]) // handle.params.max_tokens_per_rank
        places = (
            sources.argsort(stable=True).argsort().split([len(it.rows) for it in handle.chunks])
        )
        handle.chunks = [
            it._replace(places=at) for it, at in zip(handle.chunks, places, strict=True)
        ]


def _join(handle: Handle, parts: list[list[torch.Tensor]]) -> list[torch.Tensor]:
    if len(parts) == 1:
        return parts[0]
    joined = [it.new_empty(handle.received, it.shape[1]) for it in parts[0]]
    for chunk, part in zip(handle.chunks, parts, strict=True):
        for whole, rows in zip(joined, part, strict=True):
            whole[chunk.places] = rows
    return joined


def _unpack(received: list[torch.Tensor], like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    columns = received[:1]
    if like[1:]:
        columns += received[1].split([it.shape[1] * it.itemsize for it in like[1:]], dim=1)
    results = []
    for index, (part, sent) in enumerate(zip(columns, like, strict=True)):
        flat = part.flatten().clone() if index else part.flatten()  # The copy is aligned.
        results.append(flat.view(sent.dtype).view(len(part), sent.shape[1]))
    return results
