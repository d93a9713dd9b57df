"""Whose module `import deep_ep` gives inside an engine."""

import importlib
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from ep_backends import deep_ep
from ep_backends._engines import _deep_ep_plugin


@pytest.fixture(autouse=True)
def _as_a_new_process():
    _deep_ep_plugin._log_once.cache_clear()
    with mock.patch.dict(sys.modules):
        yield


@pytest.mark.parametrize(
    ("theirs", "switch", "is_ours", "line"),
    [
        ("absent", "", True, "supplies deep_ep"),
        ("installed", "", False, "MNNVL_REPLACE_DEEP_EP=1 replaces it"),
        ("installed", "0", False, "MNNVL_REPLACE_DEEP_EP=1 replaces it"),
        ("installed", "True", True, "in place of the installed DeepEP"),
        ("imported", "1", False, "imported before the plugin ran"),
    ],
)
def test_an_installed_deep_ep_is_replaced_only_on_request(
    monkeypatch, tmp_path, caplog, theirs, switch, is_ours, line
):
    monkeypatch.setenv("MNNVL_REPLACE_DEEP_EP", switch)
    if theirs != "absent":
        (tmp_path / "deep_ep.py").touch()
        monkeypatch.syspath_prepend(tmp_path)
    if theirs == "imported":
        importlib.import_module("deep_ep")
    for _ in range(2):
        _deep_ep_plugin.supply()
    assert (importlib.import_module("deep_ep") is deep_ep) == is_ours
    (message,) = caplog.messages
    assert line in message


ASKS_EARLY = """
import importlib.util, os, site, sys
site.addsitedir(sys.argv[1])  # It runs the .pth file, unless Python has done so.
assert importlib.util.find_spec("deep_ep") is None
assert "ep_backends" not in sys.modules
os.environ["MNNVL_ENGINE_PLUGIN"] = "0"
assert importlib.util.find_spec("deep_ep") is None
os.environ["MNNVL_ENGINE_PLUGIN"] = "1"
assert importlib.util.find_spec("deep_ep") is not None
from deep_ep.utils import EventOverlap
import deep_ep, ep_backends.deep_ep as ours
assert deep_ep is ours and EventOverlap is ours.EventOverlap

sys.path.append(sys.argv[2])
for replaces in (False, True):
    os.environ["MNNVL_REPLACE_DEEP_EP"] = str(replaces)
    del sys.modules["deep_ep"]
    import deep_ep
    assert (deep_ep is ours) == replaces
"""


def test_a_program_that_loads_no_plugin_gets_ours_only_with_the_switch(tmp_path, monkeypatch):
    for switch in ("MNNVL_ENGINE_PLUGIN", "MNNVL_REPLACE_DEEP_EP"):
        monkeypatch.delenv(switch, raising=False)
    (tmp_path / "deep_ep.py").touch()
    command = [sys.executable, "-c", ASKS_EARLY, Path(deep_ep.__file__).parents[2], tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("supplies deep_ep\n") == 1
