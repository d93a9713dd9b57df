"""Records how a real MoE model routes real text: `python benchmarks/data/record_granite.py`.

The model is IBM's granite-3.1-1b-a400m-instruct (Apache-2.0), run in FP32 on the CPU. The text,
`granite_text.txt`, is model-written; each passage between `---` lines is one sequence.

`granite_routing.safetensors` holds, with `version`, `model` and `num_experts` in its metadata:

    topk_ids              uint8    [layers, tokens, top_k]   every token, in the order of the text
    sample_layers         int64    [2]                       the layers of the three below
    sample_hidden_states  bfloat16 [2, 96, hidden]           what the experts of a layer were given
    sample_topk_ids       uint8    [2, 96, top_k]
    sample_topk_weights   float32  [2, 96, top_k]
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SAMPLE_LAYERS = [2, 21]
SAMPLE_TOKENS = 96
HERE = Path(__file__).parent


@torch.inference_mode()
def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).model
    calls: list[list[tuple[torch.Tensor, ...]]] = [[] for _ in model.layers]
    for layer, seen in zip(model.layers, calls, strict=True):
        experts = layer.block_sparse_moe.experts
        experts.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.append(inputs))
    for passage in (HERE / "granite_text.txt").read_text("utf-8").split("\n---\n"):
        model(**tokenizer(passage, return_tensors="pt"))

    hidden_states, ids, weights = (
        torch.stack([torch.cat([inputs[argument] for inputs in seen]) for seen in calls])
        for argument in range(3)
    )
    sample = torch.linspace(0, ids.shape[1] - 1, SAMPLE_TOKENS).long()
    tensors = {
        "topk_ids": ids.to(torch.uint8),
        "sample_layers": torch.tensor(SAMPLE_LAYERS),
        "sample_hidden_states": hidden_states[SAMPLE_LAYERS][:, sample].bfloat16(),
        "sample_topk_ids": ids[SAMPLE_LAYERS][:, sample].to(torch.uint8),
        "sample_topk_weights": weights[SAMPLE_LAYERS][:, sample],
    }
    metadata = {
        "version": "1",
        "model": MODEL,
        "credit": "Activations of a model by IBM's Granite team, licensed under Apache-2.0",
        "num_experts": str(model.config.num_local_experts),
    }
    save_file(tensors, HERE / "granite_routing.safetensors", metadata)


if __name__ == "__main__":
    main()
