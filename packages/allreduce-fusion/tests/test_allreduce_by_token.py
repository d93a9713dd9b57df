"""`reduce_scatter` and `all_gather`. The conformance suite runs every pattern through them too."""

import math
import time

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
    QuantizationSFLayout,
    all_gather,
    allreduce_fusion,
    create_allreduce_fusion_workspace,
    reduce_scatter,
)
from allreduce_fusion._cli.cases import OPERATIONS, Case
from allreduce_fusion._round.abi import DTYPES
from mnnvl_memory import PeerMismatchError, PeerTimeoutError, formats
from mnnvl_memory.local import run_ranks
from mnnvl_memory.timing import capture_graph

FP8 = torch.float8_e4m3fn


def share(context, rows):
    return rows.tensor_split(context.world_size)[context.rank]


def raw(tensor):
    return tensor.cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def random_bits(seed, rows, columns, dtype):
    size, generator = (rows, columns * dtype.itemsize), torch.Generator().manual_seed(seed)
    return torch.randint(256, size, dtype=torch.uint8, generator=generator).view(dtype)


class Halves(Sum):
    """The same sum, by a reduce-scatter and an all-gather."""

    def __init__(self, context, *arguments):
        super().__init__(context, *arguments)
        self.expected_share = share(context, ordered_sum(self.parts))
        self.share = torch.full_like(self.expected_share, 7).to(context.device)

    def run(self, workspace, **options):
        reduce_scatter(self.input, workspace, output=self.share, **options)
        all_gather(self.share, workspace, output=self.output, **options)

    def verify(self):
        assert same_bits(self.share, self.expected_share)
        super().verify()


def test_the_first_ranks_get_one_more_token_and_the_last_may_get_none(device):
    def rank(context):
        with create(context, 10, 8, torch.float32) as workspace:
            inputs = [torch.arange(tokens).repeat(8, 1).T.contiguous() / 4 for tokens in (10, 2)]
            inputs = [it.to(context.device) for it in inputs]
            context.synchronize()
            shares = [reduce_scatter(it, workspace) for it in inputs]
            whole = [all_gather(shares[i], workspace, num_tokens=n) for i, n in enumerate((10, 2))]
            context.synchronize()
        assert [it.cpu()[:, 0].tolist() for it in whole] == [[*range(10)], [0, 1]]
        return [it.cpu()[:, 0].tolist() for it in shares]

    expected = [[[0, 1, 2], [0]], [[3, 4, 5], [1]], [[6, 7], []], [[8, 9], []]]
    assert run_ranks(rank, 4, device=device) == expected


@pytest.mark.parametrize("way", WAYS[:3])
@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_halves_and_all_reduces_interleave_with_each_rank_late_in_turn(way, ranks):
    def rank(context, options):
        # With two SMs, a block takes several rows of the longer rounds.
        counts = (1, 12 * ranks + 1, ranks - 1, 0, ranks, 12 * ranks, 2 * ranks - 1)
        kinds = [Sum if i % 4 == 2 else Halves for i in range(21)]
        sums = [
            kind(context, i, counts[i % 7], (72, 3608)[i % 2], DTYPES[i % 3])
            for i, kind in enumerate(kinds)
        ]
        with create(context, max(counts), 3608, torch.float32, num_sms=2, **options) as workspace:
            assert workspace.backend == options["backend"]
            context.synchronize()
            for i, it in enumerate(sums):
                if i % ranks == context.rank:
                    time.sleep(0.002)
                it.run(workspace, launch_with_pdl=i % 5 > 0, trigger_completion_at_end=i % 5 < 3)
            context.synchronize()
            workspace.check()
        for it in sums:
            it.verify()

    on_ranks(way, ranks, rank)


@pytest.mark.gpu
def test_a_graph_replays_on_new_data_between_eager_rounds():
    def rank(context):
        with create(context, 200, 2048) as workspace:
            sums = [Halves(context, i, tokens, 2048) for i, tokens in enumerate((2, 200, 9))]
            eager = Sum(context, 5, 7, 2048)
            graph = capture_graph(context, lambda: [it.run(workspace) for it in sums])
            for turn in range(3):
                for it in sums:
                    it.parts = randn(turn + 9, *it.parts.shape)
                    it.expected_share = share(context, ordered_sum(it.parts))
                    it.input.copy_(it.parts[context.rank])
                context.synchronize()
                graph.replay()
                run_sums(context, workspace, [eager])
                for it in sums:
                    it.verify()

    run_ranks(rank, 3, device="cuda")


@pytest.mark.parametrize("way", WAYS[:3])
def test_every_bit_is_gathered_and_no_sum_looks_like_an_empty_slot(way):
    # An empty word, the word that stands in for it and its neighbours, in every combination.
    words = torch.tensor([-(2**31), 1 - 2**31, 2 - 2**31, 0], dtype=torch.int32)
    tricky = torch.cartesian_prod(*[words] * 4).view(1, -1).view(BF16)
    many = torch.cat([tricky, special_values(BF16), tricky.flip(1)])

    def rank(context, options):
        # A correction that was not emptied would meet other words two rounds later.
        wholes = [it for rows in (tricky, many) for it in (rows, rows, *[rows.roll(2, 1)] * 2)]
        inputs = [share(context, it).to(context.device) for it in wholes]
        outputs = [torch.zeros_like(it).to(context.device) for it in wholes]
        sums = [Halves(context, 0, *many.shape) for _ in range(2)] + [Sum(context, 1, *many.shape)]
        for it, other in zip(sums, (torch.full_like(many, -0.0), many), strict=False):
            it.parts = torch.stack([many, other])
            it.expected_share = share(context, ordered_sum(it.parts))
            it.input.copy_(it.parts[context.rank])
        with create(context, *many.shape, **options) as workspace:
            context.synchronize()
            for rows, output in zip(inputs, outputs, strict=True):
                all_gather(rows, workspace, output=output)
            run_sums(context, workspace, sums)
        for output, whole in zip(outputs, wholes, strict=True):
            assert torch.equal(raw(output), raw(whole))

    on_ranks(way, 2, rank)


def column_major(matrix, device):
    """A copy with padding between its columns, which holds sevens."""
    memory = torch.full((matrix.shape[1], len(matrix) + 3), 7, dtype=matrix.dtype)
    memory.T[: len(matrix)] = matrix
    return memory.to(device).T[: len(matrix)]


@pytest.mark.parametrize("tokens", [2, 131])
def test_scales_travel_with_their_rows(device, tokens):
    def rank(context):
        rows, calls = random_bits(0, tokens, 48, FP8), []

        def add(scales, scale_in, scale_out, **options):
            output = torch.zeros(tokens, 48, dtype=torch.uint8).view(FP8).to(context.device)
            call = {"output": output, "scale_in": scale_in, "scale_out": scale_out, **options}
            calls.append((scales, call))

        def row_major(matrix, device):
            return matrix.to(device, copy=True)

        for dtype, columns in (
            (torch.uint8, 37),
            (torch.int16, 8),
            (torch.int32, 1),
            (torch.int32, 5),
        ):
            scales = random_bits(columns, tokens, columns, dtype)
            for source in row_major, column_major:
                for target in row_major, column_major:
                    scale_in = source(share(context, scales), context.device)
                    add(scales, scale_in, target(torch.zeros_like(scales), context.device))
        scales = random_bits(1, tokens, 19, torch.uint8)
        for layout in QuantizationSFLayout.SWIZZLED_128x4, QuantizationSFLayout.SWIZZLED_8x4:
            tiles = torch.full((formats.scale_count(tokens, 19, layout),), 7, dtype=torch.uint8)
            scale_in, scale_out = (row_major(it, context.device) for it in (scales, tiles))
            formats.write_scales(scales, tiles, layout)
            add(tiles, share(context, scale_in), scale_out, layout_code=layout)

        own = share(context, rows).to(context.device)
        with create(context, tokens, 48) as workspace:
            context.synchronize()
            for _, call in calls:
                all_gather(own, workspace, **call)
            context.synchronize()
        for scales, call in calls:
            assert torch.equal(raw(call["output"]), raw(rows))
            assert torch.equal(call["scale_out"].cpu(), scales)
            if not (it := call["scale_out"]).is_contiguous():
                padding = it.as_strided((3, it.shape[1]), it.stride(), tokens)
                assert (padding.cpu() == 7).all()

    run_ranks(rank, 3, device=device)


def test_tokens_may_lie_in_batches_and_a_residual_is_updated_in_place(device):
    def rank(context):
        x, residual, gamma = randn(context.rank, 3, 4, 64), randn(8, 3, 4, 64), randn(9, 64)
        own = share(context, residual.view(12, 64)).view(2, 3, 64)
        x, residual, own, gamma = (
            it.to(context.device, copy=True) for it in (x, residual, own, gamma)
        )
        norm, batched = {"pattern": 1, "rms_gamma": gamma}, torch.empty_like(x)
        with create(context, 12, 64) as workspace:
            context.synchronize()
            whole = allreduce_fusion(
                x, workspace, residual_in=residual, residual_out=residual, **norm
            )
            normed = reduce_scatter(x, workspace, residual_in=own, residual_out=own, **norm)
            joined = all_gather(own, workspace)
            assert all_gather(normed, workspace, output=batched) is batched
            context.synchronize()
        assert (normed.shape, joined.shape) == ((6, 64), (4, 3, 64))
        assert same_bits(batched, whole)
        assert same_bits(joined.view_as(residual), residual)

    run_ranks(rank, 2, device=device)


@pytest.mark.parametrize(
    "calls",
    [
        [(all_gather, 2, BF16), (all_gather, 1, BF16)],  # Shares of 3 tokens, which neither says.
        [(all_gather, 1, BF16), (all_gather, 0, BF16)],
        [(all_gather, 2, BF16), (all_gather, 2, torch.float16)],
        [(reduce_scatter, 4, BF16), (reduce_scatter, 3, BF16)],
        [(reduce_scatter, 4, BF16), (all_gather, 2, BF16)],
    ],
)
def test_ranks_that_disagree_all_find_out(device, calls):
    def rank(context):
        collective, tokens, dtype = calls[context.rank]
        rows = randn(0, tokens, 64, dtype=dtype).to(context.device)

        def run_and_check():
            collective(rows, workspace).cpu()
            if context.device.type == "cuda":
                torch.cuda.current_stream().synchronize()
            workspace.check()

        with create(context, 8, 64) as workspace:
            context.synchronize()
            with pytest.raises(PeerMismatchError, match=f"rank {1 - context.rank} disagrees"):
                run_and_check()
            workspace.recover()
            run_sums(context, workspace, [Halves(context, i, 7, 64) for i in range(2)])

    run_ranks(rank, 2, device=device)


@pytest.mark.parametrize("collective", [reduce_scatter, all_gather])
def test_a_lost_peer_is_named_and_its_rows_are_nan(device, collective):
    def rank(context):
        rows = randn(0, 4, 64).to(context.device)
        output = torch.zeros(2 if collective is reduce_scatter else 8, 64, dtype=BF16)
        output = output.to(context.device)

        def run_and_check():
            collective(rows, workspace, output=output).cpu()
            workspace.check()

        with create(context, 8, 64, timeout_sec=0.2) as workspace:
            context.synchronize()
            if context.rank == 0:
                with pytest.raises(PeerTimeoutError, match="rank 1 "):
                    run_and_check()
                assert device == "cpu" or output.cpu()[-2:].isnan().all()
            context.synchronize()

    run_ranks(rank, 2, device=device)


X, BYTES = torch.zeros(4, 64, dtype=BF16), torch.zeros(4, 8, dtype=torch.uint8)
SWIZZLED = {"layout_code": QuantizationSFLayout.SWIZZLED_8x4}


@pytest.mark.parametrize(
    ("collective", "rows", "arguments", "complaint"),
    [
        (reduce_scatter, X, {"pattern": 7}, "takes no MoE pattern"),
        (reduce_scatter, X, {"pattern": 99}, "must be one of AllReduceFusionPattern"),
        (reduce_scatter, X, {"pattern": 1}, "needs rms_gamma"),
        (reduce_scatter, X, {"output": X[:3].clone()}, r"output must have shape \(4, 64\)"),
        (reduce_scatter, X.double(), {}, "must be float16, bfloat16 or float32"),
        (reduce_scatter, X.repeat(9, 1), {}, "too small: 36 tokens"),
        (all_gather, X.repeat(9, 1), {}, "too small: 36 tokens"),
        (all_gather, X, {"num_tokens": 5}, "rank 0 of 1 has 5 of 5 tokens, but input has 4"),
        (all_gather, X, {"num_tokens": -1}, "num_tokens"),
        (all_gather, X, {"num_tokens": 4, "output": X[:3].clone()}, "output must have shape"),
        (all_gather, X, {"output": X.half()}, "output must be torch.bfloat16"),
        (all_gather, X, {"output": X}, "must not overlap"),
        (all_gather, X[0], {}, "at least two dimensions"),
        (all_gather, X.T, {}, "contiguous"),
        (all_gather, X.double(), {}, "at most 4 bytes"),
        (all_gather, BYTES, {}, "multiple of 16 bytes"),
        (all_gather, X, {"scale_in": BYTES}, "both or neither"),
        (all_gather, X, {"layout_code": 9}, "QuantizationSFLayout"),
        (all_gather, X, {"scale_in": BYTES, "scale_out": BYTES}, "must not overlap"),
        (all_gather, X, {"scale_in": BYTES, "scale_out": BYTES.int()}, "must be torch.uint8"),
        (all_gather, X, {"scale_in": BYTES[:3], "scale_out": BYTES + 0}, r"shape \(4, 8\)"),
        (all_gather, X, {"scale_in": BYTES[:, :4], "scale_out": BYTES + 0}, "column-major"),
        (all_gather, X, {"scale_in": BYTES[:, :0], "scale_out": BYTES + 0}, "number of scales"),
        (all_gather, X, {"scale_in": BYTES, "scale_out": BYTES + 0, **SWIZZLED}, "hold 64 bytes"),
        (all_gather, X, {"scale_in": BYTES.int(), "scale_out": BYTES, **SWIZZLED}, "swizzled"),
    ],
)
def test_a_bad_call_is_refused_and_leaves_the_workspace_usable(
    collective, rows, arguments, complaint
):
    with create_allreduce_fusion_workspace("auto", 1, 0, 4, 64, BF16, device="cpu") as workspace:
        with pytest.raises(ValueError, match=complaint):
            collective(rows, workspace, **arguments)
        assert torch.equal(collective(X + 1, workspace), X + 1)


def block(workspace, x, residual, gamma):
    """A norm between the halves, with FP8 rows on the links, and a round that nothing uses."""
    tokens = math.prod(x.shape[:-1])
    scales, all_scales = (x.new_empty(it, 1, dtype=torch.float32) for it in (len(residual), tokens))
    norm = {"residual_in": residual, "residual_out": residual, "rms_gamma": gamma}
    codes = reduce_scatter(x, workspace, 10, scale_out=scales, **norm)
    all_gather(reduce_scatter(x, workspace), workspace, num_tokens=tokens)
    codes = all_gather(codes, workspace, num_tokens=tokens, scale_in=scales, scale_out=all_scales)
    return codes, all_scales, residual


def _compare_block(context):
    graphs = []

    def count_graphs(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    # Rank 0 stays eager: it would wait in vain for a round that the compiler had dropped.
    runner = torch.compile(block, backend=count_graphs, fullgraph=True) if context.rank else block
    with create(context, 32, 64) as workspace:
        for batch in (3, 5), (4, 6), (5, 5), (1, 1):
            x, residual = randn(context.rank, *batch, 64), randn(9, math.prod(batch), 64)
            results = [
                run(workspace, x, share(context, residual).clone(), randn(8, 64))
                for run in (block, runner)
            ]
            for expected, actual in zip(*results, strict=True):
                assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
                assert torch.equal(raw(actual), raw(expected))
    return len(graphs)


@pytest.mark.slow
def test_one_compiled_graph_takes_even_and_uneven_shares():
    torch.compiler.reset()
    # The first shape is static, and so are sizes of 0 and 1.
    assert run_ranks(_compare_block, 2, device="cpu") == [0, 3]


@pytest.mark.slow
def test_every_pattern_compiles(device):
    def rank(context):
        cases = [Case(it, 1, 6, 128, seed=2) for it in OPERATIONS]
        with create(context, 8, 128) as workspace:
            for case in (it for it in cases if it.has_halves):
                torch.compiler.reset()
                compiled = torch.compile(reduce_scatter, backend="eager", fullgraph=True)
                arguments, results = case.arguments_on(context.device, 0), []
                for function in reduce_scatter, compiled:
                    outputs = case.outputs(context.device, every=False)
                    outputs = {it: outputs[it] for it in outputs.keys() & {"scale_out"}}
                    result = function(
                        workspace=workspace, pattern=case.operation, **arguments, **outputs
                    )
                    results.append([result, *outputs.values()])
                for expected, actual in zip(*results, strict=True):
                    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), case
                    assert torch.equal(raw(actual), raw(expected)), case

    run_ranks(rank, 1, device=device)
