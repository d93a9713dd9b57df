"""The plugin's `MoEEpMegaLayer`, with stand-ins for FlashInfer. tests-engines has the real one."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from format_support import PackedModel, random_pack
from layer_support import Model, Replayed, run

import ep_backends as ep
from ep_backends._engines import mega_plugin
from ep_backends._engines.mega_layer import MegaLayer
from mnnvl_memory import InvalidSetupError, PeerMismatchError
from mnnvl_memory.local import run_ranks

LOCAL, HIDDEN, INNER, TOP_K, CAPACITY = 8, 384, 256, 4, 40


@dataclasses.dataclass
class BlockFp8Config:
    intermediate_size: int = INNER
    top_k: int = TOP_K
    fp8_scale_mode: str = "blockwise"
    gate_up_clamp: float | None = None
    activation_clamp: float | None = None
    combine_format: str = "bf16"


@dataclasses.dataclass
class Mxfp4Config(BlockFp8Config):
    """FlashInfer derives some formats' configs from those of others."""

    fp8_scale_mode: str = "mxfp4_hybrid"


@dataclasses.dataclass
class Nvfp4Config(BlockFp8Config):
    apply_routing_weights_before_fc2: bool = True
    fc1_alpha: torch.Tensor | None = None


@dataclasses.dataclass
class OtherConfig(Mxfp4Config): ...


class TheirLayer:
    def __init__(self, bootstrap, fleet_params, weights, backend):
        self.given = bootstrap, fleet_params, weights, backend

    def create_workspace(self, max_tokens_per_rank, *, knobs=None): ...
    def forward(self, t, *, workspace=None, return_workspace_view=False): ...
    def warmup(self, t=None, *, workspace=None): ...
    def destroy(self): ...


def model_for(ranks, seed=0, **activation):
    """A gate block and its up block have one scale, as vLLM leaves them."""
    model = Model.random(LOCAL * ranks, HIDDEN, INNER, TOP_K, fp8=True, seed=seed, **activation)
    gate_scales, up_scales = model.whole.w13_scale.chunk(2, dim=1)
    up_scales.copy_(gate_scales)
    return model


def transformed(model, context):
    own = range(LOCAL * context.rank, LOCAL * (context.rank + 1))
    w13, w2, w13_scale, w2_scale = model.pack(own)
    rows = [
        half + run + row for run in range(0, INNER, 8) for half in (0, INNER) for row in range(8)
    ]
    w13 = w13.view(torch.uint8)[:, rows].view(w13.dtype)
    w13_scale = w13_scale[:, [row // 128 for row in rows[::128]]]
    return tuple(
        (weight.to(context.device).mT, scale.to(context.device), None, None)
        for weight, scale in ((w13, w13_scale), (w2, w2_scale))
    )


def arguments(context, weights, kernel=None, quantize_input=True):
    ranks = context.world_size
    return (
        ep.BootstrapConfig(ranks, context.rank, device=context.device),
        SimpleNamespace(
            num_experts=LOCAL * ranks, max_tokens_per_rank=CAPACITY, token_hidden_size=HIDDEN
        ),
        None,
        SimpleNamespace(
            megakernel=kernel or BlockFp8Config(),
            quantize_input=quantize_input,
            transformed_weights=weights,
        ),
    )


def tensors(x, ids, weights, output=None, **others):
    return SimpleNamespace(
        hidden_states=x, topk_ids=ids, topk_weights=weights, output=output, **others
    )


class Caller:
    """A `MegaLayer` as `run` and `Replayed` call a layer."""

    def __init__(self, context, weights, kernel=None):
        options = {"comm_backend": context.comm, "timeout_sec": 30}
        self.mega = MegaLayer(*arguments(context, weights, kernel), **options)
        self.device, self.check = context.device, self.mega._layer.check
        if self.device.type == "cuda":  # A cudaMalloc can block behind a peer's waiting kernel.
            sizes = [1 << 19] * 32 + [1 << 26]
            [torch.empty(size, dtype=torch.uint8, device=self.device) for size in sizes]

    def __call__(self, *batch, **options):
        return self.mega.forward(tensors(*batch), **options)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.mega.destroy()


@pytest.mark.quick
def test_two_layers_match_fp64_in_every_workspace(device):
    plain, clamped = model_for(2), model_for(2, seed=1, activation_clamp=0.5)

    def calls(context, layer):
        rank, small = context.rank, layer.mega.create_workspace(8)
        padded = plain.batch(8, 10 + rank)
        padded.ids[0], padded.ids[1, 2] = -1, -1
        context.synchronize()
        layer.mega.warmup(workspace=small)
        yield run(context, layer, plain.batch((CAPACITY, 0)[rank], rank))
        yield run(context, layer, padded, workspace=small)
        yield run(context, layer, plain.batch(0, 0), workspace=small)

    def on_rank(context):
        with (
            Caller(context, transformed(plain, context)) as first,
            Caller(
                context, transformed(clamped, context), BlockFp8Config(gate_up_clamp=0.5)
            ) as second,
        ):
            return list(zip(calls(context, first), calls(context, second), strict=True))

    pairs = [pair for of_rank in run_ranks(on_rank, 2, device=device) for pair in of_rank]
    plain.verify([first for first, _ in pairs])
    clamped.verify([second for _, second in pairs])


@pytest.mark.slow
def test_ranks_with_equal_tokens_send_only_those_between_domains(monkeypatch):
    model = model_for(4)

    def on_rank(context):
        with Caller(context, transformed(model, context)) as layer:
            layer.mega.ranks_have_equal_tokens = True
            model.verify([run(context, layer, model.batch(2, context.rank))])
            return layer.mega._layer.exchange.counters().bytes_sent[context.rank ^ 2]

    monkeypatch.setenv("MNNVL_DOMAIN_SIZE", "2")
    assert all(2 * 3 * HIDDEN < it < 3 * 3 * HIDDEN for it in run_ranks(on_rank, 4, device="cpu"))


def test_weights_that_are_permuted_in_place_reach_a_captured_call(device):
    model = model_for(2)
    order = torch.randperm(model.experts, generator=torch.Generator().manual_seed(0))
    moved = Model(ep.MoEWeightPack(*(it.float()[order].to(it.dtype) for it in model.whole)), TOP_K)

    def on_rank(context):
        batch = model.batch(5, context.rank)
        given, new = transformed(model, context), transformed(moved, context)
        with Caller(context, given) as layer:
            replayed = Replayed(context, layer, batch)
            before = replayed(context, batch)
            for leg, held, wanted in zip(given, layer.mega._transformed, new, strict=True):
                for part in 0, 1:
                    assert held[part].data_ptr() == leg[part].data_ptr()
                    held[part].copy_(wanted[part])
            return before, replayed(context, batch)

    before, after = zip(*run_ranks(on_rank, 2, device=device), strict=True)
    model.verify(before)
    moved.verify(after)


def test_rebound_weights_raise_until_they_are_updated():
    old, new = model_for(1), model_for(1, seed=1)

    def on_rank(context):
        batch = new.batch(5, 0)
        for leg, part in (0, 0), (0, 1), (1, 0), (1, 1):
            # As in vLLM: the scales are parameters, and the matrices are transposes of parameters.
            parameters, wanted = (
                [[torch.nn.Parameter(it, False) for it in (w.mT, scale)] for w, scale, *_ in legs]
                for legs in (transformed(old, context), transformed(new, context))
            )
            with Caller(context, [(w.mT, scale, None, None) for w, scale in parameters]) as layer:
                parameters[leg][part].data = wanted[leg][part].data
                with pytest.raises(RuntimeError, match=r"rebound.*update_weights"):
                    layer(*batch)
                with pytest.raises(AttributeError):
                    layer.mega._transformed = transformed(new, context)
                (w13, w13_scale), (w2, w2_scale) = wanted
                layer.mega.update_weights(w13, w2, w13_scale, w2_scale)
                yield batch, layer(*batch)

    new.verify(*run_ranks(lambda context: list(on_rank(context)), 1, device="cpu"))


def test_ranks_in_different_layers_get_an_error(device):
    model = model_for(2)

    def on_rank(context):
        weights = transformed(model, context)
        with Caller(context, weights) as first, Caller(context, weights) as second:
            with pytest.raises(PeerMismatchError):
                run(context, (first, second)[context.rank], model.batch(3, 0))
            context.comm.barrier()

    run_ranks(on_rank, 2, device=device)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda weight, scale: (weight, scale), r"two of \(weight, scale, None, None\)"),
        (lambda weight, scale: (weight.mT, scale, None, None), "for intermediate_size 256"),
        (lambda weight, scale: (weight.contiguous(), scale, None, None), "must be transposes"),
        (lambda weight, scale: (weight, scale.half(), None, None), "w2_scale must be"),
    ],
)
def test_one_ranks_bad_weights_are_refused_on_all(spoil, message):
    model = model_for(2)

    def on_rank(context):
        fc1, fc2 = transformed(model, context)
        with pytest.raises(InvalidSetupError, match=f"rank 1: .*{message}"):
            Caller(context, (fc1, spoil(*fc2[:2]) if context.rank else fc2))

    run_ranks(on_rank, 2, device="cpu")


def test_a_call_fills_the_given_output_and_refuses_what_it_cannot_honour():
    model = model_for(1, activation_clamp=0.5)

    def on_rank(context):
        batch, kernel = model.batch(9, 0), BlockFp8Config(activation_clamp=0.5)
        with Caller(context, transformed(model, context), kernel) as caller:
            layer, output = caller.mega, torch.empty_like(batch.x)
            small, gone = layer.create_workspace(8), layer.create_workspace(16)
            gone.destroy()
            for message, call in {
                "max_tokens_per_rank": lambda: layer.create_workspace(CAPACITY + 1),
                "9 tokens exceed": lambda: layer(tensors(*batch), workspace=small),
                "has been destroyed": lambda: layer(tensors(*batch), workspace=gone),
                "no workspace view": lambda: layer(tensors(*batch), return_workspace_view=True),
                "takes no fc1_alpha": lambda: layer(tensors(*batch, fc1_alpha=torch.ones(LOCAL))),
                "output must be": lambda: layer(tensors(*batch, output[1:])),
            }.items():
                with pytest.raises(ValueError, match=message):
                    call()
            assert layer(tensors(*batch, output)) is output
        layer.destroy()
        with pytest.raises(RuntimeError, match="destroyed"):
            layer(tensors(*batch))
        return batch, output

    model.verify(run_ranks(on_rank, 1, device="cpu"))


@pytest.fixture
def flashinfer():
    mega_plugin._log_once.cache_clear()
    return SimpleNamespace(
        MoEEpMegaLayer=TheirLayer,
        Sm90PullFp8MegaMoeConfig=BlockFp8Config,
        Sm90_Fp8_Mxfp4_Bf16_PullCutedsl_MegaMoeConfig=Mxfp4Config,
        Nvfp4CutedslMegaMoeConfig=Nvfp4Config,
    )


def test_block_fp8_is_ours_and_the_log_says_so_once(flashinfer, caplog):
    (choose,) = mega_plugin.replacements(flashinfer).values()

    def on_rank(context):
        for clamp in None, 7.0:
            weights = transformed(model_for(1), context)
            layer = choose(*arguments(context, weights, BlockFp8Config(gate_up_clamp=clamp)))
            assert type(layer) is MegaLayer
            assert isinstance(layer, choose)
            layer.destroy()

    run_ranks(on_rank, 1, device="cpu")
    assert caplog.messages == ["mnnvl-stack runs the block-FP8 MoE layers"]


@pytest.mark.parametrize(("inner", "rows"), [(INNER, ep.QuantFormat.DeepSeekFp8), (192, None)])
def test_mxfp4_is_ours_with_fp8_rows_where_they_fit(flashinfer, caplog, inner, rows):
    (choose,) = mega_plugin.replacements(flashinfer).values()
    pack = random_pack("mxfp4", LOCAL, HIDDEN, inner)
    model = PackedModel(pack, TOP_K, dispatch_format=rows)

    def on_rank(context):
        bootstrap, fleet, _, backend = arguments(context, None, Mxfp4Config(inner))
        typed = pack._replace(w2_scale=pack.w2_scale.view(torch.float8_e8m0fnu))
        layer, batch = choose(bootstrap, fleet, typed, backend), model.batch(7, 0)
        assert layer._transformed[0][0] is pack.w13
        output = layer(tensors(*batch))
        layer.destroy()
        return batch, output

    model.verify(run_ranks(on_rank, 1, device="cpu"))
    assert caplog.messages == ["mnnvl-stack runs the MXFP4 MoE layers"]


def test_nvfp4_is_ours_on_hopper_with_each_calls_global_scales(flashinfer, monkeypatch):
    monkeypatch.setattr(mega_plugin, "is_hopper", lambda device: True)
    (choose,) = mega_plugin.replacements(flashinfer).values()
    pack = random_pack("nvfp4", LOCAL, HIDDEN, INNER)
    stored = ep.MoEWeightPack(pack.w13, pack.w2, pack.w13_scale, pack.w2_scale)

    def on_rank(context):
        bootstrap, fleet, _, backend = arguments(context, None, Nvfp4Config())
        layer = choose(bootstrap, fleet, stored, backend)
        for first in pack.w13_global_scale.unbind(1):
            model = PackedModel(pack._replace(w13_global_scale=first[:, None].repeat(1, 2)), TOP_K)
            batch = model.batch(7, 0)
            output = layer(tensors(*batch, fc1_alpha=first, fc2_alpha=pack.w2_global_scale))
            model.verify([(batch, output)])
        with pytest.raises(ValueError, match="needs fc1_alpha and fc2_alpha"):
            layer(tensors(*batch, fc1_alpha=first, fc2_alpha=None))
        layer.destroy()
        backend.megakernel.fc1_alpha = first
        assert type(choose(bootstrap, fleet, stored, backend)) is TheirLayer

    run_ranks(on_rank, 1, device="cpu")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"kernel": OtherConfig()}, "it has a OtherConfig"),
        ({"kernel": Nvfp4Config()}, "ours only on Hopper"),
        ({"kernel": Mxfp4Config()}, "not MXFP4 as a checkpoint stores it"),
        ({"kernel": Mxfp4Config(), "weights": None}, "not MXFP4 as a checkpoint stores it"),
        ({"kernel": BlockFp8Config(fp8_scale_mode="per_tensor")}, "fp8_scale_mode='per_tensor'"),
        ({"kernel": BlockFp8Config(combine_format="fp8")}, "combine_format='fp8'"),
        ({"quantize_input": False}, "already quantised"),
        ({"weights": None}, "no transformed_weights"),
    ],
)
def test_anything_else_reaches_flashinfer_unchanged(
    flashinfer, caplog, changes, reason, monkeypatch
):
    monkeypatch.setattr(mega_plugin, "is_hopper", lambda device: False)
    (choose,) = mega_plugin.replacements(flashinfer).values()
    context = SimpleNamespace(world_size=1, rank=0, device="cpu")
    given = arguments(context, **{"weights": object(), **changes})
    layer = choose(*given)
    assert type(layer) is TheirLayer
    assert isinstance(layer, choose)
    assert all(a is b for a, b in zip(layer.given, given, strict=True))
    assert reason in caplog.text


def test_a_class_that_does_not_fit_is_left_alone(flashinfer, caplog, monkeypatch):
    monkeypatch.setattr(TheirLayer, "destroy", lambda self, wait=True: None)
    assert mega_plugin.replacements(flashinfer) == {}
    assert "MoEEpMegaLayer.destroy takes wait, and ours does not" in caplog.text
