"""SGLang's own classes, on two CPU ranks, with the plugins loaded by SGLang's own loader."""

import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from engine_support import (
    BF16,
    EXPERTS,
    HIDDEN,
    RANKS,
    TOP_K,
    assert_batch_invariant,
    assert_normed,
    one_rank_late,
    routed_tokens,
    rows_of,
    run_experts,
    run_script,
    summed_rows,
)

import allreduce_fusion
import ep_backends
from mnnvl_memory import PeerGroup, settings
from mnnvl_memory.local import run_ranks


def start_sglang(context, **options):
    from sglang.srt import runtime_context, utils

    # Every fake: the questions that need a GPU.
    mock.patch.object(utils, "is_flashinfer_available", return_value=True).start()
    from sglang.srt.layers import flashinfer_comm_fusion as fusion

    mock.patch.object(fusion, "_preflight_check_workspace_memory", return_value=True).start()
    operator = torch.ops.sglang.flashinfer_allreduce_residual_rmsnorm.default
    as_cuda = torch.DispatchKeySet(torch.DispatchKey.CUDA)  # It is registered for CUDA only.
    torch.library.impl(operator.name(), "cpu", functools.partial(operator.redispatch, as_cuda))

    # The all-reduce module has bound FlashInfer's names by now, and the dispatcher's has not.
    from sglang.srt.plugins import load_plugins

    load_plugins()

    from sglang.srt.distributed import parallel_state
    from sglang.srt.distributed.device_communicators import pynccl
    from sglang.srt.layers.moe.token_dispatcher import flashinfer  # noqa: F401

    mock.patch.object(pynccl, "NCCLLibrary", side_effect=OSError).start()  # It does without.
    runtime_context.get_context().override_server_args(
        device="cpu", tp_size=RANKS, flashinfer_allreduce_fusion_backend="auto", **options
    ).install()
    ranks = {"tp_rank": context.rank, "attn_tp_rank": context.rank, "moe_tp_rank": context.rank}
    others = dict.fromkeys(("pp_rank", "attn_dp_rank", "attn_cp_rank", "moe_ep_rank"), 0)
    runtime_context.get_parallel().override_permanently(**ranks, **others)
    parallel_state.init_distributed_environment(RANKS, context.rank, "", context.rank, "gloo")
    parallel_state.initialize_model_parallel(backend="gloo")
    runtime_context.override_platform(is_sm90=True).install()
    return runtime_context.get_parallel().tp_group


def moe_round(dispatcher, rank, counts, after_experts=lambda received: None):
    from sglang.srt.layers.dp_attention import set_dp_buffer_len
    from sglang.srt.layers.moe.token_dispatcher.flashinfer import FlashinferCombineInput
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    rows, ids, weights = routed_tokens(rank, counts[rank])
    set_dp_buffer_len(sum(counts), counts[rank], False, counts)
    received = dispatcher.dispatch(rows, StandardTopKOutput(weights, ids, None))
    routing = received.topk_output
    partials = run_experts(received.hidden_states, routing.topk_ids, routing.topk_weights, rank)
    after_experts(received)
    if dispatcher.payload_in_workspace:
        partials = received.moe_output.copy_(partials)
    output = dispatcher.combine(FlashinferCombineInput(partials))
    assert torch.equal(output, run_experts(rows, ids, weights))


def create_dispatcher(group):
    from sglang.srt.environ import envs
    from sglang.srt.layers.moe.token_dispatcher.flashinfer import FlashinferDispatcher

    sizes = (TOP_K, EXPERTS, EXPERTS // RANKS, HIDDEN)
    with envs.SGLANG_FLASHINFER_NUM_MAX_DISPATCH_TOKENS_PER_RANK.override(16):
        layer = FlashinferDispatcher(group.device_group, *sizes, enable_sp_prefill_a2a=True)
    layer.set_quant_config({})
    return layer


def data_parallel_attention(group):
    """Ranks then have different numbers of tokens."""
    from sglang.srt.runtime_context import get_parallel

    parallel = get_parallel()
    attention = {"attn_tp_size": 1, "attn_tp_rank": 0, "attn_tp_group": parallel.pp_group}
    return parallel.override(**attention, attn_dp_size=RANKS, attn_dp_rank=group.rank_in_group)


def drive_deep_gemm_habit(group):
    """The DeepGEMM runner empties the tensors that it has received."""
    from sglang.srt.utils import dispose_tensor

    def dispose(received):
        dispose_tensor(received.hidden_states)
        assert received.hidden_states.shape == (0,)

    layers = [create_dispatcher(group) for _ in range(2)]
    with torch.inference_mode(), data_parallel_attention(group):
        for layer in layers * 2:
            moe_round(layer, group.rank_in_group, [3, 7], dispose)


def drive_many_layers(group):
    """Only the first layer proves that memory can be shared, and the others hardly talk."""
    layers = [create_dispatcher(group)]
    gather = torch.distributed.all_gather_object
    with (
        mock.patch.object(torch.distributed, "all_gather_object", side_effect=gather) as gathers,
        mock.patch.object(PeerGroup, "_choose_handle_type", side_effect=AssertionError),
    ):
        layers += [create_dispatcher(group) for _ in range(10)]
    # A dispatcher has two instances. Each finds the domains in four gathers, and joins in four.
    assert 0 < gathers.call_count / 20 <= 8


def drive_dispatcher(group):
    layers = [create_dispatcher(group) for _ in range(3)]
    layers[1].payload_in_workspace = True
    assert isinstance(layers[0].moe_a2a, ep_backends.NVLinkOneSidedAlltoAll)
    assert settings.CFT.read() is False  # SGLang passes cft=None.
    with torch.inference_mode(), data_parallel_attention(group):
        for counts in [3, 7], [0, 16]:
            for layer in layers:
                moe_round(layer, group.rank_in_group, counts)
    # The layers share one workspace, and the prefill instances another.
    assert layers[0].moe_a2a.counters().combines["host"] == 6
    assert layers[0].sp_prefill_moe_a2a.counters().combines["host"] == 0


@torch.inference_mode()
def drive_all_reduce(group):
    from sglang.srt.layers import flashinfer_comm_fusion as fusion

    rank, gamma = group.rank_in_group, rows_of(7, 1)[0]
    fusion.pre_initialize_workspaces(16, HIDDEN, BF16)
    manager = fusion._get_workspace_manager(True)
    first = manager.workspace
    assert isinstance(first, allreduce_fusion.AllReduceFusionWorkspace)
    assert fusion._flashinfer_allreduce_supports_trigger_completion
    assert manager._workspace_size_check_kwarg == "use_oneshot"

    for tokens, use_oneshot in (5, None), (16, True), (3, False), (512, None):
        residual = rows_of(9, tokens)
        normed, total = fusion.flashinfer_allreduce_residual_rmsnorm(
            rows_of(rank, tokens), residual, gamma, 1e-6, max(tokens, 16), use_oneshot
        )
        assert torch.equal(total, summed_rows(tokens) + residual)
        assert_normed(normed, total, gamma)
    assert manager.workspace is not first, "512 tokens need a larger workspace"

    rows = rows_of(rank, 5)
    key = (group.device_group, group.cpu_group)
    assert fusion.can_use_flashinfer_allreduce(
        rows, use_attn_tp_group=True, expected_world_size=RANKS, expected_group_key=key
    )
    assert torch.equal(fusion.flashinfer_allreduce(rows, use_attn_tp_group=True), summed_rows(5))
    fusion.cleanup_flashinfer_workspace()


def drive_late_rank(group):
    from sglang.srt.layers import flashinfer_comm_fusion as fusion

    with one_rank_late(group.rank_in_group) as compile_kernels:
        fusion.pre_initialize_workspaces(16, HIDDEN, BF16)
        compile_kernels()
        total = fusion.flashinfer_allreduce(rows_of(group.rank_in_group, 5), use_attn_tp_group=True)
        assert torch.equal(total, summed_rows(5))


def drive_worker_settings(group):
    from sglang.srt.distributed import bootstrap
    from sglang.srt.runtime_context import get_exec

    start = {"backend": "gloo", "dist_init_method": "", "server_args": None, "gpu_id": 0}
    for elastic, action in (None, "exit"), ("mooncake", "log"):
        with (
            get_exec().moe.override(elastic_ep_backend=elastic),
            mock.patch.object(bootstrap, "init_distributed_environment", side_effect=EOFError),
            pytest.raises(EOFError),  # The groups exist already.
        ):
            bootstrap._init_parallel_groups(**start)
        assert settings.ON_FAULT.read() == action


@torch.inference_mode()
def drive_deterministic_mode(group):
    from sglang.srt.arg_groups import attention_hook
    from sglang.srt.layers import flashinfer_comm_fusion as fusion
    from sglang.srt.layers.layer_boundary.fusions import allreduce as boundary
    from sglang.srt.layers.layer_boundary.residual import add_norm
    from sglang.srt.layers.layernorm import _forward_with_allreduce_fusion

    def is_kept(backend, target=None):
        view = SimpleNamespace(enable_deterministic_inference=True, rl_on_policy_target=target)
        view.flashinfer_allreduce_fusion_backend = backend
        return attention_hook._deterministic_allreduce_fusion_disable(view) == {}

    assert all(map(is_kept, ("auto", "trtllm", "mnnvl")))
    assert not is_kept("cutedsl")
    assert not is_kept("auto", "fsdp")

    tokens, hidden = 4500, 4096  # More than SGLang's limit, and than one round of the workspace.
    with mock.patch.multiple(add_norm, _is_sm90_supported=True, _is_flashinfer_available=True):
        assert [boundary.flashinfer_ar_fusion_applies(it) for it in (0, 1, tokens)] == [0, 1, 1]
    fusion.pre_initialize_workspaces(add_norm.FUSE_ALLREDUCE_MAX_BATCH_SIZE, hidden, BF16)
    workspace = fusion._get_workspace_manager(True).workspace
    group._fi_workspace_hint = "attn_tp"

    def all_reduce(rows):  # The group itself sends CPU tensors to gloo before it asks this.
        assert group._can_use_flashinfer_allreduce(rows)
        return group._flashinfer_allreduce(rows)

    def fused(rows, residual, gamma):
        norm = SimpleNamespace(variance_epsilon=1e-6)  # It has no forward to fall back on.
        return _forward_with_allreduce_fusion(norm, rows, residual, None, gamma)

    assert_batch_invariant(group.rank_in_group, all_reduce, fused, tokens, hidden)
    assert fusion._get_workspace_manager(True).workspace is workspace, "graphs point into it"


def in_sglang(context, drive, options):
    drive(start_sglang(context, **options))


@pytest.mark.parametrize(
    "drive",
    [
        *(drive_all_reduce, drive_dispatcher, drive_deep_gemm_habit, drive_many_layers),
        *(drive_late_rank, drive_worker_settings),
    ],
)
def test_sglang_runs_on_our_backends_and_workspaces(drive):
    run_ranks(in_sglang, RANKS, drive, {}, mode="processes", device="cpu")


def test_the_deterministic_mode_keeps_our_all_reduce_for_every_size():
    options = {"enable_deterministic_inference": True}
    run_ranks(in_sglang, RANKS, drive_deterministic_mode, options, mode="processes", device="cpu")


def test_a_bad_setting_stops_the_start():
    script = "from sglang.srt.plugins import load_plugins; load_plugins()"
    done = run_script(script, MNNVL_SYNC_PROTOCOL="lamport")
    assert done.returncode
    assert "MNNVL_SYNC_PROTOCOL must be one of ('auto', 'fence', 'sentinel')" in done.stderr
