"""The shape of the sources: no import circle, and public modules that say what they offer."""

import ast
import re
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def modules_in(*folders):
    return {
        ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__"): file
        for folder in folders
        for file in folder.rglob("*.py")
    }


def imports_of(name, modules):
    """Also those inside functions and for type checkers, which only hide a circle."""
    package = name if modules[name].stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(modules[name].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield f"{base}.{alias.name}" if f"{base}.{alias.name}" in modules else base


def require_no_circle(modules):
    graph = {name: set(imports_of(name, modules)) & modules.keys() for name in modules}
    TopologicalSorter(graph).prepare()


MODULES = modules_in(*ROOT.glob("packages/*/src"))


def test_no_module_imports_itself_by_way_of_others():
    assert len(MODULES) > 100
    require_no_circle(MODULES)


def test_a_circle_through_a_function_is_found(tmp_path):
    (tmp_path / "p").mkdir()
    (tmp_path / "p/a.py").write_text("from . import b")
    (tmp_path / "p/b.py").write_text("def f():\n    from .a import b")
    with pytest.raises(CycleError):
        require_no_circle(modules_in(tmp_path))


def test_every_public_module_lists_its_names():
    public = [name for name in MODULES if "._" not in f".{name}"]
    assert not [name for name in public if "\n__all__ = " not in MODULES[name].read_text()]


def folders_named_in(text):
    return set(re.findall(r"(\w+)/", text))


def test_the_architecture_page_names_every_folder():
    folders = {file.parent.name for file in MODULES.values()} - {"src"}
    assert folders <= folders_named_in((ROOT / "docs/architecture.md").read_text())


def test_the_end_of_another_name_does_not_name_a_folder():
    assert folders_named_in("ep_backends/ and mnnvl_memory/local/") == {
        "ep_backends",
        "mnnvl_memory",
        "local",
    }
