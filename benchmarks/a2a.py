"""Times dispatch and combine beside FlashInfer.

benchmarks/baselines/build_flashinfer.sh FOLDER
python -m benchmarks.a2a RESULTS.json --baseline FOLDER [--suite NAME ...]
python -m benchmarks.report RESULTS.json
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from ep_backends import (
    CakeAlltoAllConfig,
    NVLinkOneSidedConfig,
    QuantFormat,
    create_communication,
    get_workspace_size_per_rank,
)
from mnnvl_memory.commands import console
from mnnvl_memory.local import RankContext

from . import deep_ep_calls as deep_ep
from .baselines.flashinfer_a2a import FlashInferAlltoAll, time_unfused
from .harness import TIMEOUT_SEC, VERSION, Row, on_lanes, time_on_host
from .workload import BF16, Shape, Workload

TOKENS = (1, 8, 32, 128, 512, 2048)
PLACES = {"in_place": True, "copied": False}
LANES = {"2 ranks": Shape(ranks=2), "1 rank": Shape(ranks=1)}
IN_USE = {
    f"{ranks} ranks, {name}": Shape(ranks=ranks, **change)
    for name, change in {"expert": {"with_expert": True}, "skewed": {"routing": "skewed"}}.items()
    for ranks in (8, 2, 1)
}
SHAPES = {
    "4 ranks": Shape(ranks=4),
    "hidden 2880, top-4": Shape(hidden=2880, top_k=4, experts=128),
    "FP8 rows": Shape(format="DeepSeekFp8"),
    "NVFP4 rows": Shape(format="NVFP4"),
    "granite routing": Shape(hidden=1024, experts=32, routing="granite"),
}


def create_ours(work: Workload, config: Any = None, capacity: int | None = None) -> Any:
    config = dataclasses.replace(
        config or NVLinkOneSidedConfig(),
        comm_backend=work.context.comm,
        timeout_sec=TIMEOUT_SEC,
    )
    return create_communication(work.bootstrap, work.params(capacity), config)


def time_ours(work: Workload, backend: Any, in_place: bool) -> float:
    """Microseconds per round, through the public class."""
    elsewhere = None if in_place else work.expert_output()
    seen = {}

    def step() -> None:
        seen["received"] = backend.dispatch(
            work.rows,
            work.ids,
            work.weights,
            hidden_states_scale=work.scales,
            runtime_max_tokens_per_rank=work.tokens,
        )
        seen["buffer"] = backend.get_combine_input_buffer(BF16)
        results = seen["buffer"] if in_place else elsewhere
        backend.combine(
            work.run_expert(seen["received"].hidden_states, results), output=work.output
        )

    work.run_expert(work.rows, work.output)  # Loads its kernel while no rank waits.
    work.context.synchronize()
    step()
    work.context.synchronize()
    seen["buffer"].copy_(work.vectors[work.context.rank])
    if not in_place:
        seen["buffer"].fill_(torch.nan)
    microseconds = work.time(step)
    backend.check()
    work.check_output()
    work.check_received(seen["received"].hidden_states, seen["received"].topk_ids)
    return microseconds


def time_fused(work: Workload, capacity: int | None = None) -> float:
    rows = work.shape.ranks * (capacity or work.tokens) * work.shape.top_k
    expert_output = work.expert_output(rows)
    with create_ours(work, None, capacity) as backend:

        def step() -> None:
            backend.dispatch_grouped(*work.batch, quantize=QuantFormat.DeepSeekFp8)
            backend.combine_grouped(expert_output, output=work.output)

        microseconds = work.time(step, deep_ep.LEAST_US)
        backend.check()
    work.check_output(work.shares)
    return microseconds


def measure(shape: Shape, tokens: int, function: Callable[..., Row], *arguments: Any) -> Row:
    def on_rank(context: RankContext) -> Row:
        return {"tokens": tokens, **function(Workload(context, shape, tokens), *arguments)}

    row = on_lanes(on_rank, shape.ranks)
    console().print(json.dumps(row), soft_wrap=True, markup=False)
    return row


def ours(
    work: Workload, config: Any = None, capacity: int | None = None, places: Any = PLACES
) -> Row:
    with create_ours(work, config, capacity) as backend:
        row: Row = {place: round(time_ours(work, backend, PLACES[place]), 2) for place in places}
        return {**row, "protocols": backend.last_protocols}


def beside_baseline(work: Workload, folder: Path) -> Row:
    row: Row = {"ours": ours(work), "peer": {}}  # Version 1 has the baseline under that key.
    for name, sentinel in FlashInferAlltoAll.protocols(work, folder).items():
        baseline = FlashInferAlltoAll(work, folder, sentinel)
        config = NVLinkOneSidedConfig(sync_protocol=name)
        row["peer"][name] = {
            **{place: round(baseline.time(in_place), 2) for place, in_place in PLACES.items()},
            "bytes": baseline.size,
            "our_bytes": get_workspace_size_per_rank(work.shape.ranks, work.params(), config),
        }
    return row


def by_protocol(work: Workload) -> Row:
    configs = {
        "fence": NVLinkOneSidedConfig(sync_protocol="fence"),
        "cake": CakeAlltoAllConfig(),
        "sentinel": NVLinkOneSidedConfig(sync_protocol="sentinel"),
    }
    return {name: ours(work, config) for name, config in configs.items()}


def pipeline(work: Workload, folder: Path) -> Row:
    protocols = FlashInferAlltoAll.protocols(work, folder)
    unfused = {name: round(time_unfused(work, folder, it), 2) for name, it in protocols.items()}
    return {"ours": round(time_fused(work), 2), "peer": unfused}


def low_latency(work: Workload) -> Row:
    """DeepEP's interface beside our own grouped calls. Both quantise to block FP8."""
    return {
        "experts": work.shape.experts,
        "grouped": round(time_fused(work, deep_ep.CAPACITY), 2),
        "low_latency": round(deep_ep.time_low_latency(work, hooks=False), 2),
        "with_hooks": round(deep_ep.time_low_latency(work, hooks=True), 2),
    }


def normal(work: Workload) -> Row:
    """DeepEP's normal mode beside our plain calls, with the results copied."""
    plain = ours(work, places=["copied"])["copied"]
    return {"format": work.shape.format, "plain": plain, **deep_ep.time_normal(work)}


def host_cost(work: Workload) -> Row:
    """Microseconds of the host's time, with nothing in the way of a launch."""

    def median(step: Callable[[], object]) -> float:
        return round(time_on_host(work.context, step), 2)

    a, b, out = (torch.ones(64, dtype=BF16, device=work.context.device) for _ in range(3))
    partials = work.expert_output()
    with create_ours(work) as backend:

        def round_into(output: torch.Tensor | None) -> None:
            backend.dispatch(work.rows, work.ids, work.weights)
            backend.combine(partials, output=output)

        return {
            "round": median(lambda: round_into(None)),
            "launch": median(lambda: torch.add(a, b)),
            "round_into_output": median(lambda: round_into(work.output)),
            "launch_into_output": median(lambda: torch.add(a, b, out=out)),
        }


def suites_beside(folder: Path) -> dict[str, Callable[[], Any]]:
    def sweep(shape: Shape) -> list[Row]:
        return [measure(shape, tokens, beside_baseline, folder) for tokens in TOKENS]

    return {
        "targets": lambda: sweep(Shape()),
        "lanes": lambda: {name: sweep(shape) for name, shape in LANES.items()},
        "in_use": lambda: {name: sweep(shape) for name, shape in IN_USE.items()},
        "shapes": lambda: {name: sweep(shape) for name, shape in SHAPES.items()},
        "pipeline": lambda: [
            measure(Shape(format="DeepSeekFp8"), tokens, pipeline, folder) for tokens in TOKENS[1:]
        ],
    }


def suites_alone() -> dict[str, Callable[[], Any]]:
    def budget(sms: int) -> Row:
        return {"sms": sms, **measure(Shape(), 2048, ours, NVLinkOneSidedConfig(num_sms=sms))}

    return {
        "protocols": lambda: [
            measure(Shape(), tokens, by_protocol) for tokens in (1, 4, 8, 32, 128)
        ],
        "sms": lambda: [budget(sms) for sms in (2, 4, 8, 12, 16)],
        "scaling": lambda: [
            measure(Shape(), it, ours, None, None, ["in_place"]) for it in (2048, 20480)
        ],
        "capacity": lambda: [
            {"capacity": it, **measure(Shape(), 8, ours, None, it)} for it in (8, 2048)
        ],
        "host": lambda: measure(Shape(ranks=1), 8, host_cost),
        "deep_ep": lambda: [
            measure(shape, tokens, low_latency) for shape in deep_ep.SHAPES for tokens in TOKENS[:4]
        ],
        "deep_ep_normal": lambda: [
            measure(Shape(ranks=ranks, format=format), 2048, normal)
            for ranks, format in ((8, "DeepSeekFp8"), (8, "BF16"), (1, "DeepSeekFp8"))
        ],
    }


def main(
    results: Path,
    baseline: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="What build_flashinfer.sh has written."),
    ] = None,
    suite: Annotated[list[str] | None, typer.Option(help="By default, all that can run.")] = None,
) -> None:
    available = {**(suites_beside(baseline) if baseline else {}), **suites_alone()}
    if unknown := sorted(set(suite or ()) - set(available)):
        more = "" if baseline else ", or pass --baseline for the others"
        raise typer.BadParameter(f"{unknown} cannot run: choose from {list(available)}{more}")
    report: dict[str, Any] = {"version": VERSION}
    for name in suite or available:
        console().print(f"[bold]{name}")
        report[name] = available[name]()
        report.update(gpu=torch.cuda.get_device_name(), torch=torch.__version__)
        results.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    typer.run(main)
