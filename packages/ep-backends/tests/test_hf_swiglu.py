"""Which experts of a transformers model run as an MoELayer, and that they stay the model's."""

import copy
from unittest import mock

import pytest
import torch
from hf_models import (
    FAMILIES,
    on_meta,
    prompt,
    random_model,
    runs_as_moe_layer,
    save_as_block_fp8,
    shard,
    shard_a_copy,
    transformers,
)

from mnnvl_memory import SetupError
from mnnvl_memory.local import run_ranks
from moe_a2a.experts import Experts


def experts_of(model):
    return [it for name, it in model.named_modules() if name.endswith(".experts")]


def assert_same_experts(context, model, whole, tolerance=0.015):
    """Against FP32 on given picks, which rounding could change in a whole model."""
    generator = torch.Generator().manual_seed(context.rank)
    for experts, reference in zip(experts_of(model), experts_of(whole), strict=True):
        count = [11, 1, 4][context.rank]
        rows = torch.randn(count, model.config.hidden_size, generator=generator).bfloat16()
        weights, ids = torch.rand(count, reference.num_experts, generator=generator).topk(2)
        wanted = copy.deepcopy(reference).float()(rows.float(), ids, weights)
        found = experts(*(it.to(context.device) for it in (rows, ids, weights))).cpu()
        assert (found - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.parametrize(
    ("family", "changes", "is_plain"),
    [
        *((it, {}, it != "gpt_oss") for it in FAMILIES),
        # The last rank gets no expert.
        ("mixtral", {"num_local_experts": 2, "num_experts_per_tok": 2}, True),
        ("mixtral", {"hidden_act": "swish"}, True),
        ("mixtral", {"hidden_act": "gelu"}, False),
    ],
)
def test_plain_swiglu_experts_in_bf16_run_as_a_layer(family, changes, is_plain):
    whole = random_model(family, **changes).bfloat16()

    def rank_main(context):
        model, sharded = shard_a_copy(context, whole)
        assert set(runs_as_moe_layer(sharded)) == {is_plain}
        assert_same_experts(context, model, whole)
        (backend,) = sharded.backends
        assert backend.local_experts == experts_of(model)[0].local_experts
        sharded.destroy()
        assert backend._owner.is_destroyed

    run_ranks(rank_main, 3, device="cpu")


def clamp_the_gate(model):
    def gate(rows):
        gate, up = rows.chunk(2, dim=-1)
        return torch.nn.functional.silu(gate) * up.clamp(min=-1000)

    experts_of(model)[1]._apply_gate = gate


def override_the_forward(model):
    class Own(type(experts_of(model)[1])):
        @torch.no_grad()
        def forward(self, *args):
            return super().forward(*args)

    experts_of(model)[1].__class__ = Own


def choose_a_kernel(model):
    from transformers.integrations import moe

    experts = experts_of(model)[1]
    moe.ALL_EXPERTS_FUNCTIONS["chosen"] = moe.grouped_mm_experts_forward
    experts.config = copy.deepcopy(experts.config)
    experts.config._experts_implementation = "chosen"


@pytest.mark.parametrize("change", [clamp_the_gate, override_the_forward, choose_a_kernel])
def test_experts_that_were_changed_on_any_rank_keep_their_own_code(change):
    whole = random_model("mixtral").bfloat16()

    def rank_main(context):
        model = copy.deepcopy(whole)
        if context.rank == 1:
            change(model)
        assert runs_as_moe_layer(shard(context, model)) == [True, False]
        assert_same_experts(context, model, whole)

    run_ranks(rank_main, 2, device="cpu")


@pytest.mark.parametrize(("block", "is_plain"), [(128, True), (64, False)])
def test_block_fp8_runs_as_a_layer_if_its_blocks_are_128(block, is_plain, tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 256, "num_hidden_layers": 1}
    whole = save_as_block_fp8(random_model("qwen3_moe", **sizes).bfloat16(), tmp_path, block)
    models = [on_meta(transformers.AutoConfig.from_pretrained(tmp_path)) for _ in range(2)]

    def rank_main(context):
        model = models[context.rank]
        sharded = shard(context, model, checkpoint=tmp_path, device="cpu")
        assert runs_as_moe_layer(sharded) == [is_plain]
        # The layer rounds the tokens and the activations to FP8 too.
        assert_same_experts(context, model, whole, 0.08 if is_plain else 0.015)

    run_ranks(rank_main, 2, device="cpu")


def test_a_layer_follows_weights_that_are_overwritten_or_replaced_on_any_rank():
    whole, other = (random_model("mixtral").bfloat16() for _ in range(2))
    for experts in experts_of(other):  # Also not contiguous.
        experts.down_proj.data = -experts.down_proj.data.mT.contiguous().mT

    def rank_main(context):
        model, sharded = shard_a_copy(context, whole)
        model.load_state_dict(other.state_dict())
        assert_same_experts(context, model, other)
        before = model.state_dict()
        model.load_state_dict(copy.deepcopy(whole).state_dict(), assign=context.rank == 1)
        with sharded.serving():  # The rank with new tensors only serves.
            if context.rank == 0:
                assert_same_experts(context, model, whole)
        model.load_state_dict(before if context.rank else other.state_dict(), assign=True)
        assert_same_experts(context, model, other)
        if context.rank == 1:
            model.float()
        with pytest.raises(SetupError, match=r"rank 1: .*must be bfloat16"):
            model(prompt(0, 2))
        model.bfloat16()
        sharded.recover()
        assert_same_experts(context, model, other)

    run_ranks(rank_main, 2, device="cpu")


def test_a_layer_that_ran_out_of_memory_on_one_rank_runs_again_after_a_recovery():
    whole = random_model("mixtral").bfloat16()
    compute, failures = Experts.__call__, [torch.OutOfMemoryError()]

    def fail_once(*args):
        try:
            raise failures.pop()
        except IndexError:
            return compute(*args)

    def rank_main(context):
        model, sharded = shard_a_copy(context, whole, timeout_sec=1)
        with pytest.raises(RuntimeError) as caught:
            model(prompt(context.rank, 3))
        sharded.recover(context.comm.Split(0, context.rank))
        assert_same_experts(context, model, whole)
        return caught.type is torch.OutOfMemoryError

    with mock.patch.object(Experts, "__call__", fail_once):
        assert sorted(run_ranks(rank_main, 2, device="cpu")) == [False, True]
