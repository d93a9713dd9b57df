"""One MoE layer of a real model, on its recorded tokens. Only `./run test -s granite` runs it."""

import os

import pytest
import torch
from format_support import PackedModel
from layer_support import GRANITE_RECORDING, Batch, run
from safetensors import safe_open

import ep_backends as ep
from mnnvl_memory.local import run_ranks

RANKS = 8
# A format, its group size, and how far its output may lie from that of the BF16 weights.
FORMATS = [
    ("bf16", None, 0.005),
    *((it, None, 0.06) for it in ("block_fp8", "channel_fp8", "tensor_fp8")),
    ("mxfp4", None, 0.2),
    ("int4", 32, 0.2),
    ("int4", 128, 0.2),
    ("nvfp4", None, 0.2),
]

pytestmark = pytest.mark.skipif(
    not os.environ.get("MNNVL_TEST_DOWNLOADS"), reason="downloads a model"
)


@pytest.fixture(scope="module")
def granite():
    """The layer's weights, its tokens, and its output for them in FP64."""
    from huggingface_hub import hf_hub_download

    with safe_open(GRANITE_RECORDING, "pt") as file:
        name, layer = file.metadata()["model"], int(file.get_tensor("sample_layers")[-1])
        parts = "hidden_states", "topk_ids", "topk_weights"
        x, ids, weights = (file.get_tensor(f"sample_{it}")[-1] for it in parts)
    with safe_open(hf_hub_download(name, "model.safetensors"), "pt") as file:
        prefix = f"model.layers.{layer}.block_sparse_moe"
        w13, w2 = (file.get_tensor(f"{prefix}.{it}_linear.weight") for it in ("input", "output"))
    pack, batch = ep.MoEWeightPack(w13, w2), Batch(x, ids.int(), weights)
    return pack, batch, PackedModel(pack, ids.shape[1]).reference(batch)


@pytest.mark.parametrize("backend", ["auto", "nvlink_one_sided"])
@pytest.mark.parametrize(("format", "group_size", "most_loss"), FORMATS)
def test_a_real_layer_matches_fp64(granite, device, backend, format, group_size, most_loss):
    if device == "cpu" and backend != "auto":
        pytest.skip("CPU ranks have only one path")
    pack, batch, unquantised = granite
    pack = ep.quantize_experts(pack, format, group_size=group_size)
    model = PackedModel(pack, batch.ids.shape[1], {"backend": backend})

    def on_rank(context):
        own = Batch(*(it.chunk(RANKS)[context.rank] for it in batch))
        with model.create(context, len(own.x)) as layer:
            return run(context, layer, own)[1]

    output = torch.cat(run_ranks(on_rank, RANKS, device=device))
    model.verify([(batch, output)])
    assert (output - unquantised).norm() < most_loss * unquantised.norm()
