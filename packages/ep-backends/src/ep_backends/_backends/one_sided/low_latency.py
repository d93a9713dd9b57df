"""The one-sided backend as DeepEP's low-latency mode needs it: with hooks, holders and a mask."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from mnnvl_memory import CommBackend, settings
from moe_a2a.grouping import GroupedRows, GroupLayout
from moe_a2a.one_sided import Options

from ..._params import MoEEpDispatchResult
from ..rounds import OpenRound
from .backend import NVLinkOneSidedAlltoAll
from .config import OneSidedConfig


def close_unused(backend: NVLinkOneSidedAlltoAll) -> None:
    """End the open round without a result."""
    backend.combine(backend.get_combine_input_buffer(torch.bfloat16, hidden_size=1))


class LowLatencyBackend(NVLinkOneSidedAlltoAll):
    """It has a workspace to itself, so the open round is always its own."""

    @property
    def holder(self) -> object:
        """What the round that has not been combined was given to; None if there is no such."""
        round = self._round
        return None if round is None or round.unfinished == "combine" else round.holder

    @property
    def is_free(self) -> bool:
        return self._round is None

    def give_round_to(self, holder: object) -> None:
        self._open_round.holder = holder

    def hook(self) -> Callable[[], None]:
        """A function that finishes the call just sent, unless that has happened."""
        round = self._open_round
        call = round.unfinished

        def hook() -> None:
            if not self._owner.is_destroyed and self._round is round and round.unfinished == call:
                self.wait()

        return hook

    def finish(self) -> None:
        """Wait for the call that has only been sent, if there is one."""
        if (round := self._round) is not None and round.unfinished:
            self.wait()

    def vacate(self) -> None:
        self.finish()
        if not self.is_free:
            close_unused(self)

    def once_received(self, action: Callable[[], Any]) -> None:
        self._open_round.once_received(torch.inference_mode()(action))

    def group(
        self, received: MoEEpDispatchResult, layout: GroupLayout, ids: torch.Tensor
    ) -> GroupedRows:
        """Go on with a plain dispatch as if it had been a grouped one, with weights."""
        return self._group(received, layout, ids, True).result

    def take_row_weights(self, shape: tuple[int, ...]) -> torch.Tensor:
        """For each grouped row, the weight that came with it. The combine then does not use it."""
        grouped = self._open_round.grouped
        assert grouped is not None
        self._open_round.grouped = grouped._replace(has_weights=False)
        by_row = torch.zeros(grouped.shape.numel() + 1, dtype=torch.float32, device=self.device)

        def take() -> None:
            rows, weights = grouped.picks[..., 0], grouped.picks[..., 1].view(torch.float32)
            is_usable = weights == weights  # NaN stands for a pick without a row, and stays.
            by_row[torch.where(is_usable, rows, -1).long()] = weights  # -1 is the spare element.
            weights.masked_fill_(is_usable, 1.0)

        self.once_received(take)
        return by_row[:-1].view(shape)

    @property
    def _round(self) -> OpenRound | None:
        return self._owner.workspace.rounds.open

    @property
    def _open_round(self) -> OpenRound:
        assert self._round is not None
        return self._round

    def _choose_kernels(
        self, comm: CommBackend, config: OneSidedConfig, fence_only: Options
    ) -> Options:
        # It runs on the caller's one stream, whatever its workspace's name suggests.
        options = fence_only._replace(shares_gpu=settings.NUM_SMS.read() is not None)
        return super()._choose_kernels(comm, config, options)


class ShrinkingBackend(LowLatencyBackend):
    """It leaves out a rank that is late by half the timeout, and goes on."""

    def left_out(self) -> torch.Tensor:
        return self._exchange.left_out()

    def leave_out(self, rank: int, left_out: bool) -> None:
        self.vacate()
        self._exchange.leave_out(rank, left_out)

    def restart(self) -> None:
        workspace = self._owner.workspace
        workspace.restart_alone(self._exchange.restart)
        workspace.rounds.open = None

    def _choose_kernels(
        self, comm: CommBackend, config: OneSidedConfig, fence_only: Options
    ) -> Options:
        self.left_out()  # Loads torch's kernels while no rank is waiting.
        return fence_only._replace(shares_gpu=config.num_sms is not None, drops_late_ranks=True)
