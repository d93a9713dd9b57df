"""Judges a case's outputs by float64 maths and a quantiser that shares no code with the product."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._round.abi import Quantizer
from .cases import DUAL_NORM, MOE_FINALIZE, NORM_QUANT, POISON, Case

# The magnitudes of each format, by code.
_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
_E4M3 = [(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)]
# What rounding to each format can cost a row, relative to its norm.
_FP8_ERROR = 0.0625
_FP4_ERROR = 0.2


class WrongResultError(RuntimeError):
    """An operation's output is not what its definition says."""


def verify(case: Case, outputs: Mapping[str, Tensor]) -> None:
    """Raise `WrongResultError` unless `outputs`, on the CPU, are right."""
    if case.tokens == 0:
        return
    given, expected = case.arguments(0), _in_float64(case)
    for name, exact in expected.items():
        if name in outputs:
            require_close(name, outputs[name], exact)
    if case.operation == NORM_QUANT:
        # It keeps its norm to itself, and now and then float64 rounds that the other way.
        normed = expected["norm_out"].bfloat16().float()
        _verify_quantized(case, normed, given["global_scale"], outputs, allowed_share=0.002)
    elif case.quantizer is not None:
        _verify_quantized(case, outputs["norm_out"].float(), given.get("scale_factor"), outputs)


def verify_peer(case: Case, outputs: Mapping[str, Tensor]) -> None:
    """As `verify`, for another library's all-reduce, which need not round as we do."""
    expected = _in_float64(case)
    for name in expected.keys() & outputs.keys():
        # It may round after each rank, and such errors add up as a random walk.
        require_close(name, outputs[name], expected[name], slack=case.ranks**0.5)
    if case.quantizer is not None:
        values, limit = _dequantized(case, case.arguments(0).get("scale_factor"), outputs)
        exact = expected["norm_out"].clamp(-limit, limit)
        error = float(((values - exact).norm(dim=1) / exact.norm(dim=1)).max())
        if not error <= (_FP4_ERROR if case.quantizer == Quantizer.NVFP4 else _FP8_ERROR):
            raise WrongResultError(f"a row of quant_out is off by {error:.0%} of its norm")


def require_close(name: str, actual: Tensor, exact: Tensor, slack: float = 1) -> None:
    """Allows a few roundings to the dtype: 0.6% in all for BF16, so a 1% scale error fails."""
    # FP32 also rounds as it sums.
    rounding = slack * max(torch.finfo(actual.dtype).eps / 2, 2**-21)
    typical = exact.square().mean(-1, keepdim=True).sqrt().clamp(min=1e-30)
    error = (actual.double() - exact).abs()
    overall = float((error / typical).square().mean().sqrt())
    worst = float((error / (exact.abs() + typical)).max())
    if not (overall <= 1.5 * rounding and worst <= 8 * rounding):
        raise WrongResultError(f"{name} is off by {overall:.2g} overall and {worst:.2g} at worst")


def _rms_norm(x: Tensor, eps: float) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def _widened(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value.double() if isinstance(value, Tensor) and value.is_floating_point() else value
        for name, value in arguments.items()
    }


def _routed(rows: Tensor, indices: Tensor, weights: Tensor | None) -> Tensor:
    chosen = indices[..., None] == torch.arange(len(rows))
    return (chosen * (1.0 if weights is None else weights[..., None])).sum(1).double() @ rows


def _contribution(case: Case, own: Mapping[str, Any]) -> Tensor:
    result: Tensor
    if case.operation == MOE_FINALIZE:
        rows, gain = own["routed_rows"][:, : case.hidden], own["norm_weight"] + own["gain_center"]
        if own["weight_before_norm"]:
            normed = _rms_norm(rows * gain, own["eps"])
        else:
            normed = _rms_norm(rows, own["eps"]) * gain
        result = _routed(normed, own["permuted_idx"], own["route_weights"])
    elif "moe_reduction_token_input" in own:
        rows = own["moe_reduction_active_experts_token_input"]
        result = torch.einsum("et,eth->th", own["moe_reduction_scale_input"], rows)
        result += own["moe_reduction_token_input"]
    elif "expanded_idx_to_permuted_idx" in own:
        indices, weights = own["expanded_idx_to_permuted_idx"], own["expert_scale_factor"]
        result = _routed(own["input"], indices, weights) * own["routed_scaling_factor"]
        if own["shared_expert_output"] is not None:
            result += own["shared_expert_output"]
    else:
        result = own["input"]
    return result


def _in_float64(case: Case) -> dict[str, Tensor]:
    # One rank's arguments at a time: every rank of a large group does this, many on one host.
    ranks = (_widened(case.arguments(rank)) for rank in range(case.ranks))
    given = _widened(case.arguments(0))
    if case.operation == NORM_QUANT:
        x = torch.cat([own["shard"] for own in ranks], dim=1)
        return {"norm_out": _rms_norm(x, given["eps"]) * (given["weight"] + given["gain_center"])}
    if case.operation == DUAL_NORM:
        b = torch.cat([own["branch_shard"] for own in ranks], dim=1)
        if given["post_weight"] is not None:
            b = b * (given["post_weight"] + given["post_gain_center"])
        u = given["alpha"] * given["residual"] + given["beta"] * _rms_norm(b, given["post_eps"])
        gain = given["next_weight"] + given["next_gain_center"]
        return {"residual_out": u, "norm_out": _rms_norm(u, given["next_eps"]) * gain}
    total = torch.zeros(case.tokens, case.hidden, dtype=torch.float64)
    for own in ranks:
        total += _contribution(case, own)
    if "residual_in" not in given:
        return {"output": total}
    added = total + given["residual_in"]
    normed = _rms_norm(added, given["rms_eps"]) * (given["rms_gamma"] + given["weight_bias"])
    return {"output": total, "residual_out": added, "norm_out": normed}


def _codes(x: Tensor, magnitudes: list[float]) -> Tensor:
    """The nearest code by search, the even one at a tie, with the sign in the next bit."""
    grid = torch.tensor(magnitudes)
    middles, size = (grid[1:] + grid[:-1]) / 2, x.abs().contiguous()
    down, up = (torch.bucketize(size, middles, right=right) for right in (False, True))
    sign = 8 if magnitudes is _E2M1 else 128
    return (torch.where(down % 2 == 0, down, up) + x.signbit() * sign).to(torch.uint8)


def _untiled(buffer: Tensor, rows: int, columns: int, layout: int) -> Tensor:
    """The matrix that `buffer` holds, padding included."""
    tiles = -(-columns // 4)
    if layout == 0:
        return buffer.view(-1, tiles, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(-1, 4 * tiles)
    if layout == 1:
        return buffer.view(-1, tiles, 8, 4).transpose(1, 2).reshape(-1, 4 * tiles)
    return buffer.view(rows, columns)


def _dequantized(case: Case, scale: Any, outputs: Mapping[str, Tensor]) -> tuple[Tensor, float]:
    """The rows that the codes and scales stand for, and the magnitude at which they saturate."""
    tokens, codes, limit = case.tokens, outputs["quant_out"], torch.inf

    def scale_bytes(block: int) -> Tensor:
        columns = case.hidden // block
        if case.quantizer == Quantizer.GROUP_FP8:
            words = outputs["scale_out"].clone(memory_format=torch.contiguous_format)
            return words.view(torch.uint8)[:, :columns]
        return _untiled(outputs["scale_out"], tokens, columns, case.layout)[:tokens, :columns]

    if case.quantizer == Quantizer.STATIC_FP8:
        steps, limit = torch.full((tokens, 1), scale), _E4M3[-1] * scale
    elif case.quantizer == Quantizer.ROW_FP8:
        steps = outputs["scale_out"]
    elif case.quantizer == Quantizer.NVFP4:
        nibbles = torch.stack([codes % 16, codes // 16], dim=-1).long()
        codes = torch.tensor([*_E2M1, *(-it for it in _E2M1)])[nibbles]
        steps = scale_bytes(16).view(torch.float8_e4m3fn).double() / scale
        limit = _E2M1[-1] * _E4M3[-1] / scale
    else:
        block = case.group_size if case.quantizer == Quantizer.GROUP_FP8 else 32
        steps = 2 ** (scale_bytes(block).double() - 127)
    return (codes.double().view(*steps.shape, -1) * steps[..., None]).flatten(1), limit


def _verify_quantized(
    case: Case, normed: Tensor, scale: Any, outputs: Mapping[str, Tensor], allowed_share: float = 0
) -> None:
    def require_same(name: str, actual: Tensor, expected: Tensor) -> None:
        wrong = int((actual != expected.view(actual.shape)).sum())
        if wrong > allowed_share * actual.numel():
            raise WrongResultError(f"{wrong} of {actual.numel()} values of {name} are wrong")

    tokens, quantizer = case.tokens, case.quantizer
    sizes = {Quantizer.GROUP_FP8: case.group_size, Quantizer.NVFP4: 16, Quantizer.MXFP8: 32}
    blocks = normed.view(tokens, -1, sizes.get(quantizer or Quantizer.NONE, case.hidden))
    amax = blocks.abs().amax(-1, keepdim=True)
    if quantizer == Quantizer.STATIC_FP8:
        codes = _codes(blocks * (1 / torch.as_tensor(scale)), _E4M3)
    elif quantizer == Quantizer.ROW_FP8:
        steps = (amax / 448).clamp(min=1 / (512 * 448))
        codes = _codes(blocks / steps, _E4M3)
        require_same("scale_out", outputs["scale_out"], steps)
    else:
        if quantizer == Quantizer.NVFP4:
            scale = torch.as_tensor(scale)
            scales = _codes(scale * (amax / 6), _E4M3)
            nibbles = _codes(blocks * (scale / torch.tensor(_E4M3)[scales.long()]), _E2M1)
            codes = nibbles[..., 0::2] + 16 * nibbles[..., 1::2]
        else:
            exponents = (amax.double() / 448).log2().ceil()
            scales = (exponents + 127).to(torch.uint8)
            codes = _codes((blocks / 2**exponents).float(), _E4M3)
        columns = blocks.shape[1]
        if quantizer == Quantizer.GROUP_FP8:
            words = outputs["scale_out"].clone(memory_format=torch.contiguous_format)
            stored, padding = words.view(torch.uint8), 0
        else:
            stored, padding = _untiled(outputs["scale_out"], tokens, columns, case.layout), POISON
        expected = torch.full_like(stored, padding)
        expected[:tokens, :columns] = scales[..., 0]
        require_same("scale_out", stored, expected)
    require_same("quant_out", outputs["quant_out"].view(torch.uint8), codes)
