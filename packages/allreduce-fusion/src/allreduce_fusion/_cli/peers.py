"""The all-reduces that `bench --against` times, on the inputs that ours gets."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mnnvl_memory.commands import FlashInfer
from mnnvl_memory.local import RankContext
from mnnvl_memory.votes import vote

from .. import AllReduceFusionPattern
from .._round.abi import Quantizer
from .cases import Case
from .measure import time_case
from .reference import verify_peer

#: Given a case's inputs and outputs by keyword, it returns the outputs that hold the result.
_Step = Callable[[dict[str, Any], dict[str, Tensor]], Mapping[str, Tensor]]

_TORCH_PATTERNS = (AllReduceFusionPattern.kAllReduce, AllReduceFusionPattern.kARResidualRMSNorm)


def _time_and_check(context: RankContext, case: Case, step: _Step) -> float:
    def on_new_tensors() -> Callable[[], Mapping[str, Tensor]]:
        arguments = case.arguments_on(context.device, context.rank)
        if "scale_factor" in arguments:  # A number would be copied to the GPU in each call.
            arguments["scale_factor"] = torch.tensor([arguments["scale_factor"]]).to(context.device)
        return partial(step, arguments, case.outputs(context.device, every=False))

    timed = on_new_tensors()
    timed()  # Compiling and connecting cannot be captured.
    microseconds = time_case(context, case, timed)
    on_host = {name: tensor.cpu() for name, tensor in on_new_tensors()().items()}
    vote(context.comm, f"validating {case.tokens} tokens", lambda: verify_peer(case, on_host))
    return microseconds


def time_flashinfer(
    context: RankContext, cases: Sequence[Case], backend: str
) -> Iterator[tuple[float, str]]:
    """Its `backend`, with the strategy that it picks, and with PDL and FP32 sums like ours."""
    largest = cases[-1]
    if "MoE" in largest.name:  # Their routes reach outside the rows, which only we define.
        raise ValueError("the MoE patterns are not compared")
    flashinfer = FlashInfer(context.device)
    allreduce_fusion = flashinfer.find("comm.allreduce_fusion")
    workspace = flashinfer.create(
        "comm.create_allreduce_fusion_workspace",
        backend=backend,
        world_size=context.world_size,
        rank=context.rank,
        max_token_num=largest.tokens,
        hidden_dim=largest.hidden,
        dtype=largest.dtype,
        comm_backend=flashinfer.create("comm.mnnvl.TorchDistBackend", group=dist.group.WORLD),
        group=dist.group.WORLD,
    )

    def step(arguments: dict[str, Any], outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        given = dict(outputs)
        if largest.quantizer == Quantizer.NVFP4:  # Its "mnnvl" backend refuses plain bytes.
            given["scale_out"] = given["scale_out"].view(torch.float8_e4m3fn)
        allreduce_fusion(
            workspace=workspace, pattern=largest.operation, fp32_acc=True, **arguments, **given
        )
        return outputs

    for case in cases:
        microseconds = _time_and_check(context, case, step)
        yield microseconds, f"{flashinfer.version}, backend {workspace.backend}"


def time_torch_distributed(
    context: RankContext, cases: Sequence[Case]
) -> Iterator[tuple[float, str]]:
    """`all_reduce` in place, then torch's own addition and RMSNorm."""
    if cases[0].operation not in _TORCH_PATTERNS:
        raise ValueError("torch has operators only for patterns 0 and 1")
    transport = "NCCL" if "nccl" in dist.get_backend_config(context.process_group) else "gloo"
    if context.device.type == "cuda" and transport != "NCCL":
        raise ValueError("it needs NCCL, and so a GPU for each rank")

    def step(arguments: dict[str, Any], outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        rows = arguments["input"]
        dist.all_reduce(rows, group=context.process_group)
        if "output" in outputs:
            return {"output": rows}
        added = torch.add(rows, arguments["residual_in"], out=outputs["residual_out"])
        normed = torch.rms_norm(added, rows.shape[1:], arguments["rms_gamma"], arguments["rms_eps"])
        return {"residual_out": added, "norm_out": normed}

    for case in cases:
        microseconds = _time_and_check(context, case, step)
        yield microseconds, f"{torch.__version__}, all_reduce over {transport}"
