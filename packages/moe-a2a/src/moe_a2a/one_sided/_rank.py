"""One rank's view of a workspace: what the host and the CUDA implementations both work on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import torch

from mnnvl_memory.faults import FaultMonitor

from ..grouping import Groups
from ..quantization import GlobalScale
from ._kernels import Geometry
from ._layout import WorkspaceLayout
from ._protocols._options import Options
from ._shapes import CombineShape, DispatchShape

#: Which part of a step to run: (sends, waits).
Halves: TypeAlias = tuple[bool, bool]
BOTH, SEND, WAIT = (True, True), (True, False), (False, True)
#: Fills groups that are shaped like those it was planned for.
GroupingStep: TypeAlias = Callable[[Groups], None]


@dataclass(frozen=True)
class RankMemory:
    workspace: torch.Tensor
    layout: WorkspaceLayout
    rank: int
    monitor: FaultMonitor

    def region(self, name: str) -> torch.Tensor:
        """The region on every rank: uint8 `[ranks, size]`."""
        offset, size = self.layout.regions[name]
        return self.workspace[:, offset : offset + size]

    def rows_at(self, rank: int, offset: int, rows: int, row_bytes: int) -> torch.Tensor:
        return self.workspace[rank, offset : offset + rows * row_bytes].view(rows, row_bytes)

    def control(self, field: Any, dtype: torch.dtype) -> torch.Tensor:
        """A field of this rank's `Control`."""
        return self.workspace[self.rank, field.offset : field.offset + field.size].view(dtype)

    def addresses_before_combine(self) -> range:
        """All of this rank's memory that a peer's dispatch may write."""
        own = self.workspace[self.rank].data_ptr()
        return range(own, own + self.layout.regions["combine"].offset)


def received_input_error() -> ValueError:
    return ValueError(
        "an input lies among the rows of an earlier dispatch, which peers overwrite once it is "
        "combined: clone it before that combine"
    )


class DispatchStep(Protocol):
    name: str
    protocol: str

    def __call__(
        self,
        halves: Halves,
        ids: torch.Tensor,
        payloads: Sequence[torch.Tensor],
        stats: torch.Tensor | None,
        global_scale: GlobalScale,
        label: int,
    ) -> None: ...


class CombineStep(Protocol):
    name: str
    protocol: str

    def __call__(
        self,
        halves: Halves,
        partials: torch.Tensor,
        output: torch.Tensor,
        picks: torch.Tensor | None,
        output_scales: torch.Tensor | None,
        global_scale: GlobalScale,
        weights: torch.Tensor | None,
    ) -> None: ...


class Rank(Protocol):
    """One rank's steps on one kind of device. Arguments are already checked."""

    def reset(self) -> None:
        """Start afresh in memory that has just been initialised. Returns when that is done."""

    def load_exact_kernels(self, geometry: Geometry) -> bool: ...

    def load_cft_kernels(self, first_endpoint: int) -> None: ...

    def plan_dispatch(
        self, shape: DispatchShape, offsets: Sequence[int], options: Options
    ) -> DispatchStep: ...

    def plan_combine(
        self, dispatched: DispatchShape, shape: CombineShape, options: Options
    ) -> CombineStep: ...

    def mark_empty_rows(
        self, shape: DispatchShape, ids: torch.Tensor, invalid_id: int, options: Options
    ) -> None: ...

    def plan_grouping(self, like: Groups, options: Options) -> GroupingStep: ...
