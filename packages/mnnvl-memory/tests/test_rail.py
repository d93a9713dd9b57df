"""The network between NVLink domains: what arrives, and how its waits end."""

import os
import signal
import time
import weakref

import pytest
import torch

from mnnvl_memory import PeerMismatchError, PeerTimeoutError, _groups
from mnnvl_memory.domains import TieredWorkspace, _rail, find_domains, split
from mnnvl_memory.faults import Fault, FaultMonitor
from mnnvl_memory.local import run_ranks
from mnnvl_memory.workspace import Workspace


class IdleRounds:
    def __init__(self, device):
        self.monitor = FaultMonitor(device, None, ["idle"])
        self.check = self.monitor.check

    def reset(self, active_ranks):
        self.active_ranks = active_ranks
        self.monitor.reset()

    def require_idle(self, action):
        pass


def create(context, timeout_sec=15):
    comm, device = context.comm, context.device

    def inner(part):
        return Workspace(part, None, lambda: IdleRounds(device))

    return TieredWorkspace(comm, find_domains(comm, device), device, inner, timeout_sec=timeout_sec)


def rows_of(rank, rows, width, dtype=torch.bfloat16):
    """Rank r has r % 4 rows, so some have none."""
    generator = torch.Generator().manual_seed(rank)
    return (torch.randn(min(rank % 4, rows), width, generator=generator) * 50).to(dtype)


def same_bits(actual, expected):
    return torch.equal(*(it.cpu().flatten().view(torch.uint8) for it in (actual, expected)))


def exchange_and_check(context, workspace, rows=5):
    rail, rank, device = workspace.rail, context.rank, context.device
    kinds = [(7, torch.uint8), (3, torch.int32), (1000, torch.bfloat16)]
    parts = [rows_of(rank, rows, *kind).to(device) for kind in kinds]
    *gathered, names = rail.gather(7, parts, rows, whole=[torch.tensor([[rank]]).to(device)])
    sources = rail.sources[rank]
    assert names.cpu().flatten().tolist() == sources + [-1] * (rail.slots - len(sources))
    for actual, (width, dtype) in zip(gathered, kinds, strict=True):
        expected = torch.full((rail.slots, rows, width * dtype.itemsize), 255).byte().view(dtype)
        for slot, source in enumerate(sources):
            expected[slot, : min(source % 4, rows)] = rows_of(source, rows, width, dtype)
        assert same_bits(actual, expected)

    def partial(proxy, source, dtype):
        generator = torch.Generator().manual_seed(proxy * 100 + source)
        return (torch.randn(rows, 37, generator=generator) * 10 ** (proxy % 3)).to(dtype)

    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        runs = [partial(rank, it, dtype) for it in (sources + [99] * rail.slots)[: rail.slots]]
        output = torch.empty(min(rank % 4, rows), 37, dtype=dtype, device=device)
        rail.sum(7, torch.cat(runs).to(device), output)
        proxies = [it for it, served in rail.sources.items() if rank in served]
        total = sum(partial(it, rank, dtype).float() for it in proxies)
        assert same_bits(output, total[: len(output)].to(dtype))
    output = torch.empty(rows, 37, device=device)
    rail.all_reduce(7, partial(rank, 0, torch.float32).to(device), output)
    assert same_bits(output, sum(partial(it, 0, torch.float32) for it in proxies))
    workspace.check()


def finish(context, workspace):
    if context.device.type == "cuda":
        torch.cuda.current_stream().synchronize()
    workspace.check()


def disagreements_are_faults(context, workspace):
    x = torch.ones(2, 4, dtype=torch.bfloat16, device="cpu").to(context.device)
    odd = workspace.domains.index == 1
    word = torch.tensor([odd], dtype=torch.int32).to(context.device)
    for label, part, options in [
        (odd, x, {}),
        (0, x.view(torch.float16) if odd else x, {}),
        (0, x, {"device_label": word}),
    ]:
        arrived = []
        with pytest.raises(PeerMismatchError, match="network gather"):  # noqa: PT012
            arrived += workspace.rail.gather(int(label), [part], 2, **options)
            finish(context, workspace)
        assert all(it.cpu().isnan().all() for it in arrived)
        with pytest.raises(PeerMismatchError):
            workspace.ready()
        workspace.recover()


def rows_arrive_through_all_of_its_life(context):
    workspace, size = create(context), int(os.environ["MNNVL_DOMAIN_SIZE"])
    assert workspace.rail.sources[context.rank] == list(
        range(context.rank % size, context.world_size, size)
    )
    exchange_and_check(context, workspace)
    disagreements_are_faults(context, workspace)
    workspace.suspend()
    workspace.resume(context.comm)
    exchange_and_check(context, workspace)
    everyone = range(context.world_size)
    for lost in ({1}, set(everyone[-size:]), {0, everyone[-1]}, set()):
        members = [it for it in everyone if (it in lost) == (context.rank in lost)]
        part = split(context.comm, members)
        if context.rank not in lost:
            workspace.recover(members, part)
            served = [
                it
                for proxy in workspace.domains.own
                for it in workspace.rail.sources.get(proxy, ())
            ]
            assert sorted(served) == members
            exchange_and_check(context, workspace)
        context.synchronize()
    workspace.close()


@pytest.mark.parametrize(
    ("count", "size", "small_bytes"),
    [(2, 2, 1 << 20), pytest.param(3, 2, 0, marks=pytest.mark.slow)],
)
def test_rows_arrive_through_all_of_its_life(monkeypatch, device, count, size, small_bytes):
    monkeypatch.setenv("MNNVL_DOMAIN_SIZE", str(size))
    monkeypatch.setattr(_rail, "_SMALL_BYTES", small_bytes)
    run_ranks(rows_arrive_through_all_of_its_life, count * size, device=device, timeout_sec=60)


def test_a_large_exchange_sends_only_the_rows_that_a_rank_has(monkeypatch):
    def rank_main(context):
        workspace = create(context)
        exchange_and_check(context, workspace, rows=4000)
        return workspace.monitor.tally.read().bytes[1 - context.rank]

    monkeypatch.setenv("MNNVL_DOMAIN_SIZE", "1")
    monkeypatch.setattr(_rail, "_SMALL_BYTES", 100_000)
    assert all(2000 < it - 4000 * 37 * 4 < 10_000 for it in run_ranks(rank_main, 2, device="cpu"))


@pytest.mark.slow
def test_errors_have_the_numbers_of_the_whole_group(monkeypatch):
    def rank_main(context):
        workspace = create(context, timeout_sec=1)
        with pytest.raises(PeerTimeoutError) as caught:  # noqa: PT012
            if context.rank < 2:
                workspace.rail.gather(0, [torch.ones(1, 1)], 1)
            workspace.rounds.monitor.fail(Fault.TIMEOUT, 0, 0, 1)
        context.synchronize()
        return caught.value.peer

    monkeypatch.setenv("MNNVL_DOMAIN_SIZE", "2")
    assert run_ranks(rank_main, 4, device="cpu") == [2, 3, 2, 2]


def close_and_keep(context):
    workspace = create(context)
    groups = [weakref.ref(it) for it in (workspace.inner.comm._group, workspace.rail.wire.group)]
    workspace.close()
    deadline = time.monotonic() + 5  # A thread of set-up may not have ended yet.
    while any(it() is not None for it in groups) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert [it() for it in groups] == [None, None]


@pytest.mark.slow
def test_a_closed_workspace_holds_no_process_group(monkeypatch):
    """Each has threads and sockets."""
    monkeypatch.setenv("MNNVL_DOMAIN_SIZE", "2")
    run_ranks(close_and_keep, 4, mode="processes", device="cpu")


def drop_in_a_forked_child(context):
    workspace = create(context)
    exchange_and_check(context, workspace)
    if (child := os.fork()) == 0:
        signal.alarm(5)
        try:
            workspace.close()
            del workspace
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    exchange_and_check(context, workspace)


@pytest.mark.slow
def test_a_forked_child_can_drop_a_workspace(monkeypatch):
    monkeypatch.setenv("MNNVL_DOMAIN_SIZE", "2")
    run_ranks(drop_in_a_forked_child, 4, mode="processes", device="cpu")


def capture_a_round_trip(context, rail):
    x = torch.zeros(3, 64, dtype=torch.bfloat16, device=context.device)
    total, graph = torch.empty_like(x), torch.cuda.CUDAGraph()

    def step():
        rail.sum(1, rail.gather(1, [x], 4)[0], total)

    torch.cuda.set_sync_debug_mode("error")
    step()
    torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        step()
    for value in (1, 2):
        x.fill_(value + context.rank)
        graph.replay()
        assert torch.equal(total, x * rail.slots)
    return graph, x, total


def on_one_nccl_rank(context):
    _groups._FEWEST_MEMBERS = 1
    workspace = create(context)
    assert workspace.rail.wire.group.name() == "nccl"
    exchange_and_check(context, workspace)
    capture_a_round_trip(context, workspace.rail)
    workspace.close()


@pytest.mark.gpu
def test_a_group_of_one_nccl_rank_is_captured():
    run_ranks(on_one_nccl_rank, 1, mode="processes", device="cuda", timeout_sec=60)


def a_replay_that_waits_for_a_lost_rank_ends(context):
    # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=f"host-{context.rank}", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(NCCL_IB_DISABLE="1", MNNVL_DOMAIN_SIZE="1")
    workspace = create(context, timeout_sec=2)
    assert workspace.rail.can_be_captured
    exchange_and_check(context, workspace)
    exchange_and_check(context, workspace, rows=4000)
    graph, _, total = capture_a_round_trip(context, workspace.rail)
    if context.rank == 0:
        started = time.monotonic()
        graph.replay()
        assert total.isnan().all()
        assert time.monotonic() - started < 10
        with pytest.raises(PeerTimeoutError, match=r"^rank 1 .* network gather"):
            workspace.check()
        assert workspace.monitor.tally.read().waited_sec[1] > 1.5
    context.comm.barrier()
    workspace.recover()
    exchange_and_check(context, workspace)
    del graph
    disagreements_are_faults(context, workspace)
    workspace.close()


@pytest.mark.gpu
def test_a_replay_that_waits_for_a_lost_rank_ends():
    run_ranks(
        a_replay_that_waits_for_a_lost_rank_ends, 2, mode="processes", device="cuda", timeout_sec=90
    )
