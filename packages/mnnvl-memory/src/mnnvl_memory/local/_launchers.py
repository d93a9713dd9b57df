"""Joins the job of torchrun or mpiexec."""

from __future__ import annotations

import atexit
import fcntl
import functools
import os
import socket
import sys
import tempfile
import termios
import time
from contextlib import suppress
from stat import S_ISFIFO
from typing import Literal, NamedTuple, NoReturn, TextIO

import torch
import torch.distributed as dist
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from .._memory.hosts import spans_hosts
from ..comm import CommBackend, MPIBackend, TorchDistBackend
from ..devices import DeviceLike, resolve_device
from ..domains import find_domains
from ..votes import vote
from ._context import RankContext

_MPI_RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK")
_READER_GRACE_SEC = 1.0


class Launcher(NamedTuple):
    name: Literal["torchrun", "mpiexec"]
    rank: int


def find_launcher() -> Launcher | None:
    """What started this process, if it is one rank of a job."""
    # torchrun comes first: mpiexec or srun may have started one torchrun on each host.
    if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        return Launcher("torchrun", int(os.environ["RANK"]))
    for name in _MPI_RANK_VARIABLES:
        if name in os.environ:
            return Launcher("mpiexec", int(os.environ[name]))
    return None


def gpu_identity(device: torch.device) -> str | None:
    """Equal for ranks on the same GPU, whatever its index in each process."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def join(launcher: Launcher, wanted: DeviceLike, needs_process_group: bool) -> RankContext:
    """This rank's context, with its GPU and a capturable stream made current. Collective."""
    comm = _world(launcher.name)
    hosts = comm.allgather(socket.gethostname())
    local_rank = hosts[: launcher.rank].count(hosts[launcher.rank])
    device = vote(comm, "choosing a device", lambda: resolve_device(wanted))
    if device.type == "cuda":
        if wanted is None or str(wanted) == "cuda":
            device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream())
    if not needs_process_group and find_domains(comm, device).count == 1:
        return RankContext(comm, device)
    if not dist.is_initialized():
        _start_torch_distributed_over(comm)
    gpus = comm.allgather(gpu_identity(device))
    # NCCL refuses ranks that share a GPU.
    use_nccl = None not in gpus and len(set(gpus)) == len(gpus) and dist.is_nccl_available()
    return RankContext(comm, device, _nccl_group() if use_nccl else dist.group.WORLD)


def end_job(status: int) -> NoReturn:
    """Exit at once, which stops this process's ranks and makes a launcher stop the others."""
    sys.stdout.flush()
    sys.stderr.flush()
    if (mpi := sys.modules.get("mpi4py.MPI")) and mpi.Is_initialized():
        for stream in sys.stdout, sys.stderr:
            _await_reader(stream)  # At an abort, mpiexec drops what it has not read.
        mpi.COMM_WORLD.Abort(status)
    os._exit(status)  # An orderly exit would wait for peers in MPI or NCCL, or abort in torch.


def _await_reader(stream: TextIO) -> None:
    deadline = time.monotonic() + _READER_GRACE_SEC
    with suppress(OSError):
        while S_ISFIFO(os.fstat(stream.fileno()).st_mode) and time.monotonic() < deadline:
            if not any(fcntl.ioctl(stream, termios.FIONREAD, bytes(4))):
                return
            time.sleep(0.01)


@functools.cache
def _world(launcher_name: str) -> CommBackend:
    if launcher_name == "mpiexec":
        return MPIBackend()
    if not dist.is_initialized():
        dist.init_process_group("gloo")
        atexit.register(dist.destroy_process_group)
    return TorchDistBackend()


def _start_torch_distributed_over(comm: CommBackend) -> None:
    rank, size = comm.Get_rank(), comm.Get_size()
    store: Store
    if spans_hosts(comm):
        host = socket.gethostname()
        server = None if rank else TCPStore(host, 0, is_master=True, wait_for_workers=False)
        host, port = comm.allgather((host, server.port if server else 0))[0]
        store = server or TCPStore(host, port)
    else:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        descriptor, path = (None, "") if rank else tempfile.mkstemp()
        if descriptor is not None:
            os.close(descriptor)
        store = FileStore(comm.allgather(path)[0], size)  # The last rank out deletes it.
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    atexit.register(dist.destroy_process_group)


@functools.cache
def _nccl_group() -> dist.ProcessGroup:
    group: dist.ProcessGroup = dist.new_group(backend="cpu:gloo,cuda:nccl")
    return group
