"""One rank's tiles in the one-launch kernel, by that kernel's `order.cuh` compiled for the CPU."""

from __future__ import annotations

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mnnvl_memory.sizes import ceil_div
from moe_a2a import one_launch
from moe_a2a.one_launch import _abi


class Tile(NamedTuple):
    #: 0 for the first, and 1 for the second.
    gemm: int
    #: Among all of the rank's units.
    unit: int
    column: int


class _Pair(ctypes.Structure):
    _fields_ = (("first", ctypes.c_uint32), ("second", ctypes.c_uint32))


@functools.cache
def _order() -> ctypes.CDLL:
    source, headers = Path(__file__).with_suffix(".cc"), Path(one_launch.__file__).with_name("csrc")
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "schedule.so")
        flags = "-std=c++17", "-shared", "-fPIC", f"-I{headers}"
        subprocess.run(["g++", *flags, source, "-o", built], check=True)
        library = ctypes.CDLL(built)
    library.tile_of_ticket.restype = library.place_in_expert.restype = _Pair
    return library


class Schedule:
    """For a rank whose experts get `picks[source, expert]` rows."""

    def __init__(self, picks: Tensor, unit_rows: int = _abi.TILE_ROWS) -> None:
        self.picks, self.unit_rows = picks, unit_rows
        self._rows = picks.sum(0).tolist()
        self._counts = [ceil_div(it, unit_rows) for it in self._rows]
        #: Each unit's expert, and its number among that expert's.
        self.units = [(it, unit) for it, count in enumerate(self._counts) for unit in range(count)]

    def tiles(self, across: tuple[int, int], blocks: int) -> Iterator[Tile]:
        """In the order of their tickets. `across` is a unit's tiles in each GEMM."""
        for ticket in range(len(self.units) * sum(across)):
            numbered = _order().tile_of_ticket(*across, blocks, len(self.units), ticket)
            gemm, index = numbered.first, numbered.second
            expert, within = self.units[index // across[gemm]]
            first = index // across[gemm] - within
            index -= first * across[gemm]
            placed = _order().place_in_expert(index, self._counts[expert], across[gemm])
            yield Tile(gemm, first + placed.first, placed.second)

    def rows(self, unit: int) -> Tensor:
        """Which of its expert's rows a unit has."""
        expert, within = self.units[unit]
        rows = self._rows[expert]
        found = torch.empty(min(rows - within * self.unit_rows, self.unit_rows), dtype=torch.int64)
        address = ctypes.c_void_p(found.data_ptr())
        _order().rows_of_unit(rows, self.unit_rows, within, len(found), address)
        return found

    def results(self, unit: int) -> Tensor:
        """For each source, how many rows each of the unit's last tiles sends there."""
        ends = self.picks[:, self.units[unit][0]].cumsum(0)
        return torch.bucketize(self.rows(unit), ends, right=True).bincount(minlength=len(ends))
