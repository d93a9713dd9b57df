"""One side of `benchmarks.release`. It uses only names that every release since 0.2.0 has.

Each line of its input is a request in JSON, and each line of its output the answer: a case to set
up, then `true` for each timing of it, and `false` for its result.
"""

from __future__ import annotations

import gc
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

import allreduce_fusion as fusion
import ep_backends as ep
from mnnvl_memory.local import RankContext, run_ranks
from mnnvl_memory.timing import capture_graph, time_step

BF16, TOP_K = torch.bfloat16, 8
_GRAPH_US = 4000
_CHECKED_VALUES = 128

Step = Callable[[], Tensor]


class Case(NamedTuple):
    call: str
    ranks: int
    tokens: int
    capacity: int
    hidden: int
    experts: int
    #: Of the layer's experts.
    inner: int
    device: str


class Rank:
    """Its inputs, which are the same on both sides, and a method for each call."""

    def __init__(self, context: RankContext, case: Case) -> None:
        self.context, self.case = context, case
        generator = torch.Generator(context.device).manual_seed(context.rank)
        self._random: dict[str, Any] = {"generator": generator, "device": context.device}
        self._options: dict[str, Any] = {"comm_backend": context.comm, "timeout_sec": 60}
        self._bootstrap = ep.BootstrapConfig(case.ranks, context.rank, device=context.device)
        self._params = ep.MoEEpCommParams(case.experts, TOP_K, case.capacity, case.hidden)
        weights, ids = torch.rand(case.tokens, case.experts, **self._random).topk(TOP_K)
        self._batch = self._rows(case.tokens), ids.int(), weights

    @contextmanager
    def exchange(self) -> Iterator[Step]:
        output, row = self._rows(self.case.tokens), self._rows(1)
        with self._backend() as backend:

            def step(fills: bool = False) -> Tensor:
                backend.dispatch(*self._batch)
                results = backend.get_combine_input_buffer(BF16)
                if fills:
                    self.context.synchronize()
                    results.copy_(row)
                    self.context.synchronize()
                return backend.combine(results, output=output)

            self.context.synchronize()
            step(fills=True)
            yield step

    @contextmanager
    def grouped(self) -> Iterator[Step]:
        output = self._rows(self.case.tokens)
        results = self._rows(1).repeat(self.case.ranks * self.case.capacity * TOP_K, 1)
        with self._backend() as backend:

            def step() -> Tensor:
                backend.dispatch_grouped(*self._batch, quantize=ep.QuantFormat.DeepSeekFp8)
                return backend.combine_grouped(results, output=output)

            yield step

    @contextmanager
    def layer(self) -> Iterator[Step]:
        case = self.case
        shapes = (2 * case.inner, case.hidden), (case.hidden, case.inner)
        values = [torch.randn(case.experts // case.ranks, *it, **self._random) for it in shapes]
        scales = [torch.full_like(it[:, ::128, ::128], it.shape[2] ** -0.5) for it in values]
        pack = ep.MoEWeightPack(*(it.to(torch.float8_e4m3fn) for it in values), *scales)
        with ep.MoELayer(self._bootstrap, self._params, pack, **self._options) as layer:
            yield lambda: layer(*self._batch)

    @contextmanager
    def all_reduce(self) -> Iterator[Step]:
        case, pattern = self.case, fusion.AllReduceFusionPattern.kARResidualRMSNorm
        given = {it: self._rows(case.tokens) for it in ("residual_in", "residual_out", "norm_out")}
        norm = {"rms_gamma": self._rows(1)[0], "rms_eps": 1e-6, "launch_with_pdl": True}
        sizes = {"max_token_num": case.capacity, "hidden_dim": case.hidden, "dtype": BF16}
        options = {**sizes, **self._options, "device": self.context.device}
        with fusion.create_allreduce_fusion_workspace(**options) as workspace:

            def step() -> Tensor:
                fusion.allreduce_fusion(self._batch[0], workspace, pattern, **given, **norm)
                return given["norm_out"]

            yield step

    def _rows(self, count: int) -> Tensor:
        return torch.randn(count, self.case.hidden, dtype=BF16, **self._random)

    def _backend(self) -> Any:
        config = ep.NVLinkOneSidedConfig(**self._options)
        return ep.create_communication(self._bootstrap, self._params, config)


def answer(value: object) -> None:
    sys.stdout.write(json.dumps(value) + "\n")
    sys.stdout.flush()


def serve(context: RankContext, case: Case) -> list[float]:
    """Some values of its last output."""
    is_cuda, latest = context.device.type == "cuda", []
    if is_cuda and case.ranks == 1:
        torch.cuda.set_stream(torch.cuda.Stream())  # It leaves the lane.

    def is_asked_after(value: object) -> bool:
        context.synchronize()
        if context.rank == 0:
            answer(value)
        return bool(context.comm.allgather(context.rank or json.loads(input()))[0])

    with getattr(Rank(context, case), case.call)() as call:

        def step() -> None:
            latest[:] = [call()]

        microseconds, repeats = None, 1
        if is_cuda:
            capture_graph(context, step)  # Loads kernels while no rank waits.
        while is_asked_after(microseconds):
            if is_cuda and microseconds is None:
                repeats = max(round(_GRAPH_US / time_step(context, step, 16)), 2)
            microseconds = time_step(context, step, repeats)
        return latest[0][-1, :_CHECKED_VALUES].tolist()


if __name__ == "__main__":
    answer(ep.__file__)
    for line in sys.stdin:
        asked = Case(*json.loads(line))
        values = run_ranks(serve, asked.ranks, asked, device=asked.device)
        gc.collect()
        torch.cuda.empty_cache()  # Each lane caches memory of its own.
        answer(values)
