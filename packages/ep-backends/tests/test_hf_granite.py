"""A real model, sharded. It downloads 2.7 GB, so only `./run test -s granite` runs it."""

import os

import pytest
import torch

from ep_backends.hf import shard_experts
from mnnvl_memory.local import run_ranks

transformers = pytest.importorskip("transformers")

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = [("Why is the sky blue?", 32), ("Translate into French: the train is late again.", 12)]


def greedy_tokens(context, sharded):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if sharded:  # The prompts are above this capacity.
        shard_experts(model, context.process_group, max_tokens_per_rank=32)
    question, limit = PROMPTS[context.rank]
    chat = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    assert inputs["input_ids"].shape[1] > 32
    tokens = model.generate(**inputs, max_new_tokens=limit, min_new_tokens=limit, do_sample=False)
    return tokens[0, -limit:].tolist(), len(
        model.model.layers[0].block_sparse_moe.experts.down_proj
    )


@pytest.mark.skipif(not os.environ.get("MNNVL_TEST_DOWNLOADS"), reason="downloads a model")
@pytest.mark.timeout(1800)
def test_two_host_ranks_give_the_greedy_tokens_of_the_unsharded_model():
    options = {"mode": "processes", "device": "cpu", "timeout_sec": 900}
    whole, sharded = (run_ranks(greedy_tokens, 2, it, **options) for it in (False, True))
    assert [experts for _, experts in whole + sharded] == [32, 32, 16, 16]
    assert [tokens for tokens, _ in sharded] == [tokens for tokens, _ in whole]
