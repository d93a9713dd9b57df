"""The data of a timed all-to-all round, and FlashInfer's and our ways of running it."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import tvm_ffi
from safetensors.torch import load_file
from torch import Tensor

import ep_backends
from mnnvl_memory import formats
from mnnvl_memory.local import RankContext
from mnnvl_memory.timing import capture_graph, time_step

BF16 = torch.bfloat16
TIMEOUT_SEC = 10
_GRANITE = Path(__file__).with_name("data") / "granite_routing.safetensors"
_QUANTIZERS = {
    "DeepSeekFp8": formats.quantize_block_fp8,
    "NVFP4": lambda rows: formats.quantize_nvfp4(rows, 1.0),
}
_PEER_FORMATS = {"BF16": "BF16", "DeepSeekFp8": "FP8_BLOCK128", "NVFP4": "NVFP4"}
_PEER_SENTINEL_TOKENS = 128
_GRAPH_US = 4000
_ZIPF_EXPONENT = 1.0


@dataclasses.dataclass(frozen=True)
class Shape:
    ranks: int = 8
    hidden: int = 7168
    top_k: int = 8
    experts: int = 256
    format: str = "BF16"
    #: "uniform", "skewed" or "granite".
    routing: str = "uniform"
    #: Whether a kernel between the phases reads the received rows and writes the results.
    with_expert: bool = False


class Workload:
    """One rank's inputs. Every row of a rank's expert output is the same random vector, so the
    results can be checked wherever an implementation puts a token."""

    def __init__(self, context: RankContext, shape: Shape, tokens: int) -> None:
        self.context, self.shape, self.tokens = context, shape, tokens
        ranks, device = shape.ranks, context.device
        shared = {"generator": torch.Generator(device).manual_seed(0), "device": device}
        own = {"generator": torch.Generator(device).manual_seed(1 + context.rank), "device": device}
        if shape.routing == "granite":
            recorded = load_file(_GRANITE)["topk_ids"][12].to(device)
            ids = recorded[torch.arange(ranks * tokens, device=device) % len(recorded)].long()
        elif shape.routing == "skewed":
            popularity = (torch.randperm(shape.experts, **shared) + 1.0) ** -_ZIPF_EXPONENT
            chances = popularity.expand(ranks * tokens, -1)
            ids = torch.multinomial(chances, shape.top_k, generator=shared["generator"])
        else:
            ids = torch.rand(ranks * tokens, shape.experts, **shared).topk(shape.top_k).indices
        self.all_ids = ids.view(ranks, tokens, -1)
        self.ids = self.all_ids[context.rank].int()
        self.weights = torch.rand(tokens, shape.top_k, **own)
        self.unquantized = self.rows = torch.randn(tokens, shape.hidden, dtype=BF16, **own)
        self.scales: Tensor | None = None
        if shape.format != "BF16":
            self.rows, self.scales = _QUANTIZERS[shape.format](self.rows)
        self.vectors = torch.randn(ranks, shape.hidden, dtype=BF16, **shared)
        self.output = torch.empty(tokens, shape.hidden, dtype=BF16, device=device)
        self.owners = self.ids.long() // (shape.experts // ranks)
        self.goes_to = torch.zeros(tokens, ranks, device=device).scatter_(1, self.owners, 1.0)

    def expert_output(self, rows: int | None = None) -> Tensor:
        return self.vectors[self.context.rank].repeat(rows or self.shape.ranks * self.tokens, 1)

    def run_expert(self, received: Tensor, results: Tensor) -> Tensor:
        """Like real experts, it leaves the caches full of its own reads and writes."""
        return torch.neg(received, out=results) if self.shape.with_expert else results

    def params(self, capacity: int | None = None) -> ep_backends.MoEEpCommParams:
        shape, wire = self.shape, ep_backends.QuantFormat[self.shape.format]
        return ep_backends.MoEEpCommParams(
            shape.experts, shape.top_k, capacity or self.tokens, shape.hidden, dispatch_format=wire
        )

    def time(self, step: Callable[[], object], least_us: float = 7) -> float:
        """`least_us` is a rough guess at the shortest round. It sizes the graph, which must
        outlast the host's launch loop."""
        shape = self.shape
        guess_us = least_us + self.tokens * shape.hidden * shape.ranks * shape.top_k / 1.2e6
        self.output.fill_(torch.nan)
        return time_step(self.context, step, math.ceil(_GRAPH_US / guess_us))

    def check_output(self, shares: Tensor | None = None) -> None:
        expected = (self.goes_to if shares is None else shares) @ self.vectors.float()
        if self.shape.with_expert:
            expected = -self.goes_to.sum(1, keepdim=True) * self.rows.float()
        torch.testing.assert_close(
            self.output.float(), expected, rtol=2**-7, atol=2**-7 * 8 * (shares is not None) + 1e-5
        )

    def check_received(self, rows: Tensor, ids: Tensor) -> None:
        """Compares checksums of the rows that hold a token, in any order."""

        def checksums(of: Tensor) -> Tensor:
            return of.view(torch.int32).sum(1)

        mine = checksums(self.rows).cpu()
        sent = [mine[self.goes_to[:, rank].cpu() > 0].tolist() for rank in range(self.shape.ranks)]
        expected = [
            it for lists in self.context.comm.allgather(sent) for it in lists[self.context.rank]
        ]
        assert sorted(checksums(rows)[ids[:, 0] >= 0].tolist()) == sorted(expected)


def create_ours(work: Workload, config: Any = None, capacity: int | None = None) -> Any:
    context = work.context
    config = dataclasses.replace(
        config or ep_backends.NVLinkOneSidedConfig(),
        comm_backend=context.comm,
        timeout_sec=TIMEOUT_SEC,
    )
    bootstrap = ep_backends.BootstrapConfig(context.world_size, context.rank, device=context.device)
    return ep_backends.create_communication(bootstrap, work.params(capacity), config)


def time_ours(work: Workload, backend: Any, in_place: bool) -> float:
    """Microseconds a round, through the public class."""
    elsewhere = None if in_place else work.expert_output()
    seen = {}

    def step() -> None:
        seen["received"] = backend.dispatch(
            work.rows,
            work.ids,
            work.weights,
            hidden_states_scale=work.scales,
            runtime_max_tokens_per_rank=work.tokens,
        )
        seen["buffer"] = backend.get_combine_input_buffer(BF16)
        results = seen["buffer"] if in_place else elsewhere
        backend.combine(
            work.run_expert(seen["received"].hidden_states, results), output=work.output
        )

    work.run_expert(work.rows, work.output)  # Loads its kernel while no rank waits.
    work.context.synchronize()
    step()
    work.context.synchronize()
    seen["buffer"].copy_(work.vectors[work.context.rank])
    if not in_place:
        seen["buffer"].fill_(torch.nan)
    microseconds = work.time(step)
    backend.check()
    work.check_output()
    work.check_received(seen["received"].hidden_states, seen["received"].topk_ids)
    return microseconds


@functools.cache
def _peer_module(folder: Path) -> tuple[Any, dict[str, int]]:
    module = tvm_ffi.load_module(str((folder / "a2a.so").resolve()))
    names, values = module.moe_a2a_get_metainfo_index_pairs()
    pairs = zip(names, values, strict=True)
    return module, {str(name).removeprefix("MOE_A2A_"): int(value) for name, value in pairs}


class Peer:
    """FlashInfer's kernels, launched as its class launches them. Collective."""

    _workspace: Tensor  # Rank 0 allocates it for all.

    def __init__(self, work: Workload, folder: Path, sentinel: bool) -> None:
        self.work, self.sentinel, shape = work, sentinel, work.shape
        self.ops, index = _peer_module(folder)
        self.rank, self.all_rows = work.context.rank, shape.ranks * work.tokens
        self.meta = torch.empty(index["NUM_METAINFO_FIELDS"], dtype=torch.int64)
        token_bytes = work.params().dispatch_bytes_per_token + 8 * shape.top_k
        regions = (
            self.all_rows * token_bytes + index["MAX_PAYLOADS"] * 256,
            self.all_rows * shape.hidden * 2,
        )
        self.ops.moe_a2a_get_workspace_layout(
            shape.ranks, work.tokens, shape.top_k, *regions, 0, 0, False, self.meta
        )
        if sentinel:
            wire = index[f"SENTINEL_FORMAT_{_PEER_FORMATS[shape.format]}"]
            self.ops.moe_a2a_sentinel_extend_workspace_layout(
                self.meta, work.tokens, wire, shape.hidden
            )
        self.size = int(self.meta[index["WORKSPACE_SIZE_INDEX"]])
        work.context.synchronize()
        if self.rank == 0:
            padded = -(-self.size // 4096) * 4096
            Peer._workspace = torch.zeros(
                shape.ranks, padded, dtype=torch.uint8, device=work.context.device
            )
        work.context.synchronize()
        self.space = Peer._workspace
        self.ops.moe_a2a_initialize(self.space, self.meta, self.rank, shape.ranks)
        work.context.synchronize()

    @classmethod
    def protocols(cls, work: Workload, folder: Path) -> dict[str, bool]:
        """Its protocols that take this workload, and whether each is the sentinel."""
        ops, index = _peer_module(folder)
        wire = index[f"SENTINEL_FORMAT_{_PEER_FORMATS[work.shape.format]}"]
        try:
            ops.moe_a2a_sentinel_row_bytes(wire, work.shape.hidden, work.shape.top_k)
        except (RuntimeError, ValueError):
            return {"fence": False}
        small = work.tokens <= _PEER_SENTINEL_TOKENS
        return {"fence": False, "sentinel": True} if small else {"fence": False}

    def _view(self, offset: int, dtype: torch.dtype, columns: int) -> Tensor:
        end = offset + self.all_rows * columns * dtype.itemsize
        return self.space[self.rank, offset:end].view(dtype).view(self.all_rows, columns)

    def dispatch(self, rows: Tensor, scales: Tensor | None) -> list[Tensor]:
        """The received rows, scales if any, ids and weights."""
        work, shape = self.work, self.work.shape
        payloads = [it for it in (rows, scales, work.ids, work.weights) if it is not None]
        offsets, self.combine_offset, _ = self.ops.moe_a2a_dispatch(
            *(work.ids, payloads, self.space, self.meta, work.tokens, self.rank, shape.ranks),
            *(shape.top_k, shape.experts, None, False, len(payloads) - 2 if self.sentinel else -1),
            *(-1, self.sentinel, False, None, TIMEOUT_SEC, True),
        )
        views = [
            self._view(at, it.dtype, it.shape[1]) for at, it in zip(offsets, payloads, strict=True)
        ]
        if not self.sentinel:
            ids = views[-2].view(shape.ranks, work.tokens, -1)
            self.ops.moe_a2a_sanitize_expert_ids(ids, self.space, self.meta, self.rank, -1, True)
        return views

    def buffer(self) -> Tensor:
        return self._view(self.combine_offset, BF16, self.work.shape.hidden)

    def combine(self, partials: Tensor) -> None:
        work, shape = self.work, self.work.shape
        self.ops.moe_a2a_combine(
            *(partials.view(shape.ranks, work.tokens, -1), work.tokens, self.space, self.meta),
            *(work.tokens, self.rank, shape.ranks, shape.top_k, self.combine_offset, False, False),
            *(False, False, None, work.output, TIMEOUT_SEC, True, self.sentinel),
        )

    def time(self, in_place: bool) -> float:
        work, seen = self.work, []
        elsewhere = None if in_place else work.expert_output()

        def step() -> None:
            seen[:] = self.dispatch(work.rows, work.scales)
            self.combine(work.run_expert(seen[0], self.buffer() if in_place else elsewhere))

        # A graph loads the kernels without running them beside a rank that waits.
        capture_graph(work.context, step)
        self.buffer().copy_(work.vectors[self.rank])
        if not in_place:
            self.buffer().fill_(torch.nan)
        microseconds = work.time(step, 9 if self.sentinel else 15)
        work.check_output()
        if not self.sentinel:  # Its sentinel combine clears the received rows.
            work.check_received(seen[0], seen[-2])
        return microseconds
