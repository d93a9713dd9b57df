"""The ranks of a buffer and their workspaces, and what both of its classes check."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

import torch

from mnnvl_memory import (
    CommBackend,
    MPIBackend,
    NoSharedMemoryError,
    PeerGroup,
    PeerMemory,
    settings,
)
from mnnvl_memory.comm import as_comm
from mnnvl_memory.devices import DeviceLike, resolve_device
from mnnvl_memory.domains import Rail, TieredWorkspace, find_domains
from mnnvl_memory.settings import whole_number
from mnnvl_memory.votes import gather, require_equal, require_same_layout, vote
from mnnvl_memory.workspace import Rounds, Workspace
from moe_a2a.one_sided import ROUTED_LAYOUT_VERSION, usable_sms

from .._backends.owner import WorkspaceOwner

R = TypeVar("R", bound=Rounds)
#: Rows, or quantised rows and their scales.
Rows: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
Bias: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None


class Ranks:
    """Collective. Every rank raises `NoSharedMemoryError` if their NVLink domains do not suit."""

    def __init__(self, group: Any, mpi_comm: Any, device: DeviceLike) -> None:
        if group is None and mpi_comm is None:
            raise ValueError("pass a process group as group, or an MPI communicator as comm")
        self.comm = MPIBackend(comm=mpi_comm) if group is None else as_comm(group)
        self.rank, self.size = self.comm.Get_rank(), self.comm.Get_size()
        self.device = vote(self.comm, "choosing a device", lambda: resolve_device(device))
        require_equal(self.comm, "where they run", {"device type": self.device.type})
        self.domains = domains = find_domains(self.comm, self.device)
        if domains.obstacle:
            raise NoSharedMemoryError(domains.obstacle)
        self.spans_domains = domains.count > 1
        self._peers = None if self.spans_domains else PeerGroup(self.comm, device=self.device)
        require_same_layout(self.comm, "moe-a2a", ROUTED_LAYOUT_VERSION)
        #: The most that every rank has.
        self.sms: int = min(
            gather(
                self.comm, "counting SMs", lambda: usable_sms(self.device, settings.NUM_SMS.read())
            )
        )

    def workspace(
        self, size: int, load: Callable[[torch.Tensor], R], timeout_sec: float | None
    ) -> Workspace[R]:
        """The exchange that `load` makes over `size` bytes of each rank of a domain. Collective."""

        def create(comm: CommBackend) -> Workspace[R]:
            memory = PeerMemory(self._peers or PeerGroup(comm, device=self.device), size)
            return Workspace(
                comm, memory, lambda: load(memory.as_torch_strided_tensor(torch.uint8))
            )

        if not self.spans_domains:
            return create(self.comm)
        return TieredWorkspace(
            self.comm, self.domains, self.device, create, timeout_sec=timeout_sec
        )

    def experts_of_each(self, num_experts: int) -> int:
        if whole_number("num_experts", num_experts, 1, 1 << 31) % self.size:
            raise ValueError(f"{num_experts} experts do not divide among {self.size} ranks")
        return num_experts // self.size


class Held(Generic[R]):
    """One exchange in a workspace of its own, which `load(memory)` makes. It never grows."""

    def __init__(
        self, ranks: Ranks, load: Callable[[torch.Tensor], R], timeout_sec: float | None = None
    ) -> None:
        self._ranks, self._load, self._timeout_sec = ranks, load, timeout_sec
        self.owner: WorkspaceOwner[R] | None = None
        self._is_destroyed = False

    def ready(self, size: Callable[[], int]) -> R:
        """The exchange, if a step can run. The first call allocates `size()`, and is collective."""
        if self._is_destroyed:
            raise RuntimeError("the buffer is destroyed")
        if self.owner is None:
            if self._ranks.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "a buffer cannot allocate while a graph is being captured: run one round first"
                    + ", or pass the size hint" * (not self._ranks.spans_domains)
                )
            create = partial(self._ranks.workspace, size(), self._load, self._timeout_sec)
            self.owner = WorkspaceOwner.alone(self._ranks.comm, create)
        return self.owner.ready()

    @property
    def rail(self) -> Rail:
        """Between the domains, once it is `ready`."""
        assert self.owner is not None
        assert isinstance(self.owner.workspace, TieredWorkspace)
        return self.owner.workspace.rail

    def destroy(self) -> None:
        self._is_destroyed = True
        if self.owner is not None:
            self.owner.destroy()


def refuse(**options: object) -> None:
    """Raise if one of `options`, which we do not implement, is given."""
    for name, value in options.items():
        if isinstance(value, torch.Tensor) or value:
            raise NotImplementedError(f"{name} is not implemented: see docs/deep-ep.md")


def split_rows(x: Rows) -> tuple[torch.Tensor, torch.Tensor | None]:
    return (x, None) if isinstance(x, torch.Tensor) else (x[0], x[1])


def joined(rows: torch.Tensor, scales: torch.Tensor | None) -> Rows:
    return rows if scales is None else (rows, scales)


def biases(bias: Bias) -> list[torch.Tensor]:
    return [it for it in (bias if isinstance(bias, tuple) else (bias,)) if it is not None]
