"""Checkpoints of models with a vision tower, whose experts are stored in ways of their own."""

import json

import pytest
import torch
from hf_checkpoints import LAYOUTS, assert_same_bytes, block_fp8, publish, tensors_in
from hf_models import (
    COMMON,
    DEEPSEEK,
    LATENT_ATTENTION,
    QWEN,
    assert_same_logits,
    config_in,
    shard,
    transformers,
)

from mnnvl_memory.local import run_ranks

pytestmark = pytest.mark.slow
VISION = {"hidden_size": 16, "intermediate_size": 16}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
MODELS = {
    # Another prefix, and the quantization_config inside the text's.
    "kimi_k25": (
        DEEPSEEK | LATENT_ATTENTION | {"moe_intermediate_size": 32, "n_group": 1, "topk_group": 1},
        VISION | {"num_hidden_layers": 1, "num_attention_heads": 2},
        (LAYOUTS["CT INT4"], r"\.experts\."),
    ),
    # Stacked, as [experts, inputs, outputs].
    "qwen3_vl_moe": (
        QWEN | {"moe_intermediate_size": 24, "head_dim": 16, "rope_parameters": ROPE},
        VISION
        | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": []},
        (block_fp8(8), r"\.experts\."),
    ),
    # The text's experts and the images' are numbered as one list.
    "ernie4_5_vl_moe": (
        {
            "moe_num_experts": 4,
            "moe_k": 2,
            "moe_intermediate_size": [16, 8],
            "rope_parameters": ROPE,
        },
        VISION | {"depth": 1, "num_heads": 2},
        (block_fp8(8), "nothing"),
    ),
}


@pytest.mark.parametrize("family", MODELS)
def test_a_multimodal_checkpoint_gives_its_twins_logits(family, tmp_path):
    text, vision, quantised = MODELS[family]
    config = transformers.AutoConfig.for_model(
        family, text_config=COMMON | text, vision_config=vision
    )
    build = transformers.AutoModelForImageTextToText.from_config
    torch.manual_seed(0)
    whole = build(config)
    for name, weight in whole.named_parameters():
        if "norm" not in name:
            torch.nn.init.normal_(weight, std=0.2)
        if family == "qwen3_vl_moe" and ".experts." in name:
            weight.data = weight.data.mT.contiguous()
    twin = publish(whole, tmp_path, *quantised)
    if family == "kimi_k25":
        stored = json.loads((tmp_path / "config.json").read_bytes())
        stored["text_config"]["quantization_config"] = stored.pop("quantization_config")
        (tmp_path / "config.json").write_text(json.dumps(stored))
    with torch.device("meta"):
        models = [build(config_in(tmp_path)) for _ in range(2)]

    def rank_main(context):
        sharded = shard(context, models[context.rank], checkpoint=tmp_path, device="cpu")
        assert_same_logits(context, models[context.rank], twin)
        sharded.save_pretrained(tmp_path / "again")

    run_ranks(rank_main, 2, device="cpu")
    assert_same_bytes(tensors_in(tmp_path / "again"), tensors_in(tmp_path))
