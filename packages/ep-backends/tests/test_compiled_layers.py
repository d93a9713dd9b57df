"""Dispatch and combine under torch.compile."""

import pytest
import torch
import variants
from torch._dynamo.testing import CompileCounterWithBackend

from ep_backends import MoEEpCommParams, QuantFormat, SfLayout
from mnnvl_memory.local import run_ranks
from mnnvl_memory.operators import TOKEN

HIDDEN, EXPERTS, TOP_K, CAPACITY = 128, 4, 2, 16
PARAMS = MoEEpCommParams(EXPERTS, TOP_K, CAPACITY, HIDDEN)
BACKENDS = ("auto", "two_sided", "torch_distributed")
OPS = torch.ops.ep_backends


@pytest.fixture(autouse=True)
def _fresh_compiler(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")  # A pool takes longer to start.
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")  # No trial builds of C++.
    torch.compiler.reset()


def create(context, variant="auto", **settings):
    return variants.create(context, variant, PARAMS, timeout_sec=120, **settings)


def tokens_of(context, count):
    """Small whole numbers, so that every order of arithmetic gives the same bits."""
    generator = torch.Generator().manual_seed(100 * count + context.rank)
    rows = torch.randint(-2, 3, (count, HIDDEN), generator=generator).bfloat16()
    ids = torch.rand(count, EXPERTS, generator=generator).argsort()[:, :TOP_K].int().contiguous()
    weights = torch.randint(1, 3, (count, TOP_K), generator=generator).float()
    return [it.to(context.device) for it in (rows, ids, weights)]


def moe_layer(backend, rows, ids, weights, most):
    """Odd experts double their rows, and even ones keep them."""
    received = backend.dispatch(rows, ids, weights, runtime_max_tokens_per_rank=most)
    picks, experts = received.topk_ids, backend.local_experts
    is_local = (picks >= experts.start) & (picks < experts.stop)
    gain = torch.where(is_local, received.topk_weights * (1 + picks % 2), 0).sum(1, keepdim=True)
    partials = (received.hidden_states * gain).to(rows.dtype)
    buffer = backend.get_combine_input_buffer(rows.dtype)
    return backend.combine(partials if buffer is None else buffer.copy_(partials))


def grouped_layer(backend, rows, ids, weights, most):
    grouped = backend.dispatch_grouped(
        rows, ids, weights, alignment=4, runtime_max_tokens_per_rank=most
    )
    return backend.combine_grouped(grouped.hidden_states * 2)


def gain_of(ids, weights):
    return (weights * (1 + ids % 2)).sum(1, keepdim=True).bfloat16()


def model(first, second, rows, ids, weights):
    most = len(rows) - first.ep_rank + 2  # Rank r has r more tokens than rank 0.
    hidden = moe_layer(first, rows, ids, weights, most)
    moe_layer(second, hidden, ids, weights, most)  # Unused, yet the peers wait for it.
    hidden = moe_layer(second, hidden, ids, weights, most)
    return hidden + grouped_layer(first, rows, ids, weights, most)


@torch._dynamo.config.patch(error_on_recompile=True)
def _compare_model(context, variant, compiler):
    first, second = create(context, variant), create(context, variant)
    compiled = torch.compile(model, backend=compiler, fullgraph=True)
    for count in 5, 3, 14:
        rows, ids, weights = inputs = tokens_of(context, count + context.rank)
        for tensor in inputs:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        expected = model(first, second, *inputs)
        gain = gain_of(ids, weights) ** 2 + 2 * weights.sum(1, keepdim=True)
        assert torch.equal(expected.float(), rows * gain)
        # Rank 1 stays eager: it would wait in vain for a round that the compiler had dropped.
        runner = model if context.rank == 1 else compiled
        assert torch.equal(runner(first, second, *inputs), expected)
    context.synchronize()
    first.check()


@pytest.mark.slow
def test_compiled_layers_match_eager_at_any_token_count_and_keep_an_unused_round(device):
    # Inductor takes minutes to build its first C++ kernel. The next test needs none.
    compiler = "inductor" if device == "cuda" else "aot_eager"
    run_ranks(_compare_model, 2, "auto", compiler, mode="processes", device=device)


def echoes(first, second, rows, ids, most):
    def echo(backend, rows):
        received = backend.dispatch(rows, ids, runtime_max_tokens_per_rank=most)
        return backend.combine(received.hidden_states)

    rows = echo(second, echo(first, rows))
    echo(first, rows)
    return rows


@pytest.mark.slow
def test_inductor_keeps_every_round_in_order():
    def check(context):
        backends = [create(context, workspace_name=name) for name in "ab"]
        compiled = torch.compile(echoes, fullgraph=True, dynamic=True)
        for count in 5, 3:
            rows, ids, _ = tokens_of(context, count)
            assert torch.equal(compiled(*backends, rows, ids, 9), rows)
        assert [it.counters().combines["host"] for it in backends] == [4, 2]

    on_one_rank(check)


@pytest.mark.slow
@pytest.mark.parametrize("name", BACKENDS[1:])
def test_the_other_backends_compile(name):
    run_ranks(_compare_model, 1, name, "aot_eager", device="cpu")


def on_one_rank(function, device="cpu"):
    run_ranks(function, 1, device=device)


def _opcheck(backend, opener, closer, operator, *arguments):
    """opcheck calls an operator many times, so each call is given the rest of its round."""
    name = operator.__name__.partition(".")[0]
    method = getattr(backend, name)

    def whole_round(*args, **kwargs):
        delattr(backend, name)
        opener()
        result = method(*args, **kwargs)
        closer(result)
        setattr(backend, name, whole_round)
        return result

    setattr(backend, name, whole_round)
    torch.library.opcheck(operator, (*arguments, backend._handle, TOKEN))
    delattr(backend, name)


@variants.every(variants.on("cpu", *BACKENDS) + variants.on("cuda", "auto", "two_sided"))
def test_opcheck(variant, device):
    def check(context):
        backend = create(context, variant, eplb_stats_num_experts=EXPERTS)
        rows, *_ = inputs = tokens_of(context, 8)
        stats = torch.arange(EXPERTS, dtype=torch.int32).to(context.device)
        picks, output = torch.cat([rows, rows]), torch.zeros_like(rows)
        plain, size = (None, None, 1.0, 2), {"runtime_max_tokens_per_rank": 8}

        def nothing(*_):
            pass

        def sends(operator, closer, *arguments):
            _opcheck(backend, nothing, lambda _: closer(), operator.default, *arguments)

        def returns(operator, opener, *arguments):
            _opcheck(
                backend, lambda: opener(*inputs, **size), nothing, operator.default, *arguments
            )

        sends(OPS.dispatch, lambda: backend.combine(rows), *inputs, None, stats, 1, 8, *plain)
        grouped = (*inputs, None, stats, 1, 8, EXPERTS, 1, None, None, *plain)
        sends(OPS.dispatch_grouped, lambda: backend.combine_grouped(picks), *grouped)
        returns(OPS.combine, backend.dispatch, rows, output, None, *plain)
        returns(OPS.combine_grouped, backend.dispatch_grouped, picks, output, None)

    on_one_rank(check, device)


@pytest.mark.slow
@pytest.mark.parametrize("room", [{"rows_per_expert": 8}, {"max_rows": 20}], ids=str)
@pytest.mark.parametrize("waits", [True, False])
def test_grouped_rounds_compile_with_every_option(room, waits):
    def check(context):
        backend = create(context, eplb_stats_num_experts=EXPERTS)
        rows, ids, weights = tokens_of(context, 8)
        stats = torch.arange(EXPERTS, dtype=torch.int32)

        def layer(rows):
            grouped = backend.dispatch_grouped(
                rows, ids.long(), eplb_local_stats=stats, wait=waits, **room
            )
            if not waits:
                backend.wait()
            gathered = grouped.eplb_gathered_stats.clone()
            combined = backend.combine_grouped(grouped.hidden_states * 2, topk_weights=weights)
            return combined, grouped.expert_counts, gathered

        results = torch.compile(layer, backend="aot_eager", fullgraph=waits)(rows)
        same_tensors(results, layer(rows))
        assert torch.equal(results[0].float(), rows * 2 * weights.sum(1, keepdim=True))

    on_one_rank(check)


def same_tensors(left, right):
    for ours, theirs in zip(left, right, strict=True):
        assert (ours.shape, ours.stride(), ours.dtype) == (
            theirs.shape,
            theirs.stride(),
            theirs.dtype,
        )
        assert torch.equal(ours.float(), theirs.float())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quantize", "layout"),
    [
        (QuantFormat.DeepSeekFp8, SfLayout.layout_column_major),
        (QuantFormat.MXFP8, SfLayout.layout_8x4),
        (QuantFormat.NVFP4, SfLayout.layout_linear),
    ],
)
def test_quantised_rounds_compile(quantize, layout):
    def check(context):
        backend = create(context)
        rows, ids, weights = tokens_of(context, 8)
        options = {"quantize": quantize, "sf_layout": layout, "runtime_max_tokens_per_rank": 8}

        def rounds(rows, global_scale):
            received = backend.dispatch(rows, ids, weights, global_scale=global_scale, **options)
            scales = rows.new_zeros(8, HIDDEN // 16, dtype=torch.float8_e4m3fn)
            packed = backend.combine(
                rows, output_dtype=torch.uint8, output_scales=scales, output_scalar_scale=2.0
            )
            results = [received.hidden_states.clone(), received.hidden_states_scale.clone()]
            grouped = backend.dispatch_grouped(rows, ids, weights, **options)
            backend.combine_grouped(torch.cat([rows, rows]))
            return *results, packed, scales, grouped.hidden_states, grouped.hidden_states_scale

        global_scale = torch.tensor([4.0])
        compiled = torch.compile(rounds, backend="aot_eager", fullgraph=True)
        same_tensors(compiled(rows, global_scale), rounds(rows, global_scale))

        def require_fake_layouts(result):
            backend.combine(rows)

        arguments = (rows, ids, weights, None, None, 1, 8, quantize.name, None, 1.0, int(layout))
        _opcheck(backend, lambda: None, require_fake_layouts, OPS.dispatch.default, *arguments)

    on_one_rank(check)


def test_a_compiled_dispatch_outlives_its_round():
    def check(context):
        backend = create(context)
        rows, ids, weights = tokens_of(context, CAPACITY)

        @torch.compile(backend="aot_eager", fullgraph=True)
        def two_rounds(rows):
            first = backend.dispatch(rows, ids, weights).hidden_states
            backend.combine(first)
            backend.combine(backend.dispatch(rows + 1, ids, weights).hidden_states)
            return first

        assert torch.equal(two_rounds(rows), rows)

    on_one_rank(check)


@pytest.mark.slow
def test_layers_with_an_instance_each_share_one_graph_and_need_no_gradient():
    class Layer(torch.nn.Module):
        def __init__(self, backend):
            super().__init__()
            self.backend = backend
            self.gain = torch.nn.Parameter(torch.ones(HIDDEN, dtype=torch.bfloat16))

        def forward(self, rows, ids, weights):
            return moe_layer(self.backend, rows * self.gain, ids, weights, None)

    def check(context):
        counter = CompileCounterWithBackend("aot_eager")
        rows, ids, weights = tokens_of(context, 5)
        for index in range(3):
            backend = create(context, workspace_name=str(index))
            layer = torch.compile(Layer(backend), backend=counter, fullgraph=True)
            assert torch.equal(layer(rows, ids, weights), rows * gain_of(ids, weights))
            assert backend.counters().rows_sent[0] == 5
        assert counter.frame_count == 1

    on_one_rank(check)


@pytest.mark.slow
def test_split_and_masked_rounds_run_between_graphs():
    def check(context):
        backend = create(context, enable_rank_mask=True)
        rows, ids, weights = tokens_of(context, 5)
        mask = backend.active_rank_mask([0])

        def rounds(rows):
            received = backend.dispatch(rows + 1, ids, weights, wait=False)
            backend.wait()
            buffer = backend.get_combine_input_buffer(rows.dtype)
            rows = backend.combine(buffer.copy_(received.hidden_states * 2))
            received = backend.dispatch(rows, ids, weights, active_rank_mask=mask)
            rows = backend.combine(received.hidden_states * 2, active_rank_mask=mask)
            rows = backend.combine(backend.dispatch(rows, ids).hidden_states, wait=False)
            backend.wait()
            return rows - 1

        assert torch.equal(torch.compile(rounds, backend="aot_eager")(rows), 4 * rows + 3)
        torch.compiler.reset()
        with pytest.raises(torch._dynamo.exc.Unsupported):
            torch.compile(rounds, backend="aot_eager", fullgraph=True)(rows)

    on_one_rank(check)


def test_a_compiled_round_makes_the_same_checks():
    def check(context):
        backend = create(context)
        compiled = torch.compile(moe_layer, backend="aot_eager", fullgraph=True)
        with pytest.raises(ValueError, match="5 tokens exceed this round's maximum of 4"):
            compiled(backend, *tokens_of(context, 5), 4)
        backend.destroy()
        with pytest.raises(RuntimeError, match="destroyed"):
            compiled(backend, *tokens_of(context, 5), 8)

    on_one_rank(check)
