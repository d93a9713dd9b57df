"""Fine-tuning a model that `shard_experts` has sharded."""

import copy
from functools import partial

import pytest
import torch
from hf_models import experts_of, prompt, random_model, runs_as_moe_layer, shard, shard_a_copy
from torch.utils.checkpoint import checkpoint

from mnnvl_memory.local import run_ranks

LENGTHS = [9, 3]


def loss_of(model, rank):
    tokens = prompt(rank, LENGTHS[rank])
    return model(tokens, labels=tokens, use_cache=False).loss


def sum_dense_gradients(context, model):
    for name, weight in model.named_parameters():
        if ".experts." not in name and weight.grad is not None:
            weight.grad = sum(context.comm.allgather(weight.grad))


def assert_same_gradients(model, whole, tolerance):
    own = experts_of(model)[0].local_experts
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            wanted = whole.get_parameter(name).grad
            wanted = wanted[own.start : own.stop] if ".experts." in name else wanted
            assert (weight.grad - wanted).norm() <= tolerance * wanted.norm(), name


@pytest.mark.parametrize("family", ["qwen2_moe", pytest.param("gpt_oss", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("way", ["plain", "checkpointed", "only the experts"])
def test_gradients_are_those_of_the_sum_of_all_ranks_losses(family, dtype, way):
    # Every token picks all experts, so that rounding cannot change which.
    count = {"num_experts" if family == "qwen2_moe" else "num_local_experts": 3}
    whole = random_model(family, **count).to(dtype).train()
    reference = copy.deepcopy(whole).float()
    sum(loss_of(reference, rank) for rank in range(2)).backward()

    def rank_main(context):
        with torch.no_grad():
            model, sharded = shard_a_copy(context, whole)
        assert set(runs_as_moe_layer(sharded)) == {dtype == torch.bfloat16}
        if way == "checkpointed":
            for layer in model.model.layers:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        for name, weight in model.named_parameters():
            weight.requires_grad = way != "only the experts" or ".experts." in name
        for _ in range(2):
            model.zero_grad()
            loss_of(model, context.rank).backward()
        sum_dense_gradients(context, model)
        assert_same_gradients(model, reference, 1e-4 if dtype == torch.float32 else 0.1)

    run_ranks(rank_main, 2, device="cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rank_whose_experts_get_no_token_has_gradients_of_zero(dtype):
    whole = random_model("mixtral", num_hidden_layers=1).to(dtype)

    def rank_main(context):
        (experts,) = experts_of(shard_a_copy(context, whole)[0])
        rows = torch.ones(2, 32, dtype=dtype)
        for _ in range(2):  # The second time, the parameter is another object on the same memory.
            experts(rows, torch.tensor([[0, 1]] * 2), rows[:, :2]).sum().backward()
            assert experts.down_proj.grad.any() == (context.rank == 0)
            experts.down_proj = torch.nn.Parameter(experts.down_proj.detach())

    run_ranks(rank_main, 2, device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_twenty_steps_follow_the_unsharded_loss_curve(dtype):
    whole = random_model("qwen3_moe", num_experts=3).to(dtype).train()

    def curve(model, backward):
        optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.01), []
        for _ in range(20):
            optimiser.zero_grad()
            losses.append(backward())
            optimiser.step()
        return torch.tensor(losses)

    def rank_main(context):
        model, _ = shard_a_copy(context, whole)

        def backward():
            (loss := loss_of(model, context.rank)).backward()
            sum_dense_gradients(context, model)
            return sum(context.comm.allgather(loss.item()))

        return curve(model, backward)

    def unsharded_backward():
        (loss := sum(loss_of(whole, rank) for rank in range(2))).backward()
        return loss.item()

    found = run_ranks(rank_main, 2, device="cpu")[0]
    wanted = curve(whole, unsharded_backward)
    assert wanted[-1] < wanted[0] / 2
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-4 if dtype == torch.float32 else 0.05)


def test_a_gradient_that_not_all_ranks_join_is_refused_in_the_backward_pass():
    whole = random_model("mixtral")

    def rank_main(context):
        model, sharded = shard_a_copy(context, whole)
        with torch.set_grad_enabled(context.rank == 0):
            losses = [loss_of(model, context.rank)]
        with sharded.serving():
            losses.append(loss_of(model, context.rank))
        for loss in losses[context.rank :]:
            with pytest.raises(RuntimeError, match="only if all ranks were in that layer together"):
                loss.backward()

    run_ranks(rank_main, 2, device="cpu")


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
def test_training_goes_on_after_inference_mode_has_built_the_layers(family):
    count = {"num_experts" if family == "qwen2_moe" else "num_local_experts": 3}
    whole = random_model(family, num_hidden_layers=1, **count).bfloat16()
    reference = copy.deepcopy(whole).float()
    sum(loss_of(reference, rank) for rank in range(2)).backward()

    def rank_main(context):
        model = copy.deepcopy(whole)
        with torch.inference_mode():
            shard(context, model)
        (experts,) = experts_of(model)
        experts.down_proj = torch.nn.Parameter(experts.down_proj.detach().contiguous().clone())
        with torch.inference_mode():
            model.generate(prompt(0, 3), max_new_tokens=2)
        loss_of(model, context.rank).backward()
        sum_dense_gradients(context, model)
        assert_same_gradients(model, reference, 0.1)
        torch.optim.SGD(model.parameters(), lr=0.03).step()

    run_ranks(rank_main, 2, device="cpu")
