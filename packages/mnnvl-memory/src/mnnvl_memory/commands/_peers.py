"""What `bench --against` times beside us: FlashInfer and torch.distributed."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .._errors import SetupError
from ..local import RankContext
from ..votes import allgather
from ._isolation import ChildFailedError, run_isolated
from ._output import progress

#: Yields, for each size, the microseconds of a round whose result it has checked, and what ran.
_Timings = Callable[[RankContext], Iterator[tuple[float, str]]]

_FLASHINFER_DEVICES = ("cuda",)


@dataclass(frozen=True)
class PeerResult:
    """A baseline's times, from the smallest size on. If some are missing, `reason` says why."""

    name: str
    #: Its version, and the backend that ran.
    path: str = ""
    microseconds: tuple[float, ...] = ()
    reason: str = ""


class FlashInfer:
    """The installed FlashInfer, without anything that our plugins have put in its place."""

    def __init__(self, device: torch.device) -> None:
        self.version = str(importlib.import_module("flashinfer").__version__)
        if device.type not in _FLASHINFER_DEVICES:
            raise RuntimeError("FlashInfer needs GPUs, and these ranks are on the CPU")

    def find(self, name: str) -> Any:
        """A class or function, such as "comm.allreduce_fusion"."""
        module, _, attribute = name.rpartition(".")
        found = getattr(importlib.import_module(f"flashinfer.{module}"), attribute)
        self._require_own(name, inspect.unwrap(found))
        return found

    def create(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call a class or a factory. A factory's registry may hold our backends too."""
        created = self.find(name)(*args, **kwargs)
        self._require_own(f"the result of {name}", type(created))
        return created

    @staticmethod
    def _require_own(what: str, definition: Any) -> None:
        if definition.__module__.partition(".")[0] != "flashinfer":
            raise RuntimeError(f"{what} is not FlashInfer's own, but from {definition.__module__}")


def _time_peer(
    context: RankContext, name: str, timings: _Timings, timeout_sec: float
) -> PeerResult:
    times, paths, reason = [], [], ""
    try:
        for microseconds, path in run_isolated(context, timings, timeout_sec):
            times.append(microseconds)
            paths.append(path)
    except (ChildFailedError, SetupError) as failure:
        reason = str(failure)
    return PeerResult(name, "; ".join(dict.fromkeys(paths)), tuple(times), reason)


def time_peers(
    context: RankContext, *, flashinfer: _Timings, torch_distributed: _Timings, timeout_sec: float
) -> list[PeerResult]:
    """Time each baseline in new processes on the ranks' devices. Collective, with equal results.

    The functions must be picklable. They may raise on any rank, crash or hang, and need not clean
    up. Their context's process group has NCCL if each rank has a GPU of its own.
    """
    if context.device.type == "cuda":
        torch.cuda.empty_cache()
    is_installed = importlib.util.find_spec("flashinfer") is not None
    installed = allgather(context.comm, "looking for FlashInfer", is_installed)
    peers = {"FlashInfer": flashinfer, "torch.distributed": torch_distributed}
    results = []
    if lacking := [rank for rank, it in enumerate(installed) if not it]:
        where = f" on ranks {lacking}" if any(installed) else ""
        reason = f"not installed{where}: run `pip install flashinfer-python`"
        results.append(PeerResult("FlashInfer", reason=reason))
        del peers["FlashInfer"]
    for name in progress(context, peers, "Timing the baselines"):
        results.append(_time_peer(context, name, peers[name], timeout_sec))
    return results
