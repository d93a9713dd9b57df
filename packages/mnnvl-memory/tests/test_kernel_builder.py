import contextlib
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from mnnvl_memory import BuildError, _cli, kernels
from mnnvl_memory._memory import hosts
from mnnvl_memory.kernels import KernelLibrary, _cache, _library, _nvcc
from mnnvl_memory.local import run_ranks

EXPORTS_TWICE = """
#include <tvm/ffi/c_api.h>
__global__ void nothing() {}
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_twice(void*, const TVMFFIAny* args, int32_t,
                                                  TVMFFIAny* result) {
  result->type_index = kTVMFFIInt;
  result->v_int64 = 2 * args[0].v_int64;
  return 0;
}
"""
WRITES_ITS_OUTPUT = 'for last; do :; done; echo built > "$last"'


def script_nvcc(home, body, version="13.0", targets=(90, 100, 103, 120)):
    """A compiler that logs its calls in `home/calls`, and then runs the shell code `body`."""
    path = home / "bin/nvcc"
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_suffix(".new")  # The old script may still be running.
    known = " ".join(f"compute_{it}" for it in targets)
    scratch.write_text(
        f'#!/bin/sh\n[ "$1" = --version ] && echo "release {version}," && exit\n'
        f'[ "$1" = --list-gpu-arch ] && echo {known} && exit\n'
        f'echo "$@" >> {home}/calls\n{body}\n'
    )
    scratch.chmod(0o755)
    return scratch.replace(path)


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.setenv("MNNVL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("MNNVL_NO_COMPILE", raising=False)
    source = tmp_path / "sources/twice.cu"
    source.parent.mkdir()
    source.write_text(EXPORTS_TWICE)
    return KernelLibrary("twice", [source])


@pytest.fixture
def only_a_script_nvcc(tmp_path, monkeypatch):
    path = script_nvcc(tmp_path, WRITES_ITS_OUTPUT)
    monkeypatch.setattr(_nvcc, "_candidates", lambda: [path])


@pytest.fixture
def no_nvcc(monkeypatch):
    monkeypatch.setattr(_nvcc, "_candidates", list)


def build_and_call(context, library):
    context.comm.barrier()
    return _library._load_module(library.build("sm_90a")).twice(context.rank)


@pytest.mark.slow
def test_eight_processes_on_an_empty_cache_compile_once(library, tmp_path, monkeypatch):
    real = _nvcc.find_nvcc(library.minimum_nvcc, "sm_90a").path
    script_nvcc(tmp_path, f'exec {real} "$@"')
    (tmp_path / "lib").symlink_to(real.parents[1] / "lib")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    results = run_ranks(build_and_call, 8, library, mode="processes", device="cpu")
    assert results == [2 * rank for rank in range(8)]
    calls = (tmp_path / "calls").read_text()
    assert (calls.count(" -c "), calls.count(" -shared ")) == (1, 1)


def build_in(environment, library):
    os.environ.update(environment)
    library.build("sm_90a")


def test_a_killed_builder_and_its_orphaned_compiler_spoil_nothing(library, tmp_path, monkeypatch):
    gate = tmp_path / "gate"
    os.mkfifo(gate)
    script_nvcc(tmp_path, f"read line < {gate}; {WRITES_ITS_OUTPUT}")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    starter = multiprocessing.get_context("forkserver")
    builder = starter.Process(target=build_in, args=(dict(os.environ), library))
    builder.start()
    with gate.open("w"):  # Opens once the compiler runs, and holds it until the end.
        os.kill(builder.pid, signal.SIGKILL)
        builder.join()
        assert not library.path("sm_90a").exists()
        script_nvcc(tmp_path, WRITES_ITS_OUTPUT)
        built = library.build("sm_90a")
        orphan, *later = (it.split()[-1] for it in (tmp_path / "calls").read_text().splitlines())
        assert orphan not in later
    assert built.read_text() == "built\n"
    assert not [it for it in built.parent.iterdir() if it.is_dir()]


def test_the_cache_is_keyed_on_contents_and_not_on_paths(library, tmp_path):
    before = library.path("sm_90a")
    moved = library.sources[0].parent.rename(tmp_path / "elsewhere")
    library = replace(library, sources=[moved / "twice.cu"])
    assert library.path("sm_90a") == before
    paths = {before, library.path("sm_100a"), replace(library, defines={"A": 1}).path("sm_90a")}
    (moved / "header.cuh").write_text("// new")
    paths.add(library.path("sm_90a"))
    (moved / "twice.cu").write_text("// changed")
    paths.add(library.path("sm_90a"))
    assert len(paths) == 5


def test_the_key_covers_headers_of_any_name_and_the_compilers_variables(library, monkeypatch):
    source = library.sources[0]
    source.write_text('#include "../tables.inc"')
    paths = set()
    for text in "12":
        (source.parent.parent / "tables.inc").write_text(text)
        paths.add(library.path("sm_90a"))
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "--use_fast_math")
    paths |= {library.path("sm_90a"), replace(library, constants={"kOne": 1}).path("sm_90a")}
    assert len(paths) == 4


@pytest.mark.usefixtures("only_a_script_nvcc")
@pytest.mark.parametrize("damage", ["", "buil", "wrong\n"])
def test_a_damaged_entry_is_rebuilt_or_named(library, monkeypatch, damage):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(_library, "_load_module", Path.read_text)
    library.build("sm_90a").write_text(damage)
    monkeypatch.setenv("MNNVL_NO_COMPILE", "1")
    with pytest.raises(BuildError, match="twice is damaged"):
        library.load(torch.device("cuda", 0))
    monkeypatch.setenv("MNNVL_NO_COMPILE", "false")
    assert library.load(torch.device("cuda", 0)) == "built\n"


def test_a_constant_that_differs_fails_the_build(library):
    library.sources[0].write_text("constexpr int kOne = 2;\n")
    with pytest.raises(BuildError, match=r"(?s)compiling twice failed.*kOne"):
        replace(library, constants={"kOne": 1}).build("sm_90a")


def test_a_mirror_that_differs_fails_the_build_and_leaves_no_module(library):
    class Mirror(ctypes.Structure):
        _fields_ = (("b", ctypes.c_int), ("a", ctypes.c_int))

    library.sources[0].write_text("struct Pair { int a; int b; };\n")
    library = replace(library, mirrors={"Pair": Mirror})
    with pytest.raises(BuildError, match=r"(?s)compiling twice failed.*offsetof\(Pair, b\)"):
        library.build("sm_90a")
    assert not library.path("sm_90a").exists()


@pytest.mark.usefixtures("only_a_script_nvcc")
def test_no_compile_loads_what_was_built_ahead_and_builds_nothing(library, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (10, 0))
    monkeypatch.setattr(_library, "_load_module", Path.read_text)
    monkeypatch.setenv("MNNVL_NO_COMPILE", "1")
    with pytest.raises(BuildError, match="run `mnnvl-memory build --arch sm_100a`"):
        library.load(torch.device("cuda", 0))
    assert not kernels.cache_directory().exists()
    library.build("sm_100a")
    monkeypatch.setattr(_nvcc, "_candidates", list)
    assert library.load(torch.device("cuda", 0)) == "built\n"


@pytest.mark.usefixtures("no_nvcc")
def test_a_missing_compiler_says_what_to_install(library):
    with pytest.raises(BuildError, match=r"none was found.*pip install 'mnnvl-memory\[cuda\]'"):
        library.build("sm_90a")


def test_the_wheels_compiler_is_taken_when_the_systems_is_too_old(tmp_path, monkeypatch):
    system = script_nvcc(tmp_path / "system", "", "13.0")
    wheel = script_nvcc(tmp_path / "nvidia/cu13", "", "99.1")
    monkeypatch.setattr(_nvcc, "_driver_major", lambda: None)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "system"))
    monkeypatch.syspath_prepend(tmp_path)
    assert _nvcc.find_nvcc((13, 0), "sm_90a").path == system
    assert _nvcc.find_nvcc((99, 0), "sm_90a") == (wheel, (99, 1))


@pytest.fixture
def machine(library, tmp_path, monkeypatch):
    """Sets a GPU, a driver and compilers, and gives the version of the one whose kernels load."""
    compilers = {
        "12.8": script_nvcc(tmp_path / "old", WRITES_ITS_OUTPUT, "12.8", (90, 100)),
        "13.0": script_nvcc(tmp_path / "new", WRITES_ITS_OUTPUT),
    }
    monkeypatch.setattr(_library, "_load_module", lambda path: path.stem[-4:].replace("_", "."))

    def load(capability, driver_major, *versions):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(_nvcc, "_driver_major", lambda: driver_major)
        monkeypatch.setattr(_nvcc, "_candidates", lambda: [compilers[it] for it in versions])
        return library.load(torch.device("cuda", 0))

    return load


def test_the_compiler_is_one_that_knows_the_gpu(machine):
    with pytest.raises(BuildError, match=r"needs nvcc 13.0 .* is 12.8, which lacks sm_103a"):
        machine((10, 3), 13, "12.8")
    assert machine((10, 3), 13, "12.8", "13.0") == "13.0"
    assert machine((10, 0), 13, "12.8", "13.0") == "12.8"


def test_neither_a_compiler_nor_a_cache_is_taken_if_the_driver_is_too_old(machine, monkeypatch):
    assert machine((9, 0), 13, "13.0") == "13.0"
    for no_compile in "10":
        monkeypatch.setenv("MNNVL_NO_COMPILE", no_compile)
        with pytest.raises(BuildError, match=r"nvcc 13 do not load .* CUDA 12: install .*580"):
            machine((9, 0), 12, "13.0")
    assert machine((9, 0), 12, "13.0", "12.8") == "12.8"


@pytest.mark.parametrize("receipt_is_late", [False, True])
def test_hosts_that_no_lock_joins_each_build_and_keep_the_first_entry(
    tmp_path, monkeypatch, receipt_is_late
):
    monkeypatch.setattr(_cache.filelock, "FileLock", lambda *_: contextlib.nullcontext())
    entry, receipt, held_back = (tmp_path / it for it in ("entry.so", "entry.json", "held"))

    def build(text, meanwhile, scratch):
        meanwhile()
        (scratch / "module.so").write_text(text)  # No two builds give the same bytes.
        return scratch / "module.so"

    def overtake():
        monkeypatch.setattr(hosts, "machine", lambda: "another")
        _cache.ensure(entry, lambda scratch: build("first", lambda: None, scratch))
        if receipt_is_late:
            receipt.rename(held_back)

    _cache.ensure(entry, lambda scratch: build("second", overtake, scratch))
    if receipt_is_late:
        held_back.rename(receipt)
    assert (entry.read_text(), _cache.is_intact(entry)) == ("first", True)
    assert {*tmp_path.iterdir()} == {entry, receipt}


def test_an_unwritable_cache_says_what_to_set(library, monkeypatch):
    monkeypatch.setenv("MNNVL_CACHE_DIR", str(library.sources[0] / "below a file"))
    with pytest.raises(BuildError, match="set MNNVL_CACHE_DIR"):
        library.build("sm_90a")


@pytest.fixture
def build_command(library, tmp_path, monkeypatch):
    """Runs `mnnvl-memory build` with one installed package, which has two libraries."""
    blackwell = replace(library, name="new", architectures=["sm_100a"], minimum_nvcc=(13, 4))
    monkeypatch.setattr(sys.modules[__name__], "libraries", lambda: [library, blackwell], False)
    metadata = tmp_path / "site/example-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: example\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[example]\nexample = {__name__}:libraries\n")
    monkeypatch.syspath_prepend(metadata.parent)
    monkeypatch.setattr(_cli, "_KERNELS_GROUP", "example")
    return lambda *options: CliRunner().invoke(_cli.app, ["build", *options])


@pytest.mark.usefixtures("only_a_script_nvcc")
def test_the_build_command_builds_what_fits_and_says_what_it_skips(build_command, library):
    library.build("sm_100a")
    result = build_command("--arch", "sm_100a", "--arch", "sm_120a")
    assert result.exit_code == 0
    assert result.output.splitlines()[:4] == [
        "found twice for sm_100a",
        "built twice for sm_120a",
        "skipped new for sm_100a: it needs nvcc 13.4, not 13.0",
        "skipped new for sm_120a: it is for sm_100a only",
    ]
    assert build_command().exit_code == 0
    assert all(library.path(it).exists() for it in kernels.ARCHITECTURES)


@pytest.mark.usefixtures("only_a_script_nvcc")
def test_the_strict_build_command_fails_on_an_old_compiler_only(build_command):
    assert build_command("--strict", "--arch", "sm_90a").exit_code == 0
    assert "new: compiling kernels needs nvcc 13.4" in str(build_command("--strict").exception)


@pytest.mark.usefixtures("no_nvcc")
def test_the_build_command_refuses_a_bad_target_and_a_missing_compiler(build_command):
    assert [build_command("--arch", it).exit_code for it in ("sm_80a", "hopper")] == [2, 2]
    assert "none was found" in str(build_command().exception)


IMPORTS_EVERYTHING = """
import importlib, pathlib, pkgutil, sys, torch

def drivers():
    maps = pathlib.Path("/proc/self/maps").read_text()
    return [name for name in ("libcuda.so", "libnvidia-ml.so") if name in maps]

before, started = drivers(), []
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and started.append(args))
import mnnvl_memory
for module in pkgutil.iter_modules(mnnvl_memory.__path__):
    importlib.import_module(f"mnnvl_memory.{module.name}")
assert drivers() == before and not torch.cuda.is_initialized(), drivers()
assert not started and "mpi4py.MPI" not in sys.modules, started
"""


def test_importing_touches_no_driver_and_starts_no_compiler():
    subprocess.run([sys.executable, "-c", IMPORTS_EVERYTHING], check=True)


def test_a_build_can_leave_its_ptx_which_is_compiled_again_only_for_a_changed_source(
    library, monkeypatch
):
    library.build("sm_90a", keep_ptx=True)
    with monkeypatch.context() as patch:
        patch.setattr(KernelLibrary, "_nvcc", None)
        assert "nothing" in library.ptx("sm_90a")
    library.sources[0].write_text("__global__ void renamed() {}")
    assert "renamed" in library.ptx("sm_90a")
