"""Laying names over a stand-in for FlashInfer, and NVTX ranges."""

import importlib
import importlib.util
import sys
from types import ModuleType
from unittest import mock

import pytest
import torch

from mnnvl_memory import nvtx
from mnnvl_memory.overlay import IncompatibleFlashInferError, Overlay, is_switched_on, misfits


def ours(rows, scale=1.0, *, extra=None):
    return "ours"


@pytest.fixture
def flashinfer(tmp_path, monkeypatch):
    """Write a FlashInfer whose `comm.reduce` has these parameters, and return an overlay for it."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.syspath_prepend(tmp_path)

    def install(parameters="rows, scale=1.0", module="flashinfer.comm", **options):
        package = tmp_path / "flashinfer"
        package.mkdir()
        (package / "__init__.py").write_text("__version__ = '9.9'")
        (package / "comm.py").write_text(f"def reduce({parameters}): return 'theirs'\nother = 1")
        importlib.invalidate_caches()

        def check(theirs):
            return iter(()) if options else misfits("reduce", theirs.reduce, ours)

        return Overlay(module, check, lambda theirs: {"reduce": ours}, **options)

    with mock.patch.dict(sys.modules):
        yield install


def test_it_waits_for_the_import_and_logs_one_line(flashinfer, caplog):
    overlay = flashinfer()
    overlay.apply_on_import()
    overlay.apply_on_import()
    assert "flashinfer" not in sys.modules
    assert importlib.util.find_spec("flashinfer.comm")  # Engines probe before they import.
    from flashinfer.comm import other, reduce

    overlay.apply()
    assert (reduce, other) == (ours, 1)
    assert caplog.messages == ["mnnvl-stack replaced reduce in flashinfer.comm (FlashInfer 9.9)"]


def test_copies_are_rebound_in_the_engines_only(flashinfer):
    overlay = flashinfer()
    from flashinfer.comm import reduce

    for name in "sglang.layer", "bystander":
        sys.modules[name] = ModuleType(name)
        sys.modules[name]._alias = reduce
    overlay.apply_on_import()
    assert (sys.modules["sglang.layer"]._alias, sys.modules["bystander"]._alias) == (ours, reduce)


def test_a_missing_module_is_supplied(flashinfer):
    flashinfer(module="flashinfer.newer", supply=True).apply_on_import()
    from flashinfer.newer import reduce

    assert reduce is ours


@pytest.mark.parametrize(
    ("parameters", "reason"),
    [
        ("rows, scale=1.0, bias=0", "reduce takes bias, and ours does not"),
        ("scale, rows", "reduce takes scale as argument 1"),
        ("rows, scale=2.0", "scale=2.0, and our default is 1.0"),
        ("rows=None", "rows=None, and our default is none"),
        ("*, scale=1.0", "reduce lacks rows, which ours needs"),
    ],
)
def test_a_version_that_does_not_fit_is_refused_and_left_alone(
    flashinfer, caplog, parameters, reason
):
    overlay = flashinfer(parameters)
    overlay.apply_on_import()
    from flashinfer import comm

    assert reason in caplog.text
    with pytest.raises(IncompatibleFlashInferError, match=f"FlashInfer 9.9 .*{reason}"):
        overlay.apply()
    assert comm.reduce is not ours


def test_a_version_without_a_name_is_refused(flashinfer):
    overlay = flashinfer()
    del importlib.import_module("flashinfer.comm").reduce
    with pytest.raises(IncompatibleFlashInferError, match="no attribute 'reduce'"):
        overlay.apply()


def test_the_switch_is_off_by_default_and_takes_no_guesses(monkeypatch):
    monkeypatch.delenv("MNNVL_ENGINE_PLUGIN", raising=False)
    assert not is_switched_on()
    monkeypatch.setenv("MNNVL_ENGINE_PLUGIN", "1")
    assert is_switched_on()
    monkeypatch.setenv("MNNVL_ENGINE_PLUGIN", "maybe")
    with pytest.raises(ValueError, match="MNNVL_ENGINE_PLUGIN must be one of 1, true"):
        is_switched_on()


def test_nvtx_costs_nothing_when_off(monkeypatch):
    monkeypatch.delenv("MNNVL_NVTX", raising=False)
    assert nvtx.annotate(ours) is ours


def test_an_nvtx_range_surrounds_a_call_and_ends_with_its_error(monkeypatch):
    monkeypatch.setenv("MNNVL_NVTX", "1")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    events = []
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", events.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: events.append("pop"))

    @nvtx.annotate
    def step(divisor):
        events.append(4 // divisor)

    step(2)
    with pytest.raises(ZeroDivisionError):
        step(0)
    assert events == ["test_overlay.step", 2, "pop", "test_overlay.step", "pop"]


@pytest.mark.gpu
def test_real_nvtx_ranges_nest(monkeypatch):
    monkeypatch.setenv("MNNVL_NVTX", "1")
    assert nvtx.annotate(ours) is not ours
    assert nvtx.annotate(nvtx.annotate(ours))(None) == "ours"
