"""What ranks have in common, whether they are threads or processes."""

from __future__ import annotations

import time
from collections.abc import Collection
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ..comm import CommBackend

RANK_NAME = "rank-"
# A Ctrl-C that arrives just before a wait is not seen until that wait ends.
_NAP_SEC = 0.25


@dataclass(frozen=True)
class RankContext:
    """What a rank is given. `process_group` is None unless ranks are processes."""

    comm: CommBackend
    device: torch.device
    process_group: dist.ProcessGroup | None = None

    @property
    def rank(self) -> int:
        return self.comm.Get_rank()

    @property
    def world_size(self) -> int:
        return self.comm.Get_size()

    def synchronize(self) -> None:
        """Wait until every rank's stream is idle. Collective."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        self.comm.barrier()


def next_nap(deadline: float, world_size: int, finished: Collection[int]) -> float:
    """How long to wait for the next result. Raises TimeoutError after the deadline."""
    if (left := deadline - time.monotonic()) <= 0:
        late = [rank for rank in range(world_size) if rank not in finished]
        raise TimeoutError(f"ranks {late} did not finish in time")
    return min(left, _NAP_SEC)
