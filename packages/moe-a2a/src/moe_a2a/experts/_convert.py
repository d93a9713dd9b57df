"""Between unquantised experts and each format. One expert at a time, so scratch stays small."""

from __future__ import annotations

import torch
from torch import Tensor

from ._activation import Activation
from ._formats import format_named
from ._pack import MoEWeightPack
from ._spec import ExpertSpec, require_sizes


def quantize_experts(
    pack: MoEWeightPack, format: str, *, group_size: int | None = None
) -> MoEWeightPack:
    """BF16 experts in `format`, on the same device. Each weight rounds to its nearest value.

    Biases are copied. Experts with no gate are known by the shape of `w13`.

    Args:
        format: "block_fp8", "channel_fp8", "tensor_fp8", "mxfp4", "int4", "nvfp4" or "bf16".
        group_size: For "int4", 32 (the default) or 128.
    """
    spec, given = _read(pack)
    if spec.format.name != "bf16":
        raise ValueError(f"only bf16 weights can be quantised, and these are {spec.format}")
    if spec.gate_run is not None:
        raise ValueError("only weights with all gate rows first can be quantised")
    target = format_named(format, group_size)
    require_sizes(str(target), target.group, spec.hidden, spec.intermediate)
    tensors = {
        name: pack.w2.new_empty(len(pack.w2), *shape, dtype=dtype)
        for name, (dtype, shape) in spec._replace(format=target).shapes().items()
        if not name.endswith("_bias")
    }
    for name, projections in ("w13", spec.projections), ("w2", 1):
        parts = [it for key, it in tensors.items() if key.startswith(name)]
        for expert, matrix in enumerate(given[name]):
            weights = matrix.float().contiguous().view(projections, -1, matrix.shape[1])
            for part, values in zip(parts, target.quantize(weights), strict=True):
                part[expert] = values.reshape(part.shape[1:])
    return pack._replace(format=target.name, **tensors, **_biases(given))


def dequantize_experts(pack: MoEWeightPack, dtype: torch.dtype = torch.bfloat16) -> MoEWeightPack:
    """The weights that `pack` stands for, in `dtype`, on the same device. Biases are copied."""
    spec, given = _read(pack)
    w13, w2 = (
        pack.w2.new_empty(len(pack.w2), rows, depth, dtype=dtype)
        for rows, depth in ((pack.w13.shape[1], spec.hidden), (spec.hidden, spec.intermediate))
    )
    for weights, matrices in zip((w13, w2), spec.matrices(given), strict=True):
        for expert in range(len(weights)):
            weights[expert] = matrices.dequantize(expert)
    return MoEWeightPack(w13, w2, gate_run=pack.gate_run)._replace(**_biases(given))


def _read(pack: MoEWeightPack) -> tuple[ExpertSpec, dict[str, Tensor]]:
    """With no layer to say so, the shapes tell the hidden size and whether there is a gate."""
    w13, w2 = (list(getattr(getattr(pack, name, None), "shape", ())) for name in ("w13", "w2"))
    spec = ExpertSpec.of(pack, w2[1] if len(w2) > 1 else 0, Activation())
    if w13[1:2] == [spec.intermediate]:
        spec = spec._replace(activation=Activation("relu2"))
    return spec, spec.check(pack, w2[0])


def _biases(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: it.clone() for name, it in tensors.items() if name.endswith("_bias")}
