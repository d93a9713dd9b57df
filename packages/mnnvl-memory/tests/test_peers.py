"""How `bench --against` contains a peer, whatever that does."""

import fcntl
import itertools
import os
import signal
import socket
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from mnnvl_memory.commands import FlashInfer, _isolation, _peers, time_peers
from mnnvl_memory.commands._peers import PeerResult
from mnnvl_memory.local import run_ranks

WORKING = PeerResult("torch.distributed", "gloo", (3.0, 6.0))


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (tmp_path / "flashinfer.py").touch()
    monkeypatch.syspath_prepend(tmp_path)


def add_up(context):
    os.write(1, b"chatter")
    for size in (1, 2):
        total = torch.tensor(size * (context.rank + 1.0))
        dist.all_reduce(total, group=context.process_group)
        yield total.item(), "gloo"


def misbehave(context, how, folder):
    (folder / f"{os.getpid()}.pid").touch()
    context.comm.barrier()
    yield 5.0, "first size"
    if context.rank == 1:
        if how == "raise":
            raise MemoryError("no room")
        os.kill(os.getpid(), signal.Signals[how])
    time.sleep(3600)  # As a kernel that waits for rank 1 would.


def compare(flashinfer):
    def rank_main(context):
        return time_peers(context, flashinfer=flashinfer, torch_distributed=add_up, timeout_sec=200)

    first, second = run_ranks(rank_main, 2, device="cpu")
    assert first == second
    return first


def children_left(folder):
    ids = [it.stem for it in folder.glob("*.pid")]
    assert len(ids) == 2
    return [it for it in ids if Path("/proc", it).exists()]


@pytest.mark.slow
@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize(
    ("how", "reason"),
    [("raise", "MemoryError: no room"), ("SIGKILL", "its process died with status -9")],
)
def test_a_failure_on_one_rank_stops_that_peer_and_not_the_next(tmp_path, how, reason):
    stopped = PeerResult("FlashInfer", "first size", (5.0,), f"{reason} (rank 1)")
    assert compare(partial(misbehave, how=how, folder=tmp_path)) == [stopped, WORKING]
    assert children_left(tmp_path) == []


@pytest.mark.slow
def test_a_peer_that_hangs_is_ended(tmp_path, monkeypatch):
    def rank_main(context):
        steps = partial(misbehave, how="SIGSTOP", folder=tmp_path)
        items = _isolation.run_isolated(context, steps, timeout_sec=200)
        assert next(items) == (5.0, "first size")
        context.comm.barrier()
        monkeypatch.setattr(_isolation, "time", LateClock)
        with pytest.raises(_isolation.ChildFailedError) as failure:
            next(items)
        return str(failure.value)

    class LateClock:
        monotonic = itertools.count(step=50).__next__

    assert run_ranks(rank_main, 2, device="cpu") == ["no progress within 200 s"] * 2
    assert children_left(tmp_path) == []


@pytest.mark.slow
@pytest.mark.usefixtures("installed")
def test_a_child_that_cannot_start_is_a_reason_too():
    unstarted, working = compare(lambda context: iter(()))  # A lambda cannot be pickled.
    assert "starting a process failed on ranks 0, 1" in unstarted.reason
    assert working == WORKING


def kill_the_parent(context, folder):
    with open(folder / "alive", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(60)
        lock.write("it outlived its rank")
    yield


def watch(context, folder):
    list(_isolation.run_isolated(context, partial(kill_the_parent, folder=folder), 200))


def test_a_child_dies_with_its_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    run_ranks(watch, 1, tmp_path, mode="processes", device="cpu", may_die=[0])
    with open(tmp_path / "alive") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Free once the child is gone.
        assert lock.read() == ""


@pytest.mark.slow
def test_a_peer_that_one_rank_lacks_is_not_started_and_chatter_stays_off_stdout(monkeypatch, capfd):
    monkeypatch.setattr(_peers, "allgather", lambda *_: [True, False])
    reason = "not installed on ranks [1]: run `pip install flashinfer-python`"
    assert compare(None) == [PeerResult("FlashInfer", reason=reason), WORKING]
    output, errors = capfd.readouterr()
    assert (output, errors.count("chatter")) == ("", 2)


@pytest.mark.slow
def test_children_on_several_hosts_meet_over_tcp(monkeypatch):
    monkeypatch.setattr(_isolation, "spans_hosts", lambda comm: True)
    monkeypatch.setattr(socket, "gethostname", lambda: "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    absent = PeerResult("FlashInfer", reason="not installed: run `pip install flashinfer-python`")
    assert compare(None) == [absent, WORKING]


def test_flashinfer_is_not_given_cpu_tensors(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(__version__="0.7.8"))
    with pytest.raises(RuntimeError, match="FlashInfer needs GPUs"):
        FlashInfer(torch.device("cpu"))
