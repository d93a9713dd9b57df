"""Captures and times a step that all ranks take together."""

from __future__ import annotations

import logging
import statistics
import threading
import time
from collections.abc import Callable, Sequence

import torch

from ._memory.driver import call
from .local import RankContext

__all__ = ["capture_graph", "time_step"]

logger = logging.getLogger(__name__)

_SAMPLES = 7
_WARM_UP_REPLAYS = 3
_TIMED_REPLAYS = 2
_MOST_LENGTHENING = 4
_one_capture_at_a_time = threading.Lock()  # Captures share torch's random generator.


def capture_graph(context: RankContext, step: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """`step` as a CUDA graph on the current stream, ready to replay. Collective.

    Unlike `torch.cuda.graph`, this is safe when ranks are threads.
    """
    context.synchronize()
    graph = torch.cuda.CUDAGraph()
    with _one_capture_at_a_time:
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            step()
        finally:
            graph.capture_end()
        # A first replay would upload it, and that can block behind a peer's waiting kernel.
        call("cuGraphUpload", graph.raw_cuda_graph_exec(), torch.cuda.current_stream().cuda_stream)
    context.synchronize()
    return graph


def time_step(
    context: RankContext, step: Callable[[], object], repeats: int, *, eager: bool = False
) -> float:
    """Microseconds per `step` on the slowest rank: the median of seven samples. Collective.

    On a GPU a sample replays a graph of `repeats` steps, which should last a few milliseconds. If
    the GPU still runs out of work between replays, so that the host's launch loop would be what
    gets timed, the graph is made longer. With `eager` there is no graph: the host times each step
    until its stream is idle.
    """

    def steps() -> None:
        for _ in range(repeats):
            step()
            if eager and context.device.type == "cuda":
                torch.cuda.current_stream().synchronize()

    def median_of_worst(own: Sequence[float]) -> float:
        return float(statistics.median(map(max, zip(*context.comm.allgather(own), strict=True))))

    if eager or context.device.type != "cuda":
        step()
        samples = [_time_on_host(context, steps) for _ in range(_SAMPLES)]
        return median_of_worst(samples) * 1e6 / repeats
    longest = repeats * _MOST_LENGTHENING
    while True:
        graph = capture_graph(context, steps)
        seconds, ran_dry = zip(
            *(_time_replays(context, graph) for _ in range(_SAMPLES)), strict=True
        )
        microseconds = median_of_worst(seconds) * 1e6 / repeats
        if not median_of_worst(ran_dry):
            return microseconds
        if repeats == longest:
            logger.warning("%.1f µs is an upper bound: the GPU waited for the host", microseconds)
            return microseconds
        repeats *= 2


def _time_replays(context: RankContext, graph: torch.cuda.CUDAGraph) -> tuple[float, bool]:
    """Seconds a replay, and whether a timed one was launched after the one before had ended."""
    ends: list[torch.cuda.Event] = []
    ran_dry = False
    for replay in range(_WARM_UP_REPLAYS + _TIMED_REPLAYS):
        ran_dry |= replay >= _WARM_UP_REPLAYS and ends[-1].query()
        graph.replay()
        ends.append(torch.cuda.Event(enable_timing=True))
        ends[-1].record()
        context.comm.barrier()  # A rank that ran ahead could fill the queue and block a peer.
    context.synchronize()
    milliseconds = float(ends[_WARM_UP_REPLAYS - 1].elapsed_time(ends[-1]))
    return milliseconds / 1e3 / _TIMED_REPLAYS, ran_dry


def _time_on_host(context: RankContext, steps: Callable[[], None]) -> float:
    context.synchronize()
    start = time.perf_counter()
    steps()
    return time.perf_counter() - start
