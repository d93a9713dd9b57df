"""The all-reduce across NVLink domains. Ranks that are threads cross the network by gloo."""

import contextlib
import os
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from allreduce_support import BF16, create, multicast_stand_ins, ordered_sum, randn, same_bits
from test_allreduce_gradients import block, compare

from allreduce_fusion import all_gather, allreduce_fusion, reduce_scatter
from allreduce_fusion._channels import choose, two_tier
from allreduce_fusion._channels.kernel import KernelChannel
from allreduce_fusion._cli.cases import every_operation
from allreduce_fusion._cli.conformance import check_cases
from allreduce_fusion._engines import any_size
from mnnvl_memory import NoSharedMemoryError, PeerMismatchError, PeerTimeoutError
from mnnvl_memory.domains import Domains
from mnnvl_memory.local import run_ranks

slow = pytest.mark.slow


def consecutive(count, size):
    return tuple(tuple(range(first, first + size)) for first in range(0, count * size, size))


PAIRS, INTERLEAVED = consecutive(2, 2), ((0, 2, 5), (1, 3, 4))


def on_domains(members, function, device="cpu"):
    """On a GPU the ranks meet at each launch: torch may load a kernel only while none waits."""
    ranks = sum(map(len, members))
    meeting, launch = threading.Barrier(ranks, timeout=60), KernelChannel.run

    def launch_together(*arguments):
        meeting.wait()
        launch(*arguments)
        torch.cuda.current_stream().synchronize()
        meeting.wait()

    with (
        mock.patch.object(choose, "find_domains", lambda it, *_: Domains(members, it.Get_rank())),
        mock.patch.object(KernelChannel, "run", launch_together),
    ):
        return run_ranks(function, ranks, device=device, timeout_sec=200)


def digests_of(context, cases, **options):
    verdicts = check_cases(context, cases, **{"timeout_sec": 60, **options})
    assert [(it.case, it.problem) for it in verdicts if it.problem] == []
    assert {it.backend for it in verdicts} == {"two_tier"}
    return [it.digests for it in verdicts]


@slow
@pytest.mark.parametrize("members", [PAIRS, consecutive(3, 2), consecutive(2, 3), INTERLEAVED])
def test_every_operation_on_the_host(members):
    cases = every_operation(sum(map(len, members)), (96, 2880), (1, 13, 4, 0, 6))
    on_domains(members, lambda it: digests_of(it, cases))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2, 4])
def test_every_operation_gives_the_bits_of_the_host_on_a_gpu(size):
    members, cases = consecutive(2, size), every_operation(2 * size, [2880], (1, 19, 5, 0, 40))

    def digests(context):
        return digests_of(context, cases, num_sms=4, timeout_sec=20)

    with multicast_stand_ins() if size == 2 else contextlib.nullcontext():
        on_a_gpu = on_domains(members, digests, "cuda")
    assert on_a_gpu == on_domains(members, digests)


def sum_by_domain(parts, members):
    return ordered_sum([ordered_sum([parts[rank] for rank in it]) for it in members])


def sum_every_way(context, workspace, members, tokens, hidden=64):
    parts = randn(tokens, context.world_size, tokens, hidden)
    rows, expected = parts[context.rank].to(context.device), sum_by_domain(parts, members)
    for use_oneshot in (True, False):
        assert same_bits(allreduce_fusion(rows, workspace, 0, use_oneshot=use_oneshot), expected)
    assert same_bits(allreduce_fusion(rows[-1:], workspace, 0), expected[-1:])
    share = reduce_scatter(rows, workspace)
    assert same_bits(share, expected.tensor_split(context.world_size)[context.rank])
    assert same_bits(all_gather(share, workspace, num_tokens=tokens), expected)
    workspace.check()


@pytest.mark.parametrize("members", [PAIRS, pytest.param(consecutive(3, 2), marks=slow)])
def test_each_domain_is_summed_and_rounded_and_then_the_domains(monkeypatch, members):
    def rank(context):
        with create(context, 11, 64) as workspace:
            assert (workspace.backend, workspace.batch_invariant) == ("two_tier", True)
            for tokens in (1, 11):
                sum_every_way(context, workspace, members, tokens)
            compare(context, workspace, block, 5, BF16, 0.02)

    monkeypatch.setenv("MNNVL_DOMAIN_SIZE", "2")
    monkeypatch.setattr(two_tier, "_ONE_EXCHANGE_BYTES", 0)
    run_ranks(rank, 2 * len(members), device="cpu")


@slow
@pytest.mark.parametrize("members", [consecutive(2, 3), INTERLEAVED])
def test_gradients(members):
    def rank(context):
        with create(context, 8, 64, torch.float32) as workspace:
            for tokens in 8, 1, 0:
                compare(context, workspace, block, tokens)

    on_domains(members, rank)


def test_no_tokens_may_have_any_strides():
    def rank(context):
        rows = torch.empty(0, 64, dtype=BF16, requires_grad=True)
        spread = torch.empty(0, 128, dtype=BF16)[:, ::2]
        with create(context, 4, 64) as workspace:
            reduce_scatter(rows, workspace).sum().backward()  # Its gradient has strides of 0.
            all_gather(rows.detach(), workspace, num_tokens=0, output=spread)

    on_domains(PAIRS, rank)


def test_a_call_that_begins_on_the_network_follows_the_previous_stream():
    def rank(context):
        with create(context, 4, 64) as workspace:
            life, steps = workspace._life, mock.Mock()
            life.rounds._order = steps.order
            steps.gather.side_effect, life.rail.gather = life.rail.gather, steps.gather
            all_gather(torch.ones(1, 64, dtype=BF16), workspace, num_tokens=4)
        return [name for name, *_ in steps.mock_calls]

    assert on_domains(PAIRS, rank) == [["order.follow", "gather"]] * 4


@slow
@pytest.mark.parametrize("hidden", [8, 72, 2880, 20000])
def test_every_call_that_the_size_query_admits_fits_each_step(hidden):
    members = consecutive(2, 4)

    def rank(context):
        with create(context, 3, 2880) as workspace:
            fits = workspace.is_buffer_size_sufficient
            most = max(it for it in range(999) if fits(8, it, hidden, BF16))
            for tokens in (1, min(4, most), most):
                parts = randn(tokens, 8, tokens, hidden)
                total = allreduce_fusion(parts[context.rank], workspace, 0)
                assert same_bits(total, sum_by_domain(parts, members))
                share = total.tensor_split(8)[context.rank]
                assert same_bits(all_gather(share, workspace, num_tokens=tokens), total)

    on_domains(members, rank)


@slow
def test_the_workspace_of_the_deterministic_modes_goes_in_pieces(monkeypatch):
    def rank(context):
        parts = randn(0, 4, 700, 256)
        with any_size.create_any_size(dtype=BF16, comm_backend=context.comm, device="cpu") as it:
            assert (it.backend, it.holds(700, parts[0])) == ("two_tier", False)
            total = any_size.allreduce_any_size(parts[context.rank], it, 0)
        assert same_bits(total, sum_by_domain(parts, PAIRS))

    monkeypatch.setattr(any_size, "_TOKENS", 150)
    monkeypatch.setattr(any_size, "_HIDDEN", 256)
    on_domains(PAIRS, rank)


@slow
def test_faults_reach_every_rank_and_a_recovery_ends_them():
    def rank(context):
        rows, is_second = torch.ones(4, 64, dtype=BF16), context.rank >= 2
        with create(context, 4, 64, timeout_sec=3) as workspace:

            def fails(error, rows):
                for attempt in (lambda: allreduce_fusion(rows, workspace, 0), workspace.check):
                    with pytest.raises(error) as caught:
                        attempt()
                return caught.value

            def recover():
                workspace.recover()
                sum_every_way(context, workspace, PAIRS, 4)
                context.synchronize()

            fails(PeerMismatchError, rows.half() if is_second else rows)  # Each domain agrees.
            recover()
            if not is_second:  # The second domain stands still.
                assert fails(PeerTimeoutError, rows).peer == context.rank + 2
            recover()
            if context.rank != 3:
                late = fails(PeerTimeoutError, rows).peer
                assert late == {0: 2, 1: 3, 2: 3}[context.rank]
            recover()
            fails(PeerMismatchError if is_second else PeerTimeoutError, rows[context.rank == 3 :])
            recover()

    on_domains(PAIRS, rank)


def _in_unequal_domains(context):
    os.environ["MNNVL_DOMAIN_SIZE"] = "2"
    with pytest.raises(NoSharedMemoryError, match=r"differ in size \(ranks 0, 1; rank 2\)"):
        create(context, 4, 64, backend="two_tier")
    with mock.patch.object(choose.logger, "warning") as warn, create(context, 4, 64) as workspace:
        sum_every_way(context, workspace, [range(3)], 4)
        return workspace.backend, [it.args[1] for it in warn.mock_calls]


@slow
def test_unequal_domains_get_the_flat_backend_and_one_warning():
    backends, warnings = zip(
        *run_ranks(_in_unequal_domains, 3, mode="processes", device="cpu"), strict=True
    )
    assert set(backends) == {"torch_distributed"}
    assert warnings == (["the NVLink domains differ in size (ranks 0, 1; rank 2)"], [], [])


class _EnginesCommunicator:
    def __init__(self, comm):
        self.Get_rank, self.Get_size, self.allgather = comm.Get_rank, comm.Get_size, comm.allgather


def _in_half_of_a_job(context):
    os.environ["MNNVL_DOMAIN_SIZE"] = "2"
    group, comm = dist.new_group([2, 3, 4, 5]), context.comm.Split(context.rank < 2, context.rank)
    if context.rank >= 2:
        own = type(context)(_EnginesCommunicator(comm), context.device)
        with torch.inference_mode(), create(own, 5, 64, group=group) as workspace:
            workspace.checkpoint_prepare()
            workspace.checkpoint_restore(own.comm)
            sum_every_way(own, workspace, PAIRS, 5)
    context.comm.barrier()


@slow
def test_an_engines_communicator_over_a_part_of_the_job():
    run_ranks(_in_half_of_a_job, 6, mode="processes", device="cpu")


def test_domains_with_no_network_are_named_in_the_error():
    def rank(context):
        comm = _EnginesCommunicator(context.comm)
        with pytest.raises(ValueError, match=r"several NVLink domains.*not initialised"):
            create(context, 4, 64, comm_backend=comm)

    with mock.patch.dict(os.environ, MNNVL_DOMAIN_SIZE="2"):
        run_ranks(rank, 4, device="cpu")


def _over_nccl(context):
    # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=f"host-{context.rank}", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(NCCL_IB_DISABLE="1", MNNVL_DOMAIN_SIZE="2")
    parts = randn(0, 4, 9, 2880)
    rows, gamma = parts[context.rank].cuda(), parts[0, 0].cuda()
    options = {"residual_in": rows, "rms_gamma": gamma, "output": torch.empty_like(rows)}
    with create(context, 9, 2880, timeout_sec=6) as workspace:
        assert workspace.supports_cuda_graph
        sum_every_way(context, workspace, PAIRS, 9, 2880)

        def step():
            for use_oneshot in (True, False):
                normed = allreduce_fusion(rows, workspace, 1, use_oneshot=use_oneshot, **options)
            return all_gather(reduce_scatter(normed, workspace), workspace, num_tokens=9)

        torch.cuda.set_sync_debug_mode("error")
        eager = step()
        torch.cuda.set_sync_debug_mode("default")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = step()
        workspace.checkpoint_prepare()
        workspace.checkpoint_restore(context.comm)
        for _ in range(2):
            replayed.zero_()
            graph.replay()
            assert same_bits(replayed, eager)
        assert same_bits(options["output"], sum_by_domain(parts, PAIRS))
        context.synchronize()
        if context.rank < 2:  # The second domain stands still.
            started = time.monotonic()
            graph.replay()
            assert replayed.cpu().isnan().all()
            assert time.monotonic() - started < 12
            with pytest.raises(PeerTimeoutError):
                workspace.check()
        context.comm.barrier()
        del graph
        workspace.recover()
        sum_every_way(context, workspace, PAIRS, 9, 2880)
        context.synchronize()


@pytest.mark.gpu
def test_a_graph_holds_both_tiers_and_ends_when_a_domain_stops():
    run_ranks(_over_nccl, 4, mode="processes", device="cuda", timeout_sec=100)
