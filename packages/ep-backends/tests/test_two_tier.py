"""The two-tier backend: the conformance suite's rounds, and what is particular to it."""

import dataclasses
import logging
import math
import os
import time
from unittest import mock

import pytest
import torch
from conformance import conform, params_for, play
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from reference import Round
from test_conformance import CHANGING_ROUNDS, EVERY_GROUPED_OPTION, _fused, scenarios
from variants import TIERS, create, every, on, tiers_of

import ep_backends as ep
from ep_backends._engines import moe_ep
from mnnvl_memory import NoSharedMemoryError, PeerMismatchError, PeerTimeoutError
from mnnvl_memory.domains import _rail, split
from mnnvl_memory.local import run_ranks

F16, F32 = torch.float16, torch.float32
PARAMS = ep.MoEEpCommParams(8, 4, 6, 64)


def ranks_of(variant):
    return math.prod(tiers_of(variant))


def conform_over_tiers(variant, device, *sequences, **options):
    if device == "cuda":  # A first launch of torch's could block behind a peer's wait.
        with mock.patch.dict(os.environ, MNNVL_DOMAIN_SIZE="1"):
            conform(variant, device, 1, *sequences, **options)
    conform(variant, device, ranks_of(variant), *sequences, **options)


@every(TIERS)
def test_changing_rounds_with_late_ranks(variant, device):
    split_calls = [dataclasses.replace(it, split=True) for it in CHANGING_ROUNDS[2:4]]
    conform_over_tiers(variant, device, CHANGING_ROUNDS, split_calls, EVERY_GROUPED_OPTION)


@pytest.mark.slow
@every(TIERS)
def test_any_shape_and_routing(variant, device):
    rounds = [Round((5, 2, 17), hidden) for hidden in (1, 45, 2880)]
    rounds += [Round(3, width, format="FP8PerTensor", combine=F16) for width in (1, 1001)]
    rounds += [Round((33, 1, 0), 520, 3, routing=it) for it in ("dirty", "one_expert", "nowhere")]
    rounds += [Round((19, 2), top_k=1, routing="dirty", ids=torch.int64), Round((0, 1)), Round(0)]
    for experts in (4, 37):  # With 4, some ranks or domains have none.
        params = params_for(rounds, ranks_of(variant), experts, invalid_expert_id=experts)
        conform_over_tiers(variant, device, rounds, params=params)


@pytest.mark.slow
@every(TIERS)
def test_quantised_rows_and_sums(variant, device):
    tiles = ep.SfLayout.layout_128x4
    sums = [Round((30, 3), 96, output_format=it, layout=tiles) for it in ("MXFP8", "NVFP4")]
    fused = _fused((7, 0, 2))[::3] + _fused((7, 0, 2), alignment=8)[1::3]
    conform_over_tiers(variant, device, fused, sums)
    rounds = [Round((40, 1, 0), 264, in_place=(True, False)), Round(9, 512, alignment=2)]
    conform_over_tiers(variant, device, rounds, use_low_precision_combine="scaled")


@pytest.mark.slow
@every(TIERS)
def test_large_rounds(variant, device, monkeypatch):
    monkeypatch.setattr(_rail, "_SMALL_BYTES", 1000)
    conform_over_tiers(variant, device, CHANGING_ROUNDS, EVERY_GROUPED_OPTION[:2])


@pytest.mark.slow
@every(TIERS)
@settings(
    max_examples=10,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_drawn_shapes_and_sequences(variant, device, data):
    ranks, experts, rounds = data.draw(scenarios(st.just(ranks_of(variant))))
    params = params_for(rounds, ranks, experts)
    conform(variant, device, ranks, rounds, params=params, extra_payload_bytes_per_token=4)


def lose_and_recover(context, variant, lost):
    everyone = list(range(context.world_size))
    active = tuple(it for it in everyone if it not in lost)
    survivors = split(context.comm, active if context.rank in active else lost)
    rounds = [Round((6, 3), stats=2), Round((2, 5), alignment=2, weighs_late=True)]
    alone = dataclasses.replace(context, comm=_WithoutBarriers(context.comm))
    with create(context, variant, PARAMS, timeout_sec=2, eplb_stats_num_experts=2) as backend:
        play(context, backend, rounds)
        if context.rank in active:
            started = time.monotonic()
            with pytest.raises(PeerTimeoutError):
                play(alone, backend, rounds)
            assert time.monotonic() - started < 3.9
            backend.recover(active, survivors)
            without = [dataclasses.replace(it, active=active) for it in rounds]
            play(alone, backend, without)
        backend.recover(everyone, context.comm)
        play(context, backend, rounds)


@pytest.mark.slow
@every(on("cpu", "2x2"))
def test_rounds_are_counted_while_the_domains_are_uneven(variant, device):
    def on_rank(context):
        survivors = split(context.comm, [1] if context.rank == 1 else [0, 2, 3])
        with create(context, variant, PARAMS) as backend:
            if context.rank == 1:
                return
            backend.recover([0, 2, 3], survivors)
            x, ids = torch.ones(5, 64, dtype=torch.bfloat16), torch.tensor([[0, 4, 5, 6]] * 5)
            backend.combine(backend.dispatch(x, ids).hidden_states)
            counters = backend.counters()
        assert counters.dispatches == counters.combines == {"host": 0, "torch_distributed": 1}
        assert (counters.tokens, counters.rows_sent) == (5, [5, 0, 5, 5])
        assert [it > 0 for it in counters.bytes_sent] == [True, False, True, True]

    run_ranks(on_rank, 4, device=device)


class _WithoutBarriers:
    def __init__(self, comm):
        self.Get_rank, self.Get_size = comm.Get_rank, comm.Get_size

    def barrier(self):
        pass


@pytest.mark.slow
@every(TIERS[:3])
@pytest.mark.parametrize("what", ["rank", "host"])
def test_a_loss_ends_in_a_timeout_and_a_recovery_goes_on(variant, device, what, caplog):
    lost = [1] if what == "rank" else list(range(tiers_of(variant)[1]))
    run_ranks(lose_and_recover, ranks_of(variant), variant, lost, device=device)
    assert caplog.text.count("left the NVLink domains uneven") == (what == "rank")


@every(on("cpu", "2x2"))
def test_domains_in_different_instances_get_an_error(variant, device):
    def on_rank(context):
        with create(context, variant, PARAMS) as first, create(context, variant, PARAMS) as second:
            assert first._owner.workspace is second._owner.workspace
            with pytest.raises(PeerMismatchError, match="network gather"):
                play(context, (first, second)[context.rank // 2], [Round(2)])
            first.recover(range(4), context.comm)
            first.checkpoint_prepare()
            first.checkpoint_restore(context.comm)
            play(context, second, [Round(2)])
            with pytest.raises(NotImplementedError, match="two_tier backend does not offer"):
                second.set_active_ranks([0, 1])

    run_ranks(on_rank, 4, device=device)


def bytes_to_the_other_domain(context, variant):
    rounds = [Round(64, 512, top_k=8)]
    with create(context, variant, params_for(rounds, 8, 64)) as backend:
        play(context, backend, rounds)
        counters = backend.counters()
    assert counters.tokens == 64
    return sum(counters.bytes_sent[4:] if context.rank < 4 else counters.bytes_sent[:4])


def compare_bytes(context):
    return [bytes_to_the_other_domain(context, it) for it in ("2x4", "torch_distributed")]


@pytest.mark.slow
def test_a_token_crosses_once_and_one_row_returns(monkeypatch):
    monkeypatch.setenv("MNNVL_DOMAIN_SIZE", "4")
    ours, flat = zip(*run_ranks(compare_bytes, 8, mode="processes", device="cpu"), strict=True)
    headers, token, row = 2 * 32, 1024 + 8 * 8, 1024
    assert set(ours) == {headers + 64 * (token + row)}
    assert 2 * sum(ours) <= sum(flat)


def chosen_by_auto(context):
    """The backend's name and the warnings, once it has run a round."""
    logger, handler = logging.getLogger("ep_backends._create"), mock.Mock(level=logging.WARNING)
    place = context.world_size, context.rank
    bootstrap = ep.BootstrapConfig(*place, process_group=context.process_group, device="cpu")
    with mock.patch.object(logger, "handlers", [handler]):
        backend = ep.create_communication(bootstrap, PARAMS, "auto", timeout_sec=20)
    with backend:
        x = torch.full((1, 64), context.rank + 1.0, dtype=torch.bfloat16)
        got = backend.dispatch_grouped(x, torch.tensor([[0, 3, 5, 7]]))
        assert torch.equal(backend.combine_grouped(got.hidden_states), 4 * x)
    return backend.backend_name, [it.args[0].getMessage() for it in handler.handle.call_args_list]


def on_hosts(context):
    found = []
    for hosts in ("aabb", "abab", "aaab"):
        host = hosts[context.rank]
        with mock.patch("mnnvl_memory._memory.hosts._host_identity", return_value=host):
            found.append(chosen_by_auto(context))
    with (
        mock.patch.dict(os.environ, MNNVL_DOMAIN_SIZE="3"),
        pytest.raises(NoSharedMemoryError, match="differ in size"),
    ):
        create(context, "2x2", PARAMS)
    return found


@pytest.mark.slow
def test_auto_takes_two_tiers_for_hosts_of_one_size():
    first, *others = run_ranks(on_hosts, 4, mode="processes", device="cpu")
    warning = "auto chose torch_distributed: the NVLink domains differ in size (ranks 0-2; rank 3)"
    assert first == [("two_tier", []), ("two_tier", []), ("torch_distributed", [warning])]
    assert others == [[(name, []) for name, _ in first]] * 3


@every(on("cpu", "2x2"))
def test_an_engines_one_sided_backend_spans_domains(variant, device):
    theirs = moe_ep._BACKENDS["NVLinkOneSidedAlltoAll"]

    def on_rank(context):
        bootstrap = ep.BootstrapConfig(4, context.rank, device=device)
        config = ep.NVLinkOneSidedConfig(comm_backend=context.comm)
        with theirs(bootstrap, PARAMS, config) as backend:
            assert isinstance(backend, theirs)  # vLLM asserts it.
            assert backend.backend_name == "two_tier"
            play(context, backend, [Round((6, 1), in_place=True)])

    run_ranks(on_rank, 4, device=device)
