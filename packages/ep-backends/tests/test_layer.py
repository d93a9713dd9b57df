"""`MoELayer` against FP64: shapes, routings, graphs, refusals and its life."""

import time
from unittest import mock

import pytest
import torch
from layer_support import BF16, FP8, Model, Replayed, run

import ep_backends as ep
from ep_backends._layer import local
from mnnvl_memory import InvalidSetupError, PeerMismatchError, PeerTimeoutError, SetupError
from mnnvl_memory.local import RankContext, run_ranks

GPT_OSS = {"activation_clamp": 1.5, "activation_alpha": 1.702, "activation_beta": 1.0}
# On a GPU, Triton compiles for each shape and number of local experts: hence eight of them.
MODELS = {
    "bf16": lambda ranks: Model.random(3 * ranks + 2, 136, 72, 4),
    "fp8": lambda ranks: Model.random(8 * ranks, 384, 256, 4, fp8=True),
    "fp8_portable": lambda ranks: Model.random(
        8 * ranks, 384, 256, 4, fp8=True, backend="nvlink_one_sided"
    ),
    "odd": lambda ranks: Model.random(8 * ranks, 75, 37, 3, **GPT_OSS),
    "clamped": lambda ranks: Model.random(3 * ranks, 128, 64, 3, **GPT_OSS),
    "few": lambda ranks: Model.random(2, 64, 32, 2),
}
SMALL = Model.random(6, 64, 32, 2)
SMALL_FP8 = Model.random(6, 128, 128, 2, fp8=True)
CAPACITY = 40


def hard_batches(model, rank, ranks):
    """Uneven and empty ranks, every pick on one expert, and ids that name none."""
    yield model.batch((CAPACITY, 0, 7, 1)[rank % 4], rank)
    yield model.batch(0, 0)
    crowded = model.batch(CAPACITY, 100 + rank)
    yield crowded._replace(ids=torch.full_like(crowded.ids, model.experts - 1))
    x, ids, weights = model.batch(9, 200 + rank)
    ids = ids.long()
    ids[0], ids[1, 0], ids[2, 1], ids[3, 0] = -1, model.experts, -7, 2**32
    yield type(crowded)(x, ids, weights.to(BF16))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        *(("bf16", ranks) for ranks in (1, 2, 4, 8)),
        *(
            pytest.param(kind, ranks, marks=[pytest.mark.slow] * (ranks > 2))
            for kind in ("fp8", "fp8_portable")
            for ranks in (1, 2, 4, 8)
        ),
        *(("odd", 2), ("clamped", 2), ("few", 4)),
    ],
)
def test_the_layer_matches_fp64(device, kind, ranks):
    model = MODELS[kind](ranks)

    def on_rank(context):
        rank = context.rank
        with model.create(context, CAPACITY) as layer:
            results = [run(context, layer, it) for it in hard_batches(model, rank, ranks)]
            results.append(run(context, layer, model.batch(3, rank), runtime_max_tokens_per_rank=3))
            replayed = Replayed(context, layer, model.batch(5 * (rank != 1), 0))
            launch = replayed.launch
            replayed.launch = lambda: (time.sleep(0.05 * (rank == ranks - 1)), launch())
            for seed, hot in enumerate([(), (0, 1)]):
                batch = model.batch(5 * (rank != 1), 300 + 10 * rank + seed, hot)
                results.append(replayed(context, batch))
            return results

    model.verify([it for results in run_ranks(on_rank, ranks, device=device) for it in results])


@pytest.mark.parametrize("kind", ["bf16", "fp8"])
def test_the_tolerance_catches_a_wrong_expert_and_a_scale_that_is_off(kind):
    model = MODELS[kind](1)
    batch = model.batch(20, 0)
    right = model.reference(batch)
    model.verify([(batch, right.to(BF16))])
    with pytest.raises(AssertionError, match="scaled by"):
        model.verify([(batch, right * 1.01)])
    ids = batch.ids.clone()
    ids[7, 2] = (ids[7, 2] + 1) % model.experts
    with pytest.raises(AssertionError, match="a token is off"):
        model.verify([(batch, model.reference(batch._replace(ids=ids)))])


@pytest.mark.parametrize("backend", ["nvlink_two_sided", ep.CakeAlltoAllConfig()])
def test_every_exchange_gives_the_same_bits(backend):
    def on_rank(context):
        batch = SMALL.batch(5, context.rank)
        with SMALL.create(context) as usual, SMALL.create(context, backend=backend) as other:
            assert other.exchange.backend_name == ep.communication_backend_name(backend)
            assert torch.equal(usual(*batch), other(*batch))

    run_ranks(on_rank, 2, device="cpu")


def test_a_batch_too_large_for_one_round_takes_several(device, monkeypatch):
    monkeypatch.setattr(local, "_SCRATCH_BYTES", 7 * 2 * 2 * 448)

    def on_rank(context):
        with SMALL.create(context) as layer:
            assert layer.exchange.params.max_tokens_per_rank == 7
            return run(context, layer, SMALL.batch((32, 9)[context.rank], context.rank))

    SMALL.verify(run_ranks(on_rank, 2, device=device))


@pytest.mark.parametrize("kind", ["fp8", "fp8_portable"])
def test_a_nan_stays_in_its_token(device, kind):
    model = MODELS[kind](1)

    def on_rank(context):
        batch = model.batch(6, 0)
        with model.create(context, activation_clamp=3.0) as layer:
            clean = run(context, layer, batch)[1]
            batch.x[2, 5] = torch.nan
            dirty = run(context, layer, batch)[1]
        assert dirty[2].isnan().all()
        assert torch.equal(dirty[[0, 1, 3, 4, 5]], clean[[0, 1, 3, 4, 5]])

    run_ranks(on_rank, 1, device=device)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bf16", "fp8", "fp8_portable"])
def test_on_one_rank_a_token_has_the_same_bits_in_any_batch_and_the_host_never_waits(kind):
    model = MODELS[kind](1)

    def on_rank(context):
        batch = model.batch(600, 0).to(context.device)
        with model.create(context, 600) as layer:
            torch.cuda.set_sync_debug_mode("error")
            try:
                whole = layer(*batch)
                alone = layer(*(it[77:78] for it in batch), runtime_max_tokens_per_rank=1)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            model.verify([(batch, whole)])
            assert torch.equal(alone, whole[77:78])

    run_ranks(on_rank, 1, device="cuda")


def test_layers_share_a_workspace_and_read_their_weights_in_place(device):
    other = Model.random(6, 64, 32, 2, seed=1)

    def on_rank(context):
        batch = SMALL.batch(8, context.rank)
        with SMALL.create(context) as first:
            weights = SMALL.pack(first.local_experts, context.device)
            with SMALL.create(context, weights=weights) as second:
                assert first._owner.workspace is second._owner.workspace
                for ours, new in zip(weights[:2], other.pack(first.local_experts), strict=False):
                    ours.copy_(new)
                other.verify([run(context, second, batch)])
            SMALL.verify([run(context, first, batch)])
        first.destroy()
        with pytest.raises(RuntimeError, match="destroyed"):
            first(*batch.to(context.device))

    run_ranks(on_rank, 2, device=device)


def test_it_compiles_as_one_graph_for_any_token_count():
    @torch.no_grad()
    def on_rank(context):
        with SMALL.create(context) as layer, SMALL.create(context, redundant_experts=1) as second:
            graphs = []

            def block(layer, x, ids, weights):
                return layer(x * 2, ids, weights, runtime_max_tokens_per_rank=x.shape[0]) + 1

            def counting(graph, inputs):
                graphs.append(graph)
                return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

            compiled = torch.compile(block, fullgraph=True, backend=counting, dynamic=True)
            for tokens, it in (5, layer), (9, layer), (7, second):
                batch = SMALL.batch(tokens, tokens)
                assert torch.equal(compiled(it, *batch), block(it, *batch))
            assert len(graphs) == 1

    run_ranks(on_rank, 1, device="cpu")


def _bad_creations(good, fp8):
    w13, w2, _, _ = good
    yield "w13 must be .* \\[3, 64, 64\\]", {"weights": good._replace(w13=w13[:2])}
    yield "w2 must be .* \\[3, 64, 32\\]", {"weights": good._replace(w2=w2[:, :48])}
    yield "w2 must be \\[experts", {"weights": good._replace(w2=w2[0])}
    yield "bfloat16 or float8", {"weights": ep.MoEWeightPack(w13.half(), w2.half())}
    yield "w13 must be torch.bfloat16", {"weights": good._replace(w13=w13.float())}
    yield "take no w2_scale", {"weights": good._replace(w2_scale=torch.ones(3, 1, 1))}
    yield "divide by 128", {"weights": ep.MoEWeightPack(w13.to(FP8), w2.to(FP8))}
    yield "w13 must be contiguous", {"weights": good._replace(w13=w13.mT)}
    yield "w2 is on meta", {"weights": good._replace(w2=w2.to("meta"))}
    yield "an MoEWeightPack", {"weights": [w13, w2]}
    yield "activation_clamp must be positive", {"activation_clamp": 0}
    yield "must be finite", {"activation_alpha": float("nan")}
    yield "redundant_experts must be", {"redundant_experts": -1}
    yield "can hold 8192 experts and spare slots", {"redundant_experts": 18000}
    yield "cannot run this layer: it needs a Hopper GPU", {"backend": "One_Launch"}
    yield "w13_scale must be a torch.float32 tensor", {"weights": fp8._replace(w13_scale=None)}
    yield "w2_scale must be .* \\[1, 1, 1\\]", {"weights": fp8._replace(w2_scale=torch.ones(1))}


def test_bad_weights_on_one_rank_are_an_error_on_every_rank():
    fp8 = Model.random(2, 128, 128, 1, fp8=True)

    def on_rank(context):
        for message, bad in _bad_creations(SMALL.pack(range(3)), fp8.pack(range(1))):
            model = fp8 if "_scale must" in message else SMALL
            with pytest.raises(InvalidSetupError, match=f"rank 1: .*{message}"):
                model.create(context, **(bad if context.rank == 1 else {}))
        for name, (model, options) in {
            "intermediate": (Model.random(6, 64, 16, 2), {}),
            "activation_beta": (SMALL, {"activation_beta": 1}),
            "redundant_experts": (SMALL, {"redundant_experts": 2}),
        }.items():
            with pytest.raises(PeerMismatchError, match=f"{name} is"):
                model.create(context, **options) if context.rank else SMALL.create(context)
        with pytest.raises(PeerMismatchError, match="format is"):
            Model.random(2, 128, 128, 1, fp8=bool(context.rank)).create(context)

    run_ranks(on_rank, 2, device="cpu")


def test_a_refused_call_changes_nothing():
    def on_rank(context):
        x, ids, weights = batch = SMALL.batch(4, context.rank)
        with SMALL.create(context, 8) as layer:
            for message, bad in (
                ("x must be bfloat16", (x.float(), ids, weights)),
                ("x must be bfloat16", (x[:, :32], ids, weights)),
                ("exceed", SMALL.batch(9, 0)),
                ("int32 or int64", (x, ids.float(), weights)),
                ("topk_ids must be", (x, ids[:3], weights)),
                ("params.top_k", (x, ids.repeat(1, 2), weights.repeat(1, 2))),
                ("topk_weights has", (x, ids, weights[:, :1])),
            ) * context.rank:
                with pytest.raises((ValueError, TypeError), match=message):
                    layer(*bad)
            return run(context, layer, batch)

    SMALL.verify(run_ranks(on_rank, 2, device="cpu"))


def test_running_out_of_memory_between_the_exchanges_can_be_recovered():
    def on_rank(context):
        batch = SMALL.batch(4, context.rank)
        with SMALL.create(context, timeout_sec=1) as layer:
            working = layer._local.experts._second
            if context.rank == 1:
                layer._local.experts._second = mock.Mock(side_effect=torch.OutOfMemoryError)
            with pytest.raises((PeerTimeoutError, torch.OutOfMemoryError)[context.rank]):
                layer(*batch)
            layer._local.experts._second = working
            with pytest.raises(RuntimeError, match=("rank 1", "must call recover")[context.rank]):
                layer(*batch)
            layer.recover([0, 1], context.comm)
            return run(context, layer, batch)

    SMALL.verify(run_ranks(on_rank, 2, device="cpu"))


@pytest.mark.parametrize("model", [SMALL, SMALL_FP8], ids=["bf16", "fp8"])
def test_a_graph_outlives_a_checkpoint_a_timeout_and_a_recovery(device, model):
    def on_rank(context):
        batch, alone = model.batch(6, context.rank), context.comm.Split(context.rank, 0)
        with model.create(context, timeout_sec=1) as layer:
            replayed = Replayed(context, layer, batch)
            layer.checkpoint_prepare()
            with pytest.raises(RuntimeError, match="suspended"):
                layer(*batch.to(context.device))
            layer.checkpoint_restore(context.comm)
            model.verify([replayed(context, batch)])
            if context.rank == 0:
                survivor = RankContext(alone, context.device)
                with pytest.raises(PeerTimeoutError, match="rank 1"):
                    replayed(survivor, batch)
                with pytest.raises(SetupError, match=r"experts \[3, 4, 5\] have no copy"):
                    layer.recover([0], alone)
                layer.recover([0], alone, allow_missing=True)
                kept = batch._replace(ids=batch.ids.masked_fill(batch.ids > 2, -1))
                model.verify([(kept, replayed(survivor, batch)[1])])
            context.comm.barrier()
            layer.recover([0, 1], context.comm)
            model.verify([replayed(context, batch)])

    run_ranks(on_rank, 2, device=device)
