"""Small transformers models with random weights, and checkpoints of them."""

import copy

import pytest
import torch

from ep_backends import MoELayer
from ep_backends.hf import shard_experts

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

VOCABULARY = 64
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
QWEN = {"num_experts": 8, "moe_intermediate_size": 16}
DEEPSEEK = {"n_routed_experts": 8, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
LATENT_ATTENTION = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
FAMILIES = {
    "mixtral": {"num_local_experts": 8},
    "granitemoe": {"num_local_experts": 8},
    "phimoe": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "olmoe": {"num_experts": 8},
    "qwen2_moe": {**QWEN, "shared_expert_intermediate_size": 16},
    "qwen3_moe": QWEN,
    "deepseek_v3": {**DEEPSEEK, **LATENT_ATTENTION, "n_group": 2, "topk_group": 1},
    "glm4_moe": {**DEEPSEEK, "head_dim": 16},
    # Biases, transposed weights and an interleaved gate.
    "gpt_oss": {"num_local_experts": 8, "head_dim": 16},
}
INDEXER = {"index_n_heads": 2, "index_head_dim": 16}
# Each has an activation, or a place for its experts, that none above has.
NEWER_FAMILIES = {
    "deepseek_v4": {
        **INDEXER,
        **{"n_routed_experts": 4, "swiglu_limit": 2.0},
        **{"num_key_value_heads": 1, "head_dim": 64, "q_lora_rank": 16},
        **{"o_groups": 2, "o_lora_rank": 16, "mlp_layer_types": ["moe"], "num_hidden_layers": 1},
    },
    "minimax_m3_vl_text": {
        **INDEXER,
        **{"num_local_experts": 8, "head_dim": 16, "rotary_dim": 8, "swiglu_limit": 2.0},
        **{"dense_intermediate_size": 16, "shared_intermediate_size": 16},
    },
    "nemotron_h": {
        **{"layers_block_type": ["full_attention", "moe"], "head_dim": 16, "moe_latent_size": 16},
        **{"moe_intermediate_size": 24, "moe_shared_expert_intermediate_size": 16},
    },
    "gemma4_text": {
        **{"enable_moe_block": True, "top_k_experts": 3, "hidden_size_per_layer_input": 0},
        **{"head_dim": 16, **QWEN},
    },
    "qwen3_5_moe_text": {
        **{"layer_types": ["full_attention"] * 2, "head_dim": 32},
        **{"shared_expert_intermediate_size": 16, **QWEN},
    },
    "granitemoeshared": {"num_local_experts": 8, "shared_intermediate_size": 16},
}
LINEAR_ATTENTION = {"linear_head_dim": 16, "linear_num_heads": 2}
SPARSE = {**LATENT_ATTENTION, "moe_intermediate_size": 16, "mlp_layer_types": ["dense", "sparse"]}
# Their experts are like some above, but have classes of their own.
RELATED_FAMILIES = {
    "minimax_m2": {"num_local_experts": 8, "head_dim": 16},
    "kimi_linear": {**SPARSE, **LINEAR_ATTENTION, "num_local_experts": 8, "q_lora_rank": None},
    "glm_moe_dsa": {**SPARSE, **INDEXER, "n_routed_experts": 8},
    "glm5_next_text": {
        **{**SPARSE, **INDEXER, **LINEAR_ATTENTION},
        **{"n_routed_experts": 8, "qk_rope_head_dim": 0, "swiglu_limit": 2.0},
    },
}


def random_model(family, **changes):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    sizes = {**COMMON, **(FAMILIES | NEWER_FAMILIES | RELATED_FAMILIES)[family], **changes}
    config = transformers.AutoConfig.for_model(family, **sizes)
    torch.manual_seed(0)
    has_head = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
    model = auto.from_config(config).eval()
    for name, weight in model.named_parameters():
        if "norm" not in name:  # Large enough that the experts decide the logits.
            torch.nn.init.normal_(weight, std=0.2)
    return model


def prompt(rank, length):
    return torch.randint(2, VOCABULARY, (1, length), generator=torch.Generator().manual_seed(rank))


def on_meta(config, **options):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, **options)


def shard(context, model, timeout_sec=60, **options):
    options = {"max_tokens_per_rank": 4, "timeout_sec": timeout_sec, **options}
    return shard_experts(model, context.comm, **options)


def shard_a_copy(context, model, **options):
    model = copy.deepcopy(model)
    return model, shard(context, model, **options)


def runs_as_moe_layer(sharded):
    return [isinstance(it.runner, MoELayer) for it in sharded._layers]


def expert_counts(model):
    return {len(weight) for name, weight in model.named_parameters() if ".experts." in name}


def experts_of(model):
    return [it for name, it in model.named_modules() if name.endswith(".experts")]


def config_in(folder):
    return transformers.AutoConfig.from_pretrained(folder)


def assert_same_logits(context, model, whole):
    tokens = prompt(context.rank, 3 + 2 * context.rank)
    torch.testing.assert_close(model(tokens).logits, whole(tokens).logits, atol=5e-5, rtol=5e-5)


def assert_same_experts(context, model, whole, tolerance=0.015, top_k=2):
    """Against FP32 on given picks, which rounding could change in a whole model."""
    generator = torch.Generator().manual_seed(context.rank)
    for experts, reference in zip(experts_of(model), experts_of(whole), strict=True):
        count, width = (
            [11, 1, 4][context.rank],
            reference.down_proj.shape[1 + reference.is_transposed],
        )
        rows = torch.randn(count, width, generator=generator).bfloat16()
        weights, ids = torch.rand(count, reference.num_experts, generator=generator).topk(top_k)
        wanted = copy.deepcopy(reference).float()(rows.float(), ids, weights)
        found = experts(*(it.to(context.device) for it in (rows, ids, weights))).cpu()
        assert (found - wanted).norm() < tolerance * wanted.norm()


def blocks_of(model):
    return [it for it in model.modules() if "experts" in it._modules]


def assert_same_blocks(context, model, whole, tolerance=0.02):
    generator = torch.Generator().manual_seed(context.rank)
    rows = torch.randn(1, [9, 2][context.rank], whole.config.hidden_size, generator=generator)
    for block, reference in zip(blocks_of(model), blocks_of(whole), strict=True):
        found, wanted = block(rows.bfloat16()), copy.deepcopy(reference).float()(rows)
        assert (found - wanted).norm() < tolerance * wanted.norm()
