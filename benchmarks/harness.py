"""What the benchmarks share: running ranks, timing the host, and printing rows."""

from __future__ import annotations

import gc
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from rich.table import Table

from mnnvl_memory.commands import console, print_json
from mnnvl_memory.devices import available_sms
from mnnvl_memory.local import RankContext, run_ranks

#: Of the JSON that the benchmarks write. Keys may be added.
VERSION = 1
TIMEOUT_SEC = 10
Row = dict[str, Any]

one_compilation_at_a_time = threading.Lock()


def on_lanes(function: Callable[[RankContext], Row], ranks: int, device: Any = "cuda") -> Row:
    """Rank 0's row, after the number of ranks and the SMs that each of them had."""

    def on_rank(context: RankContext) -> Row:
        lane = {"lane_sms": available_sms(context.device)} if context.device.type == "cuda" else {}
        return {"ranks": ranks, **lane, **function(context)}

    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # Lanes do not wait for the default stream.
    row = run_ranks(on_rank, ranks, device=device)[0]
    gc.collect()
    torch.cuda.empty_cache()  # Each lane caches memory of its own.
    return row


def time_on_host(context: RankContext, step: Callable[[], object]) -> float:
    """Microseconds of the host's time for an eager `step`."""
    samples = []
    for _ in range(41):
        context.synchronize()  # Fifty steps then fit the launch queue, so that none blocks.
        start = time.perf_counter()
        for _ in range(50):
            step()
        samples.append((time.perf_counter() - start) / 50 * 1e6)
    return statistics.median(samples)


def publish(
    title: str, rows: Sequence[Row], json: bool, *, on_gpu: bool = False, **summary: Any
) -> None:
    """Rows that have `lane_sms` are from a GPU too."""
    hardware = "the CPU"
    if on_gpu or "lane_sms" in rows[0]:
        hardware = f"one {torch.cuda.get_device_name()}; nothing crosses NVLink"
    if json:
        print_json({"title": title, "hardware": hardware, "rows": rows, **summary}, version=VERSION)
        return
    table = Table(*(name.replace("_", " ") for name in rows[0]), title=title, caption=hardware)
    for row in rows:
        table.add_row(*map(_cell, row.values()))
    console().print(table)
    for name, value in summary.items():
        console().print(f"{name.replace('_', ' ')}: {value}")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:.2f}"
    return "" if value is None else str(value)
