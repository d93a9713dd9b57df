"""Who a rank is to an operator, who knows the job's numbers and not those of each group."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch.distributed as dist

from .comm import CommBackend, MPIBackend, ThreadBackend

_MOST_LOCATED = 4


class Identity(NamedTuple):
    #: The rank's number in the whole job.
    rank: int
    host: str
    pid: int
    #: Whether it shares its process with other ranks.
    is_thread: bool = False


def identify(comm: CommBackend | None, number: int) -> Identity:
    """The caller, which is rank `number` of a group. That stands in if no job numbers it."""
    host, pid = socket.gethostname(), os.getpid()
    if isinstance(comm, ThreadBackend) and comm.world_rank is not None:
        return Identity(comm.world_rank, host, pid, is_thread=True)
    if dist.is_initialized():
        number = dist.get_rank()
    elif isinstance(comm, MPIBackend):
        number = comm.world_rank
    return Identity(number, host, pid)


def ranks_text(numbers: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0-7, 9, 10"."""
    ordered = sorted(set(numbers))
    runs: list[list[int]] = []
    for number in ordered:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    parts = (f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(parts)}"


def locate(members: Mapping[int, Identity]) -> str:
    """Where the first few of `members` run. The keys are their numbers in their group."""
    places = [
        f"rank {it.rank} is pid {it.pid} on {it.host}"
        + f" and number {number} in the group" * (number != it.rank)
        for number, it in members.items()
    ]
    return ", ".join(places[:_MOST_LOCATED])
