"""`ep-backends bench`: latency and bandwidth by token count."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from mnnvl_memory.commands import (
    DeviceOption,
    Hardware,
    HiddenSizeOption,
    JsonOption,
    PlotOption,
    ProcessesOption,
    RanksOption,
    TokensOption,
    ValidateOption,
    console,
    print_json,
    progress,
    ranks_take_turns,
    run_on_ranks,
    save_plot,
    token_counts,
)
from mnnvl_memory.local import RankContext

from . import tune as tuner
from .backends import Backend
from .measure import Measurement, Timer, Workload
from .workload import Format

_JSON_VERSION = 1
_TUNE_TOKENS = "1,2,4,8,16,32,64,128"  # Backends follow a table no further than this.


class Cft(enum.StrEnum):
    AUTO = "auto"
    ON = "on"
    OFF = "off"


@dataclass(frozen=True)
class _Report:
    hardware: Hardware
    ranks_take_turns: bool
    workload: Workload
    cft: Cft
    results: list[Measurement]


def _measure(context: RankContext, work: Workload, cft: Cft) -> _Report:
    with work.create_backend(context, cft=None if cft == Cft.AUTO else cft == Cft.ON) as backend:
        if cft == Cft.ON and not getattr(backend, "cft_enabled", False):
            raise RuntimeError("--cft on, but there is no CFT here: `mnnvl-memory doctor` says why")
        timer = Timer(context, backend, work)
        results = [timer.measure(count) for count in progress(context, work.tokens, "Timing")]
    return _Report(Hardware.of(context), ranks_take_turns(context), work, cft, results)


def _print(report: _Report) -> None:
    table = Table()
    for heading in ("tokens a rank", "µs a round", "MB sent", "GB/s a rank", "protocol"):
        table.add_column(heading, justify="right")
    for it in report.results:
        figures = (f"{it.microseconds:.1f}", f"{it.bytes_sent / 1e6:.3f}")
        table.add_row(str(it.tokens), *figures, f"{it.gigabytes_per_second:.3f}", it.protocols)
    out = console()
    out.print(f"{report.workload}\n{report.hardware}", table)
    if report.ranks_take_turns:
        out.print("These processes take turns on a GPU, so the times are mostly time slices.")
    if report.workload.validate:
        out.print("Every size gave the expected answer.")


def _plot(report: _Report, path: Path) -> None:
    name = str(report.workload.backend)
    panels = {
        "µs a round": {name: [it.microseconds for it in report.results]},
        "GB/s a rank": {name: [it.gigabytes_per_second for it in report.results]},
    }
    if report.hardware.ranks == 1:
        del panels["GB/s a rank"]
    title = f"{report.workload}\n{report.hardware}"
    save_plot(path, title, "tokens a rank", report.workload.tokens, panels)


def bench(
    backend: Annotated[Backend, typer.Option(help="What to time.")] = Backend.ONE_SIDED,
    tokens: TokensOption = None,
    hidden_size: HiddenSizeOption = 7168,
    num_experts: Annotated[int, typer.Option(min=1)] = 256,
    top_k: Annotated[int, typer.Option(min=1)] = 8,
    row_format: Annotated[
        Format, typer.Option("--format", help="The format of dispatched rows.")
    ] = Format.BF16,
    extra_payload_bytes: Annotated[
        int, typer.Option(min=0, help="More bytes to dispatch with each token.")
    ] = 0,
    expert_size: Annotated[
        int, typer.Option(min=0, help="Run SwiGLU experts of this inner size in each round.")
    ] = 0,
    copied: Annotated[
        bool, typer.Option("--copied", help="Combine from outside the workspace.")
    ] = False,
    cft: Annotated[Cft, typer.Option(help="Counted fabric writes.")] = Cft.AUTO,
    validate: ValidateOption = False,
    tune: Annotated[
        bool, typer.Option("--tune", help="Time each protocol and store the best thresholds.")
    ] = False,
    ranks: RanksOption = None,
    device: DeviceOption = None,
    processes: ProcessesOption = False,
    json: JsonOption = False,
    plot: PlotOption = None,
) -> None:
    """Time a round of dispatch and combine by token count."""
    if tokens is None and tune:
        tokens = _TUNE_TOKENS
    shape = (token_counts(tokens, device), hidden_size, num_experts, top_k)
    work = Workload(backend, *shape, row_format, extra_payload_bytes, expert_size, copied, validate)
    if backend != Backend.ONE_SIDED and (tune or cft == Cft.ON):
        raise ValueError(f"--tune and --cft on need --backend {Backend.ONE_SIDED}")
    if tune and expert_size:
        raise ValueError("--tune times the exchange alone: leave out --expert-size")
    if tune:
        job = (work, cft != Cft.OFF)
        tuned = run_on_ranks(tuner.tune, *job, ranks=ranks, device=device, processes=processes)[0]
        tuner.show(tuned, json, plot)
        return
    processes = processes or backend == Backend.TORCH_DISTRIBUTED
    report = run_on_ranks(_measure, work, cft, ranks=ranks, device=device, processes=processes)[0]
    if json:
        print_json(report, version=_JSON_VERSION)
    else:
        _print(report)
    if plot:
        _plot(report, plot)
