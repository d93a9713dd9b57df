"""What `doctor` finds out about a job's NVLink domains, and the network between them."""

from __future__ import annotations

import itertools
import os

import torch

from .._memory import hosts
from .._memory.links import Link, Links
from ..comm import CommBackend
from ..domains import Domains
from ..faults import FaultMonitor
from ..settings import DOMAIN_SIZE
from ..votes import allgather, gather, vote
from ..wire import Wire

NETWORK_REMEDY = (
    "Start the ranks with torchrun, and set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to the "
    "interface that joins the hosts. NCCL_DEBUG=INFO shows what NCCL tries."
)
_TIMEOUT_SEC = 30.0
_SLOW = "Until then all rows cross torch.distributed, and no CUDA graph can hold a round."


def joins_machines(comm: CommBackend, links: Links) -> bool:
    """Whether NVLink may join two of the ranks' machines. Collective."""
    machines = allgather(comm, "finding the ranks' hosts", hosts.machine())
    return any(
        machines[a] != machines[b] and links[a][b] is not Link.NETWORK
        for a, b in itertools.combinations(range(len(links)), 2)
    )


def describe_domains(domains: Domains, links: Links) -> tuple[str, str]:
    """The domains as text, and what would improve them. That is empty if nothing would."""
    detail = str(domains) + f", as {DOMAIN_SIZE.name} says" * domains.are_given
    apart = itertools.combinations(domains.members, 2)
    between = set() if domains.are_given else {links[a[0]][b[0]] for a, b in apart}
    if Link.NVLINK in between:
        return f"{detail}, although NVLink joins some of them", (
            "They cannot share memory. Across hosts, see IMEX channel. On one host, containers "
            "must share a network namespace or TMPDIR."
        )
    if len(set(map(len, domains.members))) > 1:
        return detail, f"Start as many ranks in every domain. {_SLOW}"
    return detail, ""


def try_network(comm: CommBackend, device: torch.device, domains: Domains) -> str:
    """Send a word to the ranks that the backends would send to. Collective."""
    members, whom = list(range(comm.Get_size())), "every other"
    if domains.is_tiered:
        members = [it[domains.local] for it in domains.members]
        whom = "the rank of its place in every other domain"
    marks = gather(comm, "choosing a mark", lambda: int.from_bytes(os.urandom(7)))
    monitor = FaultMonitor(device, _TIMEOUT_SEC, ["trial"], name="network")
    wire = Wire(comm, None, device, monitor, among=members)

    def exchange() -> None:
        own = torch.tensor(marks[comm.Get_rank()], device=device)
        if wire.all_gather(own).tolist() != [marks[it] for it in members]:
            raise RuntimeError("the words that arrived are not those that were sent")

    with monitor.trial():
        vote(comm, "crossing the network", exchange)
    wire.group.shutdown()
    if not wire.waits_for_host:
        return f"each rank reached {whom}, over NCCL"
    why = ", since NCCL is missing or ranks share a GPU" * (device.type == "cuda")
    return f"each rank reached {whom}, over gloo{why}"
