"""A sharded model's weights: loading only a rank's share, state dicts and saving."""

import codecs
import copy
import json
import re
import shutil
from functools import partial
from unittest import mock

import pytest
import torch
from hf_models import (
    assert_same_logits,
    config_in,
    expert_counts,
    on_meta,
    random_model,
    safetensors,
    shard,
    shard_a_copy,
    transformers,
)

from ep_backends._cli import model_demo
from ep_backends.hf import ShardedExperts, _files, bytes_per_rank
from mnnvl_memory import SetupError
from mnnvl_memory.local import run_ranks


@pytest.fixture
def values_read(monkeypatch):
    """How many values were read of each tensor, by all ranks."""
    counts, read = {}, _files.StoredTensor.__getitem__

    def counted(stored, index):
        tensor = read(stored, index)
        counts[stored.key] = counts.get(stored.key, 0) + tensor.numel()
        return tensor

    monkeypatch.setattr(_files.StoredTensor, "__getitem__", counted)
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
        "of 4": "lacks a tensor that matches .* for expert 4",
        "of 16": r"experts\.8\..*, but the model has 8 experts",
        "stacked": r"the shape \[4, .*, but the model has 8 experts",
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


INDEX = "model.safetensors.index.json"
EXPERT = "model.layers.0.block_sparse_moe.experts.{}.w1.weight".format


def edit_index(folder, change):
    index = json.loads((folder / INDEX).read_bytes())
    change(index["weight_map"])
    (folder / INDEX).write_text(json.dumps(index))


def add_shard(folder, tensors, listed):
    safetensors.save_file(tensors, folder / "the-last.safetensors")
    edit_index(folder, lambda it: it.update(dict.fromkeys(listed, "the-last.safetensors")))


def add_tensor(key, tensor):
    return lambda folder: add_shard(folder, {key: tensor}, [key])


def a_stale_copy_in_a_later_shard(folder):
    stale = {EXPERT(0): torch.zeros(48, 32), "mtp.weight": torch.zeros(1)}
    add_shard(folder, stale, ["mtp.weight"])


def byte_order_marks(folder):
    for name in (INDEX, "generation_config.json"):
        (folder / name).write_bytes(codecs.BOM_UTF8 + (folder / name).read_bytes())


def a_gap_in_the_numbers(folder):
    edit_index(folder, lambda it: it.pop(EXPERT(2)))
    add_tensor(EXPERT(8), torch.zeros(48, 32))(folder)


def cut_short(pattern):
    def change(folder):
        file = min(folder.glob(pattern))
        file.write_bytes(file.read_bytes()[:-9])

    return change


def an_older_single_file(folder):
    safetensors.save_file({"lm_head.weight": torch.zeros(1)}, folder / "model.safetensors")


def a_wrong_shard_in_the_index(folder):
    add_shard(folder, {"other": torch.zeros(1)}, [EXPERT(3)])


def unlisted(key, tensor, copies=1):
    def change(folder):
        edit_index(folder, lambda it: it.pop(key, None))
        for file in sorted(folder.glob("model-*"))[:copies]:
            held = {k: it.clone() for k, it in safetensors.load_file(file).items()}
            safetensors.save_file(held | {key: tensor}, file)

    return change


def a_broken_link(name):
    def change(folder):  # As `cp -r` makes of a folder in the Hub's cache.
        (folder / name).unlink()
        (folder / name).symlink_to("../blobs/1")

    return change


DAMAGES = [
    (lambda folder: edit_index(folder, lambda it: it.pop(EXPERT(2))), None),
    (unlisted("model.layers.1.self_attn.q_proj.bias", torch.ones(32)), "no place for .*q_proj"),
    (unlisted("model.norm.weight", torch.ones(32), 2), "both hold model.norm.weight"),
    (a_broken_link("generation_config.json"), "generation_config.json is a link to ../blobs/1"),
    (a_broken_link(INDEX), f"{INDEX} is a link to"),
    (shutil.rmtree, "is neither a folder nor a name on the Hub"),
    (a_stale_copy_in_a_later_shard, None),
    (byte_order_marks, None),
    (add_tensor("model.layers.2.input_layernorm.weight", torch.ones(32)), None),  # A draft layer.
    (a_gap_in_the_numbers, r"experts\.8\.w1\.weight, but the model has 8"),
    (cut_short(INDEX), f"{INDEX} is not valid JSON"),
    (cut_short("generation_config.json"), "generation_config.json is not valid JSON"),
    (cut_short("model-*"), "model-00001-of-.* cannot be read"),
    (lambda it: min(it.glob("model-*")).unlink(), "lacks model-00001-of-"),
    (lambda it: (it / INDEX).write_text("{}"), "has no weight_map"),
    (a_wrong_shard_in_the_index, r"the-last.safetensors .* lacks .*experts\.3"),
    (lambda it: (it / "adapter_config.json").write_text("{}"), "has an adapter"),
    (an_older_single_file, "has both model.safetensors and the shards"),
    (add_tensor("norm.weight", torch.zeros(32)), "both model.norm.weight and norm.weight hold"),
    (add_tensor("model.layers.1.self_attn.q_proj.bias", torch.ones(32)), "no place for .*q_proj"),
    (add_tensor("model.layers.1.self_attn.q_norm.weight", torch.ones(32)), "no place for .*q_norm"),
    (add_tensor(EXPERT(7), torch.ones(48, 32, dtype=torch.int8)), "is I8 .* is not quantised"),
    (add_tensor("model.layers.0.mlp.experts.down_proj", torch.ones(8, 32, 48)), "both .* hold"),
]


def test_a_damaged_checkpoint_loads_exactly_or_is_refused_by_name(tmp_path):
    whole = random_model("mixtral")
    whole.generation_config.max_new_tokens = 17
    whole.save_pretrained(tmp_path / "sound", max_shard_size="100KB")
    for number, (damage, _) in enumerate(DAMAGES):
        damage(shutil.copytree(tmp_path / "sound", tmp_path / str(number)))
    models = [[on_meta(whole.config) for _ in DAMAGES] for _ in range(2)]

    def rank_main(context):
        for number, (_, cause) in enumerate(DAMAGES):
            model = models[context.rank][number]
            load = partial(shard, context, model, checkpoint=tmp_path / str(number), device="cpu")
            if cause is None:
                load()
                assert_same_logits(context, model, whole)
                assert model.generation_config.max_new_tokens == 17
            else:
                with pytest.raises(SetupError, match=cause):
                    load()

    run_ranks(rank_main, 2, device="cpu")


def test_a_save_replaces_an_earlier_one_whole_or_not_at_all(tmp_path):
    old, new = random_model("mixtral"), random_model("mixtral")
    new.lm_head.weight.detach().neg_()
    old.save_pretrained(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")

    def assert_holds(whole, shards):
        loaded = type(whole).from_pretrained(tmp_path)
        torch.testing.assert_close(loaded.state_dict(), whole.state_dict(), atol=0, rtol=0)
        assert (tmp_path / INDEX).exists() == any(tmp_path.glob("model-*")) == shards
        assert (tmp_path / "notes.txt").exists()
        assert not any(it.is_dir() for it in tmp_path.iterdir())

    def rank_main(context):
        of_old, of_new = (shard_a_copy(context, it)[1] for it in (old, new))
        of_new.save_pretrained(tmp_path, max_shard_size="100KB")
        assert_holds(new, shards=True)
        outcomes = [mock.DEFAULT, OSError("No space left")]
        writer = "transformers.modeling_utils.safe_save_file"
        with (
            mock.patch(writer, wraps=safetensors.save_file, side_effect=outcomes),
            pytest.raises(SetupError, match="No space left"),
        ):
            of_old.save_pretrained(tmp_path, max_shard_size="100KB")
        with pytest.raises(SetupError, match="leave out is_main_process"):
            of_old.save_pretrained(tmp_path, is_main_process=False)
        with pytest.raises(SetupError, match="File exists"):
            of_old.save_pretrained(tmp_path / "notes.txt")
        assert_holds(new, shards=True)
        of_old.save_pretrained(tmp_path)
        assert_holds(old, shards=False)

    run_ranks(rank_main, 1, device="cpu")


def test_a_save_keeps_what_it_cannot_replace(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    whole, folder = random_model("mixtral"), tmp_path / "a model"
    whole.save_pretrained(folder, max_shard_size="100KB")
    add_tensor("model.layers.2.input_layernorm.weight", torch.ones(32))(folder)  # A draft layer.
    scale = {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(0.5)}
    safetensors.save_file(scale, folder / "scales.safetensors")
    edit_index(folder, lambda it: it.update(dict.fromkeys(scale, "scales.safetensors")))
    model = on_meta(whole.config)

    def contents():
        return {it.name: it.read_bytes() for it in folder.iterdir()}

    def rank_main(context):
        sharded = shard(context, model, checkpoint="~/a model", device="cpu")
        before = contents()
        with pytest.raises(SetupError, match=r"would lose model\.layers\.2\.input_layernorm"):
            sharded.save_pretrained(folder)
        assert contents() == before
        (folder / "hf_quant_config.json").write_text("{}")
        sharded.save_pretrained("~/a model", variant="tuned")
        assert contents().keys() - before == {"model.tuned.safetensors", "hf_quant_config.json"}
        add_tensor("model.norm.weight", torch.ones(32))(folder)  # In place of the draft layer.
        sharded.save_pretrained(folder)
        left = {it.name for it in folder.glob("*.safetensors*")}
        assert left == {"model.safetensors", "model.tuned.safetensors"}
        assert scale.items() <= safetensors.load_file(folder / "model.safetensors").items()

    run_ranks(rank_main, 1, device="cpu")


def test_the_size_of_a_model_on_the_hub_needs_only_its_headers(tmp_path, monkeypatch):
    whole = random_model("mixtral", tie_word_embeddings=True)
    whole.save_pretrained(tmp_path)
    model, stored = on_meta(whole.config), safetensors.load_file(tmp_path / "model.safetensors")
    headers = {key: mock.Mock(dtype="F32", shape=list(it.shape)) for key, it in stored.items()}
    experts = sum(it.nbytes for key, it in stored.items() if ".experts." in key)
    buffers = sum(it.nbytes for it in whole.buffers())
    wanted = sum(it.nbytes for it in stored.values()) + buffers - experts * 5 // 8
    assert bytes_per_rank(model, tmp_path, 3) == wanted
    asked_for = []
    monkeypatch.setattr(_files, "_find", lambda _, name: asked_for.append(name))
    monkeypatch.setattr("transformers.utils.hub.has_file", lambda *_: True)
    hub = "huggingface_hub.parse_safetensors_file_metadata"
    monkeypatch.setattr(hub, lambda *_: mock.Mock(tensors=headers))
    assert bytes_per_rank(model, "someone/a-model", 3) == wanted
    assert all(it.endswith(".json") for it in asked_for)
    assert expert_counts(model) == {8}


def test_one_file_that_transformers_saved_over_shards_loads(tmp_path):
    whole = random_model("mixtral")
    random_model("mixtral", num_hidden_layers=1).save_pretrained(tmp_path, max_shard_size="40KB")
    whole.save_pretrained(tmp_path)
    model = on_meta(whole.config)

    def rank_main(context):
        shard(context, model, checkpoint=tmp_path, device="cpu")
        assert_same_logits(context, model, whole)

    run_ranks(rank_main, 1, device="cpu")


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
        label = torch.tensor([4 * context.rank, 4 * context.rank + 4, 8])  # As that error advises.
        labels = {f"model.layers.{it}.mlp.experts.local_experts": label for it in range(2)}
        model.load_state_dict(dict(source.named_parameters()) | labels)
        assert_same_logits(context, model, other)
        model.load_state_dict(whole.state_dict())
        model.load_state_dict(own)
        assert_same_logits(context, model, other)
        model.load_state_dict(whole.state_dict(), assign=True)
        assert_same_logits(context, model, whole)
        assert expert_counts(model) == {4}

    run_ranks(rank_main, 2, device="cpu")


def test_the_demo_refuses_a_model_that_cannot_fit(tmp_path, monkeypatch):
    whole = random_model("mixtral")
    whole.save_pretrained(tmp_path)
    models = [on_meta(whole.config) for _ in range(2)]
    size = bytes_per_rank(models[0], tmp_path, 2)

    def rank_main(context):
        model_demo._require_room(context, str(tmp_path), models[context.rank])

    monkeypatch.setattr(model_demo, "_free_bytes", lambda _: 2 * size)  # The ranks share it.
    run_ranks(rank_main, 2, device="cpu")
    monkeypatch.setattr(model_demo, "_free_bytes", lambda _: 2 * size - 2)
    with pytest.raises(ValueError, match=r"needs .* kB per rank .*, but a rank has only"):
        run_ranks(rank_main, 2, device="cpu")


def test_the_demo_names_a_missing_tokenizer_before_it_loads(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(model_demo.hf, "shard_experts", None)
    monkeypatch.setattr("transformers.logging.tqdm.set_lock", lambda _: None)
    demo = partial(run_ranks, model_demo._run, 1, "~/[copy]", [""], 2, False, device="cpu")
    for family in ("mixtral", "qwen3_moe"):
        random_model(family).save_pretrained(tmp_path / "[copy]")
        with pytest.raises(SetupError, match="has no tokenizer"):
            demo()
    transformers.Qwen2Tokenizer({"a": 0, "b": 1, "c": 2}, []).save_pretrained(tmp_path / "[copy]")
    with pytest.raises(SetupError, match="no tokens for the prompt ''"):
        demo()
    assert "[copy] needs" in capsys.readouterr().out
