"""Writes docs/api.md from the docstrings of what users may import."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

import griffe

from .packages import Package
from .surface import (
    Member,
    as_class,
    constructor,
    exported_names,
    is_enum,
    is_foreign,
    load,
    parameters_of,
    public_members,
    spell,
)

_WIDTH = 100
_INTRODUCTION = """\
# API reference

Everything that applications may import. `./run tools reference` writes this page from the
docstrings. [contributing.md](contributing.md) says what is promised about these names."""


def _signature(name: str, parameters: Sequence[griffe.Parameter], returns: object = None) -> str:
    words = [it for it in spell(parameters, typed=True) if it not in ("self", "cls")]
    end = ")" if returns is None else f") -> {returns}"
    text = f"{name}({', '.join(words)}{end}"
    if len(text) > _WIDTH:
        text = f"{name}(\n" + "".join(f"    {word},\n" for word in words) + end
    return f"```text\n{text}\n```"


def _prose(member: Member) -> Iterator[str]:
    """The docstring, or the one that it overrides, with `Args:` and the like as lists."""
    docstring, owner = member.docstring, member.parent
    if docstring is None and owner is not None and owner.is_class:
        overridden = (base.members.get(member.name) for base in as_class(owner).mro())
        docstring = next((it.docstring for it in overridden if it and it.docstring), None)
    for paragraph in docstring.value.split("\n\n") if docstring else ():
        if section := re.fullmatch(r"(?:Args|Attributes):\n(.*)", paragraph, re.DOTALL):
            items = re.sub(r"^    (\w+):", r"- `\1`:", section[1], flags=re.MULTILINE)
            yield re.sub(r"^ +", "  ", items, flags=re.MULTILINE)
        else:
            yield paragraph


def _class(name: str, cls: griffe.Class, exported: dict[str, str]) -> Iterator[str]:
    parameters = constructor(cls, exported)
    if parameters:
        yield _signature(name, parameters)
    yield from _prose(cls)
    bases = {it.path: exported[it.path] for it in cls.mro() if it.path in exported}
    if bases:
        yield f"It also has the members of {', '.join(f'`{it}`' for it in bases.values())}."
    members = {
        key: it
        for key, it in public_members(cls).items()
        if not key.startswith("__") and it.canonical_path.rpartition(".")[0] not in bases
    }
    attributes = [
        f"- `{key}`"
        + (f" = {it.value}" if is_enum(cls) else "")  # type: ignore[union-attr]
        + "".join(f": {' '.join(text.split())}" for text in _prose(it))
        for key, it in members.items()
        if it.is_attribute and key not in {parameter.name for parameter in parameters}
    ]
    if attributes:
        yield "\n".join(attributes)
    for key, it in members.items():
        if it.is_function:
            yield from _function(f"{name}.{key}", it)


def _function(name: str, function: Member) -> Iterator[str]:
    yield _signature(name, parameters_of(function), function.returns)  # type: ignore[union-attr]
    yield from _prose(function)


def _module(module: Member) -> Iterator[str]:
    yield f"## {module.path}"
    yield from _prose(module)
    exported = exported_names([module])
    for name, member in public_members(module).items():
        yield f"### {name}"
        if is_foreign(member):
            yield f"The same as `{member.target_path}`."  # type: ignore[union-attr]
        elif member.is_class:
            yield from _class(name, as_class(member), exported)
        elif member.is_function:
            yield from _function(name, member)
        else:
            yield from _prose(member)


def reference(packages: Iterable[Package]) -> str:
    modules: list[Member] = []
    for package in packages:
        top = load(package)
        modules += [top, *(top[name] for name in package.user_modules)]
    contents = "\n".join(f"- [{it.path}](#{it.path.replace('.', '')})" for it in modules)
    sections = (paragraph for module in modules for paragraph in _module(module))
    return "\n\n".join([_INTRODUCTION, contents, *sections]) + "\n"
