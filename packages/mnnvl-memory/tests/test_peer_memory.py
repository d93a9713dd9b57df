import gc

import pytest
import torch

from mnnvl_memory import (
    PeerGroup,
    PeerMemory,
    PeerMismatchError,
    remap_mnnvl_memory,
    unmap_mnnvl_memory,
)
from mnnvl_memory.local import run_ranks


def allocate(context, size=4096):
    return PeerMemory(PeerGroup(context.comm, device=context.device), size)


def write_to_all(context, rows, offset=0):
    """Each rank writes its number into its own column on every rank; returns its own row."""
    rows[:, context.rank] = context.rank + offset
    context.synchronize()
    seen = rows[context.rank, : context.world_size].tolist()
    context.synchronize()
    return seen


def exchange_over_a_checkpoint(context):
    memory = allocate(context)
    rows = memory.as_torch_strided_tensor(torch.int32)
    before = write_to_all(context, rows)
    assert unmap_mnnvl_memory(memory)
    assert not unmap_mnnvl_memory(memory)
    assert remap_mnnvl_memory(memory, context.comm)
    assert not remap_mnnvl_memory(memory, context.comm)
    after = write_to_all(context, rows, offset=10)
    memory.close()
    return before, after


@pytest.mark.parametrize("mode", ["threads", "processes"])
def test_ranks_see_each_others_writes_through_the_same_view_over_a_checkpoint(device, mode):
    results = run_ranks(exchange_over_a_checkpoint, 3, mode=mode, device=device)
    assert results == [([0, 1, 2], [10, 11, 12])] * 3


def test_descriptors_reach_more_ranks_than_one_batch_holds():
    def rank_main(context):
        return write_to_all(context, allocate(context).as_torch_strided_tensor(torch.int32))

    assert run_ranks(rank_main, 12, device="cpu") == [list(range(12))] * 12


def test_a_view_keeps_its_memory_alive(device):
    def rank_main(context):
        rows = allocate(context).as_torch_strided_tensor(torch.int32)
        gc.collect()
        return write_to_all(context, rows, offset=5)

    assert run_ranks(rank_main, 2, device=device) == [[5, 6]] * 2
    gc.collect()


def test_a_rank_left_out_by_reconnect_cannot_write_to_the_others(device):
    def rank_main(context):
        memory = allocate(context)
        rows = memory.as_torch_strided_tensor(torch.int32)
        survivors = context.comm.Split(int(context.rank == 1), context.rank)
        if context.rank != 1:
            memory.reconnect([0, 2], survivors)
        rows[context.rank].zero_()
        context.synchronize()
        for peer in memory.connected_ranks:
            rows[peer, context.rank] = 7
        context.synchronize()
        seen = rows[context.rank, :3].tolist()
        context.synchronize()
        memory.close()
        return seen

    assert run_ranks(rank_main, 3, device=device) == [[7, 0, 7], [0, 7, 0], [7, 0, 7]]


def test_unequal_sizes_raise_on_every_rank():
    def rank_main(context):
        with pytest.raises(PeerMismatchError, match="size is 64 on rank 0 and 65 on rank 1"):
            allocate(context, 64 + context.rank)

    run_ranks(rank_main, 2, device="cpu")
