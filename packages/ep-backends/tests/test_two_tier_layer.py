"""`MoELayer` over several NVLink domains, and both it and the backend over NCCL."""

import math
import os
from unittest import mock

import pytest
import torch
from conformance import params_for, play
from layer_support import Model, Replayed, among, imbalance, run
from reference import Round
from test_conformance import CHANGING_ROUNDS, EVERY_GROUPED_OPTION
from test_layer_formats import CASES
from test_layer_recovery import _die, _regroup
from variants import TIERS, create, every, tiers_of

from mnnvl_memory import PeerMismatchError, PeerTimeoutError
from mnnvl_memory.local import run_ranks

MODEL = Model.random(18, 128, 128, 4)
HOT = (0, 1, 2)


def backends_on(device):
    return ("one_launch", "two_tier") if device == "cuda" else ("auto",)


def load_torch_kernels(context):
    """A first launch of torch's could block behind a peer's wait."""
    with MODEL.create(context, backend="two_tier", redundant_experts=3) as layer:
        check_in_any_batch(context, MODEL, layer)


def run_over_tiers(on_rank, variant, device):
    with mock.patch.dict(os.environ, MNNVL_DOMAIN_SIZE="1"):
        run_ranks(load_torch_kernels, 1, device=device)
    for backend in backends_on(device):
        run_ranks(on_rank, math.prod(tiers_of(variant)), backend, device=device)


def verify(context, model, layer, tokens=32, hot=()):
    model.verify([run(context, layer, model.batch(tokens, context.rank, hot))])


def check_in_any_batch(context, model, layer):
    batch = model.batch((30, 1, 7, 0)[context.rank % 4], context.rank, hot=[1])
    batch.ids[5:6] = -1
    whole = run(context, layer, batch._replace(ids=batch.ids.long()))
    alone = run(
        context, layer, type(batch)(*(it[-1:] for it in batch)), runtime_max_tokens_per_rank=1
    )
    assert torch.equal(alone[1], whole[1][-1:])
    model.verify([it for part in context.comm.allgather([whole]) for it in part])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_format_on_cpu_ranks(name, monkeypatch):
    def on_rank(context):
        with model.create(context) as layer:
            assert layer.exchange.backend_name == "two_tier"
            check_in_any_batch(context, model, layer)

    monkeypatch.setenv("MNNVL_DOMAIN_SIZE", "2")
    model = CASES[name].model(4)
    run_ranks(on_rank, 4, device="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["one_launch", "two_tier"])
@pytest.mark.parametrize("name", ["block_fp8", "int4_shared_bf16"])
def test_formats_on_both_paths(name, backend, monkeypatch):
    def on_rank(context):
        with model.create(context, backend=backend) as layer:
            assert layer.exchange.backend_name == backend
            check_in_any_batch(context, model, layer)

    model = CASES[name].model(4) if name in CASES else Model.random(12, 256, 128, 2, fp8=True)
    if backend == "two_tier":  # A first launch of torch's could block behind a peer's wait.
        run_ranks(on_rank, 1, device="cuda")
    monkeypatch.setenv("MNNVL_DOMAIN_SIZE", "2")
    run_ranks(on_rank, 4, device="cuda")


@every(TIERS)
def test_weights_move_between_domains(variant, device):
    newer = Model.random(18, 128, 128, 4, seed=1)

    def on_rank(context, backend):
        with MODEL.create(context, backend=backend) as layer:
            check_in_any_batch(context, MODEL, layer)
        with MODEL.create(
            context, backend=backend, redundant_experts=3 * context.world_size
        ) as layer:
            verify(context, MODEL, layer, hot=HOT)
            layer.rebalance()
            assert set(HOT) & {it for held in layer.placement.experts[-2:] for it in held}
            layer.update_weights(newer.pack(layer.local_experts))
            verify(context, newer, layer, hot=HOT)
            assert imbalance(layer.expert_load()) < 1.25

    run_over_tiers(on_rank, variant, device)


@pytest.mark.slow
@every(TIERS)
def test_survivors_of_a_rank_and_of_a_host_go_on_until_all_are_back(variant, device):
    def on_rank(context, backend):
        everyone, size = list(range(context.world_size)), tiers_of(variant)[1]
        with MODEL.create(context, backend=backend, redundant_experts=22) as layer:
            for ranks in (everyone[:1] + everyone[2:], everyone[size:], everyone):
                if left := among(context, ranks):
                    layer.recover(ranks, left.comm, load_expert=MODEL.load_expert)
                    verify(left, MODEL, layer, hot=HOT)
                    layer.rebalance()
                    verify(left, MODEL, layer)

    run_over_tiers(on_rank, variant, device)


def _lose_a_host_and_replace_it(context, folder):
    rank, options = context.rank, {"redundant_experts": 18, "timeout_sec": 3}
    if rank >= 4:
        new = _regroup(context, folder / "new", rank - 4, 4)
        layer = MODEL.create(new, **options)
    else:
        old = _regroup(context, folder / "old", rank, 4)
        layer = MODEL.create(old, **options)
        verify(old, MODEL, layer)
        old.synchronize()
        if rank < 2:
            _die()
        with pytest.raises(PeerTimeoutError) as caught:
            layer(*MODEL.batch(4, 0))
        assert caught.value.peer == rank - 2
        left = _regroup(context, folder / "left", rank - 2, 2)
        layer.recover([2, 3], left.comm, load_expert=MODEL.load_expert)
        verify(left, MODEL, layer)
        new = _regroup(context, folder / "new", rank, 4)
        layer.recover(range(4), new.comm, load_expert=MODEL.load_expert)
    verify(new, MODEL, layer)
    assert layer.expert_load().sum(dim=1).all()
    layer.destroy()


@pytest.mark.slow
def test_a_host_is_killed_and_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("MNNVL_DOMAIN_SIZE", "2")
    options = {"mode": "processes", "device": "cpu", "may_die": [0, 1], "timeout_sec": 120}
    run_ranks(_lose_a_host_and_replace_it, 6, tmp_path, **options)


@pytest.mark.slow
def test_a_replacement_in_another_domain_is_refused(monkeypatch):
    def on_rank(context):
        swapped = among(context, [0, 2, 1, 3])
        with MODEL.create(context) as layer:
            is_new = context.rank in (1, 2)
            with pytest.raises(PeerMismatchError, match="NVLink domains"):
                MODEL.create(swapped) if is_new else layer.recover(range(4), swapped.comm)
            verify(context, MODEL, layer)

    monkeypatch.setenv("MNNVL_DOMAIN_SIZE", "2")
    run_ranks(on_rank, 4, device="cpu", timeout_sec=30)


def _over_nccl(context):
    # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
    host = {"NCCL_HOSTID": f"host-{context.rank // 2}", "MNNVL_DOMAIN_SIZE": "2"}
    os.environ.update(host, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    rounds = [*CHANGING_ROUNDS, *EVERY_GROUPED_OPTION[:3], Round(300, 8192)]
    with create(context, "2x2", params_for(rounds, 4), eplb_stats_num_experts=5) as backend:
        assert backend.supports_cuda_graph
        play(context, backend, rounds)
        play(context, backend, rounds, graph=True)

    batch = MODEL.batch(32, context.rank, HOT)
    with MODEL.create(context, redundant_experts=6) as layer:
        assert layer.exchange.backend_name == "one_launch"
        given, slept = batch.to(context.device), torch.cuda.Event()
        MODEL.verify([run(context, layer, batch)])
        torch.cuda._sleep(1 << 30)
        slept.record()
        layer(*given)
        assert not slept.query()  # So the call has not waited for its stream.
        replayed = Replayed(context, layer, batch)
        MODEL.verify([replayed(context, batch)])
        layer.rebalance()
        MODEL.verify([replayed(context, MODEL.batch(32, 10 + context.rank, HOT))])
        del replayed


@pytest.mark.gpu
def test_steps_over_nccl_make_no_host_wait_and_are_replayed():
    run_ranks(_over_nccl, 4, mode="processes", device="cuda", timeout_sec=120)
