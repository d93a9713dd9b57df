"""Compiles CUDA sources into tvm-ffi modules, once for each content and architecture."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.metadata
import logging
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from .._errors import BuildError
from . import _cache
from ._inputs import digest_of_sources
from ._mirrors import assertions
from ._nvcc import OLDEST_NVCC, driver_runs, find_nvcc, require_driver_runs

logger = logging.getLogger(__package__)

ARCHITECTURES = ("sm_90a", "sm_100a", "sm_103a")
_SHARED_HEADERS = Path(__file__).parents[1] / "include"
_FLAGS = ("-std=c++17", "-O3", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-fvisibility=hidden")
# torch pins the wheel that holds the runtime's headers, so nvcc's own wheels can be newer.
_ALLOW_OLDER_RUNTIME = "-DCCCL_DISABLE_CTK_COMPATIBILITY_CHECK"
_NO_COMPILER = "no_nvcc"
_NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")


def architecture_of(device: torch.device) -> str:
    """The nvcc target for `device`, such as "sm_90a"."""
    major, minor = torch.cuda.get_device_capability(device)
    if major < 9:
        raise BuildError(f"the kernels need SM90 or later, but {device} is SM{major}{minor}")
    return f"sm_{major}{minor}a"


@dataclass(frozen=True)
class KernelLibrary:
    """CUDA sources that form one loadable module.

    Each source compiles on its own and sees `<mnnvl/...>`, its own folder and `include_dirs`.
    `mirrors` maps C++ struct names to the ctypes structures that stand for them in Python, and
    `constants` maps C++ constants and enumerators to their values in Python. The first source must
    declare all of them, and fails to compile if a pair differs.
    """

    name: str
    sources: Sequence[Path]
    defines: Mapping[str, int | str] = field(default_factory=dict)
    include_dirs: Sequence[Path] = ()
    mirrors: Mapping[str, type[ctypes.Structure]] = field(default_factory=dict)
    architectures: Sequence[str] = ARCHITECTURES
    minimum_nvcc: tuple[int, int] = OLDEST_NVCC
    constants: Mapping[str, int] = field(default_factory=dict)

    def load(self, device: torch.device) -> Any:
        """The module for `device`, built first if need be. Its functions are attributes."""
        architecture = architecture_of(device)
        if built := self.find(architecture):
            return _load_module(built)
        if not _cache.compiling_allowed():
            for brought in self._intact_builds(architecture):
                require_driver_runs(_nvcc_major_of(brought))
            state = "damaged" if self.path(architecture).exists() else "not built"
            raise BuildError(
                f"{self.name} is {state} for {architecture} in {_cache.cache_directory()} and "
                f"MNNVL_NO_COMPILE is set: run `mnnvl-memory build --arch {architecture}`"
            )
        require_driver_runs(find_nvcc(self.minimum_nvcc, architecture).version[0])
        return _load_module(self.build(architecture))

    def find(self, architecture: str) -> Path | None:
        """An intact build that the driver can load, by any nvcc: a cache may be brought along."""
        builds = self._intact_builds(architecture)
        return next((it for it in builds if driver_runs(_nvcc_major_of(it))), None)

    def path(self, architecture: str) -> Path:
        """Where a build here would lie. The name depends on contents, never on source paths."""
        inputs = (
            importlib.metadata.version("apache-tvm-ffi"),
            os.uname().machine,
            self._flags(architecture),
            [os.environ.get(name, "") for name in _NVCC_VARIABLES],
            assertions(self.mirrors, self.constants),
            digest_of_sources(self.sources, self._header_dirs()),
        )
        key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]
        try:
            compiler = "nvcc{}_{}".format(*find_nvcc(self.minimum_nvcc, architecture).version)
        except BuildError:
            compiler = _NO_COMPILER
        return _cache.cache_directory() / f"{self.name}-{architecture}-{key}-{compiler}.so"

    def build(self, architecture: str, *, keep_ptx: bool = False) -> Path:
        """Compile for `architecture` unless that is done already. Needs no GPU.

        With `keep_ptx`, a compilation also leaves in the cache what `ptx` returns.
        """
        path = self.path(architecture)
        if path.stem.endswith(_NO_COMPILER) and (brought := self.find(architecture)):
            return brought
        _cache.ensure(path, functools.partial(self._compile_and_link, architecture, keep_ptx))
        return path

    def fits(self, architecture: str) -> bool:
        """Whether this is meant for `architecture`. One for all of `ARCHITECTURES` is portable."""
        return architecture in self.architectures or set(ARCHITECTURES) <= set(self.architectures)

    def ptx(self, architecture: str) -> str:
        """The PTX of all sources, to see which instructions a build holds."""
        return "".join(self._ptx_of(source, architecture) for source in self.sources)

    def _ptx_of(self, source: Path, architecture: str) -> str:
        cached = self._ptx_path(source, architecture)
        if not cached.exists():
            cached.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cached.parent) as scratch:
                output, arguments = (
                    Path(scratch, cached.name),
                    self._compile_arguments(architecture),
                )
                self._nvcc(architecture, *arguments, "-ptx", source, "-o", output)
                output.replace(cached)
        return cached.read_text()

    def _ptx_path(self, source: Path, architecture: str) -> Path:
        return replace(self, sources=[source]).path(architecture).with_suffix(".ptx")

    def _intact_builds(self, architecture: str) -> Iterator[Path]:
        own = self.path(architecture)
        others = sorted(own.parent.glob(f"{own.stem.rpartition('-')[0]}-nvcc*.so"), reverse=True)
        return filter(_cache.is_intact, [own, *others])

    def _header_dirs(self) -> list[Path]:
        return [*self.include_dirs, _SHARED_HEADERS]

    def _flags(self, architecture: str) -> list[str]:
        target = f"-gencode=arch={architecture.replace('sm_', 'compute_')},code={architecture}"
        defines = (f"-D{name}={value}" for name, value in sorted(self.defines.items()))
        return [*_FLAGS, target, *defines]

    def _compile_arguments(self, architecture: str) -> list[str]:
        from tvm_ffi import libinfo

        ffi_headers = [libinfo.find_include_path(), libinfo.find_dlpack_include_path()]
        folders = [*self._header_dirs(), *ffi_headers]
        includes = (f"-I{folder}" for folder in folders)
        return [*self._flags(architecture), _ALLOW_OLDER_RUNTIME, *includes]

    def _compile_and_link(self, architecture: str, keep_ptx: bool, scratch: Path) -> Path:
        from tvm_ffi import libinfo

        logger.info("compiling %s for %s", self.name, architecture)
        checked = scratch / self.sources[0].name
        first = f'#include <cstddef>\n#include "{self.sources[0].resolve()}"\n'
        checked.write_text(first + assertions(self.mirrors, self.constants))
        arguments = self._compile_arguments(architecture)
        objects = [scratch / f"{index}.o" for index in range(len(self.sources))]

        def compile_one(source: Path, output: Path) -> None:
            intermediates = output.with_suffix("")
            intermediates.mkdir()
            keep = ["--keep", f"--keep-dir={intermediates}"] if keep_ptx else []
            self._nvcc(architecture, *arguments, *keep, "-c", source, "-o", output)

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(compile_one, [checked, *self.sources[1:]], objects))
        for source, compiled in zip(self.sources, objects, strict=True):
            for ptx in compiled.with_suffix("").glob("*.ptx"):
                ptx.replace(self._ptx_path(source, architecture))
        output = scratch / "module.so"
        ffi_libraries = Path(libinfo.find_libtvm_ffi()).parent
        # NVIDIA's wheels keep the static runtime in lib, where nvcc does not look.
        wheel_libraries = find_nvcc(self.minimum_nvcc, architecture).path.parents[1] / "lib"
        search = [f"-L{ffi_libraries}", f"-L{wheel_libraries}"]
        flags = self._flags(architecture)
        self._nvcc(architecture, *flags, "-shared", *objects, *search, "-ltvm_ffi", "-o", output)
        return output

    def _nvcc(self, architecture: str, *arguments: str | Path) -> str:
        command = [find_nvcc(self.minimum_nvcc, architecture).path, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise BuildError(f"compiling {self.name} failed:\n{result.stderr}{result.stdout}")
        if result.stderr:
            logger.warning("while compiling %s:\n%s", self.name, result.stderr)
        return result.stdout


def _nvcc_major_of(build: Path) -> int:
    return int(build.stem.rpartition("-nvcc")[2].partition("_")[0])


@functools.cache
def _load_module(path: Path) -> Any:
    import tvm_ffi

    return tvm_ffi.load_module(str(path))


def registered_kernels(module: Any) -> dict[str, tuple[int, int]]:
    """For each kernel's name, its address and the size of its arguments."""
    kernels = {}
    for name, address, args_bytes in map(str.split, str(module.list_kernels()).splitlines()):
        if name in kernels:
            raise BuildError(f"two kernels are registered as {name}")
        kernels[name] = int(address), int(args_bytes)
    return kernels
