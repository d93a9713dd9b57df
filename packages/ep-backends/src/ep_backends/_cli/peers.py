"""The all-to-alls that `bench --against` times, with the rounds and checks that ours get."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import torch
import torch.distributed as dist

from mnnvl_memory.commands import FlashInfer
from mnnvl_memory.local import RankContext

from .. import MoEEpCommunication, MoEEpDispatchResult
from .backends import BackendName, bootstrap_of
from .measure import BenchSpec, Timer, timer_for
from .workload import QUANT_FORMATS

_FLASHINFER_CONFIGS = {
    BackendName.ONE_SIDED: "NVLinkOneSidedConfig",
    BackendName.CAKE: "CakeAlltoAllConfig",
    BackendName.TWO_SIDED: "NVLinkTwoSidedConfig",
}


def _create_theirs(flashinfer: FlashInfer, context: RankContext, work: BenchSpec) -> Any:
    ours = work.params
    row_format = QUANT_FORMATS[work.format].name
    params = flashinfer.create(
        "moe_ep.MoEEpCommParams",
        num_experts=ours.num_experts,
        top_k=ours.top_k,
        max_tokens_per_rank=ours.max_tokens_per_rank,
        hidden_size=ours.hidden_size,
        dtype=ours.dtype,
        dispatch_format=flashinfer.find("fused_moe.QuantFormat")[row_format],
    )
    bootstrap = flashinfer.create(
        "moe_ep.BootstrapConfig", context.world_size, context.rank, process_group=dist.group.WORLD
    )
    extra = work.extra_payload_bytes
    options = {"extra_payload_bytes_per_token": extra} if extra else {}
    config = flashinfer.create(f"moe_ep.{_FLASHINFER_CONFIGS[work.backend]}", **options)
    return flashinfer.create("moe_ep.create_communication", bootstrap, params, backend=config)


class _FlashInferRounds(MoEEpCommunication):
    """Passes each call on, and adds the expert placement that the checks read."""

    backend_name = "flashinfer"

    def __init__(self, context: RankContext, work: BenchSpec, theirs: Any) -> None:
        super().__init__(bootstrap_of(context), work.params)
        self._theirs = theirs
        for name in ("supports_cuda_graph", "combine_reads_only_local_expert_rows"):
            setattr(self, name, getattr(theirs, name))

    def dispatch(self, *args: Any, **kwargs: Any) -> MoEEpDispatchResult:
        return cast(MoEEpDispatchResult, self._theirs.dispatch(*args, **kwargs))

    def get_combine_input_buffer(self, dtype: torch.dtype) -> torch.Tensor | None:
        return cast(torch.Tensor | None, self._theirs.get_combine_input_buffer(dtype))

    def combine(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return cast(torch.Tensor, self._theirs.combine(*args, **kwargs))


def time_flashinfer(context: RankContext, work: BenchSpec) -> Iterator[tuple[float, str]]:
    """Its backend of the same name as ours, or else its one-sided one."""
    if work.expert_size:
        raise ValueError("FlashInfer has no grouped dispatch, which --expert-size times")
    if work.backend not in _FLASHINFER_CONFIGS:
        work = replace(work, backend=BackendName.ONE_SIDED)
    flashinfer = FlashInfer(context.device)
    theirs = _create_theirs(flashinfer, context, work)
    timer = Timer(context, _FlashInferRounds(context, work, theirs), work)
    for count in work.tokens:
        yield timer.measure(count).microseconds, f"{flashinfer.version}, backend {work.backend}"


def time_torch_distributed(context: RankContext, work: BenchSpec) -> Iterator[tuple[float, str]]:
    """`all_to_all_single`, with the packing and summing around it in plain torch."""
    work = replace(work, backend=BackendName.TORCH_DISTRIBUTED)
    transport = "NCCL" if "nccl" in dist.get_backend_config(context.process_group) else "gloo"
    with timer_for(context, work) as timer:
        for count in work.tokens:
            microseconds = timer.measure(count).microseconds
            yield microseconds, f"{torch.__version__}, all_to_all_single over {transport}, eager"
