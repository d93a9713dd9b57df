"""Times `generate` with a static cache and CUDA graphs, beside transformers' own experts in BF16.

    python -m benchmarks.decode compare [--layers 12] [--batches 1,32] [--formats bf16,mxfp4]

The model has Qwen3-30B's shape and random weights, and one rank has the whole GPU. Each contender
compiles in a process of its own. They then take turns, each in the middle of one `generate`.

So that all fit in memory, a model's layers have routers of their own but share one set of experts.
In BF16 that is 24 times as large as an H100's L2 cache.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import torch
import typer
from torch import Tensor, nn

import ep_backends as ep
from ep_backends import hf
from ep_backends.hf._quantized import Encoding, set_encoding
from mnnvl_memory import ThreadBackend
from mnnvl_memory.commands import CommandLine, JsonOption

from .harness import Row, publish

QWEN3 = {
    **{"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128},
    **{"num_experts_per_tok": 8, "norm_topk_prob": True, "vocab_size": 151936},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
}
#: transformers' `experts_implementation`, and its largest batch: the second copies the weights.
BASELINES = {"grouped_mm": sys.maxsize, "batched_mm": 4}
SCALE_BLOCKS = {"block_fp8": (128, 128), "mxfp4": (1, 32)}
PROMPT, WARM_UP, STEPS_PER_TURN, TURNS = 16, 4, 20, 7
#: Of the logits, against the first baseline's. Without their experts, 12 layers are off by 0.26.
MOST_ERROR = 0.15

app = CommandLine(help=__doc__ or "")


class Contender(NamedTuple):
    batch: int
    experts: str


def contenders(batches: Sequence[int], formats: Sequence[str]) -> list[Contender]:
    names = (*BASELINES, *formats)
    return [Contender(n, it) for n in batches for it in names if n <= BASELINES.get(it, n)]


def _random_model(layers: int, format: str, device: str) -> Any:
    import transformers

    def random(like: Tensor, deviation: float = 0.02) -> Tensor:
        return torch.empty_like(like, device=device).normal_(std=deviation)

    config = transformers.Qwen3MoeConfig(**QWEN3, num_hidden_layers=layers, eos_token_id=None)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    torch.manual_seed(0)
    dense = {}
    for name, it in model.named_parameters():
        if "norm" in name:
            dense[name] = torch.ones_like(it, device=device)
        elif ".experts." not in name:  # With small embeddings, all tokens pick the same experts.
            dense[name] = random(it, 1 if "embed" in name else 0.02)
    model.load_state_dict(dense, strict=False, assign=True)

    modules = [it.mlp.experts for it in model.model.layers]
    pack = ep.MoEWeightPack(random(modules[0].gate_up_proj), random(modules[0].down_proj))
    tensors = (ep.quantize_experts(pack, format) if format in SCALE_BLOCKS else pack).tensors()
    for field, tensor in tensors.items():
        name = field.replace("w13", "gate_up_proj").replace("w2", "down_proj")
        parameter = nn.Parameter(tensor, requires_grad=False)
        for module in modules:
            setattr(module, name.replace("_scale", "_scale_inv"), parameter)
            if format in SCALE_BLOCKS and field in ("w13", "w2"):
                set_encoding(module, name, Encoding(format, SCALE_BLOCKS[format]))
    return model.eval()


@torch.no_grad()
def decode(pipe: Any, contender: Contender, layers: int, device: str) -> None:
    """Sends its path and some logits once it is warm, and then each turn's seconds per step."""
    import transformers

    model, path = _random_model(layers, contender.experts, device), "transformers"
    if contender.experts in BASELINES:
        model.set_experts_implementation(contender.experts)
        # transformers 5.17 would decode with batched_mm in place of grouped_mm, at any batch.
        model._optimize_model_for_decode = contextlib.nullcontext
    else:
        capacity = max(256, contender.batch)
        sharded = hf.shard_experts(model, ThreadBackend.create(1)[0], max_tokens_per_rank=capacity)
        path = sharded.backends[0].backend_name
    torch.cuda.empty_cache()
    shape = contender.batch, PROMPT + WARM_UP
    given = torch.randint(QWEN3["vocab_size"], shape, generator=torch.Generator()).to(device)
    started = 0.0

    def take_turns(ids: Tensor, scores: Tensor) -> Tensor:
        nonlocal started
        step = ids.shape[1] - given.shape[1]
        if step < 0:  # All contenders warm up on the same tokens.
            return torch.zeros_like(scores).scatter_(1, given[:, step, None], 1)
        if step % STEPS_PER_TURN == 0:
            torch.get_device_module(device).synchronize()
            seconds = (time.perf_counter() - started) / STEPS_PER_TURN
            pipe.send(seconds if step else (path, scores[:, :1024].tolist()))
            pipe.recv()
            started = time.perf_counter()
        return scores

    model.generate(
        given[:, :PROMPT],
        max_new_tokens=WARM_UP + TURNS * STEPS_PER_TURN + 1,
        do_sample=False,
        cache_implementation="static",
        compile_config=transformers.CompileConfig(fullgraph=True),
        logits_processor=[take_turns],
    )


@contextlib.contextmanager
def processes(
    target: Callable[..., None], entries: Sequence[Contender], *args: Any
) -> Iterator[dict[Contender, Any]]:
    """A pipe to each one's `target`, which ends after one more message."""
    starter, pipes, started = multiprocessing.get_context("spawn"), {}, []
    with contextlib.ExitStack() as cleanup:
        for it in entries:
            pipes[it], theirs = starter.Pipe()
            process = starter.Process(target=target, args=(theirs, it, *args))
            process.start()
            theirs.close()
            started.append(process)
            cleanup.callback(process.kill)
        yield pipes
        for pipe in pipes.values():
            pipe.send(None)
        for process in started:
            process.join()


def take_turn(pipe: Any) -> Any:
    pipe.send(None)
    return pipe.recv()


def rows_of(warm: Mapping[Contender, Any], samples: Mapping[Contender, list[float]]) -> list[Row]:
    """From what `decode` has sent."""
    rows, steps = [], {it: statistics.median(seconds) for it, seconds in samples.items()}
    for it, seconds in samples.items():
        rivals = [
            other for other in steps if other.experts in BASELINES and other.batch == it.batch
        ]
        logits, wanted = (torch.tensor(warm[one][1]) for one in (it, rivals[0]))
        rows.append(
            {
                **it._asdict(),
                "path": warm[it][0],
                "us_per_step": 1e6 * steps[it],
                "tokens_per_s": it.batch / steps[it],
                "spread": (max(seconds) - min(seconds)) / steps[it],
                "speed_up": min(map(steps.__getitem__, rivals)) / steps[it],
                "error": float((logits - wanted).norm() / wanted.norm()),
            }
        )
    return rows


@app.command()
def compare(
    layers: Annotated[int, typer.Option(min=1, help="Qwen3-30B has 48.")] = 12,
    batches: Annotated[str, typer.Option(help="Sequences that are decoded together.")] = "1,32",
    formats: Annotated[str, typer.Option(help="Of our experts.")] = "bf16,block_fp8,mxfp4",
    json: JsonOption = False,
) -> None:
    """Tokens per second of a compiled decoding step."""
    if unknown := set(formats.split(",")) - {"bf16", *SCALE_BLOCKS}:
        raise ValueError(f"--formats takes bf16, {', '.join(SCALE_BLOCKS)}, not {min(unknown)}")
    sms = torch.cuda.get_device_properties(0).multi_processor_count
    entries = contenders([int(it) for it in batches.split(",")], formats.split(","))
    with processes(decode, entries, layers, "cuda") as pipes:
        warm = {it: pipe.recv() for it, pipe in pipes.items()}
        turns = [{it: take_turn(pipe) for it, pipe in pipes.items()} for _ in range(TURNS)]
    rows = rows_of(warm, {it: [turn[it] for turn in turns] for it in entries})
    title = f"Decoding {layers} layers of Qwen3-30B's shape"
    publish(title, [{"lane_sms": sms} | it for it in rows], json)
    if not all(it["error"] < MOST_ERROR for it in rows):
        raise RuntimeError("a contender's logits are not the baseline's")


if __name__ == "__main__":
    app()
