"""Inputs and timings that have broken libraries of this kind."""

import random

import pytest
import torch
from conformance import conform, play
from reference import Play, Round, assert_same_bits
from variants import PEER_MEMORY, PROTOCOLS, Interference, create, every, on

from ep_backends import MoEEpCommParams
from mnnvl_memory.local import run_ranks
from mnnvl_memory.timing import capture_graph
from moe_a2a.one_sided import _abi

BF16 = torch.bfloat16


def to_all_ranks(context, tokens):
    """Ids that send every token to every rank, given one expert per rank."""
    return torch.arange(context.world_size, dtype=torch.int32, device=context.device).repeat(
        tokens, 1
    )


@every(PROTOCOLS)
@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
def test_no_bit_pattern_is_taken_for_control(variant, device, dtype):
    halves = torch.arange(65536).to(torch.int16)
    pairs = [
        (halves, halves),
        (halves, halves * 0 - 1),
        (halves * 0 - 1, halves),
        (halves, halves * 0 - 32768),
    ]
    patterns = torch.cat([torch.stack(pair, 1) for pair in pairs]).view(128, 4096).view(dtype)

    def on_rank(context):
        params = MoEEpCommParams(2, 1, 128, patterns.shape[1], dtype)
        with create(context, variant, params) as backend:
            x = patterns.to(context.device)
            ids = torch.full((128, 1), 1 - context.rank, dtype=torch.int32, device=context.device)
            context.synchronize()
            received = backend.dispatch(x, ids).hidden_states
            arrived = received[128 * (1 - context.rank) :][:128].to("cpu", copy=True)
            context.synchronize()  # A copy that waits for the combine would hold up the peer's.
            returned = backend.combine(received)
            context.synchronize()
            return arrived, returned.cpu()

    for arrived, returned in run_ranks(on_rank, 2, device=device):
        assert_same_bits(arrived, patterns, "dispatch")
        assert torch.equal(returned.isnan(), patterns.isnan())
        numbers = (patterns + 0).nan_to_num(0, torch.inf, -torch.inf)  # The sum starts at +0.
        assert_same_bits(returned.nan_to_num(0, torch.inf, -torch.inf), numbers, "combine")


@every(PEER_MEMORY)
def test_the_sum_runs_in_rank_order_in_any_batch(variant, device):
    def on_rank(context):
        with create(context, variant, MoEEpCommParams(4, 4, 2048, 8, torch.float32)) as backend:
            sums = []
            for tokens in (1, 2048):
                ids = to_all_ranks(context, tokens).flip(1)
                value = (2.0**24, 1.0, -(2.0**24), 1.0)[context.rank]
                partials = torch.full((4 * tokens, 8), value, device=context.device)
                context.synchronize()
                backend.dispatch(partials[:tokens], ids, runtime_max_tokens_per_rank=tokens)
                sums += backend.combine(partials).cpu().unique().tolist()
                context.synchronize()
            return sums

    assert run_ranks(on_rank, 4, device=device) == [[1.0, 1.0]] * 4


@every(on("cuda", "mixed"))
@pytest.mark.parametrize("start", [2**31 - 2, 2**32 - 2, 2**44 - 2, 2**48 - 2])
def test_counters_wrap(variant, device, start):
    rounds = [Round(tokens, 256) for tokens in (40, 2, 9, 40, 4, 9, 1)]

    def on_rank(context):
        with create(context, variant, MoEEpCommParams(8, 4, 40, 256)) as backend:
            memory = backend._exchange._memory
            control = memory.region("control")[context.rank]
            for field, value in (
                (_abi.Control.finished_rounds, start),
                (_abi.Control.counted_bytes, -64),
            ):
                control[field.offset : field.offset + field.size].view(torch.int64).fill_(value)
            memory.region("counters")[context.rank].view(torch.int64).fill_(-64)
            # What the round before would have left behind.
            memory.region("flags")[context.rank].view(torch.int64).fill_((start << 20) % 2**63)
            memory.region("route_inbox")[context.rank].view(torch.int64).fill_(
                (start << 16) % 2**63
            )
            play(context, backend, rounds)

    run_ranks(on_rank, 3, device=device)


@every(on("cuda", "auto"))
@pytest.mark.parametrize("tokens", [131072, 262144])
def test_offsets_beyond_32_bits(variant, device, tokens):
    def on_rank(context):
        params = MoEEpCommParams(2, 1, tokens, 4096, torch.float16)
        with create(context, variant, params) as backend:
            x = torch.empty(tokens, 4096, dtype=torch.float16, device=context.device).normal_()
            ids = torch.full((tokens, 1), -1, dtype=torch.int32, device=context.device)
            ids[0], ids[-1] = 0, 1
            output = torch.empty_like(x)
            context.synchronize()
            backend.combine(backend.dispatch(x, ids).hidden_states, output=output)
            context.synchronize()
            assert torch.equal(output[[0, -1]], x[[0, -1]])
            assert not output[1:-1].any()

    run_ranks(on_rank, 2, device=device)


@every(on("cuda", "fence", "sentinel", "cft"))
def test_no_input_is_read_before_its_producer_ends(variant, device):
    def on_rank(context):
        interference = Interference(context.device)
        with create(context, variant, MoEEpCommParams(8, 4, 4, 512)) as backend:
            round = Play(context, backend, Round(4, 512), 0)
            for name in ("x", "ids", "weights", "y"):
                late = round.data[name]
                right = late.clone()
                context.synchronize()
                if name == "y":
                    round.dispatch()
                late.copy_(torch.zeros_like(late, device="cpu"))
                interference.copy_late(late, right, delay_us=2000)
                round.combine() if name == "y" else round.run()
                context.synchronize()
                round.verify()

    run_ranks(on_rank, 2, device=device)


@every(on("cuda", "auto"))
def test_a_bulk_copy_does_not_overtake_its_stage(variant, device):
    def on_rank(context):
        with create(context, variant, MoEEpCommParams(2, 2, 1024, 7168), num_sms=4) as backend:
            tokens = 1024 * (context.rank == 0)
            x = torch.zeros(1024, 7168, dtype=torch.int16, device=context.device).random_()
            ids, wrong = (
                to_all_ranks(context, tokens),
                torch.zeros((), dtype=torch.bool, device=context.device),
            )
            x.copy_(context.comm.allgather(x.cpu())[0])

            def compare(rows):
                wrong.logical_or_((rows != x).any())
                x.add_(1)

            def round():
                received = backend.dispatch(x[:tokens].view(BF16), ids)
                compare(received.hidden_states[:1024].view(torch.int16))
                backend.combine(backend.get_combine_input_buffer(BF16, hidden_size=8))

            compare(x)
            graph = capture_graph(context, lambda: [round() for _ in range(20)])
            for _ in range(50):
                graph.replay()
                context.synchronize()
            return wrong.item(), backend._latest.kernels[0]

    assert run_ranks(on_rank, 2, device=device)[0] == (False, "moe_a2a.fence_dispatch_bulk")


@every(on("cuda", "auto"))
@pytest.mark.alone
def test_rounds_finish_while_other_work_holds_most_sms(variant, device):
    def on_rank(context):
        interference, other = Interference(context.device), torch.cuda.Stream()
        with create(
            context, variant, MoEEpCommParams(8, 4, 64, 1024), num_sms=4, timeout_sec=1
        ) as backend:
            round = Play(context, backend, Round(64, 1024), 0)
            round.run()
            context.synchronize()
            if context.rank == 0:
                with torch.cuda.stream(other):
                    sms = torch.cuda.get_device_properties(context.device).multi_processor_count
                    interference.hold_sms(sms * 2 // 3, delay_us=1_500_000)
            context.synchronize()
            round.run()
            context.synchronize()
            assert context.rank != 0 or not other.query()
            backend.check()
            round.verify()

    run_ranks(on_rank, 2, device=device)


@every(on("cuda", "fence", "sentinel", "cft"))
def test_graphs_of_one_and_three_rounds_between_eager_ones(variant, device):
    def on_rank(context):
        with create(context, variant, MoEEpCommParams(8, 4, 9, 64)) as backend:
            plays = [Play(context, backend, Round(tokens), tokens) for tokens in (1, 9, 2, 5, 3)]
            one = capture_graph(context, plays[0].run)
            three = capture_graph(context, lambda: [each.run() for each in plays[1:4]])
            for step in (
                one.replay,
                plays[4].run,
                three.replay,
                one.replay,
                plays[4].run,
                three.replay,
            ):
                step()
            context.synchronize()
            for each in plays:
                each.verify()

    run_ranks(on_rank, 4, device=device)


@every(PROTOCOLS)
def test_the_next_dispatch_cannot_reach_received_rows_that_combine_still_needs(variant, device):
    """Rank 1's next token lands in row 1, which held a token of rank 0's own."""

    def on_rank(context):
        with create(context, variant, MoEEpCommParams(2, 1, 4, 64)) as backend:
            x = torch.full((4, 64), context.rank + 1.0, dtype=BF16, device=context.device)
            ids = torch.zeros(4, 1, dtype=torch.int32, device=context.device)
            context.synchronize()
            output = backend.combine(backend.dispatch(x, ids).hidden_states, wait=False)
            for rank in (1, 0):
                context.synchronize()
                if context.rank == rank:
                    backend.wait()
                    backend.dispatch(x[:1], ids[:1], runtime_max_tokens_per_rank=1, wait=False)
            backend.wait()
            context.synchronize()
            return output.unique().tolist()

    assert run_ranks(on_rank, 2, device=device) == [[1], [2]]


@every(PROTOCOLS)
def test_strided_misaligned_and_int64_inputs(variant, device):
    def on_rank(context):
        with create(context, variant, MoEEpCommParams(2, 2, 3, 16)) as backend:
            pool = torch.randn(200, device=context.device).to(BF16)
            ids = torch.tensor([[0, 2**32 + 1], [1, -(2**32)], [1, 0]], device=context.device)
            shares = torch.tensor([[1], [1], [2]])
            for x in (
                pool[1:49].view(3, 16),
                pool[:96].view(3, 32)[:, ::2],
                pool[:48].view(16, 3).t(),
            ):
                output = torch.empty(49, dtype=BF16, device=context.device)[1:].view(3, 16)
                partials = x.new_empty(97)[1:].view(6, 16)
                x.contiguous()
                context.synchronize()
                partials.copy_(backend.dispatch(x, ids.t().contiguous().t()).hidden_states)
                backend.combine(partials, output=output)
                context.synchronize()
                assert torch.equal(output.cpu(), x.cpu() * shares)

    if device == "cuda":
        torch.zeros(2, 3, dtype=torch.int64, device=device).t().contiguous()
    run_ranks(on_rank, 2, device=device)


@pytest.mark.quick
@every(on("cuda", "cake"))
def test_cake_uses_its_exact_kernels_only_for_its_geometry(variant, device):
    def on_rank(context):
        with create(context, variant, MoEEpCommParams(32, 8, 4, 7168)) as backend:
            used = []
            for round in (Round(4, 7168, 8), Round(4, 7168, 6), Round(4, 2048, 8)):
                play(context, backend, [round])
                used += [name.split(".")[0] for name in backend._latest.kernels]
            return used

    assert run_ranks(on_rank, 4, device=device)[0] == ["moe_a2a_cake"] * 2 + ["moe_a2a"] * 4
    conform(variant, device, 3, [Round(4, 7168, 8)])  # Not built, and compiling is forbidden.


@every(on("cuda", "mixed"))
def test_a_hundred_thousand_rounds(variant, device):
    """Graphs of random sizes and delays, replayed on fresh data. Rank r multiplies by r + 1."""
    ranks, hidden, rounds, graphs, replays = 4, 512, 250, 4, 100

    def on_rank(context):
        shared, own = random.Random(0), random.Random(1 + context.rank)
        like = {"dtype": BF16, "device": context.device}
        x, output = (torch.zeros(rounds * 64, hidden, **like) for _ in range(2))
        ids = torch.zeros(rounds * 64, 3, dtype=torch.int32, device=context.device)
        weights = torch.zeros(rounds * 64, 3, **like)
        factors = torch.arange(1, ranks + 1, device=context.device)
        wrong, protocols = 0, set()

        def experts(rows, row_weights, target):
            return torch.mul(rows, row_weights[:, 2:], out=target).mul_(context.rank + 1)

        def run_rounds():
            end = 0
            for _ in range(rounds):
                most = shared.choice([1, 2, 5, 16, 17, 64])
                taken = slice(end, end := end + own.choice([0, most, own.randint(0, most)]))
                delays = [own.random() < 0.1 and own.randint(1, 40_000) for _ in range(2)]
                delays[0] and torch.cuda._sleep(delays[0])
                got = backend.dispatch(
                    x[taken], ids[taken], weights[taken], runtime_max_tokens_per_rank=most
                )
                delays[1] and torch.cuda._sleep(delays[1])
                in_place = backend.get_combine_input_buffer(BF16)
                target = own.choice([in_place, got.hidden_states, torch.empty_like(in_place)])
                backend.combine(
                    experts(got.hidden_states, got.topk_weights, target), output=output[taken]
                )
                protocols.add(backend.last_protocols)
            used[:] = [end]

        with create(context, variant, MoEEpCommParams(2 * ranks, 3, 64, hidden)) as backend:
            for _ in range(graphs):
                used = []
                graph = capture_graph(context, run_rounds)
                for _ in range(replays):
                    x.random_(-8, 9), ids.random_(-1, 2 * ranks), weights.random_(1, 3)
                    context.synchronize()
                    graph.replay()
                    context.synchronize()
                    reached = (ids[:, :, None] // 2 + 1 == factors).any(1)
                    expected = x * weights[:, 2:] * (reached * factors).sum(1, keepdim=True)
                    wrong += int((output != expected)[: used[0]].sum())
            backend.check()
            return wrong, len(protocols), sum(backend.counters().combines.values())

    assert run_ranks(on_rank, ranks, device=device) == [(0, 4, 100_000)] * ranks
