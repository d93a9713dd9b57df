import re
from pathlib import Path

import pytest

from mnnvl_memory import kernels, settings

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("text", "value"),
    [("false", False), (" No ", False), ("0", False), ("", False), ("TRUE", True), ("on", True)],
)
def test_a_flag_is_read_as_people_type_it(monkeypatch, text, value):
    monkeypatch.setenv("MNNVL_NO_COMPILE", text)
    assert kernels.compiling_allowed() is not value


def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MNNVL_CACHE_DIR", "~/k")
    assert kernels.cache_directory() == tmp_path / "k"


@pytest.mark.parametrize(
    ("name", "text", "allowed"),
    [
        ("MNNVL_NO_COMPILE", "never", "1, true, yes, on, 0, false"),
        ("MNNVL_CFT", "2", "'auto'"),
        ("MNNVL_ON_FAULT", "crash", "'log', 'exit'"),
        ("MNNVL_NUM_SMS", "0", "from 1 to"),
        ("MNNVL_NUM_SMS", "1.5", "whole number"),
        ("MNNVL_TIMEOUT_SEC", "5s", "seconds"),
        ("MNNVL_SETUP_TIMEOUT_SEC", "nan", "seconds"),
    ],
)
def test_a_bad_value_is_refused_with_the_name_and_what_is_allowed(monkeypatch, name, text, allowed):
    monkeypatch.setenv(name, text)
    with pytest.raises(ValueError, match=f"{name} must be .*{allowed}"):
        settings.check_all()


def test_a_misspelt_variable_gets_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("MNNVL_TIMEOUT_SECS", "5")
    settings.check_all()
    assert (
        "MNNVL_TIMEOUT_SECS is not a setting, and is ignored: MNNVL_TIMEOUT_SEC is" in caplog.text
    )


def test_the_manual_lists_every_setting_and_nothing_else_reads_one():
    listed = re.findall(r"^\| `(MNNVL_\w+)`", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(it.name for it in settings.Setting.declared)
    reads = re.compile(r"(environ|getenv).*MNNVL_\w")
    readers = [it for it in ROOT.glob("packages/*/src/**/*.py") if reads.search(it.read_text())]
    assert [it.name for it in readers] == ["_ep_backends_startup.py"]  # It may import nothing.
