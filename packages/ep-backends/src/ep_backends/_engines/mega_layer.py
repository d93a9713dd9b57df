"""FlashInfer's `MoEEpMegaLayer` with block-FP8, MXFP4 or NVFP4 weights, served by `MoELayer`.

The engine rebinds its parameters to `_transformed`, and its load balancer permutes them in place.
So the layer reads those very tensors in every call, and keeps nothing that is derived from them.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mnnvl_memory.comm import resolve_comm
from mnnvl_memory.devices import resolve_device
from mnnvl_memory.formats import BLOCK_FP8_SIZE
from mnnvl_memory.settings import whole_number
from mnnvl_memory.votes import bounded, vote

from .. import BootstrapConfig, MoEEpCommParams, MoELayer, MoEWeightPack, QuantFormat

# Fields of `MoEEpTensors` for other formats. Leaving one out in silence would change the result.
_FOREIGN_INPUTS = (
    *("scales", "fc1_norm_const", "fc1_activation_per_token_scale"),
    *("shared_hidden_states", "shared_scales"),
)
_GLOBAL_SCALES = ("fc1_alpha", "fc2_alpha")
_TYPED_BYTES = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)


@dataclasses.dataclass(eq=False)
class _Workspace:
    """A bound on every rank's token count. It owns no memory: all layers of a shape share one."""

    max_tokens_per_rank: int
    is_destroyed: bool = False

    def destroy(self) -> None:
        self.is_destroyed = True


class MegaLayer(torch.nn.Module):
    """Takes FlashInfer's objects, and `options` for `MoELayer`. Collective.

    Block FP8 comes in `backend.transformed_weights`, and a 4-bit `format` in `weights`.
    """

    supports_output_view = supports_direct_output = supports_output_addend = False
    #: For an engine that knows it. Between NVLink domains, graphs then send no unused rows.
    ranks_have_equal_tokens = False

    def __init__(
        self,
        bootstrap: Any,
        fleet_params: Any,
        weights: Any,
        backend: Any,
        *,
        format: str = "block_fp8",
        **options: Any,
    ) -> None:
        super().__init__()
        kernel, ranks, group = backend.megakernel, bootstrap.world_size, bootstrap.process_group
        comm = resolve_comm(ranks, options.pop("comm_backend", None), group)
        legs, intermediate = backend.transformed_weights, kernel.intermediate_size

        def read_arguments() -> tuple[torch.device, MoEEpCommParams, MoEWeightPack]:
            if format == "block_fp8":
                pack = _block_fp8(legs, intermediate)
            else:
                pack = _four_bits(weights, intermediate, format)
            sizes = fleet_params.max_tokens_per_rank, fleet_params.token_hidden_size
            # MXFP4's config asks for FP8 activations, whose blocks not every model's sizes fit.
            fits = not (sizes[1] % BLOCK_FP8_SIZE or intermediate % BLOCK_FP8_SIZE)
            rows = QuantFormat.DeepSeekFp8 if fits and format == "mxfp4" else None
            params = MoEEpCommParams(
                fleet_params.num_experts, kernel.top_k, *sizes, dispatch_format=rows
            )
            return resolve_device(bootstrap.device), params, pack

        self._device, self._params, pack = vote(comm, "creating the MoE layer", read_arguments)
        clamp = kernel.activation_clamp if kernel.gate_up_clamp is None else kernel.gate_up_clamp
        self._layer = MoELayer(
            BootstrapConfig(ranks, bootstrap.rank, process_group=group, device=self._device),
            self._params,
            pack,
            activation_clamp=clamp,
            comm_backend=comm,
            **options,
        )
        self._pack: Any = pack
        self._foreign_inputs = _FOREIGN_INPUTS + (() if format == "nvfp4" else _GLOBAL_SCALES)
        self._legs: Any = legs or (
            (pack.w13, pack.w13_scale, None, None),
            (pack.w2, pack.w2_scale, None, None),
        )
        # The layer watches the tensors in its pack, but block-FP8 matrices are there as views.
        matrices = [it for leg in legs or () for it in (leg[0], leg[0]._base) if it is not None]
        self._addresses = [(it, it.data_ptr()) for it in matrices]

    @property
    def _transformed(self) -> Any:
        """FlashInfer's name, which vLLM reads. It is read-only, since graphs hold the addresses."""
        return self._legs

    def update_weights(self, w13: Tensor, w2: Tensor, w13_scale: Tensor, w2_scale: Tensor) -> None:
        """Copy `[experts, N, K]` weights over the first ones, for graphs too. Collective."""
        new = self._pack._replace(w13=w13, w2=w2, w13_scale=w13_scale, w2_scale=w2_scale)
        self._layer.update_weights(new)
        self._addresses = [(it, it.data_ptr()) for it, _ in self._addresses]

    def create_workspace(self, max_tokens_per_rank: int) -> _Workspace:
        """For the calls in which no rank has more tokens. All ranks pass it to the same calls."""
        capacity = self._params.max_tokens_per_rank
        return _Workspace(whole_number("max_tokens_per_rank", max_tokens_per_rank, 1, capacity))

    def forward(
        self, t: Any, *, workspace: _Workspace | None = None, return_workspace_view: bool = False
    ) -> Tensor:
        """The layer's output for the `MoEEpTensors`, in `t.output` if there is one. Collective."""
        if return_workspace_view:
            raise ValueError("this layer offers no workspace view: see supports_output_view")
        if given := [it for it in self._foreign_inputs if getattr(t, it, None) is not None]:
            raise ValueError(f"this layer, with BF16 input, takes no {', '.join(given)}")
        x, output = t.hidden_states, t.output
        if output is not None and (output.shape, output.dtype) != (x.shape, x.dtype):
            raise ValueError(
                f"output must be {x.dtype} {list(x.shape)}, not {output.dtype} {list(output.shape)}"
            )
        if self._pack is not None and self._pack.format == "nvfp4":
            self._take_global_scales(t.fc1_alpha, t.fc2_alpha)
        result = self._run(x, t.topk_ids, t.topk_weights, workspace)
        return result if output is None else output.copy_(result)

    def warmup(self, t: Any = None, *, workspace: _Workspace | None = None) -> None:
        """Run `t`, or no tokens, and wait for it, so that a fault shows now. Collective."""
        if t is None:
            x = torch.empty(0, self._params.hidden_size, dtype=torch.bfloat16, device=self._device)
            ids = x.new_empty(0, self._params.top_k, dtype=torch.int32)
            self._run(x, ids, ids.float(), workspace)
        else:
            self.forward(t, workspace=workspace)
        if self._device.type == "cuda":
            bounded("warming up", torch.cuda.current_stream(self._device).synchronize)
        self._layer.check()

    def destroy(self) -> None:
        """Let go of the workspace and the weights. It is local, so a finaliser may call it."""
        self._layer.destroy()
        self._pack, self._legs, self._addresses = None, None, []

    def _take_global_scales(self, first: Tensor | None, second: Tensor | None) -> None:
        """In every call, since the engine's load balancer moves them with the experts."""
        shape = self._pack.w2_global_scale.shape
        if first is None or second is None or not first.shape == second.shape == shape:
            raise ValueError(f"an NVFP4 layer needs fc1_alpha and fc2_alpha, each {list(shape)}")
        self._pack.w13_global_scale.copy_(first[:, None])
        self._pack.w2_global_scale.copy_(second)

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor, workspace: _Workspace | None) -> Tensor:
        if workspace is not None and workspace.is_destroyed:
            raise ValueError("this workspace has been destroyed")
        if not is_dynamo_compiling():
            for matrix, address in self._addresses:
                if matrix.data_ptr() != address:
                    raise RuntimeError(
                        "a weight has been rebound to other memory: all ranks must call "
                        "update_weights on this layer"
                    )
        most_tokens = None if workspace is None else workspace.max_tokens_per_rank
        if self.ranks_have_equal_tokens:
            most_tokens = min(max(len(x), 1), most_tokens or self._params.max_tokens_per_rank)
        return self._layer(x, ids, weights, runtime_max_tokens_per_rank=most_tokens)


def _block_fp8(transformed: Any, intermediate: int) -> MoEWeightPack:
    """Views of the same memory. `MoELayer` checks the other sizes, the dtypes and the strides."""
    match transformed:
        case ((Tensor() as fc1, fc1_scale, None, None), (Tensor() as fc2, fc2_scale, None, None)):
            if fc1.dim() != 3 or fc2.dim() != 3 or fc2.shape[1] != intermediate:
                raise ValueError(
                    f"for intermediate_size {intermediate}, the weights must be [experts, hidden, "
                    f"{2 * intermediate}] and [experts, {intermediate}, hidden], not "
                    f"{list(fc1.shape)} and {list(fc2.shape)}"
                )
            if fc1.stride(1) != 1 or fc2.stride(1) != 1:
                raise ValueError("the weights must be transposes of contiguous [experts, N, K]")
            return MoEWeightPack(fc1.mT, fc2.mT, fc1_scale, fc2_scale, gate_run=8)
    raise TypeError("transformed_weights must be two of (weight, scale, None, None)")


def _four_bits(weights: Any, intermediate: int, format: str) -> MoEWeightPack:
    """The checkpoint's bytes. FlashInfer also takes them as torch's 4-bit and E8M0 dtypes."""
    given = weights.w13, weights.w2, weights.w13_scale, weights.w2_scale
    w13, *others = (it.view(torch.uint8) if it.dtype in _TYPED_BYTES else it for it in given)
    if w13.shape[1:2] != (2 * intermediate,):
        raise ValueError(
            f"for intermediate_size {intermediate}, w13 must be [experts, {2 * intermediate}, "
            f"hidden / 2], not {list(w13.shape)}"
        )
    pack = MoEWeightPack(w13, *others, format=format)
    if format != "nvfp4":
        return pack
    with torch.inference_mode(False):  # Each call brings their values.
        ones = torch.ones(len(w13), 2, dtype=torch.float32, device=w13.device)
        return pack._replace(w13_global_scale=ones, w2_global_scale=ones[:, 0].clone())
