"""Quantised checkpoints: each layout gives its dequantised twin's results, or is refused."""

import copy
import json
from functools import partial

import pytest
import torch
from hf_checkpoints import (
    LAYOUTS,
    PROJECTIONS,
    assert_same_bytes,
    block_fp8,
    compressed,
    modelopt,
    publish,
    tensors_in,
    write_tensors,
)
from hf_models import (
    assert_same_blocks,
    assert_same_experts,
    assert_same_logits,
    config_in,
    experts_of,
    on_meta,
    prompt,
    random_model,
    runs_as_moe_layer,
    shard,
    transformers,
)

from ep_backends.hf import bytes_per_rank, shard_experts
from mnnvl_memory import SetupError
from mnnvl_memory.local import run_ranks

SIZES = {"hidden_size": 128, "num_hidden_layers": 1, "num_experts_per_tok": 2}
EXPERT = "model.layers.0.mlp.experts.{}.weight".format


def small_model(layout=None, **changes):
    if layout == "gpt-oss":
        return random_model("gpt_oss", intermediate_size=128, num_local_experts=4, **SIZES)
    if layout == "DeepSeek-V4":
        return random_model("deepseek_v4", intermediate_size=128, **SIZES)
    sizes = {"moe_intermediate_size": 128, "num_experts": 4, **SIZES, **changes}
    return random_model("qwen3_moe", **sizes)


def publish_small(folder, layout):
    which = {"gpt-oss": r"experts\.\w+_proj$", "DeepSeek-V4": r"\.(w[123]|w[qo]_[ab])\.weight$"}
    model = small_model(layout).bfloat16()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if any(it in name for it in model._keep_in_fp32_modules_strict or ()):
            tensor.data = tensor.data.float()
    return publish(model, folder, LAYOUTS[layout], which.get(layout, PROJECTIONS))


def models_for(folder, ranks, **options):
    return [on_meta(config_in(folder), **options) for _ in range(ranks)]


def assert_loads_exactly(folder, twin, ranks=2):
    models = models_for(folder, ranks, dtype=torch.float32)

    def rank_main(context):
        shard(context, models[context.rank], checkpoint=folder, device="cpu")
        assert_same_logits(context, models[context.rank], twin)

    run_ranks(rank_main, ranks, device="cpu")
    return models


@pytest.mark.parametrize(
    "layout",
    [pytest.param(it, marks=pytest.mark.slow) if it.startswith("CT") else it for it in LAYOUTS],
)
def test_a_layout_gives_its_twins_results_and_is_saved_as_it_came(layout, tmp_path):
    twin = publish_small(tmp_path, layout)
    assert_loads_exactly(tmp_path, twin, ranks=2)
    models = models_for(tmp_path, 3)

    def rank_main(context):
        model = models[context.rank]
        size = bytes_per_rank(model, tmp_path, 3)
        sharded = shard(context, model, checkpoint=tmp_path, device="cpu")
        held = sum(it.nbytes for it in (*model.parameters(), *model.buffers()))
        assert held < size if context.rank else held == size
        (experts,) = experts_of(model)
        assert (experts.down_proj.itemsize, len(experts.down_proj)) == (1, [2, 1, 1][context.rank])
        assert runs_as_moe_layer(sharded) == [True]
        # With block FP8, the layer rounds the tokens and the activations to FP8 too.
        assert_same_experts(context, model, twin, 0.08 if "block" in layout else 0.015)
        sharded.save_pretrained(tmp_path / "again")

    run_ranks(rank_main, 3, device="cpu")
    assert_same_bytes(tensors_in(tmp_path / "again"), tensors_in(tmp_path))
    assert config_in(tmp_path / "again").quantization_config == LAYOUTS[layout][0]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_its_twins_logits_on_ranks_that_do_not_divide_the_experts(layout, tmp_path):
    assert_loads_exactly(tmp_path, publish_small(tmp_path, layout), ranks=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [it for it in LAYOUTS if it.startswith("CT")] + ["ModelOpt NVFP4", "ModelOpt tensor FP8"],
)
def test_compressed_tensors_reads_the_test_checkpoints_as_their_twins(layout):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.entrypoints.convert import ModelOptConverter

    (settings, quantize), generator = LAYOUTS[layout], torch.Generator().manual_seed(0)
    stored, meant = quantize(torch.randn(256, 384, generator=generator))
    tensors = {"up_proj" + ".weight" * (k[:1] != ".") + k: it for k, it in stored.items()}
    if layout.startswith("ModelOpt"):
        converter = ModelOptConverter(quant_algo=settings["quant_algo"])
        tensors, config = converter.process(tensors), converter.update_config(None)
    else:
        config = library.QuantizationConfig.model_validate(settings)
    (scheme,) = config.config_groups.values()
    reader = library.BaseCompressor.get_value_from_registry(scheme.format or config.format)
    read = reader.decompress({k.removeprefix("up_proj."): it for k, it in tensors.items()}, scheme)
    torch.testing.assert_close(read["weight"].float(), meant, rtol=0.01, atol=0)  # It gives BF16.


@pytest.mark.parametrize(
    "layout",
    ["gpt-oss", "block FP8", "CT INT4", pytest.param("DeepSeek-V4", marks=pytest.mark.slow)],
)
def test_transformers_reads_the_test_checkpoints_as_their_twins(layout, tmp_path):
    if layout.startswith("CT"):
        pytest.importorskip("compressed_tensors")
    twin, config = publish_small(tmp_path, layout), config_in(tmp_path)
    config.quantization_config["dequantize"] = True
    read = type(twin).from_pretrained(tmp_path, config=config)
    for name, weight in twin.named_parameters():
        torch.testing.assert_close(read.get_parameter(name).bfloat16(), weight.bfloat16(), msg=name)


@pytest.mark.parametrize("inner", [64, 224, 320])
@pytest.mark.parametrize("is_stacked", [False, True])
def test_fp8_blocks_need_not_divide_the_experts(inner, is_stacked, tmp_path):
    model = small_model(moe_intermediate_size=inner, num_experts=2)
    twin = publish(model, tmp_path, block_fp8(128), save_original_format=not is_stacked)
    assert_loads_exactly(tmp_path, twin, ranks=3)


def test_the_tensors_say_which_layers_are_quantised_however_the_config_lists_them(tmp_path):
    settings, quantize = block_fp8(8)
    kept = [f"model.layers.0.mlp.experts.{e}.{it}_proj" for e in range(8) for it in ("gate", "up")]
    layout = settings | {"modules_to_not_convert": kept}, quantize
    which = r"(layers\.1\..*_proj|down_proj)\.weight$"
    assert_loads_exactly(tmp_path, publish(random_model("qwen3_moe"), tmp_path, layout, which))


def test_an_fp8_embedding_and_modelopts_older_config_load(tmp_path):
    layout = LAYOUTS["ModelOpt tensor FP8"]
    twin = publish(small_model(), tmp_path, layout, f"{PROJECTIONS}|embed_tokens")
    twin.config.save_pretrained(tmp_path)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    model = assert_loads_exactly(tmp_path, twin, ranks=1)[0]
    assert model.model.embed_tokens.weight.itemsize == 1
    experts_of(model)[0]._sharded_experts.save_pretrained(tmp_path / "again")
    assert_loads_exactly(tmp_path / "again", twin, ranks=1)
    (tmp_path / "hf_quant_config.json").unlink()
    pasted = {"quant_method": "modelopt", "quantization": {"quant_algo": "FP8"}}
    config = twin.config.to_dict() | {"quantization_config": pasted}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_loads_exactly(tmp_path, twin, ranks=1)


@pytest.mark.parametrize("layout", ["block FP8", "CT channel FP8", "CT tensor FP8", "CT NVFP4"])
def test_a_quantised_shared_expert_is_fused_and_saved_as_it_came(layout, tmp_path):
    sizes = {"num_experts": 2, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 256}
    sizes["tie_word_embeddings"] = True
    twin = publish(
        random_model("qwen2_moe", **sizes, **SIZES).bfloat16(), tmp_path, LAYOUTS[layout]
    )
    models = models_for(tmp_path, 2)

    @torch.no_grad()
    def rank_main(context):
        sharded = shard(context, models[context.rank], checkpoint=tmp_path, device="cpu")
        assert sharded._layers[0].shared_term.is_in_layer
        assert_same_blocks(context, models[context.rank], twin, 0.08 if "block" in layout else 0.02)
        sharded.save_pretrained(tmp_path / "again")

    run_ranks(rank_main, 2, device="cpu")
    assert_same_bytes(tensors_in(tmp_path / "again"), tensors_in(tmp_path))


def changed(key, change):
    return lambda tensors: tensors.update({key: change(tensors.get(key))})


def plain_expert(tensors):
    del tensors[EXPERT("1.up_proj") + "_scale_inv"]
    tensors[EXPERT("1.up_proj")] = torch.zeros(128, 128)


def without(ending):
    return lambda tensors: tensors.pop(EXPERT("3.up_proj") + ending)


def added(ending):
    return changed(EXPERT("3.up_proj") + ending, lambda _: torch.zeros(4, dtype=torch.int32))


INT4 = partial(compressed, "pack-quantized", "int")
REFUSALS = {
    "block FP8": [
        (without("_scale_inv"), r"3.up_proj.weight is F8_E4M3 \[128, 128\], and has no scale"),
        (changed(EXPERT("3.up_proj") + "_scale_inv", lambda it: it.repeat(2, 2)), "no grid of 128"),
        (plain_expert, "1.up_proj.weight is not, but both are in"),
        (None, "is not quantised: build the model from the checkpoint's config"),
        (block_fp8("128")[0], "weight_block_size must be two whole numbers"),
        ({"quant_method": "awq"}, "quant_method is 'awq'"),
        (block_fp8(128)[0] | {"dequantize": True}, "leave out dequantize"),
    ],
    "CT INT4": [
        (added("_zero_point"), "no place for .*3.up_proj.weight_zero_point"),
        (added("_g_idx"), "no place for .*3.up_proj.weight_g_idx"),
        (without("_scale"), "no place for .*3.up_proj.weight_packed"),
        (INT4(4, "group", symmetric=False), "zero point"),
        (INT4(4, "group", actorder="group"), "actorder"),
        (INT4(8, "group"), "int8 weights are not implemented"),
        (INT4(4, "group") | {"transform_config": {"config_groups": {}}}, "transform_config"),
        ({"quant_method": "compressed-tensors"}, "no config_groups"),
    ],
    "ModelOpt NVFP4": [
        (without("_scale_2"), "3.up_proj.weight_scale_2 is missing"),
        (modelopt("NVFP4_AWQ"), "quant_algo is 'NVFP4_AWQ'"),
    ],
}


@pytest.mark.parametrize("layout", REFUSALS)
def test_what_is_unknown_or_half_described_is_refused_by_name_on_every_rank(layout, tmp_path):
    publish_small(tmp_path, layout)
    sound = tensors_in(tmp_path)
    for damage, cause in REFUSALS[layout]:
        models, tensors = models_for(tmp_path, 2), dict(sound)
        if callable(damage):
            damage(tensors)
        else:
            for model in models:
                model.config.quantization_config = damage
        write_tensors(tmp_path, tensors)

        def rank_main(context, model_of=models, cause=cause):
            with pytest.raises(SetupError, match=f"on ranks 0, 1: .*{cause}"):
                shard(context, model_of[context.rank], checkpoint=tmp_path, device="cpu")
            assert {(it.is_meta, it.itemsize) for it in model_of[context.rank].parameters()} == {
                (True, 2)
            }

        run_ranks(rank_main, 2, device="cpu")


def test_quantised_weights_are_not_cast_in_silence(tmp_path):
    twin = publish_small(tmp_path, "block FP8")
    (model,) = models_for(tmp_path, 1)

    def rank_main(context):
        sharded = shard(context, model, checkpoint=tmp_path, device="cpu")
        with pytest.raises(ValueError, match="a state dict must be quantised as the model is"):
            model.load_state_dict(twin.state_dict(), strict=False)
        state = copy.deepcopy(model.state_dict())
        state["model.layers.0.mlp.experts.down_proj_scale_inv"] *= 2
        experts_of(twin)[0].down_proj.data *= 2
        model.load_state_dict(state)
        assert_same_experts(context, model, twin, 0.08)
        model.to(torch.bfloat16)
        with pytest.raises(SetupError, match=r"was converted to torch\.bfloat16"):
            sharded.save_pretrained(tmp_path / "again")
        with pytest.raises(SetupError, match=r"were converted to torch\.bfloat16"):
            model(prompt(0, 2))

    run_ranks(rank_main, 1, device="cpu")


def test_a_compressed_tensors_model_that_transformers_has_loaded_runs_or_is_refused(tmp_path):
    pytest.importorskip("compressed_tensors")
    twins = {it: publish_small(tmp_path / it, it) for it in ("CT INT4", "CT NVFP4")}
    load = transformers.AutoModelForCausalLM.from_pretrained
    int4, nvfp4 = ([load(tmp_path / it) for _ in range(2)] for it in twins)

    def rank_main(context):
        shard(context, int4[context.rank])
        int4[context.rank].generate(prompt(context.rank, 3), max_new_tokens=2)
        assert_same_experts(context, int4[context.rank], twins["CT INT4"])
        with pytest.raises(SetupError, match=r"without their global scales: .* `checkpoint`"):
            shard(context, nvfp4[context.rank])

    run_ranks(rank_main, 2, device="cpu")


@pytest.mark.parametrize("inner", [128, 64])
def test_a_block_fp8_model_that_transformers_has_loaded_runs_or_is_refused(
    inner, tmp_path, monkeypatch
):
    twin = publish(small_model(moe_intermediate_size=inner), tmp_path, block_fp8(128))
    # Without a GPU, it would dequantise the model.
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
    models = [type(twin).from_pretrained(tmp_path) for _ in range(2)]

    def rank_main(context):
        if inner == 64:
            with pytest.raises(SetupError, match=r"both gate and up rows .* `checkpoint`"):
                shard(context, models[context.rank])
        else:
            shard(context, models[context.rank])
            assert_same_logits(context, models[context.rank], twin)

    run_ranks(rank_main, 2, device="cpu")


@torch.inference_mode()
def generate_and_compare(context, folder, layouts):
    results = {}
    for layout in layouts:
        twin = torch.load(folder / layout / "twin.pt", weights_only=False)
        model = on_meta(config_in(folder / layout))
        options = {"checkpoint": folder / layout, "device": context.device}
        sharded = shard_experts(model, max_tokens_per_rank=16, **options)
        assert_same_experts(context, model, twin, 0.08 if "block" in layout else 0.015)
        given = prompt(context.rank, [21, 3][context.rank]).to(context.device)
        count = [4, 7][context.rank]
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        output = model.generate(given, max_new_tokens=count, **options)
        found = torch.cat(output.logits).cpu()
        wanted = twin(output.sequences.cpu()).logits[0, -count - 1 : -1]
        error = ((found - wanted).norm(dim=1) / wanted.norm(dim=1)).max().item()
        results[layout] = [it.backend_name for it in sharded.backends], error
        sharded.destroy()
    return results


def published_with_sure_picks(folder, layout):
    """Every token picks all experts, so that rounding cannot change which."""
    sizes = {"hidden_size": 256, "num_experts_per_tok": 4, "head_dim": 64}
    if layout == "gpt-oss":
        model = random_model("gpt_oss", intermediate_size=128, num_local_experts=4, **sizes)
    else:
        model = random_model("qwen3_moe", moe_intermediate_size=128, num_experts=4, **sizes)
    for name, weight in model.named_parameters():
        weight.data *= 1 if "norm" in name else 0.25 if "_proj" in name else 0.1
    which = r"experts\.\w+_proj$" if layout == "gpt-oss" else PROJECTIONS
    twin = publish(model.bfloat16(), folder / layout, LAYOUTS[layout], which)
    torch.save(twin, folder / layout / "twin.pt")


@pytest.mark.slow
@pytest.mark.parametrize(
    "layouts", [["block FP8", "gpt-oss"], ["CT INT4", "ModelOpt NVFP4"]], ids=str
)
def test_a_checkpoint_generates_through_the_one_launch_kernel(layouts, device, tmp_path):
    for layout in layouts:
        published_with_sure_picks(tmp_path, layout)
    options = {"mode": "processes", "device": device}
    has_kernel = device == "cuda" and torch.cuda.get_device_capability()[0] == 9
    for results in run_ranks(generate_and_compare, 2, tmp_path, layouts, **options):
        for layout, (backends, error) in results.items():
            assert backends == ["one_launch" if has_kernel else "nvlink_one_sided"], layout
            assert error < (0.08 if "block" in layout else 0.03), layout
