"""`generate` with a static cache: compiled graphs that hold the MoE layers."""

import time
from unittest import mock

import pytest
import torch
from hf_checkpoints import LAYOUTS, publish
from hf_models import config_in, experts_of, on_meta, prompt, random_model, shard, transformers

from ep_backends.hf import _layers, shard_experts
from mnnvl_memory.local import run_ranks

pytestmark = pytest.mark.slow
SIZES = {"hidden_size": 128, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}


def generate(context, model, count, **options):
    given = prompt(context.rank, [11, 3][context.rank]).to(context.device)
    options |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    output = model.generate(given, max_new_tokens=count, **options)
    return output.sequences.tolist(), torch.cat(output.logits)


def model_with_clear_choices(**changes):
    """Every token picks all experts, and the last bits of a logit do not decide a token."""
    model = random_model("qwen2_moe", num_experts=4, num_experts_per_tok=4, **SIZES, **changes)
    for name, weight in model.named_parameters():
        weight.data *= 1 if "norm" in name else 0.2 if "_proj" in name else 0.1
    model.model.embed_tokens.weight.data *= 50
    model.lm_head.weight.data = model.model.embed_tokens.weight.data.roll(1, 0) / 50
    return model.bfloat16()


def assert_same_output(found, wanted):
    assert found[0] == wanted[0]
    assert (found[1] - wanted[1]).norm() < 0.02 * wanted[1].norm()


def slow_on_rank_1(graph, inputs):
    time.sleep(12 * torch.distributed.get_rank())
    return graph


def decode(context):
    is_cuda, count = context.device.type == "cuda", [6, 12][context.rank]
    config = transformers.CompileConfig(fullgraph=True)
    if not is_cuda:
        config = transformers.CompileConfig(fullgraph=True, backend=slow_on_rank_1)
        config._compile_all_devices = True
    compiled = {"cache_implementation": "static", "compile_config": config}
    model = model_with_clear_choices()
    options = {"max_tokens_per_rank": 8, "timeout_sec": 60 if is_cuda else 10}
    sharded = shard_experts(model, device=context.device, **options)
    wanted = generate(context, model, count)
    for _ in range(2):
        assert_same_output(generate(context, model, count, **compiled), wanted)

    sharded.checkpoint_prepare()
    sharded.checkpoint_restore()
    calls, exchange = [], _layers.ShardedLayer.exchange

    def counted(layer, *args):  # A mock would keep tensors of the graph's pool alive.
        calls.append(layer)
        return exchange(layer, *args)

    with (
        mock.patch.object(sharded, "_meet", wraps=sharded._meet) as meetings,
        mock.patch.object(_layers.ShardedLayer, "exchange", counted),
    ):
        assert_same_output(generate(context, model, count, **compiled), wanted)
    assert meetings.call_count == 2 + 11 + 1  # The prompts' layers, the steps, and the end.
    if is_cuda and context.rank == 1:  # The prompt, and a capture for the new cache. Then replays.
        assert len(calls) <= 2 + 2

    if context.rank == 0:
        experts = experts_of(model)[1]
        experts.down_proj = torch.nn.Parameter(-16 * experts.down_proj)
    found = generate(context, model, count, **compiled)
    assert_same_output(found, generate(context, model, count))
    assert (found[1] - wanted[1]).norm() > 0.05 * wanted[1].norm()
    sharded.destroy()


def test_ranks_with_their_own_prompts_decode_in_graphs_what_they_decode_eagerly(device):
    run_ranks(decode, 2, mode="processes", device=device)


@pytest.mark.parametrize("layout", ["block FP8", "CT NVFP4"])
def test_quantised_dense_layers_do_not_break_the_graph_but_own_expert_code_does(layout, tmp_path):
    publish(model_with_clear_choices(num_hidden_layers=1), tmp_path, LAYOUTS[layout])

    def rank_main(context):
        for dtype in (torch.bfloat16, torch.float32):
            torch.compiler.reset()
            model = on_meta(config_in(tmp_path), dtype=dtype)
            shard(context, model, checkpoint=tmp_path, device="cpu")
            config = transformers.CompileConfig(fullgraph=dtype == torch.bfloat16, backend="eager")
            config._compile_all_devices = True
            found = generate(
                context, model, 3, cache_implementation="static", compile_config=config
            )
            assert_same_output(found, generate(context, model, 3))

    run_ranks(rank_main, 1, device="cpu")


def test_a_models_int64_ids_are_not_cast_for_the_kernel_that_reads_them(device):
    def rank_main(context):
        for backend in ("auto", "nvlink_one_sided"):
            sharded = shard(context, model_with_clear_choices(), device=device, backend=backend)
            layer, ids = sharded._layers[0], torch.zeros(1, 4, dtype=torch.int64)
            sent = layer.in_fixed_dtypes(_layers.Batch(torch.zeros(1, 128), ids, ids)).topk_ids
            is_one_launch = sharded.backends[0].backend_name == "one_launch"
            assert sent is ids if is_one_launch else sent.dtype == torch.int32
            assert layer.in_fixed_dtypes(layer.empty_batch(4)).topk_ids.dtype == torch.int32
            sharded.destroy()

    run_ranks(rank_main, 1, device=device)
