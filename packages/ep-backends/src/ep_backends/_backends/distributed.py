"""The backend for ranks that share no NVLink domain: collectives of `torch.distributed`.

Dispatch and combine each exchange a header and then the rows. Ranks that disagree all raise before
any row moves, and the backend stays usable.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from mnnvl_memory import CommBackend, PeerMismatchError
from mnnvl_memory.comm import process_group_of
from mnnvl_memory.faults import FaultMonitor, resolve_timeout
from mnnvl_memory.modes import own_arithmetic
from mnnvl_memory.votes import allgather
from mnnvl_memory.wire import Wire
from mnnvl_memory.workspace import Workspace
from moe_a2a import Counters
from moe_a2a.quantization import GlobalScale
from moe_a2a.tensors import as_bytes

from .._checks import check_counts, dispatch_row_capacity, not_offered
from .._params import BootstrapConfig, MoEEpCommParams, MoEEpDispatchResult
from .._registry import register_communication
from .agreement import Agreement
from .backend import Backend
from .owner import WorkspaceOwner
from .rounds import BackendRounds, OpenRound

_PHASES = ("dispatch", "combine")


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
    timeout_sec: float | None = None


class _Routes(NamedTuple):
    #: This rank's tokens in the order they left, and how many went to each active rank.
    sent_tokens: torch.Tensor
    sent_counts: list[int]
    #: The rows that hold a token, in the order they arrived, and how many came from each.
    received_rows: torch.Tensor
    received_counts: list[int]


class _GroupRounds(BackendRounds):
    #: Over the active ranks.
    wire: Wire

    def __init__(self, device: torch.device, timeout_sec: float | None, rank: int) -> None:
        super().__init__()
        self.device, self.count = device, 0
        self.monitor = FaultMonitor(
            device,
            timeout_sec,
            _PHASES,
            rank=rank,
            name="torch_distributed all-to-all",
            steps=_PHASES,
            protocols=("torch_distributed",),
        )

    def reset(self, active_ranks: Sequence[int]) -> None:
        super().reset(active_ranks)
        self.count = 0
        self.monitor.reset()

    def check(self) -> None:
        self.monitor.check()


class _GroupOwner(WorkspaceOwner[_GroupRounds]):
    def recover(self, active_ranks: Iterable[int], comm: CommBackend) -> None:
        """If `comm` is a new process group, the rounds move to it."""
        workspace, ranks = self.workspace, sorted(set(active_ranks))
        rounds, group = workspace.rounds, process_group_of(comm)
        if (members := allgather(comm, "recovering", workspace.rank)) != ranks:
            raise ValueError(f"the communicator holds ranks {members}, not {ranks}")
        if group in (None, process_group_of(workspace.comm)):
            group = rounds.wire.group
        rounds.wire = Wire(comm, group, rounds.device, rounds.monitor, ranks)
        super().recover(ranks, comm)


@register_communication("torch_distributed")
class TorchDistributedAlltoAll(Backend[_GroupRounds]):
    """Dispatch and combine over `bootstrap.process_group` (default: the world), NCCL or gloo.

    It gives the bits of the other backends. Each call waits for the host, so it cannot be captured
    in a CUDA graph. After a timeout, `recover` needs a new process group.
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

    def counters(self) -> Counters:
        """Rounds, tokens, bytes and time waited, also during a wait."""
        return Counters.of(self._owner.workspace.rounds.monitor.tally, self.ep_size)

    @classmethod
    def is_platform_supported(cls) -> bool:
        return dist.is_available()

    @classmethod
    def _resolve(cls, config: TorchDistributedConfig) -> TorchDistributedConfig:
        checked = replace(config, timeout_sec=resolve_timeout(config.timeout_sec))
        check_counts(checked, "extra_payload_bytes_per_token", "eplb_stats_num_experts")
        return checked

    def _join(self, agreement: Agreement) -> _GroupOwner:
        comm, config, _ = agreement
        row_bytes = dispatch_row_capacity(self.params, config.extra_payload_bytes_per_token)
        self._room = row_bytes, config.eplb_stats_num_experts

        def load() -> _GroupRounds:
            return _GroupRounds(self.device, config.timeout_sec, self.ep_rank)

        owner = _GroupOwner.alone(comm, lambda: Workspace(comm, None, load))
        rounds = owner.workspace.rounds
        rounds.wire = Wire(comm, self.bootstrap.process_group, self.device, rounds.monitor)
        return owner

    def _send(
        self,
        round: OpenRound,
        rows: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor | None,
        scale: torch.Tensor | None,
        stats: torch.Tensor | None,
        global_scale: GlobalScale,
        wait: bool,
    ) -> MoEEpDispatchResult:
        self._refuse_capture()
        rounds, step = self._owner.workspace.rounds, round.plan.step
        active = list(rounds.active_ranks)
        payloads = {
            "hidden_states": rows,
            "topk_ids": ids,
            "topk_weights": weights,
            "hidden_states_scale": scale,
        }
        present = {name: tensor for name, tensor in payloads.items() if tensor is not None}
        destinations = self.placement.destinations(ids).T[active]
        sent_tokens, sent_counts = destinations.nonzero()[:, 1], destinations.sum(dim=1).tolist()
        facts = {
            "runtime_max_tokens_per_rank": step,
            **{name: _kind_of(tensor) for name, tensor in present.items()},
            "the length of eplb_local_stats": 0 if stats is None else len(stats),
            "the quantisation": round.plan.request.by_torch,
        }
        # A record is a token's payloads, then the row it lands in.
        landing_rows = torch.arange(len(ids), device=self.device)[:, None] + self.ep_rank * step
        parts = [as_bytes(it) for it in (*present.values(), landing_rows)]
        records = torch.cat(parts, dim=1)[sent_tokens]

        with self._all_or_failed():
            rounds.count += 1
            rounds.monitor.tally.count_step(_PHASES.index("dispatch"), len(ids))
            for peer, count in zip(active, sent_counts, strict=True):
                rounds.monitor.tally.count_rows(peer, count)
            received_counts = self._agree("dispatch", facts, sent_counts)
            arrived = rounds.wire.all_to_all(records, sent_counts, received_counts)
            *columns, row_bytes = arrived.split([part.shape[1] for part in parts], dim=1)
            received_rows = row_bytes.flatten().clone().view(torch.int64)  # A copy is aligned.
            received: dict[str, Any] = {"topk_weights": None}
            for (name, like), column in zip(present.items(), columns, strict=True):
                raw = column.new_zeros(self.ep_size * step, column.shape[1])
                received[name] = raw.view(like.dtype).data
                if name == "topk_ids":
                    received[name].fill_(self.params.invalid_expert_id)
                raw[received_rows] = column
            if stats is not None:
                gathered = rounds.wire.all_gather(stats)
                stats = stats.new_zeros(self.ep_size, len(stats))
                stats[active] = gathered
        round.routes = _Routes(sent_tokens, sent_counts, received_rows, received_counts)
        return MoEEpDispatchResult(**received, tokens_per_rank=step, eplb_gathered_stats=stats)

    def _return(
        self, round: OpenRound, step: None, partials: torch.Tensor, output: torch.Tensor, *_: Any
    ) -> None:
        self._refuse_capture()
        routes, rounds = round.routes, self._owner.workspace.rounds
        outgoing = partials.detach().reshape(-1, partials.shape[-1])[routes.received_rows]
        total = torch.zeros_like(output, dtype=torch.float32)
        with self._all_or_failed():
            rounds.monitor.tally.count_step(_PHASES.index("combine"), 0)
            self._agree("combine", {"expert_output": _kind_of(partials)})
            returned = rounds.wire.all_to_all(outgoing, routes.received_counts, routes.sent_counts)
            by_rank = (it.split(routes.sent_counts) for it in (routes.sent_tokens, returned))
            # In inference mode any output can be written, as by a kernel.
            with torch.inference_mode(), own_arithmetic(self.device):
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
            self._owner.fail("an exchange was interrupted")
            raise

    def _agree(
        self, call: str, facts: dict[str, object], counts: Sequence[int] | None = None
    ) -> list[int]:
        """How many rows each rank is about to send here, once all are seen to agree."""
        rounds = self._owner.workspace.rounds
        whose = {"the call": call, "the label of its layer or instance": hex(self._owner.label)}
        return rounds.wire.agree(_PHASES.index(call), rounds.count, whose | facts, counts)


def _kind_of(rows: torch.Tensor) -> str:
    return f"{rows.dtype} [rows, {rows.shape[-1]}]"
