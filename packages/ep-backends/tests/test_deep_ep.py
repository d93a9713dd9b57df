"""DeepEP's interface, against what one process works out from every rank's inputs."""

import itertools
import time

import pytest
import torch
from deep_ep_support import (
    BF16,
    MOST,
    Batch,
    check_tokens,
    experts_for,
    low_latency_buffer,
    normal_dispatch,
    on_ranks,
)
from reference import assert_same_bits, block_fp8
from variants import TIMEOUT_SEC

from ep_backends.deep_ep import Buffer, Config, ElasticBuffer
from mnnvl_memory import PeerMismatchError, formats
from mnnvl_memory.local import RankContext, run_ranks
from mnnvl_memory.timing import capture_graph
from moe_a2a.one_sided._routed import by_expert_cuda

RANKS = pytest.mark.parametrize("ranks", [2, 4, pytest.param(8, marks=pytest.mark.slow)])


@pytest.fixture(autouse=True)
def _bounded(monkeypatch):
    monkeypatch.setenv("MNNVL_TIMEOUT_SEC", str(TIMEOUT_SEC))


@pytest.fixture
def ranks():
    """`test_deep_ep_domains.py` runs these tests with other numbers."""
    return 4


def read_tiles(scales, rows):
    """`[32, 4, row tiles, 4, column tiles, experts]`, by its definition."""
    return lambda expert, columns: (
        scales[..., expert].view(torch.uint8).cpu().permute(2, 1, 0, 4, 3)
    ).reshape(-(-rows // 128) * 128, -1)[:, :columns]


FP8 = [
    ({}, block_fp8),
    ({"round_scale": True}, lambda x: block_fp8(x, rounds=True)),
    ({"round_scale": True, "use_ue8m0": True}, lambda x: block_fp8(x, rounds=True, packs=True)),
]


@RANKS
def test_low_latency_rounds_in_every_format(device, ranks):
    def check(context, buffer, batch, options, quantize):
        outputs, rows = batch.expert_outputs(), context.world_size * MOST
        seen = torch.ones(batch.each, dtype=torch.int32, device=context.device)
        context.synchronize()
        got, counts, handle, _, hook = batch.dispatch(
            buffer, cumulative_local_expert_recv_stats=seen, **options
        )
        combined, event, _ = batch.combine(buffer, outputs, handle, async_finish=True)
        event.current_stream_wait()
        context.synchronize()
        if "use_nvfp4" in options:
            batch.check_received(
                got[0].permute(2, 0, 1), counts, quantize, read_tiles(got[1], rows)
            )
        elif quantize is not None:
            assert got[1].stride()[1:] == (1, rows) or got[1].shape[2] == 1
            batch.check_received(got[0], counts, quantize, lambda it, _: got[1][it].cpu())
        else:
            batch.check_received(got, counts)
        assert hook is None
        batch.check_handle(handle)
        assert torch.equal(seen.cpu(), counts.cpu() + 1)
        assert_same_bits(combined.cpu(), batch.combined(), "sum")

    def on_rank(context):
        buffer = low_latency_buffer(context, 2880)
        scale = torch.full(
            (experts_for(context) // context.world_size,), 3.5, device=context.device
        )
        formats_ = [({}, None), *(({"use_fp8": True, **it}, how) for it, how in FP8)]
        nvfp4 = {"use_nvfp4": True, "x_global_scale": scale}
        formats_.append((nvfp4, lambda x: formats.quantize_nvfp4(x, 3.5)))
        for seed, (options, quantize) in enumerate(formats_):
            for hidden, top_k in ((2880, 32), (512, 3)):
                check(context, buffer, Batch(context, seed, hidden, top_k), options, quantize)
        check(context, buffer, Batch(context, 9, 45, 1), {}, None)
        buffer.destroy()

    on_ranks(on_rank, ranks, device)


@RANKS
@pytest.mark.parametrize("shrinks", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_two_micro_batches_interleave_eagerly_and_in_a_graph(device, ranks, shrinks):
    def on_rank(context):
        buffer = low_latency_buffer(context, enable_shrink=shrinks)
        batches = [Batch(context, seed) for seed in range(2)]
        outputs = [it.expert_outputs() for it in batches]
        sums, kept = [torch.empty_like(it.x) for it in batches], []

        def two_layers():
            for _ in range(2):
                kept[:] = [
                    it.dispatch(buffer, use_fp8=True, return_recv_hook=True) for it in batches
                ]
                hooks = []
                for batch, (_, _, handle, _, hook), y, out in zip(
                    batches, kept, outputs, sums, strict=True
                ):
                    hook()
                    buffer.get_next_low_latency_combine_buffer(handle).copy_(y)
                    options = {"zero_copy": True, "return_recv_hook": True, "out": out}
                    hooks.append(batch.combine(buffer, y[:0], handle, **options)[2])
                for hook in hooks:
                    hook()

        launches = [two_layers]
        for seed in (2, 4, 6):
            for index, batch in enumerate(batches):
                batch.redraw(seed + index)
                outputs[index].copy_(batch.expert_outputs())
            if seed == 4 and device == "cuda":
                launches.append(capture_graph(context, two_layers).replay)
            context.synchronize()
            launches[-1]()
            context.synchronize()
            for batch, ((rows, scales), counts, *_), out in zip(batches, kept, sums, strict=True):
                batch.check_received(rows, counts, block_fp8, lambda it, _, s=scales: s[it].cpu())
                assert_same_bits(out.cpu(), batch.combined(), "sum")
        buffer.destroy()

    on_ranks(on_rank, ranks, device)


def test_a_handle_outlives_its_round(device, ranks):
    """DeepEP's own benchmarks dispatch without combining, and combine one handle many times."""

    def on_rank(context):
        buffer, batches = low_latency_buffer(context), [Batch(context, seed) for seed in range(3)]
        outputs = [it.expert_outputs() for it in batches]
        context.synchronize()
        handles = [it.dispatch(buffer, return_recv_hook=True)[2] for it in batches]
        sums = [batches[it].combine(buffer, outputs[it], handles[it])[0] for it in (0, 2, 1, 0)]
        context.synchronize()
        for index, combined in zip((0, 2, 1, 0), sums, strict=True):
            assert_same_bits(combined.cpu(), batches[index].combined(), "sum")

    on_ranks(on_rank, ranks, device)


def test_rows_that_are_nvfp4_already_bring_a_scale_for_each_token(device, ranks):
    def quantize(x):
        return formats.quantize_nvfp4(x, 2.0)

    def on_rank(context):
        buffer, batch = low_latency_buffer(context), Batch(context, 0)
        values, scales = (it.to(context.device) for it in quantize(batch.x.cpu()))
        own_scales, outputs = batch.x[:, 0].float().contiguous(), batch.expert_outputs()
        context.synchronize()
        options = {"per_token_scale": own_scales, "swizzle_scales": True, "return_recv_hook": True}
        got, counts, handle, _, hook = buffer.low_latency_dispatch_fp4(
            values, scales, batch.ids, MOST, batch.experts, **options
        )
        hook()
        combined = batch.combine(buffer, outputs, handle)[0]
        context.synchronize()
        batch.check_received(got[0], counts, quantize, read_tiles(got[1], got[0].shape[1]))
        for by_row, expert in zip(got[2].cpu(), batch.local, strict=True):
            expected = batch.sent_to([expert])[:, 0].float()
            assert torch.equal(by_row[: len(expected)], expected)
        assert_same_bits(combined.cpu(), batch.combined(), "sum")

    on_ranks(on_rank, ranks, device)


@pytest.mark.parametrize("phase", ["dispatch", pytest.param("combine", marks=pytest.mark.slow)])
def test_a_late_rank_is_masked_and_can_return(device, phase, monkeypatch, caplog):
    monkeypatch.setenv("MNNVL_TIMEOUT_SEC", "2")

    def on_rank(context):
        buffer, rank = low_latency_buffer(context, enable_shrink=True), context.rank
        mask = torch.empty(context.world_size, dtype=torch.int32, device=context.device)

        def round(seed, summed, received=None, late_in=None):
            batch = Batch(context, seed, active=received or summed)
            outputs = batch.expert_outputs()
            context.synchronize()
            time.sleep(1.5 * (rank == 2 and late_in == "dispatch"))
            rows, counts, handle, *_ = batch.dispatch(buffer)
            time.sleep(1.5 * (rank == 2 and late_in == "combine"))
            combined = batch.combine(buffer, outputs, handle)[0]
            buffer.low_latency_query_mask_buffer(mask)
            context.synchronize()
            batch.check_received(rows, counts)
            batch.active = summed
            assert_same_bits(combined.cpu(), batch.combined(), "sum")
            assert [it for it, masked in enumerate(mask.tolist()) if not masked] == list(summed)

        everyone = range(context.world_size)
        rest = [2] if rank == 2 else [it for it in everyone if it != 2]
        round(0, everyone)
        round(1, rest, everyone if phase == "combine" else None, phase)
        round(2, rest)
        buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).zero_()
        time.sleep(0.1 * rank)
        buffer.low_latency_clean_mask_buffer()
        round(3, everyone)
        for masks, active in ((True, rest), (False, everyone)):
            for other in set(everyone) - set(rest):
                buffer.low_latency_update_mask_buffer(other, masks)
            round(4, active)

    on_ranks(on_rank, 4, device)
    assert (
        f"rank 0 has lost rank 2 in the roll call phase of round {3 + (phase == 'combine')}"
        in caplog.text
    )


@RANKS
@pytest.mark.parametrize(
    ("budget", "hidden", "most"), [(0, 2048, 100), (1 << 26, 200, 50), (1 << 26, 45, 40)]
)
def test_normal_rounds(device, ranks, budget, hidden, most):
    """The smallest inbox is passed many times over, and two of the widths need padding."""

    def on_rank(context):
        buffer = Buffer(context.comm, budget, device=context.device)
        batches = [Batch(context, seed, hidden, 6, most) for seed in range(2)]
        quantized = [tuple(it.to(context.device) for it in block_fp8(b.x.cpu())) for b in batches]
        outputs = [it.partials() for it in batches]
        options, layouts, firsts, seconds = {"config": Config(4), "async_finish": True}, [], [], []
        context.synchronize()
        for batch in batches:
            *layout, event = buffer.get_dispatch_layout(
                batch.ids, batch.experts, Buffer.capture(), True
            )
            per_rank, per_domain, per_expert, goes_to = layout
            given = None, per_rank, per_domain, goes_to, per_expert, batch.ids, batch.weights, 8
            firsts.append(buffer.dispatch(batch.x, *given, previous_event=event, **options))
            firsts[-1][-1].current_stream_wait()
            layouts.append(layout)
        for batch, first, x, y in zip(batches, firsts, quantized, outputs, strict=True):
            again = buffer.dispatch(x, first[4], config=Config(16))
            *sums, event = buffer.combine(y, first[4], first[2], (batch.x, batch.x), **options)
            with event:
                seconds.append((again, sums))
        context.synchronize()
        for batch, layout, first, second in zip(batches, layouts, firsts, seconds, strict=True):
            (rows, ids, weights, counts, handle, _), (again, (combined, summed)) = first, second
            check_layout(batch, layout, handle)
            check_tokens(batch, rows, ids, weights)
            assert counts == [-(-len(batch.sent_to([it])) // 8) * 8 for it in batch.local]
            assert again[1:5] == (None,) * 4
            for got, expected in zip(again[0], block_fp8(rows.cpu()), strict=True):
                assert_same_bits(got.cpu(), expected, "with a cached handle")
            assert_same_bits(combined.cpu(), batch.combined(False, 2 * batch.x.cpu()), "sum")
            assert torch.equal(summed.cpu(), batch.weights.cpu() * (batch.ids.cpu() >= 0))
        buffer.destroy()

    on_ranks(on_rank, ranks, device)


def check_layout(batch, layout, handle):
    per_rank, per_domain, per_expert, goes_to = (it if it is None else it.cpu() for it in layout)
    goes = [
        (it[1][..., None] // batch.each == torch.arange(batch.ranks)).any(1) for it in batch.all
    ]
    own, ids = goes[batch.rank], batch.ids.cpu()
    assert torch.equal(goes_to, own)
    assert per_rank.tolist() == own.sum(0).tolist()
    assert per_expert.tolist() == ids[ids >= 0].bincount(minlength=batch.experts).tolist()
    ends = torch.stack([it.sum(0) for it in goes]).cumsum(0)
    if len(batch.domains) > 1:
        assert per_domain.tolist() == [own[:, it].any(1).sum() for it in batch.domains]
        assert (len(handle), handle[-4].tolist()) == (10, ends[:, batch.rank].tolist())
        return
    prefix_matrix, _, _, tokens, in_rank, heads = (it.cpu() for it in handle)
    assert (per_domain, prefix_matrix.tolist()) == (None, ends.tolist())
    assert tokens.tolist() == torch.cat([it[:, batch.rank].nonzero()[:, 0] for it in goes]).tolist()
    assert torch.equal(in_rank, own)
    assert heads.tolist() == torch.where(own, own.cumsum(0) - 1, -1).tolist()


@pytest.mark.parametrize("syncs", [False, True])
@pytest.mark.parametrize(("top_k", "is_hybrid"), [(4, True), (11, False)])
def test_the_elastic_buffer(device, syncs, top_k, ranks, is_hybrid):
    def on_rank(context):
        size = ElasticBuffer.get_buffer_size_hint(context.comm, MOST, 256)
        buffer = ElasticBuffer(
            context.comm, size, 0, MOST, allow_hybrid_mode=is_hybrid, device=context.device
        )
        batch = Batch(context, 0, top_k=top_k)
        batch.is_by_place = is_hybrid
        options = {"num_experts": batch.experts, "do_cpu_sync": syncs, "expert_alignment": 8}
        quantized = tuple(it.to(context.device) for it in block_fp8(batch.x.cpu()))
        seen = torch.ones(batch.each, dtype=torch.int32, device=context.device)
        count, partials = len(batch.sent_to(batch.local)), batch.partials().cpu()
        outputs = torch.full((count if syncs else batch.ranks * MOST, 256), torch.nan, dtype=BF16)
        outputs[:count] = partials
        outputs, ids_given = outputs.to(context.device), batch.ids.clone()
        ids_given.fill_(-1).copy_(batch.ids)
        context.synchronize()
        rows, ids, weights, handle, _ = buffer.dispatch(
            batch.x, ids_given, batch.weights, seen, **options
        )
        ids_given.fill_(-1)
        again, ids_again, _, same, _ = buffer.dispatch(
            batch.x, None, None, seen, handle=handle, num_sms=3
        )
        expands = {"do_expand": True, "use_tma_aligned_col_major_sf": True}
        first = buffer.dispatch(quantized, batch.ids, batch.weights, **options, **expands)
        expanded = first[3]
        *second, event = buffer.dispatch(
            quantized,
            None,
            batch.weights,
            handle=expanded,
            async_with_compute_stream=True,
            **expands,
        )
        event.current_stream_wait()
        sums = [buffer.combine(outputs, handle, weights)[:2] for _ in range(2)]
        buffer.barrier()
        context.synchronize()
        assert same is handle
        assert len(rows) == len(outputs) == handle.num_recv_tokens
        ends = handle.psum_num_recv_tokens_per_scaleup_rank.tolist()
        assert (len(ends), ends[-1]) == (buffer.num_scaleup_ranks, count)
        check_tokens(batch, rows[:count], ids[:count], weights[:count])
        check_tokens(batch, again[:count], ids_again[:count], weights[:count])
        assert (ids.cpu()[count:] == -1).all()
        picks = [len(batch.sent_to([it])) for it in batch.local]
        aligned = [-(-it // 8) * 8 for it in picks]
        assert seen.tolist() == [2 * it + 1 for it in picks]
        assert handle.num_recv_tokens_per_expert_list == (aligned if syncs else [])
        assert handle.psum_num_recv_tokens_per_expert.tolist() == [*itertools.accumulate(aligned)]
        origins = expanded.recv_src_metadata.cpu()[:count]
        for row, number in zip(rows.cpu(), origins[:, 0].tolist(), strict=False):
            assert torch.equal(row, batch.all[number // MOST][0][number % MOST])
        assert torch.equal(origins[:, 2:] >= 0, ids.cpu()[:count] >= 0)

        for got, no_ids, by_row, *_ in (first, second):
            assert no_ids is None
            assert got[1].stride(0) == 1
            outputs = check_expanded(batch, got, by_row.cpu(), expanded).to(context.device)
        context.synchronize()
        sums.append(buffer.combine(outputs, expanded, first[2])[:2])
        context.synchronize()
        for combined, summed in sums:
            assert_same_bits(combined.cpu(), batch.combined(False), "sum")
            assert torch.equal(summed.cpu(), batch.weights.cpu() * (batch.ids.cpu() >= 0))
        places = handle.dst_buffer_slot_idx.cpu()
        owners = batch.ids.cpu() // batch.each
        assert places[(owners == 0) & (places >= 0)].tolist() == [
            *range((owners == 0).any(1).sum())
        ]
        buffer.destroy()

    on_ranks(on_rank, ranks, device)


def check_expanded(batch, got, weights, handle):
    """Returns the experts' outputs, with NaN in the padding."""
    outputs, start = torch.full(got[0].shape, torch.nan, dtype=BF16), 0
    got = [it.cpu() for it in got]
    for expert, end in zip(
        batch.local, handle.psum_num_recv_tokens_per_expert.tolist(), strict=True
    ):
        sent, its_ids, its_weights = (batch.sent_to([expert], it) for it in range(3))
        following = -(-end // 8) * 8
        for part, expected in zip(got, block_fp8(sent), strict=True):
            assert_same_bits(part[start:end], expected, "expanded")
            assert not part[end:following].float().any()
        assert torch.equal(weights[start:end], its_weights[its_ids == expert])
        assert not weights[end:following].any()
        outputs[start:end], start = sent * (expert + 1), following
    return outputs


@pytest.mark.parametrize("ranks", [2, pytest.param(5, marks=pytest.mark.slow)])
def test_long_steps_give_the_same_bits_with_and_without_a_hook(device, ranks, monkeypatch):
    """On a GPU, ranks that wait at once add up their picks before these cross the link."""
    monkeypatch.setattr(by_expert_cuda, "_PRESUM_BYTES_PER_SM", 1)

    def on_rank(context):
        size = Buffer.get_low_latency_rdma_size_hint(70, 1032, context.world_size, 40)
        buffer = Buffer(context.comm, 0, size, True, device=context.device)
        for top_k in (8, 11, 32):
            batch = Batch(context, top_k, 1032, top_k, 70)
            outputs, picks = batch.expert_outputs(), batch.ids.cpu().flip(1)
            picks[::3, 1] = -1
            ids, sums = picks.to(context.device), []
            context.synchronize()
            rows, counts, handle, *_ = batch.dispatch(buffer)
            for hooks in (False, True, context.rank == 2):
                combined, _, hook = buffer.low_latency_combine(
                    outputs, ids, batch.weights, handle, return_recv_hook=hooks
                )
                sums.append(combined)
                if hooks:
                    hook()
            context.synchronize()
            batch.check_received(rows, counts)
            for combined in sums:
                assert_same_bits(combined.cpu(), batch.combined(picks=picks), "sum")

    on_ranks(on_rank, ranks, device)


@pytest.mark.slow
def test_more_ranks_than_a_warp_has_lanes(device, monkeypatch):
    """Such a group also relays its flags. No GPU has so many lanes, so ranks get plain streams."""
    monkeypatch.setenv("MNNVL_NUM_SMS", "3")
    monkeypatch.setenv("MNNVL_TIMEOUT_SEC", str(4 * TIMEOUT_SEC))

    def in_turn(context, call, *arguments):
        """Streams share hardware queues, so nothing may be queued behind a kernel that waits."""
        context.synchronize()
        result = call(*arguments)
        context.synchronize()
        return result

    def on_rank(context):
        if device == "cuda":
            context = RankContext(context.comm, torch.device("cuda", 0))
            torch.cuda.set_stream(torch.cuda.Stream(priority=-(context.rank % 2)))
        batch = Batch(context, 0, 512, 8, 40, experts=2 * context.world_size)
        size = Buffer.get_low_latency_rdma_size_hint(40, 512, batch.ranks, batch.experts)
        buffer = Buffer(context.comm, 1 << 24, size, True, device=context.device)
        rows, counts, handle, *_ = in_turn(context, batch.dispatch, buffer)
        weighted = in_turn(context, batch.combine, buffer, batch.expert_outputs(), handle)[0]
        sent = batch.x, batch.ids, batch.experts, batch.weights
        *got, _, handle, _ = in_turn(context, normal_dispatch, buffer, *sent)
        plain = in_turn(context, buffer.combine, batch.partials(), handle)[0]
        batch.check_received(rows, counts)
        check_tokens(batch, *got)
        assert_same_bits(weighted.cpu(), batch.combined(), "sum")
        assert_same_bits(plain.cpu(), batch.combined(False), "sum")

    run_ranks(on_rank, 34, device="cpu")


def _round_in_a_gloo_group(context):
    buffer, batch = low_latency_buffer(context), Batch(context, 0)
    handle = batch.dispatch(buffer)[2]
    assert (buffer.rank, buffer.group_size, buffer.group) == (
        context.rank,
        2,
        context.process_group,
    )
    assert torch.equal(batch.combine(buffer, batch.expert_outputs(), handle)[0], batch.combined())


@pytest.mark.slow
def test_a_gloo_group():
    run_ranks(_round_in_a_gloo_group, 2, mode="processes", device="cpu")


def test_a_refused_call_sends_nothing():
    def on_rank(context):
        buffer, batch = low_latency_buffer(context), Batch(context, 0)
        outputs, stats = batch.expert_outputs(), torch.zeros(2, 2)
        for message, options in {
            "dispatch_wait_recv_cost_stats must": {"dispatch_wait_recv_cost_stats": stats},
            "use_ue8m0 needs round_scale": {"use_fp8": True, "use_ue8m0": True},
            "use_nvfp4 needs x_global_scale": {"use_nvfp4": True},
            "cumulative_local_expert_recv_stats must": {
                "cumulative_local_expert_recv_stats": stats
            },
        }.items():
            with pytest.raises((ValueError, NotImplementedError), match=message):
                batch.dispatch(buffer, **options)
        handle = batch.dispatch(buffer)[2]
        for message, options in {
            "use_logfmt is not": {"use_logfmt": True},
            "overlap is not": {"overlap": True},
            "combine_wait_recv_cost_stats must": {"combine_wait_recv_cost_stats": stats},
            "zero_copy needs": {"zero_copy": True},
            "output must be": {"out": stats},
        }.items():
            with pytest.raises((ValueError, NotImplementedError), match=message):
                batch.combine(buffer, outputs, handle, **options)
        with pytest.raises(ValueError, match="ask the size hint for the largest shape"):
            buffer.low_latency_dispatch(batch.x, batch.ids, 100 * MOST, batch.experts)
        with pytest.raises(ValueError, match="topk_weights must be"):
            normal_dispatch(buffer, batch.x, batch.ids, batch.experts, stats)
        with pytest.raises(RuntimeError, match="enable_shrink=True"):
            buffer.low_latency_clean_mask_buffer()
        assert torch.equal(
            batch.combine(buffer, outputs, handle, overlap=False)[0], batch.combined()
        )
        buffer.destroy()
        with pytest.raises(RuntimeError, match="destroyed"):
            batch.dispatch(buffer)
        with pytest.raises(PeerMismatchError, match="enable_shrink"):
            low_latency_buffer(context, enable_shrink=context.rank)

    run_ranks(on_rank, 2, device="cpu")
