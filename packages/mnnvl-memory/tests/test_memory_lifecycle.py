"""Creation, checkpoints and release, on the real host and the real driver."""

import gc
import os
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import torch

from mnnvl_memory import (
    HandleType,
    MulticastMemory,
    NoSharedMemoryError,
    PeerGroup,
    PeerMemory,
    SetupError,
    remap_mnnvl_memory,
    unmap_mnnvl_memory,
)
from mnnvl_memory._memory import handles, hosts
from mnnvl_memory._memory.driver import DriverError
from mnnvl_memory.endpoints import Endpoints, create_endpoints
from mnnvl_memory.local import run_ranks

GIB = 1 << 30


def allocate(context, size=4096):
    return PeerMemory(PeerGroup(context.comm, device=context.device), size)


def host_resources():
    """Open descriptors, and mappings of our shared memory."""
    maps = Path("/proc/self/maps").read_text()
    return len(os.listdir("/proc/self/fd")), maps.count("memfd:mnnvl-memory")


def when_all_are_idle(context, measure):
    context.synchronize()
    value = measure()
    context.synchronize()
    return value


def measure_once(context, measure):
    """For what all ranks share, and a second rank's measuring would change."""
    context.synchronize()
    return context.comm.bcast(measure() if context.rank == 0 else None, 0)


def free_gpu_bytes(context):
    return measure_once(context, lambda: torch.cuda.mem_get_info(context.device)[0])


@pytest.fixture(autouse=True)
def _collect_what_earlier_tests_dropped():
    gc.collect()


@pytest.mark.alone
def test_100_cycles_leak_nothing(device):
    def rank_main(context):
        allocate(context).close()  # The driver opens files of its own at first use.
        free = free_gpu_bytes(context) if device == "cuda" else 0
        before = measure_once(context, host_resources)
        for cycle in range(100):
            if cycle % 10 == 0:
                peers = PeerGroup(context.comm, device=context.device)
            PeerMemory(peers, 64 << 20).close()
        assert measure_once(context, host_resources) == before
        if device == "cuda":  # A leak would be 12.5 GiB; the margin is for other users of the GPU.
            assert free - free_gpu_bytes(context) < 3 * GIB

    run_ranks(rank_main, 2, device=device)


def test_dropped_host_memory_is_freed_at_once():
    before = host_resources()
    run_ranks(lambda context: allocate(context).size, 2, device="cpu")
    assert host_resources() == before


@pytest.mark.parametrize("function", ["memfd_create", "ftruncate"])
def test_a_failed_host_allocation_reaches_every_rank_and_leaks_nothing(monkeypatch, function):
    real, calls = getattr(os, function), iter(range(2))

    def fail_once(*args):
        if next(calls) == 1:
            raise OSError("no room")
        return real(*args)

    def rank_main(context):
        with pytest.raises(SetupError, match=r"shared memory failed on rank \d: OSError: no room"):
            allocate(context)

    before = host_resources()
    monkeypatch.setattr(os, function, fail_once)
    run_ranks(rank_main, 2, device="cpu")
    assert host_resources() == before


def test_cpu_ranks_on_different_hosts_are_refused(monkeypatch):
    def rank_main(context):
        with pytest.raises(NoSharedMemoryError, match="different hosts"):
            allocate(context)

    monkeypatch.setattr(hosts, "_host_identity", lambda: threading.current_thread().name)
    run_ranks(rank_main, 2, device="cpu")


def test_a_checkpoint_returns_host_memory_and_refuses_use_meanwhile():
    def rank_main(context):
        before = measure_once(context, host_resources)
        with torch.inference_mode():
            memory = allocate(context)
            rows = memory.as_torch_strided_tensor(torch.int32)
        rows[context.rank] = 5
        last_seen = []
        unmap_mnnvl_memory(memory, lambda: last_seen.extend(rows[:, 0].tolist()))
        assert last_seen == [5, 5]
        assert measure_once(context, host_resources) == before
        with pytest.raises(RuntimeError, match="suspended"):
            memory.as_torch_strided_tensor(torch.int32)
        with pytest.raises(RuntimeError, match=r"\(rank, size\) was \(0, 2\) and is now \(1, 2\)"):
            remap_mnnvl_memory(memory, context.comm.Split(0, -context.rank))
        assert remap_mnnvl_memory(memory, context.comm)
        rows[context.rank] = 6
        assert when_all_are_idle(context, lambda: rows[:, 0].tolist()) == [6, 6]
        memory.close()
        memory.close()
        with pytest.raises(RuntimeError, match="closed"):
            remap_mnnvl_memory(memory, context.comm)

    run_ranks(rank_main, 2, device="cpu")


def test_a_failing_callback_leaves_the_memory_mapped_on_every_rank():
    def rank_main(context):
        memory = allocate(context)
        with pytest.raises(SetupError, match="rank 0: ZeroDivisionError"):
            unmap_mnnvl_memory(memory, lambda: 1 / context.rank)
        return memory.mapped

    assert run_ranks(rank_main, 2, device="cpu") == [True, True]


def handle_type_of(context):
    return PeerGroup(context.comm, device=context.device).handle_type


@pytest.fixture
def _fabric_is_refused():
    torch.zeros(1, device="cuda")
    with ExitStack() as cleanup:
        try:
            handles.allocate(0, HandleType.FABRIC, 2 << 20, cleanup)
        except DriverError:
            return
    pytest.skip("FABRIC handles work here")


@pytest.mark.gpu
@pytest.mark.usefixtures("_fabric_is_refused")
@pytest.mark.parametrize("mode", ["threads", "processes"])
def test_a_real_fabric_refusal_falls_back_to_descriptors(mode):
    assert run_ranks(handle_type_of, 2, mode=mode, device="cuda") == [HandleType.POSIX_FD] * 2


@pytest.mark.gpu
@pytest.mark.usefixtures("_fabric_is_refused")
def test_multicast_and_endpoints_are_refused_cleanly_on_one_gpu_without_a_fabric():
    def rank_main(context):
        with closing(allocate(context)) as memory:
            with pytest.raises(SetupError, match=r"offers no multicast|several ranks share a GPU"):
                MulticastMemory(memory.group, 4096)
            with pytest.raises(SetupError, match="not shared by FABRIC handles"):
                Endpoints(memory)
            assert create_endpoints(memory) is None
            assert unmap_mnnvl_memory(memory)
            assert remap_mnnvl_memory(memory, context.comm)

    run_ranks(rank_main, 2, device="cuda")


def replay_over_checkpoints(context):
    memory = allocate(context, 4 * GIB)
    rows = memory.as_torch_strided_tensor(torch.int32)
    ends = rows[:, :2], rows[:, -2:]
    value = torch.zeros(1, dtype=torch.int32, device=context.device)

    def write_to_all():
        for end in ends:
            end[:, context.rank].copy_(value)

    write_to_all()
    context.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        write_to_all()
    returned, seen = [], []
    for cycle in (1, 2):
        before = free_gpu_bytes(context)
        unmap_mnnvl_memory(memory)
        returned.append(free_gpu_bytes(context) - before)
        remap_mnnvl_memory(memory, context.comm)
        value.fill_(10 * cycle + context.rank)
        graph.replay()
        seen.append(when_all_are_idle(context, lambda: [it[context.rank].tolist() for it in ends]))
    memory.close()
    return returned, seen


@pytest.mark.gpu
@pytest.mark.alone
def test_a_checkpoint_returns_gpu_memory_and_an_earlier_graph_replays(record_property):
    for returned, seen in run_ranks(replay_over_checkpoints, 2, mode="processes", device="cuda:0"):
        record_property("bytes returned", returned)
        assert min(returned) > 6 * GIB  # Of 8; the margin is for other users of the GPU.
        assert seen == [[[10, 11]] * 2, [[20, 21]] * 2]
