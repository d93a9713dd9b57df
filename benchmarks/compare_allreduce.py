"""Times allreduce-fusion beside FlashInfer, and its other fusions beside torch.compile.

    python benchmarks/compare_allreduce.py flashinfer PEER_FOLDER [--ranks 8 --ranks 2] [--json]
    python benchmarks/compare_allreduce.py unfused [--json]
    python benchmarks/compare_allreduce.py host [--json]

PEER_FOLDER holds FlashInfer's allreduce.so. All ranks share one GPU, each on a lane of SMs, so this
measures launches, synchronisation and memory traffic. It does not measure NVLink.
"""

from __future__ import annotations

import os
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import tvm_ffi
import typer
from rich.table import Table
from torch import Tensor

import allreduce_fusion as fusion
from mnnvl_memory import formats
from mnnvl_memory.commands import CommandLine, JsonOption, console, print_json
from mnnvl_memory.devices import available_sms
from mnnvl_memory.local import RankContext, run_ranks
from mnnvl_memory.timing import time_step

HIDDEN, TOP_K, EPS = 7168, 8, 1e-6
BF16 = torch.bfloat16
PATTERN = fusion.AllReduceFusionPattern.kARResidualRMSNorm
TIMEOUT_SEC = 10

app = CommandLine(help=__doc__ or "")
_one_compilation_at_a_time = threading.Lock()


def randn(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def repeats_for(tokens: int) -> int:
    """Enough for a graph to outlast the host's launch loop, which can take 2 ms for 8 ranks."""
    return max(8, 1400 // (1 + tokens // 6))


def require_close(name: str, actual: Tensor, expected: Tensor) -> None:
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    if not error < 0.006:
        raise RuntimeError(f"{name} is off by {error:.2g}")


class Problem:
    """All ranks' tensors for all-reduce + residual + RMSNorm."""

    def __init__(self, ranks: int, tokens: int) -> None:
        self.ranks, self.tokens = ranks, tokens
        self.x, self.residual = randn(ranks, tokens, HIDDEN), randn(ranks, tokens, HIDDEN)
        self.gamma = randn(HIDDEN)
        self.added, self.normed = torch.empty_like(self.x), torch.empty_like(self.x)

    def time(self, name: str, measure: Callable[[RankContext], float]) -> float:
        self.added.fill_(torch.nan)
        self.normed.fill_(torch.nan)
        torch.cuda.synchronize()
        microseconds = run_ranks(measure, self.ranks, device="cuda", timeout_sec=60)[0]
        added = self.x.float().sum(0) + self.residual
        require_close(f"{name}'s residual", self.added, added)
        normed = torch.rms_norm(added, [HIDDEN], self.gamma.float(), EPS)
        require_close(f"{name}'s norm", self.normed, normed)
        return microseconds

    def time_ours(self, **options: Any) -> float:
        def measure(context: RankContext) -> float:
            rank = context.rank
            with fusion.create_allreduce_fusion_workspace(
                max_token_num=max(self.tokens, 2048),
                hidden_dim=HIDDEN,
                dtype=BF16,
                comm_backend=context.comm,
                timeout_sec=TIMEOUT_SEC,
            ) as workspace:
                arguments = {
                    "residual_in": self.residual[rank],
                    "residual_out": self.added[rank],
                    "norm_out": self.normed[rank],
                    "rms_gamma": self.gamma,
                    "launch_with_pdl": True,
                    **options,
                }
                x = self.x[rank]
                return time_step(
                    context,
                    lambda: fusion.allreduce_fusion(x, workspace, PATTERN, **arguments),
                    repeats_for(self.tokens),
                )

        return self.time("allreduce-fusion", measure)

    def time_flashinfer(self, peer: Any, one_shot: bool) -> float:
        ranks, tokens = self.ranks, self.tokens
        size = ranks * tokens * HIDDEN * BF16.itemsize
        buffers = torch.zeros(ranks, size, dtype=torch.uint8, device="cuda")
        flags = torch.zeros(ranks, ranks * 1024, dtype=torch.int32, device="cuda")
        lamport = torch.full((ranks, 3 * size // 2), -0.0, dtype=BF16, device="cuda")
        controls = [torch.tensor([0, 0, 0, size, 0]).int().cuda() for _ in range(ranks)]
        tables = [
            torch.tensor([it.data_ptr() for it in (*buffers, *flags, *lamport, own)]).cuda()
            for own in controls
        ]

        def measure(context: RankContext) -> float:
            rank = context.rank
            os.environ["PEER_SMS"] = str(available_sms(context.device))
            # PDL on, completion triggered at the end and FP32 sums, like ours.
            arguments = (
                *(self.x[rank], ranks, rank, tokens, HIDDEN, tables[rank]),
                *(True, one_shot, True, True, PATTERN, None),
                *(self.residual[rank], self.added[rank], self.normed[rank], None, None),
                *(self.gamma, EPS, None, None, None, None),
            )
            return time_step(
                context, lambda: peer.trtllm_allreduce_fusion(*arguments), repeats_for(tokens)
            )

        return self.time("FlashInfer", measure)


def report(title: str, rows: Sequence[dict[str, Any]], json: bool, **summary: Any) -> None:
    hardware = f"one {torch.cuda.get_device_name()}; nothing crosses NVLink"
    if json:
        print_json({"title": title, "hardware": hardware, "rows": rows, **summary}, version=1)
        return
    table = Table(*(name.replace("_", " ") for name in rows[0]), title=title, caption=hardware)
    for row in rows:
        cells = (f"{it:.2f}" if isinstance(it, float) else str(it or "") for it in row.values())
        table.add_row(*cells)
    console().print(table)
    for name, value in summary.items():
        console().print(f"{name.replace('_', ' ')}: {value}")


@app.command()
def flashinfer(
    folder: Annotated[Path, typer.Argument(exists=True, file_okay=False)],
    ranks: Annotated[list[int], typer.Option(help="2, 4 or 8.")] = [8, 4, 2],  # noqa: B006
    tokens: Annotated[list[int], typer.Option(min=1)] = [1, 8, 32, 128, 512, 2048],  # noqa: B006
    json: JsonOption = False,
) -> None:
    """Our default against the better of FlashInfer's one-shot and two-shot."""
    peer = tvm_ffi.load_module(str((folder / "allreduce.so").resolve()))
    rows: list[dict[str, Any]] = []
    for world_size in ranks:
        for count in tokens:
            problem = Problem(world_size, count)
            one_shot = problem.time_flashinfer(peer, True) if count <= 128 else None
            two_shot = problem.time_flashinfer(peer, False) if count > world_size else None
            ours = problem.time_ours()
            rows.append(
                {
                    "ranks": world_size,
                    "tokens": count,
                    "flashinfer_one_shot_us": one_shot,
                    "flashinfer_two_shot_us": two_shot,
                    "ours_us": ours,
                    "speedup": min(it for it in (one_shot, two_shot) if it) / ours,
                }
            )
    means = {
        size: round(
            statistics.geometric_mean(it["speedup"] for it in rows if it["ranks"] == size), 2
        )
        for size in ranks
    }
    title = f"All-reduce + residual + RMSNorm, hidden {HIDDEN}, BF16"
    report(title, rows, json, geometric_mean_by_ranks=means)


def rms_norm(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS)


def dual_norm_maths(
    x: Tensor, residual: Tensor, alpha: Tensor, beta: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    updated = alpha * residual + beta * rms_norm(x.float())
    return updated, (rms_norm(updated) * weight).to(BF16)


def norm_quant_maths(x: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    return formats.quantize_nvfp4((rms_norm(x.float()) * weight).to(BF16), scale)


def finalize_maths(rows: Tensor, weights: Tensor, indices: Tensor, gamma: Tensor) -> Tensor:
    return (weights[..., None] * rms_norm(rows[indices].float() * gamma)).sum(1).to(BF16)


def compiled(maths: Callable[..., Any], *example: Tensor) -> Callable[..., Any]:
    with _one_compilation_at_a_time:
        function = torch.compile(maths, dynamic=False, fullgraph=True)
        function(*example)
    return function


def time_both(
    context: RankContext, tokens: int, *steps: Callable[[], Any], decode: Callable[[Any], Tensor]
) -> list[float]:
    """Times the unfused and the fused step, and checks that they agree."""
    times, results = [], []
    for step in steps:
        latest: list[Any] = [None]

        def keep(step: Callable[[], Any] = step, latest: list[Any] = latest) -> None:
            latest[0] = step()

        times.append(time_step(context, keep, repeats_for(tokens)))
        results.append(decode(latest[0]))
    # A norm that rounds the other way can move an FP4 value by a whole step.
    unfused, fused = results
    wrong = float((~torch.isclose(fused, unfused, rtol=0.02, atol=0.05)).float().mean())
    if wrong > 0.02:
        raise RuntimeError(f"the fused and unfused results differ in {wrong:.1%} of their values")
    return times


def time_dual_norm(context: RankContext, tokens: int) -> list[float]:
    shard = randn(tokens, HIDDEN // context.world_size)
    floats = (
        randn(*shape, dtype=torch.float32) for shape in [(tokens, HIDDEN), [HIDDEN], [HIDDEN]]
    )
    residual, alpha, beta = floats
    inputs = (residual, alpha, beta, randn(HIDDEN))
    maths = compiled(dual_norm_maths, randn(tokens, HIDDEN), *inputs)
    shape = (context.world_size, context.rank, tokens, HIDDEN)
    with fusion.AllGatherDualNormWorkspace(
        *shape, comm_backend=context.comm, timeout_sec=TIMEOUT_SEC
    ) as workspace:
        return time_both(
            context,
            tokens,
            lambda: maths(workspace.all_gather(shard), *inputs),
            lambda: fusion.all_gather_gated_residual_next_rmsnorm(
                shard, *inputs, workspace, post_eps=EPS, next_eps=EPS
            ),
            decode=lambda outputs: outputs[1].float(),
        )


def time_norm_quant(context: RankContext, tokens: int) -> list[float]:
    shard, weight = randn(tokens, HIDDEN // context.world_size), randn(HIDDEN)
    scale = torch.tensor([100.0], device="cuda")
    maths = compiled(norm_quant_maths, randn(tokens, HIDDEN), weight, scale)
    shape = (context.world_size, context.rank, tokens, HIDDEN)
    with fusion.AllGatherNormQuantWorkspace(
        *shape, comm_backend=context.comm, timeout_sec=TIMEOUT_SEC
    ) as workspace:
        return time_both(
            context,
            tokens,
            lambda: maths(workspace.all_gather(shard), weight, scale),
            lambda: fusion.all_gather_rmsnorm_fp4_quantize(
                shard, weight, scale, workspace, eps=EPS
            ),
            decode=lambda outputs: formats.dequantize_nvfp4(outputs[0], outputs[1], scale),
        )


def time_finalize(context: RankContext, tokens: int) -> list[float]:
    indices = torch.randperm(tokens * TOP_K, device="cuda").int().view(tokens, TOP_K)
    weights = randn(tokens, TOP_K, dtype=torch.float32).softmax(-1)
    inputs = (randn(tokens * TOP_K, HIDDEN), weights, indices, randn(HIDDEN))
    maths, output = compiled(finalize_maths, *inputs), randn(tokens, HIDDEN)
    size, rank = context.world_size, context.rank
    options: dict[str, Any] = {"comm_backend": context.comm, "timeout_sec": TIMEOUT_SEC}
    with (
        fusion.create_allreduce_fusion_workspace(
            "auto", size, rank, tokens, HIDDEN, BF16, **options
        ) as plain,
        fusion.MoEFinalizeAllReduceWorkspace(size, rank, tokens, HIDDEN, TOP_K, **options) as fused,
    ):

        def run_fused() -> Tensor:
            fusion.moe_finalize_rmsnorm_allreduce(*inputs, output, fused, eps=EPS)
            return output

        return time_both(
            context,
            tokens,
            lambda: fusion.allreduce_fusion(maths(*inputs), plain, 0, launch_with_pdl=True),
            run_fused,
            decode=Tensor.float,
        )


FUSIONS = {"dual_norm": time_dual_norm, "norm_quant": time_norm_quant, "finalize": time_finalize}


@app.command()
def unfused(
    ranks: int = 8,
    tokens: Annotated[list[int], typer.Option(min=1)] = [1, 32, 512],  # noqa: B006
    operation: Annotated[list[str], typer.Option(help=", ".join(FUSIONS))] = [*FUSIONS],  # noqa: B006
    json: JsonOption = False,
) -> None:
    """Each other fusion against our plain collective plus torch.compile'd maths."""
    rows = []
    for name in operation:
        for count in tokens:
            apart, fused = run_ranks(FUSIONS[name], ranks, count, device="cuda")[0]
            times = {"unfused_us": apart, "fused_us": fused, "speedup": apart / fused}
            rows.append({"operation": name, "tokens": count, **times})
    report(f"{ranks} ranks, hidden {HIDDEN}, top-{TOP_K}", rows, json)


def time_host(context: RankContext, tokens: int) -> list[dict[str, Any]]:
    def median(step: Callable[[], object]) -> float:
        samples = []
        for _ in range(41):
            context.synchronize()  # Fifty launches then fit the queue, so that none blocks.
            start = time.perf_counter()
            for _ in range(50):
                step()
            samples.append((time.perf_counter() - start) / 50 * 1e6)
        return statistics.median(samples)

    x, residual, added, normed = randn(4, tokens, HIDDEN)
    gamma, (a, b, total) = randn(HIDDEN), randn(3, 64)
    with fusion.create_allreduce_fusion_workspace("auto", 1, 0, tokens, HIDDEN, BF16) as workspace:

        def fused(norm_out: Tensor | None) -> Tensor:
            return fusion.allreduce_fusion(
                x,
                workspace,
                PATTERN,
                launch_with_pdl=True,
                residual_in=residual,
                residual_out=added,
                norm_out=norm_out,
                rms_gamma=gamma,
            )

        times = {
            "given": (median(lambda: fused(normed)), median(lambda: torch.add(a, b, out=total))),
            "allocated": (median(lambda: fused(None)), median(lambda: torch.add(a, b))),
        }
        expected = torch.rms_norm(x.float() + residual, [HIDDEN], gamma.float(), EPS)
        for result in normed, fused(None):
            require_close("the norm", result, expected)
    return [
        {"result": name, "call_us": call, "torch_add_us": add, "launches": call / add}
        for name, (call, add) in times.items()
    ]


@app.command()
def host(tokens: Annotated[int, typer.Option(min=1)] = 8, json: JsonOption = False) -> None:
    """The host's time for an eager call on one rank, beside that for a small torch launch."""
    rows = run_ranks(time_host, 1, tokens, device="cuda")[0]
    report("Host time of all-reduce + residual + RMSNorm", rows, json)


if __name__ == "__main__":
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # Lanes need a queue each.
    app()
