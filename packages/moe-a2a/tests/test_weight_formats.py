"""The bytes of each weight format, its quantiser, and the packs that it refuses."""

import pytest
import torch

from moe_a2a.experts import (
    Activation,
    ExpertSpec,
    MoEWeightPack,
    dequantize_experts,
    quantize_experts,
)

BF16, E4M3, U8 = torch.bfloat16, torch.float8_e4m3fn, torch.uint8
# Format, group size, and the relative error of normally distributed weights.
ERRORS = [
    ("bf16", None, 0),
    ("block_fp8", None, 0.028),
    ("channel_fp8", None, 0.028),
    ("tensor_fp8", None, 0.028),
    ("mxfp4", None, 0.12),
    ("int4", 32, 0.1),
    ("int4", 128, 0.12),
    ("nvfp4", None, 0.1),
]


def random_pack(projections=2, hidden=256, inner=128):
    generator = torch.Generator().manual_seed(0)
    w13 = torch.randn(2, projections * inner, hidden, generator=generator)
    w13[:, inner:] *= 1e-5  # Up is lost if it shares a scale with the gate.
    return MoEWeightPack(w13.to(BF16), torch.randn(2, hidden, inner, generator=generator).to(BF16))


def packed(format, first_bytes, scales, dtype, **others):
    """One expert of 32 × 32, whose rows all start with `first_bytes`."""
    row = torch.tensor([*first_bytes, *[0] * (16 - len(first_bytes))], dtype=U8)
    scale = torch.tensor(scales).to(dtype)
    tensors = [it.repeat(1, rows, 1) for it in (row, scale) for rows in (64, 32)]
    return MoEWeightPack(*tensors, format=format, **others)


def test_the_bytes_mean_what_checkpoints_mean():
    int4 = packed("int4", (0xFBA98710).to_bytes(4, "little"), [0.5], BF16)
    assert dequantize_experts(int4).w2[0, 3, :8].tolist() == [-4, -3.5, -0.5, 0, 0.5, 1, 1.5, 3.5]

    mxfp4 = packed("mxfp4", [0xF1, 0x32, 0x54, 0x76], [129], U8)
    assert dequantize_experts(mxfp4).w2[0, 3, :8].tolist() == [2, -24, 4, 6, 8, 12, 16, 24]

    by_projection = {
        "w13_global_scale": torch.tensor([[2.0, 10.0]]),
        "w2_global_scale": torch.tensor([0.25]),
    }
    nvfp4 = dequantize_experts(packed("nvfp4", [0xF1] * 9, [1.5, 4], E4M3, **by_projection))
    assert nvfp4.w13[0, 31, [0, 1, 16, 17]].tolist() == [1.5, -18, 4, -48]
    assert nvfp4.w13[0, 32, :2].tolist() == [7.5, -90]
    assert nvfp4.w2[0, 31, :2].tolist() == [0.1875, -2.25]


def test_every_fp8_code_has_its_value():
    codes = torch.arange(256, dtype=U8).view(E4M3).view(1, 16, 16)
    pack = MoEWeightPack(codes, codes, torch.ones(1), torch.ones(1), format="tensor_fp8")
    found = dequantize_experts(pack, torch.float32).w2
    assert torch.equal(found.nan_to_num(1000), codes.float().nan_to_num(1000))


@pytest.mark.parametrize("projections", [1, 2])
@pytest.mark.parametrize(("format", "group_size", "most_error"), ERRORS)
def test_quantised_weights_are_as_near_as_their_format_allows(
    device, format, group_size, most_error, projections
):
    given = random_pack(projections)._replace(w2_bias=torch.ones(2, 256, dtype=BF16)).to(device)
    given.w2[1] = 0
    pack = quantize_experts(given, format, group_size=group_size)
    assert all(it.is_contiguous() for it in pack.tensors().values())
    found = dequantize_experts(pack, torch.float32)
    for got, wanted in zip(
        (*found.w13.chunk(projections, 1), found.w2),
        (*given.w13.chunk(projections, 1), given.w2),
        strict=True,
    ):
        assert (got - wanted).norm() <= most_error * wanted.float().norm()
    assert not found.w2[1].any()
    assert torch.equal(found.w2_bias, given.w2_bias)


def test_the_callers_defaults_do_not_reach_the_quantiser():
    given = random_pack()
    for format, group_size, _ in ERRORS:
        wanted = quantize_experts(given, format, group_size=group_size)
        with torch.device("meta"), torch.autocast("cpu", torch.float16):
            found = quantize_experts(given, format, group_size=group_size)
            weights = dequantize_experts(found)
        assert torch.equal(weights.w13, dequantize_experts(wanted).w13)


def misfits():
    plain = random_pack()
    mxfp4, int4, nvfp4, by_channel = (
        quantize_experts(plain, it) for it in ("mxfp4", "int4", "nvfp4", "channel_fp8")
    )
    yield "unless the pack names its format", mxfp4._replace(format=None)
    yield "format must be one of", mxfp4._replace(format="fp4")
    yield "int4 weights must be torch.uint8", int4._replace(w2=int4.w2.view(torch.int32))
    yield (
        r"w13_scale must be torch.uint8 \[2, 256, 8\]",
        nvfp4._replace(format="mxfp4", w13_global_scale=None, w2_global_scale=None),
    )
    yield "mxfp4 weights take no w13_global_scale", nvfp4._replace(format="mxfp4")
    yield "w2_global_scale must be a torch.float32 tensor", nvfp4._replace(w2_global_scale=None)
    yield r"w13_global_scale must be .* \[2, 2\]", nvfp4._replace(w13_global_scale=torch.ones(2))
    yield "each 32 or 128 values", int4._replace(w2_scale=int4.w2_scale[..., :2])
    yield "w13_scale must be torch.bfloat16", int4._replace(w13_scale=int4.w13_scale.half())
    yield "Other scales need a format", by_channel._replace(format=None)
    yield "divide by 32", mxfp4._replace(w2=mxfp4.w2[..., :8])
    yield r"w13_bias must be torch.bfloat16 \[2, 256\]", plain._replace(w13_bias=torch.ones(2, 256))
    yield r"w13 must be .* \[2, 256, 256\] for bf16 experts with swiglu", random_pack(1)
    yield "in runs of 48", plain._replace(gate_run=48)


def test_a_pack_that_does_not_fit_its_format_is_refused():
    for message, pack in misfits():
        with pytest.raises((ValueError, TypeError), match=message):
            ExpertSpec.of(pack, 256, Activation()).check(pack, 2)


def test_a_later_pack_must_be_of_the_same_kind():
    plain = random_pack()
    int4 = quantize_experts(plain, "int4")
    spec = ExpertSpec.of(int4, 256, Activation())
    for message, pack in (
        ("in groups of 32, as .* not mxfp4", quantize_experts(plain, "mxfp4")),
        ("not int4 in groups of 128", quantize_experts(plain, "int4", group_size=128)),
        ("created without a w2_bias", int4._replace(w2_bias=torch.ones(2, 256, dtype=BF16))),
        ("gate_run must be None", int4._replace(gate_run=8)),
    ):
        with pytest.raises(ValueError, match=message):
            spec.check(pack, 2)


def test_the_quantiser_refuses_what_it_cannot_do():
    plain = random_pack()
    for message, pack, format, group_size in (
        ("only bf16 weights", quantize_experts(plain, "block_fp8"), "int4", None),
        ("no groups of 64", plain, "int4", 64),
        ("no groups of 128", plain, "mxfp4", 128),
        ("divide by 128", random_pack(inner=64), "int4", 128),
        ("gate rows first", plain._replace(gate_run=8), "nvfp4", None),
    ):
        with pytest.raises(ValueError, match=message):
            quantize_experts(pack, format, group_size=group_size)


def test_an_activation_refuses_numbers_that_it_would_ignore():
    for message, arguments in (
        ("activation must be one of", ("gelu",)),
        ("takes no activation_clamp", ("geglu", 7)),
        ("takes no activation_alpha", ("relu2", None, 2)),
        ("takes no activation_clamp", ("situ", 7, 4, 25)),
        ("situ needs a positive", ("situ",)),
    ):
        with pytest.raises(ValueError, match=message):
            Activation.of(*arguments)


def test_unpacking_a_pack_never_drops_a_tensor():
    pack = random_pack()
    assert MoEWeightPack(*pack).tensors().keys() == {"w13", "w2"}
    with pytest.raises(TypeError, match="leave out this pack's w2_bias"):
        MoEWeightPack(*pack._replace(w2_bias=torch.ones(2, 256, dtype=BF16)))
