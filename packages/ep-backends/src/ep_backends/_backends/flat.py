"""Dispatch and combine over a wire alone, for ranks that share no memory.

Each exchanges a header and then the rows. Ranks that disagree all raise before any row moves, and
the workspace stays usable.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from mnnvl_memory import PeerMismatchError
from mnnvl_memory.modes import own_arithmetic
from mnnvl_memory.wire import Wire
from moe_a2a import ExpertPlacement
from moe_a2a.tensors import as_bytes

from .._params import MoEEpCommParams, MoEEpDispatchResult
from .owner import WorkspaceOwner
from .rounds import OpenRound

#: The numbers of a wire's phases, and of the steps that its monitor counts.
PHASES = ("dispatch", "combine")
_DISPATCH, _COMBINE = range(len(PHASES))


class _Routes(NamedTuple):
    #: This rank's tokens in the order they left, and how many went to each member of the wire.
    sent_tokens: torch.Tensor
    sent_counts: list[int]
    #: The rows that hold a token, in the order they arrived, and how many came from each.
    received_rows: torch.Tensor
    received_counts: list[int]


class FlatExchange:
    """One instance's rounds. The wire holds the active ranks, and sums are in its order."""

    def __init__(
        self, params: MoEEpCommParams, placement: ExpertPlacement, owner: WorkspaceOwner[Any]
    ) -> None:
        self._invalid_id, self._placement, self._owner = params.invalid_expert_id, placement, owner

    def send(
        self,
        wire: Wire,
        round: OpenRound,
        rows: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor | None,
        scale: torch.Tensor | None,
        stats: torch.Tensor | None,
    ) -> MoEEpDispatchResult:
        rank, ranks = self._owner.workspace.rank, self._placement.world_size
        step = round.plan.request.rows
        payloads = {
            "hidden_states": rows,
            "topk_ids": ids,
            "topk_weights": weights,
            "hidden_states_scale": scale,
        }
        present = {name: tensor for name, tensor in payloads.items() if tensor is not None}
        destinations = self._placement.destinations(ids).T[wire.ranks]
        sent_tokens, sent_counts = destinations.nonzero()[:, 1], destinations.sum(dim=1).tolist()
        facts: dict[str, object] = {
            "runtime_max_tokens_per_rank": step,
            **{name: _kind_of(tensor) for name, tensor in present.items()},
            "the length of eplb_local_stats": 0 if stats is None else len(stats),
            "the quantisation": round.plan.request.by_torch,
        }
        # A record is a token's payloads, then the row it lands in.
        landing_rows = torch.arange(len(ids), device=ids.device)[:, None] + rank * step
        parts = [as_bytes(it) for it in (*present.values(), landing_rows)]
        records = torch.cat(parts, dim=1)[sent_tokens]

        with self._all_or_failed():
            wire.monitor.tally.count_step(_DISPATCH, len(ids))
            for peer, count in zip(wire.ranks, sent_counts, strict=True):
                wire.monitor.tally.count_rows(peer, count)
            received_counts = self._agree(wire, _DISPATCH, facts, sent_counts)
            arrived = wire.all_to_all(records, sent_counts, received_counts)
            *columns, row_bytes = arrived.split([part.shape[1] for part in parts], dim=1)
            received_rows = row_bytes.flatten().clone().view(torch.int64)  # A copy is aligned.
            received: dict[str, Any] = {"topk_weights": None}
            for (name, like), column in zip(present.items(), columns, strict=True):
                raw = column.new_zeros(ranks * step, column.shape[1])
                received[name] = raw.view(like.dtype).data
                if name == "topk_ids":
                    received[name].fill_(self._invalid_id)
                raw[received_rows] = column
            if stats is not None:
                gathered = wire.all_gather(stats)
                stats = stats.new_zeros(ranks, len(stats))
                stats[wire.ranks] = gathered
        round.routes = _Routes(sent_tokens, sent_counts, received_rows, received_counts)
        return MoEEpDispatchResult(**received, tokens_per_rank=step, eplb_gathered_stats=stats)

    def sum(
        self, wire: Wire, round: OpenRound, partials: torch.Tensor, output: torch.Tensor
    ) -> None:
        routes = round.routes
        outgoing = partials.detach().reshape(-1, partials.shape[-1])[routes.received_rows]
        total = torch.zeros_like(output, dtype=torch.float32)
        with self._all_or_failed():
            wire.monitor.tally.count_step(_COMBINE, 0)
            self._agree(wire, _COMBINE, {"expert_output": _kind_of(partials)})
            returned = wire.all_to_all(outgoing, routes.received_counts, routes.sent_counts)
            by_rank = (it.split(routes.sent_counts) for it in (routes.sent_tokens, returned))
            # In inference mode any output can be written, as by a kernel.
            with torch.inference_mode(), own_arithmetic(output.device):
                for tokens, partial in zip(*by_rank, strict=True):
                    total[tokens] += partial  # Not index_add_, whose atomics flush subnormals.
                output.copy_(total)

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
        self, wire: Wire, phase: int, facts: dict[str, object], counts: Sequence[int] | None = None
    ) -> list[int]:
        """How many rows each rank is about to send here, once all are seen to agree."""
        label = hex(self._owner.label)
        whose = {"the call": PHASES[phase], "the label of its layer or instance": label}
        return wire.agree(phase, wire.round + (phase == _DISPATCH), whose | facts, counts)


def is_capturing(device: torch.device) -> bool:
    """Whether a graph is being captured, which cannot hold these rounds."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _kind_of(rows: torch.Tensor) -> str:
    return f"{rows.dtype} [rows, {rows.shape[-1]}]"
