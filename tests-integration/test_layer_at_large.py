"""`MoELayer` on a real model's routing, in the manual's script and in its benchmark."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import ep_backends as ep
from benchmarks import compare_layer
from mnnvl_memory.local import run_ranks

ROOT = Path(__file__).parents[1]
RANKS, EXPERTS, TOP_K, HIDDEN, INNER = 8, 32, 8, 32, 16


def imbalance(by_rank):
    return float(by_rank.max() / by_rank.double().mean())


def test_one_rebalance_evens_out_the_most_skewed_layer_of_granite():
    with safe_open(ROOT / "benchmarks/data/granite_routing.safetensors", "pt") as file:
        layers = file.get_tensor("topk_ids").long()
    all_ids = max(layers, key=lambda it: imbalance((it // (EXPERTS // RANKS)).flatten().bincount()))
    torch.manual_seed(0)
    all_x = torch.randn(len(all_ids), HIDDEN).bfloat16()
    w13 = (torch.randn(EXPERTS, 2 * INNER, HIDDEN) / HIDDEN**0.5).bfloat16()
    w2 = (torch.randn(EXPERTS, HIDDEN, INNER) / INNER**0.5).bfloat16()

    def on_rank(context):
        rank = context.rank
        x, ids = all_x[rank::RANKS].contiguous(), all_ids[rank::RANKS].contiguous()
        gate, up = torch.einsum("th,tkih->tki", x.double(), w13[ids].double()).chunk(2, dim=2)
        wanted = torch.einsum("tki,tkhi->th", gate * gate.sigmoid() * up, w2[ids].double())
        with ep.MoELayer(
            ep.BootstrapConfig(RANKS, rank, device="cpu"),
            ep.MoEEpCommParams(EXPERTS, TOP_K, math.ceil(len(all_ids) / RANKS), HIDDEN),
            ep.MoEWeightPack(w13.chunk(RANKS)[rank], w2.chunk(RANKS)[rank]),
            redundant_experts=8,
            comm_backend=context.comm,
        ) as layer:
            imbalances = []
            for _ in range(2):
                errors = (layer(x, ids, torch.ones(ids.shape)) - wanted).norm(dim=1)
                assert (errors < 0.015 * wanted.norm(dim=1)).all()
                imbalances.append(imbalance(layer.expert_load().sum(dim=1)))
                layer.rebalance()
            return imbalances

    before, after = run_ranks(on_rank, RANKS, device="cpu")[0]
    assert before > 1.5
    assert after < 1.15


def test_the_manuals_script_outlives_a_killed_process(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/layer.md").read_text(), re.DOTALL)
    script = tmp_path / "lose_a_rank.py"
    script.write_text(blocks[0] + blocks[-1])
    output = subprocess.check_output([sys.executable, script], text=True, timeout=120)
    assert output.splitlines()[-1] == "['right', 'right', 'right', None, 'right']"


@pytest.mark.parametrize("command", ["parts", "balance"])
def test_the_benchmark_runs(command, device, capsys):
    small = ["--shape=64,32,16,4", "--tokens=64", "--ranks=4", f"--device={device}", "--json"]
    with pytest.raises(SystemExit, match="0"):
        compare_layer.app([command, *small])
    (row,) = json.loads(capsys.readouterr().out)["results"]
    assert min(row.values()) > 0
    if command == "balance":
        assert row["peak / mean, after"] < row["peak / mean"] / 2
