"""`allreduce_fusion` under torch.compile."""

import pytest
import torch
from allreduce_support import create, randn

from allreduce_fusion import allreduce_fusion, trtllm_mnnvl_fused_allreduce_add_rmsnorm
from allreduce_fusion._cli.cases import Case
from allreduce_fusion._ops.patterns import PATTERN_NAMES
from mnnvl_memory.local import run_ranks

HIDDEN = 128


@pytest.fixture(autouse=True)
def _fresh_compiler(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")  # A pool takes longer to start.
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")  # No trial builds of C++.
    torch.compiler.reset()


def model(workspace, rows, residual, gamma):
    """The two ways in which engines alias outputs, and a round whose result is unused."""
    # Inductor takes minutes to build its first C++ kernel, so the CPU is given no arithmetic.
    rows = allreduce_fusion(rows * 2 if rows.is_cuda else rows, workspace, 0)
    norm = {"rms_gamma": gamma, "residual_in": residual}
    allreduce_fusion(rows, workspace, 1, norm_out=rows, residual_out=residual, **norm)
    allreduce_fusion(rows, workspace, 0)
    normed = allreduce_fusion(rows, workspace, 1, residual_out=rows, **norm)
    return trtllm_mnnvl_fused_allreduce_add_rmsnorm(normed, rows, gamma, workspace)


@torch._dynamo.config.patch(error_on_recompile=True)
def _compare_model(context):
    workspace = create(context, 16, HIDDEN, timeout_sec=120)
    compiled = torch.compile(model, fullgraph=True)
    # Rank 1 stays eager: it would wait in vain for a round that the compiler had dropped.
    runner = model if context.rank == 1 else compiled
    gamma = randn(0, HIDDEN).to(context.device)
    for tokens in 5, 3, 16:
        rows = randn(context.rank, tokens, HIDDEN).to(context.device)
        residuals = [randn(9, tokens, HIDDEN).to(context.device) for _ in range(2)]
        for tensor in rows, residuals[1]:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        expected = model(workspace, rows, residuals[0], gamma)
        actual = runner(workspace, rows, residuals[1], gamma)
        assert all(map(torch.equal, (*actual, residuals[1]), (*expected, residuals[0])))
    context.synchronize()
    workspace.check()


@pytest.mark.slow
def test_a_compiled_model_matches_eager_at_any_token_count_and_keeps_an_unused_round(device):
    run_ranks(_compare_model, 2, mode="processes", device=device)


def raw(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8).cpu()


@pytest.mark.parametrize("backend", ["auto", pytest.param("trtllm", marks=pytest.mark.slow)])
def test_every_pattern_compiles_and_returns_what_eager_does(backend):
    def check(context):
        workspace = create(context, 8, HIDDEN, backend=backend)
        for pattern in PATTERN_NAMES:
            case = Case(pattern, 1, 6, HIDDEN, seed=pattern)
            results = []
            torch.compiler.reset()
            compiled = torch.compile(allreduce_fusion, backend="eager", fullgraph=True)
            for function in allreduce_fusion, compiled:
                outputs = case.outputs(context.device, every=backend == "trtllm")
                if backend == "auto":  # What can be allocated is left out.
                    outputs = {it: outputs[it] for it in outputs.keys() & {"scale_out"}}
                arguments = {"pattern": pattern, **case.arguments(0), **outputs}
                results.append([function(workspace=workspace, **arguments), *outputs.values()])
            for expected, actual in zip(*results, strict=True):
                assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), case
                assert torch.equal(raw(actual), raw(expected)), case

    run_ranks(check, 1, device="cpu")


def test_opcheck(device):
    def check(context):
        workspace = create(context, 8, HIDDEN)
        rows, residual = (randn(seed, 8, HIDDEN).to(context.device) for seed in range(2))
        calls = []

        def record(graph, inputs):
            class Recorder(torch.fx.Interpreter):
                def call_function(self, target, args, kwargs):
                    if target is torch.ops.allreduce_fusion.allreduce_fusion:
                        calls.append(kwargs)
                    return super().call_function(target, args, kwargs)

            return Recorder(graph).run

        traced = torch.compile(allreduce_fusion, backend=record, fullgraph=True)
        traced(rows, workspace, 0)
        norm = {"residual_in": residual, "rms_gamma": rows[0].clone()}
        traced(rows, workspace, 1, residual_out=torch.zeros_like(rows), **norm)
        assert len(calls) == 2
        for arguments in calls:
            torch.library.opcheck(
                torch.ops.allreduce_fusion.allreduce_fusion.default, (), arguments
            )

    run_ranks(check, 1, device=device)


def test_a_compiled_call_makes_the_same_checks():
    def check(context):
        compiled = torch.compile(allreduce_fusion, backend="aot_eager", fullgraph=True)
        with pytest.raises(ValueError, match="needs rms_gamma"):
            compiled(randn(0, 2, HIDDEN), create(context, 8, HIDDEN), 1)

    run_ranks(check, 1, device="cpu")
