"""Times a BF16 `MoELayer` beside its parts, and any with redundant experts beside without.

    python benchmarks/compare_layer.py parts [--tokens 128,512,2048] [--json]
    python benchmarks/compare_layer.py balance [--spare 8] [--hot 3] [--fp8] [--json]

The default shape is Qwen3-30B's. All ranks share one GPU, each on a lane of SMs, so this does not
measure NVLink. Every timed layer's output is checked against one process.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import torch
import typer
from rich.table import Table
from torch import Tensor
from torch.nn import functional

import ep_backends as ep
from ep_backends._cli.backends import Backend, create_backend, create_layer, experts_for
from ep_backends._cli.experts import relative_error
from ep_backends._cli.workload import Tokens
from mnnvl_memory.commands import (
    CommandLine,
    DeviceOption,
    Hardware,
    JsonOption,
    console,
    print_json,
    token_counts,
)
from mnnvl_memory.local import RankContext, run_ranks
from mnnvl_memory.timing import time_step

QWEN3 = "2048,768,128,8"
TOKENS = "128,512,2048"

Row = dict[str, float]
ShapeOption = Annotated[str, typer.Option(help="Hidden size, expert size, experts and top-k.")]
app = CommandLine(help=__doc__ or "")


@dataclass
class Problem:
    """One rank's part of a layer at one token count."""

    context: RankContext
    params: ep.MoEEpCommParams
    expert_size: int

    def __post_init__(self) -> None:
        self.count, device = self.params.max_tokens_per_rank, self.context.device
        self.experts = experts_for(self.params, self.expert_size, device)

    def batch(self, seed: int, hot: int = 0) -> tuple[Tensor, Tensor, Tensor]:
        seed = seed * self.context.world_size + self.context.rank
        tokens = Tokens(self.params, self.count, seed, self.context.device, hot=hot)
        return tokens.rows, tokens.ids, tokens.weights

    def layer(self, spare: int = 0) -> ep.MoELayer:
        given = self.context, self.params, self.expert_size, "auto"
        return create_layer(*given, redundant_experts=spare, comm_backend=self.context.comm)

    def time(self, step: Callable[[], object]) -> float:
        repeats = max(4, 2048 // self.count)  # A graph must outlast the host's launch loop.
        return time_step(self.context, step, 1 if self.context.device.type == "cpu" else repeats)

    def time_layer(self, layer: ep.MoELayer, batch: tuple[Tensor, Tensor, Tensor]) -> float:
        latest: dict[str, Tensor] = {}
        microseconds = self.time(lambda: latest.update(output=layer(*batch)))
        layer.check()
        error = relative_error(latest["output"], self.experts.reference(*batch))
        self.context.synchronize()
        if not error <= self.experts.tolerance:
            raise RuntimeError(f"a token is off by {error:.1%} of its norm")
        return microseconds


def time_parts(problem: Problem) -> Row:
    context, batch = problem.context, problem.batch(0)
    with problem.layer() as layer:
        whole = problem.time_layer(layer, batch)
    with create_backend(context, Backend.ONE_SIDED, problem.params) as backend:
        w13, w2, *_ = problem.experts.pack(backend.local_experts)
        output = torch.empty_like(batch[0])
        context.synchronize()
        grouped = backend.dispatch_grouped(*batch)
        context.synchronize()
        rows, offsets = grouped.hidden_states.clone(), grouped.expert_offsets.clone()
        generator = torch.Generator(context.device)
        inner = rows.new_empty(len(rows), problem.expert_size).normal_(generator=generator)

        def gemms() -> None:
            functional.grouped_mm(rows, w13.mT, offs=offsets)
            functional.grouped_mm(inner, w2.mT, offs=offsets)

        def exchange() -> None:
            backend.dispatch_grouped(*batch)
            backend.combine_grouped(rows, output=output)

        gemms()
        context.synchronize()
        backend.combine_grouped(rows, output=output)
        times = {"exchange µs": problem.time(exchange), "GEMMs µs": problem.time(gemms)}
        backend.check()
    return {"layer µs": whole, **times, "layer / parts": whole / sum(times.values())}


def time_balance(problem: Problem, spare: int, hot: int) -> Row:
    context, uniform = problem.context, problem.batch(0)

    def peak(layer: ep.MoELayer) -> float:
        by_rank = layer.expert_load().sum(dim=1).double()
        return float(by_rank.max() / by_rank.mean())

    with problem.layer() as plain, problem.layer(spare) as spared:
        for layer in plain, spared:
            problem.time_layer(layer, uniform)
        # The GPU's clock drifts by more than they differ, so each goes first as often as the other.
        times: dict[ep.MoELayer, list[float]] = {plain: [], spared: []}
        for layer in (plain, spared, spared, plain) * 4:
            times[layer].append(problem.time(partial(layer, *uniform)))
        medians = map(statistics.median, times.values())
        row = dict(zip(("uniform µs", "uniform, spare slots µs"), medians, strict=True))
    with problem.layer(spare) as layer:
        row["skewed µs"] = problem.time_layer(layer, problem.batch(1, hot))
        row["peak / mean"] = peak(layer)
        start = time.perf_counter()
        layer.rebalance()
        row["rebalance ms"] = max(context.comm.allgather(time.perf_counter() - start)) * 1e3
        # Other tokens than those that the placement was made for.
        row["skewed, after µs"] = problem.time_layer(layer, problem.batch(2, hot))
        row["peak / mean, after"] = peak(layer)
    return row


def report(
    measure: Callable[[Problem], Row],
    shape: str,
    tokens: str,
    ranks: int,
    device: Any,
    json: bool,
    fp8: bool = False,
) -> None:
    hidden, inner, experts, top_k = map(int, shape.split(","))

    def on_rank(context: RankContext, count: int) -> tuple[Hardware, Row]:
        rows = ep.QuantFormat.DeepSeekFp8 if fp8 else None
        params = ep.MoEEpCommParams(experts, top_k, count, hidden, dispatch_format=rows)
        return Hardware.of(context), {"tokens": count, **measure(Problem(context, params, inner))}

    def results() -> Iterator[tuple[Hardware, Row]]:
        for count in token_counts(tokens, device):
            yield run_ranks(on_rank, ranks, count, device=device)[0]
            torch.cuda.empty_cache()  # Each lane caches memory of its own.

    (hardware, *_), rows = zip(*results(), strict=True)
    if json:
        print_json({"shape": shape, "fp8": fp8, "hardware": hardware, "results": rows}, version=1)
        return
    table = Table(*rows[0])
    for row in rows:
        table.add_row(*(f"{it:.0f}" if it >= 100 else f"{it:.3g}" for it in row.values()))
    console().print(f"hidden {hidden}, experts of {inner}, top-{top_k} of {experts}; {hardware}")
    console().print(table)


@app.command()
def parts(
    shape: ShapeOption = QWEN3,
    tokens: str = TOKENS,
    ranks: int = 8,
    device: DeviceOption = None,
    json: JsonOption = False,
) -> None:
    """The layer beside its grouped exchange and torch's two grouped GEMMs, each timed alone."""
    report(time_parts, shape, tokens, ranks, device, json)


@app.command()
def balance(
    spare: Annotated[int, typer.Option(min=1, help="The layer's redundant_experts.")] = 8,
    hot: Annotated[int, typer.Option(min=1, help="Experts that every skewed token picks.")] = 3,
    fp8: Annotated[bool, typer.Option("--fp8", help="Block FP8: on Hopper, one launch.")] = False,
    shape: ShapeOption = QWEN3,
    tokens: str = TOKENS,
    ranks: int = 8,
    device: DeviceOption = None,
    json: JsonOption = False,
) -> None:
    """Uniform routing with and without spare slots; skewed routing around one rebalance."""
    report(
        lambda problem: time_balance(problem, spare, hot), shape, tokens, ranks, device, json, fp8
    )


if __name__ == "__main__":
    app()
