"""One MoE layer of a real model, on its recorded tokens. Only `./run test -s granite` runs it."""

import os

import pytest
from layer_support import GRANITE_RECORDING, Batch, Model, run, to_blocks
from safetensors import safe_open

import ep_backends as ep
from mnnvl_memory.local import run_ranks

RANKS = 8

pytestmark = pytest.mark.skipif(
    not os.environ.get("MNNVL_TEST_DOWNLOADS"), reason="downloads a model"
)


def real_weights(name, layer, fp8):
    from huggingface_hub import hf_hub_download

    with safe_open(hf_hub_download(name, "model.safetensors"), "pt") as file:
        w13, w2 = (
            file.get_tensor(f"model.layers.{layer}.block_sparse_moe.{it}_linear.weight")
            for it in ("input", "output")
        )
    if not fp8:
        return ep.MoEWeightPack(w13, w2)
    (w13, w13_scale), (w2, w2_scale) = to_blocks(w13), to_blocks(w2)
    return ep.MoEWeightPack(w13, w2, w13_scale, w2_scale)


@pytest.mark.parametrize(
    ("fp8", "backend"), [(False, "auto"), (True, "auto"), (True, "nvlink_one_sided")]
)
def test_a_real_layer_matches_fp64(device, fp8, backend):
    with safe_open(GRANITE_RECORDING, "pt") as file:
        name, layer = file.metadata()["model"], int(file.get_tensor("sample_layers")[-1])
        parts = "hidden_states", "topk_ids", "topk_weights"
        x, ids, weights = (file.get_tensor(f"sample_{it}")[-1] for it in parts)
    model = Model(real_weights(name, layer, fp8), ids.shape[1], {"backend": backend})

    def on_rank(context):
        batch = Batch(*(it.chunk(RANKS)[context.rank] for it in (x, ids.int(), weights)))
        with model.create(context, len(batch.x)) as layer:
            return run(context, layer, batch)

    model.verify(run_ranks(on_rank, RANKS, device=device))
