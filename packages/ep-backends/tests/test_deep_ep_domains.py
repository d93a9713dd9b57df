"""DeepEP's interface across NVLink domains: the tests of one domain, and what differs."""

import os
from unittest import mock

import pytest
import test_deep_ep as rounds
import test_deep_ep_model as model
import torch
from deep_ep_support import BF16, MOST, Batch, low_latency_buffer, normal_dispatch
from reference import assert_same_bits
from variants import TIMEOUT_SEC

from ep_backends.deep_ep import Buffer, ElasticBuffer, _ranks
from mnnvl_memory import NoSharedMemoryError, PeerMismatchError, PeerTimeoutError
from mnnvl_memory.domains import Domains
from mnnvl_memory.local import run_ranks
from mnnvl_memory.timing import capture_graph

LAYOUTS = {
    "2x2": ((0, 1), (2, 3)),
    "3x2": ((0, 1), (2, 3), (4, 5)),
    "2x3": ((0, 1, 2), (3, 4, 5)),
    "2x1": ((0,), (1,)),
    "crossed": ((0, 3), (1, 2)),
}
slow = pytest.mark.slow
EVERY_LAYOUT = pytest.mark.parametrize("ranks", LAYOUTS, indirect=True)


@pytest.fixture
def ranks(request, monkeypatch):
    """How many there are. Only NVML can give domains whose ranks do not follow one another."""
    name = getattr(request, "param", "2x2")
    members = LAYOUTS[name]
    monkeypatch.setenv("MNNVL_TIMEOUT_SEC", str(TIMEOUT_SEC))
    monkeypatch.setenv("MNNVL_DOMAIN_SIZE", str(len(members[0])))
    monkeypatch.setattr(Batch, "domains", members)
    if name == "crossed":
        monkeypatch.setattr(_ranks, "find_domains", lambda it, _: Domains(members, it.Get_rank()))
    return sum(map(len, members))


def test_both_modes_give_the_models_results(ranks):
    run_ranks(model.live, ranks, model.EVERY_KIND[:10], False, device="cpu")


@slow
@EVERY_LAYOUT
def test_any_order_of_calls(ranks, monkeypatch):
    model.test_any_order_of_calls_gives_the_models_results("cpu", False, 5, monkeypatch, ranks)


@slow
@EVERY_LAYOUT
def test_low_latency_rounds(ranks):
    rounds.test_low_latency_rounds_in_every_format("cpu", ranks)
    rounds.test_two_micro_batches_interleave_eagerly_and_in_a_graph("cpu", ranks, False)
    rounds.test_a_handle_outlives_its_round("cpu", ranks)
    rounds.test_rows_that_are_nvfp4_already_bring_a_scale_for_each_token("cpu", ranks)


@slow
@EVERY_LAYOUT
def test_normal_and_elastic_rounds(ranks):
    rounds.test_normal_rounds("cpu", ranks, 0, 45, 40)
    for syncs, is_hybrid in ((False, False), (False, True), (True, False), (True, True)):
        rounds.test_the_elastic_buffer("cpu", syncs, 4, ranks, is_hybrid)


@pytest.mark.gpu
def test_our_kernels_in_the_domains_and_gloo_between_them(ranks, monkeypatch):
    """A first launch of torch's could block behind a peer's wait, so domains of one rehearse."""
    monkeypatch.setattr(rounds, "on_ranks", lambda it, n, device: run_ranks(it, n, device=device))
    for members in ((0,), (1,), (2,), (3,)), LAYOUTS["2x2"]:
        monkeypatch.setenv("MNNVL_DOMAIN_SIZE", str(len(members[0])))
        monkeypatch.setattr(Batch, "domains", members)
        rounds.test_a_handle_outlives_its_round("cuda", ranks)
        rounds.test_the_elastic_buffer("cuda", False, 4, ranks, is_hybrid=False)


def replay_an_elastic_round(context):
    buffer = ElasticBuffer(context.comm, None, 0, MOST, 256, allow_hybrid_mode=False)
    batch, results = Batch(context, 0), []
    outputs = batch.x.new_zeros(batch.ranks * MOST, 256)

    def step():
        options = {"num_experts": batch.experts, "do_cpu_sync": False}
        rows, _, _, handle, _ = buffer.dispatch(batch.x, batch.ids, **options)
        results[:] = rows, buffer.combine(outputs, handle)[0]

    step()
    graph = capture_graph(context, step)
    batch.redraw(1)
    expected = batch.sent_to(batch.local)
    outputs[: len(expected)] = batch.partials()
    graph.replay()
    assert_same_bits(results[0].cpu()[: len(expected)], expected, "rows")
    assert_same_bits(results[1].cpu(), batch.combined(False), "sum")
    del graph
    buffer.destroy()


def over_nccl(context):
    # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=f"host-{context.rank}", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(NCCL_IB_DISABLE="1", MNNVL_DOMAIN_SIZE="2", MNNVL_TIMEOUT_SEC="40")
    Batch.domains = LAYOUTS["2x2"]
    with mock.patch.object(rounds, "on_ranks", lambda function, *_: function(context)):
        rounds.test_two_micro_batches_interleave_eagerly_and_in_a_graph("cuda", 4, False)
        rounds.test_normal_rounds("cuda", 4, 1 << 26, 200, 50)
        rounds.test_the_elastic_buffer("cuda", False, 4, 4, is_hybrid=False)
    replay_an_elastic_round(context)


@pytest.mark.gpu
def test_our_kernels_in_the_domains_and_nccl_between_them_also_in_graphs(ranks):
    run_ranks(over_nccl, ranks, mode="processes", device="cuda", timeout_sec=240)


@slow
def test_a_token_crosses_once_and_one_row_comes_back(ranks):
    def on_rank(context):
        buffer, batch = low_latency_buffer(context, 4096), Batch(context, 0, 4096, top_k=8)
        handle = batch.dispatch(buffer, use_fp8=True)[2]
        batch.combine(buffer, batch.expert_outputs(), handle)
        sent = buffer._low_latency.owner.workspace.monitor.tally.read().bytes
        crossed = {peer: size for peer, size in sent.items() if size and peer != context.rank}
        assert crossed == {context.rank ^ 2: pytest.approx(MOST * 4096 * (1 + 2), rel=0.04)}

    run_ranks(on_rank, ranks, device="cpu")


@slow
@pytest.mark.parametrize("starts_small", [False, True])
def test_a_relay_has_room_for_more_picks_than_the_hint_allows_for(ranks, starts_small):
    def on_rank(context):
        buffer, batch = low_latency_buffer(context), Batch(context, 0, top_k=32)
        if starts_small:
            buffer.low_latency_dispatch(batch.x[:1], batch.ids[:1], 1, batch.experts)
        handle = batch.dispatch(buffer)[2]
        combined = batch.combine(buffer, batch.expert_outputs(), handle)[0]
        assert_same_bits(combined, batch.combined(), "sum")

    run_ranks(on_rank, ranks, device="cpu")


@slow
def test_the_bias_is_added_before_the_last_rounding(ranks):
    def on_rank(context):
        buffer, x = Buffer(context.comm, device="cpu"), torch.full((1, 8), -256, dtype=BF16)
        rows, *_, handle, _ = normal_dispatch(buffer, x, torch.tensor([[0, 2]]), 4)
        return buffer.combine(rows.fill_(1 if context.rank else 256), handle, bias=x)[0][0, 0]

    assert run_ranks(on_rank, ranks, device="cpu") == [1] * 4


@slow
@pytest.mark.parametrize("mode", ["normal", "low_latency"])
def test_domains_that_combine_different_handles_get_an_error(ranks, mode):
    def on_rank(context):
        buffer, batch = low_latency_buffer(context), Batch(context, 0)
        if mode == "normal":
            sent = [normal_dispatch(buffer, batch.x, batch.ids, batch.experts) for _ in range(2)]
            call, given = buffer.combine, (sent[0][0], sent[context.rank // 2][4])
        else:
            sent = [batch.dispatch(buffer) for _ in range(2)]
            call, given = batch.combine, (buffer, sent[0][0], sent[context.rank // 2][2])
        with pytest.raises(PeerMismatchError, match=f"rank {context.rank ^ 2} disagrees"):
            call(*given)

    run_ranks(on_rank, ranks, device="cpu")


@slow
def test_a_domain_that_stops_is_named(ranks, monkeypatch):
    def on_rank(context):
        buffer, batch = low_latency_buffer(context), Batch(context, 0)
        batch.dispatch(buffer)
        if context.rank < 2:
            with pytest.raises(PeerTimeoutError, match=f"^rank {context.rank + 2} "):
                batch.dispatch(buffer)
        context.synchronize()

    monkeypatch.setenv("MNNVL_TIMEOUT_SEC", "4")
    run_ranks(on_rank, ranks, device="cpu")


@slow
def test_a_refused_call_sends_nothing(ranks):
    """Only one rank makes them, so the others would be out of step."""

    def refuse(buffer, batch, outputs, handle, normal):
        stats, scales = torch.zeros(4, dtype=torch.int64), torch.ones(batch.experts // 2)
        low, sent = (batch.x, batch.ids), (buffer, batch.x, batch.ids)
        for message, call, arguments, options in [
            ("in one NVLink", batch.dispatch, [buffer], {"dispatch_wait_recv_cost_stats": stats}),
            ("one per local", batch.dispatch, [buffer], {"use_nvfp4": 1, "x_global_scale": scales}),
            ("recv_stats must", buffer.low_latency_dispatch, [*low, MOST, 40, stats], {}),
            ("exceed the maximum", buffer.low_latency_dispatch, [*low, 1, 40], {}),
            ("do not divide", buffer.low_latency_dispatch, [*low, MOST, 42], {}),
            ("x must be", batch.combine, [buffer, outputs[:1], handle], {}),
            ("output must be", batch.combine, [buffer, outputs, handle], {"out": stats}),
            ("do not divide", normal_dispatch, [*sent, 42], {}),
            ("expert_alignment", normal_dispatch, [*sent, 40], {"expert_alignment": 0}),
            ("bias must be", buffer.combine, [normal[0], normal[4], None, stats], {}),
            ("combine takes", buffer.combine, [normal[0].double(), normal[4]], {}),
        ]:
            with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
                call(*arguments, **options)

    def on_rank(context):
        buffer, batch = low_latency_buffer(context), Batch(context, 0)
        outputs, handle = batch.expert_outputs(), batch.dispatch(buffer)[2]
        normal = normal_dispatch(buffer, batch.x, batch.ids, batch.experts)
        if context.rank == 0:
            refuse(buffer, batch, outputs, handle, normal)
        assert torch.equal(batch.combine(buffer, outputs, handle)[0], batch.combined())
        assert torch.equal(buffer.combine(batch.partials(), normal[4])[0], batch.combined(False))
        with pytest.raises(NotImplementedError, match="enable_shrink needs ranks in one"):
            low_latency_buffer(context, enable_shrink=True)

    run_ranks(on_rank, ranks, device="cpu")


def test_domains_of_unequal_size_are_refused(ranks):
    with pytest.raises(NoSharedMemoryError, match="differ in size"):
        run_ranks(lambda context: Buffer(context.comm, device="cpu"), 3, device="cpu")
