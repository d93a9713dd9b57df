"""Whose module `import deep_ep` gives inside an engine."""

import importlib
import sys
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
        ("absent", "", True, "supplies deep_ep, for ranks"),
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
