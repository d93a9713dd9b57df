"""Finds a CUDA compiler."""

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

OLDEST_NVCC = (12, 8)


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
def _version(path: Path) -> tuple[int, int] | None:
    try:
        banner = subprocess.run([path, "--version"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    release = re.search(r"release (\d+)\.(\d+)", banner.stdout)
    return (int(release[1]), int(release[2])) if release else None


def find_nvcc(minimum: tuple[int, int]) -> Nvcc:
    """The first nvcc of at least `minimum`: in CUDA_HOME, on PATH, or from NVIDIA's wheels."""
    too_old = []
    for path in _candidates():
        if version := _version(path):
            if version >= minimum:
                return Nvcc(path, version)
            too_old.append(f"{path} is {version[0]}.{version[1]}")
    raise BuildError(
        f"compiling kernels needs nvcc {minimum[0]}.{minimum[1]} or later "
        f"({', '.join(too_old) or 'none was found'}): run `pip install 'mnnvl-memory[cuda]'`, or "
        "install the CUDA toolkit and set CUDA_HOME"
    )
