"""A block's shared expert joins its `MoELayer`, where it is a plain term of the block's sum.

The block keeps its own code. While that runs fused, the shared expert's module gives zeros, and the
routed experts' module gives both terms. Called at any other time, each gives its own.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from moe_a2a.experts import Activation, MoEWeightPack

from ._probe import as_field, format_of, grid_of_values, is_activation
from ._quantized import SUFFIXES, encodings_of

_NAMES = ("shared_experts", "shared_expert")
_GATE = "shared_expert_gate"


def _with_modules(module: Any, modules: Mapping[str, Any]) -> Any:
    twin = copy.copy(module)
    vars(twin)["_modules"] = {**module._modules, **modules}
    return twin


def _is_bare_linear(module: Any) -> bool:
    if not isinstance(module, nn.Linear) or module.bias is not None:
        return False
    return bool(encodings_of(module)) or (
        type(module) is nn.Linear and "forward" not in vars(module)
    )


class SharedTerm:
    """The module `name` of `block`. With `is_gated`, a sigmoid weighs it for each token."""

    def __init__(self, block: Any, name: str, projections: list[str], is_gated: bool) -> None:
        self._block, self._name, self._is_gated = block, name, is_gated
        self._module = getattr(block, name)
        #: The first GEMM's, and last the second's.
        self._linears = {it: getattr(self._module, it) for it in projections}
        self.is_in_layer = self._is_running_fused = False

    @classmethod
    def of(cls, block: Any, hidden_size: int, dtype: torch.dtype) -> SharedTerm | None:
        """Proved by running `block` with stand-ins for both kinds of expert."""
        name = next((it for it in _NAMES if it in block._modules), None)
        if name is None or "experts" not in block._modules:
            return None
        module, device = block._modules[name], block.experts.down_proj.device
        projections = ["gate_proj"] * block.experts.has_gate + ["up_proj", "down_proj"]
        if module is None or any("forward" in vars(it) for it in (block, module)):
            return None
        if not all(_is_bare_linear(getattr(module, it, None)) for it in projections):
            return None
        values = torch.randn(3, 5, hidden_size, generator=torch.Generator(), device="cpu")
        x, routed, shared = values.to(device, dtype)

        def giving(output: Tensor) -> Any:
            def stand_in(rows: Tensor, *_: object, **__: object) -> Tensor:
                if not torch.equal(rows.reshape(x.shape), x):
                    raise ValueError("its input is not the block's")
                return output.clone().view_as(rows)

            return stand_in

        twin = _with_modules(block, {"experts": giving(routed), name: giving(shared)})
        ids = torch.zeros(1, len(x), dtype=torch.int64, device=device)
        needs_ids = "input_ids" in inspect.signature(block.forward).parameters
        try:
            with torch.no_grad():
                found = twin.forward(x[None].clone(), **{"input_ids": ids} if needs_ids else {})
                weights = getattr(block, _GATE)(x).sigmoid() if _GATE in block._modules else 1
            found = (found[0] if isinstance(found, tuple) else found).reshape(x.shape)
        except Exception:  # It does more than add the two.
            return None
        if not torch.equal(found, routed + weights * shared):
            return None
        return cls(block, name, projections, is_gated=_GATE in block._modules)

    def parameters(self) -> list[tuple[str, Tensor | None]]:
        return [item for it in self._linears.values() for item in it._parameters.items()]

    def pack(self, activation: Activation) -> MoEWeightPack | None:
        """None unless it has `activation`. Gate and up become views of one tensor."""
        *first, second = linears = list(self._linears.values())
        gate, up = grid_of_values(second.in_features)
        stand_ins = {"gate_proj": lambda _: gate.float(), "up_proj": lambda _: up.float()}
        twin = _with_modules(self._module, stand_ins | {"down_proj": lambda rows: rows})
        encodings = [encodings_of(it).get("weight") for it in linears]
        try:
            format = format_of(encodings)
            if not is_activation(type(twin).forward(twin, up.float()), activation, gate, up):
                return None
        except Exception:  # It has mixed formats, or does more than an expert.
            return None
        if len({(it.weight.dtype, it.weight.shape) for it in first}) > 1:
            return None
        if not all(map(_is_bare_linear, linears)):
            return None
        tensors: dict[str, Any] = {}
        for field, group in (("w13", first), ("w2", [second])):
            for suffix in (it for it in SUFFIXES if hasattr(group[0], "weight" + it)):
                parts = [it.get_parameter("weight" + suffix) for it in group]
                joined = torch.cat([it.detach() for it in parts])
                for parameter, part in zip(parts, joined.chunk(len(parts)), strict=True):
                    parameter.data = part
                tensors |= as_field(field, suffix, joined[None], format)
        return MoEWeightPack(**tensors, format=format)

    def take_over(self) -> None:
        def run_block(block: Any, *args: Any, **kwargs: Any) -> Any:
            self._is_running_fused = self._can_fuse()
            try:
                return type(block).forward(block, *args, **kwargs)
            finally:
                self._is_running_fused = False

        def run_module(module: Any, rows: Tensor) -> Any:
            if self._is_running_fused:
                return rows.new_zeros(()).expand_as(rows)
            return type(module).forward(module, rows)

        self._block.forward = MethodType(run_block, self._block)
        self._module.forward = MethodType(run_module, self._module)

    def weights_for(self, rows: Tensor) -> Tensor | None:
        """The term's weight for each token, if the routed experts' call is to add it."""
        if not self._is_running_fused:
            return None
        if self._is_gated:
            return getattr(self._block, _GATE)(rows).sigmoid().flatten().float()  # type: ignore[no-any-return]
        return rows.new_ones(len(rows), dtype=torch.float32)

    def _can_fuse(self) -> bool:
        """Not while autograd, a hook or an adapter must see the term by itself."""
        module, linears = self._module, self._linears
        watched = self._block.experts, module, *linears.values()
        return (
            self.is_in_layer
            and not torch.is_grad_enabled()
            and getattr(self._block, self._name) is module
            and all(getattr(module, name) is it for name, it in linears.items())
            and not any(it._forward_hooks or it._forward_pre_hooks for it in watched)
        )
