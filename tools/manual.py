"""What the users' manual shows, today and at a release."""

from __future__ import annotations

import re
from pathlib import Path

from .record import Record, Release, git

_PAGE = re.compile(r"README\.md|docs/[^/]+\.md|packages/[^/]+/README\.md")
_FOR_CONTRIBUTORS = {"docs/architecture.md", "docs/contributing.md", "docs/engine-tests.md"}


def pages_today(root: Path) -> dict[str, str]:
    """Each page's text, by its path."""
    patterns = ("README.md", "docs/*.md", "packages/*/README.md")
    files = (file for pattern in patterns for file in sorted(root.glob(pattern)))
    return {str(file.relative_to(root)): file.read_text() for file in files}


def pages_of(record: Record, release: Release) -> dict[str, str] | None:
    """As `pages_today`, or None if this clone lacks the release."""
    if (commit := record.commit_of(release)) is None:
        return None
    files = git(record.root, "ls-tree", "-r", "--name-only", commit).decode().splitlines()
    pages = filter(_PAGE.fullmatch, files)
    return {page: git(record.root, "show", f"{commit}:{page}").decode() for page in pages}


def for_users(pages: dict[str, str]) -> dict[str, str]:
    return {page: text for page, text in pages.items() if page not in _FOR_CONTRIBUTORS}


def shows(manual: str, module: str, names: list[str]) -> bool:
    """Whether `manual` shows a module, an object of it, or a member of that: `names` is the path.

    The API reference has a heading for each module that it shows in full.
    """
    spelt = re.escape(module)
    if re.search(rf"^## {spelt}$", manual, re.MULTILINE):
        return True
    package, _, submodule = module.rpartition(".")
    imported = r"import (\([^)]*|.*)\b"
    if not names:
        return bool(re.search(rf"{spelt}\b|from {package} {imported}{submodule}\b", manual))
    if not re.search(rf"(\b{submodule}\.|from {spelt} {imported}){names[0]}\b", manual):
        return False
    return all(re.search(rf"\b{name}\b", manual) for name in names[1:])


def names_in_upgrade_steps(changelog: str, version: object) -> set[str]:
    """The words that stand in backticks under a version's "When you upgrade"."""

    def section(text: str, marks: str, title: str) -> str:
        pattern = rf"^{marks} {re.escape(title)}$(.*?)(?=^#{{2,{len(marks)}}} |\Z)"
        found = re.search(pattern, text, re.MULTILINE | re.DOTALL)
        return found[1] if found else ""

    steps = section(section(changelog, "##", str(version)), "###", "When you upgrade")
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", steps))))
