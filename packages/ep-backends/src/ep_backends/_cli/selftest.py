"""`ep-backends selftest`: known-answer rounds over every path that the hardware offers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from mnnvl_memory import NoSharedMemoryError, PeerGroup, PeerMismatchError, SetupError
from mnnvl_memory.commands import (
    DeviceOption,
    Hardware,
    JsonOption,
    RanksOption,
    TimeoutOption,
    in_each_domain,
    own_domain,
    progress,
    report_selftest,
    run_on_ranks,
)
from mnnvl_memory.domains import find_domains
from mnnvl_memory.local import RankContext
from mnnvl_memory.timing import capture_graph
from mnnvl_memory.votes import vote

from .. import MoEEpCommParams
from .backends import BackendName, create_backend, protocols_of
from .workload import Format, KnownRound, Tokens

_JSON_VERSION = 1
_HIDDEN_SIZE = 1024
_TOP_K = 6
_OVER_THE_NETWORK = (BackendName.TWO_TIER, BackendName.TORCH_DISTRIBUTED)
# Sizes and formats change from round to round, so that a stale row or flag shows.
_ROUNDS = (
    (1, Format.BF16),
    (128, Format.BF16),
    (0, Format.BF16),
    (7, Format.NVFP4),
    (300, Format.BLOCK_FP8),
    (16, Format.BF16),
)


@dataclass(frozen=True)
class _Path:
    name: str
    backend: BackendName
    options: dict[str, Any] = field(default_factory=dict)
    #: The protocol that this path exists to exercise.
    protocol: str | None = None


def _paths(device: torch.device, spans_domains: bool) -> Iterator[_Path]:
    yield _Path("one-sided", BackendName.ONE_SIDED)
    if device.type == "cuda":  # The host has one protocol.
        for protocol in ("fence", "sentinel"):
            options = {"sync_protocol": protocol, "cft": False}
            yield _Path(f"one-sided, {protocol}", BackendName.ONE_SIDED, options, protocol)
        yield _Path("one-sided, CFT", BackendName.ONE_SIDED, {"cft": True}, "cft")
        yield _Path("one-sided, no PDL", BackendName.ONE_SIDED, {"enable_pdl": False})
    yield _Path("cake", BackendName.CAKE)
    yield _Path("two-sided", BackendName.TWO_SIDED)
    yield _Path("torch.distributed", BackendName.TORCH_DISTRIBUTED)
    if spans_domains:
        yield _Path("two tiers", BackendName.TWO_TIER)


@dataclass
class _Outcome:
    path: str
    result: str = "passed"
    protocols: list[str] = field(default_factory=list)
    passed: list[str] = field(default_factory=list)
    reason: str = ""


@dataclass(frozen=True)
class _Report:
    hardware: Hardware
    memory: str
    paths: list[_Outcome]


def _exercise(context: RankContext, backend: Any, outcome: _Outcome) -> None:
    """Adds each stage to `outcome` as it passes. A failure raises SetupError on every rank."""
    rounds, domains = [], find_domains(context.comm, context.device).members
    for index, (most, row_format) in enumerate(_ROUNDS):
        count = most if (context.rank + index) % 3 else most // 2
        seed = index * context.world_size + context.rank
        tokens = Tokens(backend.params, count, seed, context.device, row_format)
        rounds.append(KnownRound(backend, tokens, max(most, 1), domains))

    def run_rounds() -> None:
        for known in rounds:  # Back to back, so that ranks can run ahead of each other.
            known.run()
            for protocol in protocols_of(backend).split(" + "):
                if protocol and protocol not in outcome.protocols:
                    outcome.protocols.append(protocol)

    def stage(name: str, run: Callable[[], None]) -> None:
        def run_and_verify() -> None:
            run()
            for known in rounds:
                known.verify()

        for _ in range(2):
            vote(context.comm, f"the {name} stage", run_and_verify)
        outcome.passed.append(name)

    stage("eager", run_rounds)
    latest: Callable[[], None] = run_rounds
    if context.device.type == "cuda" and backend.supports_cuda_graph:
        latest = capture_graph(context, run_rounds).replay
        stage("graph", latest)
    backend.checkpoint_prepare()
    backend.checkpoint_restore(context.comm)
    stage("checkpoint", latest)


def _test_path(context: RankContext, path: _Path, timeout_sec: float) -> _Outcome:
    capacity = max(count for count, _ in _ROUNDS)
    params = MoEEpCommParams(8 * context.world_size, _TOP_K, capacity, _HIDDEN_SIZE)
    outcome = _Outcome(path.name)
    options = {"timeout_sec": timeout_sec, **path.options}
    try:
        with create_backend(context, path.backend, params, **options) as backend:
            if path.protocol == "cft" and not getattr(backend, "cft_enabled", False):
                reason = "no CFT here: `mnnvl-memory doctor` says why"
                return dataclasses.replace(outcome, result="not offered", reason=reason)
            _exercise(context, backend, outcome)
    except NoSharedMemoryError as refusal:
        return dataclasses.replace(outcome, result="not offered", reason=refusal.reason)
    except (SetupError, PeerMismatchError) as error:
        return dataclasses.replace(outcome, result="failed", reason=str(error))
    if path.protocol not in (None, *outcome.protocols):
        reason = f"no round took the {path.protocol} protocol"
        return dataclasses.replace(outcome, result="failed", reason=reason)
    return outcome


def _test_all(context: RankContext, timeout_sec: float) -> _Report:
    domain, outcomes = own_domain(context), []
    try:
        memory = f"{PeerGroup(domain.comm, device=context.device).handle_type.name} handles"
    except NoSharedMemoryError as refusal:
        memory = f"not shared: {refusal}"
    for path in progress(context, _paths(context.device, domain is not context), "Testing"):
        ranks = context if path.backend in _OVER_THE_NETWORK else domain
        outcomes.append(in_each_domain(context, ranks, _test_path(ranks, path, timeout_sec)))
    return _Report(Hardware.of(context), memory, outcomes)


def selftest(
    ranks: RanksOption = None,
    device: DeviceOption = None,
    timeout_sec: TimeoutOption = 20,
    json: JsonOption = False,
) -> None:
    """Run known-answer rounds over every path that this hardware offers."""
    report = run_on_ranks(_test_all, timeout_sec, ranks=ranks, device=device, processes=True)[0]
    columns: dict[str, Callable[[_Outcome], str]] = {
        "protocols that ran": lambda it: ", ".join(it.protocols),
        "stages passed": lambda it: ", ".join(it.passed),
    }
    report_selftest(
        report,
        f"Ranks:  {report.hardware}\nMemory: {report.memory}",
        columns,
        lambda it: filter(None, [it.reason]),
        json_version=_JSON_VERSION if json else None,
    )
