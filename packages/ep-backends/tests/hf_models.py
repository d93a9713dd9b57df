"""Small transformers models with random weights, and checkpoints of them."""

import copy

import pytest
import torch

from ep_backends import MoELayer, NVLinkOneSidedConfig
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


def random_model(family, **changes):
    config = transformers.AutoConfig.for_model(family, **{**COMMON, **FAMILIES[family], **changes})
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        if "norm" not in name:  # Large enough that the experts decide the logits.
            torch.nn.init.normal_(weight, std=0.2)
    return model


def prompt(rank, length):
    return torch.randint(2, VOCABULARY, (1, length), generator=torch.Generator().manual_seed(rank))


def on_meta(config, **options):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, **options)


def shard(context, model, timeout_sec=20, **options):
    config = NVLinkOneSidedConfig(comm_backend=context.comm, timeout_sec=timeout_sec)
    return shard_experts(model, backend=config, max_tokens_per_rank=4, **options)


def shard_a_copy(context, model, **options):
    model = copy.deepcopy(model)
    return model, shard(context, model, **options)


def runs_as_moe_layer(sharded):
    return [isinstance(getattr(it, "_layer", None), MoELayer) for it in sharded._layers]


def expert_counts(model):
    return {len(weight) for name, weight in model.named_parameters() if ".experts." in name}


def save_as_block_fp8(model, folder, block):
    """Save `model` as DeepSeek's checkpoints are, and return the model that this stands for."""
    model.save_pretrained(folder)
    tensors, rounded = safetensors.load_file(folder / "model.safetensors"), {}
    for key, weight in list(tensors.items()):
        rounded[key] = weight
        if not key.endswith("_proj.weight"):
            continue
        blocks = weight.float().unflatten(1, (-1, block)).unflatten(0, (-1, block))
        # Each block gets a scale of another size, so that a wrong one shows.
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        scales *= 1 + 3 * torch.rand_like(scales)
        values = (blocks / scales).to(torch.float8_e4m3fn)
        rounded[key] = (values.float() * scales).view_as(weight).to(weight.dtype)
        tensors[key], tensors[f"{key}_scale_inv"] = values.view_as(weight), scales[:, 0, :, 0]
    safetensors.save_file(rounded, folder / "model.safetensors")
    dequantised = copy.deepcopy(type(model).from_pretrained(folder))
    (folder / "model.safetensors").unlink()
    safetensors.save_file(tensors, folder / "model.safetensors")
    config = copy.deepcopy(model.config)
    config.quantization_config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [block, block],
    }
    config.save_pretrained(folder)
    return dequantised
