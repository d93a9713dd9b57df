"""`allreduce-fusion demo`: a tensor-parallel projection, against the unsharded one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

import torch
import typer

from mnnvl_memory.commands import (
    DeviceOption,
    Hardware,
    JsonOption,
    ProcessesOption,
    RanksOption,
    console,
    print_json,
    run_on_ranks,
)
from mnnvl_memory.local import RankContext

from .. import AllReduceFusionPattern, allreduce_fusion, create_allreduce_fusion_workspace
from .conformance import digest

_JSON_VERSION = 1
_INNER_SIZE_PER_RANK = 64
_EPS = 1e-6
_MOST_ERROR = 0.006  # A few roundings to BF16.


@dataclass(frozen=True)
class _Report:
    hardware: Hardware
    backend: str
    strategy: str
    tokens: int
    hidden_size: int
    relative_error: float
    #: What was changed, and whether the last token kept its bits.
    same_bits: dict[str, bool]


def _run(context: RankContext, tokens: int, hidden: int) -> _Report:
    generator = torch.Generator().manual_seed(0)  # Every rank draws the whole layer.
    inner, dtype = _INNER_SIZE_PER_RANK * context.world_size, torch.bfloat16
    x, weight, residual, gamma = (
        torch.randn(shape, generator=generator).to(dtype).float()
        for shape in [(tokens, inner), (inner, hidden), (tokens, hidden), (hidden,)]
    )
    weight /= inner**0.5
    expected = torch.rms_norm(x @ weight + residual, [hidden], gamma, _EPS)
    ours = slice(context.rank * _INNER_SIZE_PER_RANK, (context.rank + 1) * _INNER_SIZE_PER_RANK)
    partial, residual, gamma = (
        it.to(dtype).to(context.device) for it in (x[:, ours] @ weight[ours], residual, gamma)
    )
    calls = [(tokens, None), (1, None), (tokens, True), (tokens, False)]
    outputs = [partial.new_empty((count, hidden)) for count, _ in calls]
    with create_allreduce_fusion_workspace(
        max_token_num=tokens,
        hidden_dim=hidden,
        dtype=dtype,
        comm_backend=context.comm,
        group=context.process_group,
        force_oneshot_support=True,
        device=context.device,
    ) as workspace:
        context.synchronize()
        for (count, use_oneshot), output in zip(calls, outputs, strict=True):
            allreduce_fusion(
                partial[-count:],
                workspace,
                AllReduceFusionPattern.kARResidualRMSNorm,
                residual_in=residual[-count:],
                rms_gamma=gamma,
                rms_eps=_EPS,
                norm_out=output,
                use_oneshot=use_oneshot,
            )
        context.synchronize()
        workspace.check()
        path = workspace.backend, workspace.strategy_for(tokens, hidden, dtype).name
    error = float((outputs[0].cpu() - expected).norm() / expected.norm())
    default, alone, one_shot, two_shot = (digest(output[-1]) for output in outputs)
    same_bits = {
        "on every rank": len(set(context.comm.allgather(default))) == 1,
        "alone and in the batch": alone == default,
        "by one-shot and two-shot": one_shot == two_shot,
    }
    return _Report(Hardware.of(context), *path, tokens, hidden, error, same_bits)


def demo(
    tokens: Annotated[int, typer.Option(min=1)] = 32,
    hidden_size: Annotated[int, typer.Option(min=8)] = 2880,
    ranks: RanksOption = None,
    device: DeviceOption = None,
    processes: ProcessesOption = False,
    json: JsonOption = False,
) -> None:
    """Finish a row-parallel projection with all-reduce + residual + RMSNorm, and check it."""
    report = run_on_ranks(
        _run, tokens, hidden_size, ranks=ranks, device=device, processes=processes
    )[0]
    if json:
        print_json(report, version=_JSON_VERSION)
    else:
        out = console()
        out.print(f"{report.hardware}\nbackend {report.backend}, strategy {report.strategy}")
        out.print(f"{tokens} tokens of hidden size {hidden_size} in BF16")
        out.print(f"Relative error against the unsharded layer: {report.relative_error:.2g}")
        for change, same in report.same_bits.items():
            out.print(f"Same bits {change}: {'[green]yes' if same else '[red]no'}")
    if not (report.relative_error <= _MOST_ERROR and all(report.same_bits.values())):
        raise typer.Exit(1)
