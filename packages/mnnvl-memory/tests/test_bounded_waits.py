"""`FaultMonitor`, and the `HostSignals` that report to it."""

import pytest
import torch

from mnnvl_memory import PeerGroup, PeerMemory, PeerMismatchError, PeerTimeoutError, TransferError
from mnnvl_memory.faults import Fault, FaultMonitor
from mnnvl_memory.host_signals import HostSignals
from mnnvl_memory.local import run_ranks

CPU = torch.device("cpu")
PHASES = ("dispatch", "combine")


@pytest.mark.parametrize(
    ("kind", "error"),
    [
        (Fault.TIMEOUT, PeerTimeoutError),
        (Fault.MISMATCH, PeerMismatchError),
        (Fault.TRANSFER, TransferError),
    ],
)
def test_the_first_fault_sticks_until_a_reset(kind, error):
    with torch.inference_mode():
        monitor = FaultMonitor(CPU, 1, PHASES)
    monitor.check()
    # The fabric does not say which write failed.
    culprit = "failed write" if kind is Fault.TRANSFER else "rank 3 .*"
    first = f"{culprit} in the combine phase of round {2**40}"
    with pytest.raises(error, match=first):
        monitor.fail(kind, 3, 1, 2**40)
    with pytest.raises(error, match=first):
        monitor.fail(Fault.TIMEOUT, 0, 0, 0)
    with pytest.raises(error, match=first):
        monitor.check()
    monitor.reset()
    monitor.check()


@pytest.mark.parametrize("timeout_sec", [0, -1, 86401, float("nan")])
def test_an_unusable_timeout_is_refused(timeout_sec):
    with pytest.raises(ValueError, match="timeout_sec must be"):
        FaultMonitor(CPU, timeout_sec, PHASES)


def connect(context, timeout_sec):
    size = HostSignals.bytes_per_rank(context.world_size)
    memory = PeerMemory(PeerGroup(context.comm, device=CPU), size + 256)
    rows = memory.as_torch_strided_tensor(torch.uint8)
    signals = HostSignals(rows[:, :size], context.rank, FaultMonitor(CPU, timeout_sec, PHASES))
    signals.reset()
    context.comm.barrier()
    return signals, rows[:, size:]


def pass_values_round_a_ring(context):
    signals, slots = connect(context, 60)
    after, before = ((context.rank + step) % context.world_size for step in (1, -1))
    seen = []
    for round in range(100):  # Nothing holds a sender back, so posts pile up.
        slots[after, round] = round + context.rank
        signals.post([after])
        signals.wait([before], 0, round)
        seen.append(int(slots[context.rank, round]) - before)
    return seen


@pytest.mark.parametrize("mode", ["threads", "processes"])
def test_a_post_publishes_earlier_writes(mode):
    assert run_ranks(pass_values_round_a_ring, 3, mode=mode, device=CPU) == [list(range(100))] * 3


def test_posts_are_counted_and_a_missing_one_names_its_rank():
    def rank_main(context):
        signals, _ = connect(context, 0.05)
        for _ in range(3 - context.rank):
            signals.post([0])
        context.comm.barrier()
        if context.rank == 0:
            signals.wait([1, 2], 0, 1)
            with pytest.raises(PeerTimeoutError, match=r"rank 2 .* combine phase of round 2"):
                signals.wait([1, 2], 1, 2)

    run_ranks(rank_main, 3, device=CPU)


def test_a_reset_forgets_posts():
    def rank_main(context):
        signals, _ = connect(context, 0.05)
        signals.post([0])
        signals.reset()
        with pytest.raises(PeerTimeoutError):
            signals.wait([0], 0, 1)

    run_ranks(rank_main, 1, device=CPU)
