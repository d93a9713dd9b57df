import copy
import threading
from unittest import mock

import pytest
import torch
from hf_models import (
    FAMILIES,
    VOCABULARY,
    assert_same_logits,
    expert_counts,
    experts_of,
    prompt,
    random_model,
    runs_as_moe_layer,
    shard,
    shard_a_copy,
)

from ep_backends import NVLinkOneSidedConfig
from ep_backends.hf import shard_experts
from mnnvl_memory import PeerMismatchError, SetupError
from mnnvl_memory.local import run_ranks


@pytest.mark.parametrize(
    "family",
    [it if it == "mixtral" else pytest.param(it, marks=pytest.mark.slow) for it in FAMILIES],
)
def test_uneven_batches_above_capacity_give_the_unsharded_logits(family):
    whole = random_model(family)

    def rank_main(context):
        model, sharded = shard_a_copy(context, whole)
        tokens = prompt(context.rank, [11, 1, 4][context.rank])
        logits = model(tokens).logits
        sharded.destroy()
        torch.testing.assert_close(logits, whole(tokens).logits, atol=1e-5, rtol=1e-5)
        return expert_counts(model)

    assert run_ranks(rank_main, 3, device="cpu") == [{3}, {3}, {2}]


def test_ranks_that_finish_generating_early_or_have_no_prompt_serve_the_others():
    whole = random_model("granitemoe")
    options = [{"max_new_tokens": count, "do_sample": False} for count in (2, 7)]
    expected = [whole.generate(prompt(rank, 5 + rank), **options[rank]) for rank in range(2)]

    def rank_main(context):
        model, sharded = shard_a_copy(context, whole)
        for _ in range(2):
            if context.rank == 2:
                with sharded.serving():
                    continue
            tokens = model.generate(prompt(context.rank, 5 + context.rank), **options[context.rank])
            assert torch.equal(tokens, expected[context.rank])

    run_ranks(rank_main, 3, device="cpu")


def test_ranks_may_wait_at_different_layers_and_hold_no_expert():
    whole = random_model("mixtral", num_local_experts=2, num_experts_per_tok=2)
    rows = torch.randn(1, 6, 32)

    def rank_main(context):
        model, sharded = shard_a_copy(context, whole)
        with sharded.serving():
            for layer in [[1, 0], [0], [1, 1, 1]][context.rank]:
                got, wanted = (it.model.layers[layer].mlp(rows) for it in (model, whole))
                torch.testing.assert_close(got, wanted)
        return expert_counts(model)

    assert run_ranks(rank_main, 3, device="cpu") == [{1}, {1}, {0}]


def test_a_rank_with_a_bad_prompt_raises_only_after_serving_the_other():
    whole = random_model("mixtral")

    def rank_main(context):
        model, _ = shard_a_copy(context, whole)
        if context.rank == 0:
            with pytest.raises(IndexError):
                model.generate(torch.tensor([[VOCABULARY]]), max_new_tokens=2)
            return None
        return model.generate(prompt(1, 3), max_new_tokens=2)

    tokens = run_ranks(rank_main, 2, device="cpu")[1]
    assert torch.equal(tokens, whole.generate(prompt(1, 3), max_new_tokens=2))


def test_misuse_is_named_on_every_rank():
    whole, deeper = random_model("mixtral"), random_model("mixtral", num_hidden_layers=3)

    def rank_main(context):
        with pytest.raises(SetupError, match="rank 1: ValueError: Linear has no experts"):
            shard_a_copy(context, torch.nn.Linear(2, 2) if context.rank else whole)
        with pytest.raises(PeerMismatchError, match="count is 2 on rank 0 and 3 on rank 1"):
            shard_a_copy(context, deeper if context.rank else whole)
        model, sharded = shard_a_copy(context, whole)
        with pytest.raises(SetupError, match="sharded already"):
            shard_experts(model, backend=NVLinkOneSidedConfig(comm_backend=context.comm))
        sharded.destroy()
        with pytest.raises(RuntimeError, match="destroyed"):
            model.eval().generate(prompt(0, 2), max_new_tokens=1)

    run_ranks(rank_main, 2, device="cpu")


def test_a_meta_model_is_refused_untouched():
    whole = random_model("mixtral")

    def rank_main(context):
        model = copy.deepcopy(whole).to("meta")
        config = NVLinkOneSidedConfig(comm_backend=context.comm)
        with pytest.raises(SetupError, match="meta device: load its weights first"):
            shard_experts(model, backend=config, device="cpu")
        assert expert_counts(model) == {8}

    run_ranks(rank_main, 2, device="cpu")


def test_a_model_whose_experts_raised_runs_again_after_a_recovery():
    whole = random_model("mixtral")

    def rank_main(context):
        model, sharded = shard_a_copy(context, whole)
        layer, tokens = sharded._layers[1].runner, prompt(context.rank, 3)
        with (
            mock.patch.object(layer, "_compute", side_effect=torch.OutOfMemoryError),
            pytest.raises(torch.OutOfMemoryError),
        ):
            model(tokens)
        with pytest.raises(RuntimeError, match="all ranks must call recover"):
            model(tokens)
        sharded.recover()
        torch.testing.assert_close(model(tokens).logits, whole(tokens).logits)

    run_ranks(rank_main, 2, device="cpu")


@pytest.mark.parametrize("where", ["self_attn", "experts"])
def test_one_rank_runs_out_of_memory_and_all_recover_over_the_same_communicator(where):
    whole = random_model("mixtral")

    def rank_main(context):
        model, sharded = shard_a_copy(context, whole, timeout_sec=60 if where == "self_attn" else 3)
        tokens = prompt(context.rank, 3)
        if context.rank == 1:
            attention = (model.model.layers[1].self_attn, "forward")
            target = attention if where == "self_attn" else (sharded._layers[1].runner, "_compute")
            with (
                mock.patch.object(*target, side_effect=torch.OutOfMemoryError),
                pytest.raises(torch.OutOfMemoryError),
            ):
                model(tokens)
        else:
            cause = "rank 1 is recovering" if where == "self_attn" else "rank 1"
            with pytest.raises(RuntimeError, match=cause):
                model(tokens)
        sharded.recover()
        torch.testing.assert_close(model(tokens).logits, whole(tokens).logits)

    run_ranks(rank_main, 3, device="cpu")


def test_sharding_that_ran_out_of_memory_half_way_can_be_repeated():
    whole = random_model("mixtral")

    class Unclonable(torch.nn.Parameter):
        def detach(self):
            raise torch.OutOfMemoryError("no room")

    def rank_main(context):
        model, tokens = copy.deepcopy(whole), prompt(context.rank, 3)
        weight = model.model.layers[1].mlp.experts.down_proj
        weight.__class__ = Unclonable if context.rank else torch.nn.Parameter
        with pytest.raises(SetupError, match="rank 1: OutOfMemoryError: no room"):
            shard(context, model)
        assert expert_counts(model) == [{4}, {4, 8}][context.rank]
        with pytest.raises(RuntimeError, match="call shard_experts again"):
            model(tokens)
        weight.__class__ = torch.nn.Parameter
        others = mock.Mock(comm=context.comm.Split(0, -context.rank))
        with pytest.raises(SetupError, match="has left this rank only experts 0-3 of 8"):
            shard(others, model)
        shard(context, model)
        torch.testing.assert_close(model(tokens).logits, whole(tokens).logits)

    run_ranks(rank_main, 2, device="cpu")


@torch.inference_mode()
def logits_over_a_process_group(context):
    cases = [
        ("auto", torch.float32),
        ("auto", torch.bfloat16),
        ("torch_distributed", torch.float32),
        ("torch_distributed", torch.bfloat16),
    ]
    tokens = prompt(context.rank, [19, 3][context.rank]).to(context.device)
    names = []
    for backend, dtype in cases:
        # One layer, so that rounding cannot change which experts are picked.
        model = random_model("qwen3_moe", num_hidden_layers=1).to(dtype)
        wanted = copy.deepcopy(model).to(context.device)(tokens).logits
        sharded = shard_experts(
            model,
            context.process_group,
            backend=backend,
            max_tokens_per_rank=8,
            device=context.device,
        )
        assert runs_as_moe_layer(sharded) == [(backend, dtype) == ("auto", torch.bfloat16)]
        logits = model(tokens).logits
        context.synchronize()
        names += [it.backend_name for it in sharded.backends]
        sharded.destroy()
        tolerance = 1e-4 if dtype == torch.float32 else 6e-2
        torch.testing.assert_close(logits, wanted, atol=tolerance, rtol=0)
    return names


@pytest.mark.slow
def test_processes_give_the_unsharded_logits(device):
    names = run_ranks(logits_over_a_process_group, 2, mode="processes", device=device)
    assert names == [["nvlink_one_sided"] * 2 + ["torch_distributed"] * 2] * 2


def test_a_frozen_rank_gives_an_error_after_the_timeout_of_the_environment(monkeypatch):
    monkeypatch.setenv("MNNVL_TIMEOUT_SEC", "2")
    whole, thawed = random_model("mixtral"), threading.Event()

    def rank_main(context):
        spare = context.comm.Split(0, context.rank)
        model, sharded = shard_a_copy(context, whole, timeout_sec=None)
        if context.rank == 1:
            assert thawed.wait(60)
        else:
            with pytest.raises(
                SetupError, match=r"within 2 s.*MNNVL_TIMEOUT_SEC.*new communicator"
            ):
                model.generate(prompt(0, 3), max_new_tokens=2)
            thawed.set()
        sharded.recover(spare)
        assert_same_logits(context, model, whole)

    run_ranks(rank_main, 2, device="cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rank_that_starts_again_in_the_middle_of_a_call_gets_each_layers_own_value(dtype):
    whole = random_model("mixtral").to(dtype)
    rows, weights, ids = torch.randn(9, 32).to(dtype), *torch.rand(9, 8).topk(3)

    def rank_main(context):
        model, sharded = shard_a_copy(context, whole)
        with sharded.serving():  # In three rounds and in one, and with two values of top-k.
            for layer in [[0, 0, 1], [0, 1, 0]][context.rank]:
                part = slice(None, [9, 2][context.rank]), slice(None, 3 - context.rank * layer)
                given = rows[part[0]], ids[part], weights[part]
                found, wanted = (experts_of(it)[layer](*given).float() for it in (model, whole))
                assert (found - wanted).norm() < 0.02 * wanted.norm()

    run_ranks(rank_main, 2, device="cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_does_not_reach_the_experts_of_any_rank(dtype):
    whole = random_model("mixtral", num_hidden_layers=1).to(dtype)
    whole.set_experts_implementation("eager")
    given = 4096 * torch.randn(3, 32).to(dtype), *reversed(torch.rand(3, 8).topk(3))

    def rank_main(context):
        model, sharded = shard_a_copy(context, whole)
        (experts,) = experts_of(model)
        wanted = experts(*given)
        assert wanted.abs().max() > torch.finfo(torch.float16).max
        with torch.autocast("cpu", torch.float16), sharded.serving():
            assert context.rank == 1 or (experts(*given) - wanted).norm() < 1e-5 * wanted.norm()

    run_ranks(rank_main, 2, device="cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_counts_its_load_and_sleeps_and_wakes_in_one_call_each(dtype):
    whole = random_model("mixtral").to(dtype)

    def rank_main(context):
        (model, sharded), tokens = shard_a_copy(context, whole), prompt(context.rank, 5)
        rows = torch.ones(5, 32, dtype=dtype)
        for experts in experts_of(model):
            experts(rows, torch.tensor([[0, 1, 7]] * 5), rows[:, :3])
        assert sharded.rows_by_rank() == [40, 20]
        wanted = model(tokens).logits
        sharded.checkpoint_prepare()
        with pytest.raises(RuntimeError, match="all ranks must call checkpoint_restore"):
            model(tokens)
        sharded.checkpoint_restore()
        assert torch.equal(model(tokens).logits, wanted)

    run_ranks(rank_main, 2, device="cpu")
