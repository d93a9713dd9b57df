"""Set-up steps that succeed on every rank or fail on every rank."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from ._errors import InvalidSetupError, PeerMismatchError, SetupError
from .comm import CommBackend

T = TypeVar("T")


class _Failure(NamedTuple):
    cause: str
    bad_argument: bool


def _ranks_by_value(values: Mapping[int, str]) -> dict[str, str]:
    """For each distinct value, the ranks that hold it, as text."""
    holders: dict[str, list[str]] = {}
    for rank, value in values.items():
        holders.setdefault(value, []).append(str(rank))
    return {
        value: f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}"
        for value, ranks in holders.items()
    }


def gather(comm: CommBackend, step: str, action: Callable[[], T], *, remedy: str = "") -> list[T]:
    """Run `action` on every rank and return all ranks' (picklable) results.

    If it raises anywhere, every rank raises the same `SetupError`. `action` must not communicate.
    """
    local_error: Exception | None = None
    outcome: Any
    try:
        outcome = action()
    except Exception as error:
        local_error = error
        outcome = _Failure(
            f"{type(error).__name__}: {error}", isinstance(error, ValueError | TypeError)
        )
    outcomes = comm.allgather(outcome)
    failures = {rank: it for rank, it in enumerate(outcomes) if isinstance(it, _Failure)}
    if not failures:
        return outcomes
    causes = _ranks_by_value({rank: failure.cause for rank, failure in failures.items()})
    details = "; ".join(f"{ranks}: {cause}" for cause, ranks in causes.items())
    kind = InvalidSetupError if all(it.bad_argument for it in failures.values()) else SetupError
    raise kind(f"{step} failed on {details}", remedy) from local_error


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
    everyone = comm.allgather({name: repr(value) for name, value in settings.items()})
    differences = []
    for name in sorted(set().union(*everyone)):
        values = _ranks_by_value({rank: it.get(name, "unset") for rank, it in enumerate(everyone)})
        if len(values) > 1:
            held = " and ".join(f"{value} on {ranks}" for value, ranks in values.items())
            differences.append(f"{name} is {held}")
    if differences:
        raise PeerMismatchError(f"ranks disagree on {what}: {'; '.join(differences)}")


def require_same_layout(comm: CommBackend, package: str, layout_version: int) -> None:
    """Raise `PeerMismatchError` on every rank unless all have one workspace layout."""
    versions = comm.allgather(layout_version)
    if outdated := [rank for rank, version in enumerate(versions) if version < max(versions)]:
        raise PeerMismatchError(
            f"ranks disagree on the workspace layout version ({min(versions)} and "
            f"{max(versions)}): upgrade {package} on ranks {outdated}"
        )


def all_ranks_agree(comm: CommBackend, local: bool) -> bool:
    """Whether `local` is true on every rank. Collective."""
    return all(comm.allgather(bool(local)))
