"""A layer loses a rank: copies, reloaded experts, replacements, and processes that are killed."""

import contextlib
import itertools
import logging
import os
import random
import signal
import threading
import time
from unittest import mock

import pytest
import torch.distributed as dist
from layer_support import Model, Replayed, among, imbalance, run

import ep_backends as ep
from mnnvl_memory import PeerTimeoutError, SetupError, TorchDistBackend
from mnnvl_memory.local import RankContext, run_ranks

MODEL = Model.random(16, 64, 32, 4)
KILLS = int(os.environ.get("MNNVL_TEST_KILLS", "2"))


def verify(context, layer, hot=()):
    MODEL.verify([run(context, layer, MODEL.batch(32, context.rank, hot))])


@pytest.mark.parametrize("spare", [8, 16])
def test_survivors_use_copies_and_load_only_what_has_none(device, spare, caplog):
    def on_rank(context):
        left, batch = among(context, [0, 2, 3]), MODEL.batch(32, context.rank)
        with MODEL.create(context, redundant_experts=spare) as layer:
            replayed = Replayed(context, layer, batch)
            held, load = layer.placement.experts, mock.Mock(wraps=MODEL.load_expert)
            if left:
                layer.recover([0, 2, 3], left.comm, load_expert=load)
                MODEL.verify([replayed(left, batch)])
                assert not layer.expert_load()[1].any()
                layer.rebalance()
                MODEL.verify([replayed(left, batch)])
                assert imbalance(layer.expert_load()) < 1.15
            context.comm.barrier()
        return sorted({*held[1]} - {*held[0], *held[2], *held[3]}), load.call_args_list

    results = run_ranks(on_rank, 4, device=device)
    loaded = sorted(call.args[0] for _, calls in results for call in calls)
    assert loaded == results[0][0]
    assert bool(loaded) == (spare == 8)
    assert "are gone" not in caplog.text


def test_a_missing_expert_is_named_and_a_failed_load_can_be_repeated():
    def on_rank(context):
        left = among(context, [0, 1, 2])
        full, tight = (MODEL.create(context, redundant_experts=it) for it in (8, 1))
        if left:
            with pytest.raises(SetupError, match=r"(?s)experts \[1\d, 1\d\] have no.*load_expert"):
                full.recover(range(3), left.comm)
            with pytest.raises(SetupError, match="too few spare slots"):
                tight.recover(range(3), left.comm, load_expert=MODEL.load_expert)
            with pytest.raises(ValueError, match=r"holds ranks \[0, 1, 2\], not \[0, 1\]"):
                full.recover(range(2), left.comm)
        verify(context, full)  # None of that has changed anything.
        if left:
            with pytest.raises(SetupError, match="w13 must be"):
                full.recover(range(3), left.comm, load_expert=lambda _: MODEL.whole)
            for layer in (full, tight):
                with pytest.raises(RuntimeError, match="must call recover"):
                    verify(left, layer)
            full.recover(range(3), left.comm, load_expert=MODEL.load_expert)
            tight.recover(range(3), left.comm, load_expert=MODEL.load_expert, allow_missing=True)
            verify(left, full)
            batch, output = run(left, tight, MODEL.batch(32, 0))
            missing = set(range(16)).difference(*tight.placement.experts)
            assert len(missing) == 3
            for expert in missing:
                batch.ids[batch.ids == expert] = -1
            MODEL.verify([(batch, output)])
        full.destroy()
        tight.destroy()

    run_ranks(on_rank, 4, device="cpu")


@pytest.mark.parametrize("backend", ["nvlink_one_sided", "nvlink_two_sided"])
@pytest.mark.parametrize("shrinks_first", [False, True])
@pytest.mark.parametrize("lost", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_replacement_joins_layers_that_share_a_workspace(backend, shrinks_first, lost):
    survivors = [it for it in range(3) if it != lost]

    def on_rank(context):
        old, left = among(context, [0, 1, 2]), among(context, survivors)
        new = among(context, [3 if it == lost else it for it in range(3)])

        def create(context):
            return [MODEL.create(context, backend=backend, redundant_experts=9) for _ in range(2)]

        layers = create(old) if old else []
        if left and shrinks_first:
            for layer in layers:
                layer.recover(survivors, left.comm, load_expert=MODEL.load_expert)
                verify(left, layer, hot=[0, 15])
                layer.rebalance()
        if left:
            for layer in layers:
                layer.recover(range(3), new.comm, load_expert=MODEL.load_expert)
        elif new:
            layers = create(new)
        assert layers[0]._owner.workspace is layers[1]._owner.workspace
        for layer in layers if new else ():
            verify(new, layer)
            assert layer.expert_load()[lost].any()
            layer.rebalance()
            verify(new, layer)
            assert imbalance(layer.expert_load()) < 1.15
        for layer in layers:
            layer.destroy()

    run_ranks(on_rank, 4, device="cpu", timeout_sec=60)


def test_a_plain_backend_warns_which_experts_are_gone(caplog):
    def on_rank(context):
        left, params = among(context, [0]), ep.MoEEpCommParams(5, 2, 4, 64)
        bootstrap = ep.BootstrapConfig(2, context.rank, device="cpu")
        with ep.create_communication(bootstrap, params, "auto", comm_backend=context.comm) as it:
            it.recover([0, 1], context.comm)
            if left:
                it.recover([0], left.comm)

    with caplog.at_level(logging.WARNING):
        run_ranks(on_rank, 2, device="cpu")
    assert caplog.messages == ["experts [3, 4] are gone with ranks [1]: their picks add zero"]


@pytest.mark.slow
def test_a_rank_is_lost_at_each_exchange_of_a_rebalance():
    def on_rank(context, exchanges):
        world, left = among(context, [0, 1, 2]), among(context, [0, 2])
        with MODEL.create(world, redundant_experts=9) as layer:
            verify(world, layer, hot=[0, 1, 2])
            if not left:
                count, allgather = itertools.count(), world.comm.allgather

                def until_lost(data):
                    if next(count) == exchanges:
                        time.sleep(0.02)  # An abort would also fail those who leave the last one.
                        world.comm.abort()
                    return allgather(data)

                world.comm.allgather = until_lost
            with contextlib.suppress(SetupError):
                layer.rebalance()
                return True
            if left:
                layer.recover([0, 2], left.comm, load_expert=MODEL.load_expert)
                verify(left, layer)

    for exchanges in itertools.count():
        if all(run_ranks(on_rank, 3, exchanges, device="cpu", timeout_sec=60)):
            break
    assert exchanges > 5


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _regroup(context, store, rank, size):
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    return RankContext(TorchDistBackend(dist.group.WORLD), context.device)


def _serve_until_killed(context, layer, victim, phase, moment):
    """The victim dies `moment` of the way through the third `phase`. Gives what raised."""
    took = {}
    for hot in ([0, 1, 2], [5, 6, 7], [13, 14, 15], [0, 1, 2]):
        batch = MODEL.batch(32, context.rank, hot)
        for name, step in ("call", lambda it=batch: layer(*it)), ("rebalance", layer.rebalance):
            is_doomed = (context.rank, name, hot[0]) == (victim, phase, 13)
            if is_doomed:
                threading.Timer(moment * took[name], _die).start()
            start = time.monotonic()
            try:
                result = step()
            except (PeerTimeoutError, SetupError):
                return hot[0], name
            took[name] = time.monotonic() - start
            if is_doomed:
                _die()
            if name == "call":
                MODEL.verify([(batch, result)])
    raise AssertionError("nobody noticed the lost rank")


def _lose_and_replace(context, folder, victim, phase, moment):
    rank = context.rank
    if rank == 4:
        new = _regroup(context, folder / "new", victim, 4)
        layer, noticed = MODEL.create(new, redundant_experts=8, timeout_sec=4), None
    else:
        old = _regroup(context, folder / "old", rank, 4)
        layer = MODEL.create(old, redundant_experts=8, timeout_sec=4)
        # Gloo leaves a rank waiting if its neighbour is alive and has given up.
        with mock.patch.dict(os.environ, MNNVL_SETUP_TIMEOUT_SEC="6"):
            noticed = _serve_until_killed(old, layer, victim, phase, moment)
        survivors = [it for it in range(4) if it != victim]
        left = _regroup(context, folder / "left", survivors.index(rank), 3)
        layer.recover(survivors, left.comm, load_expert=MODEL.load_expert)
        verify(left, layer)
        new = _regroup(context, folder / "new", rank, 4)
        layer.recover(range(4), new.comm, load_expert=MODEL.load_expert)
    verify(new, layer)
    layer.rebalance()
    verify(new, layer)
    layer.destroy()
    return noticed


@pytest.mark.slow
@pytest.mark.parametrize("trial", range(KILLS))
def test_a_process_is_killed_at_a_random_moment_and_replaced(trial, tmp_path):
    draw = random.Random(trial)
    victim, phase, moment = draw.randrange(4), ("rebalance", "call")[trial % 2], draw.random()
    job = tmp_path, victim, phase, moment
    noticed = run_ranks(
        _lose_and_replace, 5, *job, mode="processes", device="cpu", may_die=[victim], timeout_sec=90
    )
    assert all(it[0] in (13, 0) for rank, it in enumerate(noticed[:4]) if rank != victim)
    assert noticed[victim] is None
