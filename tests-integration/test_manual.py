"""The manual's `python` blocks run. docs/contributing.md has the convention."""

import ast
import contextlib
import re
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import pytest
import torch

from mnnvl_memory.deprecation import Deprecation

ROOT = Path(__file__).resolve().parents[1]
OURS = {path.name for path in ROOT.glob("packages/*/src/*")}
BLOCK = re.compile(r"^( *)```py(?:thon)?\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for pattern in ("README.md", "docs/*.md", "packages/*/README.md")
    for page in sorted(ROOT.glob(pattern))
    if BLOCK.search(page.read_text())
]


def our_imports(block):
    for node in ast.walk(block):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None) or node.names[0].name
            if module.split(".")[0] in OURS:
                yield node


def run_page(page, namespace):
    text = page.read_text()
    for match in BLOCK.finditer(text):
        code = textwrap.dedent(match[2])
        lines_before = text.count("\n", 0, match.start(2))  # Tracebacks then point into the page.
        block = ast.parse("\n" * lines_before + code, page)
        if code.startswith("# Needs "):
            block.body = list(our_imports(block))
        exec(compile(block, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_examples_run(page, tmp_path, monkeypatch):
    module = sys.modules["example"] = ModuleType("example")  # Dataclasses look their module up.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(Deprecation, "declared", [])  # An example's are not the packages'.
    with contextlib.chdir(tmp_path):
        run_page(page, vars(module))


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("assert shared == 2", AssertionError),
        ("# Needs a GPU.\nnot run()\nfrom moe_a2a import misspelt", ImportError),
        ("# Needs a GPU.\nnot python at all", SyntaxError),
    ],
)
def test_a_wrong_example_fails(tmp_path, code, error):
    page = tmp_path / "page.md"
    page.write_text(f"```python\nshared = 1\n```\n\n```python\n{code}\n```\n")
    with pytest.raises(error):
        run_page(page, {})
