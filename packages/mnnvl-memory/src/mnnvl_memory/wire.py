"""A process group as a transport, for ranks that share no memory.

An exchange opens with `agree`: headers of one size, whatever the call, so that ranks which differ
all find out before any row moves. No wait outlasts the workspace's timeout. One that ends by it
leaves transfers half done, so the group is closed, and a recovery needs a new one.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from ._errors import PeerMismatchError, SetupError
from ._groups import own_group
from ._identity import Identity, identify
from .comm import CommBackend
from .faults import Fault, FaultMonitor
from .votes import bounded, gather, vote

__all__ = ["Wire"]

_UNKNOWN = -1
_CONNECTING = "connecting the process group"
_TAG = 0x4D4E  # Keeps gloo from pairing our messages with the application's.
_SPIN_SEC, _NAP_SEC = 0.01, 0.001
# Groups with a transfer that never finished, and the member that it waited for.
_closed: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()


class Wire:
    """Exchanges over `group` (default: the world), which holds the ranks of `comm`. Collective.

    Tensors are on `device`. Faults, bytes sent and time waited go to `monitor`, which calls the
    group's members by their numbers in `ranks`. A single rank needs no group.

    With `among`, the members are only those ranks of `comm`, this one included, in that order. They
    make a group of their own, which is NCCL if their GPUs allow it. `group` then only says where to
    meet, and `ranks` still numbers all of `comm`.
    """

    def __init__(
        self,
        comm: CommBackend,
        group: dist.ProcessGroup | None,
        device: torch.device,
        monitor: FaultMonitor,
        ranks: Sequence[int] | None = None,
        *,
        among: Sequence[int] | None = None,
    ) -> None:
        members = range(comm.Get_size()) if among is None else among
        self._index, self._size = members.index(comm.Get_rank()), len(members)
        #: The members' numbers, in the order in which rows go to them.
        self.ranks = list(members if ranks is None else (ranks[it] for it in members))
        self.monitor = monitor
        #: Of the latest `agree`.
        self.round = self._phase = 0
        self._carrier_device, self._is_gloo = device, True
        self.group: Any = group
        rank = self.ranks[self._index]
        if among is not None:
            self.group = own_group(comm, among, device, group)
            self._is_gloo = self.group is None or self.group.name() == "gloo"
            self._carrier_device = torch.device("cpu") if self._is_gloo else device

        def join() -> tuple[int, Identity]:
            if among is None:
                self._choose(device)
            return rank, identify(comm, rank)

        everyone = dict(gather(comm, "choosing a process group", join))
        monitor.introduce(rank, {it: everyone[it] for it in self.ranks})
        vote(comm, _CONNECTING, lambda: self._is_gloo or bounded(_CONNECTING, self._connect))

    @property
    def waits_for_host(self) -> bool:
        """Whether even `carry` does, as over gloo."""
        return self._is_gloo and self._size > 1

    def agree(
        self,
        phase: int,
        round: int,
        facts: Mapping[str, object],
        counts: Sequence[int] | None = None,
    ) -> list[int]:
        """Open an exchange. Each member is told its entry of `counts`; returns what each told us.

        Unless all pass equal `facts`, all raise `PeerMismatchError`, and the wire stays usable.
        `phase` and `round` are for the monitor's messages, until the next call.
        """
        self._phase, self.round = phase, round
        own = {name: str(value) for name, value in facts.items()}
        text = json.dumps(own).encode()
        digest = int.from_bytes(hashlib.blake2b(text, digest_size=7).digest())
        ones = [1] * self._size
        headers = [(count, digest, len(text)) for count in counts or [0] * self._size]
        arrived = self._all_to_all(torch.tensor(headers, device="cpu"), ones, ones)
        told, digests, lengths = arrived.T.tolist()
        if any(it != digest for it in digests):
            mine = torch.tensor(list(text * self._size), dtype=torch.uint8, device="cpu")
            texts = self._all_to_all(mine, [len(text)] * self._size, lengths).split(lengths)
            other = next(index for index, it in enumerate(digests) if it != digest)
            raise self._mismatch(own, other, json.loads(bytes(texts[other].tolist())))
        return told  # type: ignore[no-any-return]

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send each member its `sent` rows, in order. Returns the `received` rows of each."""
        self._count_bytes(sent, math.prod(rows.shape[1:]) * rows.itemsize)
        return self._all_to_all(rows, sent, received)

    def carry(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """`all_to_all` of contiguous rows that NCCL only queues, on the current stream.

        A graph can hold it. The caller bounds its wait, compares the ranks and counts the bytes.
        """
        if self._is_gloo:
            return self._all_to_all(rows, sent, received)
        incoming = rows.new_empty(sum(received), *rows.shape[1:])
        self._start_nccl(incoming, rows, received, sent, is_async=False)
        return incoming

    def _start_nccl(
        self,
        incoming: Tensor,
        outgoing: Tensor,
        received: Sequence[int],
        sent: Sequence[int],
        *,
        is_async: bool = True,
    ) -> Any:
        options = c10d.AllToAllOptions()
        options.asyncOp = is_async
        return self.group.alltoall_base(incoming, outgoing, list(received), list(sent), options)

    def _all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        if self._size == 1:
            return rows.clone()
        with self._exchange() as group:
            outgoing = rows.detach().to(self._carrier_device).contiguous()
            incoming = outgoing.new_empty(sum(received), *rows.shape[1:])
            if self._is_gloo:
                self._swap(group, outgoing.split(list(sent)), incoming.split(list(received)))
            else:
                self._finish(self._start_nccl(incoming, outgoing, received, sent))
            return incoming.to(rows.device)

    def all_gather(self, rows: Tensor) -> Tensor:
        """Every member's `rows`, which have one shape, along a new first dimension."""
        self._count_bytes([1] * self._size, rows.nbytes)
        if self._size == 1:
            return rows[None].clone()
        with self._exchange() as group:
            outgoing = rows.detach().to(self._carrier_device).contiguous()
            incoming = outgoing.new_empty(self._size, *rows.shape)
            if self._is_gloo:
                self._swap(group, [outgoing] * self._size, incoming.unbind())
            elif rows.numel():
                self._finish(group.allgather([list(incoming.unbind())], [outgoing]))
            return incoming.to(rows.device)

    def close(self) -> None:
        """End a group that was made by `among`, once no exchange is queued. Local."""
        group, self.group = self.group, None
        if not self._is_gloo and group is not None and group not in _closed:
            bounded("closing the process group", group.shutdown)

    def _count_bytes(self, sent: Sequence[int], row_bytes: int) -> None:
        for rank, count in zip(self.ranks, sent, strict=True):
            self.monitor.tally.count_bytes(rank, count * row_bytes)

    def _choose(self, device: torch.device) -> None:
        if self._size == 1:
            return
        if self.group is None and not dist.is_initialized():
            raise ValueError("it needs a process group, and torch.distributed is not initialised")
        group = self.group = self.group or dist.group.WORLD
        claimed = (self._index, self._size)
        if claimed != (actual := (dist.get_rank(group), dist.get_world_size(group))):
            raise ValueError(f"this is (rank, size) {claimed}, and in the process group {actual}")
        if group in _closed:
            raise ValueError("an exchange has failed on this process group: pass a new one")
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        if backends.get(device.type, "gloo") == "gloo":
            self._carrier_device = torch.device("cpu")
        if self._carrier_device.type not in backends:
            raise ValueError(f"a process group of {backends} cannot carry CPU tensors")
        self._is_gloo = backends[self._carrier_device.type] == "gloo"

    def _connect(self) -> None:
        """NCCL connects ranks in the first call of each kind, and no timeout ends that."""
        words = torch.zeros(2, self._size, device=self._carrier_device)
        ones = [1] * self._size
        self._start_nccl(words[0], words[1], ones, ones).wait()
        self.group.allgather([list(words[0].split(1))], [words[1, :1]]).wait()
        words.cpu()

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[dist.ProcessGroup]:
        group, monitor = self.group, self.monitor
        assert group is not None
        monitor.check()
        if group in _closed:  # By another workspace.
            self._give_up(_closed[group])
        # A backend's own threads cannot write to inference tensors.
        with monitor.all_or_failed(self._phase, self.round), torch.inference_mode(False):
            try:
                yield group
            except BaseException:
                _closed.setdefault(group, _UNKNOWN)
                raise

    def _swap(
        self, group: dist.ProcessGroup, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]
    ) -> None:
        """Gloo's exchange, as one message for each pair, so that a wait knows whom it is for.

        A wait that runs out closes the group's connections, and leaves no thread behind.
        """
        started, lost = time.monotonic(), []
        pending: list[tuple[int, dist.Work]] = []
        posts: list[tuple[Any, Sequence[Tensor]]] = [(group.recv, incoming), (group.send, outgoing)]
        for post, parts in posts:
            for member, part in enumerate(parts):
                if member != self._index and part.numel():
                    try:
                        pending.append((member, post([part], member, _TAG)))
                    except RuntimeError:
                        lost.append(member)
        incoming[self._index].copy_(outgoing[self._index])
        # The others are served even after one is lost, or they would blame this rank.
        for member, work in pending:
            left_sec = max(started + self.monitor.timeout_sec - time.monotonic(), _NAP_SEC)
            try:
                with self._blocked_on(member, started):
                    work.wait(timedelta(seconds=left_sec))
            except RuntimeError:
                lost.append(member)
        if lost:
            self._give_up(lost[0])

    def _finish(self, work: dist.Work) -> None:
        """Wait for a collective of NCCL, which does not say whom it waits for."""
        started = time.monotonic()
        member = 1 - self._index if self._size == 2 else _UNKNOWN
        with self._blocked_on(member, started):
            while not work.is_completed():
                if (waited_sec := time.monotonic() - started) > self.monitor.timeout_sec:
                    self._give_up(member)
                time.sleep(0 if waited_sec < _SPIN_SEC else _NAP_SEC)
        try:
            work.wait()
        except RuntimeError:
            self._give_up(member)

    def _blocked_on(self, member: int, started: float) -> contextlib.AbstractContextManager[None]:
        return self.monitor.blocked_on(self._rank_of(member), self._phase, self.round, started)

    def _give_up(self, member: int) -> NoReturn:
        assert self.group is not None
        if self.group not in _closed:
            _closed[self.group] = member
            if not self._is_gloo:  # Or its kernel would wait on, and so would the process's exit.
                with contextlib.suppress(SetupError):
                    bounded("closing the process group", self.group.abort)
        self.monitor.fail(Fault.TIMEOUT, self._rank_of(member), self._phase, self.round)

    def _rank_of(self, member: int) -> int:
        return _UNKNOWN if member == _UNKNOWN else self.ranks[member]

    def _mismatch(
        self, own: Mapping[str, str], member: int, theirs: Mapping[str, str]
    ) -> PeerMismatchError:
        rank, peer = (self.monitor.global_rank(self.ranks[it]) for it in (self._index, member))
        differences = [
            f"{name} is {theirs.get(name, 'unset')} on rank {peer} and "
            f"{own.get(name, 'unset')} on rank {rank}"
            for name in {**own, **theirs}
            if own.get(name) != theirs.get(name)
        ]
        details = "; ".join(differences) + self.monitor.note_on(self.ranks[member])
        return PeerMismatchError(f"rank {peer} disagrees with this rank: {details}")
