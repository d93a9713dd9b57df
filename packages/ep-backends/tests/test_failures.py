"""Ranks that are late, lost, masked or in disagreement."""

import dataclasses
import os
import signal
import time

import pytest
import torch
from conformance import play
from reference import Play, Round
from variants import DEFAULT, FAILING_ENDPOINT, PROTOCOLS, create, every, on, prepare

from ep_backends import MoEEpCommParams
from mnnvl_memory import PeerMismatchError, PeerTimeoutError, TransferError
from mnnvl_memory.local import run_ranks
from mnnvl_memory.timing import capture_graph

PARAMS = MoEEpCommParams(16, 4, 20, 256)
ROUND = Round((20, 3, 11), 256)


def settle(context):
    if context.device.type == "cuda":
        torch.cuda.current_stream().synchronize()


def fail(context, backend, action):
    """The error of `action`, which a GPU reports only once its kernels have run."""
    with pytest.raises(RuntimeError) as caught:  # noqa: PT012
        action()
        settle(context)
        backend.check()
    return caught.value


def among(context, comm):
    """A context whose collectives involve only `comm`, and that keeps the group's numbering."""

    class Part(type(context)):
        rank, world_size = context.rank, context.world_size

    return Part(comm, context.device)


@every(DEFAULT)
@pytest.mark.alone
def test_a_late_rank_within_the_timeout_is_named_by_the_counters(variant, device):
    def on_rank(context):
        with create(context, variant, PARAMS) as backend:
            round = Play(context, backend, ROUND, 0)
            context.synchronize()
            time.sleep(0.5 * (context.rank == 1))
            round.run()
            context.synchronize()
            round.verify()
            sent = [
                int((round.data["owners"][round.own] == rank).any(1).sum()) for rank in range(3)
            ]
            return backend.counters(), sent, round.protocols

    for rank, (counters, sent, protocols) in enumerate(run_ranks(on_rank, 3, device=device)):
        assert counters.rows_sent == sent
        for steps, protocol in zip(
            (counters.dispatches, counters.combines), protocols, strict=True
        ):
            assert steps[protocol] == sum(steps.values()) == 1
        if rank != 1:
            assert max(range(3), key=counters.waited_sec.__getitem__) == 1


@every(PROTOCOLS)
@pytest.mark.parametrize("phase", ["dispatch", "combine"])
def test_survivors_recover_and_the_late_rank_rejoins(variant, device, phase):
    def on_rank(context):
        is_late = context.rank == 2
        part = context.comm.Split(is_late, context.rank)
        with create(context, variant, PARAMS, timeout_sec=1) as backend:
            play(context, backend, [ROUND])
            round = Play(context, backend, ROUND, 1)
            context.synchronize()
            if phase == "combine":
                round.dispatch()
            if not is_late:
                error = fail(context, backend, getattr(round, phase))
                assert isinstance(error, PeerTimeoutError)
                assert (error.peer, error.phase, error.round) == (2, phase, 2)
                assert isinstance(fail(context, backend, round.dispatch), PeerTimeoutError)
            context.synchronize()
            survivors = dataclasses.replace(ROUND, active=(0, 1))
            if not is_late:
                backend.recover([0, 1], part)
                with pytest.raises(ValueError, match="left out of a recovery"):
                    backend.set_active_ranks([0, 1, 2])
                round = Play(context, backend, survivors, 2)
            context.synchronize()
            if not is_late:
                round.dispatch()
            context.synchronize()
            if is_late:  # It writes into the middle of the survivors' round, as it believes.
                steps = [round.combine] * (phase == "combine") + [round.dispatch, round.combine]
                error = fail(context, backend, lambda: [step() for step in steps])
                assert isinstance(error, PeerTimeoutError)
            context.synchronize()
            if not is_late:
                round.combine()
                settle(context)
                part.barrier()
                round.verify()
                play(among(context, part), backend, [survivors, survivors])
            context.synchronize()
            backend.recover([0, 1, 2], context.comm)
            play(context, backend, [ROUND, ROUND])

    run_ranks(on_rank, 3, device=device)


@every(on("cuda", "fence", "sentinel", "cft"))
def test_a_replayed_graph_gives_nan_after_a_timeout_and_works_after_recovery(variant, device):
    def on_rank(context):
        with create(context, variant, PARAMS, timeout_sec=1) as backend:
            rounds = [Play(context, backend, ROUND, seed) for seed in range(30)]
            graph = capture_graph(context, lambda: [round.run() for round in rounds])
            if context.rank == 0:
                # Thirty rounds of two waits each end in time only if the error is sticky.
                assert isinstance(fail(context, backend, graph.replay), PeerTimeoutError)
                assert all(round.kept["output"].isnan().all() for round in rounds)
                assert (rounds[-1].kept["topk_ids"] == -1).all()
            context.synchronize()
            backend.recover([0, 1], context.comm)
            graph.replay()
            context.synchronize()
            for round in rounds:
                round.verify()

    run_ranks(on_rank, 2, device=device, timeout_sec=25)


def _lose_rank_three(context, variant):
    part = context.comm.Split(context.rank == 3, context.rank)
    backend = create(context, variant, PARAMS, timeout_sec=4)
    rounds = [Play(context, backend, ROUND, seed) for seed in range(3)]
    play(context, backend, [ROUND])
    rounds[0].run()
    if context.rank == 3:
        rounds[1].dispatch()
        settle(context)
        os.kill(os.getpid(), signal.SIGKILL)
    error = fail(context, backend, lambda: [round.run() for round in rounds[1:]])
    backend.recover([0, 1, 2], part)
    play(
        among(context, part),
        backend,
        [dataclasses.replace(ROUND, active=(0, 1, 2))] * 3,
        graph=context.device.type == "cuda",
    )
    backend.destroy()
    return type(error), error.peer


@pytest.mark.slow
@every(DEFAULT)
def test_a_killed_process(variant, device):
    results = run_ranks(_lose_rank_three, 4, variant, mode="processes", device=device, may_die=[3])
    assert results == [(PeerTimeoutError, 3)] * 3 + [None]


@every(on("cuda", "auto"))
def test_destroy_does_not_wait_for_a_lost_rank(variant, device):
    def on_rank(context):
        backend = create(context, variant, PARAMS, timeout_sec=3)
        round = Play(context, backend, ROUND, 0)
        context.synchronize()
        if context.rank == 0:
            round.run()
            backend.destroy()
            assert not torch.cuda.current_stream().query()
        context.synchronize()
        backend.destroy()

    run_ranks(on_rank, 2, device=device)


@every(PROTOCOLS)
def test_the_active_ranks_change_between_replays(variant, device):
    def on_rank(context):
        with create(context, variant, PARAMS, eplb_stats_num_experts=3) as backend:
            round = Play(context, backend, dataclasses.replace(ROUND, stats=3), 0)
            run = capture_graph(context, round.run).replay if device == "cuda" else round.run
            for seed, active in enumerate([(0, 1, 2, 3), (0, 2, 3), (2,), (1, 2), (0, 1, 2, 3)]):
                round.round = dataclasses.replace(round.round, active=active)
                round.redraw(seed)
                context.synchronize()
                if context.rank in active:
                    backend.set_active_ranks(active)
                    run()
                context.synchronize()
                if context.rank in active:
                    round.verify()

    run_ranks(on_rank, 4, device=device)


@every(DEFAULT)
def test_the_mask_argument_lasts_one_round(variant, device):
    def on_rank(context):
        with create(context, variant, PARAMS, enable_rank_mask=True) as backend:
            mask = backend.active_rank_mask([0, 2])
            assert (mask.dtype, mask.tolist()) == (torch.uint64, [5, 0, 0, 0])
            x = torch.ones(1, 256, dtype=torch.bfloat16, device=context.device)
            ids = torch.tensor([[0, 7, 15]], dtype=torch.int32, device=context.device)
            output = x.clone()

            def round(**options):
                received = backend.dispatch(x, ids, **options)
                backend.combine(received.hidden_states, output=output, **options)

            context.synchronize()
            if context.rank == 1:
                with pytest.raises(ValueError, match="must include this one"):
                    round(active_rank_mask=mask)
            else:
                round(active_rank_mask=mask)
            context.synchronize()
            sums = [output[0, 0].item()]
            round()
            context.synchronize()
            if device == "cuda":

                def refused():
                    with pytest.raises(RuntimeError, match="use set_active_ranks"):
                        round(active_rank_mask=backend.active_rank_mask(range(3)))
                    round()

                capture_graph(context, refused)
            return [*sums, output[0, 0].item()]

    assert run_ranks(on_rank, 3, device=device) == [[2, 3], [1, 3], [2, 3]]


@every(PROTOCOLS + on("cuda", "mixed"))
@pytest.mark.parametrize(
    "odd_one",
    [
        Round(3, 256, rows=5),
        Round(3, 256, rows=20),
        Round(3, 128),
        Round(3, 256, top_k=3),
        Round(3, 256, weights=None),
        Round(3, 256, combine=torch.float16),
    ],
    ids=["rows", "protocol", "hidden", "top_k", "weights", "combine dtype"],
)
def test_ranks_that_disagree_in_a_round_all_get_an_error(variant, device, odd_one):
    def on_rank(context):
        with create(context, variant, PARAMS) as backend:
            round = Play(context, backend, odd_one if context.rank == 1 else Round(3, 256), 0)
            context.synchronize()
            assert isinstance(fail(context, backend, round.run), PeerMismatchError)
            context.synchronize()
            assert "output" not in round.kept or round.kept["output"].isnan().all()
            backend.recover(range(3), context.comm)
            play(context, backend, [Round(3, 256)])

    run_ranks(on_rank, 3, device=device)


@every(on("cpu", "auto", "cake", "two_sided"))
def test_ranks_that_disagree_at_creation_all_get_an_error(variant, device):
    def on_rank(context):
        params = dataclasses.replace(PARAMS, hidden_size=256 + 8 * (context.rank == 1))
        with pytest.raises(PeerMismatchError, match="hidden_size is 256 on ranks 0, 2 and 264"):
            create(context, variant, params)

    run_ranks(on_rank, 3, device=device)


@pytest.mark.gpu
def test_cft_that_fails_its_known_answer_round_is_not_used(monkeypatch):
    prepare(monkeypatch, "cft", "cuda", first_endpoint=FAILING_ENDPOINT)

    def on_rank(context):
        with create(context, "cft", PARAMS, sync_protocol="fence") as backend:
            return backend.cft_enabled, play(context, backend, [ROUND])

    assert run_ranks(on_rank, 2, device="cuda") == [(False, [("fence", "fence")])] * 2


@every(on("cuda", "cft"))
def test_a_failed_put_fails_the_round(variant, device):
    def on_rank(context):
        with create(context, variant, PARAMS, timeout_sec=1) as backend:
            assert backend.cft_enabled
            round = Play(context, backend, ROUND, 0)
            context.synchronize()
            if context.rank == 0:
                backend._exchange.load_cft_kernels(FAILING_ENDPOINT)
            context.synchronize()
            error = fail(context, backend, round.run)
            context.synchronize()
            return type(error)

    assert run_ranks(on_rank, 2, device=device) == [TransferError, PeerTimeoutError]
