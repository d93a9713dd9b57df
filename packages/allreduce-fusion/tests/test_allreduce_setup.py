"""Creation, fallbacks, capacity and lifecycle."""

import gc
import os
import threading
from unittest import mock

import pytest
import torch
from allreduce_support import BF16, Sum, create, multicast_stand_ins, run_sums

import allreduce_fusion as fusion
from allreduce_fusion import MNNVLAllreduceFusionStrategy as Strategy
from allreduce_fusion import _workspace
from allreduce_fusion._channels import choose, host, kernel
from allreduce_fusion._round import plan as planning
from mnnvl_memory import NoSharedMemoryError, PeerMismatchError, SetupError, TorchDistBackend
from mnnvl_memory.local import RankContext, run_ranks


def is_rank_1():
    return threading.current_thread().name == "rank-1"


@pytest.mark.parametrize(
    ("changes", "error", "complaint"),
    [
        ({"hidden": 12}, ValueError, "rank 1: .*multiple of 16 bytes"),
        ({"tokens": None}, ValueError, "rank 1: .*max_token_num"),
        ({"dtype": torch.int8}, ValueError, "rank 1: .*dtype"),
        ({"backend": "nccl"}, ValueError, "rank 1: .*backend must be"),
        ({"topology": "ring"}, ValueError, "rank 1: .*topology"),
        ({"rank": 0}, ValueError, "rank 1: .*not rank 0"),
        ({"timeout_sec": 0}, ValueError, "rank 1: .*timeout_sec"),
        ({"backend": "trtllm", "in_switch_reduction": True}, ValueError, "needs multicast"),
        ({"hidden": 128}, PeerMismatchError, "hidden_dim is 64 on rank 0 and 128 on rank 1"),
        ({"backend": "mnnvl"}, PeerMismatchError, "backend"),
    ],
)
def test_one_bad_rank_fails_creation_on_all(changes, error, complaint):
    def rank(context):
        with pytest.raises(error, match=complaint):
            create(context, **{"tokens": 4, "hidden": 64, **(changes if context.rank else {})})

    run_ranks(rank, 2, device="cpu")


def test_ranks_with_different_layouts_refuse_each_other():
    class Versions:
        def __getattr__(self, name):
            return -1 if name == "LAYOUT_VERSION" and is_rank_1() else getattr(planning, name)

    def rank(context):
        with pytest.raises(PeerMismatchError, match=r"upgrade allreduce-fusion on ranks \[1\]"):
            create(context, 4, 64)

    with mock.patch.object(_workspace, "plan", Versions()):
        run_ranks(rank, 2, device="cpu")


def test_more_than_64_ranks_are_refused():
    comm = mock.Mock(Get_size=lambda: 65, Get_rank=lambda: 0, allgather=lambda it: [it] * 65)
    with pytest.raises(ValueError, match="from 1 to 64, not 65"):
        create(RankContext(comm, torch.device("cpu")), 4, 64)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda **it: fusion.AllGatherDualNormWorkspace(1, 0, 4, 12, **it), "multiple of 8"),
        (lambda **it: fusion.AllGatherNormQuantWorkspace(1, 0, 4, 24, **it), "multiple of 16"),
        (lambda **it: fusion.AllGatherNormQuantWorkspace(1, 0, 4, 64, push_plane=1, **it), "push"),
        (lambda **it: fusion.MoEFinalizeAllReduceWorkspace(1, 0, 4, 64, 65, **it), "top_k"),
    ],
)
def test_the_other_workspaces_refuse_what_they_cannot_run(make, complaint):
    with pytest.raises(ValueError, match=complaint):
        make(device="cpu")


def test_check_support_is_a_vote():
    def rank(context):
        options = {"comm_backend": context.comm, "device": "cpu"}
        with fusion.AllGatherDualNormWorkspace(2, context.rank, 1, 16, **options) as workspace:
            return workspace.check_support(True), workspace.check_support(context.rank == 0)

    assert run_ranks(rank, 2, device="cpu") == [(True, False)] * 2


def test_mnnvl_without_multicast_runs_over_peer_memory_and_says_so(device, caplog):
    def rank(context):
        with create(context, 4, 64, backend="mnnvl", in_switch_reduction=True) as workspace:
            run_sums(context, workspace, [Sum(context, 0, 4, 64)], use_oneshot=False)
            return workspace.backend, workspace.mc_ptr, workspace.batch_invariant

    assert run_ranks(rank, 2, device=device) == [("trtllm", 0, True)] * 2
    assert caplog.text.count("without multicast") == 1


@pytest.mark.gpu
def test_multicast_that_gives_a_wrong_answer_is_not_chosen(caplog):
    def rank(context):
        with create(context, 4, 64, backend="mnnvl") as workspace:
            run_sums(context, workspace, [Sum(context, 0, 4, 64)])
            return workspace.backend

    real = choose.Store
    with (
        multicast_stand_ins(),
        mock.patch.object(choose, "Store", lambda it: real(it[8:] if is_rank_1() else it)),
    ):
        assert run_ranks(rank, 2, device="cuda") == ["trtllm"] * 2
    assert "rank 1: RuntimeError: a ONE_SHOT round gave a wrong result" in caplog.text


def _on_separate_hosts(context):
    options = {"max_token_num": 4, "hidden_dim": 64, "dtype": BF16, "device": "cpu"}
    with mock.patch(
        "mnnvl_memory._memory.hosts._host_identity", return_value=f"host {context.rank}"
    ):
        with pytest.raises(NoSharedMemoryError):
            fusion.create_allreduce_fusion_workspace("trtllm", **options)
        with fusion.create_allreduce_fusion_workspace(
            process_group=context.process_group, topology="multi_node", **options
        ) as workspace:
            workspace.checkpoint_prepare()
            workspace.checkpoint_restore(TorchDistBackend())
            with torch.inference_mode():
                run_sums(context, workspace, [Sum(context, 0, 4, 64)])
            return workspace.backend


def test_auto_uses_torch_distributed_without_shared_memory():
    backends = run_ranks(_on_separate_hosts, 2, mode="processes", device="cpu")
    assert backends == ["torch_distributed"] * 2


def test_the_fallback_asks_for_a_process_group():
    def rank(context):
        with pytest.raises(SetupError, match="pass group="):
            create(context, 4, 64, backend="torch_distributed")

    run_ranks(rank, 2, device="cpu")


def test_only_the_given_group_takes_part():
    def rank(context):
        half = RankContext(context.comm.Split(context.rank % 2, context.rank), context.device)
        if context.rank % 2:
            with create(half, 4, 64) as workspace:
                run_sums(half, workspace, [Sum(half, 0, 4, 64)])

    run_ranks(rank, 4, device="cpu")


@pytest.mark.parametrize("strategy", Strategy)
def test_the_size_query_is_exact(device, strategy):
    def rank(context):
        with create(context, 5, 2880) as workspace:
            fits = workspace.is_buffer_size_sufficient
            use_oneshot = {Strategy.ONESHOT: True, Strategy.TWOSHOT: False}.get(strategy)
            for hidden, dtype in [(2880, BF16), (40, torch.float32)]:
                most = max(it for it in range(999) if fits(3, it, hidden, dtype, strategy))
                assert most >= 5
                assert not fits(3, most + 1, hidden, dtype, use_oneshot=use_oneshot)
                full, over = (Sum(context, 0, it, hidden, dtype) for it in (most, most + 1))
                run_sums(context, workspace, [full] * 3, use_oneshot=use_oneshot)
                with pytest.raises(ValueError, match="too small"):
                    over.run(workspace, use_oneshot=use_oneshot)
            assert not fits(2, 1, 2880, BF16)
            assert not fits(3, 1, 12, BF16)

    run_ranks(rank, 3, device=device)


def test_use_fp32_lamport_makes_room_for_fp32():
    for wanted in (False, True):
        with fusion.create_allreduce_fusion_workspace(
            "trtllm", 1, 0, 4, 64, BF16, use_fp32_lamport=wanted, device="cpu"
        ) as it:
            assert it.metadata["use_fp32_lamport"] is wanted
            assert it.is_buffer_size_sufficient(1, 4, 64, torch.float32, Strategy.TWOSHOT) is wanted


def test_checkpoints_repeat_and_a_closed_workspace_refuses(device):
    def rank(context):
        with torch.inference_mode():
            workspace = create(context, 4, 64)
        it = Sum(context, 0, 4, 64)
        for _ in range(2):
            run_sums(context, workspace, [it])
            workspace.checkpoint_prepare()
            workspace.checkpoint_prepare()
            with pytest.raises(RuntimeError, match="suspended"):
                it.run(workspace)
            workspace.checkpoint_restore(context.comm)
            workspace.checkpoint_restore(context.comm)
        run_sums(context, workspace, [Sum(context, 1, 3, 64)])
        workspace.destroy()
        workspace.destroy()
        for use in (lambda: it.run(workspace), workspace.checkpoint_prepare):
            with pytest.raises(RuntimeError, match="destroyed"):
                use()

    run_ranks(rank, 2, device=device)


@pytest.mark.slow
def test_creations_that_succeed_or_fail_leave_nothing_behind(device):
    kind = host.HostChannel if device == "cpu" else kernel.KernelChannel
    initialize, failing = kind.reset, threading.local()

    def sometimes_fail(self, ranks):
        if failing.now:
            raise OSError("out of order")
        initialize(self, ranks)

    def rank(context, count):
        for turn in range(count):
            failing.now = turn % 2 and context.rank == 1
            if turn % 2:
                with pytest.raises(SetupError, match="rank 1: OSError: out of order"):
                    create(context, 4, 64)
            else:
                create(context, 4, 64).destroy()

    def holdings():
        gc.collect()
        with open("/proc/self/maps") as maps:
            return len(os.listdir("/proc/self/fd")), maps.read().count("memfd:")

    with mock.patch.object(kind, "reset", sometimes_fail):
        run_ranks(rank, 2, 2, device=device)
        before = holdings()
        run_ranks(rank, 2, 100 if device == "cpu" else 10, device=device)
        assert holdings() == before
