"""`ep-backends bench --tune`: finds the token counts at which to change protocol."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from mnnvl_memory.commands import (
    Hardware,
    console,
    print_json,
    progress,
    ranks_take_turns,
    save_plot,
)
from mnnvl_memory.local import RankContext
from moe_a2a import Thresholds

from .._backends.one_sided.tuning import load_thresholds, store_thresholds
from .measure import BenchSpec, Timer

_JSON_VERSION = 1
_NO_LIMIT = 2**30


@dataclass(frozen=True)
class Tuning:
    hardware: Hardware
    workload: BenchSpec
    #: For each setting, the time of a round at each token count.
    microseconds: dict[str, list[float]]
    thresholds: Thresholds
    path: Path


def best_threshold(tokens: Sequence[int], below: Sequence[float], above: Sequence[float]) -> int:
    """Up to which of the rising `tokens` to use the protocol timed in `below`; 0 for never.

    It minimises the summed slowdown against the faster protocol, so one noisy size cannot move it
    far, and large sizes do not outweigh small ones.
    """
    gain = best_gain = 0.0
    best = 0
    for count, first, second in zip(tokens, below, above, strict=True):
        gain += (second - first) / min(first, second)
        if gain > best_gain:
            best, best_gain = count, gain
    return best


def find_limits(
    tokens: Sequence[int], time: Callable[..., list[float]], with_cft: bool
) -> dict[str, int]:
    """The best value of each `Thresholds` field, given `time(name, **config)` for each count."""
    fence = time("fence", sync_protocol="fence", cft=False)
    sentinel = time("sentinel", sync_protocol="sentinel", cft=False)
    limit = best_threshold(tokens, sentinel, fence)
    limits = {"sentinel_max_tokens": limit}
    # A CFT step has to beat the round that would otherwise run at that size.
    otherwise = [(sentinel if count <= limit else fence)[at] for at, count in enumerate(tokens)]
    for step, other in [("dispatch", "combine"), ("combine", "dispatch")] if with_cft else []:
        field = f"cft_max_tokens_for_{step}"
        only_this_step = {field: _NO_LIMIT, f"cft_max_tokens_for_{other}": 0}
        cft = time(f"CFT {step}", sentinel_max_tokens=limit, **only_this_step)
        limits[field] = best_threshold(tokens, cft, otherwise)
    return limits


def tune(context: RankContext, work: BenchSpec, try_cft: bool) -> Tuning:
    if context.device.type != "cuda":
        raise ValueError("--tune needs GPUs: the host has only one protocol")
    if ranks_take_turns(context):
        raise ValueError("--tune cannot time processes that take turns on a GPU: give each its own")
    with work.create_backend(context) as backend:
        with_cft = try_cft and getattr(backend, "cft_enabled", False)
    times = {}

    def time(name: str, **options: Any) -> list[float]:
        with work.create_backend(context, **options) as backend:
            timer = Timer(context, backend, work)
            counts = progress(context, work.tokens, f"Timing {name}")
            times[name] = [timer.measure(count).microseconds for count in counts]
        return times[name]

    place = (context.comm, context.device, work.params)
    limits = find_limits(work.tokens, time, with_cft)
    thresholds = dataclasses.replace(load_thresholds(*place), **limits)
    path = store_thresholds(*place, thresholds)
    return Tuning(Hardware.of(context), work, times, thresholds, path)


def show(tuning: Tuning, as_json: bool, plot: Path | None) -> None:
    title, tokens = f"{tuning.workload}\n{tuning.hardware}", tuning.workload.tokens
    if as_json:
        print_json(tuning, version=_JSON_VERSION)
    else:
        table = Table()
        for heading in ("tokens per rank", *(f"{name}, µs" for name in tuning.microseconds)):
            table.add_column(heading, justify="right")
        for count, *times in zip(tokens, *tuning.microseconds.values(), strict=True):
            table.add_row(str(count), *(f"{time:.1f}" for time in times))
        lines = [f"{name} = {it}" for name, it in dataclasses.asdict(tuning.thresholds).items()]
        console().print(title, table, Text("\n".join([*lines, f"Stored in {tuning.path}"])))
    if plot:
        save_plot(plot, title, "tokens per rank", tokens, {"µs per round": tuning.microseconds})
