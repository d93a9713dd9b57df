"""The sibling gates: what a package takes from the others, and which releases it may meet."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from graphlib import TopologicalSorter
from pathlib import Path

from packaging.specifiers import SpecifierSet

from .packages import Package, ranges_in
from .record import Record, Release, ReleaseError, export
from .surface import breaks_between, is_private, names_in


def _imported_names(file: Path) -> Iterator[tuple[int, str]]:
    """The line and full name of each absolute import, and of each attribute reached from one."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    bound = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                yield node.lineno, prefix + alias.name
                first = alias.name.split(".")[0]
                bound[alias.asname or first] = prefix + (alias.name if alias.asname else first)
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, *rest = ast.unparse(node).split(".")
            if first in bound and all(map(str.isidentifier, rest)):
                yield node.lineno, ".".join([bound[first], *rest])


def _offers(sibling: Package, names: set[str], parts: list[str]) -> bool:
    """What lies below an exported name is not looked up: classes inherit from other libraries."""
    if not parts:
        return True
    depth = 2 if parts[0] in (*sibling.user_modules, *sibling.sibling_modules) else 1
    return ".".join(parts[:depth]) in names and not any(map(is_private, parts))


def oldest_siblings(record: Record, packages: Mapping[str, Package], name: str) -> list[Release]:
    """The oldest releases that pip could install beside the package.

    A sibling is left out if only its unreleased version in the checkout will do.
    """
    graph = {it.name: ranges_in(it.requirements).keys() & packages for it in packages.values()}
    allowed = ranges_in(packages[name].requirements)
    oldest = []
    # Dependants first, since the release picked for one can narrow the range of another.
    for sibling in reversed(list(TopologicalSorter(graph).static_order())):
        if sibling not in allowed:
            continue
        if packages[sibling].version not in allowed[sibling]:
            raise ReleaseError(
                f"{name} needs {sibling}{allowed[sibling]}, which excludes the checkout's "
                f"{packages[sibling].version}"
            )
        fitting = [it for it in record.releases(sibling) if it.version in allowed[sibling]]
        oldest += fitting[:1]
        picked: Release | Package = fitting[0] if fitting else packages[sibling]
        for other, versions in ranges_in(picked.requirements).items():
            allowed[other] = allowed.get(other, SpecifierSet()) & versions
    return oldest


def _untrue_bounds(
    record: Record, sibling: Package, stub: str, allowed: SpecifierSet, oldest: Release | None
) -> Iterator[str]:
    """A minor version may drop what siblings use, so no range may reach across such a one."""
    major, minor = sibling.version.major, sibling.version.minor
    following = f"{major}.{minor + 1}"
    if following in allowed or f"{major + 1}.0" in allowed:
        yield f"admits later minor versions, which may drop what it uses: add <{following}"
    if oldest and (breaks := breaks_between(sibling.module, record.stub(oldest), stub)):
        yield f"admits {oldest}, which differs ({breaks[0]}): raise the lower bound"


def check_imports(
    record: Record, packages: Mapping[str, Package], stubs: Mapping[str, str], name: str
) -> Iterator[str]:
    """Siblings must be declared, and offer each name both now and in their oldest release."""
    package = packages[name]
    siblings = {it.module: it for it in packages.values() if it is not package}
    declared = ranges_in(package.requirements)
    current = {it: names_in(stub) for it, stub in stubs.items()}
    try:
        oldest = {it.package: it for it in oldest_siblings(record, packages, name)}
    except ReleaseError as error:
        yield str(error)
        return
    for it in siblings.values():
        if (allowed := declared.get(it.name)) is not None:
            for problem in _untrue_bounds(record, it, stubs[it.name], allowed, oldest.get(it.name)):
                yield f"{name} needs {it.name}{allowed}, a range that {problem}"
    released = {it: names_in(record.stub(release)) for it, release in oldest.items()}
    for file in sorted(package.sources.rglob("*.py")):
        for line, used in sorted(set(_imported_names(file))):
            module, *parts = used.split(".")
            if (sibling := siblings.get(module)) is None:
                continue
            where = f"{file.relative_to(record.root)}:{line}: {used}"
            if sibling.name not in declared:
                yield f"{where} is of {sibling.name}, which {name} does not declare"
            elif not _offers(sibling, current[sibling.name], parts):
                yield f"{where} is not public"
            elif sibling.name in oldest and not _offers(sibling, released[sibling.name], parts):
                yield f"{where} is not in {oldest[sibling.name]}: raise the lower bound in {name}"


def _source_files(folder: Path) -> dict[Path, bytes]:
    files = (it for it in (folder / "src").rglob("*") if it.is_file() and it.suffix != ".pyc")
    return {it.relative_to(folder): it.read_bytes() for it in files}


def export_oldest(
    record: Record, packages: Mapping[str, Package], name: str, folder: Path
) -> tuple[list[Release], list[Release]]:
    """Write the oldest siblings into `folder`.

    Returns those whose sources differ from the checkout's, and those that this clone lacks.
    """
    differing, missing = [], []
    for release in oldest_siblings(record, packages, name):
        try:
            exported = export(record.root, release.tree, folder / release.package)
        except ReleaseError:
            missing.append(release)
            continue
        if _source_files(exported) != _source_files(packages[release.package].folder):
            differing.append(release)
    return differing, missing
