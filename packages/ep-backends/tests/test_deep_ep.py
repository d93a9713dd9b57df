"""DeepEP's interface, against what one process works out from every rank's inputs."""

import time

import pytest
import torch
from reference import assert_same_bits, block_fp8, raw
from variants import TIMEOUT_SEC

from ep_backends import NVLinkOneSidedAlltoAll, deep_ep
from ep_backends.deep_ep import Buffer, Config, ElasticBuffer
from mnnvl_memory import PeerMismatchError, formats
from mnnvl_memory.local import RankContext, run_ranks
from mnnvl_memory.timing import capture_graph

BF16 = torch.bfloat16
MOST = 12
RANKS = pytest.mark.parametrize("ranks", [2, 4, pytest.param(8, marks=pytest.mark.slow)])


@pytest.fixture(autouse=True)
def _bounded(monkeypatch):
    monkeypatch.setenv("MNNVL_TIMEOUT_SEC", str(TIMEOUT_SEC))


def on_ranks(function, ranks, device):
    """A first launch of torch's could block behind a peer's wait, so one rank rehearses alone."""
    if device == "cuda":
        run_ranks(function, 1, device=device)
    return run_ranks(function, ranks, device=device)


@pytest.fixture
def _rounds_apart(monkeypatch, device):
    """The normal mode's torch kernels depend on the rows received, so no rehearsal loads them all.

    Ranks that share a process must not load one while a peer waits.
    """

    def apart(step):
        def run(backend, *arguments, **options):
            context = RankContext(backend._owner.workspace.comm, backend.device)
            context.synchronize()
            result = step(backend, *arguments, **options)
            context.synchronize()
            return result

        return run

    for name in ("dispatch", "combine") * (device == "cuda"):
        step = getattr(NVLinkOneSidedAlltoAll, name)
        monkeypatch.setattr(NVLinkOneSidedAlltoAll, name, apart(step))


class Batch:
    """Every rank's tokens, of which the second rank has none. Expert e multiplies by e + 1."""

    def __init__(self, context, seed, hidden=256, top_k=4, most=MOST, active=None):
        self.rank, self.ranks, self.device = context.rank, context.world_size, context.device
        self.experts, self.hidden, self.top_k, self.most = 40, hidden, top_k, most
        self.active = range(self.ranks) if active is None else active
        self.each = self.experts // self.ranks
        self.local = range(self.rank * self.each, (self.rank + 1) * self.each)
        self.x, self.ids, self.weights = (it.to(self.device) for it in self._draw(seed))

    def redraw(self, seed):
        for tensor, new in zip((self.x, self.ids, self.weights), self._draw(seed), strict=True):
            tensor.copy_(new)

    def _draw(self, seed):
        generator, self.all = torch.Generator().manual_seed(seed), []
        for rank in range(self.ranks):
            tokens = 0 if rank == 1 else self.most - rank % 3
            x = torch.randn(tokens, self.hidden, generator=generator).to(BF16)
            ids = torch.rand(tokens, self.experts, generator=generator).topk(self.top_k).indices
            ids[torch.rand(ids.shape, generator=generator) < 0.15] = -1
            self.all.append((x, ids, torch.rand(ids.shape, generator=generator)))
        return self.all[self.rank]

    def sent_to(self, experts, column=0):
        """The rows, ids or weights of the tokens that picked one of `experts`, in order."""
        wanted = torch.tensor(experts)
        parts = [self.all[rank] for rank in self.active]
        return torch.cat([it[column][torch.isin(it[1], wanted).any(1)] for it in parts])

    def expert_outputs(self):
        """In the low-latency layout, with NaN where there is no row."""
        shape = self.each, self.ranks * self.most, self.hidden
        outputs = torch.full(shape, torch.nan, dtype=BF16)
        for output, expert in zip(outputs, self.local, strict=True):
            rows = self.sent_to([expert])
            output[: len(rows)] = rows * (expert + 1)
        return outputs.to(self.device)

    def combined(self, weighted=True):
        """Each rank's picks are summed in FP32 and rounded, and then the ranks' sums."""
        x, ids, weights = self.all[self.rank]
        total = torch.zeros(x.shape)
        for rank in self.active:
            partial = torch.zeros(x.shape)
            for pick, weight in zip(ids.split(1, 1), weights.split(1, 1), strict=True):
                term = (x.float() * (pick + 1)).to(BF16).float() * (weight if weighted else 1)
                partial += torch.where((pick >= 0) & (pick // self.each == rank), term, 0)
            total += partial.to(BF16).float()
        return total.to(BF16)

    def check_received(self, rows, counts, quantize=None, scales=None):
        assert counts.dtype == torch.int32
        assert rows.shape[:2] == (self.each, self.ranks * self.most)
        for index, expert in enumerate(self.local):
            expected = self.sent_to([expert])
            assert counts[index] == len(expected)
            if quantize is not None and len(expected):
                expected, expected_scales = quantize(expected)
                got = scales(index, expected_scales.shape[1])[: len(expected)]
                assert torch.equal(raw(got), raw(expected_scales)), "scales"
            assert torch.equal(raw(rows[index].cpu()[: len(expected)]), raw(expected)), "rows"

    def dispatch(self, buffer, **options):
        options.setdefault("use_fp8", False)
        return buffer.low_latency_dispatch(self.x, self.ids, self.most, self.experts, **options)

    def combine(self, buffer, outputs, handle, **options):
        return buffer.low_latency_combine(outputs, self.ids, self.weights, handle, **options)


def low_latency_buffer(context, hidden=256, **options):
    size = Buffer.get_low_latency_rdma_size_hint(MOST, hidden, context.world_size, 40)
    options.update(low_latency_mode=True, num_qps_per_rank=5, device=context.device)
    return Buffer(context.process_group or context.comm, 0, size, **options)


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
        assert torch.equal(seen.cpu(), counts.cpu() + 1)
        assert_same_bits(combined.cpu(), batch.combined(), "sum")

    def on_rank(context):
        buffer = low_latency_buffer(context, 2880)
        scale = torch.full((3,), 3.5, device=context.device)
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
@pytest.mark.parametrize("shrinks", [False, True])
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


def test_a_handle_outlives_its_round(device):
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

    on_ranks(on_rank, 4, device)


def test_rows_that_are_nvfp4_already_bring_a_scale_for_each_token(device):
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

    on_ranks(on_rank, 4, device)


@pytest.mark.parametrize("phase", ["dispatch", "combine"])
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
    assert f"rank 0 has lost rank 2 in the {phase} phase of round 2" in caplog.text


def sum_locally(rows, ids, first_expert):
    """What a rank's experts make of rows with local ids, unweighted."""
    total = torch.zeros(rows.shape, device=rows.device)
    for pick in ids.split(1, 1):
        total += torch.where(pick >= 0, (rows.float() * (pick + first_expert + 1)).to(BF16), 0)
    return total.to(BF16)


def check_tokens(batch, rows, ids, weights):
    expected = batch.sent_to(batch.local, 1) - batch.local.start
    is_local = (expected >= 0) & (expected < batch.each)
    assert_same_bits(rows.cpu(), batch.sent_to(batch.local), "rows")
    assert torch.equal(ids.cpu(), torch.where(is_local, expected, -1))
    assert torch.equal(weights.cpu(), batch.sent_to(batch.local, 2) * is_local)


@RANKS
@pytest.mark.parametrize("budget", [0, 1 << 24], ids=["in_chunks", "at_once"])
@pytest.mark.usefixtures("_rounds_apart")
def test_normal_rounds(device, ranks, budget):
    def on_rank(context):
        buffer = Buffer(context.comm, budget, device=context.device)
        batches = [Batch(context, seed, 200, 6, most=50) for seed in range(2)]
        options, results = {"config": Config(4), "async_finish": True}, []
        context.synchronize()
        for batch in batches:
            per_rank, none, per_expert, goes_to, event = buffer.get_dispatch_layout(
                batch.ids, batch.experts, Buffer.capture(), True
            )
            layout = None, per_rank, none, goes_to, per_expert, batch.ids, batch.weights, 8
            results.append(buffer.dispatch(batch.x, *layout, previous_event=event, **options))
            results[-1][-1].current_stream_wait()
            owners = batch.ids.cpu() // batch.each
            assert per_rank.tolist() == [(owners == it).any(1).sum() for it in range(batch.ranks)]
        for batch, (rows, ids, weights, counts, handle, _) in zip(batches, results, strict=True):
            quantized = tuple(it.to(context.device) for it in block_fp8(batch.x.cpu()))
            again, *nothing, event = buffer.dispatch(quantized, handle, config=Config(2))
            outputs = sum_locally(rows, ids, batch.local.start)
            combined, summed, event = buffer.combine(outputs, handle, weights, batch.x, **options)
            with event:
                pass
            context.synchronize()
            check_tokens(batch, rows, ids, weights)
            assert counts == [-(-len(batch.sent_to([it])) // 8) * 8 for it in batch.local]
            assert nothing == [None] * 4
            for got, expected in zip(again, block_fp8(rows.cpu()), strict=True):
                assert_same_bits(got.cpu(), expected, "with a cached handle")
            assert_same_bits(combined.cpu(), batch.combined(False) + batch.x.cpu(), "sum")
            assert torch.equal(summed.cpu(), batch.weights.cpu() * (batch.ids.cpu() >= 0))
        buffer.destroy()

    on_ranks(on_rank, ranks, device)


@pytest.mark.parametrize("syncs", [False, True])
def test_the_elastic_buffer(device, syncs):
    def on_rank(context):
        sizes = {"num_max_tokens_per_rank": MOST, "hidden": 256, "num_topk": 4}
        buffer, batch = (
            ElasticBuffer(context.comm, **sizes, device=context.device),
            Batch(context, 0),
        )
        options = {"num_experts": batch.experts, "do_cpu_sync": syncs, "expert_alignment": 8}
        quantized = tuple(it.to(context.device) for it in block_fp8(batch.x.cpu()))
        context.synchronize()
        rows, ids, weights, handle, _ = buffer.dispatch(
            batch.x, batch.ids, batch.weights, **options
        )
        options.update(do_expand=True, use_tma_aligned_col_major_sf=True)
        picks, _, by_row, expanded, _ = buffer.dispatch(
            quantized, batch.ids, batch.weights, **options
        )
        combined = buffer.combine(sum_locally(rows, ids, batch.local.start), handle)[0]
        context.synchronize()
        count = int(handle.psum_num_recv_tokens_per_scaleup_rank[-1])
        assert len(rows) == (count if syncs else context.world_size * MOST)
        check_tokens(batch, rows[:count], ids[:count], weights[:count])
        assert_same_bits(combined.cpu(), batch.combined(False), "sum")

        outputs, start = torch.full(picks[0].shape, torch.nan, dtype=BF16), 0
        ends = expanded.psum_num_recv_tokens_per_expert.tolist()
        for expert, end in zip(batch.local, ends, strict=True):
            sent, its_ids, its_weights = (batch.sent_to([expert], it) for it in range(3))
            for got, expected in zip(picks, block_fp8(sent), strict=True):
                assert_same_bits(got.cpu()[start:end], expected, "expanded")
            assert torch.equal(by_row.cpu()[start:end], its_weights[its_ids == expert])
            outputs[start:end], start = sent * (expert + 1), -(-end // 8) * 8
        assert picks[1].stride(0) == 1
        assert handle.psum_num_recv_tokens_per_expert[-1] == start
        outputs = outputs.to(context.device)
        context.synchronize()
        assert_same_bits(buffer.combine(outputs, expanded)[0].cpu(), batch.combined(False), "sum")
        buffer.destroy()

    on_ranks(on_rank, 4, device)


def _round_in_a_gloo_group(context):
    buffer, batch = low_latency_buffer(context), Batch(context, 0)
    handle = batch.dispatch(buffer)[2]
    assert (buffer.rank, buffer.group_size, buffer.group) == (
        context.rank,
        2,
        context.process_group,
    )
    assert torch.equal(batch.combine(buffer, batch.expert_outputs(), handle)[0], batch.combined())


def test_a_gloo_group():
    run_ranks(_round_in_a_gloo_group, 2, mode="processes", device="cpu")


def test_a_refused_call_sends_nothing():
    def on_rank(context):
        buffer, batch = low_latency_buffer(context), Batch(context, 0)
        outputs, stats = batch.expert_outputs(), torch.zeros(2, 2)
        for message, options in {
            "dispatch_wait_recv_cost_stats is not": {"dispatch_wait_recv_cost_stats": stats},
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
            "zero_copy needs": {"zero_copy": True},
            "output must be": {"out": stats},
        }.items():
            with pytest.raises((ValueError, NotImplementedError), match=message):
                batch.combine(buffer, outputs, handle, **options)
        with pytest.raises(NotImplementedError, match="num_worst_tokens"):
            buffer.dispatch(batch.x, num_worst_tokens=9)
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


def test_global_scales_that_differ_give_nan():
    def on_rank(context):
        batch, scales = Batch(context, 0), torch.tensor([1.0, 2.0])
        got, counts, *_ = batch.dispatch(
            low_latency_buffer(context), use_nvfp4=True, x_global_scale=scales
        )
        first_rows = got[1][0, 0, 0].float()  # [4, column tiles, experts]
        assert first_rows[..., counts > 0].isnan().all()
        assert counts.any()

    run_ranks(on_rank, 1, device="cpu")


def test_ranks_in_several_domains_are_refused(monkeypatch):
    from mnnvl_memory._memory import group

    monkeypatch.setattr(group, "spans_hosts", lambda comm: True)
    monkeypatch.setattr(group, "spans_machines", lambda comm: True)
    with pytest.raises(group.NoSharedMemoryError, match="different hosts"):
        run_ranks(lambda context: deep_ep.Buffer(context.comm, device="cpu"), 2, device="cpu")
