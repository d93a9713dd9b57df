"""What lives in a backend's workspace, and is shared with it: the one open round."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from moe_a2a.grouping import GroupLayout
from moe_a2a.quantization import Quantization
from moe_a2a.tensors import SUMMABLE_DTYPES, int32_ids

from .._checks import Request
from .._grouping import GroupedRound


@dataclass(eq=False, slots=True)
class RoundPlan:
    """One kind of dispatch, checked once, and the combines and buffers that have followed it."""

    request: Request
    #: The backend's own plan.
    step: Any
    #: Of a grouped dispatch.
    layout: GroupLayout | None = None
    combines: dict[Hashable, Any] = field(default_factory=dict)


class ReturnPlan(NamedTuple):
    """One kind of combine, checked once."""

    output_shape: tuple[int, int]
    output_dtype: torch.dtype
    #: What torch must do to the sum, since the backend has no kernel for it.
    by_torch: Quantization | None
    step: Any


class GroupedPicks(NamedTuple):
    """What a grouped combine sums: `GroupedRows.picks`, and the weights that are given now."""

    table: torch.Tensor
    weights: torch.Tensor | None


@dataclass(eq=False, slots=True)
class OpenRound:
    """All that is known of a round, from its dispatch until its combine has been waited for."""

    #: Stands for the instance that has opened it.
    opener: object
    plan: RoundPlan
    #: The call that was made with `wait=False` and has not been waited for.
    unfinished: str = ""
    after_wait: tuple[Callable[[], object], ...] = ()
    #: Where the rows went, for a backend that does not keep that in its memory.
    routes: Any = None
    grouped: GroupedRound | None = None

    def once_received(self, action: Callable[[], object]) -> None:
        """Do `action` now, or after the wait if the dispatch has only been sent."""
        if self.unfinished:
            self.after_wait += (action,)
        else:
            action()


class BackendRounds(abc.ABC):
    """One rank's end of a backend's protocol. See `mnnvl_memory.workspace.Rounds`."""

    def __init__(self) -> None:
        self.open: OpenRound | None = None
        self.active_ranks: Sequence[int] = ()
        #: For each kind of instance. An engine has one for each layer, and plans a shape once.
        self.plans: dict[Hashable, dict[Hashable, RoundPlan]] = {}

    def reset(self, active_ranks: Sequence[int]) -> None:
        self.open, self.active_ranks = None, tuple(active_ranks)

    @abc.abstractmethod
    def check(self) -> None: ...

    def require_idle(self, action: str) -> None:
        if self.open is not None:
            raise self.out_of_order(action)

    def open_round(self, action: str, opener: object, *, waits: bool = False) -> OpenRound:
        """The round that `opener` has open, if `action` is its next step."""
        round = self.open
        if round is None or round.opener is not opener or bool(round.unfinished) is not waits:
            raise self.out_of_order(action, opener)
        return round

    def out_of_order(self, action: str, opener: object = None) -> RuntimeError:
        if self.open is None:
            state = "there is no round open"
        elif opener not in (None, self.open.opener):
            state = "this instance has no round open; the open one is another instance's"
        elif self.open.unfinished:
            state = f"a round is open, and its {self.open.unfinished} has not been waited for"
        else:
            state = "a round is open, here or in an instance that shares the workspace"
        return RuntimeError(f"{action} is out of order: {state}")


def load_torch_kernels(device: torch.device) -> None:
    """Run what a round may need of torch, whose first launches could block behind a wait."""
    if device.type == "cuda":
        for dtype in (torch.int64, *SUMMABLE_DTYPES, torch.uint8):
            strided = torch.zeros(2, 4, dtype=dtype, device=device)[:, ::2].contiguous()
            int32_ids(strided.long(), -1).t().contiguous()
            strided.float()
