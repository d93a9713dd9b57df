"""Turns shapes into launches. All that can be worked out ahead is, so that a call is cheap."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import torch

from mnnvl_memory import BuildError
from mnnvl_memory.kernels import BoundKernel, LoadedKernels
from mnnvl_memory.sizes import ceil_div

from .._scale_structs import Quantizer
from ..grouping import Groups
from ..quantization import GlobalScale
from ..tensors import overlap
from . import _abi, _kernels
from ._cuda_grouping import CudaGrouping
from ._kernels import Geometry
from ._protocols import PLANNERS, Protocol, _grid, combine_protocol, dispatch_protocol
from ._protocols._options import Options
from ._rank import Halves, RankMemory, received_input_error
from ._shapes import ALL_RANKS, CombineShape, DispatchShape, signature

logger = logging.getLogger(__name__)


def _set_global_scale(quantizer: Quantizer, scale: GlobalScale) -> None:
    if isinstance(scale, torch.Tensor):
        quantizer.global_scale_tensor = scale.data_ptr()
    else:
        quantizer.global_scale_tensor, quantizer.global_scale_value = None, scale


class CudaRank:
    """A rank's kernels, and the arguments that all of them share."""

    def __init__(self, memory: RankMemory) -> None:
        self.memory = memory
        self._device = memory.workspace.device
        self._general = _kernels.load(_kernels.GENERAL, self._device)
        self._by_protocol: dict[Protocol, LoadedKernels] = {}
        self._exact: dict[Geometry, LoadedKernels] = {}
        self._first_endpoint = 0
        self._buffers = _kernels.max_shared_bytes(self._device) // _abi.STAGE_BYTES

    def reset(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()

    def load_exact_kernels(self, geometry: Geometry) -> bool:
        try:
            if geometry not in self._exact:
                self._exact[geometry] = _kernels.load(geometry.library(), self._device)
        except BuildError as error:
            logger.warning("using the general kernels for %s, because %s", geometry, error)
        return geometry in self._exact

    def load_cft_kernels(self, first_endpoint: int) -> None:
        self._by_protocol["cft"] = _kernels.load(_kernels.CFT, self._device)
        self._first_endpoint = first_endpoint

    def plan_dispatch(
        self, shape: DispatchShape, offsets: Sequence[int], options: Options
    ) -> CudaDispatch:
        return CudaDispatch(self, shape, offsets, options._replace(most_buffers=self._buffers))

    def plan_combine(
        self, dispatched: DispatchShape, shape: CombineShape, options: Options
    ) -> CudaCombine:
        return CudaCombine(self, dispatched, shape, options)

    def mark_empty_rows(
        self, shape: DispatchShape, ids: torch.Tensor, invalid_id: int, options: Options
    ) -> None:
        args = _abi.SanitizeArgs(self.step(shape, options), ids.data_ptr(), invalid_id)
        words = ceil_div(shape.rows, _abi.GROUP_TOKENS) * self.memory.layout.world_size
        blocks = min(ceil_div(words, 8), options.sms)
        self._general.launch("sanitize_ids", args, blocks, 256, 0, options.pdl)

    def plan_grouping(self, like: Groups, options: Options) -> CudaGrouping:
        return CudaGrouping(self._general, options.sms, options.pdl, like)

    def bind(
        self, protocol: Protocol, launch: _grid.Launch, args: Any, options: Options, **shape: int
    ) -> BoundKernel:
        """`shape` holds the fields of a `Geometry` that the step depends on."""
        kernels, geometry = self._by_protocol.get(protocol, self._general), options.geometry
        if protocol == "fence" and geometry is not None and geometry._replace(**shape) == geometry:
            kernels = self._exact[geometry]
        kernel, grid = launch
        return kernels.bind(kernel, args, grid.blocks, grid.threads, grid.shared_bytes, options.pdl)

    def step(
        self, shape: DispatchShape, options: Options, pieces: int = 1, inbox: str = "control"
    ) -> _abi.Step:
        memory, regions = self.memory, self.memory.layout.regions
        base, stride = memory.workspace.data_ptr(), memory.workspace.stride(0)
        return _abi.Step(
            peers=_abi.Peers(base, stride),
            watchdog=memory.monitor.watchdog,
            control=base + memory.rank * stride,
            rank=memory.rank,
            rank_count=memory.layout.world_size,
            tokens=shape.tokens,
            pick_count=shape.top_k,
            rows=_abi.divisor(shape.rows),
            pieces=_abi.divisor(pieces),
            other_ranks=_abi.divisor(max(memory.layout.world_size - 1, 1)),
            groups=memory.layout.groups,
            flags_offset=regions["flags"].offset,
            received_bitmap_offset=regions["received_bitmap"].offset,
            targets_offset=regions["targets"].offset,
            first_endpoint=self._first_endpoint,
            inbox_offset=regions[inbox].offset if inbox in regions else 0,
            counters_offset=regions["counters"].offset,
            relays=_grid.relays(memory.layout.world_size),
            triggers_late=options.shares_gpu,
        )


class CudaDispatch:
    def __init__(
        self, rank: CudaRank, shape: DispatchShape, offsets: Sequence[int], options: Options
    ) -> None:
        layout, quantization = rank.memory.layout, shape.quantization
        protocol = dispatch_protocol(shape, layout, options.thresholds, options.sms)
        cut = PLANNERS[protocol].cut_dispatch(shape, layout.world_size, options)
        _grid.check_task_count(layout.world_size * shape.rows * cut.pieces)
        each, extra = divmod(shape.num_experts, layout.world_size)
        self._args = args = _abi.DispatchArgs(
            step=rank.step(shape, options, cut.pieces, f"{protocol}_dispatch"),
            experts=shape.num_experts,
            larger_ranks=extra,
            larger_share=_abi.divisor(each + 1),
            smaller_share=_abi.divisor(max(each, 1)),
            mask=tuple(shape.rank_mask >> bit & 0xFFFFFFFF for bit in range(0, _abi.MAX_RANKS, 32)),
            route_inbox_offset=layout.regions["route_inbox"].offset,
            invalid_id=shape.invalid_id,
            ids_offset=-1 if shape.ids_payload is None else offsets[shape.ids_payload],
            stats_count=shape.stats_count,
            stats_offset=layout.regions["stats"].offset,
            payload_count=len(shape.row_bytes),
            draws_tickets=cut.draws_tickets,
            may_be_masked=options.may_be_masked or shape.rank_mask != ALL_RANKS,
            first_packed=cut.first_packed,
            record_vectors=cut.record_vectors,
            record_stride=cut.record_stride,
            token_bytes=shape.token_bytes,
        )
        self._signature = signature(shape.rows, shape.shared, protocol, options.sms)
        args.step.workers = cut.launch.grid.workers
        if quantization is not None:
            args.quantizer = quantization.mirror(layout.world_size * shape.rows)
            args.scales_offset = offsets[-1]
        slots = list(args.payloads)
        for slot, index in zip(slots, cut.order, strict=False):
            slot.offset, slot.row_bytes = offsets[index], shape.row_bytes[index]
            slot.unit = _grid.widest_unit(slot.row_bytes)
        for slot, first in zip(slots, cut.firsts, strict=False):
            slot.first = first
        for slot, piece_bytes in zip(slots, cut.piece_bytes, strict=False):
            slot.piece_bytes = piece_bytes

        exact = {"top_k": shape.top_k, "dispatch_row_bytes": slots[0].row_bytes}
        self._launch = rank.bind(protocol, cut.launch, args, options, **exact)
        self.name = self._launch.name
        self.protocol: str = protocol
        self._step = args.step
        self._quantizer = args.quantizer if quantization else None
        self._slots = [
            (it, index, it.unit - 1) for it, index in zip(slots, cut.order, strict=False)
        ]
        received = rank.memory.addresses_before_combine()
        self._received = received.start, received.stop  # Asking a range takes twice as long.
        self._shape = shape

    def __call__(
        self,
        halves: Halves,
        ids: torch.Tensor,
        payloads: Sequence[torch.Tensor],
        stats: torch.Tensor | None,
        global_scale: GlobalScale,
        label: int,
    ) -> None:
        args, step = self._args, self._step
        step.sends, step.waits = halves
        step.signature = self._signature ^ label
        copies = []
        if halves[0]:
            is_wide = ids.itemsize == 8
            if is_wide and self.protocol == "cft":  # The copy engine cannot narrow them.
                (ids, payloads), is_wide = self._shape.with_narrow_ids(ids, payloads), False
            args.ids, args.has_wide_ids = ids.data_ptr(), is_wide
            first_received, end_of_received = self._received
            for slot, index, misalignment in self._slots:
                payload = payloads[index]
                address = payload.data_ptr()
                if first_received <= address < end_of_received:
                    raise received_input_error()
                if address & misalignment or not payload.is_contiguous():
                    copies.append(payload.clone(memory_format=torch.contiguous_format))
                    address = copies[-1].data_ptr()
                slot.source = address
            if stats is not None:
                args.stats = stats.data_ptr()
            if self._quantizer is not None:
                _set_global_scale(self._quantizer, global_scale)
        self._launch()


class CudaCombine:
    def __init__(
        self, rank: CudaRank, dispatched: DispatchShape, shape: CombineShape, options: Options
    ) -> None:
        layout, rows, row_bytes = rank.memory.layout, dispatched.rows, shape.row_bytes
        pieces = _grid.sum_pieces(shape)
        _grid.check_task_count(layout.world_size * rows * pieces)
        protocol = combine_protocol(shape, rows, layout, options.thresholds, options.sms)
        cut = PLANNERS[protocol].cut_combine(shape, dispatched, layout.world_size, options)
        chunk_bytes = cut.chunk_bytes or row_bytes
        self._args = args = _abi.CombineArgs(
            step=rank.step(dispatched, options, ceil_div(pieces, cut.span), f"{protocol}_combine"),
            region_offset=layout.regions["combine"].offset,
            row_width=row_bytes,
            scaled_fp8=shape.low_precision == "scaled",
            prefetches=cut.prefetches,
            chunks=_abi.divisor(ceil_div(row_bytes, chunk_bytes)),
            chunk_bytes=chunk_bytes,
            wire_row_bytes=shape.wire_row_bytes,
            picks_per_row=_abi.divisor(dispatched.top_k),
        )
        args.step.signature = signature(rows, shape.shared, protocol, options.sms)
        if shape.quantization is not None:
            args.quantizer = shape.quantization.mirror(dispatched.tokens)
        if shape.weighs_late:
            args.weights_offset, size = layout.regions["weights"]
            args.weights_stride = size // layout.world_size

        exact = {"top_k": dispatched.top_k, "combine_row_bytes": row_bytes}
        self._staging, self._in_place = (
            (rank.bind(protocol, launch, args, options, **exact), launch.grid.workers)
            for launch in (cut.launch, cut.in_place or cut.launch)
        )
        self.name = self._staging[0].name
        self.protocol: str = protocol
        self._converts = bool(shape.low_precision) or shape.grouped
        self._step = args.step
        self._quantizer = args.quantizer if shape.quantization else None
        self._misalignment = _abi.VECTOR_BYTES - 1 if _grid.has_whole_vectors(row_bytes) else 0
        own = args.step.control
        self._region = own + args.region_offset
        self._received = range(own + layout.regions["dispatch"].offset, self._region)
        # Peers may write to these while the rows are read. Only staging reads them in time.
        first_unsafe = self._region if cut.chunk_bytes is None else self._received.start
        self._unsafe = range(first_unsafe, own + layout.size)
        self._source: torch.Tensor | None = None

    def __call__(
        self,
        halves: Halves,
        partials: torch.Tensor,
        output: torch.Tensor,
        picks: torch.Tensor | None,
        output_scales: torch.Tensor | None,
        global_scale: GlobalScale,
        weights: torch.Tensor | None,
    ) -> None:
        args, step = self._args, self._step
        step.sends, step.waits = halves
        if weights is not None:  # Staging needs the peers' weights, so it belongs to the wait.
            args.weights, step.sends = weights.data_ptr() if halves[0] else None, halves[1]
        if halves[0]:
            address, is_dense = partials.data_ptr(), partials.is_contiguous()
            in_place = address == self._region and is_dense and picks is None
            if not in_place and (
                address & self._misalignment
                or not is_dense
                or address in self._unsafe
                or overlap(partials, output)  # Sums are stored while other rows are still read.
                or (output_scales is not None and overlap(partials, output_scales))
            ):
                partials = partials.clone(memory_format=torch.contiguous_format)
                address = partials.data_ptr()
            args.source, args.stages = address, self._converts or not in_place
            args.stages_own_rows = self._converts or address in self._received
            if picks is not None:
                args.picks = picks.data_ptr()
        aligned, target = output, output.data_ptr()
        if target & self._misalignment:
            aligned = torch.empty_like(output)
            target = aligned.data_ptr()
        args.output = target
        if self._quantizer is not None and output_scales is not None:
            args.output_scales = output_scales.data_ptr()
            _set_global_scale(self._quantizer, global_scale)
        launch, step.workers = self._staging if args.stages else self._in_place
        launch()
        # The waiting half reads this rank's own rows from the source, which may be a copy.
        self._source = None if halves[1] else partials
        if aligned is not output and halves[1]:
            output.copy_(aligned)
