"""A package's public API, written out as one stub file, and what differs between two such stubs.

A stub has names, parameters and defaults. Re-exports and inherited members are spelt out, so moving
a definition between private modules or base classes changes nothing. A submodule is a nested class.
"""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import griffe
from griffe import ParameterKind

from .packages import Package

Member: TypeAlias = griffe.Object | griffe.Alias

_STARS = {ParameterKind.var_positional: "*", ParameterKind.var_keyword: "**"}
_PROTOCOL_METHODS = {"__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}


def load(package: Package) -> griffe.Module:
    """Read the sources without importing them."""
    module = griffe.load(
        package.module,
        search_paths=[package.sources],
        try_relative_path=False,
        allow_inspection=False,
    )
    assert isinstance(module, griffe.Module)
    return module


def is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__")


def is_foreign(member: Member) -> bool:
    """Whether it is a re-export from another package."""
    try:
        member.canonical_path  # noqa: B018
    except griffe.AliasResolutionError:
        return True
    return False


def public_members(owner: Member) -> dict[str, Member]:
    """A module's `__all__`, else what it defines; a class's own and inherited members."""
    if owner.is_class:
        members = {
            name: it
            for name, it in owner.all_members.items()
            if not name.startswith("_") or name in _PROTOCOL_METHODS
        }
    elif owner.exports is not None:
        members = {str(name): owner.members[str(name)] for name in owner.exports}
    else:
        members = {
            name: it
            for name, it in owner.members.items()
            if not (name.startswith("_") or it.is_alias or it.is_module)
        }
    return dict(sorted(members.items()))


def public_modules(package: Package, top: griffe.Module) -> list[griffe.Module]:
    """The listed submodules. One that is gone is left out, and so shows as a break."""
    names = sorted([*package.user_modules, *package.sibling_modules])
    return [top.modules[name] for name in names if name in top.modules]


def exported_names(modules: Iterable[Member]) -> dict[str, str]:
    """The public name of each object that `modules` offer, by where it is defined."""
    members = (item for module in modules for item in public_members(module).items())
    return {it.canonical_path: name for name, it in members if not is_foreign(it)}


def as_class(member: Member) -> griffe.Class:
    target = member.final_target if isinstance(member, griffe.Alias) else member
    assert isinstance(target, griffe.Class)
    return target


def parameters_of(function: Member) -> list[griffe.Parameter]:
    assert isinstance(function, griffe.Function | griffe.Alias)
    return list(function.parameters)


def constructor(cls: griffe.Class, exported: Container[str]) -> list[griffe.Parameter]:
    """The parameters that create `cls`. A private base's constructor is not for callers."""
    if any(str(base).endswith("NamedTuple") for base in cls.bases):
        kind = ParameterKind.positional_or_keyword
        return [
            griffe.Parameter(name, annotation=it.annotation, kind=kind, default=it.value)
            for name, it in cls.members.items()
            if isinstance(it, griffe.Attribute) and "property" not in it.labels
        ]
    definer = next((it for it in (cls, *cls.mro()) if "__init__" in it.members), None)
    return list(cls.parameters)[1:] if definer is not None and definer.path in exported else []


def is_enum(cls: Member) -> bool:
    return any(str(base).endswith(("Enum", "Flag")) for base in getattr(cls, "bases", ()))


def spell(parameters: Sequence[griffe.Parameter], *, typed: bool = False) -> list[str]:
    """Each parameter as in a `def`, with the `/` and `*` markers."""
    words: list[str] = []
    previous = None
    for it in parameters:
        if previous is ParameterKind.positional_only and it.kind is not previous:
            words.append("/")
        if it.kind is ParameterKind.keyword_only and not any(w.startswith("*") for w in words):
            words.append("*")
        word = (_STARS.get(it.kind, "") if it.kind else "") + it.name
        annotated = typed and it.annotation is not None
        if annotated:
            word += f": {it.annotation}"
        if it.default is not None and it.kind not in _STARS:
            word += f" = {it.default}" if annotated else f"={it.default}"
        words.append(word)
        previous = it.kind
    return words + ["/"] * (previous is ParameterKind.positional_only)


def _ancestors(cls: griffe.Class, exported: Container[str]) -> list[str]:
    """The bases that callers can name, as in `except TimeoutError`."""
    hidden = {it.name for it in cls.mro() if it.path not in exported}
    bases = (str(base) for it in (cls, *cls.mro()) for base in it.bases)
    return sorted({base.split("[")[0].split(".")[-1] for base in bases} - hidden)


def _block(header: str, lines: Sequence[str]) -> str:
    return f"{header}\n" + textwrap.indent("\n".join(lines or ["..."]), "    ")


def _entries(owner: Member, exported: Container[str]) -> Iterator[str]:
    for name, member in public_members(owner).items():
        if is_foreign(member):
            yield f"{name}: ..."
        elif member.is_class:
            cls = as_class(member)
            lines = list(_entries(cls, exported))
            if parameters := spell(constructor(cls, exported)):
                lines.insert(0, f"def __init__(self, {', '.join(parameters)}): ...")
            yield _block(f"class {name}({', '.join(_ancestors(cls, exported))}):", lines)
        elif member.is_function:
            yield f"def {name}({', '.join(spell(parameters_of(member)))}): ..."
        elif is_enum(owner) and (value := getattr(member, "value", None)) is not None:
            yield f"{name} = {value}"
        else:
            yield f"{name}: ..."


def stub_of(package: Package) -> str:
    top = load(package)
    submodules = public_modules(package, top)
    exported = exported_names([top, *submodules])
    entries = list(_entries(top, exported))
    for it in submodules:
        entries.append(_block(f"\nclass {it.name}:  # A module.", list(_entries(it, exported))))
    return "\n".join(entries) + "\n"


def names_in(stub: str) -> set[str]:
    """Every dotted name, and every parameter as `function(parameter)`."""

    def walk(body: Sequence[ast.stmt], prefix: str) -> Iterator[str]:
        for node in body:
            match node:
                case ast.ClassDef(name=name):
                    yield prefix + name
                    yield from walk(node.body, f"{prefix}{name}.")
                case ast.FunctionDef(name=name):
                    yield prefix + name
                    arguments = (it for it in ast.walk(node.args) if isinstance(it, ast.arg))
                    yield from (f"{prefix}{name}({it.arg})" for it in arguments)
                case ast.AnnAssign(target=target) | ast.Assign(targets=[target]):
                    yield prefix + ast.unparse(target)

    return set(walk(ast.parse(stub).body, ""))


class Break(NamedTuple):
    """A change that can stop a caller. `path` is the dotted name of what has changed."""

    path: str
    change: str
    parameter: str | None = None

    @property
    def names(self) -> list[str]:
        """The path below the package, where a constructor goes by the name of its class."""
        return self.path.removesuffix(".__init__").split(".")[1:]

    def __str__(self) -> str:
        return f"{self.path}{f'({self.parameter})' if self.parameter else ''}: {self.change}"


def submodules_in(stub: str) -> set[str]:
    return set(re.findall(r"^class (\w+):  # A module\.$", stub, re.MULTILINE))


def _other_breaks(old: griffe.Object, new: griffe.Object) -> Iterator[Break]:
    """What griffe does not report: an enum's changed value, and a base that was replaced."""
    for name, member in old.attributes.items():
        if name in new.attributes and str(new.attributes[name].value) != str(member.value):
            yield Break(member.path, f"is no longer {member.value}")
    for name, before in old.classes.items():
        if (after := new.classes.get(name)) is not None:
            for base in sorted({*map(str, before.bases)} - {*map(str, after.bases)}):
                yield Break(before.path, f"no longer derives from {base}")
            yield from _other_breaks(before, after)


def breaks_between(module: str, old_stub: str, new_stub: str) -> list[Break]:
    def read(stub: str) -> griffe.Module:
        collection = griffe.ModulesCollection()
        visited = griffe.visit(module, Path(f"{module}.py"), stub, modules_collection=collection)
        collection.set_member(module, visited)
        return visited

    old, new = read(old_stub), read(new_stub)
    breaks = list(_other_breaks(old, new))
    for it in griffe.find_breaking_changes(old, new):
        parameter = it.old_value or it.new_value
        name = parameter.name if isinstance(parameter, griffe.Parameter) else None
        breaks.append(Break(it.obj.path, it.kind.value.lower(), name))
    return breaks
