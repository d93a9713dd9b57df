"""Set-up steps that succeed on every rank or fail on every rank, within a bounded time."""

from __future__ import annotations

import contextvars
import queue
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ._errors import InvalidSetupError, PeerMismatchError, SetupError
from ._identity import Identity, identify, locate
from .comm import CommBackend, process_group_of
from .settings import SETUP_TIMEOUT_SEC

__all__ = [
    "all_ranks_agree",
    "allgather",
    "bounded",
    "create_on_all_ranks",
    "forbid",
    "gather",
    "require_equal",
    "require_same_layout",
    "vote",
]

T = TypeVar("T")

_LOST_REMEDY = (
    "Find the rank that has stopped or died, or raise MNNVL_SETUP_TIMEOUT_SEC if it is only slow. "
    "The others can go on with a new communicator."
)
# Communicators on which an exchange was left unfinished, and why. A later exchange could be paired
# with the peers' earlier one. Each is held, so that its id is never another's.
_out_of_step: dict[int, tuple[object, str]] = {}


class _Failure(NamedTuple):
    cause: str
    bad_argument: bool
    identity: Identity


def _ranks_by_value(
    values: Mapping[int, str], members: Mapping[int, Identity] | None = None
) -> dict[str, str]:
    """For each distinct value, the ranks that hold it, as text: in the job's numbers if known."""
    holders: dict[str, list[str]] = {}
    for rank, value in values.items():
        holders.setdefault(value, []).append(str(members[rank].rank if members else rank))
    return {
        value: f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}"
        for value, ranks in holders.items()
    }


def _note_on(culprits: Mapping[int, Identity], size: int) -> str:
    """Where they run, if that tells them from the group's other ranks."""
    is_telling = 0 < len(culprits) < size and not any(it.is_thread for it in culprits.values())
    return f" [{locate(culprits)}]" if is_telling else ""


def _lost(reason: str) -> SetupError:
    error = SetupError(reason, _LOST_REMEDY)
    error.rank_lost = True
    return error


def _run_within(timeout_sec: float, step: str, action: Callable[[], T]) -> T:
    """A call into gloo, MPI or CUDA cannot be cut short, so it gets a thread that we can leave."""
    outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else 0

    def run() -> None:
        try:
            if gpu:  # NCCL sends objects from the current device, and a new thread's is 0.
                torch.cuda.set_device(gpu)
            outcomes.put((action(), None))
        except BaseException as error:
            outcomes.put((None, error))

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(run,), name="mnnvl-set-up", daemon=True).start()
    try:
        result, error = outcomes.get(timeout=timeout_sec)
    except queue.Empty:
        raise _lost(f"{step} did not finish within {timeout_sec:g} s") from None
    if error is not None:
        raise error
    return result  # type: ignore[no-any-return]


def bounded(step: str, action: Callable[[], T]) -> T:
    """`action()`, run in another thread, or a `SetupError` after `MNNVL_SETUP_TIMEOUT_SEC`."""
    return _run_within(SETUP_TIMEOUT_SEC.read(), step, action)


def forbid(comm: CommBackend | dist.ProcessGroup, reason: str) -> None:
    """Make every later step on `comm` raise `SetupError` at once, without communicating."""
    _out_of_step[id(comm)] = comm, reason


def _exchange(
    comm: CommBackend, step: str, action: Callable[[], list[Any]], timeout_sec: float
) -> list[Any]:
    for key in (id(comm), id(process_group_of(comm))):
        if key in _out_of_step:
            raise _lost(f"{step} cannot use this communicator, since {_out_of_step[key][1]}")
    forbid(comm, f"{step} was left unfinished")
    try:
        outcomes = _run_within(timeout_sec, step, action)
    except SetupError:
        raise
    except Exception as error:
        raise _lost(f"{step} lost contact with a rank: {type(error).__name__}: {error}") from error
    del _out_of_step[id(comm)]
    return outcomes


def gather(comm: CommBackend, step: str, action: Callable[[], T], *, remedy: str = "") -> list[T]:
    """Run `action` on every rank and return all ranks' (picklable) results.

    If it raises anywhere, every rank raises the same `SetupError`. `action` must not communicate.
    """
    local_error: Exception | None = None
    outcome: Any
    timeout_sec = SETUP_TIMEOUT_SEC.default
    try:
        timeout_sec = SETUP_TIMEOUT_SEC.read()
        outcome = action()
    except Exception as error:
        if isinstance(error, SetupError) and error.rank_lost:  # The time is up already.
            forbid(comm, error.reason)
            raise
        local_error = error
        outcome = _Failure(
            f"{type(error).__name__}: {error}",
            isinstance(error, ValueError | TypeError),
            identify(comm, comm.Get_rank()),
        )
    outcomes = _exchange(comm, step, partial(comm.allgather, outcome), timeout_sec)
    failures = {rank: it for rank, it in enumerate(outcomes) if isinstance(it, _Failure)}
    if not failures:
        return outcomes
    culprits = {rank: failure.identity for rank, failure in failures.items()}
    causes = _ranks_by_value({rank: failure.cause for rank, failure in failures.items()}, culprits)
    details = "; ".join(f"{ranks}: {cause}" for cause, ranks in causes.items())
    details += _note_on(culprits, len(outcomes))
    kind = InvalidSetupError if all(it.bad_argument for it in failures.values()) else SetupError
    raise kind(f"{step} failed on {details}", remedy) from local_error


def allgather(comm: CommBackend, step: str, value: T, timeout_sec: float | None = None) -> list[T]:
    """Every rank's `value`. Set-up uses this in place of `comm.allgather`, which has no bound.

    Between rounds, pass their `timeout_sec`. NCCL's kernel then follows the current stream's work,
    and cannot take an SM from a round that needs them all.
    """
    if timeout_sec is None:
        return gather(comm, step, lambda: value)
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def exchange() -> list[Any]:
        if stream is not None and stream.cuda_stream:  # A new thread has the default stream.
            torch.cuda.set_stream(stream)
        return comm.allgather(value)

    return _exchange(comm, step, exchange, timeout_sec)


def create_on_all_ranks(
    comm: CommBackend,
    create: Callable[[], T],
    destroy: Callable[[T], object] | None = None,
    *,
    step: str = "creation",
    remedy: str = "",
) -> T:
    """Return this rank's `create()` if it succeeded on every rank.

    Otherwise the ranks where it succeeded call `destroy` on their result, and every rank raises
    the same `SetupError`. `create` must not communicate.
    """
    created: list[T] = []
    try:
        gather(comm, step, lambda: created.append(create()), remedy=remedy)
    except BaseException:
        if created and destroy is not None:
            destroy(created[0])
        raise
    return created[0]


def vote(comm: CommBackend, step: str, action: Callable[[], T], *, remedy: str = "") -> T:
    """`create_on_all_ranks` for a step that leaves nothing to undo."""
    return create_on_all_ranks(comm, action, step=step, remedy=remedy)


def require_equal(comm: CommBackend, what: str, settings: Mapping[str, object]) -> None:
    """Raise `PeerMismatchError` on every rank unless all pass the same `settings`."""
    texts = {name: repr(value) for name, value in settings.items()}
    everyone = allgather(comm, f"agreeing on {what}", texts)
    if all(it == texts for it in everyone):
        return
    members = dict(enumerate(allgather(comm, "naming the ranks", identify(comm, comm.Get_rank()))))
    differences = []
    for name in sorted(set().union(*everyone)):
        by_rank = {rank: it.get(name, "unset") for rank, it in enumerate(everyone)}
        values = _ranks_by_value(by_rank, members)
        if len(values) > 1:
            held = " and ".join(f"{value} on {ranks}" for value, ranks in values.items())
            differences.append(f"{name} is {held}")
    usual = max(everyone, key=everyone.count)
    note = _note_on({it: members[it] for it in members if everyone[it] != usual}, len(members))
    raise PeerMismatchError(f"ranks disagree on {what}: {'; '.join(differences)}{note}")


def require_same_layout(comm: CommBackend, package: str, layout_version: int) -> None:
    """Raise `PeerMismatchError` on every rank unless all have one workspace layout."""
    versions = allgather(comm, "comparing versions", layout_version)
    if outdated := [rank for rank, version in enumerate(versions) if version < max(versions)]:
        raise PeerMismatchError(
            f"ranks disagree on the workspace layout version ({min(versions)} and "
            f"{max(versions)}): upgrade {package} on ranks {outdated}"
        )


def all_ranks_agree(comm: CommBackend, local: bool) -> bool:
    """Whether `local` is true on every rank. Collective."""
    return all(allgather(comm, "voting", bool(local)))
