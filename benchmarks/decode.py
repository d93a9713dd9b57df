"""Times `generate` with a static cache and CUDA graphs, beside transformers' own experts in BF16.

    python -m benchmarks.decode compare [--layers 6] [--batches 1,32] [--formats bf16,mxfp4]

The model has Qwen3-30B's shape and random weights, and one rank has the whole GPU. The contenders
take turns, and the prompt's time is left out.
"""

from __future__ import annotations

import contextlib
import copy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import ep_backends as ep
from ep_backends import hf
from mnnvl_memory import ThreadBackend
from mnnvl_memory.commands import CommandLine, JsonOption

from .harness import Row, publish

QWEN3 = {
    **{"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128},
    **{"num_experts_per_tok": 8, "norm_topk_prob": True, "vocab_size": 151936},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
}
#: transformers' `experts_implementation`. The second copies an expert for each pick.
BASELINES = {"grouped_mm": sys.maxsize, "batched_mm": 4}
#: The `quantization_config`, and the endings of the names of the values and of the scales.
LAYOUTS: dict[str, tuple[dict[str, Any], str, str]] = {
    "block_fp8": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "", "_scale_inv"),
    "mxfp4": ({"quant_method": "mxfp4"}, "_blocks", "_scales"),
}
PROMPT, FEW, MANY, TURNS = 16, 4, 68, 5

app = CommandLine(help=__doc__ or "")


def _random_model(layers: int, device: Any, **options: Any) -> Any:
    import transformers

    config = transformers.Qwen3MoeConfig(**QWEN3, num_hidden_layers=layers, eos_token_id=None)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, **options
        )
    model.model.embed_tokens.weight.data *= 50  # Or all tokens would pick the same experts.
    return model.eval()


def _save_quantized(model: Any, format: str, folder: str) -> None:
    from safetensors.torch import save_file

    (_, values, scales), tensors = LAYOUTS[format], model.state_dict()
    for index in range(len(model.model.layers)):
        keys = [f"model.layers.{index}.mlp.experts.{it}_proj" for it in ("gate_up", "down")]
        pack = ep.quantize_experts(ep.MoEWeightPack(*map(tensors.pop, keys)), format).tensors()
        for key, name in zip(keys, ("w13", "w2"), strict=True):
            stored = pack[name].unflatten(-1, (-1, 16)) if values else pack[name]
            tensors |= {key + values: stored, key + scales: pack[f"{name}_scale"]}
    save_file(tensors, Path(folder, "model.safetensors"))


def _contender(name: str, whole: Any, capacity: int) -> tuple[Any, str]:
    """A model with the weights of `whole`, and the path that its experts take."""
    model = copy.deepcopy(whole, {id(it): it for it in whole.parameters()})
    if name in BASELINES:
        model.set_experts_implementation(name)
        # transformers 5.17 would decode with batched_mm in place of grouped_mm, at any batch.
        model._optimize_model_for_decode = contextlib.nullcontext
        return model, "transformers"
    options = {"max_tokens_per_rank": capacity, "device": whole.device}
    with tempfile.TemporaryDirectory() as folder:
        if name in LAYOUTS:
            _save_quantized(whole, name, folder)
            model = _random_model(whole.config.num_hidden_layers, "meta")
            model.config.quantization_config, options["checkpoint"] = LAYOUTS[name][0], folder
        sharded = hf.shard_experts(model, ThreadBackend.create(1)[0], **options)
    return model, sharded.backends[0].backend_name


def _seconds_per_step(model: Any, prompts: torch.Tensor) -> float:
    """After the first few, in which a graph is captured for the new cache."""
    import transformers

    times = []

    def read_clock(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if ids.shape[1] - PROMPT in (FEW, MANY):
            torch.cuda.synchronize()
            times.append(time.perf_counter())
        return scores

    options = {"cache_implementation": "static", "do_sample": False}
    options["compile_config"] = transformers.CompileConfig(dynamic=False)
    model.generate(prompts, max_new_tokens=MANY + 1, logits_processor=[read_clock], **options)
    return (times[1] - times[0]) / (MANY - FEW)


def compiled(
    layers: int, batches: list[int], formats: list[str], device: Any
) -> list[tuple[Row, Callable[[], float]]]:
    """Each contender at each batch, and what times it once."""
    torch._dynamo.config.recompile_limit = 256  # All share transformers' code.
    whole, entries = _random_model(layers, device), []
    for name in (*BASELINES, *formats):
        model, path = _contender(name, whole, max(256, *batches))
        for batch in (it for it in batches if it <= BASELINES.get(name, it)):
            ids = torch.randint(QWEN3["vocab_size"], (batch, PROMPT), generator=torch.Generator())
            timer = partial(_seconds_per_step, model, ids.to(device))
            timer()
            entries.append(({"batch": batch, "experts": name, "path": path}, timer))
    return sorted(entries, key=lambda it: it[0]["batch"])


def timed(entries: list[tuple[Row, Callable[[], float]]], turns: int) -> list[Row]:
    samples = zip(*([timer() for _, timer in entries] for _ in range(turns)), strict=True)
    rows = []
    for (row, _), seconds in zip(entries, samples, strict=True):
        step = statistics.median(seconds)
        spread = (max(seconds) - min(seconds)) / step
        rows.append(row | {"tokens_per_s": row["batch"] / step, "spread": spread})
    for row in rows:
        rivals = (it for it in rows if it["experts"] in BASELINES and it["batch"] == row["batch"])
        row["speed_up"] = row["tokens_per_s"] / max(it["tokens_per_s"] for it in rivals)
    return rows


@app.command()
def compare(
    layers: Annotated[int, typer.Option(min=1, help="Qwen3-30B has 48.")] = 6,
    batches: Annotated[str, typer.Option(help="Sequences that are decoded together.")] = "1,32",
    formats: Annotated[str, typer.Option(help="Of our experts.")] = "bf16,block_fp8,mxfp4",
    json: JsonOption = False,
) -> None:
    """Tokens per second of a compiled decoding step."""
    sizes = [int(it) for it in batches.split(",")]
    rows = timed(compiled(layers, sizes, formats.split(","), "cuda"), TURNS)
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    title = f"Decoding {layers} layers of Qwen3-30B's shape"
    publish(title, [{"lane_sms": sms} | it for it in rows], json)


if __name__ == "__main__":
    app()
