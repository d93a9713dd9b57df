"""Times `generate` with a static cache and CUDA graphs, beside transformers' own experts in BF16.

    python -m benchmarks.decode compare [--layers 6] [--batches 1,32] [--formats bf16,mxfp4]

The model has Qwen3-30B's shape and random weights, and one rank has the whole GPU. Each contender
is a process, so that all compile at once. They then take turns, and the prompt's time is left out.
"""

from __future__ import annotations

import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import ep_backends as ep
from ep_backends import hf
from mnnvl_memory import ThreadBackend
from mnnvl_memory.commands import CommandLine, JsonOption, token_counts
from mnnvl_memory.local import RankContext, run_ranks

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
PROMPT, FEW, MANY, TURNS = 16, 4, 68, 3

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


def _contender(name: str, layers: int, batch: int, device: torch.device) -> tuple[Any, str]:
    """The model, and the path that its experts take."""
    if name in BASELINES:
        model = _random_model(layers, device, experts_implementation=name)
        # transformers 5.17 would decode with batched_mm in place of grouped_mm, at any batch.
        model._optimize_model_for_decode = contextlib.nullcontext
        return model, "transformers"
    model, alone = _random_model(layers, device), ThreadBackend.create(1)[0]
    with tempfile.TemporaryDirectory() as folder:
        if name in LAYOUTS:
            _save_quantized(model, name, folder)
            model = _random_model(layers, "meta")
            model.config.quantization_config = LAYOUTS[name][0]
        source = folder if name in LAYOUTS else None
        capacity = max(batch, 256)
        sharded = hf.shard_experts(
            model, alone, max_tokens_per_rank=capacity, device=device, checkpoint=source
        )
    return model, sharded.backends[0].backend_name


def _seconds_per_step(model: Any, prompts: torch.Tensor) -> float:
    """After the first few, in which a graph is captured for the new cache."""
    times = []

    def read_clock(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if ids.shape[1] - PROMPT in (FEW, MANY):
            torch.cuda.synchronize()
            times.append(time.perf_counter())
        return scores

    options = {"cache_implementation": "static", "do_sample": False}
    model.generate(prompts, max_new_tokens=MANY + 1, logits_processor=[read_clock], **options)
    return (times[1] - times[0]) / (MANY - FEW)


def _measure(context: RankContext, entries: list[tuple[str, int]], layers: int) -> Row:
    name, batch = entries[context.rank]
    device = torch.device("cuda", 0)
    torch.cuda.set_device(device)
    model, path = _contender(name, layers, batch, device)
    torch.cuda.empty_cache()
    prompts = torch.randint(1, 100_000, (batch, PROMPT), generator=torch.Generator()).to(device)
    _seconds_per_step(model, prompts)
    steps = []
    for turn in range(TURNS * context.world_size):
        context.comm.barrier()
        if turn % context.world_size == context.rank:
            steps.append(_seconds_per_step(model, prompts))
    context.comm.barrier()
    step = statistics.median(steps)
    spread = (max(steps) - min(steps)) / step
    row = {"batch": batch, "experts": name, "path": path, "step_us": step * 1e6, "spread": spread}
    return row | {"tokens_per_s": batch / step}


@app.command()
def compare(
    layers: Annotated[
        int, typer.Option(min=1, help="Qwen3-30B has 48. Each takes 1.2 GB per contender.")
    ] = 6,
    batches: Annotated[str, typer.Option(help="Sequences that are decoded together.")] = "1,32",
    formats: Annotated[str, typer.Option(help="Of our experts.")] = "bf16,block_fp8,mxfp4",
    json: JsonOption = False,
) -> None:
    """Tokens per second of a compiled decoding step."""
    entries = []
    for batch in token_counts(batches):
        names = [it for it, most in BASELINES.items() if batch <= most] + formats.split(",")
        entries += [(it, batch) for it in names]
    options: Any = {"mode": "processes", "device": "cuda", "timeout_sec": 3600}
    rows = run_ranks(_measure, len(entries), entries, layers, **options)
    for row in rows:
        rivals = (it for it in rows if it["experts"] in BASELINES and it["batch"] == row["batch"])
        row["speed_up"] = min(it["step_us"] for it in rivals) / row["step_us"]
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    title = f"Decoding {layers} layers of Qwen3-30B's shape"
    publish(title, [{"lane_sms": sms} | it for it in rows], json)


if __name__ == "__main__":
    app()
