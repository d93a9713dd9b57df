"""One rank's routed tokens, for the all-to-all and for the layer."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import ep_backends
from mnnvl_memory.formats import ROW_FORMATS
from mnnvl_memory.local import RankContext
from mnnvl_memory.timing import time_step

BF16 = torch.bfloat16
_GRANITE = Path(__file__).with_name("data") / "granite_routing.safetensors"
_ROW_FORMATS = {"DeepSeekFp8": "block_fp8", "NVFP4": "nvfp4"}
_GRAPH_US = 4000
_ZIPF_EXPONENT = 1.0


@dataclasses.dataclass(frozen=True)
class Shape:
    ranks: int = 8
    hidden: int = 7168
    top_k: int = 8
    experts: int = 256
    #: Of the dispatched rows, as `QuantFormat` names it.
    format: str = "BF16"
    #: "uniform", "skewed" or "granite".
    routing: str = "uniform"
    #: In uniform routing, how many of the first experts every token picks.
    hot: int = 0
    #: Whether a kernel between the phases reads the received rows and writes the results.
    with_expert: bool = False


class Workload:
    """One rank's inputs.

    For a round without real experts, every row of a rank's expert output is the same random vector,
    so the results can be checked wherever an implementation puts a token.
    """

    def __init__(self, context: RankContext, shape: Shape, tokens: int, seed: int = 0) -> None:
        self.context, self.shape, self.tokens = context, shape, tokens
        ranks, device = shape.ranks, context.device
        shared, own = (
            {"generator": torch.Generator(device).manual_seed(seed << 16 | it), "device": device}
            for it in (0, 1 + context.rank)
        )
        if shape.routing == "granite":
            from safetensors.torch import load_file

            recorded = load_file(_GRANITE)["topk_ids"][12].to(device)
            ids = recorded[torch.arange(ranks * tokens, device=device) % len(recorded)].long()
        elif shape.routing == "skewed":
            popularity = (torch.randperm(shape.experts, **shared) + 1.0) ** -_ZIPF_EXPONENT
            chances = popularity.expand(ranks * tokens, -1)
            ids = torch.multinomial(chances, shape.top_k, generator=shared["generator"])
        else:
            scores = torch.rand(ranks * tokens, shape.experts, **shared)
            scores[:, : shape.hot] += 1
            ids = scores.topk(shape.top_k).indices
        self.all_ids = ids.view(ranks, tokens, -1)
        self.ids = self.all_ids[context.rank].int()
        self.weights = torch.rand(tokens, shape.top_k, **own)
        self.unquantized = self.rows = torch.randn(tokens, shape.hidden, dtype=BF16, **own)
        self.scales: Tensor | None = None
        if shape.format != "BF16":
            self.rows, self.scales = ROW_FORMATS[_ROW_FORMATS[shape.format]].quantize(self.rows)
        self.vectors = torch.randn(ranks, shape.hidden, dtype=BF16, **shared)
        self.output = torch.empty(tokens, shape.hidden, dtype=BF16, device=device)
        self.owners = self.ids.long() * ranks // shape.experts
        self.goes_to = torch.zeros(tokens, ranks, device=device).scatter_(1, self.owners, 1.0)

    @property
    def batch(self) -> tuple[Tensor, Tensor, Tensor]:
        """The arguments of a layer, or of a grouped dispatch."""
        return self.unquantized, self.ids, self.weights

    @property
    def bootstrap(self) -> ep_backends.BootstrapConfig:
        context = self.context
        return ep_backends.BootstrapConfig(context.world_size, context.rank, device=context.device)

    @property
    def shares(self) -> Tensor:
        """For each token and rank, the sum of the weights of its picks there."""
        return torch.zeros_like(self.goes_to).scatter_add_(1, self.owners, self.weights)

    def expert_output(self, rows: int | None = None) -> Tensor:
        return self.vectors[self.context.rank].repeat(rows or self.shape.ranks * self.tokens, 1)

    def run_expert(self, received: Tensor, results: Tensor) -> Tensor:
        """Like real experts, it leaves the caches full of its own reads and writes."""
        return torch.neg(received, out=results) if self.shape.with_expert else results

    def params(self, capacity: int | None = None) -> ep_backends.MoEEpCommParams:
        shape, rows = self.shape, ep_backends.QuantFormat[self.shape.format]
        return ep_backends.MoEEpCommParams(
            shape.experts, shape.top_k, capacity or self.tokens, shape.hidden, dispatch_format=rows
        )

    def time(self, step: Callable[[], object], least_us: float = 7) -> float:
        """Microseconds per `step`. `least_us` is a rough guess at its time apart from the rows.

        That sizes the graph, which must outlast the host's launch loop.
        """
        shape = self.shape
        guess_us = least_us + self.tokens * shape.hidden * shape.ranks * shape.top_k / 1.2e6
        self.output.fill_(torch.nan)
        repeats = max(math.ceil(_GRAPH_US / guess_us), 2) if self.output.is_cuda else 1
        return time_step(self.context, step, repeats)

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
