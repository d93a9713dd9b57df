"""Times forward plus backward through `MoELayer`, beside transformers' `grouped_mm` experts.

    python -m benchmarks.training [--tokens 2048,8192] [--shape 2048,768,128,8] [--json]

One rank has the whole GPU. Both run eagerly, in turns, on the same weights, and their gradients are
compared. The default shape is Qwen3-30B's.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

import ep_backends as ep
from mnnvl_memory.comm import ThreadBackend
from mnnvl_memory.commands import JsonOption, token_counts
from mnnvl_memory.devices import available_sms

from .harness import Row, publish

_TURNS, _STEPS = 5, 5
# The error, relative to a gradient's norm, that two ways of rounding to BF16 explain.
_TOLERANCE = 0.02


def baseline_experts(hidden: int, expert_size: int, experts: int) -> Any:
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    sizes = {"hidden_size": hidden, "moe_intermediate_size": expert_size, "num_experts": experts}
    with torch.device("cuda"):
        module = Qwen3MoeExperts(Qwen3MoeConfig(**sizes, experts_implementation="grouped_mm"))
    for weight in module.bfloat16().parameters():
        weight.data.normal_(0, weight.shape[2] ** -0.5)
    return module


def compare(module: Any, tokens: int, top_k: int) -> Row:
    experts, hidden, _ = module.down_proj.shape
    x, upstream = torch.randn(2, tokens, hidden, device="cuda").bfloat16()
    weights, ids = torch.rand(tokens, experts, device="cuda").topk(top_k)
    x, weights = x.requires_grad_(), weights.softmax(dim=1).bfloat16().requires_grad_()
    leaves = x, weights, module.gate_up_proj, module.down_proj

    def step(forward: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(forward(x, ids, weights), leaves, upstream)

    def microseconds(forward: Callable[..., Tensor]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_STEPS):
            step(forward)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / _STEPS * 1e6

    def mebibytes_held(forward: Callable[..., Tensor]) -> float:
        """Between the two passes, with the input and the output."""
        before = torch.cuda.memory_allocated()
        output = forward(x.clone(), ids, weights)
        held = torch.cuda.memory_allocated() - before
        del output
        return held / 2**20

    params = ep.MoEEpCommParams(experts, top_k, tokens, hidden)
    pack, (comm,) = ep.MoEWeightPack(*leaves[2:]), ThreadBackend.create(1)
    with ep.MoELayer(ep.BootstrapConfig(1, 0), params, pack, comm_backend=comm) as layer:
        for ours, theirs in zip(step(layer), step(module), strict=True):
            if (
                not (error := float((ours - theirs).float().norm() / theirs.float().norm()))
                < _TOLERANCE
            ):
                raise RuntimeError(
                    f"a gradient {list(ours.shape)} is off by {error:.1%} of its norm"
                )
        turns = [(microseconds(layer), microseconds(module)) for _ in range(_TURNS)]
        own, baseline = map(statistics.median, zip(*turns, strict=True))
        return {
            "tokens": tokens,
            "lane_sms": available_sms(layer.device),
            "path": layer.exchange.backend_name,
            "ours µs": own,
            "baseline µs": baseline,
            "speed-up": baseline / own,
            "ours MiB": mebibytes_held(layer),
            "baseline MiB": mebibytes_held(module),
        }


def main(
    shape: Annotated[
        str, typer.Option(help="Hidden size, expert size, experts and top-k.")
    ] = "2048,768,128,8",
    tokens: str = "2048,8192",
    json: JsonOption = False,
) -> None:
    *sizes, top_k = map(int, shape.split(","))
    module = baseline_experts(*sizes)
    rows = [compare(module, count, top_k) for count in token_counts(tokens, None)]
    publish("Forward and backward, beside transformers", rows, json)


if __name__ == "__main__":
    typer.run(main)
