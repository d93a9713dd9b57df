"""The backend for ranks that share no NVLink domain: collectives of `torch.distributed`.

Dispatch and combine each exchange a header and then the rows. Every rank sees every header, so
ranks that disagree all raise before any row moves, and the backend stays usable.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from mnnvl_memory import CommBackend, PeerMismatchError
from mnnvl_memory.comm import as_comm, process_group_of
from mnnvl_memory.votes import allgather, vote
from mnnvl_memory.workspace import Workspace
from moe_a2a.quantization import GlobalScale
from moe_a2a.tensors import as_bytes

from .._checks import check_counts, dispatch_row_capacity, not_offered
from .._params import BootstrapConfig, MoEEpCommParams, MoEEpDispatchResult
from .._registry import register_communication
from .agreement import Agreement
from .front import Front
from .rounds import Rounds
from .sharing import Shared


@dataclass
class TorchDistributedConfig:
    """Options of `TorchDistributedAlltoAll`. `comm_backend` serves only its set-up.

    Instances share nothing, so `workspace_name` changes nothing.
    """

    backend_name: str = "torch_distributed"
    extra_payload_bytes_per_token: int = 0
    eplb_stats_num_experts: int = 0
    comm_backend: CommBackend | None = None
    _: KW_ONLY
    workspace_name: str = ""


class _Routes(NamedTuple):
    rows: int
    #: This rank's tokens in the order they left, and how many went to each active rank.
    sent_tokens: torch.Tensor
    sent_counts: list[int]
    #: The rows that hold a token, in the order they arrived, and how many came from each.
    received_rows: torch.Tensor
    received_counts: list[int]


class _Wire(NamedTuple):
    """A process group of the active ranks, and where its collectives take tensors."""

    group: dist.ProcessGroup | None
    device: torch.device

    @classmethod
    def over(
        cls, group: dist.ProcessGroup | None, comm: CommBackend, device: torch.device
    ) -> _Wire:
        claimed = (comm.Get_rank(), comm.Get_size())
        if comm.Get_size() == 1:
            return cls(None, device)
        if group is None and not dist.is_initialized():
            raise ValueError("it needs a process group: set BootstrapConfig.process_group")
        if claimed != (actual := (dist.get_rank(group), dist.get_world_size(group))):
            raise ValueError(f"this is (rank, size) {claimed}, and in the process group {actual}")
        transports = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        if device.type == "cuda" and transports.get("cuda", "gloo") != "gloo":
            return cls(group, device)
        if "cpu" not in transports:
            raise ValueError(f"a process group of {transports} cannot carry CPU tensors")
        return cls(group, torch.device("cpu"))

    def exchange(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """An all-to-all of rows, with these counts for each rank, on the device of `rows`."""
        if len(sent) == 1:
            return rows.clone()
        with torch.inference_mode(False):  # Gloo's threads cannot write to inference tensors.
            outgoing = rows.to(self.device).contiguous()
            incoming = outgoing.new_empty(sum(received), rows.shape[1])
            dist.all_to_all_single(incoming, outgoing, received, sent, self.group)
        return incoming.to(rows.device)

    def exchange_one_row_each(self, rows: torch.Tensor) -> torch.Tensor:
        return self.exchange(rows, [1] * len(rows), [1] * len(rows))


class _GroupRounds(Rounds):
    #: Of the open round.
    routes: _Routes

    def check(self) -> None:
        """A call raises its own faults."""


@register_communication("torch_distributed")
class TorchDistributedAlltoAll(Front[_GroupRounds]):
    """Dispatch and combine over `bootstrap.process_group` (default: the world), NCCL or gloo.

    It gives the bits of the other backends. Each call waits for the host, so it cannot be captured
    in a CUDA graph, and only the process group's own timeout bounds its waits.
    """

    supports_cuda_graph = False
    _config_type = TorchDistributedConfig

    def __init__(
        self,
        bootstrap: BootstrapConfig,
        params: MoEEpCommParams,
        config: TorchDistributedConfig | None = None,
    ) -> None:
        super().__init__(bootstrap, params, config)

    @classmethod
    def is_platform_supported(cls) -> bool:
        return dist.is_available()

    def recover(self, active_ranks: Iterable[int], comm_backend: CommBackend) -> None:
        """As in the other backends. If `comm_backend` is a new process group, rounds move to it."""
        comm, ranks = as_comm(comm_backend), sorted(set(active_ranks))
        members = allgather(comm, "recovering", self.ep_rank)

        def choose_wire() -> _Wire:
            if members != ranks:
                raise ValueError(f"the communicator holds ranks {members}, not {ranks}")
            group = process_group_of(comm)
            is_new = group not in (None, process_group_of(self._workspace.comm))
            return _Wire.over(group if is_new else self._wire.group, comm, self.device)

        self._wire = vote(comm, "choosing a process group", choose_wire)
        super().recover(ranks, comm)

    @classmethod
    def _resolve(cls, config: TorchDistributedConfig) -> TorchDistributedConfig:
        checked = replace(config)
        check_counts(checked, "extra_payload_bytes_per_token", "eplb_stats_num_experts")
        return checked

    def _join(self, agreement: Agreement) -> Shared[_GroupRounds]:
        comm, config, _ = agreement
        row_bytes = dispatch_row_capacity(self.params, config.extra_payload_bytes_per_token)
        self._room = row_bytes, config.eplb_stats_num_experts
        self._wire = vote(
            comm,
            "creating the torch_distributed backend",
            lambda: _Wire.over(self.bootstrap.process_group, comm, self.device),
        )
        return Shared(Workspace(comm, None, _GroupRounds))

    def _send(
        self,
        step: int,
        rows: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor | None,
        scale: torch.Tensor | None,
        stats: torch.Tensor | None,
        global_scale: GlobalScale,
        wait: bool,
    ) -> MoEEpDispatchResult:
        self._refuse_capture()
        rounds = self._workspace.rounds
        active = list(rounds.active_ranks)
        payloads = {"x": rows, "ids": ids, "w": weights, "s": scale}
        present = {name: tensor for name, tensor in payloads.items() if tensor is not None}
        destinations = self.placement.destinations(ids).T[active]
        sent_tokens, sent_counts = destinations.nonzero()[:, 1], destinations.sum(dim=1).tolist()
        shapes = [(name, tensor.dtype, tensor.shape[1]) for name, tensor in present.items()]
        shapes += [] if stats is None else [("eplb", torch.int32, len(stats))]
        # A record is a token's payloads, then the row it lands in.
        landing_rows = torch.arange(len(ids), device=self.device)[:, None] + self.ep_rank * step
        parts = [as_bytes(it) for it in (*present.values(), landing_rows)]
        records = torch.cat(parts, dim=1)[sent_tokens]

        with self._all_or_failed():
            received_counts = self._exchange_headers("dispatch", step, shapes, sent_counts)
            arrived = self._wire.exchange(records, sent_counts, received_counts)
            *columns, row_bytes = arrived.split([part.shape[1] for part in parts], dim=1)
            received_rows = row_bytes.flatten().clone().view(torch.int64)  # A copy is aligned.
            received = {}
            for (name, like), column in zip(present.items(), columns, strict=True):
                raw = column.new_zeros(self.ep_size * step, column.shape[1])
                received[name] = raw.view(like.dtype).data
                if name == "ids":
                    received[name].fill_(self.params.invalid_expert_id)
                raw[received_rows] = column
            if stats is not None:
                gathered = self._wire.exchange_one_row_each(stats.expand(len(active), -1))
                stats = stats.new_zeros(self.ep_size, len(stats))
                stats[active] = gathered
        rounds.routes = _Routes(step, sent_tokens, sent_counts, received_rows, received_counts)
        return MoEEpDispatchResult(
            received["x"], received["ids"], received.get("w"), step, received.get("s"), stats
        )

    def _return(self, step: None, partials: torch.Tensor, output: torch.Tensor, *_: Any) -> None:
        self._refuse_capture()
        routes, hidden = self._workspace.rounds.routes, partials.shape[-1]
        outgoing = partials.detach().reshape(-1, hidden)[routes.received_rows]
        total = torch.zeros_like(output, dtype=torch.float32)
        with self._all_or_failed():
            shape = (partials.dtype, hidden)
            self._exchange_headers("combine", routes.rows, shape, routes.received_counts)
            returned = self._wire.exchange(outgoing, routes.received_counts, routes.sent_counts)
            by_rank = (it.split(routes.sent_counts) for it in (routes.sent_tokens, returned))
            with torch.inference_mode():  # There any output can be written, as by a kernel.
                for tokens, partial in zip(*by_rank, strict=True):
                    total[tokens] += partial  # Not index_add_, whose atomics flush subnormals.
                output.copy_(total)

    def _refuse_capture(self) -> None:
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise not_offered(self.backend_name, "capture in a CUDA graph")

    @contextmanager
    def _all_or_failed(self) -> Iterator[None]:
        try:
            yield
        except PeerMismatchError:  # Every rank raises it at the same point.
            raise
        except BaseException:
            self._fail("an exchange was interrupted")
            raise

    def _exchange_headers(
        self, phase: str, rows: int, shapes: object, sent_counts: Sequence[int]
    ) -> list[int]:
        """How many rows each rank is about to send here, once all are seen to agree."""
        digest = zlib.crc32(repr((phase, shapes)).encode())
        own = torch.tensor([(count, rows, digest) for count in sent_counts], device="cpu")
        headers = self._wire.exchange_one_row_each(own).tolist()
        peers = self._workspace.rounds.active_ranks
        for peer, (_, peer_rows, peer_digest) in zip(peers, headers, strict=True):
            if peer_rows != rows:
                raise PeerMismatchError(
                    f"runtime_max_tokens_per_rank is {peer_rows} on rank {peer} and {rows} on "
                    f"rank {self.ep_rank}: it must be equal on all ranks"
                )
            if peer_digest != digest:
                raise PeerMismatchError(
                    f"rank {peer} disagrees with rank {self.ep_rank} in {phase}: dtypes, widths "
                    "and which arguments are given must be equal on all ranks"
                )
        return [count for count, _, _ in headers]
