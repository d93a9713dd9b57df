"""The ranks of a buffer, and what both of its classes check."""

from __future__ import annotations

import uuid
from typing import Any, TypeAlias, TypeVar

import torch

from mnnvl_memory import MPIBackend, PeerGroup
from mnnvl_memory.comm import as_comm
from mnnvl_memory.devices import DeviceLike
from mnnvl_memory.votes import allgather

from .._backends.one_sided.backend import NVLinkOneSidedAlltoAll
from .._backends.one_sided.config import NVLinkOneSidedConfig
from .._params import BootstrapConfig, MoEEpCommParams

Backend = TypeVar("Backend", bound=NVLinkOneSidedAlltoAll)
#: Rows, or quantised rows and their scales.
Rows: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
Bias: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None


class Ranks:
    """Collective. Every rank raises `NoSharedMemoryError` unless all lie in one NVLink domain."""

    def __init__(self, group: Any, mpi_comm: Any, device: DeviceLike) -> None:
        if group is None and mpi_comm is None:
            raise ValueError("pass a process group as group, or an MPI communicator as comm")
        self.comm = MPIBackend(comm=mpi_comm) if group is None else as_comm(group)
        peers = PeerGroup(self.comm, device=device)
        self.rank, self.size, self.device = peers.rank, peers.size, peers.device
        self._name = allgather(self.comm, "naming the buffer", uuid.uuid4().hex)[0]

    def create(
        self, kind: type[Backend], params: MoEEpCommParams, name: str, **settings: Any
    ) -> Backend:
        """A backend that shares its workspace with no other buffer's. Collective."""
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "the buffer has no workspace for this shape yet, and cannot create one while a "
                "graph is being captured: run one round first"
            )
        config = NVLinkOneSidedConfig(
            comm_backend=self.comm, workspace_name=f"{self._name} {name}", **settings
        )
        return kind(BootstrapConfig(self.size, self.rank, device=self.device), params, config)


def refuse(**options: object) -> None:
    """Raise if one of `options`, which we do not implement, is given."""
    for name, value in options.items():
        if isinstance(value, torch.Tensor) or value:
            raise NotImplementedError(f"{name} is not implemented: see docs/deep-ep.md")


def split_rows(x: Rows) -> tuple[torch.Tensor, torch.Tensor | None]:
    return (x, None) if isinstance(x, torch.Tensor) else (x[0], x[1])


def localized(ids: torch.Tensor, experts: range) -> torch.Tensor:
    """Ids as int64, counted from this rank's first expert; -1 for the experts of others."""
    local = ids.long() - experts.start
    return torch.where((local >= 0) & (local < len(experts)), local, -1)


def biases(bias: Bias, shape: tuple[int, int]) -> list[torch.Tensor]:
    given = [it for it in (bias if isinstance(bias, tuple) else (bias,)) if it is not None]
    if any(it.shape != shape for it in given):
        raise ValueError(f"each bias must be {list(shape)}, like the result")
    return given
