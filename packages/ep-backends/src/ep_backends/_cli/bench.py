"""`ep-backends bench`: latency and bandwidth by token count."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from mnnvl_memory.commands import (
    AgainstOption,
    AgainstTimeoutOption,
    BenchReport,
    DeviceOption,
    Hardware,
    HiddenSizeOption,
    JsonOption,
    PlotOption,
    ProcessesOption,
    RanksOption,
    SaveOption,
    TokensOption,
    ValidateOption,
    progress,
    ranks_take_turns,
    run_on_ranks,
    time_peers,
    token_counts,
)
from mnnvl_memory.local import RankContext

from . import peers
from . import tune as tuner
from .backends import BackendName, chosen_by_auto
from .measure import BenchSpec, Measurement, timer_for
from .workload import Format

_TUNE_TOKENS = "1,2,4,8,16,32,64,128"  # Backends follow a table no further than this.


class Cft(enum.StrEnum):
    AUTO = "auto"
    ON = "on"
    OFF = "off"


@dataclass(frozen=True, kw_only=True)
class _Report(BenchReport):
    _package = "ep-backends"
    _tokens_heading = "tokens per rank"
    _bandwidth_heading = "GB/s per rank"
    _path_heading = "protocol"

    cft: Cft

    @classmethod
    def _read_own_fields(cls, document: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "workload": BenchSpec(**document["workload"]),
            "results": [Measurement(**it) for it in document["results"]],
            "cft": Cft(document["cft"]),
        }

    def _title(self) -> str:
        return str(self.workload)

    def _details(self, result: Measurement) -> dict[str, str]:
        return {
            "MB sent": f"{result.bytes_sent / 1e6:.3f}",
            self._bandwidth_heading: f"{result.gigabytes_per_second:.3f}",
            self._path_heading: result.protocols,
        }


def _time_ours(context: RankContext, work: BenchSpec, cft: Cft) -> list[Measurement]:
    with timer_for(context, work, cft=None if cft == Cft.AUTO else cft == Cft.ON) as timer:
        if cft == Cft.ON and not getattr(timer.backend, "cft_enabled", False):
            raise RuntimeError("--cft on, but there is no CFT here: `mnnvl-memory doctor` says why")
        return [timer.measure(count) for count in progress(context, work.tokens, "Timing")]


def _measure(
    context: RankContext, work: BenchSpec, cft: Cft, against: bool, against_timeout_sec: float
) -> _Report:
    if work.backend == BackendName.AUTO:
        work = replace(work, backend=chosen_by_auto(context))
    results = _time_ours(context, work, cft)
    theirs = []
    if against:
        theirs = time_peers(
            context,
            flashinfer=partial(peers.time_flashinfer, work=work),
            torch_distributed=partial(peers.time_torch_distributed, work=work),
            timeout_sec=against_timeout_sec,
        )
    return _Report(
        release=metadata.version(_Report._package),
        hardware=Hardware.of(context),
        ranks_take_turns=ranks_take_turns(context),
        workload=work,
        cft=cft,
        results=results,
        against=theirs,
    )


def bench(
    backend: Annotated[BackendName, typer.Option(help="What to time.")] = BackendName.AUTO,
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
    layer: Annotated[
        bool, typer.Option("--layer", help="Run the round and its experts as one MoELayer.")
    ] = False,
    copied: Annotated[
        bool, typer.Option("--copied", help="Combine from outside the workspace.")
    ] = False,
    cft: Annotated[Cft, typer.Option(help="Counted fabric writes.")] = Cft.AUTO,
    validate: ValidateOption = False,
    tune: Annotated[
        bool, typer.Option("--tune", help="Time each protocol and store the best thresholds.")
    ] = False,
    against: AgainstOption = False,
    against_timeout_sec: AgainstTimeoutOption = 900,
    ranks: RanksOption = None,
    device: DeviceOption = None,
    processes: ProcessesOption = False,
    json: JsonOption = False,
    save: SaveOption = None,
    plot: PlotOption = None,
) -> None:
    """Time a round of dispatch and combine by token count."""
    if tokens is None and tune:
        tokens = _TUNE_TOKENS
    if backend == BackendName.AUTO and (tune or cft == Cft.ON):
        backend = BackendName.ONE_SIDED
    validate = validate or against
    shape = (token_counts(tokens, device), hidden_size, num_experts, top_k)
    work = BenchSpec(
        backend, *shape, row_format, extra_payload_bytes, expert_size, copied, validate, layer
    )
    if backend != BackendName.ONE_SIDED and (tune or cft == Cft.ON):
        raise ValueError(f"--tune and --cft on need --backend {BackendName.ONE_SIDED}")
    if tune and expert_size:
        raise ValueError("--tune times the exchange alone: leave out --expert-size")
    if tune and (against or save):
        raise ValueError("--tune stores a table of its own: leave out --against and --save")
    if against and expert_size and row_format != Format.BF16:
        raise ValueError("the experts of --against take BF16 rows: leave out --format")
    if tune:
        job = (work, cft != Cft.OFF)
        tuned = run_on_ranks(tuner.tune, *job, ranks=ranks, device=device, processes=processes)[0]
        tuner.show(tuned, json, plot)
        return
    processes = processes or against or backend == BackendName.TORCH_DISTRIBUTED
    options = (work, cft, against, against_timeout_sec)
    report = run_on_ranks(_measure, *options, ranks=ranks, device=device, processes=processes)[0]
    report.publish(json=json, save=save, plot=plot)


def show(
    file: Annotated[Path, typer.Argument(help="JSON that bench wrote.")], plot: PlotOption = None
) -> None:
    """Print the table of a saved benchmark, and draw it."""
    _Report.load(file).publish(plot=plot)
