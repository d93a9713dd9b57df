"""What a caller can rely on: faults stay, gradients do not vanish, and settings are honoured."""

import logging
import time
from unittest import mock

import numpy as np
import pytest
import torch
from allreduce_support import BF16, Sum, create, ordered_sum, randn, run_sums, same_bits

from allreduce_fusion import (
    AllGatherDualNormWorkspace,
    MNNVLAllreduceFusionStrategy,
    allreduce_fusion,
)
from allreduce_fusion._round.abi import Transport
from mnnvl_memory import PeerTimeoutError, SetupError, formats
from mnnvl_memory.host_signals import HostSignals
from mnnvl_memory.local import run_ranks


def test_a_checkpoint_does_not_erase_a_fault(device):
    def rank(context):
        with create(context, 4, 256, timeout_sec=1) as workspace:
            it = Sum(context, 0, 4, 256)
            context.synchronize()
            if context.rank == 0:
                with pytest.raises(PeerTimeoutError):  # noqa: PT012
                    it.run(workspace)
                    it.output.cpu()
                    workspace.check()
            with pytest.raises(SetupError, match="rank 0: PeerTimeoutError"):
                workspace.checkpoint_prepare()
            workspace.checkpoint_restore(context.comm)
            if context.rank == 0:
                with pytest.raises(PeerTimeoutError):
                    workspace.check()
            workspace.recover()
            run_sums(context, workspace, [it])
        workspace.check()

    run_ranks(rank, 2, device=device)


def test_a_call_that_was_interrupted_fails_the_workspace_until_a_recovery():
    def rank(context):
        with create(context, 4, 256) as workspace:
            sums = [Sum(context, seed, 4, 256) for seed in range(3)]
            if context.rank == 0:
                with (
                    mock.patch.object(HostSignals, "wait", side_effect=KeyboardInterrupt),
                    pytest.raises(KeyboardInterrupt),
                ):
                    sums[0].run(workspace)
                with pytest.raises(RuntimeError, match=r"interrupted.*must call recover"):
                    sums[0].run(workspace)
            workspace.recover()
            run_sums(context, workspace, sums)

    run_ranks(rank, 2, device="cpu")


def test_an_inference_tensor_can_be_the_output_outside_inference_mode(device):
    def rank(context):
        with create(context, 4, 256) as workspace:
            sums = [Sum(context, seed, 4, 256) for seed in range(3)]
            with torch.inference_mode():
                sums[0].output = sums[0].output.clone()
            run_sums(context, workspace, sums)

    run_ranks(rank, 2, device=device)


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("learnt", range(3), ids=["input", "residual", "gamma"])
def test_backward_through_any_output_raises(device, compiled, learnt):
    def block(workspace, x, residual, gamma):
        added = torch.empty_like(x)
        normed = allreduce_fusion(
            x, workspace, 1, residual_in=residual, rms_gamma=gamma, residual_out=added
        )
        return normed + x, added + x

    def rank(context):
        torch.compiler.reset()
        run = torch.compile(block, backend="aot_eager", fullgraph=True) if compiled else block
        with create(context, 4, 64) as workspace:
            leaves = [
                it.to(context.device) for it in (randn(0, 4, 64), randn(1, 4, 64), randn(2, 64))
            ]
            expected = block(workspace, *leaves)
            leaves[learnt].requires_grad_()
            for index in range(2):
                result = run(workspace, *leaves)[index]
                assert same_bits(result.detach(), expected[index])
                with pytest.raises(RuntimeError, match="for inference"):
                    result.sum().backward()

    run_ranks(rank, 1, device=device)


def test_backward_through_a_gather_raises():
    with AllGatherDualNormWorkspace(1, 0, 4, 64, device="cpu") as workspace:
        gathered = workspace.all_gather(randn(0, 4, 64).requires_grad_())
    with pytest.raises(RuntimeError, match="for inference"):
        gathered.sum().backward()


@pytest.mark.parametrize(
    ("use_oneshot", "transport"),
    [
        (MNNVLAllreduceFusionStrategy.TWOSHOT, Transport.TWO_SHOT),
        (MNNVLAllreduceFusionStrategy.ONESHOT, Transport.ONE_SHOT),
        (np.False_, Transport.TWO_SHOT),
        (0, Transport.TWO_SHOT),
        (1, Transport.ONE_SHOT),
    ],
)
def test_use_oneshot_is_read_as_it_is_meant(use_oneshot, transport):
    def rank(context):
        with create(context, np.int64(4), 256, backend="TRTLLM") as workspace:
            spy = workspace._life.rounds.run = mock.Mock(wraps=workspace._life.rounds.run)
            run_sums(context, workspace, [Sum(context, 0, 4, 256)], use_oneshot=use_oneshot)
            return spy.call_args.args[0].transport

    assert run_ranks(rank, 2, device="cpu") == [transport] * 2


def test_a_compiled_block_takes_any_number_of_float_scales():
    def rank(context):
        torch.compiler.reset()
        x, norm = randn(0, 4, 64), {"residual_in": randn(1, 4, 64), "rms_gamma": randn(2, 64)}
        compiled = torch.compile(allreduce_fusion, backend="aot_eager", fullgraph=True)
        with create(context, 4, 64) as workspace:
            for scale in np.linspace(0.01, 0.3, 12).tolist():
                actual, expected = (
                    function(x, workspace, 2, scale_factor=scale, **norm).view(torch.uint8)
                    for function in (compiled, allreduce_fusion)
                )
                assert torch.equal(actual, expected)

    run_ranks(rank, 1, device="cpu")


def test_rows_of_zeros_quantise_to_zeros_and_outputs_may_have_batch_dimensions(device):
    def rank(context):
        zeros = torch.zeros(6, 64, dtype=BF16, device=context.device)
        norm = {"residual_in": zeros.view(2, 3, 64), "rms_gamma": zeros[0] + 1}
        scales = zeros.new_full((formats.scale_count(6, 4, 0),), 255, dtype=torch.uint8)
        values = zeros.new_full((2, 3, 32), 255, dtype=torch.uint8)
        with create(context, 6, 64) as workspace:
            options = {"quant_out": values, "scale_out": scales, "scale_factor": 448.0 * 6}
            assert allreduce_fusion(zeros, workspace, 3, **options, **norm) is values
        assert not values.any()
        assert not formats.read_scales(scales, 6, 4, 0).any()

    run_ranks(rank, 1, device=device)


def test_the_environment_sets_what_the_caller_leaves_open(monkeypatch):
    def timeout(**options):
        with AllGatherDualNormWorkspace(1, 0, 4, 64, device="cpu", **options) as workspace:
            return workspace.timeout_sec

    monkeypatch.setenv("MNNVL_TIMEOUT_SEC", "7.5")
    assert (timeout(), timeout(timeout_sec=300)) == (7.5, 300)
    monkeypatch.setenv("MNNVL_NUM_SMS", "all")
    assert timeout(num_sms=4) == 7.5
    with pytest.raises(ValueError, match="MNNVL_NUM_SMS must be a whole number"):
        timeout()


def test_a_rank_that_is_only_warned_about_is_still_awaited(device, caplog, monkeypatch):
    monkeypatch.setenv("MNNVL_WARN_SEC", "0.1")

    def rank(context):
        with create(context, 4, 256) as workspace:
            it = Sum(context, 0, 4, 256)
            context.synchronize()
            time.sleep(context.rank)
            it.run(workspace)
            context.synchronize()
            assert same_bits(it.output, ordered_sum(it.parts))

    with caplog.at_level(logging.WARNING, "mnnvl_memory"):
        run_ranks(rank, 2, device=device)
    assert "rank 0 has waited over 0.1 s for rank 1" in caplog.text
    assert "has failed" not in caplog.text
