"""Times dispatch and combine beside FlashInfer.

    benchmarks/peer/build.sh PEER_FOLDER
    python benchmarks/compare_a2a.py PEER_FOLDER RESULTS.json [--suite NAME ...]
    python benchmarks/report_a2a.py RESULTS.json

All ranks share one GPU, each on a lane of SMs, so this measures launches, synchronisation and
memory traffic. It does not measure NVLink. Every timed round's results are checked.
"""

from __future__ import annotations

import gc
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from a2a_pipeline import time_fused, time_low_latency, time_unfused
from a2a_workload import BF16, Peer, Shape, Workload, create_ours, time_ours

from ep_backends import CakeAlltoAllConfig, NVLinkOneSidedConfig, get_workspace_size_per_rank
from mnnvl_memory.commands import console
from mnnvl_memory.local import RankContext, run_ranks

VERSION = 1
TOKENS = (1, 8, 32, 128, 512, 2048)
PLACES = {"in_place": True, "copied": False}
LANES = {"2 x 64": Shape(ranks=2), "1 x 132": Shape(ranks=1)}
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
Row = dict[str, Any]


def measure(shape: Shape, tokens: int, function: Callable[..., Row], *arguments: Any) -> Row:
    def on_rank(context: RankContext) -> Row:
        return function(Workload(context, shape, tokens), *arguments)

    row = {"tokens": tokens, **run_ranks(on_rank, shape.ranks, device="cuda")[0]}
    gc.collect()
    torch.cuda.empty_cache()
    console().print(json.dumps(row), soft_wrap=True, markup=False)
    return row


def ours(
    work: Workload, config: Any = None, capacity: int | None = None, places: Any = PLACES
) -> Row:
    with create_ours(work, config, capacity) as backend:
        row: Row = {place: round(time_ours(work, backend, PLACES[place]), 2) for place in places}
        return {**row, "protocols": backend.last_protocols}


def beside_peer(work: Workload, folder: Path) -> Row:
    row: Row = {"ours": ours(work), "peer": {}}
    for name, sentinel in Peer.protocols(work, folder).items():
        peer = Peer(work, folder, sentinel)
        config = NVLinkOneSidedConfig(sync_protocol=name)
        row["peer"][name] = {
            **{place: round(peer.time(in_place), 2) for place, in_place in PLACES.items()},
            "bytes": peer.size,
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
    protocols = Peer.protocols(work, folder)
    unfused = {name: round(time_unfused(work, folder, it), 2) for name, it in protocols.items()}
    return {"ours": round(time_fused(work), 2), "peer": unfused}


def low_latency(work: Workload) -> Row:
    """DeepEP's interface beside our own grouped calls. Both quantise to block FP8."""
    return {
        "grouped": round(time_fused(work), 2),
        "low_latency": round(time_low_latency(work), 2),
    }


def host_cost(work: Workload) -> Row:
    """Microseconds of the host's time, with nothing in the way of a launch."""

    def median(step: Callable[[], object]) -> float:
        samples = []
        for _ in range(41):
            work.context.synchronize()
            start = time.perf_counter()
            for _ in range(50):
                step()
            samples.append((time.perf_counter() - start) / 50 * 1e6)
        return round(statistics.median(samples), 2)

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


def suites(folder: Path) -> dict[str, Callable[[], Any]]:
    def sweep(shape: Shape) -> list[Row]:
        return [measure(shape, tokens, beside_peer, folder) for tokens in TOKENS]

    def budget(sms: int) -> Row:
        return {"sms": sms, **measure(Shape(), 2048, ours, NVLinkOneSidedConfig(num_sms=sms))}

    return {
        "targets": lambda: sweep(Shape()),
        "lanes": lambda: {name: sweep(shape) for name, shape in LANES.items()},
        "in_use": lambda: {name: sweep(shape) for name, shape in IN_USE.items()},
        "shapes": lambda: {name: sweep(shape) for name, shape in SHAPES.items()},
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
        "deep_ep": lambda: [measure(Shape(), tokens, low_latency) for tokens in TOKENS[:4]],
        "pipeline": lambda: [
            measure(Shape(format="DeepSeekFp8"), tokens, pipeline, folder) for tokens in TOKENS[1:]
        ],
    }


def main(
    peer_folder: Path,
    results: Path,
    suite: Annotated[list[str] | None, typer.Option(help="By default, all of them.")] = None,
) -> None:
    available = suites(peer_folder)
    if unknown := sorted(set(suite or ()) - set(available)):
        raise typer.BadParameter(f"there are no suites {unknown}: choose from {list(available)}")
    report: dict[str, Any] = {"version": VERSION}
    for name in suite or available:
        console().print(f"[bold]{name}")
        report[name] = available[name]()
        report.update(gpu=torch.cuda.get_device_name(), torch=torch.__version__)
        results.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    typer.run(main)
