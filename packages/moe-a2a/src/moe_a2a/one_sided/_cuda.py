"""Turns shapes into launches. All that can be worked out ahead is, so that a call is cheap."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from mnnvl_memory.sizes import ceil_div

from .._scale_structs import Quantizer
from ..quantization import GlobalScale
from . import _abi
from ._kernels import GENERAL, BoundKernel, Geometry, LoadedKernels
from ._layout import sentinel_record_stride
from ._protocols import Options, Protocol, _grid, record_vectors
from ._rank import Halves, RankMemory
from ._shapes import CombineShape, DispatchShape, signature

_MAX_TASKS = 1 << 30
_MAX_WAVES = (1 << 20) - 3


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _set_global_scale(quantizer: Quantizer, scale: GlobalScale) -> None:
    if isinstance(scale, torch.Tensor):
        quantizer.global_scale_tensor = scale.data_ptr()
    else:
        quantizer.global_scale_tensor, quantizer.global_scale_value = None, scale


def _check_task_count(tasks: int, most: int = _MAX_TASKS) -> None:
    if tasks > most:
        raise ValueError(
            f"this step has {tasks} warp-sized pieces, and the kernels count up to {most}: use "
            "fewer tokens, more SMs, or rows of a multiple of 16 bytes"
        )


class CudaRank:
    """A rank's kernels, and the arguments that all of them share."""

    def __init__(self, memory: RankMemory) -> None:
        self.memory = memory
        with torch.inference_mode(False):
            self.anchor = torch.empty(1, device=memory.workspace.device)
        self.general = LoadedKernels(GENERAL, self.anchor)
        self.exact: dict[Geometry, LoadedKernels] = {}
        self.cft: LoadedKernels | None = None
        self.first_endpoint = 0

    def kernels_for(self, protocol: Protocol, options: Options, **shape: int) -> LoadedKernels:
        """`shape` holds the fields of a `Geometry` that the step depends on."""
        geometry = options.geometry
        if protocol == "fence" and geometry is not None and geometry._replace(**shape) == geometry:
            return self.exact[geometry]
        return self.cft if protocol == "cft" and self.cft is not None else self.general

    def step(self, shape: DispatchShape, pieces: int = 1, inbox: str = "control") -> _abi.Step:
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
            groups=memory.layout.groups,
            flags_offset=regions["flags"].offset,
            received_bitmap_offset=regions["received_bitmap"].offset,
            targets_offset=regions["targets"].offset,
            first_endpoint=self.first_endpoint,
            inbox_offset=regions[inbox].offset if inbox in regions else 0,
            counters_offset=regions["counters"].offset,
        )

    def mark_empty_rows(
        self, shape: DispatchShape, ids: torch.Tensor, invalid_id: int, sms: int, pdl: bool
    ) -> None:
        args = _abi.SanitizeArgs(self.step(shape), ids.data_ptr(), invalid_id)
        words = ceil_div(shape.rows, _abi.GROUP_TOKENS) * self.memory.layout.world_size
        self.general.bind("sanitize_ids", args, min(ceil_div(words, 8), sms), 256, 0, pdl)()


class CudaDispatch:
    def __init__(
        self,
        rank: CudaRank,
        shape: DispatchShape,
        offsets: Sequence[int],
        protocol: Protocol,
        options: Options,
    ) -> None:
        layout, quantization = rank.memory.layout, shape.quantization
        sms, self._bulk = options.sms, options.budgeted
        each, extra = divmod(shape.num_experts, layout.world_size)
        self._args = args = _abi.DispatchArgs(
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
        )
        if quantization is not None:
            args.quantizer = quantization.mirror(layout.world_size * shape.rows)
            args.scales_offset = offsets[-1]

        def precedence(index: int) -> tuple[bool, bool, int]:
            is_quantized = quantization is not None and index == len(shape.row_bytes) - 1
            is_packed = protocol == "cft" and shape.row_bytes[index] % _abi.VECTOR_BYTES != 0
            return not is_quantized, is_packed, -shape.row_bytes[index]

        order = sorted(range(len(shape.row_bytes)), key=precedence)
        widths = [shape.row_bytes[index] for index in order]
        for slot, index, width in zip(args.payloads, order, widths, strict=False):
            slot.offset, slot.row_bytes = offsets[index], width
            slot.unit = _grid.widest_unit(width)
        cut = {"fence": self._cut_fence, "sentinel": self._cut_sentinel, "cft": self._cut_cft}
        kernel, grid, pieces = cut[protocol](shape, widths, layout.world_size, sms)
        _check_task_count(layout.world_size * shape.rows * pieces)
        args.step = rank.step(shape, pieces, f"{protocol}_dispatch")
        args.step.signature = signature(shape.rows, shape.shared, protocol, sms)
        args.step.workers = grid.workers

        kernels = rank.kernels_for(
            protocol, options, top_k=shape.top_k, dispatch_row_bytes=widths[0]
        )
        self._launch = kernels.bind(
            kernel, args, grid.blocks, grid.threads, grid.shared_bytes, options.pdl
        )
        self.name = self._launch.name
        self._step = args.step
        self._quantizer = args.quantizer if quantization else None
        self._slots = [
            (slot, index, slot.unit - 1) for slot, index in zip(args.payloads, order, strict=False)
        ]

    def _number(self, first_payload: int, counts: Sequence[int]) -> None:
        """Give consecutive payloads, and the slot after them, their first piece or vector."""
        slots = self._args.payloads[first_payload:]
        for slot, first in zip(slots, itertools.accumulate(counts, initial=0), strict=False):
            slot.first = first

    def _cut_pieces(self, widths: Sequence[int], piece_bytes: Sequence[int]) -> int:
        counts = _grid.count_pieces(widths, piece_bytes)
        self._number(0, counts)
        for slot, size in zip(self._args.payloads, piece_bytes, strict=False):
            slot.piece_bytes = size
        return sum(counts)

    def _pack(self, first_payload: int, widths: Sequence[int]) -> int:
        self._args.first_packed = first_payload
        self._args.record_vectors = vectors = record_vectors(list(widths))
        self._number(first_payload, [ceil_div(width, _abi.VECTOR_BYTES) for width in widths])
        return vectors

    def _cut_fence(
        self, shape: DispatchShape, widths: list[int], ranks: int, sms: int
    ) -> tuple[str, _grid.Grid, int]:
        quantization = shape.quantization
        grid, piece_bytes = _grid.fence_dispatch(
            widths,
            shape.tokens,
            shape.rows,
            ranks,
            sms,
            quantizes=quantization is not None,
            bulk=self._bulk,
        )
        self._args.draws_tickets = _grid.is_long(shape.tokens, widths[0], sms)
        if quantization is not None:
            kernel = f"fence_dispatch_quantizing_{_dtype_name(quantization.dtype)}"
        else:
            kernel = "fence_dispatch_bulk" if grid.bulk else "fence_dispatch"
        return kernel, grid, self._cut_pieces(widths, piece_bytes)

    def _cut_sentinel(
        self, shape: DispatchShape, widths: list[int], ranks: int, sms: int
    ) -> tuple[str, _grid.Grid, int]:
        vectors = self._pack(0, widths)
        self._args.record_stride = sentinel_record_stride(vectors)
        lines = ceil_div(vectors, _abi.WARP_SIZE - 1)
        return "sentinel_dispatch", _grid.sentinel_dispatch(lines, shape.rows, ranks, sms), lines

    def _cut_cft(
        self, shape: DispatchShape, widths: list[int], ranks: int, sms: int
    ) -> tuple[str, _grid.Grid, int]:
        whole = [width for width in widths if width % _abi.VECTOR_BYTES == 0]
        chunks = [_grid.even_piece(width, _abi.STAGE_BYTES, 128) for width in whole]
        pieces = self._cut_pieces(whole, chunks)
        vectors = self._pack(len(whole), widths[len(whole) :])
        self._args.record_stride = vectors * _abi.VECTOR_BYTES
        pieces += vectors > 0
        return "cft_dispatch", _grid.cft(max(shape.rows * pieces, 2 * ranks), sms), pieces

    def __call__(
        self,
        halves: Halves,
        ids: torch.Tensor,
        payloads: Sequence[torch.Tensor],
        stats: torch.Tensor | None,
        global_scale: GlobalScale,
    ) -> None:
        args, step = self._args, self._step
        step.sends, step.waits = halves
        copies = []
        if halves[0]:
            args.ids = ids.data_ptr()
            for slot, index, misalignment in self._slots:
                payload = payloads[index]
                address = payload.data_ptr()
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
        self,
        rank: CudaRank,
        dispatched: DispatchShape,
        shape: CombineShape,
        protocol: Protocol,
        options: Options,
    ) -> None:
        sms, pdl = options.sms, options.pdl
        layout, rows, row_bytes = rank.memory.layout, dispatched.rows, shape.row_bytes
        is_wide = row_bytes % _abi.VECTOR_BYTES == 0
        is_long = _grid.is_long(rows, row_bytes, sms)
        pieces = ceil_div(row_bytes // _abi.VECTOR_BYTES if is_wide else shape.hidden, 32)
        _check_task_count(layout.world_size * rows * pieces)
        chunk_bytes = _grid.even_piece(row_bytes, _abi.STAGE_BYTES, 128)
        variant = ""
        if protocol == "sentinel":
            grid, chunk_bytes = _grid.sentinel_combine(row_bytes, rows, layout.world_size, sms)
        elif protocol == "cft":
            grid = _grid.cft(rows * pieces, sms)
        else:
            grid = _grid.fence_combine(pieces, rows, sms, in_place=False)
            _check_task_count(rows * pieces, _MAX_WAVES * grid.blocks * grid.workers)
            variant = "fp8_" if shape.low_precision else "" if is_wide else "narrow_"
        self._args = args = _abi.CombineArgs(
            step=rank.step(dispatched, pieces, f"{protocol}_combine"),
            region_offset=layout.regions["combine"].offset,
            row_width=row_bytes,
            scaled_fp8=shape.low_precision == "scaled",
            prefetches=options.budgeted and is_long and not shape.grouped,
            chunks=_abi.divisor(ceil_div(row_bytes, chunk_bytes)),
            chunk_bytes=chunk_bytes,
            picks_per_row=_abi.divisor(dispatched.top_k),
        )
        args.step.signature = signature(rows, shape.shared, protocol, sms)
        if shape.quantization is not None:
            args.quantizer = shape.quantization.mirror(dispatched.tokens)

        kernels = rank.kernels_for(
            protocol, options, top_k=dispatched.top_k, combine_row_bytes=row_bytes
        )

        def bind(variant: str, grid: _grid.Grid) -> tuple[BoundKernel, int]:
            kernel = f"{protocol}_combine_{variant}{_dtype_name(shape.dtype)}"
            launch = kernels.bind(kernel, args, grid.blocks, grid.threads, grid.shared_bytes, pdl)
            return launch, grid.workers

        self._converts = bool(shape.low_precision) or shape.grouped
        self._staging = self._in_place = bind(variant, grid)
        if protocol == "fence" and not variant and not shape.grouped:
            grid = _grid.fence_combine(pieces, rows, sms, in_place=True)
            self._in_place = bind("in_place_", grid)
        self.name = self._staging[0].name
        self._step = args.step
        self._quantizer = args.quantizer if shape.quantization else None
        self._misalignment = _abi.VECTOR_BYTES - 1 if is_wide else 0
        own = args.step.control
        self._region = own + args.region_offset
        self._received = range(own + layout.regions["dispatch"].offset, self._region)
        # Peers may write to these while the rows are read. Only staging reads them in time.
        first_unsafe = self._region if protocol == "fence" else self._received.start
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
    ) -> None:
        args, step = self._args, self._step
        step.sends, step.waits = halves
        if halves[0]:
            address, is_dense = partials.data_ptr(), partials.is_contiguous()
            in_place = address == self._region and is_dense and picks is None
            if not in_place and (
                address & self._misalignment or not is_dense or address in self._unsafe
            ):
                partials = partials.clone(memory_format=torch.contiguous_format)
                address = partials.data_ptr()
            args.source, args.stages = address, self._converts or not in_place
            args.stages_own_rows = self._converts or address in self._received
            if picks is not None:
                args.picks = picks.data_ptr()
        aligned = output
        if output.data_ptr() & self._misalignment:
            aligned = torch.empty_like(output)
        args.output = aligned.data_ptr()
        if self._quantizer is not None and output_scales is not None:
            args.output_scales = output_scales.data_ptr()
            _set_global_scale(self._quantizer, global_scale)
        launch, step.workers = self._staging if args.stages else self._in_place
        launch()
        # The waiting half reads this rank's own rows from the source, which may be a copy.
        self._source = None if halves[1] else partials
        if aligned is not output and halves[1]:
            output.copy_(aligned)
