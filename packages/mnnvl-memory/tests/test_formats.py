import ctypes
import math
from pathlib import Path

import pytest
import torch

from mnnvl_memory import formats
from mnnvl_memory.formats import ScaleLayout
from mnnvl_memory.kernels import KernelLibrary, LoadedKernels


class ProbeArgs(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("input", "values", "scales")),
        *((name, ctypes.c_int) for name in ("format", "layout", "columns")),
        ("scale", ctypes.c_float),
    )


PROBE = KernelLibrary(
    "formats_probe", [Path(__file__).with_name("formats_probe.cu")], mirrors={"Args": ProbeArgs}
)
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
E4M3 = [code / 512 if code < 8 else (8 + code % 8) * 2.0 ** (code // 8 - 10) for code in range(127)]
GLOBAL_SCALE = 1.7

# By name: the probe's number, the block size, the quantiser and the dequantiser.
BLOCK_FORMATS = {
    "block_fp8": (1, 128, formats.quantize_block_fp8, formats.dequantize_block_fp8),
    "mxfp8": (2, 32, formats.quantize_mxfp8, formats.dequantize_mxfp8),
    "mxfp4": (3, 32, formats.quantize_mxfp4, formats.dequantize_mxfp4),
    "nvfp4": (
        4,
        16,
        lambda x: formats.quantize_nvfp4(x, GLOBAL_SCALE),
        lambda values, scales: formats.dequantize_nvfp4(values, scales, GLOBAL_SCALE),
    ),
}


def nearest(value, grid):
    size = min(abs(value), grid[-1])
    code = min(range(len(grid)), key=lambda code: (abs(grid[code] - size), code % 2))
    return math.copysign(grid[code], value)


def around_ties(grid):
    points = torch.tensor([*grid, 1e30, math.inf])
    ties = torch.cat([points, (points[1:] + points[:-1]) / 2])
    near = torch.cat([ties, ties.nextafter(ties * 0 - 1), ties.nextafter(ties + 1)])
    near = near[~near.isnan()]
    return torch.cat([near, -near])


def raw(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


def test_e2m1_rounds_to_nearest_even_and_saturates():
    x = around_ties(E2M1)
    assert formats.from_e2m1(formats.to_e2m1(x)).tolist() == [nearest(v, E2M1) for v in x.tolist()]
    assert formats.to_e2m1(torch.tensor([0.5, -6.0, math.nan, -0.1])).tolist() == [0xF1, 0x87]


def test_e4m3_rounds_to_nearest_even_and_saturates():
    x = around_ties(E4M3)
    assert formats.to_e4m3(x).float().tolist() == [nearest(v, E4M3) for v in x.tolist()]
    assert raw(formats.to_e4m3(torch.tensor([math.nan, -math.nan]))).tolist() == [0x7F, 0x7F]


def test_e8m0_rounds_up():
    x = torch.tensor([0, 2.0**-127, 1.5 * 2.0**-127, 1, 1 + 2.0**-23, 3e38, math.inf, math.nan])
    assert formats.to_e8m0(x).tolist() == [0, 0, 1, 127, 128, 254, 254, 255]
    powers = formats.from_e8m0(torch.arange(256, dtype=torch.uint8))
    assert powers[:255].tolist() == [2.0 ** (byte - 127) for byte in range(255)]
    assert powers[255].isnan()


def test_per_tensor_fp8():
    values = formats.quantize_fp8(torch.tensor([1.0, -3.3, 1000.0]), 0.5)
    assert formats.dequantize_fp8(values, torch.tensor([0.5])).tolist() == [1, -3.25, 224]


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_block_formats_follow_their_definition(name):
    _, size, quantize, dequantize = BLOCK_FORMATS[name]
    x = torch.randn(6, size, generator=torch.Generator().manual_seed(0))
    x *= torch.logspace(-1, 2, 6)[:, None]
    grid = E4M3 if "fp8" in name else E2M1
    expected = []
    for block in x.tolist():
        step = max(map(abs, block)) / grid[-1]
        if name == "nvfp4":
            step = nearest(GLOBAL_SCALE * step, E4M3) / GLOBAL_SCALE
        elif name != "block_fp8":
            step = 2.0 ** math.ceil(math.log2(step))
        expected += [nearest(value / step, grid) * step for value in block]
    restored = dequantize(*quantize(x.view(2, -1)))
    torch.testing.assert_close(restored, torch.tensor(expected).view(2, -1), rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_nan_and_zero_stay_in_their_blocks(name):
    _, size, quantize, dequantize = BLOCK_FORMATS[name]
    x = torch.ones(3, size)
    x[0, 3], x[1] = math.nan, -0.0
    values, scales = quantize(x.view(1, -1))
    restored = dequantize(values, scales).view(3, size)
    assert restored[0].isnan().all()
    assert not raw(values).view(3, -1)[1].any()
    assert torch.equal(restored[2], dequantize(*quantize(x[2])))


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_block_formats_take_no_rows_but_not_part_of_a_block(name):
    _, size, quantize, dequantize = BLOCK_FORMATS[name]
    assert dequantize(*quantize(torch.ones(0, size))).shape == (0, size)
    with pytest.raises(ValueError, match=f"multiple of {size}"):
        quantize(torch.ones(2, size + 8))


@pytest.mark.parametrize(
    ("layout", "count", "offset"),
    [
        (ScaleLayout.SWIZZLED_128x4, 256 * 8, 1024 + 512 + 5 * 16 + 4 + 1),
        (ScaleLayout.SWIZZLED_8x4, 176 * 8, 20 * 64 + 32 + 5 * 4 + 1),
        (ScaleLayout.LINEAR, 170 * 6, 165 * 6 + 5),
    ],
)
def test_scale_layouts(layout, count, offset):
    assert formats.scale_count(170, 6, layout) == count
    assert formats.scale_offsets(170, 6, layout)[165, 5] == offset
    scales = torch.randint(1, 256, (170, 6), dtype=torch.uint8)
    buffer = torch.zeros(count, dtype=torch.uint8)
    formats.write_scales(scales, buffer, layout)
    assert buffer.count_nonzero() == scales.numel()
    assert torch.equal(formats.read_scales(buffer, 170, 6, layout), scales)


def hard_rows(dtype):
    """Every 16-bit pattern in order and shuffled, then plain numbers of many sizes."""
    generator = torch.Generator().manual_seed(1)
    patterns = torch.arange(-(2**15), 2**15).short()
    patterns = patterns.view(torch.bfloat16 if dtype == torch.float32 else dtype).to(dtype)
    plain = torch.randn(256, 256, generator=generator) * torch.logspace(-6, 4, 256)[:, None]
    shuffled = patterns[torch.randperm(2**16, generator=generator)]
    return torch.cat([patterns, shuffled, plain.flatten().to(dtype)]).view(-1, 384)


def run_probe(x, number, layout, values_like, scale_bytes=1):
    values = torch.zeros_like(raw(values_like), device="cuda")
    scales = torch.zeros(scale_bytes, dtype=torch.uint8, device="cuda")
    x = x.cuda()
    addresses = (it.data_ptr() for it in (x, values, scales))
    args = ProbeArgs(*addresses, number, layout, x.shape[1], GLOBAL_SCALE)
    kernel = str(x.dtype).removeprefix("torch.")
    LoadedKernels(PROBE, x.device).bind(kernel, args, x.nbytes // 16 // 32, 32)()
    return values.cpu(), scales.cpu()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_kernels_and_torch_quantise_blocks_to_equal_bits(name, dtype):
    number, _, quantize, _ = BLOCK_FORMATS[name]
    x = hard_rows(dtype)
    values, scales = quantize(x)
    assert all(map(torch.equal, map(raw, quantize(x.cuda())), map(raw, (values, scales))))
    for layout in [ScaleLayout.LINEAR] if name == "block_fp8" else ScaleLayout:
        size = formats.scale_count(*scales.shape, layout) * scales.itemsize
        got_values, got_scales = run_probe(x, number, layout, values, size)
        assert torch.equal(got_values, raw(values))
        assert torch.equal(formats.read_scales(got_scales, *raw(scales).shape, layout), raw(scales))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_kernels_and_torch_convert_e4m3_alike(dtype):
    x = hard_rows(dtype)
    expected = formats.quantize_fp8(x, GLOBAL_SCALE)
    assert torch.equal(run_probe(x, 0, ScaleLayout.LINEAR, expected)[0], raw(expected))
    restored = run_probe(x, 5, ScaleLayout.LINEAR, x)[0].view(dtype)
    expected = formats.to_e4m3(x).to(dtype)
    torch.testing.assert_close(restored, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "hidden", "value_bytes", "scale_bytes", "error"),
    [
        ("bf16", 7, 14, 0, 2**-8),
        ("fp16", 7, 14, 0, 2**-11),
        ("fp8", 7, 7, 0, 2**-4),
        ("block_fp8", 130, 130, 8, 2**-4),
        ("block_fp8_pow2", 130, 130, 8, 2**-4),
        ("ue8m0", 520, 520, 8, 2**-4),
        ("mxfp8", 64, 64, 2, 2**-4),
        ("mxfp4", 64, 32, 2, 2**-2),
        ("nvfp4", 64, 32, 4, 2**-2),
    ],
)
def test_a_row_takes_the_bytes_that_the_table_says_and_comes_back(
    name, hidden, value_bytes, scale_bytes, error
):
    row = formats.ROW_FORMATS[name]
    x = torch.randn(3, hidden, generator=torch.Generator().manual_seed(0))
    values, scales = row.quantize(x, GLOBAL_SCALE)
    assert (values.dtype, scales.dtype) == (row.values_dtype, row.scales_dtype)
    assert (values[0].nbytes, scales[0].nbytes) == (value_bytes, scale_bytes)
    assert (row.value_bytes(hidden), row.row_bytes(hidden)) == (
        value_bytes,
        value_bytes + scale_bytes,
    )
    back = row.dequantize(values.view(torch.uint8), scales.view(torch.uint8), GLOBAL_SCALE)
    assert (back - x).abs().max() <= error * x.abs().max()
