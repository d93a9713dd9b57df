"""What is particular to the one-launch kernel. `test_layer.py` runs it as well, through "auto"."""

import logging
import random
from dataclasses import replace

import pytest
import torch
from layer_support import Batch, Model, Replayed, run
from test_layer_recovery import among

from ep_backends._layer import local
from mnnvl_memory import InvalidSetupError, PeerTimeoutError, SetupError
from mnnvl_memory.devices import bytes_at
from mnnvl_memory.local import run_ranks
from mnnvl_memory.timing import capture_graph
from moe_a2a.one_launch import Variant, _rounds

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _only_on_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


def model_of(experts, hidden, inner, top_k, **options):
    options = {"backend": "one_launch", "timeout_sec": 5, **options}
    return Model.random(experts, hidden, inner, top_k, fp8=True, **options)


def verify_on_ranks(model, ranks, capacity, batches_of, **options):
    def on_rank(context):
        with model.create(context, capacity, **options) as layer:
            return [run(context, layer, it) for it in batches_of(context.rank)]

    model.verify([it for results in run_ranks(on_rank, ranks, device="cuda") for it in results])


@pytest.mark.parametrize(
    ("ranks", "shape", "options"),
    [
        (3, (7, 128, 128, 2), {"activation_clamp": 1.5, "activation_beta": 1.0}),
        (4, (2, 256, 384, 2), {"activation_alpha": 1.702}),
        (2, (70, 1152, 128, 32), {"num_sms": 3}),
        (1, (256, 128, 128, 1), {"num_sms": 1, "enable_pdl": False}),
    ],
    ids=["one step", "ranks without experts", "top-32", "one block"],
)
def test_shapes_at_the_edges(ranks, shape, options):
    model = model_of(*shape, **options)
    verify_on_ranks(model, ranks, 50, lambda rank: [model.batch(50 - 9 * rank, rank)] * 2)


def test_tiles_of_every_width_on_one_rank():
    model = model_of(3, 384, 256, 1)

    def batches(rank):
        for tokens in (*range(1, 140, 15), 16, 128, 129, 2500):
            batch = model.batch(tokens, tokens)
            yield batch._replace(ids=batch.ids * (tokens > 2000))

    verify_on_ranks(model, 1, 2500, batches)


def test_so_few_blocks_that_the_two_gemms_take_many_turns():
    model = model_of(4, 256, 128, 4, num_sms=2)
    verify_on_ranks(model, 2, 1500, lambda rank: [model.batch(1500, rank)])


@pytest.mark.quick
def test_ranks_that_send_in_two_waves_meet_ranks_that_send_in_one(monkeypatch):
    monkeypatch.setattr(_rounds, "_SPLIT_VALUES", 100 * 256)
    model = model_of(40, 256, 128, 3)

    def batches(rank):
        return [
            model.batch((300, 5, 120, 0)[(rank + turn) % 4], 4 * turn + rank) for turn in (0, 1)
        ]

    verify_on_ranks(model, 4, 300, batches)


def test_a_large_batch_takes_one_launch_and_inputs_may_be_strided(monkeypatch):
    monkeypatch.setattr(local, "_SCRATCH_BYTES", 7 * 2 * 2 * 1024)
    model = model_of(4, 128, 128, 2)

    def on_rank(context):
        batch = model.batch((32, 9)[context.rank], context.rank)
        x, ids, weights = batch.to(context.device)
        shifted = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
        strided = Batch(*(it.T.contiguous().T for it in (x, ids.long(), weights)))
        with model.create(context) as layer:
            assert layer.exchange.params.max_tokens_per_rank == 32
            outputs = [run(context, layer, it)[1] for it in (strided, Batch(shifted, ids, weights))]
        assert torch.equal(*outputs)
        return batch, outputs[0]

    model.verify(run_ranks(on_rank, 2, device="cuda"))


def test_a_token_has_the_same_bits_at_any_number_of_ranks_and_under_any_placement():
    model = model_of(16, 256, 128, 4)
    batch = model.batch(200, 0, hot=(0, 1))

    def on_rank(context, spare):
        with model.create(context, 200, redundant_experts=spare) as layer:
            outputs = [run(context, layer, batch)[1]]
            if spare:
                before = layer.placement
                assert layer.rebalance() != before
                outputs.append(run(context, layer, batch)[1])
            return outputs

    ((alone,),) = run_ranks(on_rank, 1, 0, device="cuda")
    model.verify([(batch, alone)])
    for outputs in run_ranks(on_rank, 4, 8, device="cuda"):
        assert all(torch.equal(it, alone) for it in outputs)


def test_five_thousand_disturbed_rounds_give_the_bits_of_a_quiet_one(monkeypatch):
    """Two layers share the workspace, so a stale row or result differs from the right one."""
    monkeypatch.setattr(_rounds, "_SPLIT_VALUES", 100 * 256)
    models = [model_of(24, 256, 256, 4, seed=it) for it in range(2)]

    def on_rank(context):
        own, batch = random.Random(context.rank), models[0].batch(400, context.rank)
        given = batch.to(context.device)
        with models[0].create(context, 400) as first, models[1].create(context, 400) as second:
            layers, results = (first, second), []
            quiet = [run(context, it, batch)[1].to(context.device) for it in layers]

            def rounds():
                for turn in range(100):
                    start = own.randrange(200)
                    part = slice(start, start + own.choice([0, 1, 9, 60, 200]))
                    if own.random() < 0.2:
                        torch.cuda._sleep(own.randint(1, 60_000))
                    output = layers[turn % 2](*(it[part] for it in given))
                    results.append((output, quiet[turn % 2][part]))

            graph = capture_graph(context, rounds)
            for _ in range(50):
                graph.replay()
                context.synchronize()
                assert torch.equal(*(torch.cat(it) for it in zip(*results, strict=True)))
                context.synchronize()
            first.check()

    run_ranks(on_rank, 4, device="cuda")


def test_a_lost_rank_is_named_and_the_others_give_nan_until_a_replacement_joins(caplog):
    model = model_of(6, 128, 128, 2, timeout_sec=0.3, redundant_experts=3)

    def on_rank(context):
        old, left, new = (among(context, it) for it in ([0, 1, 2], [0, 1], [0, 1, 3]))
        batch, layer = model.batch(9, context.rank), old and model.create(old)
        replayed = old and Replayed(old, layer, batch)
        context.synchronize()
        for _ in range(2 * bool(left)):
            with pytest.raises(PeerTimeoutError, match="rank 2"):
                replayed(left, batch)
            assert replayed.output.cpu().isnan().all()
        context.synchronize()
        if left:
            layer.recover(range(3), new.comm, load_expert=model.load_expert)
            model.verify([replayed(new, batch)])
        elif new:
            layer = model.create(new)
            model.verify([run(new, layer, batch)])
        context.synchronize()
        layer.destroy()

    with caplog.at_level(logging.ERROR):
        run_ranks(on_rank, 4, device="cuda")
    assert "a round has failed on rank 0" in caplog.text


def test_experts_give_nan_while_their_layer_has_failed():
    model = model_of(4, 128, 128, 2)

    def on_rank(context):
        with model.create(context) as layer:
            replayed = Replayed(context, layer, model.batch(5, 0))
            layer._membership.fail("a test says so")
            replayed.launch()
            assert replayed.output.cpu().isnan().all()

    run_ranks(on_rank, 1, device="cuda")


def test_an_engine_may_take_back_what_torch_gave_the_layer_at_creation():
    """vLLM creates it while it loads weights, and restores only those after a deep sleep."""
    model = model_of(4, 128, 128, 2)

    def on_rank(context):
        weights, region = model.pack(range(4), context.device), torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(region):
            layer = model.create(context, weights=weights)
        for segment in region.snapshot():
            bytes_at(segment["address"], segment["total_size"], context.device).zero_()
        with layer:
            model.verify([run(context, layer, model.batch(5, 0))])

    run_ranks(on_rank, 1, device="cuda")


def test_auto_leaves_the_kernel_to_layers_that_have_the_gpu_to_themselves(monkeypatch):
    fp8, odd = Model.random(8, 384, 256, 4, fp8=True), Model.random(8, 128, 96, 4)

    def on_rank(context):
        def chosen(model, **options):
            with model.create(context, **options) as layer:
                return layer.exchange.backend_name

        assert chosen(fp8) == chosen(Model.random(8, 128, 64, 4)) == "one_launch"
        assert chosen(odd) == chosen(fp8, num_sms=8) == "nvlink_one_sided"
        for reason, model, options in (
            ("sizes that divide by 64", odd, {}),
            ("does not take sync_protocol", fp8, {"sync_protocol": "fence"}),
            ("at most 256 experts per rank", Model.random(257, 128, 128, 1, fp8=True), {}),
        ):
            with pytest.raises(InvalidSetupError, match=reason):
                chosen(model, backend="one_launch", **options)
        monkeypatch.setenv("MNNVL_NUM_SMS", "8")
        assert chosen(fp8) == "nvlink_one_sided"

    run_ranks(on_rank, 1, device="cuda")


def test_auto_takes_the_portable_path_where_the_kernel_may_not_be_compiled(monkeypatch, caplog):
    model = Model.random(2, 128, 64, 1)
    library = Variant.library
    monkeypatch.setattr(Variant, "library", lambda it: replace(library(it), name="never_built"))

    def on_rank(context):
        model.create(context, backend="nvlink_one_sided").destroy()  # Its kernels are built now.
        monkeypatch.setenv("MNNVL_NO_COMPILE", "1")
        with model.create(context) as layer:
            assert layer.exchange.backend_name == "nvlink_one_sided"
            model.verify([run(context, layer, model.batch(5, 0))])
        with pytest.raises(SetupError, match="MNNVL_NO_COMPILE"):
            model.create(context, backend="one_launch")

    run_ranks(on_rank, 1, device="cuda")
    assert "takes the slower, portable path: never_built is not built" in caplog.text


def test_it_runs_in_a_compiled_graph():
    model = model_of(4, 384, 128, 2)

    def on_rank(context):
        batch = model.batch(150, 0)
        with model.create(context, 150) as layer:
            compiled = torch.compile(lambda *it: layer(*it), fullgraph=True, backend="aot_eager")
            model.verify([(batch, compiled(*batch.to(context.device)))])

    run_ranks(on_rank, 1, device="cuda")
