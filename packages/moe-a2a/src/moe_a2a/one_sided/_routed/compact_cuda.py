"""The launches of the compact exchange."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from mnnvl_memory.sizes import ceil_div

from ...grouping import MAX_LOCAL_EXPERTS
from .._abi import VECTOR_BYTES, WARP_SIZE, divisor
from .._protocols import _grid
from . import abi
from .compact_routes import CompactRoutes, CompactRows, PickCounts, signature_of
from .memory import Launcher, RoutedMemory, address

_THREADS = 1024
_FEWEST_WORKERS, _MOST_WORKERS = 4, 22
_LEAD = 2  # Enough waves to hide a release; more would not stay in L2.
_WIDE_SPAN = 4
_MOST_WAVES = (1 << 20) - 3
_SCALE_WORDS_PER_PIECE = 2 * WARP_SIZE


def _lead(ranks: int) -> int:
    return 2 * _LEAD if _grid.relays(ranks) else _LEAD


def _combine_span(ranks: int) -> int:
    return _WIDE_SPAN if ranks <= 2 else 1


def _worker_bytes(ranks: int, lines_per_wave: int) -> int:
    return (2 * _lead(ranks) + 2) * lines_per_wave * abi.LINE_BYTES


def ring_bytes(ranks: int, sms: int) -> int:
    """The inbox with which `sms` SMs run at full speed."""
    lines_per_wave = max(_WIDE_SPAN, ranks * _combine_span(ranks))
    return sms * _MOST_WORKERS * _worker_bytes(ranks, lines_per_wave)


def _ids(ids: torch.Tensor | None) -> abi.Ids:
    return abi.Ids() if ids is None else abi.Ids(ids.data_ptr(), ids.itemsize == 8)


class CudaCompact(Launcher):
    def __init__(self, memory: RoutedMemory) -> None:
        super().__init__(memory)
        self._totals = torch.zeros(
            2 + MAX_LOCAL_EXPERTS, dtype=torch.int32, device="cpu", pin_memory=True
        )
        self.reset = self.synchronize

    def count(self, ids: torch.Tensor, counts: PickCounts, blocks: int) -> None:
        ranks = len(counts.per_rank)
        placement = abi.Placement(*divmod(len(counts.per_expert), ranks))
        args = abi.CountArgs(_ids(ids), placement, ranks, *ids.shape, *map(address, counts))
        self.kernels.launch("count_picks", args, blocks, _THREADS, 4 * (placement.each + 1))

    def announce(
        self,
        routes: CompactRoutes,
        counts: PickCounts,
        cumulative_counts: torch.Tensor | None,
        sms: int,
        expands: bool,
        waits: bool,
    ) -> list[int] | None:
        """If it `waits`: the most tokens, the rows, and each local expert's count."""
        args = self._route_args(routes)
        args.step.signature = signature_of(f"route {routes.num_experts} {expands}", sms)
        args.per_rank, args.per_expert, args.goes_to = map(address, counts)
        args.cumulative_counts, args.expands = address(cumulative_counts), expands
        if waits:
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "a dispatch that waits for its counts cannot be captured: pass a handle, "
                    "num_worst_tokens or do_cpu_sync=False"
                )
            args.for_host = self._totals.data_ptr()
        self.order.follow()
        self.kernels.launch("announce_routes", args, min(self.memory.ranks, sms), _THREADS)
        if not waits:
            return None
        self.synchronize()
        self.memory.monitor.check()
        return self._totals[: 2 + len(routes.local_experts)].tolist()

    def list_rows(self, routes: CompactRoutes, origin_stride: int, sms: int) -> None:
        args = self._route_args(routes)
        args.origin_stride = origin_stride
        self.kernels.launch("list_rows", args, sms, _THREADS)

    def place_picks(self, routes: CompactRoutes, ids: torch.Tensor, sms: int) -> None:
        args = self._route_args(routes)
        args.received_ids, args.step.pick_count = ids.data_ptr(), ids.shape[1]
        self.kernels.launch("place_picks", args, sms, _THREADS)

    def dispatch(
        self,
        routes: CompactRoutes,
        sent: CompactRows,
        received: CompactRows,
        cumulative_counts: torch.Tensor | None,
        sms: int,
    ) -> None:
        args = self._stream_args(routes, sent, received)
        args.ids, args.target_ids = _ids(sent.ids), address(received.ids)
        args.first_expert, args.local_experts = (
            routes.local_experts.start,
            len(routes.local_experts),
        )
        args.expert_ends, args.alignment = routes.expert_ends.data_ptr(), routes.alignment
        args.expert_counts = routes.expert_counts.data_ptr()
        args.cumulative_counts = address(cumulative_counts)
        if sent.ids is not None:
            args.step.pick_count = sent.ids.shape[1]
        if sent.scales is not None and received.scales is not None:
            args.scales, args.target_scales = sent.scales.data_ptr(), received.scales.data_ptr()
            args.scale_words = sent.scales.shape[1]
            args.scale_strides[:] = sent.scales.stride()
            args.target_scale_strides[:] = received.scales.stride()
        tail = max(ceil_div(args.scale_words, _SCALE_WORDS_PER_PIECE), sent.ids is not None)
        step = f"dispatch {routes.expanded_rows is None} {args.step.pick_count}"
        args.step.signature = signature_of(step, sms, sent.rows, sent.scales, sent.weights)
        variant = "" if routes.expanded_rows is None else "_expanded"
        self._stream(f"compact_dispatch{variant}", routes, args, tail, sms, _WIDE_SPAN, cells=1)

    def combine(
        self,
        routes: CompactRoutes,
        given: CompactRows,
        biases: Sequence[torch.Tensor],
        sums: CompactRows,
        sms: int,
    ) -> None:
        args, dtype = self._stream_args(routes, given, sums), given.rows.dtype
        args.biases[: len(biases)] = [it.data_ptr() for it in biases]
        if sums.weights is not None:
            args.step.pick_count = sums.weights.shape[1]
        args.step.signature = signature_of("combine", sms, sums.rows, sums.weights)
        is_expanded, ranks = routes.expanded_rows is not None, self.memory.ranks
        span = _combine_span(ranks) if dtype == torch.bfloat16 and not is_expanded else 1
        variant = "_expanded" if is_expanded else "_spanning" if span > 1 else ""
        kernel = f"compact_combine{variant}_{_grid.dtype_name(dtype)}"
        self._stream(kernel, routes, args, sums.weights is not None, sms, span, cells=ranks)

    def _step(self, routes: CompactRoutes) -> Any:
        return self.step(tokens=len(routes.positions), relays=_grid.relays(self.memory.ranks))

    def _route_args(self, routes: CompactRoutes) -> abi.RouteArgs:
        memory = self.memory
        return abi.RouteArgs(
            step=self._step(routes),
            placement=abi.Placement(*divmod(routes.num_experts, memory.ranks)),
            positions=routes.positions.data_ptr(),
            inbox_stride=memory.inbox_bytes // memory.ranks // VECTOR_BYTES * VECTOR_BYTES,
            room_for_tokens=routes.room.tokens,
            room_for_rows=routes.room.rows,
            alignment=routes.alignment,
            summary=routes.summary.data_ptr(),
            source_ends=routes.source_ends.data_ptr(),
            prefix_matrix=routes.prefix_matrix.data_ptr(),
            expert_counts=routes.expert_counts.data_ptr(),
            expert_ends=routes.expert_ends.data_ptr(),
            arrivals=routes.arrivals.data_ptr(),
            origins=routes.origins.data_ptr(),
            origin_columns=routes.origins.shape[-1],
        )

    def _stream_args(
        self, routes: CompactRoutes, source: CompactRows, target: CompactRows
    ) -> abi.StreamArgs:
        args = abi.StreamArgs(
            step=self._step(routes),
            summary=routes.summary.data_ptr(),
            arrivals=routes.arrivals.data_ptr(),
            positions=routes.positions.data_ptr(),
            prefix_matrix=routes.prefix_matrix.data_ptr(),
            token_bytes=source.token_bytes,
            rows=routes.rows,
            lead=_lead(self.memory.ranks),
            row_bytes=source.rows.shape[1] * source.rows.itemsize,
            source=source.rows.data_ptr(),
            target=target.rows.data_ptr(),
            weights=address(source.weights),
            target_weights=address(target.weights),
        )
        if (slots := routes.slots) is not None:
            args.slots, args.slots_stride = slots.data_ptr(), routes.origins.shape[1]
            args.step.pick_count, args.picks_per_token = slots.shape[1], divisor(slots.shape[1])
        return args

    def _stream(
        self,
        kernel: str,
        routes: CompactRoutes,
        args: abi.StreamArgs,
        tail_pieces: int,
        sms: int,
        span: int,
        cells: int,
    ) -> None:
        """In each wave of the ring, a worker has `cells` of `span` lines. The grid follows from
        what all ranks share. A small inbox has fewer workers."""
        fitting = self.memory.inbox_bytes // _worker_bytes(self.memory.ranks, cells * span)
        workers = min(max(fitting // sms, _FEWEST_WORKERS), _MOST_WORKERS)
        blocks = min(sms, fitting // workers)
        args.value_pieces = ceil_div(args.row_bytes, span * abi.LINE_BYTES)
        pieces = args.value_pieces + tail_pieces
        _grid.check_task_count(
            routes.room.tokens * pieces, min(_MOST_WAVES * blocks * workers, 1 << 30)
        )
        args.step.pieces, args.step.workers = divisor(pieces), workers
        self.order.follow()
        self.kernels.launch(kernel, args, blocks, (workers + 2) * WARP_SIZE)
