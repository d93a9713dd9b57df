"""Process groups of our own, among some of a communicator's ranks.

`new_group` needs the whole job, or the same history of groups on every member, and an engine gives
us neither. These groups meet in torch's store under a fresh name, and torch does not list them.
"""

from __future__ import annotations

import ctypes
import os
import pickle
import threading
import uuid
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from ._memory.probes import gpu_uuid
from .comm import CommBackend, MPIBackend, ThreadBackend, process_group_of
from .settings import SETUP_TIMEOUT_SEC
from .votes import allgather, bounded, gather, vote

NO_STORE = "torch.distributed is not initialised, so nothing can carry rows between them"
_STEP = "making a process group"
_FEWEST_MEMBERS = 2
# Our own bound is at most a day. torch's would end the process, where we can recover.
_NCCL_TIMEOUT = timedelta(days=2)
_WATCHDOG_SWITCHES = ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_ENABLE_MONITORING")
# Ranks can be threads, and one must not take another's values for the user's.
_switching = threading.Lock()
_alive: weakref.WeakSet[Any] = weakref.WeakSet()


def _keep_for_ever() -> None:
    """In a forked child, even at its exit: a group's end waits for threads that did not fork."""
    for group in list(_alive):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))


os.register_at_fork(after_in_child=_keep_for_ever)


def store_of(comm: CommBackend, group: dist.ProcessGroup | None) -> c10d.Store | None:
    """Where the ranks of `comm` can meet. `group` is one that they are all in, or None."""
    if isinstance(comm, ThreadBackend):
        return comm.store
    group = process_group_of(comm) or group or dist.group.WORLD
    return None if group is None else group.get_group_store()


def own_group(
    comm: CommBackend,
    members: Sequence[int],
    device: torch.device,
    group: dist.ProcessGroup | None = None,
) -> Any:
    """A group of `members`, in that order; None for a rank that is alone. Collective over `comm`.

    It is NCCL if every such group has GPUs that NCCL can tell apart, and otherwise gloo.
    """

    def describe() -> tuple[str, Sequence[int], object]:
        has_nccl = device.type == "cuda" and dist.is_nccl_available()
        gpu = (gpu_uuid(device.index), os.environ.get("NCCL_HOSTID")) if has_nccl else None
        return uuid.uuid4().hex, members, gpu

    names, groups, gpus = zip(*gather(comm, _STEP, describe), strict=True)
    is_nccl = all(len({gpus[rank] for rank in it} - {None}) == len(it) for it in groups)

    def create() -> Any:
        if len(members) < _FEWEST_MEMBERS:
            return None
        if (store := store_of(comm, group)) is None:
            raise ValueError(NO_STORE)
        store = c10d.PrefixStore(f"mnnvl/{names[members[0]]}", store)
        place = store, members.index(comm.Get_rank()), len(members)
        if is_nccl:
            with _without_torch_watchdog():
                return c10d.ProcessGroupNCCL(*place, _NCCL_TIMEOUT)  # type: ignore[arg-type]
        return bounded(_STEP, partial(_gloo, place, isinstance(comm, ThreadBackend)))

    if (made := vote(comm, _STEP, create)) is not None:
        _alive.add(made)
    return made


@contextmanager
def _without_torch_watchdog() -> Iterator[None]:
    """A group reads these switches when it is created, and has no argument for them."""
    with _switching:
        before = {name: os.environ[name] for name in _WATCHDOG_SWITCHES if name in os.environ}
        os.environ.update(dict.fromkeys(_WATCHDOG_SWITCHES, "0"))
        try:
            yield
        finally:
            for name in _WATCHDOG_SWITCHES:
                os.environ.pop(name, None)
            os.environ.update(before)


def _gloo(place: tuple[c10d.Store, int, int], is_in_one_process: bool) -> Any:
    gloo: Any = c10d.ProcessGroupGloo
    timeout = timedelta(seconds=SETUP_TIMEOUT_SEC.read())
    if not is_in_one_process:
        return gloo(*place, timeout)
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], timeout
    return gloo(*place, options)


def can_split(comm: CommBackend, has_store: bool) -> bool:
    return has_store or isinstance(comm, MPIBackend)


def split(
    comm: CommBackend, members: Sequence[int], group: dist.ProcessGroup | None = None
) -> CommBackend:
    """A communicator of `members`, which are ranks of `comm` in rising order.

    Collective over `comm`: each rank names the part that it is in. Unlike `comm.Split`, it works
    with the engines' communicators. `group` is a process group that all ranks are in, if
    torch.distributed has no default one.
    """
    if len(members) == comm.Get_size():
        return comm
    if isinstance(comm, ThreadBackend | MPIBackend):
        allgather(comm, _STEP, None)  # Split has no bound of its own.
        return comm.Split(members[0], comm.Get_rank())
    return _over_gloo(comm, members, group)


def _over_gloo(
    comm: CommBackend, members: Sequence[int], group: dist.ProcessGroup | None
) -> CommBackend:
    part = own_group(comm, members, torch.device("cpu"), group)
    return ThreadBackend.create(1)[0] if part is None else _GlooComm(part)


class _GlooComm:
    """A communicator over one of our groups, which torch's functions for objects would refuse."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def Get_rank(self) -> int:
        return int(self._group.rank())

    def Get_size(self) -> int:
        return int(self._group.size())

    def allgather(self, data: Any) -> list[Any]:
        own = pickle.dumps(data)
        # Gloo's worker threads cannot write to inference tensors or to a CUDA default device.
        with torch.inference_mode(False), torch.device("cpu"):
            longest = int(max(self._gather(torch.tensor([len(own)]))))
            padded = torch.frombuffer(bytearray(own.ljust(longest)), dtype=torch.uint8)
            return [pickle.loads(it.numpy().tobytes()) for it in self._gather(padded)]

    def bcast(self, data: Any, root: int) -> Any:
        return self.allgather(data if self.Get_rank() == root else None)[root]

    def barrier(self) -> None:
        self.allgather(None)

    def Split(self, color: int, key: int) -> CommBackend:
        everyone = sorted(self.allgather((color, key, self.Get_rank())))
        return _over_gloo(self, [rank for it, _, rank in everyone if it == color], None)

    def _gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        everyone = [torch.empty_like(own) for _ in range(self.Get_size())]
        self._group.allgather([everyone], [own]).wait()
        return everyone
