"""The folder of built kernels. An entry counts only while its bytes match its receipt."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import filelock

from .. import settings
from .._errors import BuildError
from .._memory import hosts

_RECEIPT_VERSION = 1
_ABANDONED_AFTER_SEC = 86400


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

    Of the processes of one host, one builds and the others wait. On a network file system the lock
    may not reach other hosts. Each host then builds, and the first to finish supplies the entry.
    """
    if is_intact(entry):
        return
    timeout_sec = settings.SETUP_TIMEOUT_SEC.read()
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(entry.with_suffix(".lock"), timeout_sec):
            if not is_intact(entry):
                _build_and_publish(entry, build)
    except filelock.Timeout:
        raise BuildError(
            f"another process has been building {entry} for over {timeout_sec:g} s: end it, or "
            "raise MNNVL_SETUP_TIMEOUT_SEC"
        ) from None
    except (OSError, NotImplementedError) as error:  # The latter: a file system without locks.
        raise BuildError(
            f"{entry.name} cannot be built in {entry.parent} ({error}): set MNNVL_CACHE_DIR to a "
            "folder that can be written and locked, and has room"
        ) from error


def _build_and_publish(entry: Path, build: Callable[[Path], Path]) -> None:
    # The compiler of a killed builder may still be writing, so no folder is used twice.
    prefix = f"{entry.stem}.building-{hosts.machine()}-"
    _remove_abandoned_scratch(entry, prefix)
    is_damaged = entry.exists()
    with tempfile.TemporaryDirectory(prefix=prefix, dir=entry.parent) as scratch:
        module, receipt = build(Path(scratch)), Path(scratch, "receipt.json")
        receipt.write_text(_receipt_for(module))
        # Another host may be running from its own entry by now, so that one must stay.
        if not is_intact(entry) and _put_in_place(module, entry, is_damaged):
            receipt.replace(entry.with_suffix(".json"))


def _put_in_place(module: Path, entry: Path, is_damaged: bool) -> bool:
    """False if another host was first. Its module is whole, and its receipt will follow."""
    if not is_damaged:
        try:
            os.link(module, entry)  # Unlike a rename, this never replaces a file.
            return True
        except FileExistsError:
            return False
        except OSError:
            pass  # The file system has no hard links.
    module.replace(entry)
    return True


def _remove_abandoned_scratch(entry: Path, own_prefix: str) -> None:
    """The lock proves that this host's are abandoned. Only their age says so of another host's."""
    for folder in entry.parent.glob(f"{entry.stem}.building-*"):
        with suppress(OSError):
            is_old = time.time() - folder.stat().st_mtime > _ABANDONED_AFTER_SEC
            if is_old or folder.name.startswith(own_prefix):
                shutil.rmtree(folder)
