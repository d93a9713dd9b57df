"""Experts of random bytes in every weight format, and a layer's answer for them in FP64.

Nothing here uses the project's quantisers or tables.
"""

import dataclasses
import math

import torch
from layer_support import BF16, FP8, Model, through_fp8

import ep_backends as ep

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()
GROUPS = {"mxfp4": 32, "int4": 32, "int4_128": 128, "nvfp4": 16}


def random_pack(kind, experts, hidden, inner, *, gated=True, bias=False, gate_run=None, seed=0):
    """Every code occurs, and neighbouring scales differ. `kind` is a format, or "int4_128"."""
    generator, format = torch.Generator().manual_seed(seed), kind.removesuffix("_128")

    def normal(*shape):
        return torch.randn(experts, *shape, generator=generator)

    def around(middle, *shape):
        return middle * 2 ** (2 * torch.rand(experts, *shape, generator=generator) - 1)

    def matrix(rows, depth, *projections):
        size = depth**-0.5
        if kind == "bf16":
            return {"": (normal(rows, depth) * size).to(BF16)}
        if kind not in GROUPS:
            blocks = rows // 128, depth // 128
            shape = {"block_fp8": blocks, "channel_fp8": (rows,), "tensor_fp8": projections}[kind]
            return {"": (normal(rows, depth) * 32).to(FP8), "_scale": around(size / 32, *shape)}
        groups = rows, depth // GROUPS[kind]
        codes = torch.randint(256, (experts, rows, depth // 2), generator=generator).byte()
        if format == "mxfp4":
            return {"": codes, "_scale": (around(size / 3, *groups).log2().round() + 127).byte()}
        if format == "int4":
            return {"": codes, "_scale": around(size / 5, *groups).to(BF16)}
        global_scale = around(size / 300, *projections)
        return {"": codes, "_scale": around(100, *groups).to(FP8), "_global_scale": global_scale}

    tensors = {}
    first = (2 * inner, hidden, 2) if gated else (inner, hidden)
    for name, shape in ("w13", first), ("w2", (hidden, inner)):
        tensors |= {name + suffix: it for suffix, it in matrix(*shape).items()}
        if bias:
            tensors[f"{name}_bias"] = (normal(shape[0]) / 2).to(BF16)
    return ep.MoEWeightPack(**tensors, format=format, gate_run=gate_run)


def _is_up(pack, rows):
    return torch.arange(rows) // (pack.gate_run or rows // 2) % 2 == 1


def stored_matrix(pack, name, expert):
    """What the bytes of one expert's "w13" or "w2" stand for."""
    parts = (getattr(pack, name + it) for it in ("", "_scale", "_global_scale"))
    values, scale, global_scale = (None if it is None else it[expert].double() for it in parts)
    if scale is None:
        return values
    if pack.format in ("mxfp4", "int4", "nvfp4"):
        nibbles = torch.stack([values % 16, values // 16], dim=2).flatten(1).long()
        values = nibbles.double() - 8 if pack.format == "int4" else E2M1[nibbles]
    if pack.format == "channel_fp8":
        return values * scale[:, None]
    if pack.format == "tensor_fp8":
        global_scale = scale
    else:
        scale = 2 ** (scale - 127) if pack.format == "mxfp4" else scale
        for dim in 0, 1:
            scale = scale.repeat_interleave(values.shape[dim] // scale.shape[dim], dim)
        values = values * scale
    if global_scale is not None and global_scale.dim():
        global_scale = global_scale[_is_up(pack, len(values)).long(), None]
    return values if global_scale is None else values * global_scale


@dataclasses.dataclass
class PackedModel(Model):
    """A `Model` in any format, with any activation and a shared expert."""

    shared: ep.MoEWeightPack | None = None

    @property
    def is_fp8(self):
        return any(it is not None and self._takes_fp8(it) for it in (self.whole, self.shared))

    def create(self, context, *arguments, **options):
        if self.shared is not None:
            options.setdefault("shared_expert", self.shared.to(context.device, copy=True))
        return super().create(context, *arguments, **options)

    def reference(self, batch, shared_weights=None):
        x, ids, weights = batch.to("cpu")
        total = torch.zeros(x.shape, dtype=torch.float64)
        for expert in set(ids.flatten().tolist()) & set(range(self.experts)):
            token, pick = (ids == expert).nonzero(as_tuple=True)
            rows = self.apply_expert(self.whole, expert, x[token])
            total.index_add_(0, token, rows * weights[token, pick, None])
        if self.shared is not None:
            factor = 1 if shared_weights is None else shared_weights.cpu().view(-1, 1)
            total += self.apply_expert(self.shared, 0, x) * factor
        return total

    def _takes_fp8(self, pack):
        is_asked = self.dispatch_format is not None or self.whole.format == "block_fp8"
        is_able = pack.format in ("mxfp4", "channel_fp8", "tensor_fp8")
        return pack.format == "block_fp8" or (is_able and is_asked)

    def apply_expert(self, pack, expert, x):
        def linear(name, rows):
            rows = through_fp8(rows) if self._takes_fp8(pack) else rows.double()
            bias = getattr(pack, f"{name}_bias")
            return rows @ stored_matrix(pack, name, expert).T + (
                0 if bias is None else bias[expert]
            )

        both = linear("w13", x)
        if self._takes_fp8(pack):  # Or more of the inner values round to another FP8 value.
            both = both.to(BF16).double()
        return linear("w2", self._activate(both, _is_up(pack, both.shape[1])))

    def _activate(self, both, is_up):
        kind, gate, up = self.options.get("activation"), both[:, ~is_up], both[:, is_up]
        alpha = self.options.get("activation_alpha", 1)
        beta = self.options.get("activation_beta", 0)
        if kind == "relu2":
            return both.clamp(min=0) ** 2
        if kind == "geglu":
            return gate / 2 * (1 + ((2 / math.pi) ** 0.5 * (gate + 0.044715 * gate**3)).tanh()) * up
        if kind == "situ":
            return alpha * (gate / alpha).tanh() / (1 + (-gate).exp()) * beta * (up / beta).tanh()
        clamp = self.options.get("activation_clamp", math.inf)
        gate, up = gate.clamp(max=clamp), up.clamp(-clamp, clamp)
        return gate / (1 + (-alpha * gate).exp()) * (up + beta)
