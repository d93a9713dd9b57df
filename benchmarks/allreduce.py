"""Times allreduce-fusion beside FlashInfer, and its other fusions beside torch.compile.

benchmarks/baselines/build_flashinfer.sh FOLDER
python -m benchmarks.allreduce flashinfer FOLDER [--ranks 8 --ranks 2] [--json]
python -m benchmarks.allreduce unfused [--json]
python -m benchmarks.allreduce host [--json]
"""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

import allreduce_fusion as fusion
from mnnvl_memory import formats
from mnnvl_memory.commands import CommandLine, JsonOption
from mnnvl_memory.local import RankContext
from mnnvl_memory.timing import time_step

from .baselines.flashinfer_allreduce import FlashInferAllReduce
from .harness import TIMEOUT_SEC, Row, on_lanes, one_compilation_at_a_time, publish, time_on_host

HIDDEN, TOP_K, EPS = 7168, 8, 1e-6
BF16 = torch.bfloat16
PATTERN = fusion.AllReduceFusionPattern.kARResidualRMSNorm

app = CommandLine(help=__doc__ or "")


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

    def time(
        self, name: str, context: RankContext, step: Callable[..., Callable[[], object]]
    ) -> float:
        """`step` is given this rank's tensors, by `allreduce_fusion`'s names for them."""
        rank = context.rank
        added, normed = self.added[rank].fill_(torch.nan), self.normed[rank].fill_(torch.nan)
        tensors = {"residual_in": self.residual[rank], "residual_out": added, "norm_out": normed}
        call = step(**tensors, rms_gamma=self.gamma, rms_eps=EPS)
        microseconds = time_step(context, call, repeats_for(self.tokens))
        expected = self.x.sum(0, dtype=torch.float32) + self.residual[rank]
        require_close(f"{name}'s residual", added, expected)
        expected = torch.rms_norm(expected, [HIDDEN], self.gamma.float(), EPS)
        require_close(f"{name}'s norm", normed, expected)
        return microseconds

    def time_ours(self, context: RankContext) -> float:
        with fusion.create_allreduce_fusion_workspace(
            max_token_num=max(self.tokens, 2048),
            hidden_dim=HIDDEN,
            dtype=BF16,
            comm_backend=context.comm,
            timeout_sec=TIMEOUT_SEC,
        ) as workspace:

            def step(**arguments: Any) -> Callable[[], object]:
                given = self.x[context.rank], workspace, PATTERN
                return lambda: fusion.allreduce_fusion(*given, launch_with_pdl=True, **arguments)

            return self.time("allreduce-fusion", context, step)


def compare(folder: Path, ranks: int, tokens: int) -> Row:
    problem = Problem(ranks, tokens)
    can_run = {"one_shot": tokens <= 128, "two_shot": tokens > ranks}
    baselines = {
        name: FlashInferAllReduce(folder, problem.x, name == "one_shot")
        for name in filter(can_run.get, can_run)
    }

    def measure(context: RankContext) -> Row:
        theirs = {
            name: problem.time("FlashInfer", context, partial(baseline.step, context))
            for name, baseline in baselines.items()
        }
        ours = problem.time_ours(context)
        times = {f"flashinfer_{name}_us": theirs.get(name) for name in can_run}
        return {"tokens": tokens, **times, "ours_us": ours, "speedup": min(theirs.values()) / ours}

    return on_lanes(measure, ranks)


@app.command()
def flashinfer(
    folder: Annotated[Path, typer.Argument(exists=True, file_okay=False)],
    ranks: Annotated[list[int], typer.Option(help="2, 4 or 8.")] = [8, 4, 2],  # noqa: B006
    tokens: Annotated[list[int], typer.Option(min=1)] = [1, 8, 32, 128, 512, 2048],  # noqa: B006
    json: JsonOption = False,
) -> None:
    """Our default against the better of FlashInfer's one-shot and two-shot."""
    rows = [compare(folder, size, count) for size in ranks for count in tokens]
    means = {
        size: round(
            statistics.geometric_mean(it["speedup"] for it in rows if it["ranks"] == size), 2
        )
        for size in ranks
    }
    title = f"All-reduce + residual + RMSNorm, hidden {HIDDEN}, BF16"
    publish(title, rows, json, geometric_mean_by_ranks=means)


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
    with one_compilation_at_a_time:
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

    def measure(name: str, count: int, context: RankContext) -> Row:
        apart, fused = FUSIONS[name](context, count)
        times = {"unfused_us": apart, "fused_us": fused, "speedup": apart / fused}
        return {"operation": name, "tokens": count, **times}

    rows = [on_lanes(partial(measure, it, count), ranks) for it in operation for count in tokens]
    publish(f"Hidden {HIDDEN}, top-{TOP_K}", rows, json)


def time_host(tokens: int, allocates: bool, context: RankContext) -> Row:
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

        norm_out, out = (None, None) if allocates else (normed, total)
        call = time_on_host(context, lambda: fused(norm_out))
        add = time_on_host(context, lambda: torch.add(a, b, out=out))
        expected = torch.rms_norm(x.float() + residual, [HIDDEN], gamma.float(), EPS)
        require_close("the norm", fused(norm_out), expected)
    result = "allocated" if allocates else "given"
    return {"result": result, "call_us": call, "torch_add_us": add, "launches": call / add}


@app.command()
def host(tokens: Annotated[int, typer.Option(min=1)] = 8, json: JsonOption = False) -> None:
    """The host's time for an eager call on one rank, beside that for a small torch launch."""
    rows = [on_lanes(partial(time_host, tokens, it), 1) for it in (False, True)]
    publish("Host time of all-reduce + residual + RMSNorm", rows, json)


if __name__ == "__main__":
    app()
