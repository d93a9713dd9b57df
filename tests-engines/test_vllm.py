"""vLLM's own classes, on two CPU ranks, with the plugins loaded by vLLM's own loader."""

import sys
from types import SimpleNamespace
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


def start_vllm(context):
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    assert "flashinfer.comm" not in sys.modules, "the plugins must not import FlashInfer"

    from vllm.distributed import parallel_state
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability
    from vllm.utils import flashinfer

    # Every fake: the questions that need a GPU or a CUDA toolkit.
    for owner, name, answer in (
        (torch.accelerator, "current_device_index", None),
        (torch.accelerator, "synchronize", None),
        (torch.accelerator, "empty_cache", None),
        (flashinfer, "has_flashinfer", True),
        (current_platform, "get_device_capability", DeviceCapability(9, 0)),
    ):
        mock.patch.object(owner, name, return_value=answer, create=True).start()
    mock.patch.object(current_platform, "device_name", "cpu", create=True).start()

    group = parallel_state.GroupCoordinator(
        [list(range(RANKS))], context.rank, "gloo", use_device_communicator=False
    )
    parallel_state._TP = parallel_state._DP = parallel_state._EP = group
    return group


def moe_round(layer, rank, counts, hidden=HIDDEN):
    """A step of vLLM's prepare-and-finalize class, with `counts[r]` tokens on rank r."""
    from vllm.forward_context import DPMetadata, override_forward_context
    from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
    from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

    rows, ids, weights = routed_tokens(rank, counts[rank], hidden)
    output, reduction = torch.empty_like(rows), TopKWeightAndReduceNoOP()
    step = SimpleNamespace(dp_metadata=DPMetadata(torch.tensor(counts), counts))
    with torch.inference_mode(), override_forward_context(step):
        received, _, _, all_ids, all_weights = layer.prepare(
            rows, weights, ids, EXPERTS, None, False, FUSED_MOE_UNQUANTIZED_CONFIG
        )
        partials = run_experts(received, all_ids, all_weights, rank)
        buffer = layer.allocate_fused_expert_output(partials.shape, BF16, rows.device, reduction)
        partials = partials if buffer is None else buffer.copy_(partials)
        layer.finalize(output, partials, all_weights, all_ids, False, reduction)
    assert torch.equal(output, run_experts(rows, ids, weights))
    return buffer


def drive_one_sided(group):
    from flashinfer.fused_moe import QuantFormat
    from vllm.distributed.device_communicators.all2all import FlashInferNVLinkOneSidedManager
    from vllm.model_executor.layers.fused_moe.prepare_finalize.flashinfer_nvlink_one_sided import (
        FlashInferNVLinkOneSidedPrepareAndFinalize as Layer,
    )

    manager = FlashInferNVLinkOneSidedManager(group.cpu_group)
    group.device_communicator = SimpleNamespace(all2all_manager=manager)
    narrow = Layer(8, TOP_K, EXPERTS, HIDDEN // 2)
    first = manager.get_communication()
    wide = Layer(16, TOP_K, EXPERTS, HIDDEN)  # The manager grows, and replaces its instance.
    Layer(16, TOP_K, EXPERTS, 2 * HIDDEN, dispatch_format=QuantFormat.NVFP4)
    backend = manager.get_communication()
    assert isinstance(backend, ep_backends.NVLinkOneSidedAlltoAll)
    assert backend is not first
    for counts in [3, 7], [0, 16]:
        moe_round(narrow, group.rank, counts, HIDDEN // 2)
        moe_round(wide, group.rank, counts)
    manager.checkpoint_prepare()
    manager.checkpoint_restore()
    moe_round(wide, group.rank, [5, 1])
    manager.cleanup()

    layer = Layer(16, TOP_K, EXPERTS, HIDDEN)
    assert moe_round(layer, group.rank, [4, 2]) is not None, "vLLM refused the combine buffer"
    assert manager.get_communication().counters().combines["host"] == 1
    manager.cleanup()


def drive_two_sided(group):
    from vllm.distributed.device_communicators.all2all import FlashInferNVLinkTwoSidedManager
    from vllm.model_executor.layers.fused_moe.prepare_finalize.flashinfer_nvlink_two_sided import (
        FlashInferNVLinkTwoSidedPrepareAndFinalize as Layer,
    )

    manager = FlashInferNVLinkTwoSidedManager(group.cpu_group)
    group.device_communicator = SimpleNamespace(all2all_manager=manager)
    layer = Layer(16, TOP_K, EXPERTS, HIDDEN)
    assert isinstance(layer.communication, ep_backends.NVLinkTwoSidedAlltoAll)
    for counts in [3, 7], [0, 16]:  # vLLM pads an empty batch with a row that goes nowhere.
        moe_round(layer, group.rank, counts)
    manager.cleanup()


@torch.inference_mode()  # vLLM may create the workspace inside its first forward pass.
def drive_all_reduce(group):
    with mock.patch.object(torch.ops, "_C"):  # Its imports name vLLM's CUDA operators.
        from vllm.compilation.passes.fusion import allreduce_rms_fusion
    from vllm.distributed.device_communicators import flashinfer_all_reduce as engine
    from vllm.platforms import current_platform

    most, gamma = 4096, rows_of(7, 1)[0]
    setup = (RANKS, group.rank, most, HIDDEN, BF16, group.cpu_group)
    workspace = engine.get_fi_ar_workspace(*setup)
    assert isinstance(workspace, allreduce_fusion.AllReduceFusionWorkspace)
    assert workspace.backend == "trtllm"  # It asked for "mnnvl" first, and saw no multicast.
    assert engine.get_fi_ar_quant_workspace(*setup) is workspace

    with mock.patch.object(current_platform, "is_cuda", return_value=True):
        standalone = engine.FlashInferAllReduce(group.cpu_group, "cpu")
    assert not standalone.disabled
    assert torch.equal(standalone.all_reduce(rows_of(group.rank, 5)), summed_rows(5))

    def fused(tokens, pattern, **outputs):
        rows, residual = rows_of(group.rank, tokens), rows_of(9, tokens)
        total = summed_rows(tokens) + residual
        allreduce_rms_fusion.call_trtllm_fused_allreduce_norm(
            rows, residual, gamma, 1e-6, RANKS, True, True, most, pattern, **outputs
        )
        return rows, residual, total

    for tokens in 5, most:  # vLLM demands one-shot even at the largest size.
        rows, residual, total = fused(tokens, 1)
        assert torch.equal(residual, total)
        assert_normed(rows, total, gamma)

    engine.checkpoint_prepare_fi_ar_workspaces(group.cpu_group)
    engine.checkpoint_restore_fi_ar_workspaces(group.cpu_group)
    normed = torch.empty(5, HIDDEN, dtype=BF16)
    rows, _, total = fused(5, 1, norm_out=normed)
    assert torch.equal(rows, total)
    assert_normed(normed, total, gamma)

    codes = torch.empty(5, HIDDEN, dtype=torch.float8_e4m3fn)
    fused(5, 2, quant_out=codes, scale_factor=torch.tensor(0.5))
    assert torch.equal(codes.float(), (normed.float() * 2).to(codes.dtype).float())
    engine.destroy_fi_ar_workspace()


def drive_vllm(context):
    group = start_vllm(context)
    drive_one_sided(group)
    drive_two_sided(group)
    drive_all_reduce(group)


def test_vllm_runs_on_our_backends_and_workspaces():
    run_ranks(drive_vllm, RANKS, mode="processes", device="cpu")
