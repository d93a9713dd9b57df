"""Runs cases on live ranks in every way, eagerly and in a graph over a checkpoint."""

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

from .._create import create_allreduce_fusion_workspace
from .._ops import all_gather, moe_finalize
from .._ops.all_reduce import allreduce_fusion
from .._workspace import CollectiveWorkspace
from .cases import DUAL_NORM, MOE_FINALIZE, NORM_QUANT, TOP_K, Case
from .halves import in_halves
from .reference import WrongResultError, verify

_ONE_SHOT, _TWO_SHOT, _HALVES = "one-shot", "two-shot", "reduce-scatter and all-gather"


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


class _Results(NamedTuple):
    """The outputs of one way to run a case."""

    eager: dict[str, Tensor]
    graphed: dict[str, Tensor]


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
        results = _run_every_way(context, cases, workspaces)
    verdicts = []
    for index, (case, workspace, ways) in enumerate(zip(cases, workspaces, results, strict=True)):
        is_judge = index % context.world_size == context.rank  # One is enough: bits are compared.
        digests, problem = _judge(case, ways, shared.batch_invariant, is_judge)
        verdicts.append(Verdict(case, workspace.backend, problem, digests))
    return [_merge(opinions) for opinions in zip(*context.comm.allgather(verdicts), strict=True)]


def _workspace_for(
    context: RankContext, case: Case, options: Mapping[str, Any]
) -> CollectiveWorkspace:
    shape = (context.world_size, context.rank, max(case.tokens, 1), case.hidden)
    if case.operation == DUAL_NORM:
        return all_gather.AllGatherDualNormWorkspace(*shape, **options)
    if case.operation == NORM_QUANT:
        return all_gather.AllGatherNormQuantWorkspace(*shape, **options)
    return moe_finalize.MoEFinalizeAllReduceWorkspace(*shape, TOP_K, **options)


def _run_every_way(
    context: RankContext, cases: Sequence[Case], workspaces: Sequence[CollectiveWorkspace]
) -> list[dict[str, _Results]]:
    """For each case, the results of each way."""
    pairs: list[dict[str, list[_Call]]] = []
    for case, workspace in zip(cases, workspaces, strict=True):
        arguments = case.arguments_on(context.device, context.rank)
        pairs.append({})
        for way in (_ONE_SHOT, _TWO_SHOT, _HALVES) if case.has_halves else (_ONE_SHOT, _TWO_SHOT):
            outputs = (case.outputs(context.device, every=every) for every in (True, False))
            pairs[-1][way] = [_prepare(case, way, workspace, arguments, it) for it in outputs]
    eager, graphed = zip(*(pair for ways in pairs for pair in ways.values()), strict=True)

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
    if context.device.type == "cuda" and workspaces[0].supports_cuda_graph:
        again = capture_graph(context, again).replay
    finish()
    workspaces[0].checkpoint_prepare()
    workspaces[0].checkpoint_restore(context.comm)
    again()
    finish()

    def on_host(call: _Call) -> dict[str, Tensor]:
        return {name: tensor.cpu() for name, tensor in call.outputs.items()}

    return [{way: _Results(*map(on_host, pair)) for way, pair in ways.items()} for ways in pairs]


def _prepare(
    case: Case, way: str, workspace: Any, arguments: Mapping[str, Any], outputs: dict[str, Tensor]
) -> _Call:
    if way == _HALVES:
        return _Call(in_halves(case, workspace, arguments, outputs), outputs)
    run = functools.partial(_call, case, workspace, arguments, outputs, way == _ONE_SHOT)
    return _Call(run, outputs)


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
    case: Case, ways: Mapping[str, _Results], invariant: bool, check_values: bool
) -> tuple[dict[str, str], str]:
    def digests(outputs: Mapping[str, Tensor]) -> dict[str, str]:
        return {name: digest(tensor) for name, tensor in outputs.items()}

    bits = {way: digests(results.eager) for way, results in ways.items()}
    for way, results in ways.items():
        try:
            if way == _ONE_SHOT or (
                way == _TWO_SHOT and not invariant
            ):  # Only there a switch adds.
                if check_values:
                    verify(case, results.eager)
            elif bits[way] != bits[_ONE_SHOT]:
                raise WrongResultError(f"the bits differ from those of {_ONE_SHOT}")
            if not digests(results.graphed).items() <= bits[way].items():
                raise WrongResultError(
                    "a second call, in a graph where there are graphs, differs from the first"
                )
        except WrongResultError as error:
            return bits[_TWO_SHOT], f"by {way}, {error}"
    return bits[_TWO_SHOT], ""


def _merge(opinions: Sequence[Verdict]) -> Verdict:
    for rank, opinion in enumerate(opinions):
        if opinion.problem:
            return opinion._replace(problem=f"on rank {rank}, {opinion.problem}")
    for rank, opinion in enumerate(opinions):
        if opinion.digests != opinions[0].digests:
            return opinion._replace(problem=f"rank {rank} and rank 0 differ")
    return opinions[0]
