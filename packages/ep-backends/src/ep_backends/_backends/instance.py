"""An instance of one of our backends, apart from its rounds: creation, ranks, recovery and end."""

from __future__ import annotations

import abc
import logging
from collections.abc import Hashable, Iterable
from functools import cache, partial
from typing import Any, ClassVar, Generic, TypeVar

import torch

from mnnvl_memory import CommBackend
from mnnvl_memory.comm import as_comm
from moe_a2a import Counters
from moe_a2a.one_sided import mask_tensor

from .._checks import not_offered
from .._contract import MoEEpCommunication
from .._gradients.recorder import Recorder, refusal_of
from .._params import (
    BootstrapConfig,
    MoEEpCommParams,
)
from .agreement import Agreement, agree_on_config
from .owner import WorkspaceOwner
from .rounds import BackendRounds, RoundPlan

logger = logging.getLogger(__name__)

R = TypeVar("R", bound=BackendRounds)
_NOTABLE_BYTES = 1 << 30


@cache  # A model creates one instance for each layer.
def _say_what_grouped_rows_take(ranks: int, params: MoEEpCommParams) -> None:
    rows = ranks * params.max_tokens_per_rank * params.top_k
    if (size := rows * params.hidden_size * params.token_dtype.itemsize) > _NOTABLE_BYTES:
        logger.info(
            "dispatch_grouped returns room for every pick of every rank: at %d tokens per rank, "
            "%.1f GiB of unquantised rows. Pass it max_rows to take less",
            params.max_tokens_per_rank,
            size / 2**30,
        )


class BackendInstance(MoEEpCommunication, Generic[R]):
    _config_type: ClassVar[Any]
    #: The most bytes that a token may take in dispatch, and the most statistics.
    _room: tuple[int, int]

    def __init__(self, bootstrap: BootstrapConfig, params: MoEEpCommParams, config: Any) -> None:
        config = config or self._config_type()
        measure = partial(self._measure, params)
        agreement = agree_on_config(bootstrap, params, config, self._resolve, measure)
        super().__init__(bootstrap, params, config)
        self._identity = object()  # A round that held the instance would keep it alive.
        self._plans: dict[Hashable, RoundPlan] = {}
        self._owner = self._join(agreement)
        is_rounded = bool(getattr(agreement.config, "use_low_precision_combine", False))
        refusal = refusal_of({"use_low_precision_combine": is_rounded})
        handles = self._handle, self._owner.handle
        self._recorder = Recorder(handles, params.invalid_expert_id, refusal)
        try:
            kind = self._start(agreement)
        except BaseException:
            self.destroy()
            raise
        self._plans = self._owner.workspace.rounds.plans.setdefault((params, kind), {})
        if self.ep_rank == 0:
            _say_what_grouped_rows_take(self.ep_size, params)

    def active_rank_mask(
        self, ranks: Iterable[int] | None = None, *, active_ranks: Iterable[int] | None = None
    ) -> torch.Tensor:
        """The `active_rank_mask` argument in which only `ranks`, or `active_ranks`, take part."""
        given = [it for it in (ranks, active_ranks) if it is not None]
        if len(given) != 1:
            raise TypeError("pass either ranks or active_ranks")
        return mask_tensor(given[0], self.ep_size)

    def set_active_ranks(self, ranks: Iterable[int]) -> None:
        """Leave ranks out between rounds. Only the one-sided backends can."""
        raise not_offered(self.backend_name, "set_active_ranks")

    def counters(self) -> Counters:
        """Rounds, tokens, bytes and time waited, read without waiting for the stream."""
        raise not_offered(self.backend_name, "counters")

    def recover(self, active_ranks: Iterable[int], comm_backend: CommBackend) -> None:
        """Start afresh with `active_ranks`, whatever state their rounds were left in.

        Collective over `comm_backend`, a communicator or process group of exactly those ranks.
        Graphs stay valid, and no other rank can write to them: it gets nothing, is not awaited and
        adds zero. A rank that was left out rejoins by taking part in another recovery.
        """
        self._owner.recover(active_ranks, as_comm(comm_backend))
        self._traced_round = None
        lost = sorted(set(range(self.ep_size)) - set(self._owner.workspace.connected_ranks))
        if gone := [expert for rank in lost for expert in self.placement.experts_of(rank)]:
            logger.warning("experts %s are gone with ranks %s: their picks add zero", gone, lost)

    def checkpoint_prepare(self) -> None:
        """Free the physical memory and keep the addresses. Collective; only between rounds."""
        self._owner.checkpoint_prepare()

    def checkpoint_restore(self, comm_backend: CommBackend) -> None:
        """Undo `checkpoint_prepare`. Graphs captured before it replay correctly. Collective."""
        self._owner.checkpoint_restore(comm_backend)

    def check(self) -> None:
        self._owner.check()

    def destroy(self) -> None:
        if self._owner.is_destroyed:
            return
        if getattr(self._owner.workspace.rounds.open, "opener", None) is self._identity:
            self._abandon_round()
        self._plans = {}
        self._owner.destroy()

    # What a backend supplies.

    @classmethod
    def _resolve(cls, config: Any) -> Any:
        """`config`, checked, with the environment's choices where it leaves them open."""
        return config

    @classmethod
    def _measure(cls, params: MoEEpCommParams, device: torch.device, config: Any) -> Any:
        """Raise unless this rank can run the backend. The others are told the result."""

    @abc.abstractmethod
    def _join(self, agreement: Agreement) -> WorkspaceOwner[R]:
        """Find or create the workspace, and set `_room`. Collective."""

    def _start(self, agreement: Agreement) -> Hashable:
        """Finish creation. Instances that return equal values share their plans. Collective."""
        return self._room

    def _abandon_round(self) -> None:
        self._owner.fail(
            "an instance that shares the workspace was destroyed in the middle of a round"
        )


def workspace_owner(backend: BackendInstance[R]) -> WorkspaceOwner[R]:
    """For the parts of this package that are built on a backend. It is no part of the API."""
    return backend._owner
