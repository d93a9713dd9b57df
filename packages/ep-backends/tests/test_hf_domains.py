"""A transformers model on two NVLink domains of two ranks."""

import importlib.util

import pytest
import torch
from hf_models import (
    experts_of,
    on_meta,
    prompt,
    runs_as_moe_layer,
    transformers,
)
from test_hf_graphs import model_with_clear_choices
from test_hf_registered import INTERFACE, load
from test_hf_training import assert_same_gradients, sum_dense_gradients

from ep_backends import hf
from mnnvl_memory.local import run_ranks

PROMPTS = [prompt(rank, length) for rank, length in enumerate((11, 3, 1, 6))]


def assert_near(found, wanted):
    assert (found - wanted).norm() < 0.02 * wanted.norm()


def generate_and_train(context, folder, whole, dtype, backend):
    model, given = on_meta(whole.config, dtype=dtype), PROMPTS[context.rank]
    options = {"checkpoint": folder, "device": "cpu", "max_tokens_per_rank": 4, "timeout_sec": 120}
    sharded = hf.shard_experts(model, backend=backend, **options)
    assert [it.backend_name for it in sharded.backends] == ["two_tier"]
    assert runs_as_moe_layer(sharded) == [dtype == torch.bfloat16]

    graphs = []
    options = {"max_new_tokens": 3 + context.rank, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    wanted = whole.generate(given, **options)
    if is_compiled := dtype == torch.bfloat16 and context.rank == 1:
        config = transformers.CompileConfig(True, backend=lambda it, _: graphs.append(it) or it)
        config._compile_all_devices = True
        options |= {"cache_implementation": "static", "compile_config": config}
    for recoveries in range(2):
        found = model.generate(given, **options)
        assert torch.equal(found.sequences, wanted.sequences)
        assert_near(torch.cat(found.logits), torch.cat(wanted.logits))
        assert len(graphs) == is_compiled * (1 + recoveries)
        sharded.recover()
        sharded.checkpoint_prepare()
        sharded.checkpoint_restore()

    model(given).logits.float().square().sum().backward()
    sum_dense_gradients(context, model)
    assert_same_gradients(model, whole, 0.1 if dtype == torch.bfloat16 else 1e-4)
    sharded.destroy()


def on_four_ranks(context, folder):
    whole = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    sum(whole(it).logits.square().sum() for it in PROMPTS).backward()
    generate_and_train(context, folder, whole, torch.bfloat16, "two_tier")
    generate_and_train(context, folder, whole, torch.float32, "auto")
    if importlib.util.find_spec(INTERFACE) is None or torch.cuda.is_available():
        return
    hf.register(max_tokens_per_rank=2, timeout_sec=120)
    model = load(folder, dtype=torch.bfloat16, tp_size=4, ep_size=4, tp_plan={})
    experts, reference = experts_of(model)[0], experts_of(whole)[0]
    with torch.no_grad():
        assert_near(model(PROMPTS[0]).logits, whole(PROMPTS[0]).logits)
    assert [it.backend_name for it in hf.ShardedExperts.of(model).backends] == ["two_tier"]
    whole.zero_grad()
    for it in model.train(), whole:
        it(PROMPTS[0]).logits.float().square().sum().backward()
    assert_near(experts.down_proj.grad.full_tensor(), reference.down_proj.grad)


@pytest.mark.slow
def test_a_model_generates_and_trains_across_domains(tmp_path, monkeypatch):
    monkeypatch.setenv("MNNVL_DOMAIN_SIZE", "2")
    model_with_clear_choices(num_hidden_layers=1).save_pretrained(tmp_path)
    run_ranks(on_four_ranks, 4, tmp_path, mode="processes", device="cpu")
