"""transformers' own expert-parallel loading, over our backends."""

import copy
import sys
from unittest import mock

import pytest
import torch
from hf_models import (
    assert_same_experts,
    experts_of,
    prompt,
    random_model,
    runs_as_moe_layer,
    transformers,
)

from ep_backends import NVLinkOneSidedConfig, hf
from mnnvl_memory import PeerMismatchError, SetupError
from mnnvl_memory.local import run_ranks

INTERFACE = "transformers.distributed.expert_parallel"


def load(folder, name="mnnvl", dtype=None, **sizes):
    config = transformers.distributed.DistributedConfig(ep_implementation=name, **sizes)
    auto = transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, distributed_config=config, dtype=dtype)


def assert_same_logits(model, whole, tokens):
    torch.testing.assert_close(model(tokens).logits, whole(tokens).logits, atol=1e-5, rtol=1e-5)


@torch.no_grad()
def in_bf16_and_out_of_step(context, folder, whole):
    model = load(folder, dtype=torch.bfloat16, tp_size=4, ep_size=4, tp_plan={})
    sharded, experts = hf.ShardedExperts.of(model), experts_of(model)
    alike = mock.Mock(rank=0, device=context.device)
    given = torch.ones(16, 32).bfloat16(), *reversed(torch.rand(16, 8).topk(2))
    for _ in range(2):  # Before the layers are built, and afterwards.
        with pytest.raises(PeerMismatchError, match="rank 0 is in MoE layer 0, and rank 3 in 1"):
            experts[context.rank // 3](*given)
        sharded.recover()
        with pytest.raises(PeerMismatchError, match=r"rank 1 has 8 tokens, .* has 16"):
            experts[0](*(it[: 8 if context.rank == 1 else 16] for it in given))
        sharded.recover()
        assert_same_experts(alike, model, whole, 0.02)
    assert runs_as_moe_layer(sharded) == [True, True]
    other = copy.deepcopy(whole)
    experts_of(other)[1].down_proj[6:] *= -1
    if context.rank == 3:
        experts[1].down_proj = torch.nn.Parameter(-experts[1].down_proj)
    assert_same_experts(alike, model, other, 0.02)


def train_for_one_step(context, folder, whole, tp_size, dtype):
    """transformers averages over the batches."""
    sizes = {"tp_plan": {}} if tp_size == 4 else {"fsdp_size": 4 // tp_size}
    model = load(folder, dtype=dtype, tp_size=tp_size, ep_size=4, **sizes).train()
    reference = copy.deepcopy(whole).train()
    batches = [prompt(it, [9, 2, 3, 5][it]) for it in range(4 // tp_size)]
    given = batches[context.rank // tp_size]
    model(given, labels=given).loss.backward()
    (sum(reference(it, labels=it).loss for it in batches) / len(batches)).backward()
    for name, weight in model.named_parameters():
        found = getattr(weight.grad, "full_tensor", weight.grad.detach)()
        wanted = reference.get_parameter(name).grad
        assert (found - wanted).norm() <= (1e-4 if dtype is None else 0.2) * wanted.norm(), name
    return model


def on_four_ranks(context, folder):
    hf.register(backend=NVLinkOneSidedConfig(timeout_sec=20), max_tokens_per_rank=2)
    wholes = {
        it.name: transformers.AutoModelForCausalLM.from_pretrained(it) for it in folder.glob("*_*")
    }
    sure = transformers.AutoModelForCausalLM.from_pretrained(folder / "sure", dtype=torch.float32)
    for family, whole in sorted(wholes.items()):
        model = load(folder / family, tp_size=4, ep_size=4, tp_plan={})
        assert len(model.model.layers[1].mlp.experts.down_proj.to_local()) == 2
        for length in (1, 5, 11):  # Ranks without a token, uneven slices, and two rounds.
            assert_same_logits(model, whole, prompt(0, length))
    with torch.no_grad():
        # Each rank, then each pair of ranks, has a batch of its own.
        for tp_size in (1, 2):
            spread = load(folder / family, tp_size=tp_size, fsdp_size=4 // tp_size, ep_size=4)
            group = context.rank // tp_size
            assert_same_logits(spread, whole, prompt(group, [7, 1, 3, 2][group]))
            assert hf.ShardedExperts.of(spread) is not hf.ShardedExperts.of(model)

    tokens, sharded = prompt(0, 6), hf.ShardedExperts.of(model)
    options = {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(tokens, **options), whole.generate(tokens, **options))
    with pytest.raises(RuntimeError, match="for inference"):
        model(tokens).logits.sum().backward()
    with (
        mock.patch.object(
            sharded._layers[0].runner, "_compute", side_effect=torch.OutOfMemoryError
        ),
        pytest.raises(torch.OutOfMemoryError),
    ):
        model(tokens)
    with pytest.raises(RuntimeError, match="all ranks must call recover"):
        model(tokens)
    sharded.recover()
    assert_same_logits(model, whole, tokens)

    in_bf16_and_out_of_step(context, folder / family, whole)
    for tp_size in (1, 2, 4):
        train_for_one_step(context, folder / family, whole, tp_size, None)
    trained = train_for_one_step(context, folder / "sure", sure, 4, torch.bfloat16)
    trained.eval()(tokens)
    assert runs_as_moe_layer(hf.ShardedExperts.of(trained)) == [True, True]
    for parallel in (model, load(folder / family, "auto", tp_size=4, ep_size=4, tp_plan={})):
        with pytest.raises(SetupError, match="expert-parallel or tensor-parallel already"):
            hf.shard_experts(parallel)
    with pytest.raises(RuntimeError, match=r"all ranks call model\.save_pretrained"):
        sharded.save_pretrained(folder / "saved")
    model.save_pretrained(folder / "saved")
    return [it.backend_name for it in sharded.backends]


@pytest.mark.slow
def test_transformers_loads_each_ranks_experts_and_runs_them_on_us(tmp_path):
    pytest.importorskip(INTERFACE)
    if torch.cuda.is_available():
        pytest.skip("transformers would give each rank a GPU")
    for family in ("gpt_oss", "qwen3_moe"):
        whole = random_model(family)
        whole.save_pretrained(tmp_path / family)
    # Every token picks all experts, so that rounding cannot change which.
    sure = random_model("qwen3_moe", num_experts=4, num_experts_per_tok=4)
    sure.bfloat16().save_pretrained(tmp_path / "sure")
    names = run_ranks(on_four_ranks, 4, tmp_path, mode="processes", device="cpu")
    assert names == [["nvlink_one_sided"]] * 4
    saved = type(whole).from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(saved.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_registering_names_what_is_wrong_before_a_model_is_loaded(monkeypatch):
    with monkeypatch.context() as older:
        older.setitem(sys.modules, INTERFACE, None)
        with pytest.raises(ImportError, match=r"upgrade it to 5\.27, or use shard_experts"):
            hf.register()
    with pytest.raises(ValueError, match="do not run on ep-backends"):
        hf.ShardedExperts.of(random_model("mixtral"))
    pytest.importorskip(INTERFACE)
    with pytest.raises(KeyError, match="unknown backend 'nvlink'"):
        hf.register(backend="nvlink")
    with pytest.raises(ValueError, match="max_tokens_per_rank"):
        hf.register(max_tokens_per_rank=0)
