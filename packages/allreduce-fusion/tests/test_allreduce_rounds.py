"""Sequences of rounds: buffer reuse, special values, invariance, late and lost peers."""

import ctypes
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from allreduce_support import (
    BF16,
    WAYS,
    Sum,
    create,
    on_ranks,
    ordered_sum,
    randn,
    run_sums,
    same_bits,
    special_values,
)

from allreduce_fusion import (
    AllGatherDualNormWorkspace,
    allreduce_fusion,
    trtllm_mnnvl_fused_allreduce_add_rmsnorm,
)
from allreduce_fusion._channels import choose, host, kernel
from allreduce_fusion._cli.reference import require_close
from allreduce_fusion._round.abi import DTYPES, Transport
from mnnvl_memory import PeerMismatchError, PeerTimeoutError
from mnnvl_memory.kernels import KernelLibrary, LoadedKernels
from mnnvl_memory.local import run_ranks
from mnnvl_memory.timing import capture_graph

LATE_PRODUCER = KernelLibrary("late_producer", [Path(__file__).with_name("late_producer.cu")])


@pytest.mark.parametrize("way", WAYS)
def test_changing_rounds_with_each_rank_late_in_turn(way):
    def rank(context, options):
        # Two ranks, so that the order of an in-switch sum cannot matter.
        with create(context, 128, 1024, torch.float32, **options) as workspace:
            assert workspace.backend == options["backend"]
            shapes = [(tokens, hidden) for hidden in (1024, 72) for tokens in (1, 128, 0, 7, 128)]
            sums = [Sum(context, i, *shapes[i % 10], DTYPES[i % 3]) for i in range(40)]
            context.synchronize()
            for i, it in enumerate(sums):
                if i % 3 == context.rank:
                    time.sleep(0.002)
                it.run(workspace, use_oneshot=i % 4 < 1 or i % 7 == 0, launch_with_pdl=i % 5 > 0)
            context.synchronize()
            for it in sums:
                it.verify()

    on_ranks(way, 2 if way == "in_switch" else 3, rank)


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "tokens"), [(2, 128), (4, 32)])
def test_a_pipelined_one_shot_ends_after_a_long_wait_for_headers(ranks, tokens):
    """The lanes that wait for headers must not fall behind the rest of their warp."""

    def rank(context):
        total, gamma = Sum(context, 0, tokens, 7168), randn(1, 7168).to(context.device)
        norm = {"residual_in": torch.zeros_like(total.input), "residual_out": total.output}
        norm.update(rms_gamma=gamma, norm_out=torch.empty_like(total.input))
        with create(context, tokens, 7168) as workspace:

            def rounds():
                for _ in range(4):
                    allreduce_fusion(total.input, workspace, 1, True, use_oneshot=True, **norm)

            graph = capture_graph(context, rounds)
            for turn in range(40):
                time.sleep(turn // ranks * 1e-4 * (turn % ranks == context.rank))
                graph.replay()
                context.synchronize()
            workspace.check()
        total.verify()

    run_ranks(rank, ranks, device="cuda", timeout_sec=20)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("first_round", [2**31 - 2, 2**32 - 2, 2**39 - 2, -2])
def test_round_numbers_wrap(way, first_round):
    def rank(context, options):
        with create(context, 4, 2048, **options) as workspace:
            for one_shot in (False, True):
                sums = [Sum(context, i, 1 + i % 4, 2048) for i in range(6)]
                run_sums(context, workspace, sums, use_oneshot=one_shot)
                workspace.recover()

    with mock.patch.object(host if way == "cpu" else kernel, "FIRST_ROUND", first_round):
        on_ranks(way, 2, rank)


def test_two_workspaces_interleave(device):
    def rank(context):
        with create(context, 8, 256) as first, create(context, 8, 256) as second:
            sums = [Sum(context, i, 1 + i % 8, 256) for i in range(12)]
            context.synchronize()
            for i, it in enumerate(sums):
                it.run(first if i % 3 else second)
            context.synchronize()
            for it in sums:
                it.verify()

    run_ranks(rank, 2, device=device)


@pytest.mark.gpu
@pytest.mark.parametrize("capture_between", [False, True])
def test_a_round_on_another_stream_waits_for_the_last(capture_between):
    def rank(context):
        with create(context, 4, 256) as workspace:
            first, other_stream = Sum(context, 0, 4, 256), torch.cuda.Stream()
            second = torch.zeros_like(first.output)
            context.synchronize()
            torch.cuda._sleep(500_000_000)
            first.run(workspace)
            if capture_between:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.stream(torch.cuda.Stream()):
                    graph.capture_begin(capture_error_mode="relaxed")
                    first.run(workspace)
                    graph.capture_end()
            with torch.cuda.stream(other_stream):
                allreduce_fusion(first.output, workspace, 0, output=second)
            other_stream.synchronize()
            assert same_bits(second, first.parts[0])

    run_ranks(rank, 1, device="cuda")


@pytest.mark.gpu
def test_graphs_replay_between_eager_rounds_and_over_a_checkpoint():
    def rank(context):
        with create(context, 40, 2048) as workspace:
            sums = [Sum(context, i, tokens, 2048) for i, tokens in enumerate((1, 40, 2, 9, 3))]
            one = capture_graph(context, lambda: sums[0].run(workspace))
            three = capture_graph(
                context, lambda: [it.run(workspace, use_oneshot=False) for it in sums[1:4]]
            )
            for turn in range(4):
                for it in sums:
                    it.parts = randn(turn + 9, *it.parts.shape)
                    it.input.copy_(it.parts[context.rank])
                if turn == 2:
                    workspace.checkpoint_prepare()
                    workspace.checkpoint_restore(context.comm)
                context.synchronize()
                one.replay()
                sums[4].run(workspace)
                three.replay()
                context.synchronize()
                for it in sums:
                    it.verify()

    run_ranks(rank, 4, device="cuda")


def copy_late(producer, source, target):
    args = (ctypes.c_int64 * 3)(source.data_ptr(), target.data_ptr(), source.nbytes // 4)
    producer.launch("copy_late", args, 1, 256)


@pytest.mark.gpu
def test_inputs_of_a_late_producer_are_awaited():
    def rank(context):
        sizes = [2 * 2048 * 2, 2 * 2048 * 2, 2048 * 2, 4]
        producer = LoadedKernels(LATE_PRODUCER, context.device)
        parts = [randn(context.rank, 4096), randn(8, 4096), randn(9, 2048), torch.tensor([0.01])]
        fresh = torch.cat([part.view(torch.uint8) for part in parts]).cuda()
        stale, live = torch.zeros_like(fresh), torch.zeros_like(fresh)
        x, residual, gamma, scale = live.split(sizes)
        ways = [(pdl, one_shot) for pdl in (False, True, True) for one_shot in (False, True)]
        results = torch.zeros(len(ways), 2, 2048, dtype=torch.uint8).cuda()
        with create(context, 2, 2048) as workspace:
            copy_late(producer, stale, live)
            context.synchronize()
            for (pdl, one_shot), result in zip(ways, results, strict=True):
                copy_late(producer, stale, live)
                copy_late(producer, fresh, live)
                allreduce_fusion(
                    x.view(BF16).view(2, 2048),
                    workspace,
                    2,
                    launch_with_pdl=pdl,
                    use_oneshot=one_shot,
                    quant_out=result,
                    residual_in=residual.view(BF16),
                    rms_gamma=gamma.view(BF16),
                    scale_factor=scale.view(torch.float32),
                )
            context.synchronize()
        results = results.cpu()
        assert results[0].count_nonzero() > 4000
        assert all(torch.equal(result, results[0]) for result in results)

    run_ranks(rank, 2, device="cuda")


@pytest.mark.parametrize("way", WAYS[1:3])
def test_a_thousand_chained_rounds_in_place_give_equal_bits_with_and_without_pdl(way):
    def rank(context, options):
        start = [randn(context.rank, 300, 7168), randn(9, 300, 7168)]
        gamma, results = randn(context.rank + 10, 7168).cuda(), []
        x, residual = (it.cuda() for it in start)
        with create(context, 300, 7168, force_oneshot_support=True, **options) as workspace:

            def rounds(eager_start):
                for i in range(101):
                    tokens = (1, 300, 7, 2, 33, 0, 16)[i % 7]
                    allreduce_fusion(
                        x[:tokens],
                        workspace,
                        1,
                        launch_with_pdl=eager_start,
                        trigger_completion_at_end=i % 2 == 0,
                        use_oneshot=eager_start and i % 3 == 0,
                        norm_out=x[:tokens],
                        residual_in=residual[:tokens],
                        residual_out=residual[:tokens],
                        rms_gamma=gamma,
                    )

            for pdl in (False, True):
                x.copy_(start[0]), residual.copy_(start[1])
                graph = capture_graph(context, lambda pdl=pdl: rounds(pdl))
                for _ in range(10):
                    graph.replay()
                    context.comm.barrier()
                context.synchronize()
                results.append(residual.cpu())
            workspace.check()
        assert results[0].isfinite().all()
        assert same_bits(*results)
        return results[0]

    first, *others = on_ranks(way, 8, rank)
    assert all(same_bits(first, other) for other in others)


@pytest.mark.parametrize("way", WAYS)
def test_no_value_looks_like_an_empty_slot(way):
    def rank(context, options):
        with create(context, 192, 2048, **options) as workspace:
            for dtype in DTYPES:
                values = special_values(dtype)
                negative_zero = torch.full_like(values, -0.0)
                for one_shot in (True, False):
                    sums = []
                    for other in (negative_zero, -values, values):
                        it = Sum(context, 0, *values.shape, dtype)
                        it.parts = torch.stack([values, other])
                        it.input.copy_(it.parts[context.rank])
                        sums.append(it)
                    run_sums(context, workspace, sums, use_oneshot=one_shot)

    on_ranks(way, 2, rank)


def test_all_gather_passes_every_value_and_drops_the_sign_of_zero(device):
    values = special_values(BF16)

    def rank(context):
        options = {"comm_backend": context.comm, "device": context.device, "timeout_sec": 20}
        with AllGatherDualNormWorkspace(2, context.rank, 192, 4096, **options) as workspace:
            shard = values.to(context.device)
            torch.empty(192, 4096, dtype=BF16, device=context.device)  # Cached for the output.
            context.synchronize()
            gathered = workspace.all_gather(shard)
            context.synchronize()
            assert same_bits(gathered, ordered_sum([values.repeat(1, 2)]))

    run_ranks(rank, 2, device=device)


@pytest.mark.parametrize("way", WAYS[:3])
def test_a_token_has_the_same_bits_in_any_batch_on_any_rank_by_any_transport(way):
    hidden, batches = (256, (1, 300)) if way == "cpu" else (2880, (1, 5, 30, 2048))

    def rank(context, options):
        x, residual = randn(context.rank, batches[-1], hidden), randn(7, batches[-1], hidden)
        x[-1, :8], residual[-1, :8] = (2**24, 1, -(2**24), 1)[context.rank], 0
        x[-2, 5] = torch.nan  # It must stay in its row.
        x, residual, gamma = (it.to(context.device) for it in (x, residual, randn(8, hidden)))
        ways = [(tokens, strategy) for tokens in batches for strategy in (0, 1)]
        outputs = [x.new_empty(2, tokens, hidden) for tokens, _ in ways]
        with create(context, len(x), hidden, force_oneshot_support=True, **options) as workspace:
            spy = workspace._life.rounds.run = mock.Mock(wraps=workspace._life.rounds.run)
            context.synchronize()
            for (tokens, strategy), (normed, added) in zip(ways, outputs, strict=True):
                inputs = x[-tokens:], residual[-tokens:], gamma
                trtllm_mnnvl_fused_allreduce_add_rmsnorm(
                    *inputs, workspace, 1e-6, normed, added, strategy=strategy
                )
            context.synchronize()
        ran = [call.args[0].transport for call in spy.call_args_list]
        assert ran == [Transport.ONE_SHOT, Transport.TWO_SHOT] * len(batches)
        assert outputs[-1][0].cpu().isnan().any(1).nonzero().tolist() == [[len(x) - 2]]
        return [output.cpu()[:, -1] for output in outputs]

    first, *others = (row for rows in on_ranks(way, 4, rank) for row in rows)
    assert first[1, :8].tolist() == [1] * 8  # ((2^24 + 1) - 2^24) + 1 in FP32
    assert first.isfinite().all()
    assert all(same_bits(first, other) for other in others)


@pytest.mark.parametrize(
    "aliases",
    [
        {"norm_out": "input", "residual_out": "residual_in"},
        {"norm_out": "residual_in", "residual_out": "input"},
    ],
)
def test_outputs_may_be_inputs(device, aliases):
    def rank(context):
        with create(context, 70, 2048) as workspace:
            for tokens, one_shot in [(1, True), (1, False), (70, True), (70, False)]:
                parts, residual = randn(tokens, 2, tokens, 2048), randn(5, tokens, 2048)
                inputs = {"input": parts[context.rank], "residual_in": residual}
                inputs["rms_gamma"] = torch.ones(2048)
                inputs = {name: it.to(context.device, copy=True) for name, it in inputs.items()}
                outputs = {name: inputs[source] for name, source in aliases.items()}
                context.synchronize()
                allreduce_fusion(
                    workspace=workspace, pattern=1, use_oneshot=one_shot, **inputs, **outputs
                )
                context.synchronize()
                added = ordered_sum(parts) + residual
                assert same_bits(outputs["residual_out"], added)
                exact = torch.rms_norm(added.double(), [2048], eps=1e-6)
                require_close("norm_out", outputs["norm_out"].cpu(), exact)

    run_ranks(rank, 2, device=device)


@pytest.mark.parametrize("way", WAYS)
def test_a_lost_peer_is_named_the_fault_sticks_and_recovery_works(way):
    def rank(context, options):
        with create(context, 40, 2048, timeout_sec=0.2, **options) as workspace:
            workspace.recover()  # Multicast's trial rounds are counted too.
            for one_shot, tokens in [(True, 1), (False, 40)]:
                lost = [Sum(context, i, tokens, 2048) for i in range(2)]
                gamma = torch.ones(2048).to(context.device)
                norm = {
                    "residual_in": lost[1].input,
                    "rms_gamma": gamma,
                    "norm_out": lost[1].output,
                }

                def two_rounds(lost=lost, norm=norm, one_shot=one_shot):
                    lost[0].run(workspace, use_oneshot=one_shot)
                    allreduce_fusion(lost[1].input, workspace, 1, use_oneshot=one_shot, **norm)

                def run_and_check(run):
                    run()
                    if way != "cpu":
                        torch.cuda.current_stream().synchronize()
                    workspace.check()

                run = two_rounds if way == "cpu" else capture_graph(context, two_rounds).replay
                if context.rank != 1:
                    with pytest.raises(PeerTimeoutError) as caught:
                        run_and_check(run)
                    assert (caught.value.peer, caught.value.round) == (1, 1)
                    with pytest.raises(PeerTimeoutError):
                        lost[0].run(workspace)
                    assert way == "cpu" or all(it.output.cpu().isnan().all() for it in lost)
                workspace.recover()
            workspace._life.rounds.monitor.timeout_sec = 60  # CPU ranks on a busy machine.
            run_sums(context, workspace, [Sum(context, 3, 5, 2048)])

    on_ranks(way, 3, rank)


def test_a_peer_that_comes_after_the_timeout_fails_too_and_all_recover(device):
    def rank(context):
        with create(context, 4, 256, timeout_sec=1) as workspace:
            sums = [Sum(context, seed, 4, 256) for seed in range(3)]

            def run_and_check():
                # The late rank may finish a round with what its peer had sent, but not two.
                for it in sums[:2]:
                    it.run(workspace)
                it.output.cpu()
                workspace.check()

            for turn in range(2):
                context.synchronize()
                if context.rank == turn:
                    with pytest.raises(PeerTimeoutError, match=f"rank {1 - turn} "):
                        run_and_check()
            workspace.recover()
            run_sums(context, workspace, sums[2:])

    run_ranks(rank, 2, device=device)


def test_a_late_peer_is_awaited(device):
    def rank(context):
        with create(context, 4, 256) as workspace:
            it = Sum(context, 0, 4, 256)
            context.synchronize()
            time.sleep(0.5 * context.rank)
            it.run(workspace, use_oneshot=False)
            context.synchronize()
            it.verify()

    run_ranks(rank, 2, device=device)


@pytest.mark.parametrize(
    "calls",
    [
        [(3, 64, BF16, None), (5, 64, BF16, None)],
        [(0, 64, BF16, None), (1, 64, BF16, None)],
        [(4, 64, BF16, False), (2, 128, BF16, False)],
        [(4, 64, BF16, None), (4, 64, torch.float16, None)],
        [(4, 64, BF16, True), (4, 64, BF16, False)],
    ],
)
def test_ranks_that_disagree_on_a_round_all_find_out(device, calls):
    def rank(context):
        *shape, one_shot = calls[context.rank]
        with create(context, 8, 128) as workspace:
            it = Sum(context, 0, *shape)
            with pytest.raises(PeerMismatchError, match=f"rank {1 - context.rank} disagrees"):
                run_sums(context, workspace, [it], use_oneshot=one_shot)
            workspace.recover()
            run_sums(context, workspace, [Sum(context, i, 8, 128) for i in range(3)])

    run_ranks(rank, 2, device=device)


@pytest.mark.gpu
def test_a_grid_need_not_be_resident_at_once():
    def rank(context):
        with create(context, 200, 7168, force_oneshot_support=True) as workspace:
            sums = [Sum(context, tokens, tokens, 7168) for tokens in (200, 20)]
            for one_shot in (False, True):
                run_sums(context, workspace, sums, use_oneshot=one_shot)

    # As if other work held most of the SMs that were counted at creation.
    with mock.patch.object(choose, "available_sms", return_value=160):
        run_ranks(rank, 4, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [131072, 262144 + 8])
def test_offsets_beyond_32_bits(tokens):
    def rank(context):
        x = torch.empty(tokens, 4096, dtype=torch.float16, device="cuda")
        with create(context, tokens, 4096, torch.float16) as workspace:
            for one_shot in (True, False):
                ends = randn(int(one_shot), 2, 2, 4096, dtype=torch.float16)
                x.fill_(context.rank + 1)
                x[0], x[-1] = ends[context.rank].cuda()
                context.synchronize()
                allreduce_fusion(x, workspace, 0, output=x, use_oneshot=one_shot)
                context.synchronize()
                assert same_bits(torch.stack([x[0], x[-1]]), ordered_sum(ends))
                assert [float(it) for it in x[1:-1].aminmax()] == [3, 3]

    run_ranks(rank, 2, device="cuda")
    torch.cuda.empty_cache()
