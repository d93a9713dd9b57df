"""vLLM's own classes, on two CPU ranks, with the plugins loaded by vLLM's own loader."""

import sys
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
from mnnvl_memory import settings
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
    assert settings.CFT.read() is False  # vLLM passes cft=None.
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
    allreduce_rms_fusion = import_fusion_pass()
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


def import_fusion_pass():
    from vllm import _custom_ops  # noqa: F401  It must see that there is no extension.

    with mock.patch.object(torch.ops, "_C"):  # Its imports name vLLM's CUDA operators.
        from vllm.compilation.passes.fusion import allreduce_rms_fusion
    return allreduce_rms_fusion


def drive_transformers_backend(group):
    """Its tensors have a batch dimension, which vLLM removes from all but `quant_out`."""
    rows, residual, gamma = rows_of(group.rank, 5)[None], rows_of(9, 5)[None], rows_of(7, 1)[0]
    codes = torch.empty(1, 5, HIDDEN, dtype=torch.float8_e4m3fn)
    outputs = {"quant_out": codes, "scale_factor": torch.tensor(0.5)}
    import_fusion_pass().call_trtllm_fused_allreduce_norm(
        rows, residual, gamma, 1e-6, RANKS, True, True, 16, 2, **outputs
    )
    assert_normed(rows[0], summed_rows(5) + rows_of(9, 5), gamma)
    assert torch.equal(codes.float(), (rows.float() * 2).to(codes.dtype).float())


def drive_late_rank(group):
    from vllm.distributed.device_communicators import flashinfer_all_reduce as engine
    from vllm.platforms import current_platform

    with mock.patch.object(current_platform, "is_cuda", return_value=True):
        standalone = engine.FlashInferAllReduce(group.cpu_group, "cpu")
    with one_rank_late(group.rank) as compile_kernels:
        assert standalone._ensure_workspace(HIDDEN, BF16)
        compile_kernels()
        assert torch.equal(standalone.all_reduce(rows_of(group.rank, 5)), summed_rows(5))


class SaysCuda(torch.Tensor):
    is_cuda = True


@torch.inference_mode()
def drive_batch_invariant_mode(group):
    fusion = import_fusion_pass()
    from vllm.config import DeviceConfig, VllmConfig, compilation, set_current_vllm_config
    from vllm.config.vllm import OPTIMIZATION_LEVEL_TO_CONFIG
    from vllm.distributed import parallel_state
    from vllm.distributed.device_communicators import pynccl
    from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
    from vllm.model_executor.layers import fused_allreduce_gemma_rms_norm as eager
    from vllm.platforms import current_platform

    tokens, hidden = 4500, 4096  # More than vLLM's limit, and than one round of the workspace.
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    config.parallel_config.tensor_parallel_size = RANKS
    config.scheduler_config.max_num_batched_tokens = tokens
    for fake in (
        mock.patch.dict(compilation.FI_ALLREDUCE_FUSION_MAX_SIZE_MB[90], {RANKS: 0.5}),  # Of 8.
        mock.patch.object(current_platform, "is_cuda", return_value=True),
        mock.patch.object(current_platform, "is_device_capability", return_value=True),
        mock.patch.object(pynccl, "PyNcclCommunicator"),
        mock.patch.object(parallel_state, "_ENABLE_CUSTOM_ALL_REDUCE", False),
        mock.patch.object(
            eager, "flashinfer_trtllm_fused_allreduce_norm", fusion.call_trtllm_fused_allreduce_norm
        ),
        mock.patch.object(eager, "tensor_model_parallel_all_reduce", side_effect=AssertionError),
    ):
        fake.start()

    # The compiler pass is on by default, and for every size.
    config.compilation_config.pass_config = passes = compilation.PassConfig()
    config._apply_optimization_level_defaults(OPTIMIZATION_LEVEL_TO_CONFIG[2])
    assert passes.fuse_allreduce_rms
    assert passes.flashinfer_max_size(RANKS) > tokens * hidden * 2

    with set_current_vllm_config(config):
        communicator = CudaCommunicator(group.cpu_group, torch.device("cpu"), unique_name="tp:0")
        others = CudaCommunicator(group.cpu_group, torch.device("cpu"), unique_name="dp:0")
    assert others.fi_ar_comm is None
    communicator.pynccl_comm.disabled = False

    def fused(rows, residual, gamma):
        norm = SimpleNamespace(weight=gamma.float() - 1, variance_epsilon=1e-6)
        return eager.fused_allreduce_gemma_rms_norm(rows.as_subclass(SaysCuda), residual, norm)

    def all_reduce(rows):
        return communicator.all_reduce(rows.as_subclass(SaysCuda))

    # The first tensor, however narrow, creates the workspace that all share.
    assert torch.equal(all_reduce(rows_of(group.rank, 5)[:, :8]), summed_rows(5)[:, :8])
    assert_batch_invariant(group.rank, all_reduce, fused, tokens, hidden)
    communicator.pynccl_comm.all_reduce.assert_not_called()


def drive_worker_settings(group):
    from vllm.config import DeviceConfig, VllmConfig
    from vllm.v1.worker.worker_base import WorkerBase

    config = VllmConfig(device_config=DeviceConfig("cpu"))
    for tolerates_faults, action in (False, "exit"), (True, "log"):
        config.parallel_config.enable_fault_tolerance = tolerates_faults
        WorkerBase(config, 0, 0, "")
        assert settings.ON_FAULT.read() == action


def in_vllm(context, drive):
    drive(start_vllm(context))


@pytest.mark.parametrize(
    "drive",
    [
        *(drive_one_sided, drive_two_sided, drive_all_reduce, drive_transformers_backend),
        *(drive_late_rank, drive_worker_settings),
    ],
)
def test_vllm_runs_on_our_backends_and_workspaces(drive):
    run_ranks(in_vllm, RANKS, drive, mode="processes", device="cpu")


def test_the_batch_invariant_mode_keeps_our_all_reduce_for_every_size(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setenv("VLLM_ALLREDUCE_USE_SYMM_MEM", "0")  # As vLLM's worker does in this mode.
    run_ranks(in_vllm, RANKS, drive_batch_invariant_mode, mode="processes", device="cpu")


LOAD_PLUGINS = "from vllm.plugins import load_general_plugins; load_general_plugins()"


def test_our_settings_reach_ray_actors():
    script = "from vllm.ray.ray_env import get_env_vars_to_copy as names; print(*names())"
    users_own = {"VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY": "SITE_", "SITE_NAME": "a"}
    done = run_script(f"{LOAD_PLUGINS}; {script}", MNNVL_TIMEOUT_SEC="9", **users_own)
    copied = set(done.stdout.splitlines()[-1].split())
    assert {"MNNVL_ENGINE_PLUGIN", "MNNVL_TIMEOUT_SEC", "SITE_NAME"} <= copied


def test_a_bad_setting_stops_the_start():
    done = run_script(LOAD_PLUGINS, MNNVL_ON_FAULT="restart")
    assert done.returncode
    assert "MNNVL_ON_FAULT must be one of ('log', 'exit')" in done.stderr


CORE_THAT_WAITS_FOR_A_PEER = """
import multiprocessing, queue, sys, threading, time
from types import SimpleNamespace
from unittest import mock
from vllm.v1.engine.core import DPEngineCoreProc
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

def wait_for_a_peer():
    executor.start_worker_monitor()
    worker.kill()
    time.sleep(6)
    sys.exit(0)

worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
worker.start()
executor = object.__new__(MultiprocExecutor)
executor.is_failed = False
executor.workers = [SimpleNamespace(proc=worker, death_writer=None, worker_response_mq=None)]
executor.register_failure_callback(lambda: print("queued for the core"))
core = object.__new__(DPEngineCoreProc)
core.model_executor, core.enable_fault_tolerance, core.ft_sentinel = executor, {}, mock.Mock()
core._handle_shutdown, core.output_queue = wait_for_a_peer, queue.Queue()
core.output_thread = threading.Thread(target=lambda: print(core.output_queue.get()), daemon=True)
core.output_thread.start()
core.run_busy_loop()
"""


@pytest.mark.parametrize(
    ("recovers", "action", "ends"), [(False, "", True), (True, "", False), (False, "log", False)]
)
def test_an_engine_core_that_misses_its_workers_death_is_ended(recovers, action, ends):
    script = LOAD_PLUGINS + CORE_THAT_WAITS_FOR_A_PEER.format(recovers)
    done = run_script(script, MNNVL_ON_FAULT=action)
    assert done.returncode == (70 if ends else 0), done.stderr
    assert "queued for the core" in done.stdout
    assert ("ENGINE_CORE_DEAD" in done.stdout) == ("has lost a worker" in done.stderr) == ends
