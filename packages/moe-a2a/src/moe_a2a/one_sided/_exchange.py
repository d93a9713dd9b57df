"""One rank's end of the one-sided all-to-all, for code that builds backends on it.

Shapes are checked once and become plans; a round then runs a dispatch plan and a combine plan.
Tensors handed to a plan must have the shape that it was made for.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from mnnvl_memory.devices import available_sms
from mnnvl_memory.faults import FaultMonitor
from mnnvl_memory.settings import whole_number

from .. import grouping
from .._counters import Counters
from ..quantization import GlobalScale
from ..tensors import overlap
from . import _abi
from ._cuda import CudaRank
from ._host import HostRank
from ._kernels import Geometry
from ._layout import WorkspaceLayout
from ._masks import rank_bits
from ._protocols import PLANNERS
from ._protocols._options import Options
from ._rank import BOTH, SEND, WAIT, CombineStep, DispatchStep, GroupingStep, Rank, RankMemory
from ._shapes import ALL_RANKS, CombineShape, DispatchShape

_IDLE, _DISPATCH_SENT, _OPEN, _COMBINE_SENT = (
    "no round is open",
    "a dispatch has been sent and not waited for",
    "a round is open on this workspace and has not been combined",
    "a combine has been sent and not waited for",
)


def usable_sms(device: torch.device, num_sms: int | None) -> int:
    """The SMs that a step may use on the current stream, within a budget of `num_sms`."""
    if num_sms is not None:
        num_sms = whole_number("num_sms", num_sms, 1, 1 << 31)
    most = min(available_sms(device), _abi.MAX_BLOCKS) if device.type == "cuda" else 1
    return min(most, num_sms or most)


@dataclass(eq=False)
class CombinePlan:
    protocol: str
    step: CombineStep
    output_shape: tuple[int, int]
    output_dtype: torch.dtype


@dataclass(eq=False)
class DispatchPlan:
    """`payloads` are `[ranks * rows, columns]` views of the receive region."""

    shape: DispatchShape
    options: Options
    protocol: str
    step: DispatchStep
    payloads: list[torch.Tensor]
    scales: torch.Tensor | None
    stats: torch.Tensor | None
    combines: dict[tuple[CombineShape, bool], CombinePlan] = field(default_factory=dict)
    #: The latest way in which its rows were grouped.
    grouping: tuple[grouping.GroupLayout, GroupingStep] | None = None


class Exchange:
    """Rounds over `workspace`: uint8 `[ranks, bytes]`, row r being rank r's memory.

    Every rank calls `reset`, and all meet at a barrier, before the first round. Call `check` before
    each step: one that follows a fault sends nothing and gives NaN.
    """

    def __init__(
        self,
        workspace: torch.Tensor,
        layout: WorkspaceLayout,
        rank: int,
        *,
        timeout_sec: float | None = None,
    ) -> None:
        _check_workspace(workspace, layout, rank)
        self.layout, self.rank, self.device = layout, rank, workspace.device
        must_match = (
            "the layer or instance that is called, runtime_max_tokens_per_rank, top-k, "
            "dtypes and row widths"
        )
        self._monitor = FaultMonitor(
            self.device,
            timeout_sec,
            _abi.PHASES,
            must_match=must_match,
            rank=rank,
            name="one-sided all-to-all",
            steps=("dispatch", "combine"),
            protocols=_abi.PROTOCOLS if workspace.is_cuda else ("host",),
        )
        with torch.inference_mode(False):
            self._memory = memory = RankMemory(workspace, layout, rank, self._monitor)
            self._end: Rank = CudaRank(memory) if workspace.is_cuda else HostRank(memory)
        self._addresses = range(workspace.data_ptr(), workspace[-1].data_ptr() + layout.size)
        self._active = (1 << layout.world_size) - 1
        self._state = _IDLE
        self._unfinished: tuple[object, ...] = ()
        #: The dispatch of the open round.
        self.round: DispatchPlan | None = None
        #: Raises the workspace's first fault, if there is one. It does not wait for the stream.
        self.check = self._monitor.check

    def reset(self, active_ranks: Iterable[int] | None = None) -> None:
        """Forget all rounds and faults. No rank may be running one. Returns when that is done."""
        if active_ranks is not None:
            self._active = rank_bits(active_ranks, self.layout.world_size)
        own = self._memory.workspace[self.rank]
        with torch.inference_mode(False):
            self._monitor.reset()  # First, since it refuses a forked child.
            own[: self.layout.regions["dispatch"].offset].zero_()
            for protocol, planner in PLANNERS.items():
                if (byte := planner.RESTING_BYTE) is not None:
                    for phase in planner.inbox_bytes(self.layout):
                        self._memory.region(f"{protocol}_{phase}")[self.rank].fill_(byte)
        self._state, self.round, self._unfinished = _IDLE, None, ()
        self._write_active_ranks(regrouped=False)
        self._end.reset()

    def load_exact_kernels(self, geometry: Geometry) -> bool:
        """Compile and load the kernels for one geometry. False if the general ones must do."""
        return self._end.load_exact_kernels(geometry)

    def load_cft_kernels(self, first_endpoint: int) -> None:
        """Allow CFT plans. Rank r's memory is bound to endpoint `first_endpoint + r`."""
        self._end.load_cft_kernels(first_endpoint)

    @property
    def active_ranks(self) -> list[int]:
        return [rank for rank in range(self.layout.world_size) if self._active >> rank & 1]

    def set_active_ranks(self, ranks: Iterable[int]) -> None:
        """From the next round on, in captured graphs too, only `ranks` take part.

        Each of `ranks` calls this between the same two rounds, with no barrier.
        """
        mask = rank_bits(ranks, self.layout.world_size)
        self._check_own_bit(mask)
        self.require_idle("changing the active ranks")
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("the active ranks cannot change while a graph is being captured")
        self._active = mask
        self._write_active_ranks(regrouped=True)

    def counters(self) -> Counters:
        return Counters.of(self._monitor.tally, self.layout.world_size)

    def require_idle(self, action: str) -> None:
        if self._state is not _IDLE:
            raise self._out_of_order(action)

    def plan_dispatch(self, shape: DispatchShape, options: Options) -> DispatchPlan:
        layout, memory = self.layout, self._memory
        if not 1 <= shape.rows <= layout.max_tokens:
            raise ValueError(
                f"runtime_max_tokens_per_rank must be from 1 to {layout.max_tokens}, not "
                f"{shape.rows}"
            )
        if shape.stats_count > layout.stats_count:
            raise ValueError(
                f"there are {shape.stats_count} statistics, but eplb_stats_num_experts is "
                f"{layout.stats_count}"
            )
        self._check_own_bit(shape.rank_mask)
        offsets, rows = self._place(shape), layout.world_size * shape.rows
        step = self._end.plan_dispatch(shape, offsets, options)
        with torch.inference_mode(False):
            payloads = [
                memory.rows_at(self.rank, offset, rows, row_bytes).view(dtype)
                for offset, row_bytes, dtype in zip(
                    offsets, shape.row_bytes, shape.dtypes, strict=False
                )
            ]
            scales = stats = None
            if shape.quantization is not None:
                matrix = shape.quantization.scales(rows)
                scales = matrix.view(memory.rows_at(self.rank, offsets[-1], 1, matrix.size)[0])
            if shape.stats_count:
                offset, row_bytes = layout.regions["stats"].offset, 4 * shape.stats_count
                stats = memory.rows_at(self.rank, offset, layout.world_size, row_bytes)
                stats = stats.view(torch.int32)
        return DispatchPlan(shape, options, step.protocol, step, payloads, scales, stats)

    def plan_combine(self, shape: CombineShape, pdl: bool) -> CombinePlan:
        """A combine for the open round. The round's dispatch plan keeps it."""
        dispatch = self.open_round("combine")
        if plan := dispatch.combines.get((shape, pdl)):
            return plan
        self._check_combine_width(dispatch.shape.rows, shape.row_bytes)
        if shape.weighs_late and dispatch.shape.top_k > (self.layout.top_k or 0):
            raise ValueError(f"the layout has no room for {dispatch.shape.top_k} weights per token")
        step = self._end.plan_combine(dispatch.shape, shape, dispatch.options._replace(pdl=pdl))
        columns, dtype = shape.hidden, shape.dtype
        if shape.quantization is not None:
            columns, dtype = shape.quantization.row_bytes, shape.quantization.values_dtype
        plan = CombinePlan(step.protocol, step, (dispatch.shape.tokens, columns), dtype)
        dispatch.combines[shape, pdl] = plan
        return plan

    def open_round(self, action: str) -> DispatchPlan:
        """The dispatch of the open round, which `action` needs."""
        if self._state is not _OPEN or self.round is None:
            self.check()
            raise self._out_of_order(action)
        return self.round

    def dispatch(
        self,
        plan: DispatchPlan,
        ids: torch.Tensor,
        payloads: Sequence[torch.Tensor],
        stats: torch.Tensor | None = None,
        global_scale: GlobalScale = 1.0,
        wait: bool = True,
        label: int = 0,
    ) -> None:
        """Open a round. Without `wait`, call `wait`.

        `ids` and `stats` are contiguous int32. The ids may be int64, and then stand for their
        payload too. `label` is 32 bits that say whose round this is: ranks compare it.
        """
        if self._state is not _IDLE:
            raise self._out_of_order("dispatch")
        if plan.shape.rank_mask != ALL_RANKS and ids.is_cuda:
            _refuse_capture()
        plan.step(BOTH if wait else SEND, ids, payloads, stats, global_scale, label)
        self.round = plan
        if wait:
            self._state = _OPEN
        else:
            self._state, self._unfinished = _DISPATCH_SENT, (plan.step, ids, (), None, 1.0, label)

    def combine(
        self,
        plan: CombinePlan,
        partials: torch.Tensor,
        output: torch.Tensor,
        picks: torch.Tensor | None = None,
        output_scales: torch.Tensor | None = None,
        global_scale: GlobalScale = 1.0,
        wait: bool = True,
        weights: torch.Tensor | None = None,
    ) -> None:
        """Close the round. `output` is contiguous. Without `wait`, call `wait`.

        A plan that `weighs_late` takes the own tokens' `weights`, as contiguous FP32.
        """
        if self._state is not _OPEN:
            raise self._out_of_order("combine")
        self.check_apart("output", output)
        if output_scales is not None:
            self.check_apart("output_scales", output_scales)
            if overlap(output, output_scales):
                raise ValueError("output_scales must not overlap output")
        arguments = partials, output, picks, output_scales, global_scale, weights
        plan.step(BOTH if wait else SEND, *arguments)
        if wait:
            self._state, self.round = _IDLE, None
        else:
            self._state, self._unfinished = _COMBINE_SENT, (plan.step, *arguments)

    def wait(self) -> None:
        """Run the waiting half of the dispatch or combine that was only sent."""
        if not self._unfinished:
            raise self._out_of_order("wait")
        (step, *arguments), self._unfinished = self._unfinished, ()
        step(WAIT, *arguments)  # type: ignore[operator]
        if self._state is _DISPATCH_SENT:
            self._state = _OPEN
        else:
            self._state, self.round = _IDLE, None

    def combine_buffer(self, rows: int, hidden: int, dtype: torch.dtype) -> torch.Tensor:
        """The combine region as `[ranks * rows, hidden]`. Partials there are not copied."""
        self._check_combine_width(rows, hidden * dtype.itemsize)
        offset, all_rows = self.layout.regions["combine"].offset, self.layout.world_size * rows
        with torch.inference_mode(False):
            return self._memory.rows_at(self.rank, offset, all_rows, hidden * dtype.itemsize).view(
                dtype
            )

    def mark_empty_rows(self, ids: torch.Tensor, invalid_id: int, pdl: bool) -> None:
        """In contiguous int32 `ids` of the open round, overwrite the rows that hold no token."""
        dispatch = self.open_round("marking empty rows")
        self._end.mark_empty_rows(
            dispatch.shape, ids, invalid_id, dispatch.options._replace(pdl=pdl)
        )

    def fill_groups(self, groups: grouping.Groups) -> None:
        """`groups.fill()`, if its sources are payloads of the open round."""
        dispatch = self.open_round("grouping")
        if dispatch.grouping is None or dispatch.grouping[0] != groups.layout:
            dispatch.grouping = groups.layout, self._end.plan_grouping(groups, dispatch.options)
        dispatch.grouping[1](groups)

    def check_apart(self, name: str, output: torch.Tensor) -> None:
        """Raise if `output` lies in the workspace, which peers use during a sum and after it."""
        start, ours = output.data_ptr(), self._addresses
        if start < ours.stop and ours.start < start + output.nbytes:
            memories = self._memory.workspace[:, : self.layout.size]
            if any(overlap(output, memory) for memory in memories):
                raise ValueError(
                    f"{name} must not overlap the workspace, which holds the received rows and "
                    "the combine input buffer"
                )

    def _place(self, shape: DispatchShape) -> list[int]:
        """The payloads' offsets, then the scales'. Made for the capacity, they never move."""
        for rows in (self.layout.max_tokens, shape.rows):
            all_rows = self.layout.world_size * rows
            sizes = [all_rows * row_bytes for row_bytes in shape.row_bytes]
            if shape.quantization is not None:
                sizes.append(shape.quantization.scales(all_rows).size)
            if offsets := self.layout.place_payloads(sizes):
                return offsets
        raise ValueError(
            f"the payloads take {sum(sizes)} bytes, but the workspace has "
            f"{self.layout.regions['dispatch'].size} for dispatch"
        )

    def _check_combine_width(self, rows: int, row_bytes: int) -> None:
        most = self.layout.combine_row_bytes * self.layout.max_tokens // rows
        if not 0 < row_bytes <= most:
            raise ValueError(f"a combine row must take 1 to {most} bytes, not {row_bytes}")

    def _check_own_bit(self, mask: int) -> None:
        if not mask >> self.rank & 1:
            raise ValueError(f"the active ranks must include this one, rank {self.rank}")

    def _write_active_ranks(self, *, regrouped: bool) -> None:
        start, end = _abi.Control.active.offset, _abi.Control.regrouped.offset + 4
        bits = bytearray(
            (regrouped << _abi.MAX_RANKS | self._active).to_bytes(end - start, "little")
        )
        with torch.inference_mode(False):
            target = self._memory.workspace[self.rank, start:end]
            target.copy_(torch.frombuffer(bits, dtype=torch.uint8), non_blocking=True)

    def _out_of_order(self, action: str) -> RuntimeError:
        return RuntimeError(f"{action} is out of order: {self._state}")


def _refuse_capture() -> None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "active_rank_mask would be frozen into the graph being captured: use set_active_ranks"
        )


def _check_workspace(workspace: torch.Tensor, layout: WorkspaceLayout, rank: int) -> None:
    ranks = layout.world_size
    if workspace.dtype != torch.uint8 or workspace.dim() != 2 or len(workspace) != ranks:
        raise ValueError(
            f"the workspace must be uint8 [{ranks}, bytes], not {workspace.dtype} "
            f"{list(workspace.shape)}"
        )
    if workspace.shape[1] < layout.size:
        raise ValueError(
            f"the workspace needs {layout.size} bytes per rank, not {workspace.shape[1]}"
        )
    if workspace.stride(1) != 1 or workspace.stride(0) % 16 or workspace.data_ptr() % 16:
        raise ValueError("each rank's workspace must be contiguous and aligned to 16 bytes")
    if not 0 <= rank < ranks:
        raise ValueError(f"rank {rank} is not in a group of {ranks}")
