"""Set-up on GPUs that we do not have, against the fake driver."""

import ctypes
import gc
import logging
from contextlib import closing

import pytest
import torch
from cuda.bindings import driver as cu
from fake_cuda_driver import GRANULE, MULTICAST_GRANULE, FakeDriver

from mnnvl_memory import (
    HandleType,
    McastGPUBuffer,
    MulticastMemory,
    NoSharedMemoryError,
    PeerGroup,
    PeerMemory,
    PeerMismatchError,
    SetupError,
    endpoints,
    is_multicast_supported,
    remap_mnnvl_memory,
    unmap_mnnvl_memory,
)
from mnnvl_memory._cli.doctor import check_sharing
from mnnvl_memory.endpoints import Endpoints, create_endpoints

needs_cft = pytest.mark.skipif(
    not hasattr(cu, "cuDeviceGetCliqueInfo"), reason="CFT needs cuda-bindings 13.4"
)


@pytest.fixture
def fake(monkeypatch):
    driver = FakeDriver(monkeypatch)
    yield driver
    driver.shut_down()


def allocate(comm, device, kind=PeerMemory, size=1000):
    return closing(kind(PeerGroup(comm, device=device), size))


def handle_type_of(comm, device):
    return PeerGroup(comm, device=device).handle_type


def allocation_of(fake, memory, rank):
    return fake.process.mappings[memory.ptr + rank * memory.rank_stride]


def assert_everything_reaches_the_memory(fake, memory, points=None):
    ranks = memory.connected_ranks
    rows = memory.as_torch_strided_tensor(torch.int32)
    for peer in ranks:
        rows[peer, memory.rank] = 10 * peer + memory.rank
    memory.group.comm.barrier()
    assert rows[memory.rank, list(ranks)].tolist() == [10 * memory.rank + peer for peer in ranks]
    allocations = [allocation_of(fake, memory, rank) for rank in ranks]
    if isinstance(memory, MulticastMemory):
        assert set(fake.process.mappings[memory.multicast_ptr].bound.values()) == set(allocations)
    if points is not None:
        assert [fake.memory_behind_endpoint(points.base_id + it) for it in ranks] == allocations
    memory.group.comm.barrier()


def live_a_whole_life(fake):
    def rank_main(comm, device):
        try:
            with allocate(comm, device, MulticastMemory) as memory:
                handle_type, points = memory.group.handle_type, create_endpoints(memory)
                assert_everything_reaches_the_memory(fake, memory, points)
                unmap_mnnvl_memory(memory)
                remap_mnnvl_memory(memory, comm)
                assert_everything_reaches_the_memory(fake, memory, points)
                return handle_type.name, points is not None
        except SetupError as error:
            return str(error)

    return fake.run(rank_main)


@pytest.mark.parametrize("rank", [pytest.param(0, marks=pytest.mark.slow), 1])
@pytest.mark.parametrize(
    "imex",
    [pytest.param(True, marks=[needs_cft, pytest.mark.slow]), False],
    ids=["fabric", "descriptors"],
)
def test_whichever_call_fails_all_ranks_agree_and_nothing_leaks(fake, imex, rank):
    fake.boot(2, imex=imex)
    healthy = ("FABRIC", True) if imex else ("POSIX_FD", False)
    assert live_a_whole_life(fake) == [healthy] * 2
    calls = fake.processes[rank].calls
    assert {"cuMemCreate", "cuMemSetAccess", "cuMulticastBindMem"} <= set(calls)
    assert ("cuLogicalEndpointImport" in calls) == imex
    fallbacks = set()
    for index, name in enumerate(calls):
        fake.boot(2, imex=imex)
        fake.processes[rank].failing_call = index
        outcome, other = live_a_whole_life(fake)
        assert outcome == other, name
        if isinstance(outcome, str):
            cause = f"rank {rank}: DriverError: {name} returned CUDA_ERROR_UNKNOWN"
            # Endpoints cannot be restored on memory that fell back to descriptors.
            assert cause in outcome or "not shared by FABRIC handles" in outcome
        else:
            fallbacks.add(outcome)
    expected = {("FABRIC", False), ("POSIX_FD", False)} if imex else {healthy}
    assert fallbacks == expected


def test_one_rank_without_imex_puts_all_on_descriptors(fake):
    fake.boot(3)
    fake.processes[2].imex = False
    assert fake.run(handle_type_of) == [HandleType.POSIX_FD] * 3


def test_a_fabric_that_is_still_starting_is_awaited(fake):
    fake.boot(2)
    fake.processes[1].refusals["cuMemCreate"] = [cu.CUresult.CUDA_ERROR_SYSTEM_NOT_READY] * 2
    assert fake.run(handle_type_of) == [HandleType.FABRIC] * 2


def test_hosts_share_memory_over_the_fabric_or_all_say_what_is_missing(fake):
    def rank_main(comm, device):
        with pytest.raises(NoSharedMemoryError, match=r"rank 1: .*NOT_PERMITTED.*IMEX") as caught:
            PeerGroup(comm, device=device)
        return str(caught.value)

    fake.boot(2)
    fake.processes[1].host = 1
    assert fake.run(handle_type_of) == [HandleType.FABRIC] * 2
    fake.processes[1].imex = False
    assert len(set(fake.run(rank_main))) == 1


@needs_cft
def test_a_fabric_that_is_not_ready_yet_is_awaited(fake):
    fake.boot(2)
    fake.processes[0].refusals["cuMemCreate"] = [cu.CUresult.CUDA_ERROR_FABRIC_NOT_READY] * 2
    assert fake.run(handle_type_of) == [HandleType.FABRIC] * 2


@needs_cft
def test_only_the_given_group_takes_part(fake):
    def rank_main(comm, device):
        half = comm.Split(comm.Get_rank() % 2, 0)
        if comm.Get_rank() % 2:
            with allocate(half, device, MulticastMemory) as memory:
                assert_everything_reaches_the_memory(fake, memory, Endpoints(memory))

    fake.boot(4)
    fake.run(rank_main)
    assert [bool(it.calls) for it in fake.processes] == [False, True, False, True]


@pytest.mark.parametrize(
    ("kind", "stride"), [(PeerMemory, 3 * GRANULE), (MulticastMemory, 2 * MULTICAST_GRANULE)]
)
def test_memory_is_rounded_to_the_smallest_granularity(fake, kind, stride):
    def rank_main(comm, device):
        with allocate(comm, device, kind, 2 * GRANULE + 1) as memory:
            return memory.rank_stride

    fake.boot(2)
    assert fake.run(rank_main) == [stride] * 2


@needs_cft
def test_a_checkpoint_keeps_only_addresses_and_ids(fake):
    def rank_main(comm, device):
        with torch.inference_mode():
            memory = MulticastMemory(PeerGroup(comm, device=device), 1000)
            points = Endpoints(memory)
        for _ in range(2):
            unmap_mnnvl_memory(memory)
            assert fake.held() == {"reservations": 3 * 2, "ids": 3 * 3}
            assert create_endpoints(memory) is None
            remap_mnnvl_memory(memory, comm)
            assert_everything_reaches_the_memory(fake, memory, points)
        memory.close()
        points.close()
        return points.base_id

    fake.boot(3)
    assert fake.run(rank_main) == [0] * 3


@needs_cft
def test_a_failed_restore_can_be_repeated(fake):
    def rank_main(comm, device):
        with allocate(comm, device) as memory:
            points = Endpoints(memory)
            unmap_mnnvl_memory(memory)
            if comm.Get_rank() == 1:
                refusal = cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
                fake.process.refusals["cuLogicalEndpointBindMem"] = [refusal]
            with pytest.raises(SetupError, match="creating endpoints failed on rank 1"):
                remap_mnnvl_memory(memory, comm)
            assert not memory.mapped
            remap_mnnvl_memory(memory, comm)
            assert_everything_reaches_the_memory(fake, memory, points)

    fake.boot(2)
    fake.run(rank_main)


@needs_cft
def test_survivors_reconnect_in_any_order_and_only_their_endpoints_exist(fake):
    def rank_main(comm, device):
        with allocate(comm, device, MulticastMemory) as memory:
            points = Endpoints(memory)
            survivors = comm.Split(int(memory.rank == 1), -memory.rank)
            if memory.rank != 1:
                memory.reconnect([0, 2], survivors)
                assert_everything_reaches_the_memory(fake, memory, points)
                assert set(fake.process.endpoints) == {0, 2}
            memory.reconnect([0, 1, 2], comm)
            assert_everything_reaches_the_memory(fake, memory, points)

    fake.boot(3)
    fake.run(rank_main)


@needs_cft
def test_workspaces_have_endpoints_of_their_own_and_no_extra_memory(fake):
    def rank_main(comm, device):
        with allocate(comm, device) as first, allocate(comm, device) as second:
            handles = len(fake.process.handles)
            closed, kept = Endpoints(first), Endpoints(second)
            assert (closed.base_id, kept.base_id) == (0, 2)
            assert len(fake.process.handles) == handles
            assert_everything_reaches_the_memory(fake, first, closed)
            closed.close()
            closed.close()
            unmap_mnnvl_memory(first)
            remap_mnnvl_memory(first, comm)
            assert set(fake.process.endpoints) == fake.process.ids == {2, 3}
            assert_everything_reaches_the_memory(fake, second, kept)

    fake.boot(2)
    fake.run(rank_main)


@needs_cft
def test_endpoints_closed_on_one_rank_only_make_the_restore_raise(fake):
    def rank_main(comm, device):
        with allocate(comm, device) as memory:
            points = Endpoints(memory)
            unmap_mnnvl_memory(memory)
            if memory.rank == 0:
                points.close()
            with pytest.raises(PeerMismatchError, match="what is bound to the memory"):
                remap_mnnvl_memory(memory, comm)

    fake.boot(2)
    fake.run(rank_main)


def other_clique(fake):
    fake.processes[1].clique += 1


def no_counted_operations(fake):
    fake.attributes["LOGICAL_ENDPOINT_COUNTED_OPS_SUPPORTED", fake.processes[1].device] = 0


def old_driver(fake):
    fake.processes[1].refusals["cuDeviceGetCliqueCount"] = [RuntimeError("function not found")]


def coarse_alignment(fake):
    fake.endpoint_limits = (4 * GRANULE, 1 << 40)


def small_endpoints(fake):
    fake.endpoint_limits = (256, 512)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (other_clique, "ranks [1] are not in the fabric clique of rank 0"),
        (no_counted_operations, "rank 1: RuntimeError: the GPU lacks LOGICAL_ENDPOINT_COUNTED"),
        (old_driver, "rank 1: RuntimeError: function not found"),
        (coarse_alignment, f"binds multiples of {4 * GRANULE} bytes"),
        (small_endpoints, "up to 512"),
    ],
)
@needs_cft
def test_without_endpoints_the_reason_is_logged_and_the_memory_works(fake, caplog, spoil, reason):
    def rank_main(comm, device):
        with allocate(comm, device) as memory:
            assert create_endpoints(memory) is None
            assert not fake.process.ids
            assert_everything_reaches_the_memory(fake, memory)

    fake.boot(2)
    spoil(fake)
    with caplog.at_level(logging.INFO, "mnnvl_memory"):
        fake.run(rank_main)
    assert caplog.text.count(reason) == 2


@needs_cft
def test_an_endpoint_that_never_becomes_ready_is_given_up(fake, monkeypatch):
    def rank_main(comm, device):
        with allocate(comm, device) as memory, pytest.raises(SetupError, match="was not ready"):
            Endpoints(memory)

    monkeypatch.setattr(endpoints, "_READY_TIMEOUT_SEC", 0.01)
    monkeypatch.setattr(fake, "cuLogicalEndpointQuery", lambda first, count: 0)
    fake.boot(2)
    fake.run(rank_main)


def test_one_gpu_without_multicast_is_named_on_all_ranks(fake):
    def rank_main(comm, device):
        with pytest.raises(SetupError, match=r"rank 1: .*offers no multicast"):
            allocate(comm, device, MulticastMemory)
        return is_multicast_supported(device.index)

    fake.boot(2)
    fake.attributes["MULTICAST_SUPPORTED", fake.processes[1].device] = 0
    assert fake.run(rank_main) == [True, False]


def test_ranks_on_one_gpu_are_refused_multicast_before_it_could_block(fake):
    def rank_main(comm, device):
        with pytest.raises(SetupError, match="several ranks share a GPU"):
            allocate(comm, device, MulticastMemory)

    fake.boot(2)
    fake.processes[1].device = fake.processes[0].device
    fake.run(rank_main)


@needs_cft
def test_dropped_memory_is_freed_by_the_next_creation_and_not_by_the_finaliser(fake):
    def rank_main(comm, device):
        group = PeerGroup(comm, device=device)
        Endpoints(MulticastMemory(group, 1000))
        gc.collect()
        assert fake.process.synchronizations == 0
        with closing(PeerMemory(group, 1000)):
            assert fake.held() == {"handles": 1, "reservations": 1, "mappings": 1}

    fake.boot(1)
    fake.run(rank_main)


def test_a_multicast_buffer_gives_pointers_to_every_rank(fake):
    def rank_main(comm, device):
        with closing(McastGPUBuffer(100, 2, comm.Get_rank(), device, comm)) as buffer:
            assert_everything_reaches_the_memory(fake, buffer.memory)
            assert buffer.get_multicast_ptr() == buffer.memory.multicast_ptr
            table = (ctypes.c_int64 * 2).from_address(buffer.get_buffer_ptrs_dev())
            assert list(table) == [buffer.get_unicast_ptr(0), buffer.get_unicast_ptr(1)]
            owners = [fake.process.mappings[pointer].device for pointer in table]
            assert owners == [it.device for it in fake.processes]

    fake.boot(2)
    fake.run(rank_main)


@pytest.mark.parametrize("imex", [True, False])
@needs_cft
def test_the_doctor_tries_each_way_of_sharing(fake, imex):
    fake.boot(2)
    fake.processes[1].imex = imex
    checks, others = fake.run(check_sharing)
    assert checks == others
    refused = {it.name: it.detail for it in checks if it.status != "yes"}
    assert list(refused) == ([] if imex else ["FABRIC handles", "CFT endpoints"])
    if not imex:
        assert refused["FABRIC handles"].endswith("returned CUDA_ERROR_NOT_PERMITTED")


@needs_cft
def test_the_fake_notices_a_leak_and_a_call_out_of_order(fake):
    def leak(comm, device):
        cu.cuInit(0)
        cu.cuLogicalEndpointIdReserve(1)

    fake.boot(1)
    with pytest.raises(AssertionError):
        fake.run(leak)
    assert fake.held() == {"ids": 1}
    fake.boot(1)
    with pytest.raises(AssertionError):
        fake.run(lambda comm, device: cu.cuDeviceGet(0))
    assert fake.violations == ["cuDeviceGet: AssertionError('cuInit comes first')"]
