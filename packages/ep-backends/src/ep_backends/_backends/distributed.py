"""The backend for ranks that share no NVLink domain: collectives of `torch.distributed`.

Dispatch and combine each exchange a header and then the rows. Every rank sees every header, so
ranks that disagree all raise before any row moves, and the backend stays usable.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from mnnvl_memory import CommBackend, PeerMismatchError, nvtx
from mnnvl_memory.votes import vote
from moe_a2a.tensors import as_bytes, int32_ids

from .. import _operators
from .._checks import check_combine, check_dispatch, check_room, dispatch_row_capacity, meet
from .._contract import MoEEpCommunication
from .._params import BootstrapConfig, MoEEpCommParams, MoEEpDispatchResult
from .._registry import register_communication


@dataclass
class TorchDistributedConfig:
    """Options of `TorchDistributedAlltoAll`. `comm_backend` serves only its creation."""

    backend_name: str = "torch_distributed"
    extra_payload_bytes_per_token: int = 0
    eplb_stats_num_experts: int = 0
    comm_backend: CommBackend | None = None


class _Round(NamedTuple):
    tokens: int
    tokens_per_rank: int
    #: This rank's tokens in the order they left, and how many went to each rank.
    sent_tokens: torch.Tensor
    sent_counts: list[int]
    #: The rows that hold a token, in the order they arrived, and how many came from each rank.
    received_rows: torch.Tensor
    received_counts: list[int]


@register_communication("torch_distributed")
class TorchDistributedAlltoAll(MoEEpCommunication):
    """Dispatch and combine over `bootstrap.process_group` (default: the world), NCCL or gloo.

    It gives the bits of the other backends. Each call waits for the host, so it cannot be captured
    in a CUDA graph, and only the process group's own timeout bounds its waits.
    """

    supports_cuda_graph = False
    combine_reads_only_local_expert_rows = True

    def __init__(
        self,
        bootstrap: BootstrapConfig,
        params: MoEEpCommParams,
        config: TorchDistributedConfig | None = None,
    ) -> None:
        config = config or TorchDistributedConfig()
        comm = meet(bootstrap, params, config)
        super().__init__(bootstrap, params, config)
        self._wire_device = vote(comm, "creating the torch_distributed backend", self._check_setup)
        self._round: _Round | None = None
        self._destroyed = False

    @classmethod
    def is_platform_supported(cls) -> bool:
        return dist.is_available()

    @nvtx.annotate
    def dispatch(
        self,
        hidden_states: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor | None = None,
        *,
        hidden_states_scale: torch.Tensor | None = None,
        runtime_max_tokens_per_rank: int | None = None,
        eplb_local_stats: torch.Tensor | None = None,
    ) -> MoEEpDispatchResult:
        if is_dynamo_compiling():
            inputs = (hidden_states, topk_ids, topk_weights, hidden_states_scale)
            return _operators.trace_dispatch(
                self, *inputs, runtime_max_tokens_per_rank, eplb_local_stats
            )
        self._check_usable()
        if self._round is not None:
            raise RuntimeError("dispatch was called while a round is open: call combine first")
        given = (hidden_states, topk_ids, topk_weights, hidden_states_scale)
        rows = check_dispatch(self.params, self.device, *given, runtime_max_tokens_per_rank)
        ids = int32_ids(topk_ids, self.params.invalid_expert_id)
        payloads = {"x": hidden_states, "ids": ids, "w": topk_weights, "s": hidden_states_scale}
        present = {name: tensor for name, tensor in payloads.items() if tensor is not None}
        widths = [tensor.shape[1] * tensor.itemsize for tensor in present.values()]
        capacity = dispatch_row_capacity(self.params, self.config.extra_payload_bytes_per_token)
        most_stats = self.config.eplb_stats_num_experts
        check_room(sum(widths), capacity, eplb_local_stats, most_stats, self.device)

        destinations = self.placement.destinations(ids).T
        sent_tokens, sent_counts = destinations.nonzero()[:, 1], destinations.sum(dim=1).tolist()
        shapes = [(name, tensor.dtype, tensor.shape[1]) for name, tensor in present.items()]
        shapes += [] if eplb_local_stats is None else [("eplb", torch.int32, len(eplb_local_stats))]
        received_counts = self._exchange_headers("dispatch", rows, shapes, sent_counts)

        # A record is a token's payloads, then the row it lands in.
        landing_rows = torch.arange(len(ids), device=self.device)[:, None] + self.ep_rank * rows
        records = torch.cat([as_bytes(it) for it in (*present.values(), landing_rows)], dim=1)
        arrived = self._exchange(records[sent_tokens], sent_counts, received_counts)
        *columns, row_bytes = arrived.split([*widths, landing_rows.itemsize], dim=1)
        received_rows = row_bytes.flatten().clone().view(torch.int64)  # A copy is aligned.
        received = {}
        for (name, like), column in zip(present.items(), columns, strict=True):
            raw = column.new_zeros(self.ep_size * rows, column.shape[1])
            received[name] = raw.view(like.dtype)
            if name == "ids":
                received[name].fill_(self.params.invalid_expert_id)
            raw[received_rows] = column
        stats = None
        if eplb_local_stats is not None:
            stats = self._exchange_one_row_each(eplb_local_stats.expand(self.ep_size, -1))
        self._grouped = None
        self._round = _Round(
            len(ids), rows, sent_tokens, sent_counts, received_rows, received_counts
        )
        return MoEEpDispatchResult(
            received["x"], received["ids"], received.get("w"), rows, received.get("s"), stats
        )

    @nvtx.annotate
    def combine(
        self, expert_output: torch.Tensor, *, output: torch.Tensor | None = None
    ) -> torch.Tensor:
        if is_dynamo_compiling():
            return _operators.trace_combine(self, expert_output, output)
        self._check_usable()
        if (opened := self._round) is None:
            raise RuntimeError("combine was called with no round open: call dispatch first")
        shape = (self.ep_size, opened.tokens_per_rank, opened.tokens)
        check_combine(self.params, self.device, expert_output, output, shape)
        dtype, hidden = expert_output.dtype, expert_output.shape[-1]
        self._exchange_headers(
            "combine", opened.tokens_per_rank, (dtype, hidden), opened.received_counts
        )
        partials = expert_output.detach().reshape(-1, hidden)[opened.received_rows]
        returned = self._exchange(partials, opened.received_counts, opened.sent_counts)
        total = torch.zeros(opened.tokens, hidden, dtype=torch.float32, device=self.device)
        by_rank = (it.split(opened.sent_counts) for it in (opened.sent_tokens, returned))
        for tokens, partial in zip(*by_rank, strict=True):
            total[tokens] += partial  # Not index_add_, whose atomics flush subnormals.
        self._round = None
        return total.to(dtype) if output is None else output.copy_(total)

    def destroy(self) -> None:
        self._round, self._destroyed = None, True

    def _check_setup(self) -> torch.device:
        """Raise unless config and process group fit; return where collectives take tensors."""
        for name in ("extra_payload_bytes_per_token", "eplb_stats_num_experts"):
            value = getattr(self.config, name)
            if not isinstance(value, int) or value < 0:
                raise ValueError(f"{name} must be an int of at least 0, not {value!r}")
        if self.ep_size == 1:
            return self.device
        group = self.bootstrap.process_group
        if group is None and not dist.is_initialized():
            raise ValueError("it needs a process group: set BootstrapConfig.process_group")
        claimed = (self.ep_rank, self.ep_size)
        actual = (dist.get_rank(group), dist.get_world_size(group))
        if claimed != actual:
            raise ValueError(f"bootstrap has (rank, size) {claimed}, the process group {actual}")
        transports = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        if self.device.type == "cuda" and transports.get("cuda", "gloo") != "gloo":
            return self.device
        if "cpu" not in transports:
            raise ValueError(f"a process group of {transports} cannot carry CPU tensors")
        return torch.device("cpu")

    def _check_usable(self) -> None:
        if self._destroyed:
            raise RuntimeError("this backend was destroyed")
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("the torch_distributed backend cannot be captured in a CUDA graph")

    def _exchange_headers(
        self, phase: str, rows: int, shapes: object, sent_counts: Sequence[int]
    ) -> list[int]:
        """How many rows each rank is about to send here, once all are seen to agree."""
        digest = zlib.crc32(repr((phase, shapes)).encode())
        own = torch.tensor([(count, rows, digest) for count in sent_counts], device="cpu")
        headers = self._exchange_one_row_each(own).tolist()
        for peer, (_, peer_rows, peer_digest) in enumerate(headers):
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

    def _exchange_one_row_each(self, rows: torch.Tensor) -> torch.Tensor:
        return self._exchange(rows, [1] * self.ep_size, [1] * self.ep_size)

    def _exchange(
        self, rows: torch.Tensor, sent_counts: list[int], received_counts: list[int]
    ) -> torch.Tensor:
        """An all-to-all of rows, on the device of `rows`."""
        if self.ep_size == 1:
            return rows.clone()
        with torch.inference_mode(False):  # Gloo's threads cannot write to inference tensors.
            sent = rows.to(self._wire_device).contiguous()
            received = sent.new_empty(sum(received_counts), rows.shape[1])
            group = self.bootstrap.process_group
            dist.all_to_all_single(received, sent, received_counts, sent_counts, group)
        return received.to(rows.device)
