"""The API gate: a version number must own up to what changed since the last release."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import manual
from .packages import Package
from .record import Record, Release, ReleaseError, export, git
from .surface import Break, breaks_between, names_in, stub_of, submodules_in


def _unannounced(
    record: Record, last: Release, package: Package, breaks: list[Break]
) -> Iterator[str]:
    """The breaks that users can meet, and that the changelog's upgrade steps do not name."""
    announced = manual.names_in_upgrade_steps(package.changelog, package.version)
    for_siblings = submodules_in(record.stub(last)) - set(package.user_modules)
    pages = manual.pages_of(record, last) or manual.pages_today(record.root)
    text = "\n".join(manual.for_users(pages).values())
    for it in breaks:
        first, *rest = it.names
        is_for_users = first not in for_siblings or manual.shows(
            text, f"{package.module}.{first}", rest
        )
        if is_for_users and (name := it.parameter or it.names[-1]) not in announced:
            yield (
                f"{it}, which breaks {last} as its manual shows it: keep it, or name `{name}` "
                f"under 'When you upgrade' in the changelog of {package.version}"
            )


def _changes(record: Record, last: Release, package: Package, stub: str) -> Iterator[str]:
    old, new, released = last.version, package.version, record.stub(last)
    if new < old:
        yield f"{package.name} has version {new}, but {old} is released"
    is_new_minor = (new.major, new.minor) > (old.major, old.minor)
    if breaks := breaks_between(package.module, released, stub):
        if is_new_minor:
            yield from _unannounced(record, last, package, breaks)
        else:
            yield from (f"{it}, which breaks {last}: it needs a new minor version" for it in breaks)
    added = sorted(names_in(stub) - names_in(released))
    if added and not is_new_minor:
        yield (
            f"{package.name} has gained {', '.join(added)} since {old}: raise its version to "
            f"{old.major}.{old.minor + 1}.0, or keep them private"
        )


def check_api(record: Record, package: Package, stub: str) -> Iterator[str]:
    if releases := record.releases(package.name):
        yield from _changes(record, releases[-1], package, stub)
    else:
        yield f"{package.name} has no recorded release: run ./run tools release {package.name}"


def _check_release(
    record: Record, release: Release, package: Package, stub: str, replace: bool
) -> None:
    recorded = record.releases(package.name)
    earlier = [it for it in recorded if it.version != release.version]
    if len(earlier) < len(recorded) and not replace:
        raise ReleaseError(f"{release} is already recorded: raise the version")
    if f"## {release.version}" not in package.changelog.splitlines():
        raise ReleaseError(f"the changelog of {package.name} has no heading '## {release.version}'")
    if earlier and record.commit_of(earlier[-1]) is None:
        raise ReleaseError(f"this clone lacks the manual of {earlier[-1]}: git fetch --unshallow")
    if earlier and (problems := list(_changes(record, earlier[-1], package, stub))):
        raise ReleaseError("\n".join(problems))


def record_releases(
    record: Record, names: Sequence[str], commit: str = "HEAD", *, replace: bool = False
) -> list[Release]:
    """Record the packages as they are in `commit`: all of them, or none."""

    def object_hash(revision: str) -> str:
        return git(record.root, "rev-parse", "--verify", revision).decode().strip()

    commit = object_hash(f"{commit}^{{commit}}")
    accepted = []
    for name in names:
        tree = object_hash(f"{commit}:packages/{name}")
        with tempfile.TemporaryDirectory() as folder:
            package = Package.read(export(record.root, tree, Path(folder, name)))
            stub = stub_of(package)
            release = Release(name, package.version, commit, tree, package.requirements)
            _check_release(record, release, package, stub, replace)
        accepted.append((release, stub))
    for release, stub in accepted:
        record.add(release, stub)
    return [release for release, _ in accepted]
