import os
from dataclasses import dataclass

import pytest
import torch

from ep_backends import (
    BootstrapConfig,
    MoEEpCommParams,
    NVLinkTwoSidedConfig,
    create_communication,
)
from ep_backends._backends import two_sided
from mnnvl_memory import PeerMismatchError, PeerTimeoutError, SetupError
from mnnvl_memory.local import run_ranks
from mnnvl_memory.timing import capture_graph
from moe_a2a import get_moe_commworkspace_size_per_rank

EXPERTS, TOP_K, INVALID = 10, 3, 10
OWNERS = {4: [0, 0, 0, 1, 1, 1, 2, 2, 3, 3], 2: [0] * 5 + [1] * 5}


def create(context, *, capacity=16, hidden=64, timeout_sec=None):
    on_gpu = context.device.type == "cuda"
    backend = create_communication(
        BootstrapConfig(context.world_size, context.rank, device=context.device),
        MoEEpCommParams(EXPERTS, TOP_K, capacity, hidden, torch.float32, None, INVALID),
        NVLinkTwoSidedConfig(
            comm_backend=context.comm, timeout_sec=timeout_sec or (5 if on_gpu else 60)
        ),
    )
    if on_gpu:  # A cudaMalloc in a round could block behind another lane's waiting kernel.
        sizes = [1 << 29] + [1 << 20] * 16
        [torch.empty(size, dtype=torch.uint8, device=context.device) for size in sizes]
    context.synchronize()
    return backend


def destroy(context, *backends):
    context.synchronize()
    for backend in backends:
        backend.destroy()
    context.synchronize()


class Round:
    """Seeded inputs for every rank, and the results worked out token by token."""

    def __init__(self, tokens, seed=0, *, hidden=64, dtype=torch.bfloat16, active=None):
        generator = torch.Generator().manual_seed(seed)
        ranks = range(len(tokens))
        self.active = active = list(active or ranks)
        self.rows = max(*tokens, 1)

        def normal(*shape):
            return torch.randn(*shape, generator=generator)

        self.x = [normal(n, hidden).to(dtype) for n in tokens]
        self.ids = [torch.randint(-1, 11, (n, TOP_K), generator=generator).int() for n in tokens]
        self.weights = [normal(n, TOP_K).bfloat16() for n in tokens]
        self.stats = torch.randint(99, (len(tokens), EXPERTS), generator=generator).int()
        # Magnitudes so far apart that another order of summation gives other bits.
        self.y = [
            (normal(len(tokens) * self.rows, hidden) * 30.0 ** (-rank % 3)).to(dtype)
            for rank in ranks
        ]
        owners = OWNERS[len(tokens)]
        self.arrivals = {
            rank: [
                (source, token)
                for source in active
                for token, picks in enumerate(self.ids[source].tolist())
                if any(0 <= it < EXPERTS and owners[it] == rank for it in picks)
            ]
            for rank in active
        }
        self.sums = [torch.zeros(n, hidden) for n in tokens]
        for rank in active:
            for row, (source, token) in enumerate(self.arrivals[rank]):
                self.sums[source][token] += self.y[rank][row]

    def inputs(self, context):
        tensors = (self.x, self.ids, self.weights, self.stats, self.y)
        return [it[context.rank].clone().to(context.device) for it in tensors]

    def play(self, backend, inputs):
        x, ids, weights, stats, y = inputs
        received = backend.dispatch(
            x, ids, weights, runtime_max_tokens_per_rank=self.rows, eplb_local_stats=stats
        )
        return received, backend.combine(y)

    def check(self, rank, received, output):
        arrivals = self.arrivals[rank]
        for got, sent in [
            (received.hidden_states, self.x),
            (received.topk_ids, self.ids),
            (received.topk_weights, [it.float() for it in self.weights]),
        ]:
            assert (len(got), got.dtype) == (len(self.x) * self.rows, sent[0].dtype)
            pairs = zip(got.cpu(), arrivals, strict=False)
            assert all(torch.equal(row, sent[source][token]) for row, (source, token) in pairs)
        assert (received.topk_ids.cpu()[len(arrivals) :] == INVALID).all()
        is_active = torch.tensor([it in self.active for it in range(len(self.x))])
        assert torch.equal(received.eplb_gathered_stats.cpu(), self.stats * is_active[:, None])
        assert torch.equal(output.cpu(), self.sums[rank].to(self.y[rank].dtype))

    def run(self, context, backend):
        """Collective over all ranks; those that are not active only keep step."""
        inputs = self.inputs(context)
        context.synchronize()
        results = self.play(backend, inputs) if context.rank in self.active else None
        context.synchronize()
        if results:
            backend.check()
            self.check(context.rank, *results)


def error_of(context, backend, call):
    """What `call` raises on the host, or leaves for `check` on a GPU. Collective."""
    context.synchronize()
    try:
        try:
            call()
        finally:
            context.synchronize()
        backend.check()
    except (PeerMismatchError, PeerTimeoutError) as error:
        return error
    return None


def test_rows_are_packed_by_source_and_summed_in_rank_order(device):
    rounds = [
        Round([5, 0, 16, 1], 0),
        Round([0, 0, 0, 0], 1),
        Round([7, 9, 2, 3], 2, hidden=45, dtype=torch.float16),
        Round([1, 1, 1, 1], 3, dtype=torch.float16),
        Round([16, 16, 16, 16], 4, dtype=torch.float32),
        Round([3, 8, 0, 8], 5, hidden=3, dtype=torch.float32),
        Round([2, 3, 4, 5], 6, hidden=1),
    ]

    def rank_main(context):
        backend = create(context)
        for it in rounds:
            it.run(context, backend)
        destroy(context, backend)

    run_ranks(rank_main, 4, device=device)


def test_a_round_may_be_larger_than_the_workspace(device):
    large = Round([850, 3], hidden=7168, dtype=torch.float32)

    def rank_main(context):
        backend = create(context, capacity=1 << 20, hidden=7168)
        assert len(large.arrivals[1]) * 7168 * 4 > get_moe_commworkspace_size_per_rank(2)
        large.run(context, backend)
        destroy(context, backend)

    run_ranks(rank_main, 2, device=device)


def test_ranks_that_disagree_in_a_round_get_a_mismatch_and_can_recover(device):
    usual = Round([3, 3, 3, 3])

    def rank_main(context):
        backend = create(context)
        x, ids, weights, stats, y = usual.inputs(context)
        narrow, narrow_y = (it.cpu()[:, :32].contiguous().to(device) for it in (x, y))
        for odd, combined in [
            ({"runtime_max_tokens_per_rank": 5}, None),
            ({"hidden_states": narrow}, None),
            ({"hidden_states": x.view(torch.float16)}, None),
            ({"topk_weights": None}, None),
            ({"eplb_local_stats": stats}, None),
            ({}, narrow_y),
        ]:
            arguments = {"hidden_states": x, "topk_ids": ids, "topk_weights": weights}
            arguments |= {"runtime_max_tokens_per_rank": 3} | (odd if context.rank == 2 else {})

            def call(arguments=arguments, combined=combined):
                backend.dispatch(**arguments)
                if combined is not None:
                    backend.combine(combined if context.rank == 2 else y)

            assert isinstance(error_of(context, backend, call), PeerMismatchError), odd
            with pytest.raises(PeerMismatchError):
                backend.dispatch(x, ids)
            backend.recover(range(4), context.comm)
        usual.run(context, backend)
        destroy(context, backend)

    run_ranks(rank_main, 4, device=device)


@pytest.mark.parametrize("phase", ["dispatch", "combine"])
def test_survivors_recover_without_a_rank_which_can_rejoin_later(device, phase):
    everyone, without_one = Round([4, 9, 2, 6]), Round([4, 9, 2, 6], 1, active=[0, 2, 3])

    def rank_main(context):
        backend = create(context, timeout_sec=1)
        survivors = context.comm.Split(int(context.rank == 1), -context.rank)
        everyone.run(context, backend)
        x, ids, _, _, y = everyone.inputs(context)

        def call():
            if context.rank != 1 or phase == "combine":
                backend.dispatch(x, ids, runtime_max_tokens_per_rank=9)
            if context.rank != 1:
                backend.combine(y)

        error = error_of(context, backend, call)
        if context.rank != 1:
            assert isinstance(error, PeerTimeoutError)
            assert (error.peer, error.phase, error.round) == (1, phase, 2)
            backend.recover([0, 2, 3], survivors)
        without_one.run(context, backend)
        backend.recover(range(4), context.comm)
        everyone.run(context, backend)
        destroy(context, backend)

    run_ranks(rank_main, 4, device=device)


def lose_rank_one(context):
    backend = create(context, timeout_sec=3)
    survivors = context.comm.Split(int(context.rank == 1), context.rank)
    before, after = Round([4, 9, 2, 6]), Round([4, 9, 2, 6], 1, active=[0, 2, 3])
    before.run(context, backend)
    if context.rank == 1:
        os._exit(1)
    with pytest.raises(PeerTimeoutError, match="rank 1 did not arrive"):
        before.play(backend, before.inputs(context))
    backend.recover([0, 2, 3], survivors)
    after.check(context.rank, *after.play(backend, after.inputs(context)))
    backend.destroy()
    return True


@pytest.mark.slow
def test_processes_outlive_one_that_dies():
    results = run_ranks(lose_rank_one, 4, mode="processes", device="cpu", may_die=[1])
    assert results == [True, None, True, True]


def test_a_checkpoint_frees_and_restores_the_workspace_between_rounds(device):
    usual = Round([5, 2])

    def rank_main(context):
        backend = create(context)
        x, ids, _, _, y = usual.inputs(context)
        context.synchronize()
        backend.dispatch(x, ids, runtime_max_tokens_per_rank=5)
        context.synchronize()
        with pytest.raises(RuntimeError, match="round is open"):
            backend.checkpoint_prepare()
        backend.combine(y)
        context.synchronize()
        for _ in range(2):
            backend.checkpoint_prepare()
            backend.checkpoint_prepare()
            with pytest.raises(RuntimeError, match="suspended"):
                backend.dispatch(x, ids)
            backend.checkpoint_restore(context.comm)
            backend.checkpoint_restore(context.comm)
            usual.run(context, backend)
        destroy(context, backend)

    run_ranks(rank_main, 2, device=device)


@pytest.mark.gpu
def test_a_graph_outlives_a_checkpoint_a_timeout_and_a_recovery():
    tokens = [4, 9, 2, 6]
    rounds = [Round(tokens, 0), Round(tokens, 1), Round(tokens, 2, active=[0, 2, 3])]

    def rank_main(context):
        backend = create(context, timeout_sec=1)
        survivors = context.comm.Split(int(context.rank == 1), context.rank)
        inputs, results = rounds[0].inputs(context), []
        graph = capture_graph(context, lambda: results.extend(rounds[0].play(backend, inputs)))

        def replay(it, takes_part=True):
            for old, new in zip(inputs, it.inputs(context), strict=True):
                old.copy_(new)
            context.synchronize()
            if takes_part:
                graph.replay()
            context.synchronize()

        replay(rounds[0])
        rounds[0].check(context.rank, *results)
        backend.checkpoint_prepare()
        backend.checkpoint_restore(context.comm)
        replay(rounds[1])
        rounds[1].check(context.rank, *results)

        survives = context.rank != 1
        for _ in range(2):  # The second replay finds the workspace failed, and does not wait.
            replay(rounds[0], survives)
            if survives:
                assert (results[0].topk_ids.cpu() == INVALID).all()
                assert results[1].cpu().isnan().all()
        if survives:
            with pytest.raises(PeerTimeoutError):
                backend.check()
            backend.recover([0, 2, 3], survivors)
        replay(rounds[2], survives)
        if survives:
            rounds[2].check(context.rank, *results)
        destroy(context, backend)

    run_ranks(rank_main, 4, device="cuda")


@pytest.mark.gpu
def test_destroy_neither_waits_for_a_missing_rank_nor_cuts_its_round_short():
    usual = Round([5, 2])

    def rank_main(context):
        backend = create(context)
        inputs = usual.inputs(context)
        context.synchronize()
        if context.rank == 0:
            results = usual.play(backend, inputs)
            backend.destroy()
        context.comm.barrier()  # Rank 1 starts only once that destroy has returned.
        if context.rank == 1:
            results = usual.play(backend, inputs)
        context.synchronize()
        usual.check(context.rank, *results)
        destroy(context, backend)

    run_ranks(rank_main, 2, device="cuda")


def test_equal_instances_share_a_workspace_unless_it_has_failed():
    usual = Round([5, 2])

    def rank_main(context):
        first, second, larger = create(context), create(context), create(context, capacity=17)
        x, ids, _, _, y = usual.inputs(context)
        first.dispatch(x, ids, runtime_max_tokens_per_rank=5)
        with pytest.raises(RuntimeError, match="shares the workspace"):
            second.dispatch(x, ids)
        with pytest.raises(RuntimeError, match="no round open"):
            second.combine(y)
        usual.run(context, larger)
        destroy(context, first)
        usual.run(context, second)

        with pytest.raises(PeerMismatchError):
            second.dispatch(x, ids, runtime_max_tokens_per_rank=5 + context.rank)
        fresh = create(context)
        usual.run(context, fresh)
        destroy(context, second, larger, fresh)

    run_ranks(rank_main, 2, device="cpu")


def test_ranks_with_different_layout_versions_refuse_each_other(monkeypatch):
    require = two_sided.require_same_layout
    monkeypatch.setattr(
        two_sided,
        "require_same_layout",
        lambda comm, package, version: require(comm, package, version + comm.Get_rank()),
    )

    def rank_main(context):
        with pytest.raises(PeerMismatchError, match=r"upgrade moe-a2a on ranks \[0\]"):
            create(context)

    run_ranks(rank_main, 2, device="cpu")


def test_a_bad_timeout_on_one_rank_raises_on_all():
    def rank_main(context):
        with pytest.raises(SetupError, match="rank 1: ValueError: timeout_sec"):
            create(context, timeout_sec=[5, -1][context.rank])

    run_ranks(rank_main, 2, device="cpu")


def test_limits_are_checked_and_a_config_without_a_timeout_is_accepted():
    @dataclass
    class ForeignConfig:
        backend_name: str = "nvlink_two_sided"
        comm_backend: object = None

    bootstrap = BootstrapConfig(1, 0, device="cpu")
    with pytest.raises(ValueError, match="at most 32"):
        create_communication(bootstrap, MoEEpCommParams(64, 33, 4, 8), "nvlink_two_sided")
    with create_communication(bootstrap, MoEEpCommParams(4, 1, 4, 8), ForeignConfig()) as backend:
        x, ids = torch.arange(8, dtype=torch.uint8)[None], torch.tensor([[3]])
        with pytest.raises(ValueError, match="capacity is 24"):
            backend.dispatch(torch.zeros(1, 8), ids)
        with pytest.raises(ValueError, match="eplb_local_stats"):
            backend.dispatch(x, ids, eplb_local_stats=torch.zeros(5, dtype=torch.int32))
        received = backend.dispatch(x, ids, hidden_states_scale=x[:, 1::3])
        assert received.hidden_states_scale[0].tolist() == [1, 4, 7]
        assert received.topk_ids.flatten().tolist() == [3, -1, -1, -1]
    with pytest.raises(RuntimeError, match="destroyed"):
        backend.dispatch(x, ids)
