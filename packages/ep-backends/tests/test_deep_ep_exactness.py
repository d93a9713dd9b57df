"""Inputs for which an adapter can silently differ from DeepEP, each with DeepEP's answer."""

import threading
import time

import pytest
import torch
from deep_ep_support import BF16, normal_dispatch
from variants import TIMEOUT_SEC

from ep_backends.deep_ep import Buffer, ElasticBuffer, _ranks
from mnnvl_memory import PeerMismatchError, PeerTimeoutError, formats
from mnnvl_memory.local import run_ranks
from mnnvl_memory.timing import capture_graph

HIDDEN = 128


@pytest.fixture(autouse=True)
def _bounded(monkeypatch):
    monkeypatch.setenv("MNNVL_TIMEOUT_SEC", str(TIMEOUT_SEC))


class Rank:
    """One expert per rank. Its tensors are made on the host, so that no kernel need be loaded."""

    def __init__(self, context, most=2, experts=None, **options):
        self.context, self.rank, self.device = context, context.rank, context.device
        self.most, self.experts = most, experts or context.world_size
        size = Buffer.get_low_latency_rdma_size_hint(most, HIDDEN, context.world_size, self.experts)
        self.buffer = Buffer(context.comm, 1 << 22, size, True, device=self.device, **options)

    def rows(self, *values):
        return self.tensor([[it] * HIDDEN for it in values], BF16).view(-1, HIDDEN)

    def tensor(self, values, dtype=None):
        return torch.tensor(values, dtype=dtype).to(self.device)

    def dispatch(self, x, ids, **options):
        options.setdefault("use_fp8", False)
        return self.buffer.low_latency_dispatch(x, ids, self.most, self.experts, **options)

    def values(self, rows):
        self.context.synchronize()
        rows = rows.cpu()
        assert (rows == rows[:, :1]).all()
        return rows[:, 0].tolist()

    def finish(self):
        """Raises the fault of an earlier call, which a GPU may have found after that returned."""
        self.context.synchronize()
        self.buffer.get_dispatch_layout(self.tensor([[0]]), self.experts)


def test_masking_a_rank_before_the_combine_shifts_no_other(device):
    def on_rank(context):
        own = Rank(context, enable_shrink=True)
        x, ids, weights = own.rows(10 * own.rank + 10), own.tensor([[0]]), own.tensor([[1.0]])
        context.synchronize()
        rows, _, handle, *_ = own.dispatch(x, ids)
        if own.rank == 1:
            return own.values(x)
        own.buffer.low_latency_update_mask_buffer(1, True)
        return own.values(own.buffer.low_latency_combine(rows, ids, weights, handle)[0])

    assert run_ranks(on_rank, 3, device=device) == [[10], [20], [30]]


def test_x_is_free_and_no_peer_is_awaited_before_the_hook(device):
    rank_0_has_sent, rank_0_is_done = threading.Event(), threading.Event()

    def on_rank(context):
        own = Rank(context)
        x, ids, weights = own.rows(3).fill_(3), own.tensor([[0, 1]]), own.tensor([[1.0, 2.0]])
        context.synchronize()
        rows, _, handle, *_ = own.dispatch(x, ids)
        assert own.rank == 0 or rank_0_has_sent.wait(TIMEOUT_SEC)
        combined, _, hook = own.buffer.low_latency_combine(
            rows, ids, weights, handle, return_recv_hook=True
        )
        rows.fill_(-7).cpu()  # The copy shows that the stream has got past the call.
        rank_0_has_sent.set()
        assert own.rank == 0 or rank_0_is_done.wait(TIMEOUT_SEC)
        hook()
        if device == "cuda":
            torch.cuda.current_stream().synchronize()
        rank_0_is_done.set()
        return own.values(combined)

    assert run_ranks(on_rank, 2, device=device) == [[9], [9]]


@pytest.mark.parametrize(
    ("dtype", "enable_shrink"), [(torch.int64, False), (torch.int32, True)], ids=["long", "shrinks"]
)
def test_the_ids_and_weights_of_a_combine_are_free_before_its_hook(device, dtype, enable_shrink):
    """Two combines in flight take theirs from the same tensors. A GPU then replays them."""

    def on_rank(context):
        own = Rank(context, most=3, enable_shrink=enable_shrink)
        x, sent = own.rows(1, 8), own.tensor([[0, 1]] * 2, dtype)
        all_ids = own.tensor([[[0, 1], [1, -1]], [[-1, 0], [1, 0]], [[-1, -1]] * 2], dtype)
        all_weights = own.tensor([[[1.0, 2], [4, 8]], [[3, 5], [6, own.rank]], [[0, 0]] * 2])
        ids, weights = all_ids[2].clone(), all_weights[2].clone()
        sums = own.rows(0, 0, 0, 0).zero_()

        def choose(index):
            torch.mul(all_ids[index], 1, out=ids)
            torch.mul(all_weights[index], 1, out=weights)

        for index in range(3):  # This loads the kernels while no rank is waiting.
            choose(index)
        context.synchronize()
        rows, _, handle, *_ = own.dispatch(x, sent)

        def step():
            hooks = []
            for index, out in enumerate(sums.split(2)):
                choose(index)
                combine = own.buffer.low_latency_combine
                hooks.append(combine(rows, ids, weights, handle, return_recv_hook=True, out=out)[2])
            choose(2)
            for hook in hooks:
                hook()

        expected = [3, 32, 5, 48 + 8 * own.rank]
        step()
        assert own.values(sums) == expected
        if device == "cuda":
            graph = capture_graph(context, step)
            for _ in range(2):
                sums.zero_()
                graph.replay()
                assert own.values(sums) == expected

    run_ranks(on_rank, 2, device=device)


@pytest.mark.parametrize(
    ("ids", "expected"), [([[-1, 1], [0, 1]], [2, 300]), ([[1, -1], [1, 1]], [1, 300])]
)
def test_the_ids_of_the_combine_count(device, ids, expected):
    def on_rank(context):
        own = Rank(context)
        x, sent, given = own.rows(1, 100), own.tensor([[0, 1]] * 2), own.tensor(ids)
        weights = own.tensor([[1.0, 2.0]] * 2)
        context.synchronize()
        rows, _, handle, *_ = own.dispatch(x, sent)
        return own.values(own.buffer.low_latency_combine(rows, given, weights, handle)[0])

    assert run_ranks(on_rank, 2, device=device) == [expected] * 2


def test_an_expert_that_only_the_combine_names_is_an_error(device):
    def on_rank(context):
        own = Rank(context, experts=2)
        rows, _, handle, *_ = own.dispatch(own.rows(1), own.tensor([[0]]))
        with pytest.raises(RuntimeError, match="names an expert that its dispatch did not"):  # noqa: PT012
            own.buffer.low_latency_combine(rows, own.tensor([[1]]), own.tensor([[1.0]]), handle)
            context.synchronize()
            own.dispatch(own.rows(1), own.tensor([[0]]))

    run_ranks(on_rank, 1, device=device)


def test_dummy_ids_take_no_row_from_another_token(device):
    def on_rank(context):
        own = Rank(context, most=1)
        x, ids, weights = own.rows(1), own.tensor([[0, own.rank]]), own.tensor([[1.0, 1.0]])
        context.synchronize()
        rows, _, handle, *_ = own.dispatch(x, ids)
        return own.values(own.buffer.low_latency_combine(rows, ids, weights, handle)[0])

    assert run_ranks(on_rank, 2, device=device) == [[2], [2]]


@pytest.mark.parametrize("hooked", [False, True])
def test_each_expert_gets_nvfp4_under_the_global_scale_that_the_call_gave_it(device, hooked):
    def on_rank(context):
        own, global_scales = Rank(context, experts=4), [[1.0, 2.0], [4.0, 0.5]][context.rank]
        x, ids, given = own.rows(6), own.tensor([[0, 1, 2, 3]]), own.tensor(global_scales)
        later = given * 2
        context.synchronize()
        options = {"use_nvfp4": True, "x_global_scale": given, "return_recv_hook": hooked}
        (rows, scales), *_, hook = own.dispatch(x, ids, **options)
        given.copy_(later)
        if hooked:
            hook()
        context.synchronize()
        nvfp4, values = formats.ROW_FORMATS["nvfp4"], set()
        for expert, global_scale in enumerate(global_scales):
            linear = scales.view(torch.uint8).cpu()[:2, 0, 0, :, :, expert].mT.reshape(2, -1)
            got = nvfp4.dequantize(rows.cpu()[:2, :, expert], linear, global_scale)
            values |= set(got.flatten().tolist())
        return values

    assert run_ranks(on_rank, 2, device=device) == [{6}, {6}]


def test_the_bias_is_added_before_the_one_rounding(device):
    def on_rank(context):
        own = Rank(context)
        x, ids, bias = own.rows(0), own.tensor([[0, 1]]), own.rows(-256)
        partials = own.rows(*[[256, 1][own.rank]] * 2)
        elastic = ElasticBuffer(context.comm, None, 0, 1, HIDDEN, device=own.device)
        handle = normal_dispatch(own.buffer, x, ids, 2)[4]
        first = own.values(own.buffer.combine(partials, handle, bias=bias)[0])
        handle = elastic.dispatch(x, ids, num_experts=2)[3]
        return first + own.values(elastic.combine(partials, handle, bias=bias)[0])

    assert run_ranks(on_rank, 2, device=device) == [[1, 1]] * 2


@pytest.mark.gpu
def test_each_replay_of_a_lone_dispatch_has_its_own_counts():
    def on_rank(context):
        own, results = Rank(context, most=8), []
        x, ids = own.rows(*range(8)), own.tensor([[0]] * 8)
        routes = [own.tensor([[1]] * it + [[-1]] * (8 - it)) for it in range(9)]
        seen = own.tensor([0] * 9, torch.int32)
        graph = capture_graph(context, lambda: results.append(own.dispatch(x, ids)))
        for replay, route in enumerate(routes):
            time.sleep(0.02 * own.rank * (replay % 3 == 0))
            ids.copy_(route)
            graph.replay()
            seen[replay : replay + 1].copy_(results[0][1])
        context.synchronize()
        return seen.tolist()

    assert run_ranks(on_rank, 2, device="cuda") == [[0] * 9, list(range(0, 18, 2))]


@pytest.mark.gpu
def test_a_replay_between_a_call_and_its_hook_is_an_error():
    def on_rank(context):
        own = Rank(context)
        x, ids = own.rows(1), own.tensor([[0]])
        graph = capture_graph(context, lambda: own.dispatch(x, ids))
        hook = own.dispatch(x, ids, return_recv_hook=True)[-1]
        graph.replay()
        context.synchronize()
        with pytest.raises(RuntimeError, match="replayed before a hook"):
            hook()

    run_ranks(on_rank, 1, device="cuda")


@pytest.mark.parametrize("mode", ["normal", "low_latency", "kinds"])
def test_ranks_that_combine_different_handles_get_an_error(device, mode):
    def on_rank(context):
        own = Rank(context)
        x, ids, weights = own.rows(1), own.tensor([[0, 1]]), own.tensor([[1.0, 1.0]])
        context.synchronize()
        if mode == "normal":
            results = [normal_dispatch(own.buffer, x, ids, 2) for _ in range(2)]
            rows, handle = results[own.rank][0], results[own.rank][4]
        else:
            rows, _, handle, *_ = [own.dispatch(x, ids) for _ in range(2)][own.rank]

        def call():
            if mode == "normal":
                return own.buffer.combine(rows, handle)[0]
            if mode == "kinds" and own.rank:
                return own.dispatch(x, ids)[1]
            return own.buffer.low_latency_combine(rows, ids, weights, handle)[0]

        if device == "cuda":  # The fault is raised by the next call.
            result = call()
            context.synchronize()
            assert (result.cpu().isnan() if result.dim() == 2 else result.cpu() == 0).all()
        with pytest.raises(PeerMismatchError, match="its handle"):
            call()

    run_ranks(on_rank, 2, device=device)


def test_a_rank_that_stops_is_named_by_the_normal_mode(device, monkeypatch):
    monkeypatch.setenv("MNNVL_TIMEOUT_SEC", "1")

    def on_rank(context):
        own = Rank(context)
        x, ids = own.rows(1), own.tensor([[0, 1]])
        context.synchronize()
        if own.rank == 0:
            with pytest.raises(PeerTimeoutError, match="rank 1"):
                normal_dispatch(own.buffer, x, ids, 2)
        context.synchronize()

    run_ranks(on_rank, 2, device=device)


def test_more_tokens_than_num_worst_tokens_are_an_error(device):
    def on_rank(context):
        own = Rank(context)
        with pytest.raises(RuntimeError, match="more tokens came than num_worst_tokens"):  # noqa: PT012
            normal_dispatch(
                own.buffer, own.rows(1, 2), own.tensor([[0]] * 2), 1, num_worst_tokens=1
            )
            own.finish()

    run_ranks(on_rank, 1, device=device)


@pytest.mark.gpu
def test_a_hook_runs_on_the_stream_of_its_call():
    def on_rank(context):
        own, (side, busy) = Rank(context), (torch.cuda.Stream() for _ in range(2))
        x, ids, weights = own.rows(3), own.tensor([[0]]), own.tensor([[2.0]])
        rows, _, handle, *_ = own.dispatch(x, ids)
        with torch.cuda.stream(side):
            combined, _, hook = own.buffer.low_latency_combine(
                rows, ids, weights, handle, return_recv_hook=True
            )
        with torch.cuda.stream(busy):
            torch.cuda._sleep(2_000_000_000)
            hook()
        with torch.cuda.stream(side):
            assert combined.cpu()[0, 0] == 6
        assert not busy.query()
        busy.synchronize()

    run_ranks(on_rank, 1, device="cuda")


def test_cleaning_masks_a_rank_that_does_not_come(device, monkeypatch):
    monkeypatch.setenv("MNNVL_TIMEOUT_SEC", "1")

    def on_rank(context):
        own = Rank(context, enable_shrink=True)
        with torch.inference_mode():  # As in vLLM, which queries outside that mode.
            mask = own.tensor([0, 0], torch.int32)
        context.synchronize()
        if own.rank == 0:
            own.buffer.clean_low_latency_buffer(2, HIDDEN, 2)
            own.buffer.low_latency_query_mask_buffer(mask)
        context.synchronize()
        return mask.tolist()

    assert run_ranks(on_rank, 2, device=device) == [[0, 1], [0, 0]]


def test_a_buffer_takes_no_more_than_it_was_given(device, monkeypatch):
    sizes, memory = [], _ranks.PeerMemory
    monkeypatch.setattr(_ranks, "PeerMemory", lambda *it: sizes.append(it[1]) or memory(*it))

    def on_rank(context):
        own = Rank(context, most=80)
        for own.most in range(8, 81, 24):
            x, ids = own.rows(*range(own.most)), own.tensor([[0]] * own.most)
            fp8 = x.view(torch.float8_e4m3fn)[:, :HIDDEN], own.tensor([[1.0]] * own.most)
            for rows in (fp8, x):
                normal_dispatch(own.buffer, rows, ids, 1)
                own.dispatch(x, ids, use_fp8=rows is fp8)
        return own.buffer.num_nvl_bytes, own.buffer.num_rdma_bytes

    ((normal, low_latency),) = run_ranks(on_rank, 1, device=device)
    assert len(sizes) == 2
    assert sizes[0] <= normal
    assert sizes[1] == low_latency


def test_the_size_hints_suit_72_ranks():
    assert Buffer.get_dispatch_config(72).get_nvl_buffer_size_hint(14336, 72) < 200 << 20
    assert Buffer.get_low_latency_rdma_size_hint(128, 7168, 72, 288) < 600 << 20
