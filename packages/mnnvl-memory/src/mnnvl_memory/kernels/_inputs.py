"""Finds the files that a build reads, without running the compiler."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def digest_of_sources(sources: Sequence[Path], header_dirs: Sequence[Path]) -> str:
    """Changes with the sources and all that they may include, and not with where they lie.

    Includes are followed whatever their suffix. One that a macro names cannot be, so every `.cuh`
    file within reach counts too.
    """
    folders = dict.fromkeys([*header_dirs, *(source.parent for source in sources)])
    pending = [(source.name, source) for source in sources]
    for folder in folders:
        pending += [(str(it.relative_to(folder)), it) for it in sorted(folder.rglob("*.cuh"))]
    digest, seen = hashlib.sha256(), set()
    for name, file in pending:
        if file.resolve() in seen:
            continue
        seen.add(file.resolve())
        text = file.read_bytes()
        digest.update(os.fsencode(name) + hashlib.sha256(text).digest())
        for included in map(os.fsdecode, _INCLUDE.findall(text)):
            places = (folder / included for folder in (file.parent, *header_dirs))
            pending += [(included, place) for place in places if place.is_file()]
    return digest.hexdigest()
