"""Times a block-FP8 `MoELayer` beside DeepGEMM's Mega MoE, from BF16 input to BF16 output.

    benchmarks/peer/build_deep_gemm.sh DIR
    export PYTHONPATH=DIR LD_PRELOAD=DIR/lane_sms.so
    PEER_SMS=16 python benchmarks/compare_one_launch.py
    PEER_SMS=64 python benchmarks/compare_one_launch.py --ranks 2

All ranks share one GPU, each on a lane of SMs, so this does not measure NVLink. DeepGEMM takes
quantised input, so one more kernel quantises its rows and copies its ids and weights. Four tokens
of each rank are checked against FP32, and all against the peer's.
"""

from __future__ import annotations

import gc
import os
import statistics
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import deep_gemm
import torch
import triton
import triton.language as tl
import typer
from rich.table import Table
from torch import Tensor
from torch.nn import functional

import ep_backends as ep
from ep_backends._cli.backends import bootstrap_of
from ep_backends._cli.experts import FP8_TOLERANCE, relative_error
from mnnvl_memory.commands import JsonOption, console, print_json
from mnnvl_memory.devices import available_sms
from mnnvl_memory.local import RankContext, run_ranks
from mnnvl_memory.timing import capture_graph, time_step

#: Hidden size, expert size and experts a rank.
MODELS = {"Qwen3-30B": (2048, 768, 16), "DeepSeek-V3": (7168, 2048, 32)}
TOP_K = 8


@triton.jit
def stage_for_peer(
    x, ids, weights, rows, scales, their_ids, their_weights, scale_row, scale_column,
    HIDDEN: tl.constexpr, TOP_K: tl.constexpr,
):  # fmt: skip
    token, blocks = tl.program_id(0), tl.program_id(1) * 8 + tl.arange(0, 8)
    places = token * HIDDEN + blocks[:, None] * 128 + tl.arange(0, 128)
    values = tl.load(x + places).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / 448
    tl.store(rows + places, (values * (1 / scale)[:, None]).to(rows.dtype.element_ty))
    tl.store(scales + token * scale_row + blocks * scale_column, scale)
    if tl.program_id(1) == 0:
        picks = token * TOP_K + tl.arange(0, TOP_K)
        tl.store(their_ids + picks, tl.load(ids + picks))
        tl.store(their_weights + picks, tl.load(weights + picks))


class Model:
    """Random weights of all ranks."""

    def __init__(self, name: str, ranks: int) -> None:
        self.name, self.ranks = name, ranks
        self.hidden, self.inner, self.local = MODELS[name]
        self.experts = self.local * ranks
        self.packs = [self._random_pack() for _ in range(ranks)]

    def _random_pack(self) -> ep.MoEWeightPack:
        values, scales = [], []
        for rows, depth in (2 * self.inner, self.hidden), (self.hidden, self.inner):
            normal = torch.randn(self.local, rows, depth, device="cuda", dtype=torch.bfloat16)
            values.append(normal.to(torch.float8_e4m3fn))
            blocks = torch.rand(self.local, rows // 128, depth // 128, device="cuda")
            scales.append((blocks + 0.5) / depth**0.5)
        return ep.MoEWeightPack(*values, *scales)

    def batch(self, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
        weights, ids = torch.rand(tokens, self.experts, device="cuda").topk(TOP_K)
        return torch.randn(tokens, self.hidden, device="cuda").bfloat16(), ids.int(), weights

    def reference(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Of one token."""
        total, block = torch.zeros_like(x, dtype=torch.float32), weights.new_ones(128, 128)
        for expert, weight in zip(ids.tolist(), weights, strict=True):
            parts = [it[expert % self.local] for it in self.packs[expert // self.local]]
            w13, w2 = (parts[i].float() * parts[i + 2].kron(block) for i in range(2))
            gate, up = (w13 @ x.float()).chunk(2)
            total += weight * (w2 @ (functional.silu(gate) * up))
        return total

    def time(self, context: RankContext, step: Callable[[], object]) -> float:
        capture_graph(context, step)  # Compiles and loads kernels while no rank waits.
        return time_step(context, step, 8 if self.hidden < 4096 else 2)

    def time_ours(self, batches: list[Any], backend: str) -> tuple[float, Tensor]:
        def on_rank(context: RankContext) -> tuple[float, Tensor]:
            batch, latest = batches[context.rank], {}
            params = ep.MoEEpCommParams(self.experts, TOP_K, len(batch[0]), self.hidden)
            given = bootstrap_of(context), params, self.packs[context.rank], backend
            with ep.MoELayer(*given, comm_backend=context.comm, timeout_sec=10) as layer:
                microseconds = self.time(context, lambda: latest.update(output=layer(*batch)))
                layer.check()
            return microseconds, latest["output"]

        times, outputs = zip(*run_ranks(on_rank, self.ranks, device="cuda"), strict=True)
        return times[0], torch.stack(outputs)


class Peer:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.weights = [
            deep_gemm.transform_weights_for_mega_moe(it[::2], it[1::2]) for it in model.packs
        ]

    def time(self, batches: list[Any]) -> tuple[float, float, Tensor]:
        """With its staging, without it, and the outputs."""
        model, tokens = self.model, len(batches[0][0])
        capacity = deep_gemm.align(tokens, deep_gemm._C.get_token_alignment_for_mega_moe())
        shape = model.ranks, model.experts, capacity, TOP_K, model.hidden, model.inner
        size, views_of = deep_gemm._C.get_symm_buffer_size_for_mega_moe(
            *shape, "fp8xfp8", "swiglu", 0
        )
        buffers = [torch.zeros(size, dtype=torch.int8, device="cuda") for _ in batches]
        outputs = torch.stack([torch.full_like(x, torch.nan) for x, *_ in batches])
        torch.cuda.synchronize()

        def on_rank(context: RankContext) -> tuple[float, float]:
            rank, inputs = context.rank, views_of(buffers[context.rank])[:4]
            if os.environ["PEER_SMS"] != str(sms := available_sms(context.device)):
                raise ValueError(f"a lane has {sms} SMs: set PEER_SMS to that")
            space = SimpleNamespace(
                buffer=buffers[rank],
                handle=SimpleNamespace(buffer_ptrs=[it.data_ptr() for it in buffers]),
                group=SimpleNamespace(rank=lambda: rank),
                num_max_tokens_per_rank=capacity,
                num_experts=model.experts,
                num_topk=TOP_K,
            )

            def layer() -> None:
                deep_gemm.fp8_fp4_mega_moe(outputs[rank], *self.weights[rank], space)

            def staged_layer() -> None:
                arguments = *batches[rank], *inputs, *inputs[1].stride(), model.hidden, TOP_K
                stage_for_peer[tokens, model.hidden // 1024](*arguments)
                layer()

            return model.time(context, staged_layer), model.time(context, layer)

        return *run_ranks(on_rank, model.ranks, device="cuda")[0], outputs


def compare(model: Model, peer: Peer, tokens: int, portable: bool) -> dict[str, Any]:
    batches = [model.batch(tokens) for _ in range(model.ranks)]
    staged, alone, theirs = peer.time(batches)
    row = {"model": model.name, "tokens": tokens, "DeepGEMM µs": staged, "without staging": alone}
    sample = sorted({0, tokens // 3, tokens // 2, tokens - 1})
    wanted = [model.reference(*(it[i] for it in batch)) for batch in batches for i in sample]
    backends = {"portable µs": "nvlink_one_sided"} if portable else {}
    for name, backend in {**backends, "one launch µs": "one_launch"}.items():
        torch.cuda.synchronize()
        row[name], ours = model.time_ours(batches, backend)
        for error in (
            relative_error(ours[:, sample].flatten(0, 1), torch.stack(wanted)),
            relative_error(ours.flatten(0, 1), theirs.flatten(0, 1).float()),
        ):
            if not error <= FP8_TOLERANCE:
                raise RuntimeError(f"{backend}: a token is off by {error:.1%} of its norm")
    return {**row, "speed-up": staged / row["one launch µs"]}


def main(
    ranks: int = 8,
    tokens: str = "1,8,128,512,2048",
    portable: bool = True,
    json: JsonOption = False,
) -> None:
    """DeepGEMM reads the SM count once, so a run has one number of ranks."""
    torch.manual_seed(0)
    rows, means = [], {}
    for name in MODELS:
        model = Model(name, ranks)
        peer = Peer(model)
        for count in map(int, tokens.split(",")):
            rows.append(compare(model, peer, count, portable))
            gc.collect()
            torch.cuda.empty_cache()  # Each lane caches memory of its own.
        means[name] = statistics.geometric_mean(
            it["speed-up"] for it in rows if it["model"] == name
        )
    hardware = f"{ranks} ranks on one {torch.cuda.get_device_name()}; nothing crosses NVLink"
    if json:
        print_json({"hardware": hardware, "rows": rows, "geometric_means": means}, version=1)
        return
    table = Table(*rows[0], caption=hardware)
    for row in rows:
        table.add_row(*(f"{it:.2f}" if isinstance(it, float) else str(it) for it in row.values()))
    console().print(table, *(f"{name}: {it:.2f} in geometric mean." for name, it in means.items()))


if __name__ == "__main__":
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # Lanes need a queue each.
    typer.run(main)
