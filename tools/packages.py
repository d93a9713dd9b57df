"""What the packages' `pyproject.toml` files declare."""

from __future__ import annotations

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version


def ranges_in(requirements: Iterable[str]) -> dict[str, SpecifierSet]:
    return {it.name: it.specifier for it in map(Requirement, requirements)}


@dataclass(frozen=True)
class Package:
    """A folder of `packages/`. `user_modules` and `sibling_modules` are its public submodules."""

    folder: Path
    name: str
    version: Version
    requirements: list[str]
    extras: dict[str, list[str]]
    user_modules: list[str]
    sibling_modules: list[str]

    @classmethod
    def read(cls, folder: Path) -> Package:
        document = tomllib.loads((folder / "pyproject.toml").read_text())
        project, public = document["project"], document.get("tool", {}).get("mnnvl-stack", {})
        return cls(
            folder,
            project["name"],
            Version(project["version"]),
            project.get("dependencies", []),
            project.get("optional-dependencies", {}),
            public.get("user-modules", []),
            public.get("sibling-modules", []),
        )

    @property
    def module(self) -> str:
        return self.name.replace("-", "_")

    @property
    def sources(self) -> Path:
        return self.folder / "src"

    @property
    def changelog(self) -> str:
        return "".join(it.read_text() for it in self.folder.glob("CHANGELOG.md"))


def read_packages(root: Path) -> dict[str, Package]:
    files = sorted(root.glob("packages/*/pyproject.toml"))
    return {package.name: package for package in (Package.read(it.parent) for it in files)}
