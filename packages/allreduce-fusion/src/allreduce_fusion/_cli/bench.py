"""`allreduce-fusion bench`: latency and bandwidth by token count."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.table import Table
from torch import Tensor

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
from mnnvl_memory.timing import time_step
from mnnvl_memory.votes import vote

from .. import AllReduceFusionWorkspace, allreduce_fusion, create_allreduce_fusion_workspace
from .._ops.patterns import PATTERN_NAMES
from .cases import Case
from .reference import verify

_JSON_VERSION = 1


class Backend(enum.StrEnum):
    AUTO = "auto"
    MNNVL = "mnnvl"
    TRTLLM = "trtllm"


class Strategy(enum.StrEnum):
    AUTO = "auto"
    ONESHOT = "oneshot"
    TWOSHOT = "twoshot"


class Dtype(enum.StrEnum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


@dataclass(frozen=True)
class _Workload:
    pattern: int
    tokens: tuple[int, ...]
    hidden_size: int
    dtype: Dtype
    strategy: Strategy
    validate: bool

    def __str__(self) -> str:
        return f"{PATTERN_NAMES[self.pattern]}, hidden {self.hidden_size}, {self.dtype}"


@dataclass(frozen=True)
class _Measurement:
    tokens: int
    strategy: str
    microseconds: float
    #: One rank's rows over the time.
    gigabytes_per_second: float


@dataclass(frozen=True)
class _Report:
    hardware: Hardware
    ranks_take_turns: bool
    backend: str
    batch_invariant: bool
    workload: _Workload
    results: list[_Measurement]


def _time(
    context: RankContext,
    workspace: AllReduceFusionWorkspace,
    work: _Workload,
    case: Case,
    few: bool,
) -> _Measurement:
    arguments: dict[str, Any] = {
        name: value.to(context.device) if isinstance(value, Tensor) else value
        for name, value in case.arguments(context.rank).items()
    }
    use_oneshot = None if work.strategy == Strategy.AUTO else work.strategy == Strategy.ONESHOT

    def step(outputs: dict[str, Any]) -> None:
        allreduce_fusion(
            workspace=workspace,
            pattern=work.pattern,
            use_oneshot=use_oneshot,
            **arguments,
            **outputs,
        )

    outputs = case.outputs(context.device, every=False)
    repeats = 2 if few else max(12, 2400 // (1 + case.tokens // 6))
    microseconds = time_step(context, lambda: step(outputs), repeats)
    if work.validate:
        outputs = case.outputs(context.device, every=True)
        context.synchronize()
        step(outputs)
        context.synchronize()
        on_host = {name: tensor.cpu() for name, tensor in outputs.items()}
        vote(context.comm, "validation", lambda: verify(case, on_host))
    workspace.check()
    strategy = str(work.strategy)
    if use_oneshot is None:
        strategy = workspace.strategy_for(case.tokens, case.hidden, case.dtype).name.lower()
    size = case.tokens * case.hidden * case.dtype.itemsize
    return _Measurement(case.tokens, strategy, microseconds, size / microseconds / 1e3)


def _measure(context: RankContext, work: _Workload, backend: Backend, in_switch: bool) -> _Report:
    hardware, dtype = Hardware.of(context), getattr(torch, work.dtype)
    take_turns = ranks_take_turns(context)
    with create_allreduce_fusion_workspace(
        str(backend),
        max_token_num=max(work.tokens),
        hidden_dim=work.hidden_size,
        dtype=dtype,
        comm_backend=context.comm,
        force_oneshot_support=work.strategy == Strategy.ONESHOT,
        device=context.device,
        in_switch_reduction=in_switch,
    ) as workspace:
        results = []
        for tokens in progress(context, work.tokens, "Timing"):
            case = Case(work.pattern, hardware.ranks, tokens, work.hidden_size, dtype, varied=False)
            results.append(_time(context, workspace, work, case, take_turns or not hardware.gpus))
        path = workspace.backend, workspace.batch_invariant
    return _Report(hardware, take_turns, *path, work, results)


def _print(report: _Report) -> None:
    table = Table()
    for heading in ("tokens", "µs a round", "GB/s of rows", "strategy"):
        table.add_column(heading, justify="right")
    for it in report.results:
        figures = (f"{it.microseconds:.1f}", f"{it.gigabytes_per_second:.3f}")
        table.add_row(str(it.tokens), *figures, it.strategy)
    path = f"backend {report.backend}{'' if report.batch_invariant else ', in-switch reduction'}"
    out = console()
    out.print(f"{report.workload}, {path}\n{report.hardware}", table)
    if report.ranks_take_turns:
        out.print("These processes take turns on a GPU, so the times are mostly time slices.")
    if report.workload.validate:
        out.print("Every size gave the expected answer.")


def _plot(report: _Report, path: Path) -> None:
    panels = {
        "µs a round": {report.backend: [it.microseconds for it in report.results]},
        "GB/s of rows": {report.backend: [it.gigabytes_per_second for it in report.results]},
    }
    title = f"{report.workload}\n{report.hardware}"
    save_plot(path, title, "tokens", report.workload.tokens, panels)


def bench(
    pattern: Annotated[
        int, typer.Option(min=0, max=max(PATTERN_NAMES), help="An AllReduceFusionPattern.")
    ] = 1,
    tokens: TokensOption = None,
    hidden_size: HiddenSizeOption = 7168,
    dtype: Dtype = Dtype.BFLOAT16,
    backend: Backend = Backend.AUTO,
    strategy: Strategy = Strategy.AUTO,
    in_switch: Annotated[
        bool, typer.Option("--in-switch", help="Let the switch add, where there is multicast.")
    ] = False,
    validate: ValidateOption = False,
    ranks: RanksOption = None,
    device: DeviceOption = None,
    processes: ProcessesOption = False,
    json: JsonOption = False,
    plot: PlotOption = None,
) -> None:
    """Time a fused all-reduce by token count."""
    work = _Workload(pattern, token_counts(tokens, device), hidden_size, dtype, strategy, validate)
    job = (work, backend, in_switch)
    report = run_on_ranks(_measure, *job, ranks=ranks, device=device, processes=processes)[0]
    if json:
        print_json(report, version=_JSON_VERSION)
    else:
        _print(report)
    if plot:
        _plot(report, plot)
