"""Captures and times a step that all ranks take together."""

from __future__ import annotations

import statistics
import threading
import time
from collections.abc import Callable

import torch

from ._driver import call
from .local import RankContext

_SAMPLES = 7
_WARM_UP_REPLAYS = 3
_TIMED_REPLAYS = 2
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


def time_step(context: RankContext, step: Callable[[], object], repeats: int) -> float:
    """Microseconds per `step` on the slowest rank: the median of seven samples. Collective.

    On a GPU a sample replays a graph of `repeats` steps. Make that last a millisecond or more,
    or the host's launch loop is what gets timed.
    """

    def steps() -> None:
        for _ in range(repeats):
            step()

    if context.device.type == "cuda":
        graph = capture_graph(context, steps)
        seconds = [_time_replays(context, graph) for _ in range(_SAMPLES)]
    else:
        step()
        seconds = [_time_on_host(context, steps) for _ in range(_SAMPLES)]
    slowest = map(max, zip(*context.comm.allgather(seconds), strict=True))
    return float(statistics.median(slowest)) * 1e6 / repeats


def _time_replays(context: RankContext, graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for event, replays in ((start, _WARM_UP_REPLAYS), (end, _TIMED_REPLAYS)):
        for _ in range(replays):
            graph.replay()
            context.comm.barrier()  # A rank that ran ahead could fill the queue and block a peer.
        event.record()
    context.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / _TIMED_REPLAYS


def _time_on_host(context: RankContext, steps: Callable[[], None]) -> float:
    context.synchronize()
    start = time.perf_counter()
    steps()
    return time.perf_counter() - start
