"""vLLM's block-FP8 MoE layer on `flashinfer_moe_ep_cutedsl`, on two CPU ranks, against FP64.

vLLM builds the layer, loads a checkpoint's weights, interleaves them and calls FlashInfer's class.
The reference reads only the checkpoint.
"""

import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from engine_support import BF16, EXPERTS, HIDDEN, RANKS, TOP_K
from test_vllm import start_vllm

from ep_backends._engines.mega_layer import MegaLayer
from mnnvl_memory.local import run_ranks
from mnnvl_memory.workspace import Workspace

INNER, MOST_TOKENS, FP8 = 256, 300, torch.float8_e4m3fn


def random_checkpoint(seed):
    """Values and scales for each of gate ("w1"), up ("w3") and down ("w2").

    The scales differ, so that a misplaced one shows. They are powers of two, so that vLLM loses
    next to nothing when it brings gate and up to one scale.
    """
    generator = torch.Generator().manual_seed(seed)
    shapes = {"w1": (INNER, HIDDEN), "w3": (INNER, HIDDEN), "w2": (HIDDEN, INNER)}
    return {
        name: (
            (64 * torch.randn(EXPERTS, rows, columns, generator=generator)).to(FP8),
            2.0
            ** -torch.randint(9, 12, (EXPERTS, rows // 128, columns // 128), generator=generator),
        )
        for name, (rows, columns) in shapes.items()
    }


def through_fp8(row):
    blocks = row.float().view(-1, 128)
    scales = blocks.abs().amax(1, keepdim=True) / 448
    return ((blocks / scales).to(FP8).double() * scales).flatten()


def reference(checkpoint, clamp, x, experts, weights):
    w1, w3, w2 = (
        values.double() * scales.kron(torch.ones(1, 128, 128))
        for values, scales in checkpoint.values()
    )
    total, limit = torch.zeros(x.shape, dtype=torch.float64), clamp or math.inf
    for token, pick in (experts >= 0).nonzero().tolist():
        expert, row = experts[token, pick], through_fp8(x[token])
        gate, up = ((it[expert] @ row).to(BF16).double() for it in (w1, w3))
        inner = torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        total[token] += weights[token, pick] * (w2[expert] @ through_fp8(inner))
    return total


def configure(context):
    """vLLM's configuration for data and expert parallelism over the two ranks."""
    group = start_vllm(context)
    from vllm.config import DeviceConfig, VllmConfig
    from vllm.config.kernel import bind_passthrough_all2all_backend
    from vllm.v1.worker.workspace import init_workspace_manager

    config = VllmConfig(device_config=DeviceConfig("cpu"))
    config.kernel_config.moe_backend = backend = "flashinfer_moe_ep_cutedsl"
    config.scheduler_config.max_num_batched_tokens = MOST_TOKENS
    parallel = config.parallel_config
    parallel.data_parallel_size, parallel.data_parallel_rank = RANKS, context.rank
    parallel.enable_expert_parallel = True
    bind_passthrough_all2all_backend(backend, parallel)
    init_workspace_manager(torch.device("cpu"))
    return config, group


class Layer:
    """vLLM's MoE layer with a checkpoint loaded. Its router gives the picks of `step`."""

    def __init__(self, config, seed, clamp=None):
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
        from vllm.model_executor.layers.quantization.fp8 import Fp8Config
        from vllm.model_executor.model_loader import reload

        self.config, self.clamp, self.checkpoint = config, clamp, random_checkpoint(seed)
        self.rank = config.parallel_config.data_parallel_rank
        self.expert_in_slot = torch.arange(EXPERTS)
        with set_current_vllm_config(config):
            self.runner = FusedMoEFactory(
                *(EXPERTS, TOP_K, HIDDEN, INNER),
                params_dtype=BF16,
                quant_config=Fp8Config(weight_block_size=[128, 128]),
                tp_size=1,
                pcp_size=1,
                prefix=f"layers.{seed}.experts",
                custom_routing_function=lambda **_: self.picks,
                swiglu_limit=clamp,
            )
            self.experts = self.runner.routed_experts
            reload.record_metadata_for_reloading(self.experts)
            self._load()
            self.experts.quant_method.process_weights_after_loading(self.experts)
        assert type(self.adapter._mega_layer) is MegaLayer

    @property
    def adapter(self):
        return self.experts.quant_method.moe_kernel.fused_experts._adapter

    def _load(self):
        for shard, parts in self.checkpoint.items():
            for suffix, tensor in zip(("weight", "weight_scale_inv"), parts, strict=True):
                name = f"{'w2' if shard == 'w2' else 'w13'}_{suffix}"
                for expert, part in enumerate(tensor):
                    parameter = getattr(self.experts, name)
                    parameter.weight_loader(parameter, part, name, shard, expert)

    def reload(self, seed):
        """Another checkpoint, as `reload_weights` loads it."""
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader import reload

        self.checkpoint = random_checkpoint(seed)
        with set_current_vllm_config(self.config):
            reload.initialize_layerwise_reload(self.experts, defer_processing=True)
            self._load()
            reload.finalize_layerwise_reload(self.experts, None)

    def step(self, counts):
        """A forward pass with `counts[r]` tokens on rank r."""
        from vllm.forward_context import set_forward_context

        tokens = counts[self.rank]
        generator = torch.Generator().manual_seed(tokens + self.rank)
        x = torch.randn(tokens, HIDDEN, generator=generator).to(BF16)
        logits = torch.rand(tokens, EXPERTS, generator=generator)
        weights, slots = logits.topk(TOP_K)
        slots[1::7], slots[2::7, 0] = -1, -1  # Padding, of whole tokens and of single picks.
        self.picks = weights, slots.int()
        sizes = {"num_tokens": tokens, "num_tokens_across_dp": torch.tensor(counts)}
        with torch.inference_mode(), set_forward_context(None, self.config, **sizes):
            output = self.runner(x, logits)

        experts = torch.where(slots < 0, -1, self.expert_in_slot[slots])
        wanted = reference(self.checkpoint, self.clamp, x, experts, weights)
        assert (output.shape, output.dtype) == (x.shape, BF16)
        # An FP8 value that rounds the other way moves by up to an eighth, but without a bias.
        assert ((output - wanted).norm(dim=1) <= 0.04 * wanted.norm(dim=1)).all()
        assert abs((output * wanted).sum() - wanted.square().sum()) <= 0.005 * wanted.square().sum()


def rebalance(layers, group):
    """Has vLLM's load balancer move the experts, within each rank and between the two."""
    from vllm.distributed.eplb import eplb_communicator, rebalance_execute

    old = torch.stack([it.expert_in_slot for it in layers])
    new = torch.tensor([[6, 0, 5, 1, 3, 7, 2, 4], [1, 2, 3, 4, 5, 6, 7, 0]])
    weights = [list(it.experts.get_expert_weights()) for it in layers]
    buffers = [torch.empty_like(it) for it in weights[0]]
    communicator = eplb_communicator.TorchDistGlooStagedEplbCommunicator(group.cpu_group)
    with (
        mock.patch.object(torch.accelerator, "current_stream"),
        mock.patch.object(eplb_communicator, "PIN_MEMORY", False),
    ):
        rebalance_execute.rearrange_expert_weights_inplace(
            old, new, weights, buffers, group.cpu_group, communicator
        )
    for layer, placement in zip(layers, new, strict=True):
        layer.expert_in_slot = placement


def drive_two_layers(context):
    config, group = configure(context)
    spy = {"autospec": True, "side_effect": Workspace.__init__}
    with mock.patch.object(Workspace, "__init__", **spy) as created:
        plain = Layer(config, 0)
        for_one_layer = created.call_count
        clamped = Layer(config, 1, clamp=0.5)
    assert created.call_count == for_one_layer > 0, "the layers must share their workspace"

    # vLLM takes its workspace of 64 tokens, then that of 256, then the whole capacity.
    for counts in [9, 64], [0, 5], [0, 0], [65, 0], [3, MOST_TOKENS]:
        plain.step(counts)
        clamped.step(counts)

    captured = plain.adapter._mega_layer
    plain.reload(2)
    plain.step([7, 2])

    rebalance([plain, clamped], group)
    plain.step([20, 30])
    clamped.step([20, 30])

    assert plain.adapter._mega_layer is captured, "graphs would launch a destroyed layer"
    plain.adapter.destroy()
    clamped.step([4, 4])
    clamped.adapter.destroy()


def test_two_layers_share_a_workspace_and_follow_a_reload_and_the_load_balancer():
    run_ranks(drive_two_layers, RANKS, mode="processes", device="cpu")


@pytest.mark.parametrize("communicator", ["torch_nccl", "pynccl"])
def test_vllm_refuses_to_move_experts_over_nccl_during_a_step(communicator):
    """The layer's kernel takes every SM, so it could deadlock with NCCL's on another stream.

    If vLLM ever allows this, the plugin must leave SMs free for NCCL.
    """
    from vllm.config import EPLBConfig, ParallelConfig
    from vllm.platforms import current_platform

    def configure_balancer(use_async):
        balancer = EPLBConfig(use_async=use_async, communicator=communicator)
        options = {"data_parallel_size": 2, "enable_expert_parallel": True, "enable_eplb": True}
        with mock.patch.object(type(current_platform), "supports_eplb", return_value=True):
            ParallelConfig(eplb_config=balancer, **options)

    configure_balancer(use_async=False)
    with pytest.raises(ValueError, match="incompatible with async EPLB"):
        configure_balancer(use_async=True)


def drive_blackwell(context):
    configure(context)
    from flashinfer.moe_ep.modes import mega_layer
    from vllm.model_executor.layers.fused_moe import flashinfer_moe_ep as engine
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    moe = SimpleNamespace(
        moe_backend="flashinfer_moe_ep_cutedsl",
        num_experts=EXPERTS,
        experts_per_token=TOP_K,
        hidden_dim=HIDDEN,
        intermediate_size=INNER,
        max_num_tokens=64,
        swiglu_limit=None,
        routing_method=None,
    )
    weights = engine.FlashInferMoeEpWeights(*torch.zeros(4, 1, dtype=torch.uint8))
    theirs = mega_layer.MoEEpMegaLayer
    current_platform.get_device_capability.return_value = DeviceCapability(10, 0)
    with mock.patch.object(theirs, "__init__", return_value=None) as init:  # It needs a GPU.
        adapter = engine.FlashInferMoeEp(
            moe, weights, apply_topk_in_fc1=False, weight_format="nvfp4"
        )
    assert type(adapter._mega_layer) is theirs
    _, _, pack, backend = init.call_args.args
    assert pack.w13 is weights.w13
    assert "Nvfp4" in type(backend.megakernel).__name__


def test_blackwell_gets_flashinfers_own_layer():
    run_ranks(drive_blackwell, RANKS, mode="processes", device="cpu")
