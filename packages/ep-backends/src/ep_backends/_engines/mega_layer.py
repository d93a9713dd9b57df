"""FlashInfer's `MoEEpMegaLayer` with block-FP8 weights, as a front on `MoELayer`.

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
from mnnvl_memory.settings import whole_number
from mnnvl_memory.votes import bounded, vote

from .. import BootstrapConfig, MoEEpCommParams, MoELayer, MoEWeightPack

# Fields of `MoEEpTensors` for other formats. Leaving one out in silence would change the result.
_FOREIGN_INPUTS = (
    *("scales", "fc1_alpha", "fc2_alpha", "fc1_norm_const", "fc1_activation_per_token_scale"),
    *("shared_hidden_states", "shared_scales"),
)


@dataclasses.dataclass(eq=False)
class _Workspace:
    """A bound on every rank's token count. It owns no memory: all layers of a shape share one."""

    max_tokens_per_rank: int
    is_destroyed: bool = False

    def destroy(self) -> None:
        self.is_destroyed = True


class MegaLayer(torch.nn.Module):
    """Takes FlashInfer's objects, and `options` for `MoELayer`. Collective.

    `weights` is not read, as in FlashInfer: `backend.transformed_weights` takes its place.
    """

    supports_output_view = supports_direct_output = supports_output_addend = False

    def __init__(
        self, bootstrap: Any, fleet_params: Any, weights: Any, backend: Any, **options: Any
    ) -> None:
        super().__init__()
        kernel, ranks, group = backend.megakernel, bootstrap.world_size, bootstrap.process_group
        self._comm = comm = resolve_comm(ranks, options.pop("comm_backend", None), group)

        def read_arguments() -> tuple[torch.device, MoEEpCommParams, MoEWeightPack]:
            sizes = fleet_params.max_tokens_per_rank, fleet_params.token_hidden_size
            return (
                resolve_device(bootstrap.device),
                MoEEpCommParams(fleet_params.num_experts, kernel.top_k, *sizes),
                _as_pack(backend.transformed_weights, kernel.intermediate_size),
            )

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
        self._intermediate, self._weights = kernel.intermediate_size, backend.transformed_weights
        # The layer watches the scales itself, but of the matrices it has only views.
        matrices = [it for leg in self._weights for it in (leg[0], leg[0]._base) if it is not None]
        self._addresses = [(it, it.data_ptr()) for it in matrices]

    @property
    def _transformed(self) -> Any:
        """FlashInfer's name, which vLLM reads. It is read-only, since graphs hold the addresses."""
        return self._weights

    def update_weights(self, transformed_weights: Any) -> None:
        """Copy new weights into the first ones' memory, so that graphs follow. Collective."""
        pack = vote(
            self._comm,
            "updating the weights",
            lambda: _as_pack(transformed_weights, self._intermediate),
        )
        self._layer.update_weights(pack)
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
        if given := [it for it in _FOREIGN_INPUTS if getattr(t, it, None) is not None]:
            raise ValueError(f"a block-FP8 layer with BF16 input takes no {', '.join(given)}")
        x, output = t.hidden_states, t.output
        if output is not None and (output.shape, output.dtype) != (x.shape, x.dtype):
            raise ValueError(
                f"output must be {x.dtype} {list(x.shape)}, not {output.dtype} {list(output.shape)}"
            )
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
        self._weights, self._addresses = None, []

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
        return self._layer(x, ids, weights, runtime_max_tokens_per_rank=most_tokens)


def _as_pack(transformed: Any, intermediate: int) -> MoEWeightPack:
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
