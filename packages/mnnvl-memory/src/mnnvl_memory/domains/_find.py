"""Which of a group's ranks can share memory over NVLink.

NVML proposes the domains, and an allocation proves each. One that fails is cut into its machines,
then into its containers, and at last into single ranks.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist

from .._errors import PeerMismatchError
from .._groups import NO_STORE, can_split, split, store_of
from .._identity import identify, ranks_text
from .._memory import hosts, probes
from .._memory.group import NoSharedMemoryError, PeerGroup
from .._memory.links import Link, Links, find_links
from ..comm import CommBackend
from ..counters import MAX_PEERS
from ..settings import DOMAIN_SIZE
from ..votes import all_ranks_agree, gather

logger = logging.getLogger(__package__)

_STEP = "finding the NVLink domains"
_APART = (Link.PCIE, Link.NETWORK)

_Partition: TypeAlias = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Domains:
    """A group's NVLink domains, as seen from its rank `rank`."""

    #: The ranks of each domain, in rising order. The domains are in order of their first ranks.
    members: _Partition
    rank: int
    #: Whether `MNNVL_DOMAIN_SIZE` has said so.
    are_given: bool = False
    has_network: bool = True

    @property
    def count(self) -> int:
        return len(self.members)

    @property
    def index(self) -> int:
        """Which domain this rank is in."""
        return next(index for index, it in enumerate(self.members) if self.rank in it)

    @property
    def own(self) -> tuple[int, ...]:
        """The ranks of this rank's domain."""
        return self.members[self.index]

    @property
    def size(self) -> int:
        """How many ranks this rank's domain has."""
        return len(self.own)

    @property
    def local(self) -> int:
        """This rank's place in its domain."""
        return self.own.index(self.rank)

    @property
    def obstacle(self) -> str:
        """Why there can be no `TieredWorkspace`; empty if there can. The same on all ranks."""
        if len(set(map(len, self.members))) > 1:
            return f"the NVLink domains differ in size ({self})"
        if self.count > 1 and not self.has_network:
            return f"the ranks are in several NVLink domains ({self}), and {NO_STORE}"
        # A rail's kernels count for each peer, by its number in the whole group.
        if self.count > 1 and (ranks := self.count * self.size) > MAX_PEERS:
            return f"two tiers take at most {MAX_PEERS} ranks, not {ranks}"
        return ""

    @property
    def is_tiered(self) -> bool:
        """Whether two tiers are possible and each has work to do. The same on all ranks."""
        return not self.obstacle and self.count > 1 and self.size > 1

    def refuse_given_split(self) -> None:
        """Raise `NoSharedMemoryError` if the setting keeps apart ranks that might share memory."""
        if self.are_given and self.count > 1:
            reason = f"{DOMAIN_SIZE.name} puts the ranks in several NVLink domains ({self})"
            raise NoSharedMemoryError(self.obstacle or reason)

    def __str__(self) -> str:
        return "; ".join(map(ranks_text, self.members))


class _Place(NamedTuple):
    host: str
    pid: int
    gpu: object


class _Report(NamedTuple):
    place: _Place
    job_rank: int
    given_size: int | None
    has_store: bool


# An engine creates an instance for each layer, and NVML and the proofs are slow.
_known: dict[tuple[_Place, ...], _Partition] = {}


def find_domains(
    comm: CommBackend, device: torch.device, group: dist.ProcessGroup | None = None
) -> Domains:
    """The domains of `comm`'s ranks. Collective; all get the same.

    `group` is a process group that all ranks are in, if torch.distributed has no default one.
    """
    rank = comm.Get_rank()

    def report() -> _Report:
        gpu = probes.gpu_uuid(device.index) if device.type == "cuda" else None
        place, store = _Place(hosts.identity(), os.getpid(), gpu), store_of(comm, group)
        return _Report(place, identify(comm, rank).rank, DOMAIN_SIZE.read(), store is not None)

    reports = gather(comm, _STEP, report)
    places, has_store = tuple(it.place for it in reports), all(it.has_store for it in reports)
    sizes = {it.given_size for it in reports}
    if len(sizes) > 1:
        values = " and ".join(sorted(str(it or "unset") for it in sizes))
        raise PeerMismatchError(f"ranks disagree on {DOMAIN_SIZE.name}: it is {values}")
    if size := sizes.pop():
        given = _grouped_by(range(len(places)), [it.job_rank // size for it in reports])
        return Domains(given, rank, are_given=True, has_network=has_store)
    if not all_ranks_agree(comm, places in _known):
        found = _joined(find_links(comm, device))
        _known[places] = _proven(comm, device, group, found, places, can_split(comm, has_store))
    return Domains(_known[places], rank, has_network=has_store)


def _grouped_by(ranks: Iterable[int], keys: Sequence[Hashable]) -> _Partition:
    groups: dict[Hashable, list[int]] = {}
    for rank in ranks:
        groups.setdefault(keys[rank], []).append(rank)
    return tuple(map(tuple, groups.values()))


def _joined(links: Links) -> _Partition:
    """Each rank joins the first domain from none of whose ranks it is known to be apart."""
    domains: list[list[int]] = []
    for rank, row in enumerate(links):
        own = next((it for it in domains if all(row[peer] not in _APART for peer in it)), None)
        if own is None:
            domains.append(own := [])
        own.append(rank)
    return tuple(map(tuple, domains))


def _proven(
    comm: CommBackend,
    device: torch.device,
    group: dist.ProcessGroup | None,
    domains: _Partition,
    places: Sequence[_Place],
    is_splittable: bool,
) -> _Partition:
    on_hosts = [it.host for it in places]
    if len(domains) == len(set(on_hosts)) == 1:  # The workspace's own memory will be the proof.
        return domains
    machines = [it.partition("/")[0] for it in on_hosts]
    for finer in (machines, on_hosts, range(len(places))):
        if len(domains) == len(places) or not (is_splittable or len(domains) == 1):
            break
        own = split(comm, Domains(domains, comm.Get_rank()).own, group)
        shares = gather(comm, _STEP, partial(_can_share, own, device))
        if all(shares):
            break
        parts = ([it] if shares[it[0]] else _grouped_by(it, finer) for it in domains)
        domains = tuple(sorted(part for it in parts for part in it))
    return domains


def _can_share(comm: CommBackend, device: torch.device) -> bool:
    try:
        PeerGroup(comm, device=device)
    except NoSharedMemoryError as refusal:
        logger.info("ranks that NVML puts in one domain are not: %s", refusal)
        return False
    return True
