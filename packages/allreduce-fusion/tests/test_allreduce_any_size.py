"""The workspace of the engines' deterministic modes gives, in pieces, the bits of one round."""

import pytest
import torch

import allreduce_fusion as ar
from allreduce_fusion._engines import any_size
from mnnvl_memory.local import run_ranks

RANKS, TOKENS, HIDDEN, BF16 = 2, 700, 256, torch.bfloat16
Pattern = ar.AllReduceFusionPattern


def arguments_of(pattern, rank, device):
    generator = torch.Generator().manual_seed(rank)
    rows, residual = torch.randn(2, TOKENS, HIDDEN, generator=generator).to(BF16)
    tensors = {"input": rows}
    if pattern != Pattern.kAllReduce:
        tensors |= {"residual_in": residual, "rms_gamma": residual[0].clone()}
        tensors["residual_out"] = torch.zeros_like(rows)
    if pattern == Pattern.kARResidualRMSNormFP4Quant:
        tensors["quant_out"] = torch.zeros(TOKENS, HIDDEN // 2, dtype=torch.uint8)
        tensors["scale_out"] = torch.zeros(768, HIDDEN // 16).to(torch.float8_e4m3fn)  # Swizzled.
        tensors["scale_factor"] = torch.tensor([2.0])
    return {name: tensor.to(device) for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    "pattern", [Pattern.kAllReduce, Pattern.kARResidualRMSNorm, Pattern.kARResidualRMSNormFP4Quant]
)
def test_pieces_give_the_bits_of_one_round(device, monkeypatch, pattern):
    monkeypatch.setattr(any_size, "_TOKENS", 150)
    monkeypatch.setattr(any_size, "_HIDDEN", HIDDEN)

    def check(context):
        common = {"dtype": BF16, "comm_backend": context.comm, "device": context.device}
        whole = ar.create_allreduce_fusion_workspace(
            max_token_num=TOKENS, hidden_dim=HIDDEN, **common
        )
        small = any_size.create_any_size(**common)
        calls = [arguments_of(pattern, context.rank, context.device) for _ in range(2)]
        assert not small.holds(TOKENS, calls[0]["input"])
        assert small.is_buffer_size_sufficient(RANKS, 1 << 20, HIDDEN, BF16)
        for workspace, call in zip((whole, small), calls, strict=True):
            call["result"] = any_size.allreduce_any_size(
                workspace=workspace, pattern=pattern, **call
            )
        context.synchronize()
        return [{name: it.cpu().view(torch.uint8) for name, it in call.items()} for call in calls]

    for expected, actual in run_ranks(check, RANKS, device=device):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_rows_of_experts_are_never_cut(monkeypatch):
    monkeypatch.setattr(any_size, "_TOKENS", 150)
    monkeypatch.setattr(any_size, "_HIDDEN", HIDDEN)
    workspace = any_size.create_any_size(world_size=1, rank=0, dtype=BF16, device="cpu")
    rows = torch.arange(TOKENS).to(BF16)[:, None].repeat(1, HIDDEN)
    residual, total = torch.zeros(2, 1, HIDDEN, dtype=BF16)
    any_size.allreduce_any_size(
        rows,
        workspace,
        Pattern.kMoEFinalizeARResidualRMSNorm,
        residual_in=residual,
        residual_out=total,
        rms_gamma=rows[1],
        expanded_idx_to_permuted_idx=torch.tensor([[512]], dtype=torch.int32),
    )
    assert torch.equal(total[0], rows[512])


@pytest.mark.parametrize("storage", [None, BF16], ids=["allocated", "given as storage"])
def test_batches_are_cut_by_token_and_unused_tensors_are_not(monkeypatch, storage):
    monkeypatch.setattr(any_size, "_TOKENS", 150)
    monkeypatch.setattr(any_size, "_HIDDEN", HIDDEN)
    common = {"world_size": 1, "rank": 0, "dtype": BF16, "device": "cpu"}
    whole = ar.create_allreduce_fusion_workspace(max_token_num=TOKENS, hidden_dim=HIDDEN, **common)
    results = []
    for workspace in whole, any_size.create_any_size(**common):
        call = arguments_of(Pattern.kARResidualRMSNorm, 0, "cpu")
        call["input"] = call["input"].view(2, -1, HIDDEN)
        call["quant_out"] = storage and torch.zeros_like(call["input"], dtype=storage)
        call["scale_out"] = call["expanded_idx_to_permuted_idx"] = torch.zeros(1)
        pattern = Pattern.kARResidualRMSNormFP8Quant
        result = any_size.allreduce_any_size(workspace=workspace, pattern=pattern, **call)
        assert result.shape == call["input"].shape
        results.append(result.view(torch.uint8))
    assert torch.equal(*results)
