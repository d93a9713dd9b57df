"""Protocol thresholds that `ep-backends bench --tune` measured, kept by hardware and geometry.

Each table is one JSON file in the cache directory. Only rank 0 reads or writes it, so all ranks
use the same thresholds even if their caches differ.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import logging
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from mnnvl_memory import CommBackend
from mnnvl_memory.kernels import cache_directory
from mnnvl_memory.votes import gather
from moe_a2a import Thresholds

from ..._params import MoEEpCommParams

logger = logging.getLogger(__name__)

_VERSION = 1


def geometry_key(params: MoEEpCommParams) -> dict[str, int]:
    return {
        "num_experts": params.num_experts,
        "top_k": params.top_k,
        "dispatch_bytes_per_token": params.dispatch_bytes_per_token,
        "combine_bytes_per_token": params.combine_bytes_per_token,
    }


def _key(comm: CommBackend, device: torch.device, params: MoEEpCommParams) -> dict[str, Any]:
    """What the best thresholds depend on. The capacity is not part of it. Collective."""

    def identify() -> tuple[str, str]:
        if device.type != "cuda":
            return "CPU", ""
        properties = torch.cuda.get_device_properties(device)
        return properties.name, str(properties.uuid)

    names, identities = zip(*gather(comm, "identifying the GPUs", identify), strict=True)
    return {
        "devices": sorted(set(names)),
        # So that ranks which share a GPU never stand in for ranks on real links.
        "gpus": len(set(identities) - {""}),
        "ranks": comm.Get_size(),
        **geometry_key(params),
    }


def _path_of(key: Mapping[str, Any]) -> Path:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return cache_directory() / "tuning" / f"{digest[:20]}.json"


def _parse(data: bytes) -> Thresholds:
    table = json.loads(data)
    if table["version"] != _VERSION:
        raise ValueError(f"it has version {table['version']!r}, and this release reads {_VERSION}")
    values = {it.name: table["thresholds"][it.name] for it in dataclasses.fields(Thresholds)}
    counts = [it for name, it in values.items() if (name, it) != ("sentinel_max_tokens", None)]
    if not all(type(count) is int and count >= 0 for count in counts):
        raise ValueError(f"{values} are not token counts")
    return Thresholds(**values)


def _read(key: Mapping[str, Any]) -> Thresholds:
    path = _path_of(key)
    try:
        thresholds = _parse(path.read_bytes())
    except FileNotFoundError:
        return Thresholds()
    except (OSError, ValueError, KeyError, TypeError) as error:
        logger.warning(
            "using default thresholds, because %s cannot be used (%s: %s): delete it, or run "
            "`ep-backends bench --tune` again",
            *(path, type(error).__name__, error),
        )
        return Thresholds()
    logger.info("using %s from %s", thresholds, path)
    return thresholds


def _write(key: Mapping[str, Any], thresholds: Thresholds) -> Path:
    path = _path_of(key)
    path.parent.mkdir(parents=True, exist_ok=True)
    table = {"version": _VERSION, "key": key, "thresholds": dataclasses.asdict(thresholds)}
    unfinished = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        unfinished.write_text(json.dumps(table, indent=2) + "\n")
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)
    return path


def load_thresholds(comm: CommBackend, device: torch.device, params: MoEEpCommParams) -> Thresholds:
    """Rank 0's table for this hardware and geometry, else the defaults. Collective."""
    key = _key(comm, device, params)
    tables = gather(
        comm, "reading thresholds", lambda: Thresholds() if comm.Get_rank() else _read(key)
    )
    return tables[0]


def store_thresholds(
    comm: CommBackend, device: torch.device, params: MoEEpCommParams, thresholds: Thresholds
) -> Path:
    """Keep rank 0's `thresholds` for later backends, and return the file on rank 0. Collective."""
    key = _key(comm, device, params)
    paths = gather(
        comm,
        "storing thresholds",
        lambda: Path() if comm.Get_rank() else _write(key, thresholds),
        remedy="Set MNNVL_CACHE_DIR to a writable folder.",
    )
    return paths[0]
