"""SGLang's own classes, on two CPU ranks, with the plugins loaded by SGLang's own loader."""

import functools
import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import torch
from engine_support import (
    BF16,
    EXPERTS,
    HIDDEN,
    RANKS,
    TOP_K,
    assert_normed,
    routed_tokens,
    rows_of,
    run_experts,
    summed_rows,
)

import allreduce_fusion
import ep_backends
from mnnvl_memory.local import run_ranks


class NoTorchvision:
    """SGLang's model configs import torchvision, whose wheels do not load with a CPU torch."""

    def find_spec(self, name, path, target=None):
        is_torchvision = name.partition(".")[0] == "torchvision"
        return ModuleSpec(name, self, is_package=True) if is_torchvision else None

    def create_module(self, spec):
        return mock.MagicMock()

    def exec_module(self, module):
        pass


def start_sglang(context):
    from transformers.utils import is_torchvision_available

    assert not is_torchvision_available()  # It remembers this answer.
    sys.meta_path.append(NoTorchvision())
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
    from sglang.srt.layers.moe.token_dispatcher import flashinfer  # noqa: F401

    runtime_context.get_context().override_server_args(
        device="cpu", tp_size=RANKS, flashinfer_allreduce_fusion_backend="auto"
    ).install()
    ranks = {"tp_rank": context.rank, "attn_tp_rank": context.rank, "moe_tp_rank": context.rank}
    others = dict.fromkeys(("pp_rank", "attn_dp_rank", "attn_cp_rank", "moe_ep_rank"), 0)
    runtime_context.get_parallel().override_permanently(**ranks, **others)
    parallel_state.init_distributed_environment(RANKS, context.rank, "", context.rank, "gloo")
    parallel_state.initialize_model_parallel(backend="gloo")
    runtime_context.override_platform(is_sm90=True).install()
    return runtime_context.get_parallel().tp_group


def moe_round(dispatcher, rank, counts):
    from sglang.srt.layers.dp_attention import set_dp_buffer_len
    from sglang.srt.layers.moe.token_dispatcher.flashinfer import FlashinferCombineInput
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    rows, ids, weights = routed_tokens(rank, counts[rank])
    set_dp_buffer_len(sum(counts), counts[rank], False, counts)
    received = dispatcher.dispatch(rows, StandardTopKOutput(weights, ids, None))
    routing = received.topk_output
    partials = run_experts(received.hidden_states, routing.topk_ids, routing.topk_weights, rank)
    if dispatcher.payload_in_workspace:
        partials = received.moe_output.copy_(partials)
    output = dispatcher.combine(FlashinferCombineInput(partials))
    assert torch.equal(output, run_experts(rows, ids, weights))


def drive_dispatcher(group):
    from sglang.srt.environ import envs
    from sglang.srt.layers.moe.token_dispatcher.flashinfer import FlashinferDispatcher
    from sglang.srt.runtime_context import get_parallel

    def create():
        with envs.SGLANG_FLASHINFER_NUM_MAX_DISPATCH_TOKENS_PER_RANK.override(16):
            layer = FlashinferDispatcher(
                group.device_group,
                TOP_K,
                EXPERTS,
                EXPERTS // RANKS,
                HIDDEN,
                enable_sp_prefill_a2a=True,
            )
        layer.set_quant_config({})
        return layer

    layers = [create() for _ in range(3)]
    layers[1].payload_in_workspace = True
    assert isinstance(layers[0].moe_a2a, ep_backends.NVLinkOneSidedAlltoAll)
    # Data-parallel attention, where ranks have different numbers of tokens.
    parallel = get_parallel()
    attention = {"attn_tp_size": 1, "attn_tp_rank": 0, "attn_tp_group": parallel.pp_group}
    attention.update(attn_dp_size=RANKS, attn_dp_rank=group.rank_in_group)
    with torch.inference_mode(), parallel.override(**attention):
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


def drive_sglang(context):
    group = start_sglang(context)
    drive_all_reduce(group)
    drive_dispatcher(group)


def test_sglang_runs_on_our_backends_and_workspaces():
    run_ranks(drive_sglang, RANKS, mode="processes", device="cpu")
