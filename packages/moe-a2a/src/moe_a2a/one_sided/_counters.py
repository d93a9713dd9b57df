"""What a workspace has done since it was last initialised."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass

import torch

from . import _abi
from ._rank import RankMemory


@dataclass(frozen=True)
class Counters:
    """Counted by the kernels, so replayed graphs count too. Lists are indexed by rank."""

    #: Steps by protocol: "fence", "sentinel" and "cft", or "host" on the CPU.
    dispatches: dict[str, int]
    combines: dict[str, int]
    rows_sent: list[int]
    #: How long this rank has waited for each peer. A straggler stands out on every other rank.
    waited_sec: list[float]


class CounterReader:
    """Reads on a stream of its own, so it neither waits for the rounds nor holds them up."""

    def __init__(self, memory: RankMemory) -> None:
        self._source = memory.region("control")[memory.rank]
        self._ranks = memory.layout.world_size
        on_gpu = self._source.is_cuda
        self._stream = torch.cuda.Stream(self._source.device) if on_gpu else None
        self._copy = torch.empty(
            ctypes.sizeof(_abi.Control), dtype=torch.uint8, device="cpu", pin_memory=on_gpu
        )

    def read(self) -> Counters:
        if self._stream is None:
            self._copy.copy_(self._source)
        else:
            with torch.cuda.stream(self._stream):
                self._copy.copy_(self._source)
        control = _abi.Control.from_address(self._copy.data_ptr())
        names = ("host",) if self._stream is None else _abi.PROTOCOLS
        dispatches, combines = (dict(zip(names, it, strict=False)) for it in control.steps)
        waited_sec = [waited / 1e9 for waited in control.waited_ns[: self._ranks]]
        return Counters(dispatches, combines, control.rows_sent[: self._ranks], waited_sec)
