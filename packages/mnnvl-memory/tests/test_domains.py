"""Finding NVLink domains, and communicators for parts of a group."""

import os
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fake_cuda_driver import FakeDriver
from test_links import install_nvml

from mnnvl_memory import PeerMismatchError, TorchDistBackend, _groups
from mnnvl_memory.counters import KernelTally
from mnnvl_memory.domains import Domains, find_domains, split
from mnnvl_memory.local import run_ranks

PAIRS, WHOLE = ((0, 1), (2, 3)), ((0, 1, 2, 3),)


@pytest.fixture
def fake(monkeypatch):
    driver = FakeDriver(monkeypatch)
    yield driver
    driver.shut_down()


def found_on(fake):
    domains = fake.run(find_domains)
    assert [it.rank for it in domains] == list(range(len(domains)))
    assert len({(it.members, it.obstacle, it.is_tiered) for it in domains}) == 1
    return domains[0]


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({"joined": lambda a, b: True}, WHOLE),
        ({"joined": lambda a, b: a // 2 == b // 2}, PAIRS),
        ({"joined": lambda a, b: a % 2 == b % 2}, ((0, 2), (1, 3))),
        ({"joined": lambda a, b: False}, ((0,), (1,), (2,), (3,))),
        ({"joined": None, "sees_peers": False}, WHOLE),
    ],
    ids=["switch", "bridged pairs", "pairs across", "no bridge", "containers"],
)
def test_the_domains_of_one_machine_follow_its_links(fake, monkeypatch, machine, expected):
    install_nvml(monkeypatch, fake, **machine)
    fake.boot(4, imex=False)
    domains = found_on(fake)
    assert (domains.members, domains.is_tiered) == (expected, len(expected) == 2)


@pytest.mark.parametrize(
    ("clique_of", "imex", "expected"),
    [(lambda gpu: 7, True, WHOLE), (lambda gpu: 7, False, PAIRS), (None, True, PAIRS)],
    ids=["one fabric", "a fabric without its daemon", "no fabric"],
)
def test_hosts_are_one_domain_only_if_they_can_share(fake, monkeypatch, clique_of, imex, expected):
    install_nvml(monkeypatch, fake, joined=lambda a, b: True, clique_of=clique_of)
    fake.boot(4, imex=imex)
    fake.processes[2].host = fake.processes[3].host = 1
    assert found_on(fake).members == expected
    calls = len(fake.processes[0].calls)
    assert found_on(fake).members == expected
    assert "cuMemCreate" not in fake.processes[0].calls[calls:]  # The proof is remembered.


def test_a_domain_that_loses_writes_falls_apart(fake, monkeypatch):
    install_nvml(monkeypatch, fake, joined=lambda a, b: a // 2 == b // 2)
    fake.boot(4, imex=False)
    fake.processes[3].writes_reach_peers = False
    domains = found_on(fake)
    assert not domains.is_tiered
    assert domains.obstacle == "the NVLink domains differ in size (ranks 0, 1; rank 2; rank 3)"


def test_the_setting_counts_the_ranks_of_the_job(monkeypatch):
    def rank_main(context):
        odd_or_even = context.comm.Split(context.rank % 2, context.rank)
        domains = find_domains(odd_or_even, context.device)
        assert (domains.index, domains.local) == (context.rank // 4, context.rank // 2 % 2)
        return domains.members

    monkeypatch.setenv("MNNVL_DOMAIN_SIZE", "4")
    assert run_ranks(rank_main, 8, device="cpu") == [PAIRS] * 8


def test_two_tiers_have_no_more_ranks_than_their_kernels_can_count_for():
    def hosts_of_eight(ranks):
        return Domains(tuple(tuple(range(it, it + 8)) for it in range(0, ranks, 8)), 0)

    most = len(KernelTally().bytes)
    assert hosts_of_eight(most).is_tiered
    assert not hosts_of_eight(most + 8).is_tiered
    assert hosts_of_eight(most + 8).obstacle == "two tiers take at most 256 ranks, not 264"


def test_ranks_that_are_threads_leave_the_switches_of_torchs_watchdog_as_they_were(monkeypatch):
    first, second = _groups._WATCHDOG_SWITCHES
    monkeypatch.setenv(first, "1")
    monkeypatch.delenv(second, raising=False)
    has_entered, may_leave = threading.Event(), threading.Event()

    def create_a_group():
        with _groups._without_torch_watchdog():
            has_entered.set()
            may_leave.wait()

    other = threading.Thread(target=create_a_group)
    with _groups._without_torch_watchdog():
        other.start()
        has_entered.wait(0.05)
    may_leave.set()
    other.join()
    assert (os.environ[first], os.environ.pop(second, None)) == ("1", None)


class EnginesCommunicator:
    def __init__(self, comm):
        self.Get_rank, self.Get_size, self.allgather = comm.Get_rank, comm.Get_size, comm.allgather


def test_ranks_without_torch_distributed_are_told_that_they_have_no_network(monkeypatch):
    monkeypatch.setenv("MNNVL_DOMAIN_SIZE", "2")
    found = run_ranks(
        lambda it: find_domains(EnginesCommunicator(it.comm), it.device), 4, device="cpu"
    )
    assert all("is not initialised" in it.obstacle and not it.is_tiered for it in found)


def split_a_group_that_others_know_nothing_of(context):
    group = dist.new_group([1, 2, 3])
    if context.rank == 0:
        return
    if context.rank == 1:  # So the members have different histories.
        dist.new_group([1], use_local_synchronization=True)
    comm = EnginesCommunicator(TorchDistBackend(group))
    with torch.inference_mode():
        part = split(comm, [1] if context.rank == 2 else [0, 2])
        expected = ["xx"] if context.rank == 2 else ["x", "xxx"]
        assert part.allgather("x" * context.rank) == expected
    assert part.Get_rank() == (context.rank == 3)
    assert part.Split(0, -context.rank).allgather("x" * context.rank) == expected[::-1]
    with (
        mock.patch.dict(os.environ, MNNVL_DOMAIN_SIZE="2" * (context.rank == 1)),
        pytest.raises(PeerMismatchError, match="MNNVL_DOMAIN_SIZE: it is 2 and unset"),
    ):
        find_domains(comm, context.device)


@pytest.mark.slow
def test_a_part_needs_no_rank_outside_its_group():
    run_ranks(split_a_group_that_others_know_nothing_of, 4, mode="processes", device="cpu")
