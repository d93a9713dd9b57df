"""A call of `allreduce_fusion`, checked and planned once for all calls of its signature.

A signature is all of a call but its tensors' addresses and contents, and the value of its scale.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mnnvl_memory.operators import inference_only
from mnnvl_memory.settings import choice, whole_number

from .._channels.base import Channel
from .._channels.kernel import KernelChannel, Recording
from .._round.epilogues import Epilogue, Norm, Quantization, Store
from .._round.plan import plan_all_reduce
from .._round.sources import Experts, Rows, Source
from .._workspace import AllReduceFusionWorkspace
from .checks import TensorChecks, batch_and_width, finite, required
from .patterns import (
    FINALIZE_PATTERNS,
    PATTERN_NAMES,
    AllReduceFusionPattern,
    last_output,
    quantizer_of,
    returns_norm_out,
    without_unused,
)
from .quantized import check_quantization, kernel_quantizes

#: The arguments that may be tensors, in the order in which a `Call` takes them.
TENSORS = (
    "input",
    "output",
    "residual_out",
    "norm_out",
    "quant_out",
    "scale_out",
    "residual_in",
    "rms_gamma",
    "scale_factor",
    "moe_reduction_scale_input",
    "moe_reduction_active_experts_token_input",
    "moe_reduction_token_input",
    "expanded_idx_to_permuted_idx",
    "expert_scale_factor",
    "shared_expert_output",
)
OUTPUTS = TENSORS[1:6]
_INDEX = {name: index for index, name in enumerate(TENSORS)}

# The argument behind each pointer of a kernel.
_ROWS = {"source.rows": "input"}
_REDUCTION = {
    "source.rows": "moe_reduction_active_experts_token_input",
    "source.weights": "moe_reduction_scale_input",
    "source.shared": "moe_reduction_token_input",
}
_FINALIZE = {
    "source.rows": "input",
    "source.indices": "expanded_idx_to_permuted_idx",
    "source.weights": "expert_scale_factor",
    "source.shared": "shared_expert_output",
}
_STORE = {"store.output": "output"}
_NORM = {
    "norm.residual": "residual_in",
    "norm.gamma": "rms_gamma",
    "norm.sum_out": "output",
    "norm.residual_out": "residual_out",
    "norm.norm_out": "norm_out",
    "norm.quant_out": "quant_out",
    "norm.scale_out": "scale_out",
    "norm.scale_tensor": "scale_factor",
}


class Call:
    """Raises unless `arguments`, by name, make a good call. It keeps none of their tensors."""

    def __init__(self, workspace: AllReduceFusionWorkspace, arguments: dict[str, Any]) -> None:
        pattern = arguments["pattern"]
        if pattern not in PATTERN_NAMES:
            raise ValueError(f"pattern must be one of AllReduceFusionPattern, not {pattern!r}")
        # FlashInfer has two implementations of one function.
        choice("moe_finalize_backend", arguments["moe_finalize_backend"], ("trtllm", "cake"))
        given, checks = without_unused(arguments), TensorChecks(workspace.device)
        self._launch_options = given["launch_with_pdl"], given["trigger_completion_at_end"]
        batch, hidden, pointers = self._check_source(checks, given)
        self._tokens, self._hidden, dtype = math.prod(batch), hidden, given["input"].dtype
        self._plan = plan_all_reduce(
            workspace._geometry, self._tokens, hidden, dtype, given["use_oneshot"]
        )
        pointers = {**pointers, **self._check_epilogue(checks, given, (*batch, hidden))}

        result, shape, kind = last_output(given)
        self._missing = None if given[result] is not None else (_INDEX[result], shape, kind)
        used = {name: _INDEX[name] for name in pointers.values() if isinstance(given[name], Tensor)}
        #: What the tensors' addresses must satisfy in a later call.
        self.placement = checks.placement(used)
        self._tracked = [index for name, index in used.items() if given[name].requires_grad]
        used[result] = _INDEX[result]
        self._pointers = {pointer: used[name] for pointer, name in pointers.items() if name in used}
        self._outputs = [used[name] for name in OUTPUTS if name in used]
        prefers_norm = "norm_out" in used and returns_norm_out(workspace._asked_backend, pattern)
        self._result = used["norm_out" if prefers_norm else result]
        self._is_scaled = given["scale_factor"] is not None
        self._recording: Recording | None = None

    def run(
        self, channel: Channel, tensors: list[Any], addresses: list[int], scale: float | None
    ) -> Tensor:
        """`tensors` and `addresses` are as in `TENSORS`; `scale` is a `scale_factor` number."""
        scale = scale if self._is_scaled else None
        if self._missing is not None:
            index, shape, dtype = self._missing
            tensors[index] = allocated = tensors[0].new_empty(shape, dtype=dtype)
            addresses[index] = allocated.data_ptr()
        if self._recording is not None and isinstance(channel, KernelChannel):
            channel.replay(self._recording, addresses, scale)
        else:
            self._run_unrecorded(channel, tensors, scale)
        result: Tensor = tensors[self._result]
        if not self._tracked:
            return result
        tracked = [tensors[index] for index in self._tracked]
        for index in self._outputs:
            if tensors[index] is not result:
                inference_only(tensors[index], *tracked)
        return inference_only(result, *tracked)

    def _run_unrecorded(
        self, channel: Channel, tensors: Sequence[Tensor], scale: float | None
    ) -> None:
        at = {pointer: tensors[index] for pointer, index in self._pointers.items()}
        source, epilogue = self._source(at), self._epilogue(at, scale)
        dtype = source.rows.dtype
        if not isinstance(epilogue, Norm) or kernel_quantizes(epilogue.quantization, dtype):
            channel.run(self._plan, source, epilogue, *self._launch_options)
            if isinstance(channel, KernelChannel):
                self._recording = channel.record(self._pointers)
            return
        shape, normed = (self._tokens, self._hidden), epilogue.norm_out
        normed = source.rows.new_empty(shape) if normed is None else normed
        unquantized = epilogue._replace(norm_out=normed, quantization=Quantization())
        channel.run(self._plan, source, unquantized, *self._launch_options)
        with torch.inference_mode():  # As a kernel does, it writes to any tensor.
            epilogue.quantization.apply(normed.view(shape))

    def _source(self, at: dict[str, Tensor]) -> Source:
        if self._experts is None:
            return Rows(at["source.rows"])
        indices, shared = at.get("source.indices"), at.get("source.shared")
        return Experts(
            at["source.rows"].view(-1, self._hidden),
            self._experts,
            None if indices is None else indices.view(self._tokens, self._experts),
            at.get("source.weights"),
            None if shared is None else shared.view(self._tokens, self._hidden),
            self._routed_factor,
        )

    def _epilogue(self, at: dict[str, Tensor], scale: float | None) -> Epilogue:
        if "store.output" in at:
            return Store(at["store.output"])
        quantization = self._quantization._replace(
            quant_out=at.get("norm.quant_out"),
            scale_out=at.get("norm.scale_out"),
            scale=at.get("norm.scale_tensor", scale or 1.0),
        )
        rows = (at.get(f"norm.{it}") for it in ("residual", "sum_out", "residual_out", "norm_out"))
        residual, sum_out, residual_out, norm_out = rows
        gamma, eps, bias = at["norm.gamma"], self._eps, self._bias
        return Norm(gamma, eps, bias, residual, sum_out, residual_out, norm_out, quantization)

    def _check_source(
        self, checks: TensorChecks, given: dict[str, Any]
    ) -> tuple[tuple[int, ...], int, dict[str, str]]:
        """The batch dimensions of the tokens, the hidden size, and the source's pointers."""
        pattern, rows = given["pattern"], given["input"]
        batch, hidden = batch_and_width("input", rows)
        self._experts: int | None = None
        self._routed_factor = finite("routed_scaling_factor", given["routed_scaling_factor"])
        if pattern in FINALIZE_PATTERNS:
            batch, self._experts = _check_finalize(checks, given)
            return batch, hidden, _FINALIZE
        if self._routed_factor != 1.0:
            raise ValueError(f"{PATTERN_NAMES[pattern]} takes no routed_scaling_factor")
        if pattern == AllReduceFusionPattern.kMoEReductionARResidualRMSNorm:
            self._experts = _check_reduction(checks, given, batch, hidden)
            return batch, hidden, _REDUCTION
        checks.input("input", rows, None, (rows.dtype,), in_place=True)
        return batch, hidden, _ROWS

    def _check_epilogue(
        self, checks: TensorChecks, given: dict[str, Any], shape: tuple[int, ...]
    ) -> dict[str, str]:
        """The epilogue's pointers."""
        pattern, dtype = given["pattern"], given["input"].dtype
        if has_norm := pattern != AllReduceFusionPattern.kAllReduce:
            gamma, residual = (required(it, given[it]) for it in ("rms_gamma", "residual_in"))
            checks.input("residual_in", residual, shape, (dtype,), in_place=True)
            checks.input("rms_gamma", gamma, shape[-1:], (dtype, torch.float32))
            self._eps = finite("rms_eps", given["rms_eps"], 0)
            self._bias = finite("weight_bias", given["weight_bias"])
            quantizer = quantizer_of(pattern, given["quant_out"])
            self._quantization = check_quantization(checks, quantizer, shape, given)
        for name in "output", "residual_out", "norm_out":
            if given[name] is not None:
                checks.output(name, given[name], shape, (dtype,), in_place=True)
        return _NORM if has_norm else _STORE


def _check_reduction(
    checks: TensorChecks, given: dict[str, Any], batch: tuple[int, ...], hidden: int
) -> int:
    """The number of experts. `input` gives the shape and dtype, and is not read."""
    name, dtype = "moe_reduction_device_num_experts", given["input"].dtype
    if given["input"].device != checks.device:
        raise ValueError(
            f"input is on {given['input'].device}, and the workspace on {checks.device}"
        )
    experts, tokens = whole_number(name, required(name, given[name]), 0, 1 << 16), math.prod(batch)
    for name, row, kind, alignment in (
        ("moe_reduction_scale_input", (), torch.float32, 4),
        ("moe_reduction_active_experts_token_input", (hidden,), dtype, 16),
    ):
        tensor = required(name, given[name])
        checks.input(name, tensor, None, (kind,), alignment=alignment)
        shapes = [(experts, *batch), (experts, tokens), (experts * tokens,)]
        if 1 in (experts, tokens):  # Token-major order is then the same.
            shapes.append((tokens, experts))
        is_flat = tensor.shape == (math.prod((experts, tokens, *row)),)
        if not is_flat and all(tensor.shape != (*shape, *row) for shape in shapes):
            raise ValueError(
                f"{name} is expert-major: it must have shape {(*shapes[0], *row)}, not "
                f"{tuple(tensor.shape)}"
            )
    name = "moe_reduction_token_input"
    checks.input(name, required(name, given[name]), (*batch, hidden), (dtype,), in_place=True)
    return experts


def _check_finalize(checks: TensorChecks, given: dict[str, Any]) -> tuple[tuple[int, ...], int]:
    """The batch dimensions of the tokens, and top-k."""
    name, rows = "expanded_idx_to_permuted_idx", given["input"]
    batch, top_k = batch_and_width(name, required(name, given[name]))
    checks.input("input", rows, None, (rows.dtype,))
    checks.input(name, given[name], None, (torch.int32,), alignment=4)
    if given[name := "expert_scale_factor"] is not None:
        checks.input(name, given[name], (*batch, top_k), (rows.dtype, torch.float32), alignment=1)
    if given[name := "shared_expert_output"] is not None:
        checks.input(name, given[name], (*batch, rows.shape[-1]), (rows.dtype,), in_place=True)
    return batch, top_k
