"""The plugins' defaults and their patches, on stand-ins. tests-engines has the real engines."""

import os
import sys
from types import ModuleType
from unittest import mock

import pytest

from mnnvl_memory import settings
from mnnvl_memory.engines import EnginePatch, start_plugin

RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"


@pytest.fixture(autouse=True)
def in_an_engine(monkeypatch, tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").touch()
    (tmp_path / "vllm/gates.py").write_text(
        "def limit(): return 1\nclass Layer:\n    def size(self): return 2"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    for setting in settings.Setting.declared:
        monkeypatch.setattr(setting, "default", setting.default)
    with mock.patch.dict(sys.modules), mock.patch.dict(os.environ, MNNVL_ENGINE_PLUGIN="1"):
        __import__("vllm")
        yield


def test_defaults_change_only_when_switched_on_and_variables_win():
    os.environ["MNNVL_ENGINE_PLUGIN"] = "0"
    assert not start_plugin()
    assert (settings.ON_FAULT.read(), settings.CFT.read()) == ("log", None)
    assert RAY_PREFIXES not in os.environ
    os.environ["MNNVL_ENGINE_PLUGIN"] = "1"
    assert start_plugin()
    assert (settings.ON_FAULT.read(), settings.CFT.read()) == ("exit", False)
    os.environ.update(MNNVL_ON_FAULT="log", MNNVL_CFT="auto")
    assert (settings.ON_FAULT.read(), settings.CFT.read()) == ("log", None)


def test_our_prefix_is_added_once_to_those_that_ray_copies():
    os.environ[RAY_PREFIXES] = "SITE_"
    assert start_plugin()
    assert start_plugin()
    assert os.environ[RAY_PREFIXES] == "SITE_,MNNVL_"


def test_a_bad_setting_is_an_error_that_sglang_cannot_swallow():
    os.environ["MNNVL_NUM_SMS"] = "many"
    with pytest.raises(ValueError, match="MNNVL_NUM_SMS must be a whole number"):
        start_plugin()
    sys.modules["sglang.srt.plugins"] = ModuleType("plugins")
    with pytest.raises(SystemExit, match="MNNVL_NUM_SMS must be a whole number"):
        start_plugin()


def doubled(module, original):
    return lambda *arguments: 2 * original(*arguments)


def test_functions_methods_and_copies_are_wrapped_once():
    from vllm import gates

    user = sys.modules["vllm.user"] = ModuleType("vllm.user")
    user.copy = gates.limit
    patch = EnginePatch("vllm.gates", {"limit": doubled, "Layer.size": doubled})
    patch.apply_on_import()
    patch.apply()
    assert (gates.limit(), user.copy(), gates.Layer().size()) == (2, 2, 4)


def test_a_version_that_lacks_one_name_is_left_alone(caplog):
    patch = EnginePatch("vllm.gates", {"limit": doubled, "Layer.gone": doubled})
    patch.apply_on_import()
    from vllm import gates

    assert "leaves vllm.gates alone" in caplog.text
    with pytest.raises(RuntimeError, match="no attribute 'gone'"):
        patch.apply()
    assert gates.limit() == 1
