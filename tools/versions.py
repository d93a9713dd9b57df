"""The API gate: a version number must own up to what changed since the last release."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from .packages import Package
from .record import Record, Release, ReleaseError, export, git
from .surface import breaks_between, names_in, stub_of


def _changes(record: Record, last: Release, package: Package, stub: str) -> Iterator[str]:
    old, new, released = last.version, package.version, record.stub(last)
    if new < old:
        yield f"{package.name} has version {new}, but {old} is released"
    if new.major <= old.major:
        for it in breaks_between(package.module, released, stub):
            yield f"{it}, which breaks {last}: keep the old spelling, and deprecate it"
    added = sorted(names_in(stub) - names_in(released))
    if added and (new.major, new.minor) <= (old.major, old.minor):
        yield (
            f"{package.name} has gained {', '.join(added)} since {old}: raise its version to "
            f"{old.major}.{old.minor + 1}.0, or keep them private"
        )


def check_api(record: Record, package: Package, stub: str) -> Iterator[str]:
    if releases := record.releases(package.name):
        yield from _changes(record, releases[-1], package, stub)
    else:
        yield f"{package.name} has no recorded release: run ./run tools release {package.name}"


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
            changelog = "".join(it.read_text() for it in package.folder.glob("CHANGELOG.md"))
        release = Release(name, package.version, commit, tree, package.requirements)
        earlier = [it for it in record.releases(name) if it.version != release.version]
        if len(earlier) < len(record.releases(name)) and not replace:
            raise ReleaseError(f"{release} is already recorded: raise the version")
        if f"## {release.version}" not in changelog.splitlines():
            raise ReleaseError(f"the changelog of {name} has no heading '## {release.version}'")
        if earlier and (problems := list(_changes(record, earlier[-1], package, stub))):
            raise ReleaseError("\n".join(problems))
        accepted.append((release, stub))
    for release, stub in accepted:
        record.add(release, stub)
    return [release for release, _ in accepted]
