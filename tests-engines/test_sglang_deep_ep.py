"""SGLang's DeepEP dispatcher over `ep_backends.deep_ep`, under its own two-batch schedules."""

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
    dequantized,
    routed_tokens,
    run_batched_experts,
    run_experts,
)
from test_sglang import start_sglang

from ep_backends import deep_ep
from mnnvl_memory.local import run_ranks

LOCAL = EXPERTS // RANKS


class Moe:
    """The steps that SGLang's schedules call on a layer's `mlp`. The others do nothing."""

    def __init__(self, group, index, wire):
        from sglang.srt.batch_overlap.two_batch_overlap import MaybeTboDeepEPDispatcher

        self.rank, self.index, self.checked = group.rank_in_group, index, 0
        self.dispatcher = MaybeTboDeepEPDispatcher(
            group=group.device_group,
            router_topk=TOP_K,
            num_experts=EXPERTS,
            num_local_experts=LOCAL,
            hidden_size=HIDDEN,
            params_dtype=BF16,
            async_finish=True,
            return_recv_hook=True,
        )
        self.dispatcher.set_quant_config({"dispatcher_output_dtype": wire})

    def __getattr__(self, name):
        """Gives `op_dispatch_a` for `dispatch_a`, and so on."""
        if name in ("mlp", "self_attn"):
            return self
        step = vars(Moe).get(name.removeprefix("op_"))

        def operation(state, **inputs):
            if step is not None:
                step(self, state, inputs["batch"])
            return inputs

        return operation

    def dispatch_a(self, state, batch):
        from sglang.srt.layers.moe.topk import StandardTopKOutput

        tokens = [[3, 7], [16, 0]][batch][self.rank]
        rows, ids, weights = state.inputs = routed_tokens(
            100 * self.index + 10 * batch + self.rank, tokens
        )
        routing = StandardTopKOutput(weights, ids, None)
        self.dispatcher.dispatch_a(
            hidden_states=rows, topk_output=routing, tbo_subbatch_index=batch
        )

    def dispatch_b(self, state, batch):
        state.received = self.dispatcher.dispatch_b(tbo_subbatch_index=batch)

    def combine_a(self, state, batch):
        rows, scales, ids, weights, counts, *_ = state.pop("received")
        rows = rows if scales is None else dequantized(rows, scales)
        if rows.dim() == 3:
            results = run_batched_experts(rows, counts, self.rank)
        else:
            results = run_experts(rows, ids.where(ids < 0, ids + self.rank * LOCAL), weights)
        self.dispatcher.combine_a(combine_input=(results, ids, weights), tbo_subbatch_index=batch)

    def combine_b(self, state, batch):
        combined = self.dispatcher.combine_b(tbo_subbatch_index=batch)
        assert torch.equal(combined, run_experts(*state.pop("inputs")))
        self.checked += 1


def overlap(layers, schedule):
    from sglang.srt.batch_overlap import operations, operations_strategy
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

    make = getattr(operations_strategy, f"_compute_moe_deepseek_blog_{schedule}")
    strategy = operations_strategy.OperationsStrategy.concat(list(map(make, layers)))
    inputs = [{"forward_batch": mock.Mock(), "batch": batch} for batch in range(2)]
    with forward_context(ForwardContext(attn_backend=None)):
        operations.execute_overlapped_operations(
            inputs, [strategy.operations] * 2, [0, strategy.tbo_delta_stages]
        )


@torch.inference_mode()
def drive_prefill_and_decode(context, wire):
    group = start_sglang(context)
    from sglang.srt.layers.dp_attention import set_is_extend_in_batch
    from sglang.srt.layers.moe.token_dispatcher import deepep
    from sglang.srt.layers.moe.utils import MoeA2ABackend
    from sglang.srt.runtime_context import get_flags

    get_flags().moe.a2a_backend, get_flags().moe.tbo_enabled = MoeA2ABackend.DEEPEP, True
    # The fakes: a GPU's properties, and the DeepGEMM without which it refuses to combine.
    properties = SimpleNamespace(multi_processor_count=132)
    for fake in (
        mock.patch.object(torch.cuda, "get_device_properties", return_value=properties),
        mock.patch.object(deepep, "_is_mnnvl_fabric_supported", return_value=False),
        mock.patch.object(deepep.deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True),
        mock.patch.object(deepep, "sglang_per_token_group_quant_fp8", quantize),
    ):
        fake.start()

    layers = [Moe(group, index, wire) for index in range(3)]
    for schedule in ("prefill", "decode") * 2:
        set_is_extend_in_batch(schedule == "prefill")
        overlap(layers, schedule)
    assert [layer.checked for layer in layers] == [8] * 3
    assert isinstance(deepep.DeepEPBuffer._state().buffer, deep_ep.Buffer)


def quantize(rows, block, **layout):
    """In place of SGLang's CUDA kernel."""
    return rows.to(torch.float8_e4m3fn), torch.ones(len(rows), HIDDEN // block)


@pytest.mark.parametrize("wire", ["bf16", "fp8"])
def test_two_batches_overlap_in_prefill_and_decode(wire):
    run_ranks(drive_prefill_and_decode, RANKS, wire, mode="processes", device="cpu")
