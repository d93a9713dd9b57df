"""Long waits in the log and in `mnnvl-memory status`, and how both name ranks."""

import json
import os
import pickle
import socket
import stat
import time

import pytest
import torch
from typer.testing import CliRunner

from mnnvl_memory import PeerTimeoutError, _cli, _stalls, _status, _watcher, faults
from mnnvl_memory._cli.status import summarise
from mnnvl_memory._identity import Identity, ranks_text
from mnnvl_memory.faults import Fault, FaultMonitor
from mnnvl_memory.local import run_ranks
from mnnvl_memory.votes import require_equal, vote
from mnnvl_memory.workspace import Workspace

CPU = torch.device("cpu")


class Rounds:
    active_ranks = ()

    def __init__(self):
        self.monitor = FaultMonitor(CPU, 60, ["sum"], name="adder")

    def reset(self, active_ranks):
        self.monitor.reset()


def test_an_error_has_the_jobs_numbers_and_its_attribute_the_groups():
    def rank_main(context):
        workspace = Workspace(context.comm.Split(context.rank // 2, 0), None, Rounds, name="left")
        with pytest.raises(PeerTimeoutError) as caught:
            workspace.rounds.monitor.fail(Fault.TIMEOUT, 1 - workspace.rank, 0, 7)
        return pickle.loads(pickle.dumps(caught.value))

    error = run_ranks(rank_main, 4, device=CPU)[2]
    assert (error.peer, error.global_peer, error.phase, error.round) == (1, 3, "sum", 7)
    place = f"pid {os.getpid()} on {socket.gethostname()}"
    assert str(error).startswith("rank 3 did not arrive within 60 s")
    assert str(error).endswith(
        f"[adder 'left' of ranks 2, 3: rank 3 is {place} and number 1 in the group, "
        f"rank 2 is {place} and number 0 in the group]"
    )


def fail_set_up_in_pairs(context):
    pair, messages = context.comm.Split(context.rank // 2, 0), []
    for step in (
        lambda: vote(pair, "dividing", lambda: 1 / (context.rank % 2 - 1)),
        lambda: require_equal(pair, "sizes", {"size": context.rank}),
    ):
        with pytest.raises(RuntimeError) as caught:
            step()
        messages.append(str(caught.value))
    return os.getpid(), messages


def test_set_up_errors_name_the_jobs_ranks_and_their_processes():
    results = run_ranks(fail_set_up_in_pairs, 4, mode="processes", device=CPU)
    note = f"[rank 3 is pid {results[3][0]} on {socket.gethostname()} and number 1 in the group]"
    assert results[2][1] == [
        f"dividing failed on rank 3: ZeroDivisionError: division by zero {note}",
        f"ranks disagree on sizes: size is 2 on rank 2 and 3 on rank 3 {note}",
    ]


def test_runs_of_ranks_are_written_as_ranges():
    assert (ranks_text([3]), ranks_text([9, 0, 1, 2, 5, 6])) == ("rank 3", "ranks 0-2, 5, 6, 9")


def test_a_wait_shows_while_it_lasts_and_is_logged_once_after_30_s(monkeypatch, caplog):
    clock = type("Clock", (), {"now": 0.0, "monotonic": lambda self: self.now})()
    monkeypatch.setattr(faults, "time", clock)
    monkeypatch.setattr(_watcher, "watch", lambda monitor: None)
    monkeypatch.delenv("MNNVL_WARN_SEC", raising=False)
    monitor = FaultMonitor(CPU, 300, ["sum", "later"], rank=0)

    def wait(seconds, peers, round):
        for tick in range(4 * seconds):
            clock.now += 0.25
            if peers:
                monitor.note_wait(tick / 4, peers[tick % len(peers)], tick % 2, round)
            monitor.report()
        return monitor.describe()["wait"]

    assert wait(1, [1], 1) is None
    assert wait(20, [1], 2)["for"] == wait(20, [1], 3)["for"] == "rank 1"
    assert wait(1, [], 3) is None
    assert not caplog.messages
    assert wait(3, [0], 4)["for"] == "a rank"
    assert wait(50, [1, 0, 2], 5)["seconds"] == 49
    (message,) = caplog.messages
    assert message.startswith("rank 0 has waited over 30 s for ranks 1, 2 in the sum phase")
    assert monitor.watchdog.warn_ns == _stalls.NOTICE_SEC * 1e9


def test_the_file_is_private_and_says_when_its_writer_falls_silent(tmp_path, monkeypatch):
    (tmp_path / str(os.getpid())).symlink_to("/proc/self")
    monkeypatch.setattr(_status, "_PROC", tmp_path)
    monitor = FaultMonitor(CPU, 1, ["sum"], name="[red]probe")

    def states():
        workspaces = _status.read_host()["workspaces"]
        return [it["process"] for it in workspaces if it["name"] == "[red]probe"]

    _watcher._watcher.sweep()
    (file,) = _status._status_files(tmp_path / str(os.getpid()))
    assert (stat.S_IMODE(file.stat().st_mode), states()) == (0o600, ["running"])
    assert "[red]probe" in CliRunner().invoke(_cli.app, ["status"], env={"COLUMNS": "200"}).stdout
    later = time.time() + 60
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: later)
        assert states() == ["silent"]
    del monitor
    _watcher._watcher.sweep()
    assert states() == []


def report(waits, *, hosts=("a", "b"), frozen=(), share=None):
    """`waits` takes each rank that reports to those it waits for. Host a has ranks 0 and 1.

    With a `share`, they are short waits that take so much of the time.
    """

    def identity(rank):
        return Identity(rank, "ab"[rank // 2], 100 + rank % 2)._asdict()

    def workspace(rank, peers):
        wait = {"for": "", "suspects": [*map(identity, peers)], "phase": "sum", "round": 1}
        return {
            "name": "adder",
            "id": 0,
            "rank": identity(rank),
            "wait": {**wait, "seconds": 5} if peers and not share else None,
            "counts": {
                "steps": [["round", "", 7]],
                "idle_sec": 5,
                "peers": [[*identity(it).values()] for it in peers],
                "waited_share": [share or 0] * len(peers),
            },
            "fault": None,
            "process": "stopped" if rank in frozen else "running",
        }

    workspaces = [workspace(*it) for it in waits.items()]
    return {"version": 1, "hosts": [*hosts], "workspaces": workspaces, "layers": []}


@pytest.mark.parametrize(
    ("given", "stuck", "line"),
    [
        (report({0: [2], 1: [2], 2: [3], 3: []}), [3], "rank 3 (pid 101 on b) is stuck: it runs"),
        (report({0: [2], 2: [3], 3: [0]}, frozen=[3]), [3], "rank 3 (pid 101 on b) is stuck: its"),
        # Rank 2 is blocked by rank 3 in another library.
        (report({0: [2], 2: [], 3: []}, frozen=[3]), [2, 3], "rank 3 (pid 101 on b) is stuck: its"),
        (report({0: [2], 2: [3]}), [3], "rank 3 (pid 101 on b) is gone"),
        (report({0: [2], 1: [0]}, hosts="a"), [2], "the waits lead to rank 2 (pid 100 on b): add"),
        (report({0: [1], 1: [2], 2: [1]}), [1, 2], "ranks 1, 2 wait for each other"),
        (report({0: [], 1: []}), [], "no rank is stuck or slow"),
    ],
)
def test_the_waits_are_followed_to_their_end(given, stuck, line):
    summary = summarise(given)
    assert (summary["stuck"], summary["conclusion"][: len(line)]) == (stuck, line)


@pytest.mark.parametrize(
    ("given", "slow", "line"),
    [
        (report({0: [2], 1: [2], 2: [3], 3: []}, share=0.4), [3], "rank 3 (pid 101 on b) is slow"),
        (report({0: [2], 1: [2]}, share=0.4, hosts="a"), [2], "the waits lead to rank 2 (pid 100"),
        (report({0: [1], 1: [0]}, share=0.4), [], "no rank is stuck or slow"),
        (report({0: [1], 1: []}, share=0.05), [], "no rank is stuck or slow"),
    ],
)
def test_a_rank_that_only_passes_a_wait_on_is_not_slow(given, slow, line):
    summary = summarise(given)
    assert (summary["stuck"], summary["slow"]) == ([], slow)
    assert summary["conclusion"].startswith(line)


def test_a_rank_is_gone_only_if_its_process_was_looked_for():
    own, other = os.getpid(), os.getppid()
    members = {n: Identity(n, socket.gethostname(), pid) for n, pid in enumerate([own, other])}
    monitor = FaultMonitor(CPU, 1, ["sum"], name="one of two")
    monitor.introduce(0, members)
    with pytest.raises(PeerTimeoutError):
        monitor.fail(Fault.TIMEOUT, 1, 0, 7)
    _watcher._watcher.sweep()

    def conclusion(*pids):
        found = _status.read_host(pids)
        found["workspaces"] = [it for it in found["workspaces"] if it["kind"] == "one of two"]
        assert len(found["workspaces"]) == 1
        return summarise(found)["conclusion"]

    assert conclusion(own, own).endswith(f"add --pid {other}")
    assert "is gone" in conclusion(own, other)
    monitor.retire()


def test_files_of_several_hosts_merge_and_a_damaged_one_is_named(tmp_path):
    files = [tmp_path / "a.json", tmp_path / "b.json"]
    files[0].write_text(json.dumps(report({0: [2], 1: [2]}, hosts="a")), "utf-8-sig")
    files[1].write_text(whole := json.dumps(report({2: [3], 3: []}, hosts="b")))
    command = ["status", "--json", *map(str, files)]
    assert json.loads(CliRunner().invoke(_cli.app, command).stdout)["stuck"] == [3]
    for damaged in (whole[:-9], "[]", whole.replace('"version": 1', '"version": 2')):
        files[1].write_text(damaged)
        assert f"{files[1]} is not from" in str(CliRunner().invoke(_cli.app, command).exception)
