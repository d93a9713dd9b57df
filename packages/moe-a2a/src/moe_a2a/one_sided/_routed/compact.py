"""Dispatch into rows that follow one another, in order of source and token.

`route` makes routes that any number of dispatches and combines then use, in an order that all ranks
share. Any number of routes may be live. Rows stream through an inbox of a fixed size, so memory
does not grow with the batch. `csrc/stream.cuh` has the protocol.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import torch

from mnnvl_memory.faults import FaultMonitor
from mnnvl_memory.settings import whole_number
from mnnvl_memory.sizes import ceil_div, round_up

from ... import grouping
from ..._placement import ExpertPlacement
from ...quantization import SfLayout
from ...tensors import MAX_TOP_K, SUMMABLE_DTYPES, check_output, check_rows
from .. import _abi
from .compact_cuda import CudaCompact, ring_bytes
from .compact_host import HostCompact
from .compact_routes import PHASES, CompactRoutes, CompactRows, PickCounts, Room, inbox_offset
from .memory import STEPS, RoutedMemory, dense, padded

#: The inbox has at least this much for each source. That holds the routes of `_MAX_TOKENS`.
_LEAST_SOURCE_BYTES = 1 << 17
_MAX_TOKENS = 1 << 18
_MAX_ROWS = 1 << 25


class CompactExchange:
    """Steps over `workspace`: uint8 `[ranks, bytes]`, row r being rank r's memory.

    `most_sms`, and the `sms` of each step, are equal on all ranks. Every rank calls `reset`, and
    all meet at a barrier, before the first step.
    """

    #: Of a rank, in one step.
    MAX_TOKENS = _MAX_TOKENS

    def __init__(
        self, workspace: torch.Tensor, rank: int, most_sms: int, timeout_sec: float | None = None
    ) -> None:
        monitor = FaultMonitor(
            workspace.device,
            timeout_sec,
            PHASES,
            must_match="the kind of call, its handle, num_sms, top-k, dtypes and row widths",
            misuse="more tokens came than num_worst_tokens or num_max_tokens_per_rank allows",
            rank=rank,
            name="compact exchange",
            steps=STEPS,
        )
        self._memory = memory = RoutedMemory(workspace, rank, inbox_offset(len(workspace)), monitor)
        self._most_sms = most_sms
        with torch.inference_mode(False):
            self._end = CudaCompact(memory) if workspace.is_cuda else HostCompact(memory)
        self._empty = functools.partial(torch.empty, dtype=torch.int32, device=memory.device)
        self.active_ranks: Sequence[int] = range(memory.ranks)
        #: Raises the first fault, if there is one. It does not wait for the stream.
        self.check = monitor.check

    @staticmethod
    def size_for(ranks: int, sms: int, most: int | None = None) -> int:
        """The bytes per rank that `sms` SMs can use; or, as far as it can be less, `most`."""
        ranks = whole_number("num_ranks", ranks, 1, _abi.MAX_RANKS)
        useful = inbox_offset(ranks) + ring_bytes(ranks, min(sms, _abi.MAX_BLOCKS))
        least = inbox_offset(ranks) + ranks * _LEAST_SOURCE_BYTES
        return max(useful if most is None else min(useful, most), least)

    def reset(self, active_ranks: Sequence[int] = ()) -> None:
        """Forget all steps and faults. No rank may be running a step."""
        self._memory.clear()
        self._end.reset()

    def require_idle(self, action: str) -> None:
        """No step stays open."""

    def count(self, ids: torch.Tensor, num_experts: int, ranks: int = 0) -> PickCounts:
        """Where the tokens with these ids go, among these ranks or else `ranks` others. An invalid
        id names no expert. Local."""
        ranks = ranks or self._memory.ranks
        ids, placement = self._memory.check_ids(ids, None), _placement(num_experts, ranks)
        goes_to = self._empty(len(ids), ranks, dtype=torch.bool)
        counts = PickCounts(self._empty(ranks), self._empty(placement.num_experts), goes_to)
        self._end.count(ids, counts, min(ranks, self._most_sms))
        return counts

    def checked(self, sent: CompactRows, tokens: int | None, sf_layout: SfLayout) -> CompactRows:
        """`sent` as `dispatch` takes it. Call this first, to refuse it before `route` is sent."""
        rows, scales, ids, weights = sent
        memory = self._memory
        check_rows("x", rows, tokens, memory.device)
        if scales is not None:
            check_rows("the scales", scales, len(rows), memory.device)
            grouping.scale_matrix(scales, 0, sf_layout)  # Raises if the layout does not suit.
        if ids is not None:
            ids = memory.check_ids(ids, len(rows))
        if weights is not None:
            if ids is None:
                raise ValueError("topk_weights needs topk_idx")
            weights = memory.check_weights(weights, ids.shape)
        return CompactRows(rows, scales, ids, weights)

    def check_route(
        self,
        counts: PickCounts,
        rank: int,
        ranks: int,
        alignment: int,
        room: Room | None,
        cumulative_counts: torch.Tensor | None,
    ) -> range:
        """Raise what `route` would on `rank` of `ranks`. Returns that rank's experts."""
        device, (per_rank, per_expert, goes_to) = self._memory.device, map(dense, counts)
        check_output("num_tokens_per_rank", per_rank, (ranks,), torch.int32, device)
        like = (per_expert.numel(),), torch.int32, device
        check_output("num_tokens_per_expert", per_expert, *like)
        check_output("is_token_in_rank", goes_to, (len(goes_to), ranks), torch.bool, device)
        most = _MAX_TOKENS
        if room is not None:
            most = whole_number("the token maximum", room.tokens, 1, _MAX_TOKENS)
            whole_number("the room for received tokens", room.rows, 1, _MAX_ROWS)
        if len(goes_to) > most:
            raise ValueError(f"{len(goes_to)} tokens exceed the maximum of {most}")
        whole_number("expert_alignment", alignment, 1, 1 << 16)
        experts = _placement(len(per_expert), ranks).experts_of(rank)
        self.check_counts(cumulative_counts, experts)
        return experts

    def check_counts(self, cumulative_counts: torch.Tensor | None, experts: range) -> None:
        """Raise unless they suit these local experts."""
        if cumulative_counts is not None:
            like = (len(experts),), torch.int32, self._memory.device
            check_output("cumulative_local_expert_recv_stats", cumulative_counts, *like)

    def route(
        self,
        counts: PickCounts,
        sms: int,
        *,
        alignment: int = 1,
        room: Room | None = None,
        origin_columns: int = 1,
        origin_stride: int = 0,
        cumulative_counts: torch.Tensor | None = None,
        expands: torch.Tensor | None = None,
    ) -> CompactRoutes:
        """Tell the ranks which tokens they get. Without `room`, the host waits for the counts.

        Given the ids as `expands`, there is a row for each pick, grouped by expert, and each group
        begins at a multiple of `alignment`. A token of source s has the number
        s · `origin_stride` + t in the origins.
        """
        memory, empty, sms = self._memory, self._empty, self._usable(sms)
        counts, place = PickCounts(*map(dense, counts)), (memory.rank, memory.ranks)
        experts = self.check_route(counts, *place, alignment, room, cumulative_counts)
        if expands is not None:
            expands = memory.check_ids(expands, len(counts.goes_to))
            origin_columns = 2 + expands.shape[1]
        routes = self._allocate_routes(counts, experts, int(alignment), room)
        self.check()
        totals = self._end.announce(
            routes, counts, cumulative_counts, sms, expands is not None, waits=room is None
        )
        if totals is not None:
            routes.room, routes.counts = Room(*totals[:2]), totals[2:]
        routes.origins = empty(routes.room.rows, origin_columns)
        routes.arrivals = empty(ceil_div(routes.room.tokens, _abi.WARP_SIZE), memory.ranks, 2)
        self._end.list_rows(routes, origin_stride, sms)
        if expands is not None:
            self._expand(routes, expands, sms)
        return routes

    def dispatch(
        self,
        routes: CompactRoutes,
        sent: CompactRows,
        sms: int,
        sf_layout: SfLayout = SfLayout.layout_linear,
        cumulative_counts: torch.Tensor | None = None,
    ) -> CompactRows:
        """The received rows and scales, their ids (int64 and local, or -1) and FP32 weights.

        Expanded rows have one weight each and no ids, and their padding is zero. Spare rows have
        the ids -1. `cumulative_counts` gains each local expert's picks. The host never waits.
        """
        self._require_own(routes)
        rows, scales, ids, weights = self.checked(sent, len(routes.positions), sf_layout)
        self.check_counts(cumulative_counts, routes.local_experts)
        slots = routes.slots
        if slots is not None and ids is not None and ids.shape[1] != slots.shape[1]:
            raise ValueError(f"top-k must be the handle's, {slots.shape[1]}")
        sent = CompactRows(padded(rows), scales, ids, weights)
        if scales is not None and scales.itemsize != 4:
            sent = sent._replace(
                scales=padded(scales.detach().view(torch.uint8), 4).view(torch.int32)
            )
        got = self._dispatch(routes, sent, self._usable(sms), sf_layout, cumulative_counts)
        if scales is not None and got.scales is not None and scales.itemsize != 4:
            got = got._replace(scales=_cut(got.scales.view(scales.dtype), scales.shape[1]))
        return got._replace(rows=_cut(got.rows, rows.shape[1]))

    def dispatch_words(self, routes: CompactRoutes, words: torch.Tensor, sms: int) -> torch.Tensor:
        """A row of int32 `words` for each received token. Spare rows have any values."""
        sent = CompactRows(self._empty(len(words), 0), words)
        by_token = dataclasses.replace(routes, expanded_rows=None)
        received = self._dispatch(by_token, sent, self._usable(sms), SfLayout.layout_linear).scales
        assert received is not None
        return received

    def combine(
        self,
        routes: CompactRoutes,
        rows: torch.Tensor,
        sms: int,
        weights: torch.Tensor | None = None,
        biases: Sequence[torch.Tensor] = (),
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """For each token the unweighted sum of up to two `biases` and its rows, and that of its
        `weights`, which are shaped like those that a dispatch returns."""
        memory, tokens = self._memory, len(routes.positions)
        self._require_own(routes)
        check_rows("x", rows, routes.rows, memory.device)
        if rows.dtype not in SUMMABLE_DTYPES:
            raise TypeError(f"combine takes BF16, FP16 or FP32, not {rows.dtype}")
        self.check_biases(biases, tokens, rows)
        summed_weights = None
        if weights is not None:
            slots = routes.slots
            top_k = weights.shape[-1] if slots is None else slots.shape[1]
            whole_number("top-k", top_k, 1, MAX_TOP_K)
            weights = memory.check_weights(weights, (routes.rows, top_k)[: 1 + (slots is None)])
            summed_weights = self._empty(tokens, top_k, dtype=torch.float32)
        source, addends = padded(rows), [padded(it) for it in biases]
        sums = self._empty(tokens, source.shape[1], dtype=rows.dtype)
        sms = self._usable(sms)
        self.check()
        given, results = (
            CompactRows(source, weights=weights),
            CompactRows(sums, weights=summed_weights),
        )
        self._end.combine(routes, given, addends, results, sms)
        return _cut(sums, rows.shape[1]), summed_weights

    @staticmethod
    def check_biases(biases: Sequence[torch.Tensor], tokens: int, rows: torch.Tensor) -> None:
        """Raise unless they suit the sums of `rows` for `tokens`."""
        like = (tokens, rows.shape[1]), rows.dtype, rows.device
        if len(biases) > 2 or any((it.shape, it.dtype, it.device) != like for it in biases):
            raise ValueError(
                f"bias must be one or two {rows.dtype} {list(like[0])}, like the result"
            )

    def _allocate_routes(
        self, counts: PickCounts, experts: range, alignment: int, room: Room | None
    ) -> CompactRoutes:
        """The origins and the arrivals stay empty until their sizes are known."""
        ranks, local = self._memory.ranks, len(experts)
        sizes = ranks * ranks, ranks, local, local, 3, 0
        matrix, source_ends, picks, ends, summary, nothing = self._empty(sum(sizes)).split(sizes)
        return CompactRoutes(
            num_experts=len(counts.per_expert),
            local_experts=experts,
            alignment=alignment,
            positions=self._empty(counts.goes_to.shape),
            source_ends=source_ends,
            prefix_matrix=matrix.view(ranks, ranks),
            expert_counts=picks,
            expert_ends=ends,
            summary=summary,
            origins=nothing,
            arrivals=nothing,
            room=room or Room(_MAX_TOKENS, _MAX_ROWS),
        )

    def _dispatch(
        self,
        routes: CompactRoutes,
        sent: CompactRows,
        sms: int,
        sf_layout: SfLayout,
        cumulative_counts: torch.Tensor | None = None,
    ) -> CompactRows:
        empty, count, is_expanded = self._empty, routes.rows, routes.expanded_rows is not None
        scales = ids = weights = None
        if sent.scales is not None:
            matrix = grouping.scale_matrix(sent.scales, count, sf_layout)
            scales = matrix.view(empty(matrix.size // 4).view(torch.uint8))
        if sent.ids is not None and not is_expanded:
            ids = empty(count, sent.ids.shape[1], dtype=torch.int64)
        if sent.weights is not None:
            shape = (count,) if is_expanded else (count, sent.weights.shape[1])
            weights = empty(shape, dtype=torch.float32)
        rows = empty(count, sent.rows.shape[1], dtype=sent.rows.dtype)
        received = CompactRows(rows, scales, ids, weights)
        self.check()
        self._end.dispatch(routes, sent, received, cumulative_counts, sms)
        return received

    def _expand(self, routes: CompactRoutes, ids: torch.Tensor, sms: int) -> None:
        """The ids go ahead of the rows, so that each row is copied straight to its places."""
        sent = CompactRows(self._empty(len(ids), 0), ids=ids)
        received = self._dispatch(routes, sent, sms, SfLayout.layout_linear).ids
        assert received is not None
        self._end.place_picks(routes, received, sms)
        if routes.counts is None:
            experts = len(routes.local_experts)
            rows = grouping.grouped_capacity(received.numel(), experts, routes.alignment)
        else:
            rows = sum(round_up(count, routes.alignment) for count in routes.counts)
        routes.expanded_rows = rows

    def _usable(self, sms: int) -> int:
        return min(whole_number("num_sms", sms, 1, 1 << 31), self._most_sms)

    def _require_own(self, routes: CompactRoutes) -> None:
        if routes.positions.shape[1] != self._memory.ranks:
            raise ValueError("the handle comes from a buffer of another group")


def _placement(num_experts: int, ranks: int) -> ExpertPlacement:
    most = ranks * grouping.MAX_LOCAL_EXPERTS
    return ExpertPlacement(whole_number("num_experts", num_experts, 1, most), ranks)


def _cut(rows: torch.Tensor, columns: int) -> torch.Tensor:
    return rows if rows.shape[1] == columns else rows[:, :columns].contiguous()
