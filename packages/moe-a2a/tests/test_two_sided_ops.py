import ctypes
import gc
import itertools
import time
import weakref

import pytest
import torch

from mnnvl_memory import PeerGroup, PeerMemory, PeerMismatchError, PeerTimeoutError
from mnnvl_memory.local import run_ranks
from mnnvl_memory.timing import capture_graph
from moe_a2a import (
    get_moe_commworkspace_size_per_rank,
    get_moe_prepare_workspace_size_per_rank,
    moe_comm,
    moe_initialize_workspace,
    moe_prepare,
)
from moe_a2a.two_sided import FifoWorkspace, _cuda, _layout

UNTOUCHED = 0x5A


def shared_workspace(ranks, device, size=get_moe_commworkspace_size_per_rank):
    """One tensor for ranks that are threads, dirty where the control words go."""
    workspace = torch.empty(ranks, size(ranks), dtype=torch.uint8, device=device)
    workspace[:, : 1 << 16] = 0xA5
    if workspace.is_cuda:
        torch.cuda.synchronize()
    return workspace.view(torch.uint64)


def timeout_on(context):
    return 5 if context.device.type == "cuda" else 60


def fill_allocator(context):
    """A cudaMalloc in a round could block behind another lane's waiting kernel."""
    if context.device.type == "cuda":
        sizes = [1 << 28] + [1 << 20] * 16
        [torch.empty(size, dtype=torch.uint8, device=context.device) for size in sizes]


def initialize(context, workspace, timeout_sec=None):
    end = moe_initialize_workspace(
        workspace, context.rank, context.world_size, timeout_sec=timeout_sec or timeout_on(context)
    )
    fill_allocator(context)
    context.synchronize()
    return end


def int32(values):
    return torch.as_tensor(values, dtype=torch.int32)


def random_bytes(generator, *shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=generator)


class Transfer:
    """A seeded all-to-all-v: `counts[source][target]` rows, in shuffled places at both ends."""

    def __init__(self, counts, width, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.counts = counts = torch.as_tensor(counts)
        ranks = range(len(counts))
        self.inputs = [random_bytes(generator, 37, width) for _ in ranks]
        self.sent = [torch.randint(37, (int(n),), generator=generator) for n in counts.sum(1)]
        self.received = [torch.randperm(n + 2, generator=generator)[:n] for n in counts.sum(0)]
        parts = [self.inputs[it][self.sent[it]].split(counts[it].tolist()) for it in ranks]
        self.expected = [self.blank_output(rank) for rank in ranks]
        for rank in ranks:
            self.expected[rank][self.received[rank]] = torch.cat([it[rank] for it in parts])

    def blank_output(self, rank):
        shape = (len(self.received[rank]) + 2, self.inputs[0].shape[1])
        return torch.full(shape, UNTOUCHED, dtype=torch.uint8)

    def arguments(self, context):
        rank = context.rank
        tensors = [
            self.inputs[rank].clone(),
            int32(self.counts[rank].cumsum(0)),
            int32(self.sent[rank]),
            self.blank_output(rank),
            int32(self.counts[:, rank].cumsum(0)),
            int32(self.received[rank]),
        ]
        return [it.to(context.device) for it in tensors]


def run_transfers(context, workspace, end, transfers, late_rank=lambda index: None):
    """Queue all the transfers with no barrier between them, then check each."""
    calls = [transfer.arguments(context) for transfer in transfers]
    context.synchronize()
    for index, arguments in enumerate(calls):
        if context.rank == late_rank(index):
            time.sleep(0.02)
        moe_comm(*arguments, workspace, context.rank, context.world_size)
    context.synchronize()
    end.check()
    for index, (transfer, arguments) in enumerate(zip(transfers, calls, strict=True)):
        assert torch.equal(arguments[3].cpu(), transfer.expected[context.rank]), index


def random_counts(ranks, limit, seed):
    return torch.randint(limit, (ranks, ranks), generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_rows_of_any_width_arrive_bit_for_bit(device, ranks):
    widths = [1, 12, 16, 90, 496, 528, 5760, 14336, 20001]
    transfers = [Transfer(random_counts(ranks, 9, it), it, seed=it) for it in widths]
    transfers.insert(2, Transfer(torch.zeros(ranks, ranks, dtype=torch.long), 64))
    workspace = shared_workspace(ranks, device)

    def rank_main(context):
        end = initialize(context, workspace)
        run_transfers(context, workspace, end, transfers, late_rank=lambda index: index % ranks)

    run_ranks(rank_main, ranks, device=device)


def test_far_more_data_than_the_fifos_hold_reaches_a_late_receiver(device):
    workspace = shared_workspace(4, device, get_moe_prepare_workspace_size_per_rank)
    one_pair = [[0, 1500, 0, 0], [0] * 4, [0] * 4, [0] * 4]
    transfers = [
        Transfer(one_pair, 14336),
        Transfer(random_counts(4, 300, 1) + 100, 14336, seed=1),
        Transfer(random_counts(4, 2, 2), 16, seed=2),
        Transfer(random_counts(4, 20000, 3), 90, seed=3),
    ]
    assert transfers[0].expected[1].nbytes > 40 * workspace[0].nbytes / 4

    def rank_main(context):
        end = initialize(context, workspace)
        run_transfers(context, workspace, end, transfers, late_rank=lambda index: (index + 1) % 4)

    run_ranks(rank_main, 4, device=device)


def test_ranks_may_stride_and_align_their_tensors_differently(device):
    transfer = Transfer(random_counts(4, 20, 0), 48)
    workspace = shared_workspace(4, device)

    def rank_main(context):
        initialize(context, workspace)
        arguments = transfer.arguments(context)
        margin = [16, 4, 1, 0][context.rank]

        def framed(rows):
            return torch.nn.functional.pad(rows, (margin, margin), value=UNTOUCHED)

        source = framed(transfer.inputs[context.rank]).to(device)
        target = framed(transfer.blank_output(context.rank)).to(device)
        arguments[0], arguments[3] = (it[:, margin : margin + 48] for it in (source, target))
        context.synchronize()
        moe_comm(*arguments, workspace, context.rank, 4)
        context.synchronize()
        assert torch.equal(target.cpu(), framed(transfer.expected[context.rank]))

    run_ranks(rank_main, 4, device=device)


def test_indices_outside_their_tensors_are_not_followed(device):
    workspace = shared_workspace(1, device)
    moe_initialize_workspace(workspace, 0, 1, timeout_sec=5)
    rows = int32([[1], [2], [3]]).to(device)
    frame = int32([[0]] * 6).to(device)
    send, receive = int32([2, 3, -1, 0, 1]).to(device), int32([0, 1, 2, 4, -1]).to(device)
    too_many = int32([1 << 30]).to(device)
    moe_comm(rows, too_many, send, frame[1:5], too_many, receive, workspace, 0, 1)
    assert frame.flatten().tolist() == [0, 3, -1, -1, 0, 0]


class Routed:
    """Seeded routing, and what it must lead to, worked out token by token."""

    def __init__(self, tokens, top_k, experts, seed=0, active=None):
        generator = torch.Generator().manual_seed(seed)
        ranks = range(len(tokens))
        self.top_k, self.experts, self.capacity = top_k, experts, max(*tokens, 1)
        # With repeats, and with ids on both sides of the valid range.
        self.ids = [
            int32(torch.randint(-1, experts + 2, (n, top_k), generator=generator)) for n in tokens
        ]
        self.weights = [torch.rand(n, top_k, generator=generator) for n in tokens]
        self.rows = [torch.randn(n, 6, generator=generator) for n in tokens]
        self.stats = int32(torch.randint(1000, (len(tokens), experts), generator=generator))
        shares = torch.arange(experts).tensor_split(len(tokens))
        owner = {it: rank for rank in active or ranks for it in shares[rank].tolist()}
        self.targets = [
            [sorted({owner[it] for it in picks if it in owner}) for picks in ids.tolist()]
            for ids in self.ids
        ]
        self.owner = owner
        self.arrivals = [[] for _ in ranks]
        for source in ranks:
            for token, targets in enumerate(self.targets[source]):
                for target in targets:
                    self.arrivals[target].append((source, token))

    def arrived(self, rank, tensors):
        rows = [tensors[source][token] for source, token in self.arrivals[rank]]
        return torch.stack(rows) if rows else tensors[0][:0]

    def inputs(self, context):
        rank, tokens = context.rank, len(self.ids[context.rank])
        received = torch.zeros(context.world_size * self.capacity, 6)
        tensors = [self.ids[rank], self.weights[rank], self.stats[rank], self.rows[rank]]
        tensors += [received, torch.zeros(tokens * self.top_k, 6)]
        return [it.clone().to(context.device) for it in tensors]

    def there_and_back(self, context, inputs, prepare_workspace, comm_workspace):
        ids, weights, stats, rows, received, returned = inputs
        place = (context.rank, context.world_size)
        prepared = moe_prepare(
            *(ids, weights, stats, prepare_workspace, self.capacity, *place),
            *(self.experts, self.experts, self.top_k),
        )
        _, _, send_cumsum, send_indices, recv_cumsum, recv_indices, backward, _ = prepared
        receive = (recv_cumsum, recv_indices)
        moe_comm(rows, send_cumsum, send_indices, received, *receive, comm_workspace, *place)
        moe_comm(received, *receive, returned, send_cumsum, backward, comm_workspace, *place)
        return [*prepared, received, returned]

    def check(self, rank, results):
        ids, weights, send_cumsum, send_indices, recv_cumsum, recv_indices, _, stats = (
            it.cpu() for it in results[:8]
        )
        received, returned = (it.cpu() for it in results[8:])
        ranks, count = range(len(self.ids)), len(self.arrivals[rank])
        assert ids.shape == weights.shape == (len(ranks) * self.capacity, self.top_k)
        assert torch.equal(ids[:count], self.arrived(rank, self.ids))
        assert torch.equal(weights[:count], self.arrived(rank, self.weights))
        assert torch.equal(received[:count], self.arrived(rank, self.rows))
        assert (ids[count:] == self.experts).all()
        assert not weights[count:].any()
        assert torch.equal(stats, self.stats)
        assert recv_indices.tolist() == list(range(len(ids)))

        sent = sorted((it, token) for token, to in enumerate(self.targets[rank]) for it in to)
        assert send_indices[: len(sent)].tolist() == [token for _, token in sent]
        for cumsum, pairs in ((send_cumsum, sent), (recv_cumsum, self.arrivals[rank])):
            assert cumsum.tolist() == [sum(peer <= it for peer, _ in pairs) for it in ranks]
        expected = torch.zeros(len(self.ids[rank]), self.top_k, 6)
        for token, targets in enumerate(self.targets[rank]):
            owners = [self.owner.get(it) for it in self.ids[rank][token].tolist()]
            expected[token, [owners.index(it) for it in targets]] = self.rows[rank][token]
        assert torch.equal(returned, expected.flatten(0, 1))


def test_a_backward_index_is_the_tokens_first_pick_of_that_rank(device):
    workspace = shared_workspace(2, device)

    def rank_main(context):
        end = initialize(context, workspace)
        ids = int32([[3, 0, 1], [-1, 2, 3]]).to(device)
        context.synchronize()
        backward = moe_prepare(ids, None, None, workspace, 2, context.rank, 2, 4, 4, 3)[6]
        options = {"num_experts": 4, "max_tokens": 2, "invalid_expert_id": -1, "by_pick": True}
        routing = end.dispatch(ids, None, [], **options)[0]
        context.synchronize()
        with pytest.raises(ValueError, match="no routing made with by_pick"):
            end.combine(routing, torch.empty(4, 8, device=device))
        with pytest.raises(ValueError, match="returns_per_token must be at least 3"):
            end.dispatch(ids, None, [], returns_per_token=2, **options)
        return backward[:3].tolist()

    assert run_ranks(rank_main, 2, device=device) == [[1, 0, 4]] * 2


def run_rounds(context, rounds, prepare_workspace, comm_workspace):
    inputs = [it.inputs(context) for it in rounds]
    context.synchronize()
    results = [
        routed.there_and_back(context, tensors, prepare_workspace, comm_workspace)
        for routed, tensors in zip(rounds, inputs, strict=True)
    ]
    context.synchronize()
    for routed, result in zip(rounds, results, strict=True):
        routed.check(context.rank, result)


@pytest.mark.parametrize("ranks", [1, pytest.param(4, marks=pytest.mark.quick), 6])
def test_prepare_gives_the_lists_that_take_rows_there_and_back(device, ranks):
    shapes = [  # Tokens on even and on odd ranks, top-k, experts.
        (1, 1, 8, 256),
        (128, 3, 3, 10),
        (0, 0, 2, 8),
        (0, 7, 32, 33),
        (1100, 513, 4, 16),
        (5, 5, 1, 1),
        (9, 2, 2, 3),
    ]
    rounds = [
        Routed([(even, odd)[rank % 2] for rank in range(ranks)], top_k, experts, seed)
        for seed, (even, odd, top_k, experts) in enumerate(shapes)
    ]
    prepare = shared_workspace(ranks, device, get_moe_prepare_workspace_size_per_rank)
    comm = shared_workspace(ranks, device)

    def rank_main(context):
        initialize(context, prepare)
        initialize(context, comm)
        run_rounds(context, rounds, prepare, comm)

    run_ranks(rank_main, ranks, device=device)


def round_trip_over_peer_memory(context):
    size = get_moe_commworkspace_size_per_rank(context.world_size)
    memory = PeerMemory(PeerGroup(context.comm, device=context.device), size)
    workspace = memory.as_torch_strided_tensor(torch.uint64)
    initialize(context, workspace)
    run_rounds(context, [Routed([4, 0, 9], 4, 10, seed) for seed in range(2)], workspace, workspace)
    context.synchronize()
    memory.close()


@pytest.mark.slow
def test_processes_exchange_over_peer_memory():
    run_ranks(round_trip_over_peer_memory, 3, mode="processes", device="cpu")


def test_a_few_active_ranks_of_256_skip_the_others(device):
    active = [0, 63, 129, 255]
    routed = Routed([600 * (rank in active) for rank in range(256)], 32, 300, active=active)
    workspace = shared_workspace(256, device)

    def rank_main(context):
        rank = active[context.rank]
        end = FifoWorkspace(workspace, rank, timeout_sec=timeout_on(context))
        end.reset(active)
        fill_allocator(context)
        ids, rows, stats = (it[rank].to(device) for it in (routed.ids, routed.rows, routed.stats))
        context.synchronize()
        got = end.dispatch(
            ids,
            None,
            [rows],
            num_experts=300,
            max_tokens=600,
            invalid_expert_id=-7,
            local_stats=stats,
        )
        output = end.combine(got.routing, got.payloads[0])
        context.synchronize()
        end.check()
        count = len(routed.arrivals[rank])
        assert torch.equal(got.payloads[0][:count].cpu(), routed.arrived(rank, routed.rows))
        assert (got.expert_ids[count:].cpu() == -7).all()
        is_active = torch.tensor([it in active for it in range(256)])
        assert torch.equal(got.gathered_stats.cpu(), routed.stats * is_active[:, None])
        expected = [
            sum([row] * len(to), row * 0)
            for row, to in zip(rows.cpu(), routed.targets[rank], strict=True)
        ]
        assert torch.equal(output.cpu(), torch.stack(expected))

    run_ranks(rank_main, len(active), device=device)


def test_129_ranks_on_the_host():
    transfer = Transfer(random_counts(129, 2, 0), 12)
    workspace = shared_workspace(129, "cpu")

    def rank_main(context):
        run_transfers(context, workspace, initialize(context, workspace), [transfer])

    run_ranks(rank_main, 129, device="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [31, 32, 63, 64])
def test_counters_wrap(bits, monkeypatch):
    initial_state = _layout.Layout.initial_state

    def about_to_wrap(layout, active_ranks):
        state = initial_state(layout, active_ranks)
        slots = 2**bits - 2
        launches = slots % 2**32 << 32
        control = _layout.Control.from_buffer(state)
        control.route_tickets = control.send_tickets = control.receive_tickets = launches
        control.announced[:] = [launches] * len(control.announced)
        size = ctypes.sizeof(_layout.ChannelState)
        for offset in range(layout.states_offset, layout.slots_offset, size):
            it = _layout.ChannelState.from_buffer(state, offset)
            it.sent = it.drained = it.filled = it.received = slots
        return state

    monkeypatch.setattr(_layout.Layout, "initial_state", about_to_wrap)
    workspace = shared_workspace(4, "cuda", get_moe_prepare_workspace_size_per_rank)
    transfer = Transfer(random_counts(4, 50, 0) + 50, 14336)
    rounds = [Routed([3, 0, 40, 7], 4, 16, seed) for seed in range(4)]

    def rank_main(context):
        end = initialize(context, workspace)
        run_transfers(context, workspace, end, [transfer], late_rank=lambda _: 1)
        run_rounds(context, rounds, workspace, workspace)

    run_ranks(rank_main, 4, device="cuda")


@pytest.mark.gpu
def test_a_graph_replays_with_new_routing_between_eager_rounds():
    workspace = shared_workspace(4, "cuda")
    rounds = [Routed([5, 0, 33, 1], 4, 16, seed) for seed in range(4)]

    def rank_main(context):
        initialize(context, workspace)
        inputs, results = rounds[0].inputs(context), []
        graph = capture_graph(
            context,
            lambda: results.extend(rounds[0].there_and_back(context, inputs, workspace, workspace)),
        )
        for replayed, eager in itertools.pairwise(rounds):
            for old, new in zip(inputs, replayed.inputs(context), strict=True):
                old.copy_(new)
            context.synchronize()
            graph.replay()
            context.synchronize()
            replayed.check(context.rank, results)
            run_rounds(context, [eager], workspace, workspace)
        context.synchronize()

    run_ranks(rank_main, 4, device="cuda")


def error_of(context, end, call):
    """What `call` raises on the host, or leaves for `check` on a GPU. Collective."""
    context.synchronize()
    try:
        try:
            call()
        finally:
            context.synchronize()
        end.check()
    except (PeerMismatchError, PeerTimeoutError) as error:
        return error
    return None


def test_ranks_that_disagree_all_get_a_mismatch_and_no_wrong_rows(device):
    workspace = shared_workspace(4, device, get_moe_prepare_workspace_size_per_rank)
    counts = torch.full((4, 4), 200)  # More than the FIFOs hold, so that senders wait too.
    usual = Transfer(counts, 4096)
    counts = counts.clone()
    counts[2, 0] += 1
    odd_ones = {"width": Transfer(usual.counts, 4080), "rows": Transfer(counts, 4096)}

    def rank_main(context):
        end = initialize(context, workspace)
        for name, odd_one in odd_ones.items():
            transfer = odd_one if context.rank == 2 else usual
            arguments = transfer.arguments(context)

            def twice(arguments=arguments):
                # Only the receiver can see a wrong count; the others may finish that call.
                for _ in range(2):
                    moe_comm(*arguments, workspace, context.rank, 4)
                    if context.device.type == "cuda":
                        torch.cuda.current_stream().synchronize()

            assert isinstance(error_of(context, end, twice), PeerMismatchError), name
            if context.rank == 0:
                from_odd_one = arguments[3].cpu()[usual.received[0][400:600]]
                assert set(from_odd_one.unique().tolist()) <= {UNTOUCHED, 0xFF}, name
            end.reset()
            run_transfers(context, workspace, end, [usual])

    run_ranks(rank_main, 4, device=device)


def test_a_missing_rank_times_the_others_out_until_they_reset(device):
    workspace = shared_workspace(3, device)
    transfer = Transfer(torch.full((3, 3), 4), 32)

    def rank_main(context):
        end = initialize(context, workspace, timeout_sec=1)
        arguments = transfer.arguments(context)

        def call():
            if context.rank != 1:
                moe_comm(*arguments, workspace, context.rank, 3)

        error = error_of(context, end, call)
        if context.rank != 1:
            assert isinstance(error, PeerTimeoutError)
            assert (error.peer, error.phase, error.round) == (1, "transfer", 1)
            with pytest.raises(PeerTimeoutError):
                call()
            if device == "cuda":
                assert (arguments[3].cpu()[transfer.received[context.rank][4:8]] == 0xFF).all()
        end.reset()
        run_transfers(context, workspace, end, [transfer])

    run_ranks(rank_main, 3, device=device)


def test_the_workspace_stays_near_16_mib_for_any_group():
    for ranks in range(1, 257):
        comm = get_moe_commworkspace_size_per_rank(ranks)
        assert get_moe_prepare_workspace_size_per_rank(ranks) <= comm < 16.1 * 2**20
        assert comm % 128 == 0
    for ranks in (0, 257):
        with pytest.raises(ValueError, match="1 to 256"):
            get_moe_commworkspace_size_per_rank(ranks)


def test_a_workspace_must_be_large_enough_and_initialised_once():
    workspace = shared_workspace(1, "cpu")
    ids = int32([[0]])
    with pytest.raises(RuntimeError, match="moe_initialize_workspace"):
        moe_prepare(ids, None, None, workspace, 1, 0, 1, 1, 1, 1)
    with pytest.raises(ValueError, match="has 800 bytes"):
        moe_initialize_workspace(workspace[:, :100], 0, 1)
    with pytest.raises(ValueError, match="aligned"):
        moe_initialize_workspace(workspace[:, 1:], 0, 1)
    with pytest.raises(ValueError, match=r"must be \[2, words\]"):
        moe_initialize_workspace(workspace, 0, 2)
    end = weakref.ref(moe_initialize_workspace(workspace, 0, 1))
    with pytest.raises(RuntimeError, match="already initialised"):
        moe_initialize_workspace(workspace, 0, 1)
    del workspace
    gc.collect()
    assert end() is None


def test_bad_arguments_raise_and_leave_the_workspace_usable():
    workspace = shared_workspace(1, "cpu")
    moe_initialize_workspace(workspace, 0, 1)
    rows, one, zero = torch.ones(2, 4), int32([1]), int32([0])

    def prepare(ids=None, scales=None, stats=None, capacity=2, top_k=2):
        ids = int32([[0] * top_k] * 2) if ids is None else ids
        return moe_prepare(ids, scales, stats, workspace, capacity, 0, 1, 4, 4, top_k)

    def comm(output, cumsum=one, indices=zero):
        moe_comm(rows, cumsum, indices, output, one, zero, workspace, 0, 1)

    for kind, message, call in [
        (TypeError, "must be int32", lambda: prepare(ids=torch.zeros(2, 2, dtype=torch.long))),
        (ValueError, r"\[tokens, 2\]", lambda: prepare(ids=int32([[0]]))),
        (ValueError, "at most 32", lambda: prepare(top_k=33)),
        (ValueError, "at least 2", lambda: prepare(capacity=1)),
        (ValueError, "would make over", lambda: prepare(capacity=2**30)),
        (ValueError, "FP32", lambda: prepare(scales=torch.ones(2, 2).half())),
        (ValueError, r"must be \[4\]", lambda: prepare(stats=int32([1]))),
        (ValueError, "but output of 3", lambda: comm(torch.zeros(2, 3))),
        (ValueError, "dense", lambda: comm(torch.zeros(4, 2).T)),
        (ValueError, "overlap", lambda: comm(rows[1:])),
        (ValueError, "is on meta", lambda: comm(torch.zeros(2, 4, device="meta"))),
        (ValueError, "2 entries", lambda: comm(torch.zeros(2, 4), cumsum=int32([1, 1]))),
        (TypeError, "must be int32", lambda: comm(torch.zeros(2, 4), indices=zero.long())),
    ]:
        with pytest.raises(kind, match=message):
            call()
    ids, weights, *_, stats = prepare()
    assert (ids.tolist(), weights, stats) == ([[0, 0]] * 2, None, None)


@pytest.mark.parametrize("ranks", [2, 8, 64])
@pytest.mark.parametrize("size", [get_moe_prepare_workspace_size_per_rank, lambda _: 1 << 30])
def test_ranks_that_share_a_gpu_get_grids_that_fit_it_together(ranks, size):
    layout = _layout.Layout.within(ranks, size(ranks))
    assert 0 < ranks * _cuda.exchange_blocks(layout, 132 // ranks) <= 2 * 132
    assert _cuda.exchange_blocks(layout, None) == layout.fifos // 2


@pytest.mark.gpu
def test_eight_ranks_on_plain_streams_with_a_workspace_eight_times_too_large():
    """The size is in bytes, and FlashInfer's callers allocate that many 64-bit words."""
    ranks, tokens, hidden = 8, 256, 2048
    words = get_moe_commworkspace_size_per_rank(ranks)
    workspace = torch.zeros(ranks, words, dtype=torch.int64, device="cuda")
    ends = [moe_initialize_workspace(workspace, it, ranks, timeout_sec=5) for it in range(ranks)]
    x = torch.randn(ranks, tokens, hidden, device="cuda")
    ids = torch.arange(ranks, dtype=torch.int32, device="cuda").repeat(tokens, 1)
    output = torch.zeros(ranks, ranks * tokens, hidden, device="cuda")
    streams = [torch.cuda.Stream() for _ in range(ranks)]
    for stream in streams:  # A cudaMalloc in a round could block behind a waiting kernel.
        with torch.cuda.stream(stream):
            [torch.empty(1 << 19, dtype=torch.uint8, device="cuda") for _ in range(8)]
    torch.cuda.synchronize()
    for rank, stream in enumerate(streams):
        with torch.cuda.stream(stream):
            shape = (tokens, rank, ranks, ranks, ranks, ranks)
            lists = moe_prepare(ids, None, None, workspace, *shape)[2:6]
            moe_comm(x[rank], *lists[:2], output[rank], *lists[2:], workspace, rank, ranks)
        time.sleep(0.1)  # The earlier ranks take their SMs before the later ones ask.
    torch.cuda.synchronize()
    for end in ends:
        end.check()
    assert torch.equal(output, x.view(1, -1, hidden).expand_as(output))
