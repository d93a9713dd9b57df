import contextlib
import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from allreduce_fusion._channels.host import HostChannel
from allreduce_fusion._round import abi
from allreduce_fusion._round import plan as planning
from allreduce_fusion._round.abi import BLOCK_WARPS, MAX_SPREAD_THREADS, Transport
from allreduce_fusion._round.plan import ChannelLayout, ChannelSpec
from mnnvl_memory.sizes import round_up

ROOMY = 1 << 60


@pytest.mark.parametrize(
    ("ranks", "rows", "use_oneshot", "in_switch", "expected"),
    [
        (8, 1, None, False, Transport.ONE_SHOT),
        (8, 8, None, False, Transport.TWO_SHOT),
        (2, 4096, None, False, Transport.ONE_SHOT),
        (64, 1, None, False, Transport.TWO_SHOT),
        (8, 1, False, False, Transport.TWO_SHOT),
        (8, 4096, True, True, Transport.ONE_SHOT),
        (8, 4096, None, True, Transport.IN_SWITCH),
    ],
)
def test_the_choice_of_transport(ranks, rows, use_oneshot, in_switch, expected):
    spec = ChannelSpec(ranks, ROOMY, in_switch=in_switch)
    assert planning.choose_transport(spec, rows, 896, use_oneshot) == expected


@pytest.mark.parametrize(
    ("sms", "rows", "expected"),
    [(16, 32, False), (16, 64, True), (132, 256, False), (132, 512, True)],
)
def test_only_rounds_that_overflow_their_share_of_l2_stream(sms, rows, expected):
    plan = planning.plan_all_reduce(ChannelSpec(8, ROOMY, sms), rows, 7168, torch.bfloat16, None)
    assert plan.streams == expected


@given(
    st.integers(1, 64),
    st.integers(0, 300),
    st.integers(1, 5000),
    st.integers(1, 160),
    st.sampled_from([Transport.ONE_SHOT, Transport.TWO_SHOT, Transport.IN_SWITCH]),
)
def test_every_plan_fits_its_memory_and_its_sms(ranks, rows, vectors, sms, transport):
    need = planning.bytes_needed(transport, ranks, rows, vectors)
    spec = ChannelSpec(ranks, need, sms)
    plan = planning.make_plan(spec, transport, rows, 8 * vectors, torch.bfloat16)
    layout, threads = ChannelLayout.of(spec), plan.row_threads + plan.reducer_threads
    assert plan.row_threads % 32 == plan.reducer_threads % 32 == 0
    assert 1 <= plan.blocks <= layout.max_blocks
    if plan.blocks_per_row:
        assert (plan.reducer_threads > 0) == (transport != Transport.ONE_SHOT)
        assert vectors <= plan.row_threads * plan.blocks_per_row
        assert vectors <= 1792
        assert not plan.streams
        assert plan.blocks == rows * plan.blocks_per_row <= sms
        assert threads + 32 <= MAX_SPREAD_THREADS
        assert rows * plan.tables * 64 * 4 <= layout.table_bytes
    else:
        assert plan.row_threads == min(round_up(vectors, 32), 32 * BLOCK_WARPS)
        assert plan.reducer_threads == 0
        assert plan.lookahead >= plan.group
        assert plan.kept_rows == 0 or plan.kept_rows > plan.lookahead
        assert plan.kept_rows * plan.slice * 16 <= abi.MAX_KEPT_BYTES
    inbox = ranks * round_up(plan.slice, 8)
    assert inbox + (0 if transport == Transport.ONE_SHOT else vectors) <= plan.pitch // 16
    assert ranks * plan.slice >= vectors
    assert rows * plan.pitch <= layout.buffer_bytes
    assert rows * vectors * 16 <= HostChannel.sizes(spec)[-1]


@given(st.integers(1, 64), st.integers(1, 2**24), st.integers(1, 5000), st.booleans())
def test_a_workspace_holds_what_it_was_sized_for(ranks, rows, vectors, force):
    spec = ChannelSpec(ranks, planning.all_reduce_buffer_bytes(ranks, rows, vectors, force))
    assert planning.choose_transport(spec, rows, vectors, False) == Transport.TWO_SHOT
    assert planning.choose_transport(spec, rows, vectors, force or None) in Transport


@given(st.integers(1, 64), st.integers(0, 3000))
def test_shares_are_those_of_tensor_split(ranks, tokens):
    everything = torch.arange(tokens)
    for rank, share in enumerate(everything.tensor_split(ranks)):
        assert torch.equal(everything[planning.share_of(tokens, ranks, rank)], share)


@given(st.integers(1, 64), st.integers(1, 3000), st.integers(1, 5000), st.integers(1, 160))
def test_a_workspace_holds_both_halves_of_its_all_reduce(ranks, tokens, vectors, sms):
    spec = ChannelSpec(ranks, planning.all_reduce_buffer_bytes(ranks, tokens, vectors, False), sms)
    scatter = planning.plan_reduce_scatter(spec, tokens, 8 * vectors, torch.bfloat16)
    gather = planning.plan_all_gather(spec, tokens, 16 * vectors, 0, None)
    assert (scatter.rows, gather.rows) == (math.ceil(tokens / ranks), tokens)
    assert scatter.pitch >= ranks * round_up(vectors, 8) * 16
    assert gather.pitch // 2 >= vectors * 16
    for plan in scatter, gather:
        assert plan.rows * plan.pitch <= spec.buffer_bytes
        assert 1 <= plan.blocks <= ChannelLayout.of(spec).max_blocks
        assert plan.reducer_threads == plan.kept_rows == 0
    assert gather.blocks >= tokens or math.gcd(gather.blocks, ranks) == 1


@given(st.integers(1, 64), st.integers(1, 300), st.integers(1, 50))
def test_the_host_holds_any_reduce_scatter_that_is_accepted(ranks, tokens, vectors):
    spec = ChannelSpec(ranks, 1 << 16)
    with contextlib.suppress(ValueError):
        planning.plan_reduce_scatter(spec, tokens, 8 * vectors, torch.bfloat16)
        assert tokens * vectors * 16 <= HostChannel.sizes(spec)[-1]


def test_importing_starts_no_driver_and_loads_no_kernels():
    check = (
        "import sys, torch, allreduce_fusion;"
        "assert not torch.cuda.is_initialized() and 'tvm_ffi' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", check], check=True)
