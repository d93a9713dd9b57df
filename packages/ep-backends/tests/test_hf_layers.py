"""Which experts of a transformers model run as an MoELayer, and that they stay the model's."""

import copy
from unittest import mock

import pytest
import torch
from hf_models import (
    FAMILIES,
    NEWER_FAMILIES,
    RELATED_FAMILIES,
    assert_same_blocks,
    assert_same_experts,
    blocks_of,
    experts_of,
    prompt,
    random_model,
    runs_as_moe_layer,
    shard,
    shard_a_copy,
)

from mnnvl_memory import PeerMismatchError, SetupError
from mnnvl_memory.local import run_ranks
from moe_a2a.experts import Experts


@pytest.mark.parametrize(
    ("family", "changes", "is_plain"),
    [
        *((it, {}, True) for it in FAMILIES | NEWER_FAMILIES),
        *(pytest.param(it, {}, True, marks=pytest.mark.slow) for it in RELATED_FAMILIES),
        # The last rank gets no expert.
        ("mixtral", {"num_local_experts": 2, "num_experts_per_tok": 2}, True),
        ("mixtral", {"hidden_act": "swish"}, True),
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}, True),
        ("mixtral", {"hidden_act": "gelu"}, False),
    ],
)
def test_bf16_experts_run_as_a_layer_if_it_has_their_activation(family, changes, is_plain):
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


def test_soft_caps_on_gate_and_up_run_as_situ():
    whole = random_model("mixtral", mlp_gate_softcap=0.5, mlp_up_softcap=2.0).bfloat16()

    def capped(rows):
        gate, up = rows.chunk(2, dim=-1)
        return (2 * gate).tanh() * gate.sigmoid() * (up / 2).tanh()

    for experts in experts_of(whole):
        experts._apply_gate = capped

    def rank_main(context):
        model, sharded = shard_a_copy(context, whole)
        assert runs_as_moe_layer(sharded) == [True, True]
        assert_same_experts(context, model, whole)

    run_ranks(rank_main, 2, device="cpu")


def test_own_code_gets_one_warning_with_the_reason_or_an_error_if_the_kernel_is_named(caplog):
    whole = random_model("mixtral", hidden_act="relu").bfloat16()

    def rank_main(context):
        model = copy.deepcopy(whole)
        with pytest.raises(SetupError, match="cannot run these experts: their activation is not"):
            shard(context, model, backend="one_launch")
        shard(context, model)
        assert_same_experts(context, model, whole)

    run_ranks(rank_main, 2, device="cpu")
    (warning,) = (it.getMessage() for it in caplog.records if it.levelname == "WARNING")
    assert "MixtralExperts run the model's own code, not an MoELayer: their activation" in warning


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_layer_has_the_models_top_k_and_grows_for_a_larger_one(dtype):
    whole = random_model("mixtral").bfloat16().to(dtype)

    def rank_main(context):
        model, sharded = shard_a_copy(context, whole)
        assert [it.params.top_k for it in sharded.backends] == [3]
        with sharded.serving():
            assert_same_experts(context, model, whole, top_k=[2, 5][context.rank])
        assert [it.params.top_k for it in sharded.backends] == [5]

    run_ranks(rank_main, 2, device="cpu")


def rebind(experts):
    experts.down_proj.data = -experts.down_proj.data


def replace(experts):
    experts.down_proj = torch.nn.Parameter(experts.down_proj * 2)


def overwrite(experts):
    experts.down_proj.data.mul_(-2)


def transpose_at_the_same_address(experts):
    experts.down_proj.data = experts.down_proj.data.mT


def convert_and_back(experts):
    experts.float().down_proj.data.neg_()
    experts.bfloat16()


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_layer_serves_the_new_weights_whatever_happens_to_a_parameter(family):
    whole = random_model(family, intermediate_size=32, num_hidden_layers=1).bfloat16()
    changes = rebind, replace, overwrite, transpose_at_the_same_address, convert_and_back

    def rank_main(context):
        (model, sharded), reference = shard_a_copy(context, whole), copy.deepcopy(whole)
        for change in changes:
            for it in (model, reference):
                change(*experts_of(it))
            assert_same_experts(context, model, reference)
        assert runs_as_moe_layer(sharded) == [True]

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
        with pytest.raises(PeerMismatchError, match=r"torch\.float32 on rank 1"):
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
        model, sharded = shard_a_copy(context, whole, timeout_sec=3)
        with pytest.raises(RuntimeError) as caught:
            model(prompt(context.rank, 3))
        sharded.recover(context.comm.Split(0, context.rank))
        assert_same_experts(context, model, whole)
        return caught.type is torch.OutOfMemoryError

    with mock.patch.object(Experts, "__call__", fail_once):
        assert sorted(run_ranks(rank_main, 2, device="cpu")) == [False, True]


def calls_of_the_shared_experts_own_code(model):
    """Counted without a hook, which would end the fusion."""
    block = blocks_of(model)[-1]
    shared = getattr(block, "shared_experts", None) or block.shared_expert
    return mock.patch.object(shared.down_proj, "forward", wraps=shared.down_proj.forward)


@pytest.mark.parametrize(
    ("family", "changes", "is_plain_term"),
    [
        ("deepseek_v3", {"n_routed_experts": 3, "n_group": 1, "n_shared_experts": 2}, True),
        ("deepseek_v4", {"n_routed_experts": 3}, True),
        ("qwen2_moe", {"num_experts": 3}, True),  # With a weight for each token.
        ("nemotron_h", {"n_routed_experts": 3, "moe_latent_size": None}, True),
        ("nemotron_h", {"n_routed_experts": 3, "moe_latent_size": 32}, False),
        ("minimax_m3_vl_text", {"num_local_experts": 3}, False),
        pytest.param("kimi_linear", {"num_local_experts": 3}, True, marks=pytest.mark.slow),
        pytest.param("glm_moe_dsa", {"n_routed_experts": 3}, True, marks=pytest.mark.slow),
        pytest.param("glm5_next_text", {"n_routed_experts": 3}, True, marks=pytest.mark.slow),
    ],
)
def test_a_shared_expert_is_fused_where_it_is_a_plain_term(family, changes, is_plain_term):
    whole = random_model(family, **changes).bfloat16()

    @torch.no_grad()
    def rank_main(context):
        model, _ = shard_a_copy(context, whole)
        with calls_of_the_shared_experts_own_code(model) as own_code:
            assert_same_blocks(context, model, whole)
        assert own_code.called != is_plain_term
        assert_same_experts(context, model, whole)

    run_ranks(rank_main, 2, device="cpu")


def test_a_fused_shared_expert_follows_new_weights_hooks_and_adapters_and_is_saved(tmp_path):
    whole = random_model("qwen2_moe", num_experts=3, num_hidden_layers=1).bfloat16()

    def overwrite(shared):
        shared.up_proj.weight.mul_(-4)

    def replace(shared):
        shared.gate_proj.weight = torch.nn.Parameter(shared.gate_proj.weight * 2)

    def hook(shared):
        return shared.register_forward_hook(lambda _, __, output: -output)

    def adapt(shared):
        shared.up_proj = torch.nn.Sequential(shared.up_proj, torch.nn.Tanh())

    @torch.no_grad()
    def rank_main(context):
        (model, sharded), reference = shard_a_copy(context, whole), copy.deepcopy(whole)
        sharded.save_pretrained(tmp_path)
        modules = [blocks_of(it)[0].shared_expert for it in (model, reference)]
        rows = torch.ones(2, 32).bfloat16()
        assert torch.equal(*(it(rows) for it in modules))
        for change in (overwrite, replace, hook, adapt):
            handles = list(filter(None, map(change, modules)))
            assert_same_blocks(context, model, reference)
            for handle in handles:
                handle.remove()

    run_ranks(rank_main, 2, device="cpu")
    saved = type(whole).from_pretrained(tmp_path)
    torch.testing.assert_close(saved.state_dict(), whole.state_dict(), atol=0, rtol=0)
