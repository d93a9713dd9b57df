"""Rows may lie in batches, in every collective, eagerly and compiled."""

import pytest
import torch
from allreduce_support import BF16, create, randn

import allreduce_fusion as fusion
from allreduce_fusion._cli.cases import DUAL_NORM, MOE_FINALIZE, NORM_QUANT, OPERATIONS, TOP_K, Case
from allreduce_fusion._cli.conformance import warm_allocator
from mnnvl_memory.local import run_ranks

BATCH, TOKENS, HIDDEN = (3, 2), 6, 640
EXPERT_MAJOR = ("moe_reduction_scale_input", "moe_reduction_active_experts_token_input")


def workspace_for(context, operation):
    warm_allocator(context.device)
    shape = (context.world_size, context.rank, 4 * TOKENS, HIDDEN)
    options = {"comm_backend": context.comm, "device": context.device, "timeout_sec": 60}
    if operation == MOE_FINALIZE:
        return fusion.MoEFinalizeAllReduceWorkspace(*shape, TOP_K, **options)
    if operation == DUAL_NORM:
        return fusion.AllGatherDualNormWorkspace(*shape, **options)
    if operation == NORM_QUANT:
        return fusion.AllGatherNormQuantWorkspace(*shape, **options)
    return create(context, *shape[2:])


def in_batches(name, value, batch):
    if not torch.is_tensor(value) or value.dim() < 2:
        return value
    axis = name in EXPERT_MAJOR
    # The rows of experts are not tokens, and may have batches of their own.
    is_tokens = value.shape[axis] == torch.Size(batch).numel()
    return value.unflatten(int(axis), batch if is_tokens else (3, -1))


def function_of(operation):
    return getattr(fusion, operation) if isinstance(operation, str) else fusion.allreduce_fusion


def call_of(context, case, batch):
    """The arguments, and the outputs among them. The result is left to be allocated."""
    outputs = case.outputs(context.device, every=False)
    arguments = case.arguments(context.rank)
    if not isinstance(case.operation, str):
        arguments["pattern"] = case.operation
        del outputs[next(it for it in ("quant_out", "norm_out", "output") if it in outputs)]
    call = {k: v.to(context.device) if torch.is_tensor(v) else v for k, v in arguments.items()}
    call = {name: in_batches(name, it, batch) for name, it in {**call, **outputs}.items()}
    return call, [call[name] for name in outputs]


def as_list(result):
    return [] if result is None else [result] if torch.is_tensor(result) else list(result)


def assert_same(actual, expected, batch):
    for one, other in zip(actual, expected, strict=True):
        assert one.shape == in_batches("output", other, batch).shape
        assert one.dtype == other.dtype
        assert torch.equal(*(it.cpu().flatten().clone().view(torch.uint8) for it in (one, other)))


@pytest.mark.parametrize("operation", OPERATIONS)
def test_batches_give_the_bits_of_a_matrix(device, operation):
    def rank(context):
        case = Case(operation, 2, TOKENS, HIDDEN, seed=3)
        calls = [call_of(context, case, batch) for batch in ((TOKENS,), BATCH, (1, 3, 1, 2))]
        with workspace_for(context, operation) as workspace:
            context.synchronize()
            results = [
                as_list(function_of(operation)(workspace=workspace, **call)) + outputs
                for call, outputs in calls
            ]
            context.synchronize()
        assert_same(results[1], results[0], BATCH)
        assert_same(results[2], results[0], (1, 3, 1, 2))

    run_ranks(rank, 2, device=device)


@pytest.mark.slow
@pytest.mark.parametrize("operation", [0, 3, 6, 7, 8, 10, DUAL_NORM, NORM_QUANT, MOE_FINALIZE])
def test_a_compiled_call_takes_batches_of_any_size(device, operation):
    def rank(context):
        torch.compiler.reset()
        compiled = torch.compile(function_of(operation), backend="aot_eager", fullgraph=True)
        with workspace_for(context, operation) as workspace:
            for batch in BATCH, (3, 5), (3, 7):
                case = Case(operation, 1, torch.Size(batch).numel(), HIDDEN, varied=False)
                (matrix, expected), (batched, actual) = (
                    call_of(context, case, it) for it in ((case.tokens,), batch)
                )
                expected += as_list(function_of(operation)(workspace=workspace, **matrix))
                actual += as_list(compiled(workspace=workspace, **batched))
                assert_same(actual, expected, batch)

    run_ranks(rank, 1, device=device)


def _gather_and_double(context):
    with workspace_for(context, DUAL_NORM) as workspace:
        shards = randn(0, 2, *BATCH, HIDDEN // 2)

        def block(shard):
            workspace.all_gather(shard + 1)  # The eager rank would notice if this were dropped.
            return workspace.all_gather(shard).view(-1, HIDDEN) * 2

        compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
        gathered = (block if context.rank else compiled)(shards[context.rank])
    assert torch.equal(gathered, torch.cat(list(shards), -1).view(-1, HIDDEN) * 2)


def test_a_compiled_gather_is_as_wide_as_all_shards_and_keeps_an_unused_round():
    torch.compiler.reset()
    run_ranks(_gather_and_double, 2, device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operation", "learnt"), [(DUAL_NORM, "next_weight"), (MOE_FINALIZE, "routed_rows")]
)
def test_backward_through_a_compiled_fusion_raises(operation, learnt):
    def block(workspace, call):
        results = function_of(operation)(workspace=workspace, **call)
        return call["output"] * 2 if results is None else results[1] * 2

    def rank(context):
        torch.compiler.reset()
        call, _ = call_of(context, Case(operation, 1, TOKENS, HIDDEN), BATCH)
        call[learnt] = call[learnt].clone().requires_grad_()
        if "output" in call:
            call["output"] = call["output"].clone()
        with workspace_for(context, operation) as workspace:
            result = torch.compile(block, backend="aot_eager", fullgraph=True)(workspace, call)
        with pytest.raises(RuntimeError, match="for inference"):
            result.sum().backward()

    run_ranks(rank, 1, device="cpu")


def test_other_tensors_may_be_matrices_but_not_in_other_batches():
    x, gamma = randn(0, *BATCH, 64), randn(1, 64)
    with fusion.create_allreduce_fusion_workspace("auto", 1, 0, 8, 64, BF16, device="cpu") as it:
        results = [
            fusion.allreduce_fusion(x, it, 1, residual_in=residual, rms_gamma=gamma)
            for residual in (x, x.view(-1, 64), x.view(-1))
        ]
        assert all(torch.equal(result, results[0]) for result in results)
        with pytest.raises(ValueError, match=r"residual_in must have shape \(3, 2, 64\)"):
            fusion.allreduce_fusion(x, it, 1, residual_in=x.view(2, 3, 64), rms_gamma=gamma)
        assert fusion.allreduce_fusion(x[:, :0], it, 0).shape == (3, 0, 64)


def test_the_token_limit_counts_all_batches():
    workspace = fusion.AllGatherDualNormWorkspace(1, 0, 5, 64, device="cpu")
    with workspace, pytest.raises(ValueError, match="has 6 tokens; max_token_num is 5"):
        workspace.all_gather(randn(0, *BATCH, 64))
