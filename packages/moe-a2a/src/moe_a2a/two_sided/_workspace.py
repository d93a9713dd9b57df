"""One rank's end of a two-sided workspace."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from mnnvl_memory.faults import FaultMonitor
from mnnvl_memory.modes import own_arithmetic

from .._counters import Counters
from ..tensors import MAX_TOP_K, SUMMABLE_DTYPES, check_device, check_output, check_rows
from ._cuda import CudaTransport
from ._host import HostTransport
from ._layout import Layout
from ._plan import MAX_FIELDS, Field, Phase, Routing, RowList, Transport

# Rows, list positions and bytes in a row are int32 in the kernels, which count a little past them.
_MAX_COUNT = 2**30
_ALIGNMENT = 16
_MUST_MATCH = (
    "the layer or instance that is called, the maximum token count, top-k, the number of experts, "
    "row widths, dtypes, which arguments are given and the rows that one sends and the other "
    "expects"
)


class Dispatched(NamedTuple):
    """What a rank received: rows packed from 0 by source rank and token, then padding.

    Padding has the invalid id, zero weights and uninitialised payloads.
    """

    routing: Routing
    expert_ids: torch.Tensor
    weights: torch.Tensor | None
    payloads: list[torch.Tensor]
    gathered_stats: torch.Tensor | None


@functools.lru_cache(maxsize=4096)
def _signature(*settings: object) -> int:
    """64 bits that are equal in every process for equal `settings`."""
    return int.from_bytes(hashlib.blake2b(repr(settings).encode(), digest_size=8).digest())


def _has_dense_rows(tensor: torch.Tensor) -> bool:
    return tensor.stride(1) == 1 or tensor.shape[1] == 1 or tensor.shape[0] == 0


def _with_dense_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if _has_dense_rows(tensor) else tensor.contiguous()


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    def end(rows: torch.Tensor) -> int:
        return rows.data_ptr() + ((len(rows) - 1) * rows.stride(0) + rows.shape[1]) * rows.itemsize

    if not len(first) or not len(second):
        return False
    return first.data_ptr() < end(second) and second.data_ptr() < end(first)


class FifoWorkspace:
    """Rank `rank`'s end of the FIFOs in `memory`: `[world_size, columns]`, row i on rank i.

    Creating it loads the kernels and empties this rank's FIFOs. All ranks must then meet at a
    barrier before any of them uses it. They make the same calls in the same order, each on one
    stream at a time. On CUDA a call returns before its work is done, and a fault is raised by a
    later call or by `check`.
    """

    def __init__(
        self, memory: torch.Tensor, rank: int, *, timeout_sec: float | None = None
    ) -> None:
        if memory.dim() != 2 or memory.stride(1) != 1 or memory.device.type not in ("cpu", "cuda"):
            raise ValueError("the workspace must be [ep_size, words], dense, on a GPU or the CPU")
        if not 0 <= rank < len(memory):
            raise ValueError(f"rank {rank} is not in a group of {len(memory)}")
        self.rank = rank
        self.world_size = len(memory)
        self.device = memory.device
        layout = Layout.within(self.world_size, memory.shape[1] * memory.itemsize)
        stride = memory.stride(0) * memory.itemsize if self.world_size > 1 else layout.size
        if (memory.data_ptr() | stride) % _ALIGNMENT or stride < layout.size:
            raise ValueError(
                f"the workspace's rows must be {_ALIGNMENT}-byte aligned and must not overlap"
            )
        phases = [phase.name.lower() for phase in Phase]
        self._monitor = FaultMonitor(
            self.device,
            timeout_sec,
            phases,
            must_match=_MUST_MATCH,
            rank=rank,
            name="two-sided all-to-all",
            steps=phases,
            protocols=("fifo" if self.device.type == "cuda" else "host",),
        )
        kind = CudaTransport if self.device.type == "cuda" else HostTransport
        with torch.inference_mode(False):
            # Not a view of `memory`, which may hold this object and must not be held in turn.
            raw = torch.empty(0, dtype=torch.uint8, device=self.device).set_(
                memory.untyped_storage(),
                int(memory.storage_offset()) * memory.itemsize,
                (self.world_size, layout.size),
                (stride, 1),
            )
            self._memories = raw.unbind()
            self._transport: Transport = kind(raw, rank, layout, self._monitor)
            ends = torch.arange(1, self.world_size + 1, dtype=torch.int32, device="cpu")
            self._one_row_each = RowList(ends.to(self.device))
        self.reset()

    def reset(self, active_ranks: Iterable[int] | None = None) -> None:
        """Empty this rank's FIFOs and forget any fault. Only `active_ranks` take part from now on.

        Every rank must be idle before, and meet the others at a barrier after. Other ranks get
        nothing, are not awaited and add zero, also in graphs that were captured earlier. They must
        no longer write to this memory.
        """
        everyone = set(range(self.world_size))
        active = everyone if active_ranks is None else set(active_ranks)
        if self.rank not in active or not active <= everyone:
            raise ValueError(
                f"active_ranks must hold this rank ({self.rank}) and lie below {self.world_size}, "
                f"not {sorted(active)}"
            )
        self._transport.reset(active)
        self._rounds = 0

    def check(self) -> None:
        """Raise the fault of an earlier call, if there is one. It does not wait for the stream."""
        self._monitor.check()

    def counters(self) -> Counters:
        """What has been done since the last `reset`. It does not wait for the stream."""
        return Counters.of(self._monitor.tally, self.world_size)

    def dispatch(
        self,
        expert_ids: torch.Tensor,
        weights: torch.Tensor | None,
        payloads: Sequence[torch.Tensor],
        *,
        num_experts: int,
        max_tokens: int,
        invalid_expert_id: int,
        local_stats: torch.Tensor | None = None,
        returns_per_token: int | None = None,
        by_pick: bool = False,
        label: int = 0,
    ) -> Dispatched:
        """Send each token's int32 ids, FP32 weights and up to two payloads to its experts' ranks.

        The results have `world_size * max_tokens` rows. `local_stats`, int32 `[n]`, goes to every
        rank. `returns_per_token` defaults to the most ranks that a token can go to, or to top-k
        with `by_pick`, whose `Routing` is for `transfer` only. Ranks whose `label` differs fail
        with a mismatch.
        """
        self.check()
        self._check_tokens(expert_ids, weights, payloads, max_tokens)
        if not 0 < num_experts <= _MAX_COUNT:
            raise ValueError(f"the number of experts must be 1 to {_MAX_COUNT}, not {num_experts}")
        if 0 <= invalid_expert_id < num_experts or not -(2**31) <= invalid_expert_id < 2**31:
            raise ValueError(f"the invalid id must be an int32 outside [0, {num_experts})")
        routing = self._empty_routing(expert_ids, max_tokens, returns_per_token, by_pick)
        stats = None if local_stats is None else self._stats_field(local_stats)

        def room_for(rows: torch.Tensor) -> torch.Tensor:
            return rows.new_empty(self.world_size * max_tokens, rows.shape[1])

        fields = [Field(expert_ids.contiguous(), room_for(expert_ids), invalid_expert_id, True)]
        if weights is not None:
            fields.append(Field(_with_dense_rows(weights), room_for(weights), 0, True))
        first_payload = len(fields)
        fields += [Field(_with_dense_rows(rows), room_for(rows)) for rows in payloads]

        settings = (max_tokens, num_experts, first_payload, stats and stats.row_bytes, label)
        send = RowList(routing.send_cumsum, routing.send_indices)
        self._rounds += 1
        with self._step(Phase.DISPATCH):
            self._transport.route(fields[0].input, num_experts, routing)
            self._exchange(fields, send, RowList(routing.recv_cumsum), Phase.DISPATCH, *settings)
            if stats is not None:
                self._exchange([stats], self._one_row_each, self._one_row_each, Phase.DISPATCH)
        return Dispatched(
            routing,
            fields[0].output,
            None if weights is None else fields[1].output,
            [field.output for field in fields[first_payload:]],
            None if stats is None else stats.output,
        )

    def combine(
        self, routing: Routing, expert_output: torch.Tensor, *, output: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Send the rows of a dispatch back, and sum each token's in FP32 in rank order."""
        self.check()
        if routing.by_pick:
            raise ValueError("combine sums in rank order, so it takes no routing made with by_pick")
        self._check_rows("expert_output", expert_output, len(routing.recv_indices))
        if expert_output.dtype not in SUMMABLE_DTYPES:
            raise TypeError(f"expert_output must be BF16, FP16 or FP32, not {expert_output.dtype}")
        tokens, hidden = len(routing.fan_out), expert_output.shape[1]
        if output is None:
            output = expert_output.new_empty(tokens, hidden)
        check_output("output", output, (tokens, hidden), expert_output.dtype, self.device)
        self._check_apart(output)
        returned = expert_output.new_empty(tokens * routing.returns_per_token, hidden)
        field = Field(_with_dense_rows(expert_output), returned)
        back = RowList(routing.send_cumsum, routing.backward_indices)
        with self._step(Phase.COMBINE):
            self._exchange([field], RowList(routing.recv_cumsum), back, Phase.COMBINE)
            self._transport.sum_returns(returned, routing, output)
        return output

    def transfer(
        self,
        input: torch.Tensor,
        send_cumsum: torch.Tensor,
        send_indices: torch.Tensor,
        output: torch.Tensor,
        recv_cumsum: torch.Tensor,
        recv_indices: torch.Tensor,
    ) -> None:
        """The indexed all-to-all-v of `moe_comm`."""
        self.check()
        self._check_rows("input", input)
        self._check_rows("output", output)
        if (output.dtype, output.shape[1]) != (input.dtype, input.shape[1]):
            raise ValueError(
                f"input has rows of {input.shape[1]} {input.dtype}, but output of "
                f"{output.shape[1]} {output.dtype}"
            )
        if not _has_dense_rows(output) or (len(output) > 1 and output.stride(0) < output.shape[1]):
            raise ValueError(
                f"output must have dense, separate rows, not strides {output.stride()}"
            )
        input = _with_dense_rows(input)
        if _overlap(input, output):
            raise ValueError("input and output must not overlap")
        send = self._row_list("send", send_cumsum, send_indices)
        receive = self._row_list("recv", recv_cumsum, recv_indices)
        self._check_apart(output)
        with self._step(Phase.TRANSFER):
            self._exchange([Field(input, output)], send, receive, Phase.TRANSFER)

    @contextmanager
    def _step(self, phase: Phase) -> Iterator[None]:
        """In inference mode the host can write any tensor, as a kernel would write it."""
        with self._monitor.all_or_failed(phase, self._rounds):
            if self.device.type == "cuda":
                yield
            else:
                with torch.inference_mode(), own_arithmetic(self.device):
                    yield

    def _check_apart(self, output: torch.Tensor) -> None:
        first, last = self._memories[0], self._memories[-1]
        is_among = first.data_ptr() <= output.data_ptr() < last.data_ptr() + len(last)
        if is_among and any(_overlap(output, memory[None]) for memory in self._memories):
            raise ValueError("output must not overlap the workspace")

    def _exchange(
        self,
        fields: Sequence[Field],
        send: RowList,
        receive: RowList,
        phase: Phase,
        *settings: int | None,
    ) -> None:
        shapes = ((field.input.dtype, field.row_bytes) for field in fields)
        numbers = (None if it is None else int(it) for it in (phase, *settings))
        self._transport.exchange(fields, send, receive, phase, _signature(*numbers, *shapes))

    def _empty_routing(
        self,
        expert_ids: torch.Tensor,
        max_tokens: int,
        returns_per_token: int | None,
        by_pick: bool,
    ) -> Routing:
        tokens, top_k = expert_ids.shape
        ranks = self.world_size
        fan_out = min(top_k, ranks)
        fewest = top_k if by_pick else fan_out
        returns = fewest if returns_per_token is None else returns_per_token
        if returns < fewest:
            raise ValueError(f"returns_per_token must be at least {fewest}, not {returns}")
        if max_tokens * max(ranks, returns) > _MAX_COUNT:
            raise ValueError(f"{max_tokens} tokens per rank would make over {_MAX_COUNT} rows")
        sent = max_tokens * fan_out
        sizes = (ranks, sent, ranks, ranks * max_tokens, sent, tokens)
        lists = expert_ids.new_empty(sum(sizes)).split_with_sizes(sizes)
        return Routing(lists[0], lists[1], lists[2], lists[3], lists[4], lists[5], returns, by_pick)

    def _stats_field(self, stats: torch.Tensor) -> Field:
        self._check_int32_list("the statistics", stats)
        if not len(stats):
            raise ValueError("the statistics must not be empty")
        for_everyone = stats.contiguous().expand(self.world_size, -1)
        return Field(for_everyone, stats.new_empty(self.world_size, len(stats)), fill=0)

    def _row_list(self, side: str, cumsum: torch.Tensor, indices: torch.Tensor) -> RowList:
        self._check_int32_list(f"the {side} cumsum", cumsum)
        self._check_int32_list(f"the {side} indices", indices)
        if len(cumsum) != self.world_size:
            raise ValueError(f"the {side} cumsum has {len(cumsum)} entries, not {self.world_size}")
        return RowList(cumsum.contiguous(), indices.contiguous())

    def _check_tokens(
        self,
        expert_ids: torch.Tensor,
        weights: torch.Tensor | None,
        payloads: Sequence[torch.Tensor],
        max_tokens: int,
    ) -> None:
        self._check_rows("the expert ids", expert_ids)
        if expert_ids.dtype != torch.int32:
            raise TypeError(f"the expert ids must be int32, not {expert_ids.dtype}")
        tokens, top_k = expert_ids.shape
        if top_k > MAX_TOP_K:
            raise ValueError(f"top_k must be at most {MAX_TOP_K}, not {top_k}")
        if max_tokens < max(tokens, 1):
            raise ValueError(
                f"the maximum token count must be at least {max(tokens, 1)}, not {max_tokens}"
            )
        if weights is not None:
            self._check_rows("the weights", weights, tokens)
            if weights.dtype != torch.float32 or weights.shape[1] != top_k:
                raise ValueError(f"the weights must be FP32 [{tokens}, {top_k}]")
        if len(payloads) > MAX_FIELDS - 2:
            raise ValueError(f"there can be {MAX_FIELDS - 2} payloads, not {len(payloads)}")
        for rows in payloads:
            self._check_rows("a payload", rows, tokens)

    def _check_rows(self, name: str, tensor: torch.Tensor, rows: int | None = None) -> None:
        check_rows(name, tensor, rows, self.device)
        if max(len(tensor), tensor.shape[1] * tensor.itemsize) > _MAX_COUNT:
            raise ValueError(f"{name} has over {_MAX_COUNT} rows, or bytes in a row")

    def _check_int32_list(self, name: str, tensor: torch.Tensor) -> None:
        check_device(name, tensor, self.device)
        if tensor.dtype != torch.int32:
            raise TypeError(f"{name} must be int32, not {tensor.dtype}")
        if tensor.dim() != 1 or tensor.nbytes > _MAX_COUNT:
            raise ValueError(f"{name} must be 1-D and at most 1 GiB, not {list(tensor.shape)}")
