"""One rank's view of a workspace: what the host and the CUDA implementations both work on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import torch

from mnnvl_memory.faults import FaultMonitor

from ..quantization import GlobalScale
from ._layout import WorkspaceLayout

#: Which part of a step to run: (sends, waits).
Halves: TypeAlias = tuple[bool, bool]
BOTH, SEND, WAIT = (True, True), (True, False), (False, True)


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


class DispatchStep(Protocol):
    name: str

    def __call__(
        self,
        halves: Halves,
        ids: torch.Tensor,
        payloads: Sequence[torch.Tensor],
        stats: torch.Tensor | None,
        global_scale: GlobalScale,
    ) -> None: ...


class CombineStep(Protocol):
    name: str

    def __call__(
        self,
        halves: Halves,
        partials: torch.Tensor,
        output: torch.Tensor,
        picks: torch.Tensor | None,
        output_scales: torch.Tensor | None,
        global_scale: GlobalScale,
    ) -> None: ...
