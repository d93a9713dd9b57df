"""Writes small models in the publishers' quantised layouts, and gives the weights that they mean.

Nothing here comes from the package. Neighbouring scales differ, so that a misplaced one shows.
"""

import copy
import json
import re
from functools import partial

import torch
from hf_models import safetensors

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
PROJECTIONS = r"(_proj|\.w[123]|put_linear)\.weight$|experts\.(gate_up|down)_proj$"
EXPERTS = r"\.experts\."


def grid_over(weight, block, largest):
    """Random scales, under which no value is much above `largest`."""
    counts = [-(-size // it) for size, it in zip(weight.shape[-2:], block, strict=True)]
    return weight.abs().max() / largest * (0.5 + 1.5 * torch.rand(*weight.shape[:-2], *counts))


def spread(grid, weight, block):
    rows, columns = (torch.arange(n) // it for n, it in zip(weight.shape[-2:], block, strict=True))
    return grid.float()[..., rows[:, None], columns]


def nibbles(weight, steps, table):
    """The bytes of the nearest codes, and their values."""
    codes = ((weight / steps)[..., None] - table).abs().argmin(-1)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8), table[codes] * steps


def fp8(weight, block, scale="_scale", dtype=torch.float32, shape=None, **extras):
    block = [size if it is None else it for size, it in zip(weight.shape[-2:], block, strict=True)]
    grid = grid_over(weight, block, 200).to(dtype)
    values = (weight / spread(grid, weight, block)).clamp(-448, 448).to(FP8)
    stored = {"": values, scale: grid if shape is None else grid.reshape(shape)}
    return stored | {f".{k}": torch.rand(()) for k in extras}, values.float() * spread(
        grid, weight, block
    )


def mxfp4(weight):
    exponents = grid_over(weight, (1, 32), 8).log2().round()
    packed, values = nibbles(weight, spread(2**exponents, weight, (1, 32)), E2M1)
    return packed, (exponents + 127).to(torch.uint8), values


def gpt_oss(weight):
    packed, exponents, values = mxfp4(weight.mT)
    return {"_blocks": packed.unflatten(-1, (-1, 16)), "_scales": exponents}, values.mT


def deepseek_v4(weight, key):
    if not re.search(EXPERTS, key):
        return fp8(weight, (128, 128), ".scale", torch.float8_e8m0fnu)
    packed, exponents, values = mxfp4(weight)
    return {"": packed.view(torch.int8), ".scale": exponents.view(torch.float8_e8m0fnu)}, values


def packed_mxfp4(weight):
    packed, exponents, values = mxfp4(weight)
    return {"_packed": packed, "_scale": exponents}, values


def int4(weight, group=32):
    grid = grid_over(weight, (1, group), 10).bfloat16()
    packed, values = nibbles(weight, spread(grid, weight, (1, group)), torch.arange(-8.0, 8))
    shape = torch.tensor(weight.shape)
    return {"_packed": packed.view(torch.int32), "_scale": grid, "_shape": shape}, values


def nvfp4(weight, divides=False):
    divisor = 1000 + 1000 * torch.rand(1)
    overall = 1 / divisor
    grid = (grid_over(weight, (1, 16), 8) * divisor).to(FP8)
    packed, values = nibbles(weight, spread(grid, weight, (1, 16)) * overall, E2M1)
    if divides:
        extras = {"_global_scale": divisor, ".input_global_scale": torch.rand(1)}
        return {"_packed": packed, "_scale": grid, **extras}, values
    extras = {"_scale_2": overall[0], ".input_scale": torch.rand(())}
    return {"": packed, "_scale": grid, **extras}, values


def native(block):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}


def compressed(format, type, num_bits, strategy, **more):
    weights = {"type": type, "num_bits": num_bits, "strategy": strategy, "symmetric": True, **more}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", r"re:.*\.gate$"],
    }


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}


def block_fp8(size):
    return native([size, size]), partial(fp8, block=(size, size), scale="_scale_inv")


compressed_fp8 = partial(compressed, "float-quantized", "float", 8)
per_tensor = partial(fp8, block=(None, None), input_scale=True)
#: A `quantization_config`, and from a weight its tensors by ending and the values that they mean.
LAYOUTS = {
    "block FP8": block_fp8(128),
    "tensor FP8": (native(None) | {"activation_scheme": "static"}, partial(per_tensor, shape=())),
    "gpt-oss": ({"quant_method": "mxfp4"}, gpt_oss),
    "DeepSeek-V4": (native([128, 128]) | {"scale_fmt": "ue8m0"}, deepseek_v4),
    "CT block FP8": (
        compressed_fp8("block", block_structure=[128, 128]),
        partial(fp8, block=(128, 128), dtype=torch.bfloat16),
    ),
    "CT channel FP8": (compressed_fp8("channel"), partial(fp8, block=(1, None))),
    "CT tensor FP8": (compressed_fp8("tensor"), partial(fp8, block=(None, None), shape=1)),
    "CT INT4": (compressed("pack-quantized", "int", 4, "group", group_size=32), int4),
    "CT INT4 128": (
        compressed("pack-quantized", "int", 4, "group", group_size=128),
        partial(int4, group=128),
    ),
    "CT MXFP4": (
        compressed("mxfp4-pack-quantized", "float", 4, "group", group_size=32),
        packed_mxfp4,
    ),
    "CT NVFP4": (
        compressed("nvfp4-pack-quantized", "float", 4, "tensor_group", group_size=16),
        partial(nvfp4, divides=True),
    ),
    "ModelOpt NVFP4": (modelopt("NVFP4"), nvfp4),
    "ModelOpt tensor FP8": (modelopt("FP8"), partial(per_tensor, shape=())),
    "ModelOpt channel FP8": (
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
        partial(fp8, block=(1, None), shape=-1),
    ),
}


def tensors_in(folder):
    return {k: it.clone() for k, it in safetensors.load_file(folder / "model.safetensors").items()}


def assert_same_bytes(found, wanted):
    assert found.keys() == wanted.keys()
    for key, tensor in wanted.items():
        assert (found[key].dtype, found[key].shape) == (tensor.dtype, tensor.shape), key
        assert torch.equal(*(it.flatten().view(torch.uint8) for it in (found[key], tensor))), key


def write_tensors(folder, tensors):
    (folder / "model.safetensors").unlink()  # A model may have mapped it.
    contiguous = {key: it.contiguous() for key, it in tensors.items()}
    safetensors.save_file(contiguous, folder / "model.safetensors", {"format": "pt"})


def publish(model, folder, layout, which=PROJECTIONS, **options):
    """Save `model` with the weights `which` in `layout`. Returns the FP32 model that this means."""
    settings, quantize = layout
    model.save_pretrained(folder, **options)
    tensors = tensors_in(folder)
    meant = {key: it.float() if it.is_floating_point() else it for key, it in tensors.items()}
    for key in [it for it in tensors if re.search(which, it)]:
        arguments = [key] * (quantize is deepseek_v4)
        stored, meant[key] = quantize(tensors.pop(key).float(), *arguments)
        for ending, tensor in stored.items():
            tensors[key.removesuffix(".weight" * ending.startswith(".")) + ending] = tensor
    write_tensors(folder, meant)
    twin = copy.deepcopy(type(model).from_pretrained(folder, dtype=torch.float32))
    write_tensors(folder, tensors)
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return twin
