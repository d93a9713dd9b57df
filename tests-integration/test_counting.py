"""Every kind of workspace counts its rounds and its waits, on a GPU under replayed graphs."""

import threading
import time
from contextlib import contextmanager
from functools import partial

import pytest
import torch

import allreduce_fusion as ar
import ep_backends as ep
from mnnvl_memory.local import run_ranks
from mnnvl_memory.timing import capture_graph

BF16, HIDDEN, RANKS, CAPACITY, TOP_K, REPLAYS = torch.bfloat16, 320, 3, 32, 2, 4
ROW_BYTES, LATE_RANK, LATE_SEC = 2 * HIDDEN, 1, 0.3
PARAMS = ep.MoEEpCommParams(RANKS, TOP_K, CAPACITY, HIDDEN)
GPU, SLOW = pytest.mark.gpu, pytest.mark.slow


def tokens_of(rank):
    return 17 + 3 * rank


def rows_between(source, target):
    """Every token picks rank 0's expert, and those of ranks 1 and 2 in turn."""
    return (tokens_of(source) + (target == 1)) // 2 if target else tokens_of(source)


def batch(context):
    ids = [[0, 1 + token % 2] for token in range(tokens_of(context.rank))]
    x = torch.ones(len(ids), HIDDEN, dtype=BF16)
    return x.to(context.device), torch.tensor(ids, dtype=torch.int32).to(context.device)


def bootstrap_of(context):
    group, device = context.process_group, context.device
    return ep.BootstrapConfig(RANKS, context.rank, process_group=group, device=device)


def replayable(context, step):
    """`step`, which has then run once."""
    context.synchronize()
    step()
    return capture_graph(context, step).replay if context.device.type == "cuda" else step


def run_with_a_late_rank(context, step):
    run = replayable(context, step)
    for replay in range(REPLAYS):
        context.synchronize()
        time.sleep(LATE_SEC * (context.rank == LATE_RANK and replay == 0))
        run()
    context.synchronize()


def assert_waited_for_the_late_rank(rank, waited_sec, lasted_sec):
    """Ranks that share a busy machine also wait for each other, so the bounds are wide."""
    if rank != LATE_RANK:
        assert LATE_SEC / 3 < waited_sec[LATE_RANK] < lasted_sec


@contextmanager
def all_to_all(context, config, in_place=False):
    config.comm_backend, config.timeout_sec = context.comm, 30
    with ep.create_communication(bootstrap_of(context), PARAMS, config) as backend:
        x, ids = batch(context)
        output, results = torch.empty_like(x), x.new_zeros(RANKS * CAPACITY, HIDDEN)

        def step():
            backend.dispatch(x, ids)
            given = backend.get_combine_input_buffer(BF16) if in_place else results
            backend.combine(given, output=output)

        yield backend, step
        context.synchronize()
        backend.check()


def one_sided(protocol):
    return partial(ep.NVLinkOneSidedConfig, sync_protocol=protocol)


@pytest.mark.parametrize(
    ("config", "in_place", "device", "protocol"),
    [
        pytest.param(ep.NVLinkOneSidedConfig, False, "cpu", "host", id="one_sided-cpu"),
        pytest.param(ep.NVLinkTwoSidedConfig, False, "cpu", "host", id="two_sided-cpu"),
        pytest.param(ep.CakeAlltoAllConfig, True, "cpu", "host", id="cake-cpu", marks=SLOW),
        pytest.param(
            *(ep.TorchDistributedConfig, False, "cpu", "torch_distributed"), id="gloo", marks=SLOW
        ),
        pytest.param(one_sided("fence"), False, "cuda", "fence", id="fence", marks=GPU),
        pytest.param(one_sided("fence"), True, "cuda", "fence", id="in_place", marks=GPU),
        pytest.param(one_sided("sentinel"), False, "cuda", "sentinel", id="sentinel", marks=GPU),
        pytest.param(ep.NVLinkTwoSidedConfig, False, "cuda", "fifo", id="fifo", marks=GPU),
    ],
)
def test_an_all_to_all_counts(config, in_place, device, protocol):
    mode = "processes" if protocol == "torch_distributed" else "threads"
    started, rounds = time.monotonic(), 1 + REPLAYS
    results = run_ranks(count_all_to_all, RANKS, config, in_place, mode=mode, device=device)
    # Over a process group, a token also carries the row that it lands in.
    token_bytes = ROW_BYTES + 4 * TOP_K + 8 * (mode == "processes")
    for rank, counters in enumerate(results):
        for steps in counters.dispatches, counters.combines:
            assert steps[protocol] == sum(steps.values()) == rounds
        assert counters.tokens == rounds * tokens_of(rank)
        assert counters.rows_sent == [rounds * rows_between(rank, it) for it in range(RANKS)]
        assert counters.bytes_sent == [
            rounds * (rows_between(rank, it) * token_bytes + rows_between(it, rank) * ROW_BYTES)
            for it in range(RANKS)
        ]
        assert_waited_for_the_late_rank(rank, counters.waited_sec, time.monotonic() - started)


def count_all_to_all(context, config, in_place):
    with all_to_all(context, config(), in_place) as (backend, step):
        run_with_a_late_rank(context, step)
        return backend.counters()


@pytest.mark.parametrize(
    ("path", "device"),
    [
        ("nvlink_one_sided", "cpu"),
        pytest.param("nvlink_one_sided", "cuda", marks=GPU),
        pytest.param("one_launch", "cuda", marks=GPU),
    ],
)
def test_a_layer_counts_its_rounds_and_its_experts_load(path, device):
    def on_rank(context):
        sizes = (1, 128, HIDDEN), (1, HIDDEN, 64)
        pack = ep.MoEWeightPack(*(torch.zeros(it, dtype=BF16).to(device) for it in sizes))
        options = {"comm_backend": context.comm, "timeout_sec": 30}
        with ep.MoELayer(bootstrap_of(context), PARAMS, pack, path, **options) as layer:
            x, ids = batch(context)
            weights, output = torch.ones(ids.shape).to(device), torch.empty_like(x)
            run_with_a_late_rank(context, lambda: layer(x, ids, weights, output=output))
            (monitor,) = layer._owner.workspace._monitors
            return monitor.tally.read(), layer._membership._load.describe()["load"]

    started, rounds = time.monotonic(), 1 + REPLAYS
    for rank, (counts, load) in enumerate(run_ranks(on_rank, RANKS, device=device)):
        assert (max(counts.steps.values()), counts.tokens) == (rounds, rounds * tokens_of(rank))
        assert load == [(rank, rounds * sum(rows_between(it, rank) for it in range(RANKS)))]
        for peer in {*range(RANKS)} - {rank}:
            assert counts.rows[peer] == rounds * rows_between(rank, peer)
            assert counts.bytes[peer] >= counts.rows[peer] * ROW_BYTES
        assert_waited_for_the_late_rank(rank, counts.waited_sec, time.monotonic() - started)


def reduce_scatter(x, workspace):
    return partial(ar.reduce_scatter, x, workspace, output=x[: share(x, workspace.rank)].clone())


def all_gather(x, workspace):
    own = x[: share(x, workspace.rank)].clone()
    return partial(ar.all_gather, own, workspace, num_tokens=len(x), output=x)


def all_reduce(x, workspace, one_shot):
    return partial(ar.allreduce_fusion, x, workspace, 0, output=x.clone(), use_oneshot=one_shot)


def share(x, rank):
    return len(x.tensor_split(RANKS)[rank])


SLICE_BYTES = (256, 256, 128)
#: Each call, and what its kernel sends from rank to peer.
TRANSPORTS = {
    "one_shot": (partial(all_reduce, one_shot=True), lambda x, rank, peer: x.nbytes),
    "two_shot": (
        partial(all_reduce, one_shot=False),
        lambda x, rank, peer: len(x) * (SLICE_BYTES[rank] + SLICE_BYTES[peer]),
    ),
    "scatter_rows": (reduce_scatter, lambda x, rank, peer: share(x, peer) * ROW_BYTES),
    "gather_rows": (all_gather, lambda x, rank, peer: share(x, rank) * ROW_BYTES),
}


@pytest.mark.parametrize(
    ("transport", "tokens", "device"),
    [
        ("one_shot", 5, "cpu"),
        *(pytest.param(it, 5, "cuda", marks=GPU) for it in TRANSPORTS),
        pytest.param("two_shot", 200, "cuda", marks=GPU),  # The other schedule.
    ],
)
def test_the_all_reduce_counts(transport, tokens, device):
    call, bytes_between = TRANSPORTS[transport]
    x = torch.ones(tokens, HIDDEN, dtype=BF16)

    def on_rank(context):
        shape = RANKS, context.rank, tokens, HIDDEN, BF16
        options = {"comm_backend": context.comm, "device": context.device, "timeout_sec": 30}
        workspace = ar.create_allreduce_fusion_workspace("trtllm", *shape, **options)
        run_with_a_late_rank(context, call(x.to(device, copy=True), workspace))
        counts = workspace._life.rounds.monitor.tally.read()
        workspace.destroy()
        return counts

    started, rounds = time.monotonic(), 1 + REPLAYS
    for rank, counts in enumerate(run_ranks(on_rank, RANKS, device=device)):
        assert counts.steps["round", transport] == sum(counts.steps.values()) == rounds
        assert counts.tokens == rounds * tokens
        for peer in {*range(RANKS)} - {rank}:
            assert counts.bytes[peer] == rounds * bytes_between(x, rank, peer)
        assert_waited_for_the_late_rank(rank, counts.waited_sec, time.monotonic() - started)


def test_a_wait_is_read_while_it_goes_on(device):
    """The rank that the others wait for reads their counters, while their streams hang."""
    backends = {}

    def on_rank(context):
        with all_to_all(context, ep.NVLinkOneSidedConfig()) as (backends[context.rank], step):
            run, nothing = replayable(context, step), torch.zeros(1).to(device)
            context.synchronize()
            before = backends[0].counters().waited_sec[LATE_RANK]
            context.synchronize()
            if context.rank == LATE_RANK:
                deadline = time.monotonic() + 20
                while (seen := backends[0].counters()).waited_sec[LATE_RANK] < before + LATE_SEC:
                    assert time.monotonic() < deadline
                    time.sleep(0.02)
                assert sum(seen.combines.values()) == 1
            run()
            nothing.cpu()  # As an engine does, it blocks in a copy behind the round.

    run_ranks(on_rank, RANKS, device=device)


@pytest.mark.gpu
def test_reading_spoils_no_capture():
    bootstrap = ep.BootstrapConfig(1, 0, device="cuda")
    with ep.create_communication(bootstrap, PARAMS, "nvlink_one_sided") as backend:
        x = torch.ones(4, HIDDEN, dtype=BF16, device="cuda")
        ids, read = torch.zeros(4, TOP_K, dtype=torch.int32, device="cuda"), []
        backend.combine(backend.dispatch(x, ids).hidden_states)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="global"):
            backend.combine(backend.dispatch(x, ids).hidden_states)
            reader = threading.Thread(target=lambda: read.append(backend.counters().tokens))
            reader.start()
            reader.join()
        graph.replay()
        torch.cuda.synchronize()
        assert (read, backend.counters().tokens) == ([4], 8)
