"""Runs a command's function on local ranks, or on a launcher's."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeVar

import torch

from .._memory.group import NoSharedMemoryError, PeerGroup
from ..devices import DeviceLike, resolve_device
from ..domains import find_domains, split
from ..local import RankContext, run_ranks
from ..local._lanes import reserve_hardware_queues
from ..local._launchers import find_launcher, gpu_identity, join

T = TypeVar("T")

_JOB_TIMEOUT_SEC = 7 * 24 * 3600  # The waits inside a job have bounds of their own.


def is_first_process() -> bool:
    launcher = find_launcher()
    return launcher is None or launcher.rank == 0


def run_on_ranks(
    function: Callable[..., T],
    *args: Any,
    ranks: int | None = None,
    default_ranks: int = 4,
    device: DeviceLike = None,
    processes: bool = False,
) -> list[T]:
    """Call `function(context, *args)` on every rank and return all results, by rank.

    Under torchrun or mpiexec the ranks are the launcher's, one a GPU. Otherwise `ranks` local ones
    start: processes if each can have a GPU of its own, else threads (see `run_ranks`). So the
    function, its arguments and its results must be picklable.

    With `processes`, local ranks are always processes and `context.process_group` is always set.
    """
    reserve_hardware_queues()
    if launcher := find_launcher():
        context = join(launcher, device, processes)
        if ranks not in (None, context.world_size):
            raise ValueError(
                f"{ranks} ranks were asked for, but {launcher.name} started {context.world_size}"
            )
        return context.comm.allgather(function(context, *args))
    ranks = default_ranks if ranks is None else ranks
    any_gpu = resolve_device(device).type == "cuda" and (device is None or str(device) == "cuda")
    mode: Literal["threads", "processes"] = "threads"
    if processes or (any_gpu and 1 < ranks <= torch.cuda.device_count()):
        mode = "processes"
    else:  # Each rank's operations would otherwise start a thread on every core.
        cores = len(os.sched_getaffinity(0))
        torch.set_num_threads(min(torch.get_num_threads(), max(cores // ranks, 1)))
    return run_ranks(function, ranks, *args, mode=mode, device=device, timeout_sec=_JOB_TIMEOUT_SEC)


@dataclasses.dataclass(frozen=True)
class Hardware:
    """Where a job ran. As text, it says what a timing taken there does not measure."""

    ranks: int
    #: The GPU's name, or "CPU".
    device: str
    gpus: int
    #: The ranks of each NVLink domain. Empty in results that were saved before 0.3.0.
    domains: Sequence[Sequence[int]] = ()

    @classmethod
    def of(cls, context: RankContext) -> Hardware:
        """Collective."""
        on_gpu = context.device.type == "cuda"
        name = torch.cuda.get_device_name(context.device) if on_gpu else "CPU"
        names, gpus = zip(
            *context.comm.allgather((name, gpu_identity(context.device))), strict=True
        )
        device, count = " and ".join(sorted(set(names))), len(set(gpus) - {None})
        domains = find_domains(context.comm, context.device).members
        return cls(context.world_size, device, count, domains)

    def __str__(self) -> str:
        if len(self.domains) < 2:
            return self._devices()
        sizes = " and ".join(map(str, sorted(set(map(len, self.domains)), reverse=True)))
        kind = "NVLink domains" if self.gpus > 1 else "domains"
        return f"{self._devices()}; {len(self.domains)} {kind} of {sizes}"

    def _devices(self) -> str:
        ranks = f"{self.ranks} rank{'s' * (self.ranks > 1)}"
        if self.gpus == 0:
            return f"{ranks} on the CPU"
        if self.gpus == 1:
            return f"{ranks} on one {self.device}, so nothing crosses NVLink"
        verb = "on" if self.gpus == self.ranks else "sharing"
        return f"{ranks} {verb} {self.gpus} × {self.device}"


def own_domain(context: RankContext) -> RankContext:
    """The ranks with which this one shares memory under the "auto" backends. Collective.

    That is `context` itself in one NVLink domain, and where PCIe stands in for missing links.
    """
    domains = find_domains(context.comm, context.device)
    if domains.count == 1:
        return context
    if not domains.is_tiered and not domains.are_given:
        with suppress(NoSharedMemoryError):
            PeerGroup(context.comm, device=context.device)
            return context
    return RankContext(split(context.comm, domains.own), context.device)


def ranks_take_turns(context: RankContext) -> bool:
    """Whether processes share a GPU, which runs one of them at a time. Collective."""
    processes = len(set(context.comm.allgather(os.getpid())))
    return 0 < Hardware.of(context).gpus < context.world_size and processes > 1
