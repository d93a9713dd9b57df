"""A sharded model's weights: loading only a rank's share, block FP8, state dicts and saving."""

import copy
import re
from unittest import mock

import pytest
import torch
from hf_models import (
    expert_counts,
    on_meta,
    prompt,
    random_model,
    safetensors,
    save_as_block_fp8,
    shard,
    shard_a_copy,
    transformers,
)

from ep_backends.hf import ShardedExperts, _checkpoint
from mnnvl_memory import SetupError
from mnnvl_memory.local import run_ranks


def assert_same_logits(context, model, whole):
    tokens = prompt(context.rank, 3 + 2 * context.rank)
    torch.testing.assert_close(model(tokens).logits, whole(tokens).logits, atol=1e-5, rtol=1e-5)


def config_in(folder):
    return transformers.AutoConfig.from_pretrained(folder)


@pytest.fixture
def values_read(monkeypatch):
    """How many values were read of each tensor, by all ranks."""
    counts, read = {}, _checkpoint._Stored.__getitem__

    def counted(stored, index):
        tensor = read(stored, index)
        counts[stored._key] = counts.get(stored._key, 0) + tensor.numel()
        return tensor

    monkeypatch.setattr(_checkpoint._Stored, "__getitem__", counted)
    return counts


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        # Stacked and renamed, with tied embeddings.
        ("granitemoe", {"tie_word_embeddings": True}),
        ("gpt_oss", {}),
        # A tensor for each expert, where 10 sorts before 2.
        ("qwen3_moe", {"num_experts": 13}),
        ("deepseek_v3", {}),
        # The last rank gets no expert.
        ("mixtral", {"num_local_experts": 2, "num_experts_per_tok": 2}),
        ("granitemoe", {"num_local_experts": 2, "num_experts_per_tok": 2}),
    ],
)
def test_a_meta_model_reads_only_its_own_experts(family, changes, tmp_path, values_read):
    whole = random_model(family, **changes)
    whole.generation_config.max_new_tokens = 17
    whole.save_pretrained(tmp_path, max_shard_size="40KB")
    # Moved there, it claims to be initialised.
    models = [on_meta(config_in(tmp_path)), on_meta(config_in(tmp_path)), copy.deepcopy(whole)]
    models[2].to("meta")

    def rank_main(context):
        model = models[context.rank]
        shard(context, model, checkpoint=tmp_path, device="cpu")
        assert_same_logits(context, model, whole)
        assert model.generation_config.max_new_tokens == 17

    run_ranks(rank_main, 3, device="cpu")
    stored = {}
    for path in tmp_path.glob("*.safetensors"):
        stored |= safetensors.load_file(path)
    is_expert = re.compile(r"\.experts\.|put_linear").search
    assert values_read == {k: it.numel() * (1 if is_expert(k) else 3) for k, it in stored.items()}


def test_a_checkpoint_that_does_not_fit_is_refused_on_every_rank_and_another_can_follow(tmp_path):
    whole = random_model("mixtral")
    whole.save_pretrained(tmp_path / "right")
    random_model("mixtral", num_hidden_layers=1).save_pretrained(tmp_path / "shallow")
    random_model("mixtral", intermediate_size=16).save_pretrained(tmp_path / "narrow")
    for count in (4, 16):
        random_model("mixtral", num_local_experts=count).save_pretrained(tmp_path / f"of {count}")
    halved = random_model("mixtral", num_local_experts=4)
    halved.save_pretrained(tmp_path / "stacked", save_original_format=False)
    (tmp_path / "empty").mkdir()
    causes = {
        "empty": "has neither model.safetensors nor",
        "shallow": "has nothing that fits .* such as model.layers.1",
        "narrow": "mismatch",
        "of 4": "needs 8 experts, but 4 match",
        "of 16": "mismatch",
        "stacked": "has 4 experts, but the model has 8",
    }
    models = [on_meta(whole.config) for _ in range(2)]

    def rank_main(context):
        model = models[context.rank]
        with pytest.raises(SetupError, match="must be built on the meta device"):
            shard_a_copy(context, whole, checkpoint=tmp_path / "right")
        for name, cause in causes.items():
            with pytest.raises(SetupError, match=f"(?s)failed on rank 1: .*{cause}"):
                shard(
                    context,
                    model,
                    checkpoint=tmp_path / ["right", name][context.rank],
                    device="cpu",
                )
            assert all(it.is_meta for it in model.parameters())
            assert expert_counts(model) == {8}
        shard(context, model, checkpoint=tmp_path / "right", device="cpu")
        assert_same_logits(context, model, whole)

    run_ranks(rank_main, 2, device="cpu")


def test_block_fp8_experts_stay_fp8_and_are_saved_as_they_came(tmp_path):
    whole = save_as_block_fp8(random_model("qwen3_moe"), tmp_path, block=8)
    models = [on_meta(config_in(tmp_path)) for _ in range(3)]
    unaware = [on_meta(whole.config) for _ in range(3)]

    def rank_main(context):
        options = {"checkpoint": tmp_path, "device": "cpu"}
        with pytest.raises(SetupError, match=r"is FP8, but the model's .* is not"):
            shard(context, unaware[context.rank], **options)
        model = models[context.rank]
        sharded = shard(context, model, **options)
        assert model.model.layers[0].mlp.experts.down_proj.dtype == torch.float8_e4m3fn
        assert_same_logits(context, model, whole)
        sharded.save_pretrained(tmp_path / "again")
        return expert_counts(model)

    assert run_ranks(rank_main, 3, device="cpu") == [{3}, {3}, {2}]
    before, after = (
        safetensors.load_file(it / "model.safetensors") for it in (tmp_path, tmp_path / "again")
    )
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert config_in(tmp_path / "again").quantization_config["weight_block_size"] == [8, 8]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "fp8", "activation_scheme": "static"}, "dynamic activation scales"),
        ({"quant_method": "fp8", "weight_block_size": None}, "a scale for each block"),
        ({"quant_method": "mxfp4"}, "method is 'mxfp4': load it with from_pretrained"),
    ],
)
def test_other_quantisations_are_refused(settings, cause, tmp_path):
    model = on_meta(random_model("qwen3_moe").config)
    model.config.quantization_config = settings
    with pytest.raises(SetupError, match=cause):
        run_ranks(lambda it: shard(it, model, checkpoint=tmp_path, device="cpu"), 1, device="cpu")


@pytest.mark.parametrize(("family", "count"), [("mixtral", 8), ("gpt_oss", 8), ("granitemoe", 2)])
def test_saving_gives_the_whole_model_or_says_how_to_get_it(family, count, tmp_path):
    whole = random_model(family, num_local_experts=count, num_experts_per_tok=2)

    def rank_main(context):
        model, sharded = shard_a_copy(context, whole)
        assert ShardedExperts.of(model) is sharded
        for part in (model, model.model):
            with pytest.raises(RuntimeError, match="all ranks call `save_pretrained` of the Shar"):
                part.save_pretrained(tmp_path / "share")
        with pytest.raises(SetupError, match="saving the model failed on rank 0"):
            sharded.save_pretrained(tmp_path / "whole", max_shard_size="much")
        sharded.save_pretrained(tmp_path / "whole", max_shard_size="40KB")
        assert_same_logits(context, model, whole)

    # The group's first rank need not be the world's.
    with mock.patch.object(type(whole), "should_save_on_this_rank", return_value=False):
        run_ranks(rank_main, 3, device="cpu")
    assert not (tmp_path / "share").exists()
    loaded = type(whole).from_pretrained(tmp_path / "whole")
    torch.testing.assert_close(loaded.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_a_state_dict_loads_if_it_is_this_ranks_or_whole_and_else_writes_nothing():
    whole, other = random_model("gpt_oss"), random_model("gpt_oss")
    for weight in other.parameters():
        weight.detach().mul_(0.5)

    def rank_main(context):
        model, _ = shard_a_copy(context, whole)
        source, _ = shard_a_copy(context, other)
        states = context.comm.allgather(source.state_dict())
        own, foreign = states[context.rank], states[1 - context.rank]
        spans = ["0-3", "4-7"]
        cause = f"has experts {spans[1 - context.rank]} of 8 .* holds experts {spans[context.rank]}"
        with pytest.raises(ValueError, match=cause):
            model.load_state_dict(foreign, strict=False)
        prefix = "model.layers.0.mlp."
        inner = {k.removeprefix(prefix): v for k, v in foreign.items() if k.startswith(prefix)}
        with pytest.raises(ValueError, match=cause):
            model.model.layers[0].mlp.load_state_dict(inner)
        with pytest.raises(ValueError, match="does not say which"):
            model.load_state_dict(dict(source.named_parameters()))
        assert_same_logits(context, model, whole)
        model.load_state_dict(own)
        assert_same_logits(context, model, other)
        model.load_state_dict(whole.state_dict(), assign=True)
        assert_same_logits(context, model, whole)
        assert expert_counts(model) == {4}

    run_ranks(rank_main, 2, device="cpu")
