"""What the exchanges behind DeepEP's interface count, and what its callers get of that."""

import time

import pytest
import torch
from deep_ep_support import Batch, low_latency_buffer, on_ranks
from variants import TIMEOUT_SEC

from ep_backends.deep_ep import ElasticBuffer
from mnnvl_memory.local import run_ranks

LATE_SEC = 0.4


@pytest.fixture(autouse=True)
def _bounded(monkeypatch):
    monkeypatch.setenv("MNNVL_TIMEOUT_SEC", str(TIMEOUT_SEC))


def counts_of(held):
    (monitor,) = held.owner.workspace._monitors
    return monitor.tally.read()


def steps_of(counts):
    return {step: count for (step, _), count in counts.steps.items() if count}


def picks_of(batch, source, rank):
    """For each token of `source`, how many of its experts `rank` has."""
    return (batch.all[source][1] // batch.each == rank).sum(1)


@pytest.mark.parametrize("shrinks", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_late_rank_stands_out_in_the_stats_and_the_counters(device, shrinks):
    def on_rank(context):
        buffer, batch = low_latency_buffer(context, enable_shrink=shrinks), Batch(context, 0)
        outputs, rank = batch.expert_outputs(), context.rank
        stats = [torch.full((batch.ranks,), 7).to(context.device) for _ in range(2)]
        context.synchronize()
        time.sleep(LATE_SEC * (rank == 2))
        _, _, handle, _, hook = batch.dispatch(
            buffer, dispatch_wait_recv_cost_stats=stats[0], return_recv_hook=True
        )
        hook()
        context.synchronize()
        time.sleep(LATE_SEC * (rank == 3))
        batch.combine(buffer, outputs, handle, combine_wait_recv_cost_stats=stats[1])
        context.synchronize()
        counts, seconds = counts_of(buffer._low_latency), [(it.cpu() - 7) / 1e9 for it in stats]
        assert steps_of(counts) == {"dispatch": 1, "combine": 1}
        assert counts.tokens == len(batch.x)
        for peer in range(batch.ranks):
            rows = (picks_of(batch, rank, peer) > 0).sum()
            assert counts.rows[peer] == rows
            assert counts.bytes[peer] == (rows + picks_of(batch, peer, rank).sum()) * 512
            assert counts.waited_sec[peer] == pytest.approx(sum(seconds)[peer].item(), abs=1e-4)
        return seconds

    dispatch, combine = map(sum, zip(*on_ranks(on_rank, 4, device), strict=True))
    assert (dispatch.argmax(), combine.argmax()) == (2, 3)
    assert min(dispatch[2], combine[3]) > LATE_SEC


@pytest.mark.parametrize("expands", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_normal_mode_counts_its_steps_rows_bytes_and_waits(device, expands):
    def on_rank(context):
        buffer = ElasticBuffer(context.comm, None, 0, 12, 256, device=context.device)
        batch, rank = Batch(context, 0), context.rank
        context.synchronize()
        time.sleep(LATE_SEC * (rank == 2))
        rows, _, _, handle, _ = buffer.dispatch(
            batch.x, batch.ids, num_experts=batch.experts, do_expand=expands
        )
        buffer.combine(rows, handle)
        context.synchronize()
        counts = counts_of(buffer._held)
        assert steps_of(counts) == {"route": 1, "dispatch": 1, "combine": 1}
        assert counts.tokens == len(batch.x)
        for peer in range(batch.ranks):
            sent, back = ((picks_of(batch, *it) > 0).sum() for it in ((rank, peer), (peer, rank)))
            assert (counts.rows[peer], counts.bytes[peer]) == (sent, (sent + back) * 512)
        return torch.tensor([counts.waited_sec[it] for it in range(batch.ranks)])

    assert sum(on_ranks(on_rank, 4, device)).argmax() == 2


def test_a_long_wait_in_the_roll_call_is_logged_while_it_lasts(device, monkeypatch, caplog):
    monkeypatch.setenv("MNNVL_WARN_SEC", "0.2")
    line = "for rank 1 in the roll call phase"

    def on_rank(context):
        buffer = low_latency_buffer(context, enable_shrink=True)
        context.synchronize()
        deadline = time.monotonic() + TIMEOUT_SEC / 3
        while context.rank == 1 and line not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.05)
        buffer.clean_low_latency_buffer(12, 256, 40)
        context.synchronize()

    run_ranks(on_rank, 2, device=device)
    assert line in caplog.text
