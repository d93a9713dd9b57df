"""Ranks that disagree or stop get an error on every backend, and a caller's modes change no bit."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.distributed as dist
from allreduce_support import BF16, Sum, create, randn, run_sums

import allreduce_fusion as fusion
from allreduce_fusion import all_gather, allreduce_fusion, reduce_scatter
from allreduce_fusion._cli import conformance
from allreduce_fusion._cli.cases import OPERATIONS, Case
from mnnvl_memory import Mapping, PeerMismatchError, PeerTimeoutError, SetupError
from mnnvl_memory.local import run_ranks


def call(function, tokens=4, hidden=64, dtype=BF16, **options):
    def prepare(workspace):
        rows = torch.ones(tokens, hidden, dtype=dtype).to(workspace.device)
        given = {"pattern": 0} if function is allreduce_fusion else {}
        if options.get("pattern"):
            own = rows[: tokens // 2] if function is reduce_scatter else rows
            given = {"residual_in": own, "rms_gamma": rows[0]}
        return lambda: function(rows, workspace, **{**given, **options})

    return prepare


PLAIN = call(allreduce_fusion)
DISAGREEMENTS = [
    (PLAIN, call(allreduce_fusion, dtype=torch.float16)),
    (PLAIN, call(allreduce_fusion, tokens=0)),
    (PLAIN, call(allreduce_fusion, tokens=2, hidden=128)),
    (PLAIN, call(allreduce_fusion, hidden=32, dtype=torch.float32)),
    (PLAIN, call(allreduce_fusion, pattern=1)),
    (PLAIN, call(allreduce_fusion, use_oneshot=False)),
    (PLAIN, call(reduce_scatter)),
    (call(allreduce_fusion, tokens=0), call(all_gather, tokens=0)),
    (call(reduce_scatter), call(reduce_scatter, pattern=1)),
    (call(reduce_scatter), call(reduce_scatter, tokens=0)),
    (call(reduce_scatter), call(all_gather, tokens=2)),
    (call(all_gather), call(all_gather, tokens=0)),
    (call(all_gather), call(all_gather, dtype=torch.float16)),
]


def all_get_a_mismatch(context, workspace, step):
    def run_and_check():
        step()
        if context.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        workspace.check()

    context.synchronize()
    for attempt in run_and_check, workspace.check:
        with pytest.raises(PeerMismatchError, match=f"rank {1 - context.rank} disagrees"):
            attempt()
    context.synchronize()


def disagree(context, backend):
    with create(context, 8, 128, backend=backend, timeout_sec=30) as workspace:
        for pair in DISAGREEMENTS:
            all_get_a_mismatch(context, workspace, pair[context.rank](workspace))
            workspace.recover()
        step = call(all_gather, num_tokens=(8, np.int64(8))[context.rank])(workspace)
        context.synchronize()
        step()
        run_sums(context, workspace, [Sum(context, 0, 0, 64), Sum(context, 1, 4, 64)])
    options = {"comm_backend": context.comm, "device": context.device, "backend": backend}
    with fusion.AllGatherNormQuantWorkspace(2, context.rank, 4, 64, **options) as workspace:
        shard, gain = randn(0, 4, 32).to(context.device), randn(1, 64).to(context.device)
        steps = (
            lambda: workspace.all_gather(shard),
            lambda: fusion.all_gather_rmsnorm_fp4_quantize(shard, gain, 1.0, workspace, eps=1e-6),
        )
        all_get_a_mismatch(context, workspace, steps[context.rank])


def test_ranks_that_share_memory_and_disagree(device):
    run_ranks(disagree, 2, "trtllm", device=device)


def _over_torch_distributed(context):
    disagree(context, "torch_distributed")
    both = [create(context, 4, 64, backend="torch_distributed") for _ in range(2)]
    all_get_a_mismatch(context, both[context.rank], PLAIN(both[context.rank]))

    group = dist.new_group()
    workspace = create(context, 4, 64, backend="torch_distributed", group=group, timeout_sec=2)
    if context.rank == 0:  # Rank 1 stands still.
        for attempt in PLAIN(workspace), workspace.check:
            with pytest.raises(PeerTimeoutError, match="rank 1 did not arrive within 2 s"):
                attempt()
    with pytest.raises(SetupError, match="pass a new one"):
        workspace.recover()
    with pytest.raises(RuntimeError, match="must call recover"):
        PLAIN(workspace)()
    workspace.recover(dist.new_group())
    run_sums(context, workspace, [Sum(context, 0, 4, 64)])
    if context.device.type == "cuda":
        step = PLAIN(workspace)
        with pytest.raises(RuntimeError, match="cannot be captured"):  # noqa: SIM117
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                step()


@pytest.mark.slow
def test_torch_distributed_checks_as_much_and_bounds_its_waits(device):
    run_ranks(_over_torch_distributed, 2, mode="processes", device=device)


@contextmanager
def every_mode():
    torch.set_default_dtype(torch.float16)
    torch.set_flush_denormal(True)
    try:
        with torch.autocast("cpu", torch.float16), torch.device("meta"), torch.inference_mode():
            yield
        assert torch.tensor(1e-38, dtype=torch.float32) / 4 == 0  # The caller's mode is back.
    finally:
        torch.set_flush_denormal(False)
        torch.set_default_dtype(torch.float32)


def test_subnormals_survive_a_caller_that_flushes_them():
    rows = torch.ones(2, 64, dtype=torch.int32).view(torch.float32)
    with (
        every_mode(),
        fusion.create_allreduce_fusion_workspace(
            "auto", 1, 0, 2, 64, torch.float32, device="cpu"
        ) as workspace,
    ):
        total = allreduce_fusion(rows, workspace, 0)
    assert total.view(torch.int32).unique().tolist() == [1]


def test_no_mode_changes_the_bits_of_any_operation(monkeypatch):
    cases = [Case(it, 1, 3, 256, seed=seed) for it in OPERATIONS for seed in range(2)]

    def digests(context):
        return conformance.check_cases(context, cases)

    expected = run_ranks(digests, 1, device="cpu")
    assert not any(it.problem for it in expected[0])
    original = conformance._call

    def call_in_every_mode(*arguments):
        with every_mode():
            original(*arguments)

    monkeypatch.setattr(conformance, "_call", call_in_every_mode)
    assert run_ranks(digests, 1, device="cpu") == expected


def test_a_buffer_that_holds_no_row_is_refused_at_creation():
    with pytest.raises(ValueError, match="buffer_size_in_bytes"):
        fusion.MNNVLAllReduceFusionWorkspace(Mapping(), buffer_size_in_bytes=64, device="cpu")
