"""Deprecated names work and warn once, removed ones name their successor, and the page is true."""

import importlib
import pkgutil
import re
import warnings
from pathlib import Path

import pytest

import ep_backends
import moe_a2a
from ep_backends import NVLinkOneSidedConfig
from mnnvl_memory.deprecation import Deprecation

ROOT = Path(__file__).resolve().parents[1]
PAGE = (ROOT / "docs/migration.md").read_text()


def workspace_size(**options):
    return moe_a2a.moe_a2a_get_workspace_size_per_rank(2, 4, 64, 64, **options)


def of_a_backend(read):
    params = ep_backends.MoEEpCommParams(4, 2, 4, 64)
    bootstrap = ep_backends.BootstrapConfig(1, 0, device="cpu")
    with ep_backends.NVLinkOneSidedAlltoAll(bootstrap, params) as backend:
        return read(backend)


# For each old spelling: a use of it, and the same with its replacement.
USES = {
    'backend="trtllm"': (lambda: workspace_size(backend="trtllm"), workspace_size),
    "NVLinkOneSidedConfig.lamport": (
        lambda: NVLinkOneSidedConfig(lamport=False).sync_protocol,
        lambda: NVLinkOneSidedConfig(sync_protocol="fence").sync_protocol,
    ),
    "NVLinkOneSidedConfig.lamport_max_tokens": (
        lambda: NVLinkOneSidedConfig(lamport_max_tokens=7).sentinel_max_tokens,
        lambda: NVLinkOneSidedConfig(sentinel_max_tokens=7).sentinel_max_tokens,
    ),
    "NVLinkOneSidedAlltoAll.lamport_enabled": (
        lambda: of_a_backend(lambda it: it.lamport_enabled),
        lambda: of_a_backend(lambda it: it.sentinel_enabled),
    ),
    "NVLinkOneSidedAlltoAll.lamport_max_tokens": (
        lambda: of_a_backend(lambda it: it.lamport_max_tokens),
        lambda: of_a_backend(lambda it: it.sentinel_max_tokens),
    ),
}


@pytest.fixture(scope="module")
def declared():
    for folder in (it.parent for it in ROOT.glob("packages/*/src/*/__init__.py")):
        path = importlib.import_module(folder.name).__path__
        for module in pkgutil.walk_packages(path, f"{folder.name}."):
            source = Path(module.module_finder.find_spec(module.name).origin).read_text()
            if "Deprecation(" in source:
                importlib.import_module(module.name)
    return {it.old: it for it in Deprecation.declared}


def test_the_page_and_these_tests_have_exactly_the_declared_deprecations(declared):
    section = PAGE.split("## Deprecated names")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(.+?)` \| (.+?) \| `(.+?)` \|", section, re.MULTILINE)
    assert sorted(rows) == sorted((it.old, it.since, it.replacement) for it in declared.values())
    assert USES.keys() == declared.keys()


@pytest.mark.parametrize("name", USES)
def test_an_old_spelling_works_and_warns_its_caller_once(declared, name, monkeypatch):
    (old, new), deprecation = USES[name], declared[name]
    monkeypatch.setattr(deprecation, "warned", False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected = new()
        assert not caught
        assert old() == old() == expected
    (warning,) = caught
    assert (warning.category, warning.filename) == (DeprecationWarning, __file__)
    assert re.fullmatch(r"[\w-]+ \d+\.\d+\.\d+", deprecation.since)
    assert all(
        it in str(warning.message) for it in (name, deprecation.since, deprecation.replacement)
    )


@pytest.mark.parametrize("module", ["moe_a2a", "ep_backends"])
@pytest.mark.parametrize(
    ("name", "replacement"),
    [
        ("MoeAlltoAll", "NVLinkOneSidedAlltoAll"),
        ("MnnvlMoe", "NVLinkTwoSidedAlltoAll"),
        ("MoEAlltoallInfo", "moe_prepare"),
    ],
)
def test_a_removed_class_names_its_replacement(module, name, replacement):
    with pytest.raises(ImportError, match=f"{module} has no {name}.*{replacement}") as caught:
        exec(f"from {module} import {name}", {})
    for suggested in re.findall(r"(?:ep_backends|moe_a2a)\.\w+", str(caught.value)):
        assert callable(pkgutil.resolve_name(suggested))
    assert re.search(rf"^## .*`{name}`", PAGE, re.MULTILINE)


@pytest.mark.parametrize("module", [moe_a2a, ep_backends])
def test_other_missing_names_are_attribute_errors(module):
    assert not hasattr(module, "misspelt")


def test_a_mask_takes_its_ranks_under_either_name():
    for keyword in "ranks", "active_ranks":
        assert of_a_backend(lambda it, name=keyword: it.active_rank_mask(**{name: [0]}))[0] == 1
    for arguments in {}, {"ranks": [0], "active_ranks": [0]}:
        with pytest.raises(TypeError, match="either ranks or active_ranks"):
            of_a_backend(lambda it, given=arguments: it.active_rank_mask(**given))


@pytest.mark.parametrize("name", ["INT4", "MXINT4"])
def test_a_format_of_weights_is_refused_for_rows(name):
    with pytest.raises(ValueError, match="not a QuantFormat for rows"):
        ep_backends.MoEEpCommParams(4, 2, 4, 64, dispatch_format=ep_backends.QuantFormat[name])
