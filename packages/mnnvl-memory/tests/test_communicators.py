import re
import shutil
import subprocess
import sys

import communicator_checks
import pytest
import torch
from communicator_checks import check_four_ranks, check_memory

from mnnvl_memory import (
    Mapping,
    MnnvlConfig,
    MnnvlMemory,
    SetupError,
    TorchDistBackend,
    all_ranks_agree,
    all_ranks_support_mnnvl,
    create_on_all_ranks,
    remap_mnnvl_memory,
    spans_hosts,
    unmap_mnnvl_memory,
)
from mnnvl_memory.local import run_ranks
from mnnvl_memory.votes import gather, require_equal, vote


class Minimal:
    """All that an engine's adapter can be trusted with."""

    def __init__(self, comm):
        self.Get_rank, self.Get_size = comm.Get_rank, comm.Get_size
        self.allgather, self.barrier = comm.allgather, comm.barrier


def on_threads(function, world_size=3):
    return run_ranks(lambda it: function(Minimal(it.comm), it.rank), world_size, device="cpu")


def test_threads():
    run_ranks(lambda context: check_four_ranks(context.comm), 4, device="cpu")


def check_torch_distributed(context):
    check_four_ranks(context.comm)
    check_memory(context.comm, Mapping(4, context.rank, tp_size=4), None)
    assert all_ranks_support_mnnvl(True, 4)
    assert not all_ranks_support_mnnvl(context.rank != 3, 4, None, context.process_group)
    with pytest.raises(ValueError, match="cannot reorder"):
        context.comm.Split(0, -context.rank)


def test_torch_distributed():
    run_ranks(check_torch_distributed, 4, mode="processes", device="cpu")


def test_torch_distributed_must_be_initialised():
    with pytest.raises(RuntimeError, match="call init_process_group first"):
        TorchDistBackend()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpiexec"), reason="needs mpiexec")
def test_mpi():
    pytest.importorskip("mpi4py")
    command = ["mpiexec", "-n", "4", sys.executable, "-m", "mpi4py", communicator_checks.__file__]
    subprocess.run(command, check=True, timeout=200)


def test_rank_size_allgather_and_barrier_are_enough():
    def rank_main(comm, rank):
        mapping, config = Mapping(3, rank, tp_size=3), MnnvlConfig(comm)
        check_memory(comm, mapping, config)
        memory = MnnvlMemory(mapping, 64, config=config, device="cpu")
        assert unmap_mnnvl_memory(memory)
        assert remap_mnnvl_memory(memory, comm)
        assert memory.as_torch_strided_tensor(torch.uint8).shape == (3, 64)
        assert not spans_hosts(comm)
        return all_ranks_agree(comm, True), all_ranks_agree(comm, rank != 1)

    assert on_threads(rank_main) == [(True, False)] * 3


def test_a_failure_gives_every_rank_the_same_error_and_undoes_the_successes():
    def rank_main(comm, rank):
        def create():
            if rank != 1:
                raise OSError("full")
            return 0  # Falsy, like a first ID.

        destroyed = []
        with pytest.raises(SetupError) as caught:
            create_on_all_ranks(comm, create, destroyed.append, step="making", remedy="Tidy up.")
        assert re.fullmatch(
            r"making failed on ranks 0, 2: OSError: full \[rank 0 .*, rank 2 .*\]. Tidy up.",
            str(caught.value),
        )
        assert not isinstance(caught.value, ValueError)
        assert gather(comm, "counting", lambda: rank) == [0, 1, 2]
        return destroyed

    assert on_threads(rank_main) == [[], [0], []]


def test_a_bad_argument_on_one_rank_is_a_value_error_on_all():
    def rank_main(comm, rank):
        with pytest.raises(ValueError, match="parsing failed on rank 2: ValueError"):
            vote(comm, "parsing", lambda: int("x" if rank == 2 else "1"))

    on_threads(rank_main)


def test_a_mismatch_names_the_setting_and_who_holds_what():
    def rank_main(comm, rank):
        settings = {"same": 1, "width": 8 * (1 + rank // 2)} | ({"extra": 1} if rank == 0 else {})
        with pytest.raises(RuntimeError) as caught:
            require_equal(comm, "the shape", settings)
        return str(caught.value).partition(" [")[0]

    assert set(on_threads(rank_main)) == {
        "ranks disagree on the shape: extra is 1 on rank 0 and unset on ranks 1, 2; "
        "width is 8 on ranks 0, 1 and 16 on rank 2"
    }


def test_a_vote_on_mnnvl_over_the_wrong_ranks_is_a_no():
    assert on_threads(lambda comm, _: all_ranks_support_mnnvl(True, 4, comm)) == [False] * 3
    assert all_ranks_support_mnnvl(True, 1)
