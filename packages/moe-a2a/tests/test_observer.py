"""Ranks on one GPU share its L2, which hides a missing release. A CPU across PCIe does not.

Rank 0 runs the product's kernels, and rank 1's workspace lies in pinned memory. The observer cannot
tell `.gpu` from `.sys`: `tests-integration/test_memory_order.py` does that.
"""

import ctypes
from pathlib import Path

import pytest
import torch

from mnnvl_memory.kernels import KernelLibrary, architecture_of
from moe_a2a import Thresholds
from moe_a2a.one_sided import DispatchShape, Exchange, Options, WorkspaceLayout, _abi, _rank
from moe_a2a.one_sided._protocols import _grid

OBSERVER = KernelLibrary("observer", [Path(__file__).with_name("observer") / "observer.cu"])
ROUNDS, WORDS, STATISTICS = 300, 3584, 4096


def count_stale_rounds(options, tokens, flags, region):
    """`flags` are the slots that rank 1 would await before it reads its part of `region`."""
    device, i32 = torch.device("cuda", 0), torch.int32
    observe = ctypes.CDLL(OBSERVER.build(architecture_of(device))).count_stale_words
    observe.argtypes = [ctypes.c_int64] * 5 + [ctypes.c_int32]
    observe.restype = ctypes.c_int64
    stats_count = STATISTICS * (region == "stats")
    layout = WorkspaceLayout(2, tokens, 4 * WORDS, 16, stats_count=stats_count, sentinel_tokens=1)
    ours = torch.empty(2, layout.size, dtype=torch.uint8, device=device)
    theirs = torch.zeros(layout.size, dtype=torch.uint8, pin_memory=True)
    exchange = Exchange(ours, layout, 0)
    exchange.reset()
    shape = DispatchShape(tokens, tokens, 1, 2, (4 * WORDS,), (i32,), stats_count=stats_count)
    send = exchange.plan_dispatch(shape, options).step
    send._step.peers.stride = theirs.data_ptr() - ours.data_ptr()

    ids = torch.ones(tokens, 1, dtype=i32, device=device)
    rows = torch.empty(tokens, WORDS, dtype=i32, device=device)
    offset, size = layout.regions["flags"]
    words = theirs.data_ptr() + layout.regions[region].offset, stats_count or rows.numel()
    stale_rounds = 0
    for value in range(1, ROUNDS + 1):
        rows.fill_(value)
        # No combine follows, so every round has the same number.
        theirs[offset : offset + size].zero_()
        ours[0, offset : offset + size].zero_()
        exchange._memory.control(_abi.Control.tickets, i32).zero_()
        stats = rows.new_full((stats_count,), value)
        torch.cuda._sleep(200_000)  # The observer is watching by the time that the rows leave.
        send(_rank.SEND, ids, [rows], stats if stats_count else None, 1.0, 0)
        stale = observe(theirs.data_ptr() + offset + 16 * flags.start, len(flags), 2, *words, value)
        torch.cuda.synchronize()
        assert stale >= 0, "a flag never came"
        stale_rounds += stale > 0
    return send.name.partition(".")[2], stale_rounds


FENCE = Options(16, thresholds=Thresholds(0, 0, 0))
GRID_FLAG = range(_abi.MAX_BLOCKS, _abi.FLAG_SLOTS)


@pytest.mark.gpu
@pytest.mark.quick
@pytest.mark.alone
def test_rows_arrive_before_their_blocks_flags():
    assert count_stale_rounds(FENCE, 16, range(16), "dispatch") == ("fence_dispatch", 0)


@pytest.mark.gpu
@pytest.mark.alone
def test_rows_arrive_before_a_relayed_flag(monkeypatch):
    monkeypatch.setattr(_grid, "MOST_RANKS_WITHOUT_RELAY", 0)
    assert count_stale_rounds(FENCE, 16, GRID_FLAG, "dispatch") == ("fence_dispatch", 0)


@pytest.mark.gpu
@pytest.mark.alone
def test_bulk_copies_arrive_before_their_flags():
    options = FENCE._replace(sms=2, budgeted=True)
    assert count_stale_rounds(options, 40, range(2), "dispatch") == ("fence_dispatch_bulk", 0)


@pytest.mark.gpu
@pytest.mark.alone
def test_statistics_arrive_before_their_flag():
    options = Options(16, thresholds=Thresholds(1, 0, 0))
    assert count_stale_rounds(options, 1, GRID_FLAG, "stats") == ("sentinel_dispatch", 0)
