"""Runs cases on live ranks: one-shot and two-shot, eagerly and in a graph over a checkpoint."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mnnvl_memory.local import RankContext
from mnnvl_memory.timing import capture_graph
from mnnvl_memory.votes import vote

from .._ops import all_gather, moe_finalize
from .._ops.all_reduce import allreduce_fusion
from .._workspace import Workspace, create_allreduce_fusion_workspace
from .cases import DUAL_NORM, MOE_FINALIZE, NORM_QUANT, TOP_K, Case
from .reference import WrongResultError, verify


class Verdict(NamedTuple):
    case: Case
    backend: str
    #: Empty if the case passed.
    problem: str
    #: Of each output's bits.
    digests: dict[str, str]


class _Call(NamedTuple):
    run: Callable[[], None]
    outputs: dict[str, Tensor]


def warm_allocator(device: torch.device) -> None:
    """Fill torch's cache for this stream: a cudaMalloc can block behind a peer's waiting kernel."""
    if device.type == "cuda":
        sizes = [1 << 20] * 32 + [64 << 20]
        blocks = [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]
        blocks.clear()


def digest(tensor: Tensor) -> str:
    flat = tensor.cpu().flatten().clone(memory_format=torch.contiguous_format)
    return hashlib.sha1(flat.view(torch.uint8).numpy().data).hexdigest()


def check_cases(
    context: RankContext, cases: Sequence[Case], *, in_switch: bool = False, **options: Any
) -> list[Verdict]:
    """Every rank gets the same verdicts. `options` go to each workspace. Collective."""
    options = {"comm_backend": context.comm, "device": context.device, **options}
    with ExitStack() as cleanup:
        shared = create_allreduce_fusion_workspace(
            max_token_num=max(1, *(case.tokens for case in cases)),
            hidden_dim=max(case.hidden for case in cases),
            dtype=torch.float32,
            force_oneshot_support=True,
            in_switch_reduction=in_switch,
            **options,
        )
        cleanup.enter_context(shared)
        workspaces = [
            cleanup.enter_context(_workspace_for(context, case, options))
            if isinstance(case.operation, str)
            else shared
            for case in cases
        ]
        results = _run_four_ways(context, cases, workspaces)
    verdicts = []
    for index, (case, workspace, ways) in enumerate(zip(cases, workspaces, results, strict=True)):
        is_judge = index % context.world_size == context.rank  # One is enough: bits are compared.
        digests, problem = _judge(case, ways, shared.batch_invariant, is_judge)
        verdicts.append(Verdict(case, workspace.backend, problem, digests))
    return [_merge(opinions) for opinions in zip(*context.comm.allgather(verdicts), strict=True)]


def _workspace_for(context: RankContext, case: Case, options: Mapping[str, Any]) -> Workspace:
    shape = (context.world_size, context.rank, max(case.tokens, 1), case.hidden)
    if case.operation == DUAL_NORM:
        return all_gather.AllGatherDualNormWorkspace(*shape, **options)
    if case.operation == NORM_QUANT:
        return all_gather.AllGatherNormQuantWorkspace(*shape, **options)
    return moe_finalize.MoEFinalizeAllReduceWorkspace(*shape, TOP_K, **options)


def _run_four_ways(
    context: RankContext, cases: Sequence[Case], workspaces: Sequence[Workspace]
) -> list[list[dict[str, Tensor]]]:
    """For each case the outputs of one-shot and two-shot, eagerly and then in a graph."""
    eager: list[_Call] = []
    graphed: list[_Call] = []
    for case, workspace in zip(cases, workspaces, strict=True):
        arguments = {
            name: value.to(context.device) if isinstance(value, Tensor) else value
            for name, value in case.arguments(context.rank).items()
        }
        for calls in (eager, graphed):
            for one_shot in (True, False):
                outputs = case.outputs(context.device, every=calls is eager)
                run = functools.partial(_call, case, workspace, arguments, outputs, one_shot)
                calls.append(_Call(run, outputs))

    def run_all(calls: Sequence[_Call]) -> None:
        for call in calls:
            call.run()

    def check_all() -> None:
        for workspace in workspaces:
            workspace.check()

    def finish() -> None:
        context.synchronize()
        vote(context.comm, "a round", check_all)

    warm_allocator(context.device)
    context.synchronize()
    run_all(eager)
    again: Callable[[], None] = functools.partial(run_all, graphed)
    if context.device.type == "cuda" and workspaces[0].backend != "torch_distributed":
        again = capture_graph(context, again).replay
    finish()
    workspaces[0].checkpoint_prepare()
    workspaces[0].checkpoint_restore(context.comm)
    again()
    finish()
    return [
        [
            {name: tensor.cpu() for name, tensor in call.outputs.items()}
            for call in eager[start : start + 2] + graphed[start : start + 2]
        ]
        for start in range(0, len(eager), 2)
    ]


def _call(
    case: Case,
    workspace: Any,
    arguments: Mapping[str, Any],
    outputs: dict[str, Any],
    one_shot: bool,
) -> None:
    if isinstance(case.operation, int):
        allreduce_fusion(
            workspace=workspace,
            pattern=case.operation,
            use_oneshot=one_shot,
            **arguments,
            **outputs,
        )
    elif case.operation == MOE_FINALIZE:
        output = outputs["output"]
        moe_finalize.moe_finalize_rmsnorm_allreduce(output=output, workspace=workspace, **arguments)
    elif case.operation == DUAL_NORM:
        outputs["residual_out"], outputs["norm_out"] = (
            all_gather.all_gather_gated_residual_next_rmsnorm(workspace=workspace, **arguments)
        )
    else:
        outputs["quant_out"], outputs["scale_out"] = all_gather.all_gather_rmsnorm_fp4_quantize(
            workspace=workspace, **arguments
        )


def _judge(
    case: Case, ways: Sequence[Mapping[str, Tensor]], invariant: bool, check_values: bool
) -> tuple[dict[str, str], str]:
    bits = [{name: digest(tensor) for name, tensor in way.items()} for way in ways]
    try:
        for outputs in ways[: 1 if invariant else 2] if check_values else ():
            verify(case, outputs)
    except WrongResultError as error:
        return bits[1], str(error)
    if invariant and bits[0] != bits[1]:
        return bits[1], "one-shot and two-shot differ"
    if not (bits[2].items() <= bits[0].items() and bits[3].items() <= bits[1].items()):
        return bits[1], "a second call, in a graph where there are graphs, differs from the first"
    return bits[1], ""


def _merge(opinions: Sequence[Verdict]) -> Verdict:
    for rank, opinion in enumerate(opinions):
        if opinion.problem:
            return opinion._replace(problem=f"on rank {rank}, {opinion.problem}")
    for rank, opinion in enumerate(opinions):
        if opinion.digests != opinions[0].digests:
            return opinion._replace(problem=f"rank {rank} and rank 0 differ")
    return opinions[0]
