"""The names that come from FlashInfer."""

import ctypes
import uuid
from contextlib import closing
from unittest import mock

import pytest
import torch

from mnnvl_memory import (
    SIGNAL_PAD_SIZE,
    Mapping,
    McastGPUBuffer,
    MnnvlConfig,
    MnnvlMemory,
    MPIBackend,
    MpiComm,
    SetupError,
    SymmDeviceMemory,
    ThreadBackend,
    checkCudaErrors,
    create_tensor_from_cuda_memory,
    is_mnnvl_fabric_supported,
    is_multicast_supported,
)
from mnnvl_memory._memory import probes
from mnnvl_memory.local import run_ranks


def test_ranks_are_numbered_by_tensor_then_context_then_pipeline():
    places = [(pp, cp, tp) for pp in range(3) for cp in range(2) for tp in range(4)]
    for rank, place in enumerate(places):
        it = Mapping(24, rank, tp_size=4, cp_size=2, pp_size=3, moe_ep_size=2)
        assert (it.pp_rank, it.cp_rank, it.tp_rank) == place
        assert (it.moe_tp_size, it.moe_ep_rank, it.local_rank) == (2, rank % 2, rank % 8)


def test_a_mapping_lists_its_groups_neighbours_layers_and_experts():
    it = Mapping(12, 6, 4, tp_size=4, pp_size=3, moe_ep_size=2)
    assert (it.tp_group, it.cp_group, it.pp_group) == ([4, 5, 6, 7], [6], [2, 6, 10])
    assert (it.moe_tp_group, it.moe_ep_group, it.moe_tp_rank) == ([4, 6], [6, 7], 1)
    assert it.moe_tp_groups == [[0, 2], [1, 3], [4, 6], [5, 7], [8, 10], [9, 11]]
    assert (it.has_tp(), it.has_cp(), it.has_pp(), it.has_moe_ep()) == (True, False, True, True)
    assert (it.node_rank, it.local_rank, it.is_multi_node()) == (1, 2, True)
    assert (it.prev_pp_rank(), it.next_pp_rank(), it.is_second_last_pp_rank()) == (2, 10, True)
    assert (it.pp_layers(8), it.ep_experts(6)) == ([3, 4, 5], [0, 1, 2])
    assert {it: 1}[Mapping.from_dict(it.to_dict())] == 1
    with pytest.raises(ValueError, match="7 experts do not divide among 2 ranks"):
        it.ep_experts(7)


def test_moe_groups_stay_within_a_context_ranks_tensor_parallel_group():
    it = Mapping(8, 5, tp_size=4, cp_size=2, moe_cluster_size=2)
    assert (it.cp_group, it.moe_tp_group, it.moe_cluster_group) == ([1, 5], [5, 7], [4, 5])


def test_auto_parallel_leaves_the_sizes_open():
    it = Mapping(4, 3, auto_parallel=True)
    assert (it.tp_rank, it.cp_rank, it.pp_rank) == (0, 0, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tp_size": 2}, "must multiply to world_size 4"),
        ({"tp_size": -4, "pp_size": -1}, "must multiply to world_size 4"),
        ({"tp_size": 4, "rank": 4}, "rank 4 is outside"),
        ({"tp_size": 4, "moe_ep_size": 3}, "moe_tp_size and moe_ep_size must multiply to 4"),
        ({"tp_size": 4, "attn_tp_size": 0}, "attn_tp_size and attn_cp_size"),
    ],
)
def test_an_impossible_mapping_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Mapping(4, **settings)


def test_memory_follows_the_configured_granularity(device):
    def rank_main(context):
        config = MnnvlConfig(context.comm, allocation_granularity=6 << 20)
        mapping = Mapping(2, context.rank, tp_size=2)
        MnnvlMemory.initialize()
        with closing(MnnvlMemory(mapping, 102, config=config, device=context.device)) as memory:
            rows = memory.as_torch_strided_tensor(torch.float32)
            assert rows[1].data_ptr() == memory.ptr + memory.rank_stride
            return memory.rank_stride, tuple(rows.shape), rows.device.type

    assert run_ranks(rank_main, 2, device=device) == [(6 << 20, (2, 25), device)] * 2


def test_the_process_wide_communicator_is_the_default(monkeypatch):
    monkeypatch.setattr(MnnvlMemory, "comm", None)
    (comm,) = ThreadBackend.create(1)
    MnnvlMemory.set_comm_from_config(Mapping(), MnnvlConfig(comm))
    assert MnnvlMemory.get_comm(Mapping()) is comm
    assert MnnvlMemory(Mapping(), 8, device="cpu").group.comm is comm
    with pytest.raises(ValueError, match="must hold the 2 ranks"):
        MnnvlMemory(Mapping(2, tp_size=2), 8, device="cpu")


def test_comm_shows_the_launchers_communicator_and_binds_only_when_it_is_set(monkeypatch):
    monkeypatch.setattr(MnnvlMemory, "comm", None)
    memory = MnnvlMemory(Mapping(), 8, device="cpu")
    assert MnnvlMemory.comm is memory.group.comm
    assert MnnvlMemory.get_comm(Mapping()) is not memory.group.comm
    (MnnvlMemory.comm,) = (chosen,) = ThreadBackend.create(1)
    assert MnnvlMemory.get_comm(Mapping()) is chosen


def test_the_mpi_communicator_that_is_set_is_the_default(monkeypatch):
    monkeypatch.setattr(MpiComm, "_chosen", None)
    proxy = MpiComm()
    MpiComm.set_mpi_comm(mock.Mock(Get_rank=lambda: 5))
    assert proxy.Get_rank() == MPIBackend().Get_rank() == 5


def test_symmetric_memory_gives_its_sizes_and_views_of_its_buffer(device):
    def rank_main(context):
        it = SymmDeviceMemory(100, 2, context.rank, context.device, context.comm, False)
        assert (it.get_rank(), it.get_world_size()) == (context.rank, 2)
        assert it.get_allocation_size() >= it.get_usable_buffer_size() + SIGNAL_PAD_SIZE == 2148
        pads = read(context.device, it.get_signal_pad_ptrs_dev(), 2, torch.int64)
        assert pads.tolist() == it.get_signal_pad_ptrs_host()
        it.get_unicast_buffer((2, 3), torch.int32, 19).fill_(context.rank)
        context.synchronize()
        for rank, address in enumerate(it.get_buffer_ptrs_host()):
            assert read(context.device, address + 76, 6, torch.int32).tolist() == [rank] * 6
        for offset in -1, 20:
            with pytest.raises(ValueError, match="within the buffer's 100 bytes"):
                it.get_unicast_buffer((2, 3), torch.int32, offset)
        with pytest.raises(RuntimeError, match="enable_multicast=False"):
            it.get_multicast_buffer((1,), torch.int32)
        it.mc_ptr = it.uc_ptrs[1 - context.rank]  # Any mapped address can stand in.
        assert it.get_multicast_buffer((1,), torch.int32, 2).data_ptr() == it.mc_ptr + 8
        context.synchronize()
        it.close()
        assert not it.mapped
        with pytest.raises(RuntimeError, match="closed"):
            it.get_unicast_buffer((1,), torch.int32)

    run_ranks(rank_main, 2, device=device)


def read(device, address, count, dtype):
    if device.type == "cuda":
        return create_tensor_from_cuda_memory(address, (count,), dtype, device.index).cpu()
    raw = bytearray(ctypes.string_at(address, count * dtype.itemsize))
    return torch.frombuffer(raw, dtype=dtype)


def test_symmetric_memory_has_pointer_tables_and_pads_that_sentinels_leave_alone(device):
    def rank_main(context):
        where = context.device
        memory = SymmDeviceMemory(100, 2, context.rank, where, context.comm, False)
        memory.lamport_initialize(context.rank, torch.bfloat16)
        context.synchronize()
        assert read(where, memory.uc_ptrs_dev, 2, torch.int64).tolist() == memory.uc_ptrs
        assert read(where, memory.signal_pads_dev, 2, torch.int64).tolist() == memory.signal_pads
        for buffer, pad in zip(memory.uc_ptrs, memory.signal_pads, strict=True):
            assert read(where, buffer, 50, torch.int16).tolist() == [-0x8000] * 50
            assert pad == buffer + 112
            assert not read(where, pad, 2048, torch.uint8).any()
        with pytest.raises(RuntimeError, match="enable_multicast=False"):
            memory.get_multicast_ptr()
        with pytest.raises(ValueError, match="rank -1 is outside"):
            memory.get_unicast_ptr(-1)
        with pytest.raises(ValueError, match="dtype must be"):
            memory.lamport_initialize(0, torch.int32)
        context.synchronize()
        memory.close()

    run_ranks(rank_main, 2, device=device)


def test_a_multicast_buffer_is_refused_on_all_ranks_together():
    def rank_main(context):
        with pytest.raises(ValueError, match=r"rank 1: .*is \(0, 2\), but the communicator's \(1,"):
            McastGPUBuffer(64, 2, 0, "cpu", context.comm)
        with pytest.raises(SetupError, match="CPU ranks have no multicast"):
            McastGPUBuffer(64, 2, context.rank, "cpu", context.comm)

    run_ranks(rank_main, 2, device="cpu")


def test_a_cuda_result_is_unpacked_or_raised():
    assert [checkCudaErrors(it) for it in [(0,), (0, 5), (0, 5, 6)]] == [None, 5, (5, 6)]
    with pytest.raises(RuntimeError, match="returned 2"):
        checkCudaErrors((2, None))


def test_probes_say_no_for_a_gpu_that_does_not_exist():
    assert is_multicast_supported(999) is False
    assert is_mnnvl_fabric_supported(999) is False
    assert isinstance(MnnvlMemory.supports_mnnvl(), bool)


@pytest.fixture
def nvml(monkeypatch):
    """The real module, with its structures and errors, over one imagined GPU."""
    pynvml = pytest.importorskip("pynvml")
    gpu = uuid.UUID(int=5)
    monkeypatch.setattr(probes, "gpu_uuid", lambda index: gpu)
    monkeypatch.setattr(probes, "attribute", lambda name, index: 1)
    monkeypatch.setattr(probes, "resolve_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {f"GPU-{gpu}": "gpu"}.__getitem__)
    return pynvml


@pytest.mark.parametrize(
    ("state", "status", "cluster", "supported"),
    [(3, 0, 1, True), (2, 0, 1, False), (3, 999, 1, False), (3, 0, 0, False)],
)
def test_a_fabric_needs_a_finished_registration_and_a_cluster(
    nvml, monkeypatch, state, status, cluster, supported
):
    def fill(gpu, reference):
        info = reference._obj
        info.state, info.status, info.clusterUuid[15] = state, status, cluster

    monkeypatch.setattr(nvml, "nvmlDeviceGetGpuFabricInfoV", fill)
    assert is_mnnvl_fabric_supported(0) is supported


@pytest.mark.parametrize(("links", "supported"), [([1, 1], True), ([1, 0], False), ([], False)])
def test_mnnvl_needs_links_and_all_of_them_up(nvml, monkeypatch, links, supported):
    def capability(gpu, link, kind):
        if link >= len(links):
            raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
        return 1

    monkeypatch.setattr(nvml, "nvmlDeviceGetNvLinkCapability", capability)
    monkeypatch.setattr(nvml, "nvmlDeviceGetNvLinkState", lambda gpu, link: links[link])
    assert MnnvlMemory.supports_mnnvl() is MnnvlMemory.support_nvlink() is supported
    assert MnnvlMemory.support_nvlink(need_all_up=False) is bool(links)
