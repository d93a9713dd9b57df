"""Each gate passes and fails when it should, in a small repository with real releases."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tools.__main__ import app
from tools.record import Record, ReleaseError

UPGRADE = "### When you upgrade\n"
BASE = {
    "__init__.py": """
        from ._core import Colour, Failure, Pair, Settings, Store, double

        __all__ = ["Colour", "Failure", "Pair", "Settings", "Store", "double"]
    """,
    "_core.py": '''
        import enum
        from dataclasses import dataclass
        from typing import NamedTuple

        def double(value, times=2):
            """Multiply."""
            return value + times

        class _Closing:
            def close(self, wait=True): ...

        class Store(_Closing):
            def __init__(self, size): ...

        class Failure(TimeoutError): ...

        class Colour(enum.IntEnum):
            RED = 1

        class Pair(NamedTuple):
            left: int
            right: int

        @dataclass
        class _Common:
            name: str = ""

        @dataclass
        class Settings(_Common):
            limit: int = 1
    ''',
    "shared.py": "def helper(): ...\ndef _secret(): ...\n",
    "inner.py": "def unlisted(): ...\n",
}


class Repository:
    def __init__(self, root):
        self.root = root

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)

    def commit(self):
        self.git("add", ".")
        self.git("commit", "--allow-empty", "-m", "Change")

    def source(self, package, file):
        return self.root / f"packages/{package}/src/{package}/{file}"

    def write(self, package, file, text):
        self.source(package, file).parent.mkdir(parents=True, exist_ok=True)
        self.source(package, file).write_text(textwrap.dedent(text))

    def edit(self, package, file, old, new):
        text = self.source(package, file).read_text()
        assert old in text
        self.source(package, file).write_text(text.replace(old, new))

    def declare(self, package, version, *requirements, changes="", shared_with="sibling"):
        folder = self.root / "packages" / package
        (folder / "CHANGELOG.md").write_text(f"## {version}\n{changes}")
        (folder / "pyproject.toml").write_text(
            f'[project]\nname = "{package}"\nversion = "{version}"\n'
            f"dependencies = {json.dumps(requirements)}\n"
            f'[tool.mnnvl-stack]\n{shared_with}-modules = ["shared"]\n'
        )

    def start_minor(self, version="0.2.0", changes=""):
        """Raise `base`, and the range that `top` has for it."""
        major, minor, _ = map(int, version.split("."))
        self.declare("base", version, changes=changes)
        self.declare("top", "0.1.0", f"base>={version},<{major}.{minor + 1}")

    def tools(self, *arguments):
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    def release(self, *arguments):
        self.commit()
        self.tools("release", *arguments)
        self.commit()

    def problems(self):
        self.tools("reference")
        result = self.tools("check")
        return result.output if result.exit_code else ""

    def oldest(self, package, folder):
        return json.loads(self.tools("oldest", package, str(folder)).output)


@pytest.fixture
def repo(tmp_path, monkeypatch):
    """`top` uses `base`, and both are released as 0.1.0."""
    repo = Repository(tmp_path / "repository")
    (repo.root / "docs").mkdir(parents=True)
    monkeypatch.chdir(repo.root)
    repo.git("init")
    for file, text in BASE.items():
        repo.write("base", file, text)
    repo.write("top", "__init__.py", "from base import double\nfrom base.shared import helper\n")
    repo.declare("base", "0.1.0")
    repo.declare("top", "0.1.0", "base>=0.1,<0.2")
    repo.release()
    return repo


@pytest.mark.parametrize(
    ("file", "old", "new", "broken"),
    [
        ("__init__.py", '"Store", ', "", "base.Store"),
        ("_core.py", "value, times=2", "value", "base.double(times)"),
        ("_core.py", "value, times=2", "value, *, times=2", "base.double(times)"),
        ("_core.py", "times=2", "times=3", "base.double(times)"),
        ("_core.py", "self, size", "self, size, device", "base.Store.__init__(device)"),
        ("_core.py", "self, wait=True", "self", "base.Store.close(wait)"),
        ("_core.py", "TimeoutError", "OSError", "base.Failure"),
        ("_core.py", "RED = 1", "RED = 2", "base.Colour.RED"),
        ("_core.py", "left: int\n    right: int", "right: int\n    left: int", "base.Pair"),
        ("_core.py", 'name: str = ""', 'name: str = ""\n    more: int = 0', "Settings.__init__"),
    ],
)
def test_a_break_for_users_must_be_in_the_upgrade_steps(repo, file, old, new, broken):
    repo.edit("base", file, old, new)
    repo.start_minor()
    problems = repo.problems()
    assert any(broken in it and "breaks base 0.1.0" in it for it in problems.splitlines())
    repo.start_minor(changes=UPGRADE + " ".join(re.findall(r"name (`\w+`)", problems)))
    assert repo.problems() == ""


@pytest.mark.parametrize("version", ["0.2.0", "1.0.0"])
def test_only_this_versions_upgrade_steps_count(repo, version):
    repo.edit("base", "_core.py", "value, times=2", "value")
    for changes in (
        f"### New\n- No `times`.\n{UPGRADE}",
        f"{UPGRADE}- It is many times faster, and `double` has changed.",
        f"{UPGRADE}\n### Fixed\n- No `times`.",
        f"\n## 0.1.0\n{UPGRADE}- No `times`.",
    ):
        repo.start_minor(version, changes)
        assert "name `times` under" in repo.problems()
    repo.start_minor(version, f"{UPGRADE}- Drop `double(times=)`.")
    assert repo.problems() == ""


def test_a_patch_version_may_break_nothing(repo):
    repo.edit("base", "_core.py", "value, times=2", "value")
    repo.edit("base", "shared.py", "helper()", "helper(required)")
    repo.declare("base", "0.1.1", changes=f"{UPGRADE}- Drop `times`, and pass `required`.")
    assert repo.problems().count("needs a new minor version") == 2


def test_a_name_for_siblings_may_change_once_their_ranges_are_raised(repo):
    repo.edit("base", "shared.py", "helper()", "helper(required)")
    repo.declare("base", "0.2.0")
    assert "excludes the checkout's 0.2.0" in repo.problems()
    repo.declare("top", "0.1.0", "base>=0.1,<0.3")
    assert "admits base 0.1.0, which differs (base.shared.helper(required)" in repo.problems()
    repo.start_minor()
    assert repo.problems() == ""


@pytest.mark.parametrize(
    ("page", "text", "is_shown"),
    [
        ("README.md", "Call `base.shared.helper`.", True),
        ("docs/guide.md", "from base.shared import (\n    other,\n    helper,\n)", True),
        ("docs/guide.md", "from base import shared\nshared.helper()", True),
        ("docs/guide.md", "`base.shared.other` is a helper.", False),
        ("docs/contributing.md", "Call `base.shared.helper`.", False),
    ],
)
def test_a_name_for_siblings_that_the_released_manual_showed_is_for_users(
    repo, page, text, is_shown
):
    (repo.root / page).write_text(text)
    repo.release("--replace")
    (repo.root / page).unlink()
    repo.write("base", "shared.py", "")
    repo.write("top", "__init__.py", "")
    repo.start_minor()
    assert ("name `helper` under" in repo.problems()) == is_shown


def test_taking_a_module_from_users_does_not_free_its_names(repo):
    repo.declare("base", "0.1.0", shared_with="user")
    repo.tools("reference")
    repo.release("--replace")
    repo.edit("base", "shared.py", "helper()", "helper(required)")
    repo.start_minor()
    assert "name `required` under" in repo.problems()


@pytest.mark.parametrize("requirement", ["base", "base>=0.1,<1", "base>=0.1,!=0.2.*"])
def test_a_range_must_end_before_the_next_minor_version(repo, requirement):
    repo.declare("top", "0.1.0", requirement)
    assert "add <0.2" in repo.problems()


def test_an_unreleased_sibling_is_its_own_oldest(repo, tmp_path):
    repo.edit("base", "_core.py", "value + times", "value * times")
    repo.start_minor()
    assert repo.oldest("top", tmp_path / "oldest") == {"version": 1, "differing": [], "missing": []}


@pytest.mark.parametrize(
    ("file", "old", "new", "gained"),
    [
        ("_core.py", "times=2", "times=2, *, exact=False", "double(exact)"),
        ("_core.py", "class _Closing:", "class _Closing:\n    def open(self): ...", "Store.open"),
        ("_core.py", "RED = 1", "RED = 1\n    BLUE = 2", "Colour.BLUE"),
        ("shared.py", "_secret", "secret", "shared.secret"),
    ],
)
def test_growth_needs_a_minor_bump(repo, file, old, new, gained):
    repo.edit("base", file, old, new)
    for version in ("0.1.0", "0.1.1"):
        repo.declare("base", version)
        assert f"gained {gained}" in repo.problems()
    repo.start_minor()
    assert repo.problems() == ""


def test_private_changes_need_no_bump(repo):
    repo.source("base", "_core.py").rename(repo.source("base", "_moved.py"))
    repo.edit("base", "__init__.py", "_core", "_moved")
    repo.edit("base", "_moved.py", "_Closing", "_Renamed")
    repo.edit("base", "inner.py", "unlisted", "other")
    assert repo.problems() == ""


def test_a_lower_version_and_a_missing_record_fail(repo):
    repo.declare("top", "0.0.9", "base>=0.1")
    assert "0.1.0 is released" in repo.problems()
    (repo.root / "releases/index.json").unlink()
    assert "base has no recorded release" in repo.problems()


def test_a_stale_reference_fails(repo):
    assert repo.problems() == ""
    repo.edit("base", "_core.py", "Multiply.", "Scale.")
    result = repo.tools("check")
    assert result.exit_code == 1
    assert "docs/api.md is out of date" in result.output


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("from base._core import double", "base._core.double"),
        ("import base._core", "base._core"),
        ("from base import _core", "base._core"),
        ("from base.shared import _secret", "base.shared._secret"),
        ("from base.inner import unlisted", "base.inner.unlisted"),
        ("from base.shared import *", "base.shared.*"),
        ("import base as b\nb._core.double", "base._core"),
        ("from base import shared\nshared._secret()", "base.shared._secret"),
        ("def late():\n    from base import Store\n    Store._hidden", "base.Store._hidden"),
    ],
)
def test_a_private_name_of_a_sibling_fails(repo, statement, name):
    repo.write("top", "_more.py", statement)
    assert f"{name} is not public" in repo.problems()


def test_an_undeclared_sibling_fails(repo):
    repo.write("base", "_more.py", "import top")
    assert "_more.py:1: top is of top, which base does not declare" in repo.problems()


def test_a_range_must_admit_the_checkout(repo):
    repo.declare("top", "0.1.0", "base>=0.2")
    assert "excludes the checkout's 0.1.0" in repo.problems()


def test_a_bound_below_a_name_that_is_used_fails(repo):
    repo.edit("base", "shared.py", "_secret", "newer")
    repo.declare("base", "0.2.0")
    repo.release("base")
    repo.write("top", "_more.py", "from base.shared import newer")
    repo.declare("top", "0.1.0", "base>=0.1,<0.3")
    assert "base.shared.newer is not in base 0.1.0: raise the lower bound" in repo.problems()
    repo.declare("top", "0.1.0", "base>=0.2,<0.3")
    assert repo.problems() == ""


def test_a_bound_below_a_fix_fails_the_tests(repo, tmp_path):
    def tests_pass_with(folder):
        path = os.pathsep.join([str(folder / "base/src"), "packages/top/src"])
        command = [sys.executable, "-Bc", "import top; assert top.double(5) == 10"]
        result = subprocess.run(command, env={"PYTHONPATH": path}, capture_output=True, text=True)
        assert result.returncode == 0 or "AssertionError" in result.stderr
        return result.returncode == 0

    assert repo.oldest("top", tmp_path / "same")["differing"] == []
    repo.edit("base", "_core.py", "value + times", "value * times")
    repo.declare("base", "0.1.1")
    repo.release("base")
    assert repo.problems() == ""  # Names alone do not show it.
    assert repo.oldest("top", tmp_path / "low")["differing"] == ["base 0.1.0"]
    assert not tests_pass_with(tmp_path / "low")

    repo.declare("top", "0.1.0", "base>=0.1.1")
    assert repo.oldest("top", tmp_path / "right")["differing"] == []
    assert tests_pass_with(tmp_path / "right")


def test_the_oldest_siblings_suit_each_other(repo, tmp_path):
    repo.declare("base", "0.2.0")
    repo.write("middle", "__init__.py", "")
    repo.declare("middle", "0.1.0", "base>=0.2")
    repo.release("base", "middle")
    repo.declare("top", "0.1.0", "base>=0.1", "middle>=0.1")
    repo.oldest("top", tmp_path / "oldest")
    assert 'version = "0.2.0"' in (tmp_path / "oldest/base/pyproject.toml").read_text()


def test_releases_are_found_after_their_commits_are_rewritten(repo, tmp_path):
    repo.git("checkout", "--orphan", "rewritten")
    repo.commit()
    repo.edit("base", "_core.py", "value + times", "value * times")
    repo.commit()
    repo.git("clone", "--single-branch", repo.root.as_uri(), tmp_path / "clone")
    os.chdir(tmp_path / "clone")
    assert repo.oldest("top", tmp_path / "oldest")["differing"] == ["base 0.1.0"]
    record = Record(Path())
    assert record.commit_of(record.releases("base")[0]) is not None


def test_a_shallow_clone_still_checks_the_api_and_says_what_it_lacks(repo, tmp_path):
    repo.edit("base", "_core.py", "times=2", "times=3")
    repo.tools("reference")
    repo.commit()
    repo.git("clone", "--depth=1", repo.root.as_uri(), tmp_path / "clone")
    os.chdir(tmp_path / "clone")
    assert "breaks base 0.1.0" in repo.problems()
    assert repo.oldest("top", tmp_path / "oldest")["missing"] == ["base 0.1.0"]
    repo.root = tmp_path / "clone"
    repo.start_minor()
    with pytest.raises(ReleaseError, match="lacks the manual of base"):
        repo.release("base")


def test_a_release_is_checked_before_anything_is_recorded(repo):
    index = (repo.root / "releases/index.json").read_text()
    with pytest.raises(ReleaseError, match="already recorded"):
        repo.release("base")
    repo.declare("base", "0.2.0")
    repo.declare("top", "0.2.0", "base>=0.1")
    (repo.root / "packages/top/CHANGELOG.md").write_text("## 0.1.0\n")
    with pytest.raises(ReleaseError, match="changelog of top"):
        repo.release()
    repo.edit("base", "_core.py", "times=2", "times=3")
    with pytest.raises(ReleaseError, match="breaks base"):
        repo.release("base")
    assert (repo.root / "releases/index.json").read_text() == index


def test_replace_records_the_commit_and_not_the_working_tree(repo):
    repo.edit("base", "_core.py", "times=2", "times=3")
    repo.commit()
    repo.edit("base", "_core.py", "times=3", "times=4")
    repo.tools("release", "--replace")
    assert "double(value, times=3)" in (repo.root / "releases/base/0.1.0.pyi").read_text()
