"""What the test sessions install, worked out from the `pyproject.toml` files."""

from __future__ import annotations

import tomllib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

from packaging.requirements import Requirement

from .packages import Package


def name_of(requirement: str) -> str:
    return Requirement(requirement).name


def with_siblings(packages: Mapping[str, Package], name: str) -> set[str]:
    """`name` and the packages of ours that it declares, directly or not."""
    declared = packages.keys() & map(name_of, packages[name].requirements)
    return {name}.union(*(with_siblings(packages, it) for it in declared))


def _third_party(packages: Mapping[str, Package], but_extra: str = "") -> Iterator[str]:
    for package in packages.values():
        extras = (members for extra, members in package.extras.items() if extra != but_extra)
        for members in (package.requirements, *extras):
            yield from (it for it in members if name_of(it) not in packages)


def libraries_for_tests(root: Path, packages: Mapping[str, Package]) -> list[str]:
    """Everything that the packages and their tests need, but the compiler."""
    groups = tomllib.loads((root / "pyproject.toml").read_text())["dependency-groups"]
    return sorted(set(_third_party(packages, but_extra="cuda")).union(*groups.values()))


def lowest_versions(packages: Mapping[str, Package]) -> dict[str, str]:
    """A pin of the lower bound of each third-party range, by name."""
    pins: dict[str, str] = {}
    for it in map(Requirement, _third_party(packages)):
        bounds = [f"{it.name}=={bound.version}" for bound in it.specifier if bound.operator == ">="]
        if not bounds or pins.setdefault(it.name, bounds[0]) != bounds[0]:
            raise ValueError(f"{it.name} needs the same lower bound in every package")
    return pins


def split_off_incomplete(
    wanted: Iterable[str],
    unavailable: Mapping[str, Collection[str]],
    requirements_of: Callable[[str], Iterable[str]],
) -> tuple[list[str], list[str]]:
    """What pip can resolve, and what must be installed alone because a part is `unavailable`.

    The other requirements of the latter take its place among the former.
    """
    resolvable, alone, waiting = [], [], list(wanted)
    while waiting:
        requirement = waiting.pop(0)
        if (parts := unavailable.get(name_of(requirement))) is None:
            resolvable.append(requirement)
        else:
            alone.append(requirement)
            needs = requirements_of(requirement)
            waiting += [it for it in needs if name_of(it) not in parts and "extra ==" not in it]
    return resolvable, alone
