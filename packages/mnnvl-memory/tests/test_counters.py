"""How counts get from a GPU to the host, and from there to Prometheus."""

import ctypes
import os
import socket
import sys
import threading
import time
from collections import defaultdict
from contextlib import nullcontext
from urllib.request import ProxyHandler, build_opener

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from test_status import Rounds
from typer.testing import CliRunner

from mnnvl_memory import _activity, _cli, _readback, _watcher, counters, devices
from mnnvl_memory._cli import exporter
from mnnvl_memory.counters import DeviceCounts, ExpertLoad, KernelTally, Tally
from mnnvl_memory.faults import FaultMonitor
from mnnvl_memory.local import run_ranks
from mnnvl_memory.workspace import Workspace

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def driver_is_free(monkeypatch):
    """Host memory stands for a GPU's, and its copies hang while this event is clear."""
    is_free, held = threading.Event(), []

    def call(name, *arguments):
        if name.startswith("cuMemAlloc"):
            held.append(ctypes.create_string_buffer(b"\xff" * arguments[0]))
            return ctypes.addressof(held[-1])
        if name == "cuMemcpyDtoHAsync":
            assert is_free.wait(60)
            ctypes.memmove(*arguments[:3])

    def bytes_at(address, size, device, owner):
        return devices.bytes_at(address, size, CPU, owner)

    is_free.set()
    monkeypatch.setattr(_readback, "call", call)
    monkeypatch.setattr(_readback, "bytes_at", bytes_at)
    monkeypatch.setattr(_readback, "context_of", nullcontext)
    monkeypatch.setattr(_readback, "_copier", _readback._Copier())
    yield is_free
    is_free.set()
    _readback._copier.stop()


def test_a_gpus_counts_are_apart_and_their_memory_is_used_again(driver_is_free):
    first, second = DeviceCounts(GPU, 3), DeviceCounts(GPU, 3)
    first.tensor += 7
    assert (first.read(fresh=True).tolist(), second.read().tolist()) == ([7] * 3, [0] * 3)
    kept, address = first.tensor, first.tensor.data_ptr()
    del first
    assert (third := DeviceCounts(GPU, 3)).tensor.data_ptr() != address
    del kept
    heir = DeviceCounts(GPU, 3)
    assert (heir.tensor.data_ptr(), heir.read().tolist()) == (address, [0] * 3)
    assert third.read(fresh=True).tolist() == [0] * 3


def test_a_kernels_wait_counts_even_while_no_copy_gets_through(driver_is_free, monkeypatch):
    tally = Tally(GPU, ["round"], [""])
    kernels = KernelTally.from_address(tally.address)
    kernels.waited_ns[2] = 10**9
    assert tally.read().waited_sec == {2: 1}
    driver_is_free.clear()
    monkeypatch.setattr(_readback, "_PATIENCE_SEC", 0.1)
    monkeypatch.setattr(counters, "_STALE_SEC", 0.1)
    assert tally.read().waited_sec == {2: 1}
    tally.note_stall([2], began=0)
    assert 1.1 <= (estimate := tally.read(fresh=False).waited_sec[2]) < 30
    monkeypatch.setattr(_readback, "_PATIENCE_SEC", 30)
    driver_is_free.set()
    assert tally.read().waited_sec == {2: estimate}  # Prometheus takes a fall for a restart.
    kernels.waited_ns[2] = 40 * 10**9
    assert tally.read().waited_sec == {2: 40}


def test_a_wait_for_an_unknown_peer_counts_for_every_other():
    def rank_main(context):
        monitor = Workspace(context.comm, None, Rounds).rounds.monitor
        with monitor.blocked_on(-1, 0, 1, time.monotonic()):
            time.sleep(0.01)
            during = monitor.tally.read().waited_sec
        return during, monitor.tally.read().waited_sec

    during, after = run_ranks(rank_main, 3, device=CPU)[1]
    assert during.keys() == after.keys() == {0, 2}
    assert 0.01 <= during[2] <= after[2] == after[0]


@pytest.fixture
def scrape(monkeypatch):
    """Gives each metric's samples, as labels and value, from a server for this process."""
    monkeypatch.setattr(_activity, "_READ_SEC", 0)
    server = exporter.listen("127.0.0.1", 0, [os.getpid()])

    def scrape(**wanted):
        _watcher._watcher.sweep()
        url, samples = f"http://127.0.0.1:{server.server_port}/metrics", defaultdict(list)
        with build_opener(ProxyHandler({})).open(url) as response:
            for family in text_string_to_metric_families(response.read().decode()):
                for it in family.samples:
                    if wanted.items() <= it.labels.items():
                        samples[it.name].append((it.labels, it.value))
        return samples

    yield scrape
    server.shutdown()
    server.server_close()


def test_metrics_have_the_jobs_numbers_and_names_as_text_until_the_workspace_closes(scrape):
    name = 'a "b"} 1\nmnnvl_failed{c\\n="é'

    def rank_main(context):
        pair = context.comm.Split(context.rank // 2, 0)
        both = [Workspace(pair, None, Rounds, name=it) for it in (name, name, "\ud800")]
        tally = both[0].rounds.monitor.tally
        tally.count_step(0, 5)
        for peer in range(2):
            tally.count_bytes(peer, 100)
            tally.count_wait(peer, 0.5)
        return both

    workspaces = run_ranks(rank_main, 4, device=CPU)[2]
    process = f"{socket.gethostname()}:{os.getpid()}"
    samples = scrape(name=name, rank="2", process=process, workspace="adder")
    assert sorted(value for _, value in samples["mnnvl_tokens_total"]) == [0, 5]
    for metric, value in ("mnnvl_wait_seconds_total", 0.5), ("mnnvl_sent_bytes_total", 100):
        found = {(it["peer"], it["peer_process"], value) for it, value in samples[metric]}
        assert found == {("3", process, 0), ("3", process, value)}
    assert scrape(name="\\ud800", rank="2")
    kept = [it.rounds for it in workspaces]
    for workspace in workspaces:
        workspace.close()
    assert all(kept)
    assert not scrape(name=name, rank="2")


def test_the_load_follows_experts_to_their_slots(scrape):
    counts = DeviceCounts(CPU, 3)
    load = ExpertLoad(None, 77, counts, [4, 5, -1])

    def rows():
        return {it["expert"]: rows for it, rows in scrape(rank="77")["mnnvl_expert_rows_total"]}

    counts.tensor += torch.tensor([1, 2, 3])
    assert rows() == {"4": 1, "5": 2}
    load.restart([4, 9, 5])
    counts.tensor[2] += 6
    assert rows() == {"4": 0, "9": 0, "5": 6}
    del load
    assert not rows()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_shows_none_of_its_parents_counts():
    monitor = FaultMonitor(CPU, 1, ["sum"])
    monitor.tally.count_step(0, 5)
    _watcher._watcher.sweep()

    def shown():
        return any(it.samples for it in exporter.HostCollector([os.getpid()]).collect())

    if not (child := os.fork()):
        try:
            _watcher._watcher.sweep()
            os._exit(shown() + 2 * monitor.tally.read().tokens)
        finally:
            os._exit(99)
    assert (os.waitpid(child, 0)[1], shown()) == (0, True)


def test_the_command_takes_loopback_and_says_what_is_wrong(monkeypatch):
    def refusal(*options):
        result = CliRunner().invoke(_cli.app, ["metrics", *options])
        return f"{result.exception} {result.output}"

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on port {port} of 127.0.0.1: " in refusal(f"--port={port}")
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    assert "--address is empty" in refusal("--address=")
    assert "pip install prometheus-client" in refusal()
