"""CPU ranks write their rows to their own memory, signal, and read everyone's.

Rounds take two buffers in turn. A rank rewrites one after it has had every peer's signal for the
round between, which each sent after it was done reading.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from mnnvl_memory import PeerMemory
from mnnvl_memory.faults import Fault, FaultMonitor
from mnnvl_memory.host_signals import HostSignals
from mnnvl_memory.modes import own_arithmetic
from mnnvl_memory.sizes import round_up

from .._round.abi import VECTOR_BYTES, Plan
from .._round.epilogues import Epilogue
from .._round.plan import ChannelSpec
from .._round.sources import Source
from .base import FIRST_ROUND, HANDSHAKE, Channel, finish_in_torch


class HostChannel(Channel):
    def __init__(self, memory: PeerMemory, spec: ChannelSpec, monitor: FaultMonitor) -> None:
        super().__init__(spec, monitor)
        self._rank = memory.rank
        self._round = FIRST_ROUND
        with torch.inference_mode(False):
            everything = memory.as_torch_strided_tensor(torch.uint8)
            table, signatures, *self._buffers = everything.split(self.sizes(spec), dim=1)
            self._signatures = signatures.view(torch.int64)
        self._signals = HostSignals(table, self._rank, monitor)

    @staticmethod
    def sizes(spec: ChannelSpec) -> list[int]:
        """Bytes for the signals, the two signatures and the two buffers."""
        # A round that fits takes at least this share of a GPU's buffer for one rank's rows.
        buffer = round_up(spec.buffer_bytes // min(spec.ranks, 2), VECTOR_BYTES)
        return [HostSignals.bytes_per_rank(spec.ranks), 2 * 8, buffer, buffer]

    @torch.inference_mode()  # As a kernel does, it writes to any tensor.
    def run(
        self, plan: Plan, source: Source, epilogue: Epilogue, pdl: bool, trigger_at_end: bool
    ) -> None:
        with own_arithmetic(self._buffers[0].device):
            self._run(plan, source.compute(), epilogue)

    def _run(self, plan: Plan, rows: torch.Tensor, epilogue: Epilogue) -> None:
        rank, everyone, parity = self._rank, self.active_ranks, self._round % 2
        buffers = self._buffers[parity][:, : rows.nbytes]
        parts = [buffer.view(rows.dtype).view(rows.shape) for buffer in buffers]
        with self.monitor.all_or_failed(HANDSHAKE, self._round):
            parts[rank].copy_(rows)
            self._signatures[rank, parity] = plan.signature
            self._signals.post(everyone)
            self.monitor.tally.count_step(0, max(plan.tokens, plan.rows), plan.transport)
            for peer in everyone:
                self.monitor.tally.count_bytes(peer, rows.nbytes)
            self._signals.wait(everyone, HANDSHAKE, self._round)
            for peer, signature in enumerate(self._signatures[:, parity].tolist()):
                if signature != plan.signature:
                    self.monitor.fail(Fault.MISMATCH, peer, HANDSHAKE, self._round)
            self._round += 1
            finish_in_torch(plan, rank, parts, epilogue)

    def reset(self, active_ranks: Sequence[int]) -> None:
        self._signals.reset()
        self._round = FIRST_ROUND
        self.monitor.reset()
