"""The release record: `releases/index.json`, and each release's API as a stub beside it.

Tags may not travel and commits may be rewritten, so a release's sources are found by the hash of
the package's git tree, which survives a rebase. The stubs need no history at all.
"""

from __future__ import annotations

import contextlib
import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.version import Version

_FORMAT_VERSION = 1


class ReleaseError(Exception):
    """A release cannot be recorded or found."""


def git(root: Path, *arguments: str) -> bytes:
    result = subprocess.run(["git", "-C", root, *arguments], capture_output=True, check=False)
    if result.returncode:
        raise ReleaseError(f"git {' '.join(arguments)}: {result.stderr.decode().strip()}")
    return result.stdout


def export(root: Path, tree: str, folder: Path) -> Path:
    """Write a git tree's files into `folder`."""
    archive = git(root, "archive", tree)
    folder.mkdir(parents=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


@dataclass(frozen=True)
class Release:
    package: str
    version: Version
    commit: str
    tree: str
    requirements: list[str]

    def __str__(self) -> str:
        return f"{self.package} {self.version}"


class Record:
    """The recorded releases of the repository at `root`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._index = root / "releases/index.json"
        self._document: dict[str, Any] = {"version": _FORMAT_VERSION, "packages": {}}
        if self._index.exists():
            self._document = json.loads(self._index.read_text())
        if self._document.get("version") != _FORMAT_VERSION:
            raise ReleaseError(f"{self._index} is not of format version {_FORMAT_VERSION}")

    def releases(self, package: str) -> list[Release]:
        """Oldest first."""
        entries = self._document["packages"].get(package, {})
        found = [Release(package, Version(version), **it) for version, it in entries.items()]
        return sorted(found, key=lambda it: it.version)

    def stub(self, release: Release) -> str:
        return self._stub_file(release).read_text()

    def commit_of(self, release: Release) -> str | None:
        """A commit of this clone that holds the release: its own, or the one that recorded it."""
        stub = str(self._stub_file(release).relative_to(self.root))
        with contextlib.suppress(ReleaseError):
            recording = git(self.root, "log", "-1", "--format=%H", "--", stub).decode().split()
            for commit in (release.commit, *recording):
                with contextlib.suppress(ReleaseError):
                    tree = git(self.root, "rev-parse", f"{commit}:packages/{release.package}")
                    if tree.decode().strip() == release.tree:
                        return commit
        return None

    def add(self, release: Release, stub: str) -> None:
        self._stub_file(release).parent.mkdir(parents=True, exist_ok=True)
        self._stub_file(release).write_text(stub)
        self._document["packages"].setdefault(release.package, {})[str(release.version)] = {
            "commit": release.commit,
            "tree": release.tree,
            "requirements": release.requirements,
        }
        self._index.write_text(json.dumps(self._document, indent=2) + "\n")

    def _stub_file(self, release: Release) -> Path:
        return self._index.parent / release.package / f"{release.version}.pyi"
