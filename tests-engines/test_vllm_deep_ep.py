"""vLLM's DeepEP classes over `ep_backends.deep_ep`, under its own schedule of two micro-batches."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from engine_support import (
    EXPERTS,
    RANKS,
    dequantized,
    routed_tokens,
    run_batched_experts,
    run_experts,
    run_script,
)
from test_vllm import LOAD_PLUGINS, in_vllm

from ep_backends import deep_ep
from mnnvl_memory.local import run_ranks

HIDDEN, MOST = 2048, 16  # vLLM keeps DeepEP's list of hidden sizes.
LOCAL = EXPERTS // RANKS


def low_latency_manager(group, *, tolerates_faults=False):
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed.device_communicators.all2all import DeepEPLLAll2AllManager

    config = VllmConfig(device_config=DeviceConfig("cpu"))
    config.parallel_config.enable_fault_tolerance = tolerates_faults
    with set_current_vllm_config(config):
        manager = DeepEPLLAll2AllManager(group.cpu_group)
    buffer = manager.get_handle(
        {
            "max_num_tokens_per_dp_rank": MOST,
            "token_hidden_size": HIDDEN,
            "num_ep_ranks": RANKS,
            "num_global_experts": EXPERTS,
            "num_local_experts": LOCAL,
        }
    )
    assert isinstance(buffer, deep_ep.Buffer)
    return manager, buffer


def moe_layer(prepare_finalize, rank, *, block_fp8=False):
    """vLLM's own steps before and after the experts, which yield to the other micro-batch."""
    from vllm.model_executor.layers.fused_moe import config, modular_kernel, topk_weight_and_reduce

    is_batched = prepare_finalize.max_num_tokens_per_rank() is not None
    reduction = "TopKWeightAndReduceDelegate" if is_batched else "TopKWeightAndReduceNoOP"
    quantization = config.FUSED_MOE_UNQUANTIZED_CONFIG
    if block_fp8:
        quantization = config.FusedMoEQuantConfig.make(torch.float8_e4m3fn, block_shape=[128, 128])
    kernel = object.__new__(modular_kernel.FusedMoEKernelModularImpl)
    kernel.prepare_finalize = prepare_finalize
    kernel.fused_experts = SimpleNamespace(
        quant_config=quantization,
        expects_unquantized_inputs=False,
        finalize_weight_and_reduce_impl=getattr(topk_weight_and_reduce, reduction),
    )

    def layer(x, ids, weights):
        rows, scales, meta, ids, weights = kernel._prepare(
            x, weights, ids.long(), EXPERTS, None, False
        )
        rows = dequantized(rows, scales) if block_fp8 else rows
        if is_batched:
            results = run_batched_experts(rows, meta.expert_num_tokens, rank)
        else:
            results = run_experts(rows, ids, weights, rank)
        return kernel._finalize(torch.empty_like(x), results, x, weights, ids, False, None, None)

    return layer


def run_layers(layers, rank, batch, tokens):
    for index, layer in enumerate(layers):
        inputs = routed_tokens(100 * index + 10 * batch + rank, tokens, HIDDEN)
        assert torch.equal(layer(*inputs), run_experts(*inputs))


def run_alone_and_overlapped(layers, rank):
    from vllm.v1.worker import ubatching

    run_layers(layers, rank, 0, [5, MOST][rank])
    stream = mock.Mock()  # The fakes: CPUs have no streams.
    with (
        mock.patch.object(ubatching, "current_stream", return_value=stream),
        mock.patch.object(torch.cuda, "stream", contextlib.nullcontext),
        mock.patch.object(torch, "Event"),
        mock.patch.object(torch.Tensor, "record_stream"),
        ThreadPoolExecutor(2) as pool,
    ):
        ready = threading.Barrier(3)
        contexts = ubatching.make_ubatch_contexts(2, stream, stream, [object(), object()], ready)

        def micro_batch(batch):
            with contexts[batch], torch.inference_mode():
                run_layers(layers, rank, batch, [[3, 7], [MOST, 0]][batch][rank])

        batches = pool.map(micro_batch, range(2))
        ready.wait()
        contexts[0].cpu_wait_event.set()
        list(batches)


def drive_low_latency(group):
    from vllm.model_executor.layers.fused_moe.prepare_finalize.deepep_ll import (
        DeepEPLLPrepareAndFinalize,
    )

    manager, buffer = low_latency_manager(group)
    layers = [
        moe_layer(DeepEPLLPrepareAndFinalize(buffer, MOST, RANKS, fp8), group.rank, block_fp8=fp8)
        for fp8 in (False, True, False)
    ]
    run_alone_and_overlapped(layers, group.rank)
    manager.destroy()


def drive_high_throughput(group):
    from vllm.distributed.device_communicators.all2all import DeepEPHTAll2AllManager
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht

    manager = DeepEPHTAll2AllManager(group.cpu_group)
    manager.set_num_sms(8)
    arguments = manager.get_handle({}), RANKS, RANKS, group.rank * LOCAL
    layers = [
        moe_layer(deepep_ht.DeepEPHTPrepareAndFinalize(*arguments), group.rank) for _ in range(3)
    ]
    with (
        mock.patch.object(deepep_ht, "current_stream"),
        mock.patch.object(deepep_ht.mk, "PIN_MEMORY", False),
    ):
        run_alone_and_overlapped(layers, group.rank)
    manager.destroy()


def drive_fault_query(group):
    from vllm.model_executor.layers.fused_moe.prepare_finalize.deepep_ll import (
        DeepEPLLPrepareAndFinalize,
    )

    manager, buffer = low_latency_manager(group, tolerates_faults=True)
    type(manager)._mask = torch.zeros(RANKS, dtype=torch.int32)  # It would ask for a GPU's.
    layer = moe_layer(DeepEPLLPrepareAndFinalize(buffer, MOST, RANKS), group.rank)
    group.barrier()
    run_layers([layer], group.rank, 0, 5)
    assert not manager.query_fault()
    if group.rank == 0:  # Rank 1 has stopped.
        inputs = routed_tokens(0, 5, HIDDEN)
        assert torch.equal(layer(*inputs), run_experts(*inputs, rank=0))
        assert manager.query_fault()
        assert manager.query_active_mask().tolist() == [0, 1]

    # vLLM's retry, with both ranks back.
    group.barrier()
    manager.clean_buffers()
    run_layers([layer], group.rank, 1, 5)
    assert not manager.query_fault()

    # And its scaling down.
    group.barrier()
    if group.rank == 0:
        manager.clean_buffers()
        assert not manager.query_fault()
        manager.update_mask(1)
        assert torch.equal(layer(*inputs), run_experts(*inputs, rank=0))
        assert not manager.query_fault()
    group.barrier()


@pytest.mark.parametrize("drive", [drive_low_latency, drive_high_throughput])
def test_two_micro_batches_overlap(drive):
    run_ranks(in_vllm, RANKS, drive, mode="processes", device="cpu")


def test_the_fault_query_names_a_rank_that_stops(monkeypatch):
    monkeypatch.setenv("MNNVL_TIMEOUT_SEC", "10")
    run_ranks(in_vllm, RANKS, drive_fault_query, mode="processes", device="cpu")


def test_vllm_finds_the_module_and_the_log_says_whose_it_is():
    asks = "from vllm.utils.import_utils import has_deep_ep; assert has_deep_ep()"
    done = run_script(f"{LOAD_PLUGINS}; {asks}")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("mnnvl-stack supplies deep_ep") == 1
