"""Opens the best channel that works on every rank. All of it is collective."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import NamedTuple, cast

import torch
import torch.distributed as dist

from mnnvl_memory import (
    CommBackend,
    MulticastMemory,
    NoSharedMemoryError,
    PeerGroup,
    PeerMemory,
    SetupError,
)
from mnnvl_memory.comm import process_group_of
from mnnvl_memory.devices import available_sms
from mnnvl_memory.domains import Domains, TieredWorkspace, find_domains
from mnnvl_memory.faults import FaultMonitor
from mnnvl_memory.votes import gather, vote
from mnnvl_memory.workspace import Workspace

from .._round.abi import PHASES, Transport
from .._round.epilogues import Store
from .._round.plan import ChannelLayout, ChannelSpec, bytes_needed, make_plan
from .._round.sources import Rows
from .base import Channel
from .distributed import DistributedChannel
from .host import HostChannel
from .kernel import KernelChannel
from .two_tier import TwoTierChannel

logger = logging.getLogger(__name__)

BACKENDS = ("auto", "mnnvl", "trtllm", "two_tier", "torch_distributed")
_PROOF_TIMEOUT_SEC = 10.0


class ChannelRequest(NamedTuple):
    comm: CommBackend
    group: dist.ProcessGroup | None
    backend: str
    device: torch.device
    spec: ChannelSpec
    timeout_sec: float
    num_sms: int | None
    #: Makes the workspace's rounds of the channel over shared memory.
    wrap: Callable[[Channel], Channel] = lambda channel: channel


def open_channel(request: ChannelRequest) -> Workspace[Channel]:
    if request.backend == "torch_distributed":
        return _open_distributed(request, "it was asked for")
    if request.backend in ("mnnvl", "trtllm"):
        return _open_shared(request, PeerGroup(request.comm, device=request.device))
    domains = find_domains(request.comm, request.device, request.group)
    if request.backend == "two_tier" or domains.is_tiered:
        return _open_two_tiers(request, domains)
    try:
        domains.refuse_given_split()
        peers = PeerGroup(request.comm, device=request.device)
    except NoSharedMemoryError as refusal:
        return _fall_back(request, domains.obstacle or str(refusal))
    return _open_shared(request, peers)


def _fall_back(request: ChannelRequest, reason: str) -> Workspace[Channel]:
    workspace = _open_distributed(request, reason)
    _warn(request, "falling back to torch.distributed, because %s", reason)
    return workspace


def _open_two_tiers(request: ChannelRequest, domains: Domains) -> Workspace[Channel]:
    if request.spec.in_switch:
        _warn(request, "in_switch_reduction is off: %s", "the ranks span several NVLink domains")
    spec, device = request.spec._replace(in_switch=False), request.device

    def open_domain(comm: CommBackend) -> Workspace[Channel]:
        own = request._replace(
            comm=comm,
            spec=spec._replace(ranks=domains.size),
            wrap=functools.partial(TwoTierChannel, spec, domains, device),
        )
        return _open_shared(own, PeerGroup(comm, device=device))

    workspace = TieredWorkspace(
        request.comm,
        domains,
        device,
        open_domain,
        timeout_sec=request.timeout_sec,
        group=request.group,
    )
    cast(TwoTierChannel, workspace.rounds).join(workspace)
    return workspace


def _open_shared(request: ChannelRequest, peers: PeerGroup) -> Workspace[Channel]:
    if request.backend != "trtllm":
        try:
            return _open_kernels(request, peers, multicast=True)
        except SetupError as refusal:
            if refusal.rank_lost:
                raise
            if request.backend == "mnnvl" or request.spec.in_switch:
                _warn(request, "using peer memory without multicast: %s", refusal)
            else:
                logger.debug("using peer memory without multicast: %s", refusal)
    if request.device.type == "cuda":
        return _open_kernels(request, peers, multicast=False)
    return _open_host(request, peers)


def _warn(request: ChannelRequest, message: str, cause: object) -> None:
    if request.comm.Get_rank() == 0:
        logger.warning(message, cause)


def _monitor(request: ChannelRequest) -> FaultMonitor:
    must_match = "the workspace, operation, pattern, token count, hidden size, dtype and strategy"
    rank = request.comm.Get_rank()
    return FaultMonitor(
        request.device,
        request.timeout_sec,
        PHASES,
        must_match=must_match,
        rank=rank,
        name="all-reduce",
        protocols=[it.name.lower() for it in Transport],
    )


def _open_distributed(request: ChannelRequest, reason: str) -> Workspace[Channel]:
    def find_group() -> dist.ProcessGroup:
        group = request.group or process_group_of(request.comm)
        if group is None:
            raise ValueError(f"torch.distributed is needed ({reason}): pass group=")
        if (group.rank(), group.size()) != (request.comm.Get_rank(), request.comm.Get_size()):
            raise ValueError("group and comm_backend must hold the same ranks")
        return group

    group = vote(request.comm, "choosing a process group", find_group)
    spec = request.spec._replace(in_switch=False)
    monitor = vote(request.comm, "watching for faults", lambda: _monitor(request))
    channel = DistributedChannel(request.comm, group, request.device, spec, monitor)
    return Workspace(request.comm, None, lambda: channel)


def _open_host(request: ChannelRequest, peers: PeerGroup) -> Workspace[Channel]:
    spec = request.spec._replace(in_switch=False)
    memory = PeerMemory(peers, sum(HostChannel.sizes(spec)))
    return Workspace(
        request.comm, memory, lambda: request.wrap(HostChannel(memory, spec, _monitor(request)))
    )


def _open_kernels(
    request: ChannelRequest, peers: PeerGroup, *, multicast: bool
) -> Workspace[Channel]:
    comm, device = request.comm, request.device
    if device.type != "cuda":
        raise SetupError("CPU ranks have no multicast")
    sms = min(gather(comm, "counting SMs", lambda: available_sms(device)))
    spec = request.spec._replace(
        sms=min(sms, request.num_sms or sms),
        multicast=multicast,
        in_switch=multicast and request.spec.in_switch,
    )
    memory = (MulticastMemory if multicast else PeerMemory)(peers, ChannelLayout.of(spec).size)
    workspace = Workspace[Channel](
        comm, memory, lambda: request.wrap(KernelChannel(memory, spec, _monitor(request)))
    )
    if multicast:
        try:
            _prove_multicast(comm, cast(KernelChannel, workspace.rounds.in_domain), device)
        except BaseException:
            memory.close()
            raise
    return workspace


def _prove_multicast(comm: CommBackend, channel: KernelChannel, device: torch.device) -> None:
    """Run every transport that fits once, on rows whose result is known."""
    spec, dtype = channel.spec, torch.bfloat16
    ranks, rank = spec.ranks, comm.Get_rank()
    # Whole numbers whose sums are exact in BF16, and differ for neighbouring ranks and columns.
    with torch.device("cpu"):
        rows = ((torch.arange(ranks)[:, None] + torch.arange(8)) % 3 + 1).to(dtype)
    reduced, gathered = rows.sum(0), rows.flatten()
    two_shot = Transport.IN_SWITCH if spec.in_switch else Transport.TWO_SHOT
    trials = {Transport.ONE_SHOT: reduced, two_shot: reduced, Transport.ALL_GATHER: gathered}

    def allocate() -> tuple[torch.Tensor, torch.Tensor]:
        return rows[rank : rank + 1].to(device), torch.zeros_like(gathered).to(device)

    own, output = vote(comm, "preparing to try multicast", allocate)

    def attempt(transport: Transport, expected: torch.Tensor) -> None:
        plan = make_plan(spec, transport, 1, expected.numel(), dtype)
        channel.run(plan, Rows(own), Store(output), False, True)
        torch.cuda.current_stream(device).synchronize()
        channel.monitor.check()
        if not torch.equal(output.cpu()[: expected.numel()], expected):
            raise RuntimeError(f"a {transport.name} round gave a wrong result")

    view = channel.args.workspace
    view.watchdog.timeout_ns = view.watchdog.warn_ns = int(_PROOF_TIMEOUT_SEC * 1e9)
    with channel.monitor.trial():
        for transport, expected in trials.items():
            if bytes_needed(transport, ranks, 1, expected.numel() // 8) <= spec.buffer_bytes:
                vote(comm, "trying multicast", functools.partial(attempt, transport, expected))
    view.watchdog = channel.monitor.watchdog
