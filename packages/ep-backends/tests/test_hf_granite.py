"""A real model, sharded. It downloads 2.7 GB, so only `./run test -s granite` runs it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hf_models import on_meta, transformers

from ep_backends import hf
from mnnvl_memory.local import run_ranks

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = [("Why is the sky blue?", 32), ("Translate into French: the train is late again.", 12)]
RANKS = 4
CAPACITY = 8  # Even a quarter of a prompt is above it.
IMPORTS_GB = 0.3  # The least that torch and transformers take.
OPTIONS = {"mode": "processes", "device": "cpu", "timeout_sec": 900}

pytestmark = [
    pytest.mark.skipif(not os.environ.get("MNNVL_TEST_DOWNLOADS"), reason="downloads a model"),
    pytest.mark.timeout(1800),
]


class Unsharded(NamedTuple):
    tokens: list[list[int]]
    #: One rank's share of the experts and all the dense weights, in FP32.
    bytes_to_hold: int
    #: A checkpoint in FP32.
    folder: Path
    #: Of the sum of the prompts' losses.
    gradients: dict[str, torch.Tensor]


def greedy_tokens(model, question, limit):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    assert inputs["input_ids"].shape[1] > RANKS * CAPACITY
    tokens = model.generate(**inputs, max_new_tokens=limit, min_new_tokens=limit, do_sample=False)
    return tokens[0, -limit:].tolist()


def gradients_of(model, questions):
    """Of the first MoE block, which they reach through all others."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    block = model.requires_grad_(False).model.layers[0].block_sparse_moe.requires_grad_()
    for question in questions:
        tokens = tokenizer(question, return_tensors="pt").input_ids
        model(tokens, labels=tokens).loss.backward()
    return {name: it.grad for name, it in block.named_parameters()}


def run_unsharded(context, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.save_pretrained(folder)
    weights = model.named_parameters()
    held = sum(it.nbytes // (RANKS if ".experts." in name else 1) for name, it in weights)
    tokens = [greedy_tokens(model, *it) for it in PROMPTS]
    return Unsharded(tokens, held, folder, gradients_of(model, dict(PROMPTS)))


@pytest.fixture(scope="module")
def unsharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite")
    yield run_ranks(run_unsharded, 1, folder, **OPTIONS)[0]
    shutil.rmtree(folder)


def resident_bytes(field):
    """Private, shared and file-backed pages alike."""
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def through_transformers(context, folder):
    hf.register(max_tokens_per_rank=CAPACITY)
    config = transformers.distributed.DistributedConfig(
        tp_size=RANKS, ep_size=RANKS, tp_plan={}, ep_implementation="mnnvl"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)
    return model, [greedy_tokens(model, *it) for it in PROMPTS]


def through_shard_experts(context, folder):
    model = on_meta(transformers.AutoConfig.from_pretrained(MODEL), dtype=torch.float32)
    hf.shard_experts(model, max_tokens_per_rank=CAPACITY, device="cpu", checkpoint=MODEL)
    return model, [greedy_tokens(model, *PROMPTS[context.rank % 2])]


def run_sharded(context, route, folder):
    assert transformers.GraniteMoeForCausalLM  # Imported on first use, as is the next.
    assert transformers.AutoTokenizer
    imports = resident_bytes("VmRSS")
    model, tokens = route(context, folder)
    for weight in model.parameters():  # Mapped experts that no token picked count too.
        getattr(weight, "to_local", weight.detach)().sum()
    (backend,) = hf.ShardedExperts.of(model).backends
    assert (backend.backend_name, len(backend.local_experts)) == ("nvlink_one_sided", 8)
    return tokens, resident_bytes("VmHWM") - imports


@pytest.mark.parametrize("route", [through_transformers, through_shard_experts])
def test_four_host_ranks_give_the_unsharded_tokens_within_their_share_of_memory(
    route, unsharded, record_property
):
    results = run_ranks(run_sharded, RANKS, route, unsharded.folder, **OPTIONS)
    tokens, peaks = zip(*results, strict=True)
    record_property("peak_bytes", peaks)
    record_property("bytes_to_hold", unsharded.bytes_to_hold)
    for rank in range(RANKS):
        shares_batch = route is through_transformers
        assert tokens[rank] == (unsharded.tokens if shares_batch else [unsharded.tokens[rank % 2]])
    assert unsharded.bytes_to_hold <= min(peaks)
    assert max(peaks) <= 1.25 * unsharded.bytes_to_hold


def test_the_demo_under_torchrun_names_rivers_within_its_share_of_memory():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    options = ["--prompt=Name three rivers in Europe.", "--max-new-tokens=8", "--device=cpu"]
    demo = ["-m", "ep_backends", "demo", "--model", MODEL, *options]
    done = subprocess.run([*torchrun, *demo], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert re.search("Volga|Danube|Rhine", done.stdout)
    sizes = re.findall(r"([\d.]+) GB . +([\d.]+) GB", done.stdout)
    assert len(sizes) == 2
    for weights, peak in sizes:  # Half the experts and all else are 2.92 GB in FP32.
        assert float(weights) == 2.9
        assert float(peak) <= 1.25 * 2.92 + IMPORTS_GB


def train_for_one_step(context):
    model = on_meta(transformers.AutoConfig.from_pretrained(MODEL), dtype=torch.float32)
    hf.shard_experts(model, max_tokens_per_rank=CAPACITY, device="cpu", checkpoint=MODEL)
    return gradients_of(model, [PROMPTS[context.rank][0]])


def test_one_step_on_two_host_ranks_gives_the_unsharded_gradients(unsharded):
    by_rank = run_ranks(train_for_one_step, 2, **OPTIONS)
    for name, wanted in unsharded.gradients.items():
        parts = [it[name] for it in by_rank]
        found = torch.cat(parts) if "experts" in name else sum(parts)
        assert (found - wanted).norm() < 1e-3 * wanted.norm(), name
