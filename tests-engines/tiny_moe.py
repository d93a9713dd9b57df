"""A small random Qwen3-MoE, its requests, and a judge of an engine's answers.

Greedy tokens part from any reference at near ties. So the judge feeds the engine's own tokens to
transformers in FP32, and compares the log-probabilities.
"""

import functools
import json
import logging

import torch
from safetensors.torch import save_file

LAYERS, HIDDEN, EXPERTS, TOP_K, INNER, VOCABULARY = 3, 2048, 16, 4, 256, 512
HEADS, KV_HEADS, HEAD = 4, 2, 64
# Prompt tokens and new tokens. Two ranks take alternate requests, so rank 1 runs dry first.
SIZES = [(7, 24), (41, 12), (1, 30), (140, 16), (19, 20), (290, 8), (64, 26), (10, 10), (3, 36)]
SIZES += [(83, 14), (25, 18), (120, 6)]
REQUESTS = [
    (torch.randint(VOCABULARY, [n], generator=torch.Generator().manual_seed(n)).tolist(), new)
    for n, new in SIZES
]
CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "num_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "norm_topk_prob": True,
    "moe_intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
}
# Bounds on the median error and its 95th percentile, between rounding and the loss of one expert.
TOLERANCES, TAIL_TOLERANCE = {"bf16": 0.05, "fp8": 0.15}, 1.0


class WrongAnswersError(AssertionError):
    pass


def random_weights():
    generator = torch.Generator().manual_seed(0)

    def matrix(rows, columns, gain=1):
        return torch.randn(rows, columns, generator=generator) * (gain / columns**0.5)

    def norm(size):
        return 1 + 0.1 * torch.randn(size, generator=generator)

    yield "model.embed_tokens", matrix(VOCABULARY, HIDDEN, HIDDEN**0.5)
    yield "model.norm", norm(HIDDEN)
    yield "lm_head", matrix(VOCABULARY, HIDDEN, 3)
    for layer in (f"model.layers.{it}" for it in range(LAYERS)):
        for name in "input_layernorm", "post_attention_layernorm":
            yield f"{layer}.{name}", norm(HIDDEN)
        for name, heads in {"q": HEADS, "k": KV_HEADS, "v": KV_HEADS}.items():
            yield f"{layer}.self_attn.{name}_proj", matrix(heads * HEAD, HIDDEN)
        for name in "q_norm", "k_norm":
            yield f"{layer}.self_attn.{name}", norm(HEAD)
        yield f"{layer}.self_attn.o_proj", matrix(HIDDEN, HEADS * HEAD)
        yield f"{layer}.mlp.gate", matrix(EXPERTS, HIDDEN, 2)
        for expert in (f"{layer}.mlp.experts.{it}" for it in range(EXPERTS)):
            yield f"{expert}.gate_proj", matrix(INNER, HIDDEN)
            yield f"{expert}.up_proj", matrix(INNER, HIDDEN)
            yield f"{expert}.down_proj", matrix(HIDDEN, INNER, 2)


class TinyMoE:
    """The BF16 and the block-FP8 checkpoint hold exactly the same values."""

    def __init__(self, folder):
        self._folder, self._tensors = folder, {"bf16": {}, "fp8": {}}
        bf16, fp8 = self._tensors.values()
        generator = torch.Generator().manual_seed(1)
        for module, weight in random_weights():
            name = f"{module}.weight"
            if ".experts." not in name:
                bf16[name] = fp8[name] = weight.bfloat16()
                continue
            blocks = [it // 128 for it in weight.shape]  # Unequal scales show a misplaced one.
            scales = 2.0 ** -torch.randint(6, 10, blocks, generator=generator)
            spread = scales.kron(torch.ones(128, 128))
            fp8[name], fp8[f"{name}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
            bf16[name] = (fp8[name].float() * spread).bfloat16()

    def checkpoint(self, kind, without_expert=None):
        """The folder of the "bf16" or "fp8" checkpoint. An expert that is left out gives zeros."""
        folder = self._folder / f"{kind}-{without_expert}"
        if folder.exists():
            return folder
        tensors, config = dict(self._tensors[kind]), dict(CONFIG)
        for name in tensors:
            if name.endswith(f".experts.{without_expert}.down_proj.weight"):
                tensors[name] = torch.zeros_like(tensors[name])
        if kind == "fp8":
            kept = [it for it in tensors if tensors[it].dim() == 2 and ".experts." not in it]
            config["quantization_config"] = {
                "quant_method": "fp8",
                "activation_scheme": "dynamic",
                "weight_block_size": [128, 128],
                "modules_to_not_convert": [it.removesuffix(".weight") for it in kept],
            }
        folder.mkdir()
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    @functools.cached_property
    def reference(self):
        from transformers import AutoModelForCausalLM

        options = {"dtype": torch.float32, "experts_implementation": "eager"}
        return AutoModelForCausalLM.from_pretrained(self.checkpoint("bf16"), **options)

    @torch.no_grad()
    def judge(self, answers, kind="bf16"):
        """`answers` has the tokens and their log-probabilities for each of `REQUESTS`."""
        errors = []
        for (prompt, count), (tokens, claimed) in zip(REQUESTS, answers, strict=True):
            assert len(tokens) == count
            logits = self.reference(torch.tensor([prompt + tokens[:-1]])).logits[0, -count:]
            errors.append(logits.log_softmax(1)[range(count), tokens] - torch.tensor(claimed))
        errors = torch.cat(errors).abs()
        # Not the maximum: a near tie in a router moves a few tokens far.
        median, tail = errors.quantile(torch.tensor([0.5, 0.95])).tolist()
        verdict = f"in {kind}, the median error is {median:.3f} and the 95th percentile {tail:.2f}"
        logging.getLogger(__name__).info(verdict)
        if not (median < TOLERANCES[kind] and tail < TAIL_TOLERANCE):
            raise WrongAnswersError(verdict)
