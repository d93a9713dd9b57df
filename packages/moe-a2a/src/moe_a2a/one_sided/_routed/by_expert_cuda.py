"""The launches of the exchange by expert. All that can be worked out ahead is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from mnnvl_memory import settings
from mnnvl_memory.devices import current_stream_handle
from mnnvl_memory.formats import NVFP4_BLOCK_SIZE
from mnnvl_memory.sizes import ceil_div, round_up

from ...quantization import SfLayout
from ...tensors import overlap
from .. import _abi
from .._abi import WARP_SIZE, divisor
from .._protocols import _grid
from .._rank import Halves
from . import abi
from .by_expert_shapes import (
    Answered,
    CombineShape,
    DispatchShape,
    ExpertRows,
    Run,
    Sent,
)
from .memory import Launcher, RoutedMemory, address, dense, padded

#: The flags that a block polls, if there are no more ranks than that.
_MOST_FLAGS = 128
_UNITS_IN_FLIGHT = 4
_CACHE_LINE_BYTES = 128
_PIECES_PER_TASK = 2
#: Sending the weights first saves time once it spares each SM this many bytes of rows.
_PRESUM_BYTES_PER_SM = 128 * 1024


class CudaByExpert(Launcher):
    def __init__(self, memory: RoutedMemory, bank_bytes: int, sms: int, calls_roll: bool) -> None:
        super().__init__(memory)
        self.blocks = sms
        teams = min(max(_MOST_FLAGS // memory.ranks, 1), sms)
        self.schedule = abi.Schedule(
            None, None, bank_bytes, divisor(memory.ranks), divisor(teams), 0, calls_roll
        )
        self._shares_gpu = settings.NUM_SMS.read() is not None
        self._roll_call = None
        if calls_roll:
            step = self.step(triggers_late=self._shares_gpu)
            self._roll_call_args = args = abi.RollCallArgs(step, step.watchdog.timeout_ns // 2)
            threads = round_up(memory.ranks, WARP_SIZE)
            self._roll_call = self.kernels.bind("roll_call", args, 1, threads, 0, True)
        self.follow, self.reset = self.order.follow, self.synchronize

    def begin(self, waited_ns: torch.Tensor | None) -> torch.cuda.Stream:
        """What comes before each send. Returns the stream of the step."""
        self.follow()
        if self._roll_call is not None:
            self._roll_call_args.waited_ns = address(waited_ns)
            self._roll_call()
        return self.order.latest

    def run_on(self, stream: torch.cuda.Stream | None, launch: Callable[[], None]) -> None:
        """The current stream then waits for it, if it is another."""
        assert stream is not None
        if stream.cuda_stream == current_stream_handle(stream.device_index):
            self.follow()
            return launch()
        with torch.cuda.stream(stream):
            self.follow()
            launch()
        return self.follow()

    def plan_dispatch(self, shape: DispatchShape) -> Callable[[Sent, ExpertRows], Run]:
        return _Dispatch(self, shape).start

    def plan_combine(self, shape: CombineShape) -> Callable[[Answered], Run]:
        return _Combine(self, shape).start

    def workers_for(self, tokens: int, hidden: int) -> int:
        """The same in both phases: after a large block, an SM could take two small ones."""
        pieces = ceil_div(2 * hidden, abi.LINE_BYTES)
        return _grid.workers_for(tokens * pieces, self.blocks, _grid.MOST_WORKERS)

    def step_for(self, shape: DispatchShape | CombineShape, pieces: int, workers: int) -> Any:
        _grid.check_task_count(shape.capacity.rows_per_expert * pieces)
        return self.step(
            tokens=shape.tokens,
            pick_count=shape.capacity.top_k,
            rows=divisor(shape.capacity.max_tokens),
            pieces=divisor(pieces),
            workers=workers,
            signature=shape.signature,
            triggers_late=self._shares_gpu,
        )


class _Dispatch:
    def __init__(self, rank: CudaByExpert, shape: DispatchShape) -> None:
        capacity, widths, blocks = shape.capacity, shape.wire_bytes, rank.blocks
        counts, lists, entries, *offsets, _ = (
            rank.memory.inbox_offset + it for it in capacity.dispatch_offsets(widths)
        )
        self._args = args = abi.ByExpertDispatchArgs(
            schedule=rank.schedule,
            counts_offset=counts,
            entries_offset=entries,
            lists_offset=lists,
            local_experts=capacity.local_experts,
            token_bytes=sum(widths),
        )
        self._deliveries: list[abi.Delivery] = []
        pieces = self._describe_deliveries(shape, offsets)
        _grid.check_task_count(capacity.rows_per_expert * pieces)
        workers = rank.workers_for(shape.tokens, shape.columns)

        self._out = out = args.out
        kernel, quantization = "by_expert_dispatch", shape.quantization
        if shape.format == "nvfp4":
            kernel += "_nvfp4"
        if quantization is None or shape.format == "nvfp4":
            piece_bytes = _smallest_pieces(widths, shape.tokens, blocks * workers)
        else:  # The kernel makes the scales.
            kernel, widths, piece_bytes = f"{kernel}_quantizing", widths[:1], [abi.LINE_BYTES]
            out.quantizer = quantization.mirror(capacity.rows_per_expert)
            out.scales_offset = offsets[1]
        firsts = _grid.first_pieces(widths, piece_bytes)
        out.step = rank.step_for(shape, firsts[-1], workers)
        out.experts, out.invalid_id, out.ids_offset = capacity.experts, -1, -1
        out.larger_share = divisor(capacity.local_experts + 1)
        out.smaller_share = divisor(capacity.local_experts)
        out.mask[:] = [0xFFFFFFFF] * len(out.mask)
        out.payload_count = len(widths)
        self._payloads = list(out.payloads)[: len(widths)]
        for payload, width, offset, size in zip(
            self._payloads, widths, offsets, piece_bytes, strict=False
        ):
            payload.offset, payload.row_bytes, payload.piece_bytes = offset, width, size
            payload.unit = _grid.widest_unit(width)
        for payload, first in zip(out.payloads, firsts, strict=False):
            payload.first = first
        self._step, self._schedule = out.step, args.schedule
        threads, shared_bytes = (workers + 1) * WARP_SIZE, 4 * capacity.scratch_words
        self._launch = rank.kernels.bind(kernel, args, blocks, threads, shared_bytes, True)

    def _describe_deliveries(self, shape: DispatchShape, offsets: list[int]) -> int:
        """Returns the pieces of a received row."""
        args, scales, pieces = self._args, shape.scales, 0
        if scales is not None:
            args.scales, args.scale_bytes = scales.mirror(), scales.size
        for index, (width, offset) in enumerate(zip(shape.wire_bytes, offsets, strict=True)):
            is_scales = index == 1 and scales is not None
            if is_scales and shape.sf_layout == SfLayout.layout_column_major:
                args.by_columns = abi.Delivery(None, offset, width)
                args.column_groups = divisor(ceil_div(width // 4, abi.COLUMNS_AT_ONCE))
                self._deliveries.append(args.by_columns)
                continue
            # Only four neighbouring bytes of scales stay together in every layout.
            unit = min(_grid.widest_unit(width), 4 if is_scales else 16)
            piece = WARP_SIZE * unit
            if unit == _abi.VECTOR_BYTES:
                piece = _grid.even_piece(width, _UNITS_IN_FLIGHT * piece, _CACHE_LINE_BYTES)
            args.deliveries[args.delivery_count] = abi.Delivery(
                None, offset, width, unit, piece, pieces, is_scales
            )
            self._deliveries.append(args.deliveries[args.delivery_count])
            args.delivery_count += 1
            pieces += ceil_div(width, piece)
        if shape.format == "nvfp4":
            self._deliveries.append(args.deliveries[1])
            pieces = ceil_div(shape.columns, NVFP4_BLOCK_SIZE * WARP_SIZE)
        args.pieces = divisor(pieces)
        return pieces

    def start(self, sent: Sent, received: ExpertRows) -> Run:
        payloads = [dense(it) for it in sent.payloads]
        return functools.partial(self._run, sent, payloads, received)

    def _run(
        self,
        sent: Sent,
        payloads: list[torch.Tensor],
        received: ExpertRows,
        halves: Halves,
        later_steps: int,
    ) -> None:
        args, routes = self._args, received.routes
        self._step.sends, self._step.waits = halves
        self._schedule.kept, self._schedule.later_steps = routes.kept.data_ptr(), later_steps
        self._schedule.waited_ns = address(sent.waited_ns)
        if halves[0]:
            self._out.ids, self._out.has_wide_ids = sent.ids.data_ptr(), sent.ids.itemsize == 8
            for payload, tensor in zip(self._payloads, payloads, strict=True):
                payload.source = tensor.data_ptr()
        if halves[1]:
            targets = (it for it in received[:3] if it is not None)
            for delivery, target in zip(self._deliveries, targets, strict=True):
                delivery.target = target.data_ptr()
            args.counts = received.counts.data_ptr()
            args.cumulative_counts = address(sent.cumulative_counts)
            args.origins, args.ranges = routes.origins.data_ptr(), routes.ranges.data_ptr()
            if (scales := sent.global_scales) is not None:
                args.global_scales, args.global_scale_stride = scales.data_ptr(), len(scales) > 1
        self._launch()


def _smallest_pieces(widths: list[int], tokens: int, workers: int) -> list[int]:
    """Each payload's piece: the smallest that the workers send in one turn, or else the largest."""
    lines = [WARP_SIZE * _grid.widest_unit(it) for it in widths]
    for units in range(1, _UNITS_IN_FLIGHT + 1):
        sizes = [
            _grid.even_piece(width, line * units, line)
            for width, line in zip(widths, lines, strict=True)
        ]
        if tokens * _grid.first_pieces(widths, sizes)[-1] <= workers:
            break
    return sizes


class _Combine:
    def __init__(self, rank: CudaByExpert, shape: CombineShape) -> None:
        capacity, tokens, blocks = shape.capacity, shape.tokens, rank.blocks
        row_bytes = round_up(shape.hidden * shape.dtype.itemsize, _abi.VECTOR_BYTES)
        pieces, widest = ceil_div(row_bytes, abi.LINE_BYTES), WARP_SIZE // capacity.top_k
        workers = rank.workers_for(tokens, shape.hidden)
        # A task spans more pieces where a token has few picks per rank, unless workers are idle.
        turns = ceil_div(max(tokens, 1) * capacity.ranks * pieces, blocks * workers)
        span = min(ceil_div(_PIECES_PER_TASK * capacity.ranks, capacity.top_k), turns, widest)
        self._args = args = abi.ByExpertCombineArgs(
            step=rank.step_for(shape, pieces, workers),
            schedule=rank.schedule,
            weights_offset=rank.memory.inbox_offset + shape.offsets[1],
            experts=capacity.experts,
            source_rows=capacity.local_experts * capacity.rows_per_expert,
            row_bytes=row_bytes,
            span=span,
            spans=divisor(ceil_div(pieces, span)),
            picks_per_token=divisor(capacity.top_k),
            pieces_per_worker=ceil_div(tokens * pieces, blocks * workers),
        )
        # The ranks that a token goes to, under uniform routing.
        sums = capacity.ranks * (1 - (1 - 1 / capacity.ranks) ** capacity.top_k)
        spared = tokens * (capacity.top_k - sums) * row_bytes
        self._presums = capacity.ranks > 1 and spared >= blocks * _PRESUM_BYTES_PER_SM
        self._step, self._schedule = args.step, args.schedule
        kernel = f"by_expert_combine_{_grid.dtype_name(shape.dtype)}"
        self._launch = rank.kernels.bind(kernel, args, blocks, (workers + 1) * WARP_SIZE, 0, True)

    def start(self, given: Answered) -> Run:
        rows, sums = padded(given.rows), given.output
        if rows.shape[2] != sums.shape[1] or sums.data_ptr() % 16 or overlap(rows, sums):
            sums = rows.new_empty(len(sums), rows.shape[2])
        return functools.partial(self._run, given, rows, sums)

    def _run(
        self,
        given: Answered,
        rows: torch.Tensor,
        sums: torch.Tensor,
        halves: Halves,
        later_steps: int,
    ) -> None:
        args, output = self._args, given.output
        self._step.sends, self._step.waits = halves
        self._schedule.kept, self._schedule.later_steps = given.routes.kept.data_ptr(), later_steps
        self._schedule.waited_ns = address(given.waited_ns)
        args.presums = self._presums and all(halves)
        args.source, args.output = rows.data_ptr(), sums.data_ptr()
        args.ids, args.has_wide_ids = given.ids.data_ptr(), given.ids.itemsize == 8
        args.weights = given.weights.data_ptr()
        self._launch()
        if halves[1] and sums is not output:
            with torch.inference_mode():
                output.copy_(sums[:, : output.shape[1]])
