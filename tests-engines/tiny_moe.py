"""A small random Qwen3-MoE, its requests, and a judge of an engine's answers.

Greedy tokens part from any reference at near ties. So the judge feeds the engine's own tokens to
transformers in FP32, and compares the log-probabilities.
"""

import json
import logging
from concurrent.futures import ThreadPoolExecutor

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
FP8, E2M1 = torch.float8_e4m3fn, torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# Bounds on the median error and its 95th percentile, between rounding and the loss of one expert.
TOLERANCES, TAIL_TOLERANCE = {"bf16": 0.05, "fp8": 0.12}, 1.0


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


def rounded_to_4_bits(weight):
    """The rounded values, their packed codes, and an exponent for every 32."""
    groups = weight.view(len(weight), -1, 32)
    exponents = (groups.abs().amax(2, keepdim=True) / E2M1[-1]).log2().ceil()
    steps = torch.bucketize(groups.abs() / exponents.exp2(), (E2M1[1:] + E2M1[:-1]) / 2)
    values = (E2M1[steps] * exponents.exp2()).copysign(groups).flatten(1)
    codes = (steps.byte() + 8 * (groups < 0).byte()).flatten(1)
    return values, codes[:, ::2] + 16 * codes[:, 1::2], exponents.squeeze(2)


def stored_as(kind, values, codes, exponents, expert):
    """A checkpoint's tensors for one matrix. Scales are unequal, so that a misplaced one shows."""
    if kind == "fp8":
        rows, columns = (torch.arange(it // 128) for it in values.shape)
        scales = 2.0 ** -(5 + (rows[:, None] + 3 * columns + expert) % 4)
        values = values / scales.kron(torch.ones(128, 128))
        return {"weight": values.to(FP8), "weight_scale_inv": scales}
    if kind == "mxfp4":
        return {"weight": codes, "weight_scale": (exponents + 127).byte()}
    if kind == "nvfp4":
        overall = torch.tensor(2.0 ** -(5 + expert % 4))
        scales = (exponents.exp2() / overall).repeat_interleave(2, 1).to(FP8)
        return {
            "weight": codes,
            "weight_scale": scales,
            "weight_scale_2": overall,
            "input_scale": torch.tensor(0.5),
        }
    return {"weight": values.bfloat16()}


def load_in_fp32(folder):
    from transformers import AutoModelForCausalLM

    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, **options)


class TinyMoE:
    """The checkpoints in "bf16", "fp8", "mxfp4" and "nvfp4" hold exactly the same values."""

    def __init__(self, folder):
        self._folder, self._dense, self._experts = folder, {}, {}
        for module, weight in random_weights():
            if ".experts." in module:
                self._experts[module] = rounded_to_4_bits(weight)
            else:
                self._dense[module] = weight.bfloat16()
        # It loads while the first engine starts.
        self._reference = ThreadPoolExecutor().submit(load_in_fp32, self.checkpoint("bf16"))

    def checkpoint(self, kind, without_expert=None):
        """Its folder. An expert that is left out gives zeros."""
        folder = self._folder / f"{kind}-{without_expert}"
        if folder.exists():
            return folder
        tensors = {f"{module}.weight": it for module, it in self._dense.items()}
        for module, parts in self._experts.items():
            stored = stored_as(kind, *parts, expert := int(module.split(".")[-2]))
            if expert == without_expert:
                stored["weight"] = torch.zeros_like(stored["weight"])
            tensors |= {f"{module}.{name}": it for name, it in stored.items()}
        dense = [module for module, it in self._dense.items() if it.dim() == 2]
        quantization = {
            "fp8": {
                "quant_method": "fp8",
                "activation_scheme": "dynamic",
                "weight_block_size": [128, 128],
                "modules_to_not_convert": dense,
            },
            "mxfp4": {"quant_method": "mxfp4"},
            "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": dense},
        }
        config = CONFIG if kind == "bf16" else CONFIG | {"quantization_config": quantization[kind]}
        folder.mkdir()
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    @torch.no_grad()
    def judge(self, answers, kind="bf16"):
        """`answers` has the tokens and their log-probabilities for each of `REQUESTS`.

        `kind` is the format of the experts' activations.
        """
        errors, reference = [], self._reference.result()
        for (prompt, count), (tokens, claimed) in zip(REQUESTS, answers, strict=True):
            assert len(tokens) == count
            logits = reference(torch.tensor([prompt + tokens[:-1]])).logits[0, -count:]
            errors.append(logits.log_softmax(1)[range(count), tokens] - torch.tensor(claimed))
        errors = torch.cat(errors).abs()
        # Not the maximum: a near tie in a router moves a few tokens far.
        median, tail = errors.quantile(torch.tensor([0.5, 0.95])).tolist()
        verdict = f"in {kind}, the median error is {median:.3f} and the 95th percentile {tail:.2f}"
        logging.getLogger(__name__).info(verdict)
        if not (median < TOLERANCES[kind] and tail < TAIL_TOLERANCE):
            raise WrongAnswersError(verdict)
