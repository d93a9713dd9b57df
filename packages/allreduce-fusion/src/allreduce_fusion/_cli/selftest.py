"""`allreduce-fusion selftest`: every operation on every path that the hardware offers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from mnnvl_memory import MulticastMemory, NoSharedMemoryError, PeerGroup, SetupError
from mnnvl_memory.commands import (
    DeviceOption,
    Hardware,
    JsonOption,
    ProcessesOption,
    RanksOption,
    TimeoutOption,
    in_each_domain,
    own_domain,
    progress,
    report_selftest,
    run_on_ranks,
)
from mnnvl_memory.local import RankContext

from .cases import every_operation
from .conformance import check_cases

_JSON_VERSION = 1
_TOKENS = (1, 7, 0, 2, 150)
_HOST_TOKENS = (1, 7, 0, 2)


class _Path(NamedTuple):
    name: str
    backend: str
    in_switch: bool = False
    shares_memory: bool = True


_PATHS = (
    _Path("peer memory", "trtllm"),
    _Path("multicast", "mnnvl"),
    _Path("in-switch reduction", "mnnvl", in_switch=True),
    _Path("torch.distributed", "torch_distributed", shares_memory=False),
)
_TWO_TIERS = _Path("two tiers", "two_tier", shares_memory=False)


@dataclass(frozen=True)
class _Outcome:
    path: str
    result: str
    cases_passed: int = 0
    reasons: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Report:
    hardware: Hardware
    paths: list[_Outcome]


def _has_multicast(context: RankContext) -> bool:
    """Whether the ranks can map multicast memory, however a round over it would go."""
    try:
        MulticastMemory(PeerGroup(context.comm, device=context.device), 1).close()
    except SetupError:
        return False
    return True


def _test_path(context: RankContext, path: _Path, timeout_sec: float) -> _Outcome:
    if path.backend == "torch_distributed" and context.process_group is None:
        return _Outcome(path.name, "not offered", reasons=("no process group: add --processes",))
    if path.backend == "mnnvl" and not _has_multicast(context):
        return _Outcome(path.name, "not offered", reasons=("`mnnvl-memory doctor` says why",))
    on_gpu = context.device.type == "cuda"
    cases = every_operation(
        context.world_size, (64, 2880) if on_gpu else (192,), _TOKENS if on_gpu else _HOST_TOKENS
    )
    try:
        verdicts = check_cases(
            context,
            cases,
            backend=path.backend,
            in_switch=path.in_switch,
            group=context.process_group,
            timeout_sec=timeout_sec,
        )
    except NoSharedMemoryError as refusal:
        return _Outcome(path.name, "not offered", reasons=(str(refusal),))
    except SetupError as error:
        return _Outcome(path.name, "failed", reasons=(str(error),))
    if any(it.backend != path.backend for it in verdicts):
        return _Outcome(path.name, "failed", reasons=("set-up fell back to peer memory",))
    problems = tuple(f"{it.case.name}: {it.problem}" for it in verdicts if it.problem)
    result = "failed" if problems else "passed"
    return _Outcome(path.name, result, len(cases) - len(problems), problems)


def _test_all(context: RankContext, timeout_sec: float) -> _Report:
    hardware, domain, outcomes = Hardware.of(context), own_domain(context), []
    paths = _PATHS if domain is context else (*_PATHS, _TWO_TIERS)
    for path in progress(context, paths, "Testing"):
        ranks = domain if path.shares_memory else context
        outcomes.append(in_each_domain(context, ranks, _test_path(ranks, path, timeout_sec)))
    return _Report(hardware, outcomes)


def selftest(
    timeout_sec: TimeoutOption = 30,
    ranks: RanksOption = None,
    device: DeviceOption = None,
    processes: ProcessesOption = False,
    json: JsonOption = False,
) -> None:
    """Check every operation against float64. Exits with 1 if a path fails or none passes."""
    options: dict[str, Any] = {"ranks": ranks, "device": device, "processes": processes}
    report = run_on_ranks(_test_all, timeout_sec, **options)[0]
    report_selftest(
        report,
        str(report.hardware),
        {"cases passed": lambda it: str(it.cases_passed)},
        lambda it: it.reasons,
        json_version=_JSON_VERSION if json else None,
    )
