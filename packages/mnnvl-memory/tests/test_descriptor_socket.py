import os
import subprocess
import sys
import tempfile
import uuid

import pytest
import torch

from mnnvl_memory import NoSharedMemoryError, PeerGroup, PeerMemory
from mnnvl_memory._memory import hosts
from mnnvl_memory._memory.descriptors import share_descriptors
from mnnvl_memory.local import run_ranks

# It knows the socket's name, as any process of the host can, and claims to be rank 1.
STRANGER = """
import os, socket, sys

def connect():
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(60)
    connection.connect("\\0" + sys.argv[1])
    return connection

silent, empty, wrong = connect(), connect(), connect()
socket.send_fds(empty, [b"x"], [os.memfd_create("foreign")])
socket.send_fds(wrong, [bytes(32) + (1).to_bytes(4)], [os.memfd_create("foreign")])
print("connected", flush=True)
print([socket.recv_fds(it, 1024, 8)[:2] for it in (silent, empty, wrong)])
"""


class LetsAStrangerGoFirst:
    """A communicator that holds rank 0 back until a stranger has called at its socket."""

    def __init__(self, comm):
        self.Get_rank, self.Get_size, self._comm = comm.Get_rank, comm.Get_size, comm
        self.stranger = None

    def allgather(self, data):
        if self.Get_rank() == 0 and self.stranger is None and isinstance(data, tuple):
            address, _ = data
            command = [sys.executable, "-c", STRANGER, address.name[1:]]
            self.stranger = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            assert self.stranger.stdout.readline() == "connected\n"
        return self._comm.allgather(data)


def test_a_process_outside_the_group_can_neither_take_a_descriptor_nor_plant_one():
    def rank_main(context):
        comm, own = LetsAStrangerGoFirst(context.comm), os.memfd_create(f"rank-{context.rank}")
        with share_descriptors(comm, own) as offers:
            names = {peer: os.readlink(f"/proc/self/fd/{it}") for peer, it in offers.items()}
        os.close(own)
        return names, comm.stranger and comm.stranger.communicate()[0]

    (first, taken), (second, _) = run_ranks(rank_main, 2, device="cpu")
    assert first == {1: "/memfd:rank-1 (deleted)"}
    assert second == {0: "/memfd:rank-0 (deleted)"}
    assert taken.strip() == repr([(b"", [])] * 3)


def test_containers_with_networks_of_their_own_meet_in_the_temporary_folder(monkeypatch):
    monkeypatch.setattr(hosts, "_host_identity", lambda: f"one machine/{uuid.uuid4()}")

    def share(context):
        memory = PeerMemory(PeerGroup(context.comm, device="cpu"), 64)
        rows = memory.as_torch_strided_tensor(torch.uint8)
        rows[1 - context.rank, 0] = 7 + context.rank
        context.comm.barrier()
        return int(rows[context.rank, 0])

    with tempfile.TemporaryDirectory() as folder:  # pytest's is too long for a socket's name.
        monkeypatch.setattr(tempfile, "tempdir", folder)
        assert run_ranks(share, 2, device="cpu") == [8, 7]
        assert not os.listdir(folder)
    with pytest.raises(NoSharedMemoryError, match="the folder that TMPDIR names"):
        run_ranks(share, 2, device="cpu")
