"""The folder of built kernels. An entry counts only while its bytes match its receipt."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import filelock

from .. import settings
from .._errors import BuildError

_RECEIPT_VERSION = 1


def cache_directory() -> Path:
    """Where built kernels are kept: `MNNVL_CACHE_DIR`, else the user's cache."""
    users_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return settings.CACHE_DIR.read() or users_cache / "mnnvl-stack"


def compiling_allowed() -> bool:
    """False when `MNNVL_NO_COMPILE` forbids compiling at run time."""
    return not settings.NO_COMPILE.read()


def _receipt_for(module: Path) -> str:
    digest = hashlib.sha256(module.read_bytes()).hexdigest()
    return json.dumps({"version": _RECEIPT_VERSION, "sha256": digest})


def is_intact(entry: Path) -> bool:
    """Loading a truncated module can crash the process, so its presence is not enough."""
    try:
        return entry.with_suffix(".json").read_bytes() == _receipt_for(entry).encode()
    except OSError:
        return False


def ensure(entry: Path, build: Callable[[Path], Path]) -> None:
    """Unless `entry` is intact, replace it with the file that `build` makes in a scratch folder.

    Of any number of processes, one builds and the others wait.
    """
    if is_intact(entry):
        return
    timeout_sec = settings.SETUP_TIMEOUT_SEC.read()
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(entry.with_suffix(".lock"), timeout_sec):
            if not is_intact(entry):
                _replace(entry, build)
    except filelock.Timeout:
        raise BuildError(
            f"another process has been building {entry} for over {timeout_sec:g} s: end it, or "
            "raise MNNVL_SETUP_TIMEOUT_SEC"
        ) from None
    except OSError as error:
        raise BuildError(
            f"{entry.name} cannot be built in {entry.parent} ({error}): set MNNVL_CACHE_DIR to a "
            "writable folder"
        ) from error


def _replace(entry: Path, build: Callable[[Path], Path]) -> None:
    # The compiler of a killed builder may still be writing, so no folder is used twice.
    prefix = f"{entry.stem}.building-"
    for abandoned in entry.parent.glob(f"{prefix}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=entry.parent) as scratch:
        module = build(Path(scratch))
        entry.with_suffix(".json").write_text(_receipt_for(module))
        module.rename(entry)
