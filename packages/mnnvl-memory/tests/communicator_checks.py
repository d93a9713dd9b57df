"""What every communicator must do. As a script, it checks `MPIBackend` under mpiexec."""

from contextlib import closing

import torch

from mnnvl_memory import CommBackend, Mapping, MnnvlConfig, MnnvlMemory, MPIBackend


def check_memory(comm, mapping, config):
    with closing(MnnvlMemory(mapping, 64, config=config, device="cpu")) as memory:
        rows = memory.as_torch_strided_tensor(torch.int32)
        rows[:, memory.rank] = mapping.rank
        comm.barrier()
        first = mapping.rank - mapping.tp_rank
        seen = rows[memory.rank, : mapping.tp_size].tolist()
        assert seen == list(range(first, first + mapping.tp_size))


def check_four_ranks(comm):
    rank = comm.Get_rank()
    assert isinstance(comm, CommBackend)
    assert comm.Get_size() == 4
    with torch.inference_mode():
        assert comm.allgather({"rank": rank}) == [{"rank": it} for it in range(4)]
    assert comm.bcast(f"from {rank}", 2) == "from 2"
    half = comm.Split(rank % 2, rank)
    assert (half.Get_rank(), half.Get_size()) == (rank // 2, 2)
    assert half.bcast(rank, 1) == rank % 2 + 2  # The root counts within the group.
    check_memory(comm, Mapping(4, rank, tp_size=2, pp_size=2), MnnvlConfig(comm))


if __name__ == "__main__":
    world = MPIBackend()
    check_four_ranks(world)
    check_memory(world, Mapping(4, world.Get_rank(), tp_size=4), None)
