"""Finds a CUDA compiler whose code this GPU and this driver can run."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .._errors import BuildError
from .._memory import driver

#: The oldest that is taken, for drivers that cannot run code from a later one.
OLDEST_NVCC = (12, 8)
#: The oldest that the kernels are tested with, and so the oldest that we advise.
TESTED_NVCC = (13, 0)


class Nvcc(NamedTuple):
    path: Path
    version: tuple[int, int]


def _candidates() -> Iterator[Path]:
    if home := os.environ.get("CUDA_HOME"):
        yield Path(home, "bin/nvcc")
    if on_path := shutil.which("nvcc"):
        yield Path(on_path)
    yield Path("/usr/local/cuda/bin/nvcc")
    for folder in sys.path:  # NVIDIA's wheels
        yield Path(folder, "nvidia/cu13/bin/nvcc")


@functools.cache
def _ask(path: Path, option: str) -> str:
    try:
        return subprocess.run([path, option], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


@functools.cache
def _driver_major() -> int | None:
    """The major version of CUDA that the driver is for, if this machine has a driver."""
    try:
        return int(driver.call("cuDriverGetVersion")) // 1000 or None
    except RuntimeError:
        return None


def driver_runs(nvcc_major: int) -> bool:
    """Whether this machine's driver loads what an nvcc builds. Without a driver, any will do."""
    return nvcc_major <= (_driver_major() or nvcc_major)


def require_driver_runs(nvcc_major: int) -> None:
    if not driver_runs(nvcc_major):
        raise BuildError(
            f"kernels from nvcc {nvcc_major} do not load with this driver, which is for CUDA "
            f"{_driver_major()}: install a driver for CUDA {nvcc_major} (580 or later for CUDA 13)"
        )


def find_nvcc(minimum: tuple[int, int], architecture: str) -> Nvcc:
    """The first nvcc of at least `minimum` that knows `architecture` and suits the driver.

    It looks in CUDA_HOME, on PATH and in NVIDIA's wheels. If only the driver is too old for one,
    that one is taken, since its kernels may be meant for another machine.
    """
    unfit, for_later_drivers = {}, []
    target = architecture.replace("sm_", "compute_").removesuffix("a")
    for path in _candidates():
        if not (release := re.search(r"release (\d+)\.(\d+)", _ask(path, "--version"))):
            continue
        nvcc = Nvcc(path, (int(release[1]), int(release[2])))
        if nvcc.version < minimum:
            unfit[path] = "{} is {}.{}".format(path, *nvcc.version)
        elif target not in _ask(path, "--list-gpu-arch").split():
            unfit[path] = "{} is {}.{}, which lacks {}".format(path, *nvcc.version, architecture)
        elif driver_runs(nvcc.version[0]):
            return nvcc
        else:
            for_later_drivers.append(nvcc)
    if for_later_drivers:
        return for_later_drivers[0]
    major, minor = max(minimum, TESTED_NVCC)
    raise BuildError(
        f"compiling kernels needs nvcc {major}.{minor} or later "
        f"({', '.join(unfit.values()) or 'none was found'}): run `pip install "
        "'mnnvl-memory[cuda]'`, or install the CUDA toolkit and set CUDA_HOME"
    )
