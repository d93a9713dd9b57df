"""`allreduce-fusion bench`: latency and bandwidth by token count."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

from mnnvl_memory.commands import (
    AgainstOption,
    AgainstTimeoutOption,
    BenchReport,
    DeviceOption,
    Hardware,
    HiddenSizeOption,
    JsonOption,
    PeerResult,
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
from mnnvl_memory.votes import vote

from .. import AllReduceFusionWorkspace, allreduce_fusion, create_allreduce_fusion_workspace
from .._ops.patterns import MOE_PATTERNS, PATTERN_NAMES
from . import peers
from .cases import Case
from .halves import in_halves
from .measure import time_case
from .reference import verify

#: Given outputs by name, it returns a step that fills them.
_Way = Callable[[dict[str, Tensor]], Callable[[], object]]


class BackendName(enum.StrEnum):
    AUTO = "auto"
    MNNVL = "mnnvl"
    TRTLLM = "trtllm"
    TWO_TIER = "two_tier"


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


@dataclass(frozen=True, kw_only=True)
class _Report(BenchReport):
    _package = "allreduce-fusion"
    _tokens_heading = "tokens"
    _bandwidth_heading = "GB/s of rows"
    _path_heading = "strategy"

    backend: str
    batch_invariant: bool

    @classmethod
    def _read_own_fields(cls, document: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "workload": _Workload(**document["workload"]),
            "results": [_Measurement(**it) for it in document["results"]],
            "backend": document["backend"],
            "batch_invariant": document["batch_invariant"],
        }

    def _title(self) -> str:
        in_switch = "" if self.batch_invariant else ", in-switch reduction"
        return f"{self.workload}, backend {self.backend}{in_switch}"

    def _details(self, result: _Measurement) -> dict[str, str]:
        return {
            self._bandwidth_heading: f"{result.gigabytes_per_second:.3f}",
            self._path_heading: result.strategy,
        }


def _validate(context: RankContext, case: Case, way: _Way) -> None:
    outputs = case.outputs(context.device, every=True)
    step = way(outputs)
    context.synchronize()
    step()
    context.synchronize()
    on_host = {name: tensor.cpu() for name, tensor in outputs.items()}
    vote(context.comm, "validation", lambda: verify(case, on_host))


def _time_halves(
    context: RankContext, workspace: AllReduceFusionWorkspace, work: _Workload, case: Case
) -> float:
    """As in a model, the residual stays with its rank."""
    way = partial(in_halves, case, workspace, case.arguments_on(context.device, context.rank))
    step = way(case.outputs(context.device, every=False), kept_apart=("residual_out",))
    microseconds = time_case(context, case, step, eager=not workspace.supports_cuda_graph)
    if work.validate:
        _validate(context, case, way)
    workspace.check()
    return microseconds


def _time(
    context: RankContext,
    workspace: AllReduceFusionWorkspace,
    work: _Workload,
    case: Case,
) -> _Measurement:
    arguments = case.arguments_on(context.device, context.rank)
    use_oneshot = None if work.strategy == Strategy.AUTO else work.strategy == Strategy.ONESHOT

    def way(outputs: dict[str, Any]) -> Callable[[], object]:
        options: dict[str, Any] = {"pattern": work.pattern, "use_oneshot": use_oneshot}
        return partial(allreduce_fusion, workspace=workspace, **options, **arguments, **outputs)

    step = way(case.outputs(context.device, every=False))
    microseconds = time_case(context, case, step, eager=not workspace.supports_cuda_graph)
    if work.validate:
        _validate(context, case, way)
    workspace.check()
    strategy = str(work.strategy)
    if use_oneshot is None:
        strategy = workspace.strategy_for(case.tokens, case.hidden, case.dtype).name.lower()
    size = case.tokens * case.hidden * case.dtype.itemsize
    return _Measurement(case.tokens, strategy, microseconds, size / microseconds / 1e3)


def _measure(
    context: RankContext,
    work: _Workload,
    backend: BackendName,
    in_switch: bool,
    scatter: bool,
    against: bool,
    against_timeout_sec: float,
) -> _Report:
    dtype = getattr(torch, work.dtype)
    cases = [
        Case(work.pattern, context.world_size, tokens, work.hidden_size, dtype, varied=False)
        for tokens in work.tokens
    ]
    with create_allreduce_fusion_workspace(
        str(backend),
        max_token_num=max(work.tokens),
        hidden_dim=work.hidden_size,
        dtype=dtype,
        comm_backend=context.comm,
        group=context.process_group,
        force_oneshot_support=work.strategy == Strategy.ONESHOT,
        device=context.device,
        in_switch_reduction=in_switch,
    ) as workspace:
        results = [_time(context, workspace, work, it) for it in progress(context, cases, "Timing")]
        chosen, batch_invariant = workspace.backend, workspace.batch_invariant
        others = []
        if scatter:
            sizes = progress(context, cases, "Timing the halves")
            times = tuple(_time_halves(context, workspace, work, it) for it in sizes)
            path = "our reduce_scatter with the pattern, then all_gather of its result"
            others.append(PeerResult("scatter + gather", path, times))
    if against:
        theirs = BackendName.AUTO if backend == BackendName.TWO_TIER else backend
        others += time_peers(
            context,
            flashinfer=partial(peers.time_flashinfer, cases=cases, backend=str(theirs)),
            torch_distributed=partial(peers.time_torch_distributed, cases=cases),
            timeout_sec=against_timeout_sec,
        )
    return _Report(
        release=metadata.version(_Report._package),
        hardware=Hardware.of(context),
        ranks_take_turns=ranks_take_turns(context),
        backend=chosen,
        batch_invariant=batch_invariant,
        workload=work,
        results=results,
        against=others,
    )


def bench(
    pattern: Annotated[
        int, typer.Option(min=0, max=max(PATTERN_NAMES), help="An AllReduceFusionPattern.")
    ] = 1,
    tokens: TokensOption = None,
    hidden_size: HiddenSizeOption = 7168,
    dtype: Dtype = Dtype.BFLOAT16,
    backend: BackendName = BackendName.AUTO,
    strategy: Strategy = Strategy.AUTO,
    in_switch: Annotated[
        bool, typer.Option("--in-switch", help="Let the switch add, where there is multicast.")
    ] = False,
    scatter: Annotated[
        bool, typer.Option("--scatter", help="Also time it as reduce_scatter and all_gather.")
    ] = False,
    validate: ValidateOption = False,
    against: AgainstOption = False,
    against_timeout_sec: AgainstTimeoutOption = 900,
    ranks: RanksOption = None,
    device: DeviceOption = None,
    processes: ProcessesOption = False,
    json: JsonOption = False,
    save: SaveOption = None,
    plot: PlotOption = None,
) -> None:
    """Time a fused all-reduce by token count."""
    if scatter and pattern in MOE_PATTERNS:
        raise ValueError(f"--scatter takes no MoE pattern: {PATTERN_NAMES[pattern]}")
    validate, processes = validate or against, processes or against
    work = _Workload(pattern, token_counts(tokens, device), hidden_size, dtype, strategy, validate)
    job = (work, backend, in_switch, scatter, against, against_timeout_sec)
    report = run_on_ranks(_measure, *job, ranks=ranks, device=device, processes=processes)[0]
    report.publish(json=json, save=save, plot=plot)


def show(
    file: Annotated[Path, typer.Argument(help="JSON that bench wrote.")], plot: PlotOption = None
) -> None:
    """Print the table of a saved benchmark, and draw it."""
    _Report.load(file).publish(plot=plot)
