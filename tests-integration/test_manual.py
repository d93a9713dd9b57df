"""The manual's `python` blocks run, and its links lead somewhere. docs/contributing.md has more."""

import ast
import re
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import pytest
import torch

from mnnvl_memory.deprecation import Deprecation
from tools import manual
from tools.packages import read_packages
from tools.record import Record

ROOT = Path(__file__).resolve().parents[1]
OURS = {path.name for path in ROOT.glob("packages/*/src/*")}
BLOCK = re.compile(r"^( *)```py(?:thon)?\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
PAGES = {page: text for page, text in manual.pages_today(ROOT).items() if BLOCK.search(text)}


def released_pages():
    """The pages with examples of each package's last release, unless they are still the same."""
    record = Record(ROOT)
    releases = (record.releases(name)[-1] for name in read_packages(ROOT))
    for release in {it.commit: it for it in releases}.values():
        if (texts := manual.pages_of(record, release)) is None:
            reason = f"NOT TESTED: this clone lacks {release}; try git fetch --unshallow"
            yield pytest.param("", "", marks=pytest.mark.skip(reason), id=str(release.version))
            continue
        for page, text in manual.for_users(texts).items():
            if BLOCK.findall(text) not in ([], BLOCK.findall(PAGES.get(page, ""))):
                yield pytest.param(page, text, id=f"{release.version}-{page}")


def our_imports(block):
    for node in ast.walk(block):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None) or node.names[0].name
            if module.split(".")[0] in OURS:
                yield node


def run_page(page, text, namespace):
    for match in BLOCK.finditer(text):
        code = textwrap.dedent(match[2])
        lines_before = text.count("\n", 0, match.start(2))  # Tracebacks then point into the page.
        block = ast.parse("\n" * lines_before + code, page)
        if code.startswith("# Needs "):
            block.body = list(our_imports(block))
        exec(compile(block, page, "exec"), namespace)


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    module = sys.modules["example"] = ModuleType("example")  # Dataclasses look their module up.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(Deprecation, "declared", [])  # An example's are not the packages'.
    monkeypatch.chdir(tmp_path)
    return vars(module)


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, namespace):
    run_page(ROOT / page, PAGES[page], namespace)


@pytest.mark.slow
@pytest.mark.parametrize(("page", "text"), list(released_pages()))
def test_the_examples_of_the_last_release_still_run(page, text, namespace):
    run_page(f"<released {page}>", text, namespace)


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("assert shared == 2", AssertionError),
        ("# Needs a GPU.\nnot run()\nfrom moe_a2a import misspelt", ImportError),
        ("# Needs a GPU.\nnot python at all", SyntaxError),
    ],
)
def test_a_wrong_example_fails(code, error):
    with pytest.raises(error):
        run_page("page.md", f"```python\nshared = 1\n```\n\n```python\n{code}\n```\n", {})


def dead_links(page):
    def prose(file):
        return re.sub(r"(?ms)^ *```.*?^ *```$", "", file.read_text())

    def anchors(file):
        headings = re.findall(r"(?m)^#+ (.*)", prose(file))
        return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}

    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def test_every_link_leads_to_a_file_and_a_heading():
    pages = [*map(ROOT.joinpath, manual.pages_today(ROOT)), *ROOT.glob("packages/*/CHANGELOG.md")]
    assert [f"{page.name}: {link}" for page in pages for link in dead_links(page)] == []


def test_a_dead_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b.c`\n[1](#a-bc) [2](page.md#a) [3](gone.md)")
    assert list(dead_links(page)) == ["page.md#a", "gone.md"]
