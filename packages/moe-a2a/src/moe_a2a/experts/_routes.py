"""Which slot serves each pick, where experts have several copies."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import torch

from mnnvl_memory.devices import lasting_bytes
from mnnvl_memory.kernels import LoadedKernels
from mnnvl_memory.sizes import ceil_div

from ._kernels import EXPERTS, THREADS, TICKET_BITS, TOKEN_STEP, Picks, RouteArgs

_TICKETS = 1 << TICKET_BITS
# 2^32 (√2 - 1), so that ranks with one token each spread over the tickets too.
_RANK_STEP = 0x6A09E667


class Routes:
    """A table on the device, at an address that never changes, so captured graphs follow it."""

    def __init__(self, experts: int, rank: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._table = torch.full((experts, _TICKETS), -1, dtype=torch.int32, device=device)
        self._phase = rank * _RANK_STEP % 2**32
        self._kernels = LoadedKernels(EXPERTS, device) if device.type == "cuda" else None

    @staticmethod
    @functools.cache
    def fixed(slots: tuple[int, ...], device: torch.device) -> Routes:
        """Each expert's one slot, or -1. The table lasts, through an engine's sleep mode too."""
        routes = Routes(len(slots), 0, device)
        table = lasting_bytes(routes._table.nbytes, device).view(torch.int32)
        routes._table = table.view_as(routes._table)
        routes.write([{} if slot < 0 else {slot: 1.0} for slot in slots])
        return routes

    def write(self, shares: Sequence[Mapping[int, float]]) -> None:
        """For each expert, the part of its picks that each slot serves. None drops its picks."""
        table = []
        for slots in shares:
            row: list[int] = []
            served, whole = 0.0, sum(slots.values())
            for slot, share in slots.items():
                served += share
                row += [slot] * (round(served / whole * _TICKETS) - len(row))
            table.append(row or [-1] * _TICKETS)
        self._table.copy_(torch.tensor(table, dtype=torch.int32, device="cpu"))

    def picks(self, ids: torch.Tensor) -> Picks:
        """For a kernel that looks up the slots of contiguous `ids` itself."""
        return Picks.of(ids, len(self._table), self._table.data_ptr(), self._phase)

    def __call__(self, ids: torch.Tensor) -> torch.Tensor:
        """The int32 slots for int32 or int64 `ids`, `[tokens, top_k]`."""
        experts = len(self._table)
        if self._kernels is None:
            tokens = torch.arange(len(ids), device=ids.device)[:, None]
            tickets = (tokens * TOKEN_STEP + self._phase) % 2**32 >> 32 - TICKET_BITS
            slots = self._table[ids.clamp(0, experts - 1), tickets]
            return slots.masked_fill((ids < 0) | (ids >= experts), -1)
        ids = ids.contiguous()
        slots = ids.new_empty(ids.shape, dtype=torch.int32)
        if picks := ids.numel():
            args = RouteArgs(self.picks(ids), slots.data_ptr())
            self._kernels.launch("route", args, ceil_div(picks, THREADS), THREADS)
        return slots
