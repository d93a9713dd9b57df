"""FlashInfer's class for each backend, with its own constructor."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

import mnnvl_memory
from mnnvl_memory import CommBackend
from mnnvl_memory.devices import DeviceLike
from mnnvl_memory.settings import whole_number

from .._ops.patterns import MNNVLAllreduceFusionStrategy, as_use_oneshot
from .._round import plan
from .._round.abi import Transport
from .._round.plan import row_vectors
from .._workspace import (
    AllReduceFusionWorkspace,
    WorkspaceArguments,
    all_reduce_shape,
    buffer_bytes_for,
)


class TRTLLMAllReduceFusionWorkspace(AllReduceFusionWorkspace):
    """The "trtllm" backend. Created like this, it has room for one-shot at every size."""

    def __init__(
        self,
        tp_size: int,
        tp_rank: int,
        max_token_num: int,
        hidden_dim: int,
        dtype: torch.dtype = torch.float16,
        comm_backend: CommBackend | None = None,
        group: dist.ProcessGroup | None = None,
        *,
        device: DeviceLike = None,
        timeout_sec: float | None = None,
        num_sms: int | None = None,
    ) -> None:
        ranks = (tp_size, tp_rank, group, comm_backend)
        shape = all_reduce_shape(max_token_num, hidden_dim, dtype, force_oneshot_support=True)
        settings = WorkspaceArguments(*ranks, "trtllm", device, timeout_sec, num_sms)
        super().__init__(settings, shape, lambda ranks: buffer_bytes_for(ranks, shape))

    @property
    def workspace_tensor(self) -> torch.Tensor:
        """The `workspace_ptrs` of the `trtllm_*` functions: a handle that keeps this alive."""
        handle: Any = self._handle.clone()
        handle.owner = self
        return handle  # type: ignore[no-any-return]


class MNNVLAllReduceFusionWorkspace(AllReduceFusionWorkspace):
    """The "mnnvl" backend, over `mapping`'s tensor-parallel group, which `comm_backend` holds.

    `buffer_size_in_bytes` takes the place of the shape and dtype.
    """

    def __init__(
        self,
        mapping: mnnvl_memory.Mapping,
        max_num_tokens: int | None = None,
        hidden_dim: int | None = None,
        dtype: torch.dtype | None = None,
        buffer_size_in_bytes: int | None = None,
        comm_backend: CommBackend | None = None,
        *,
        device: DeviceLike = None,
        timeout_sec: float | None = None,
        num_sms: int | None = None,
    ) -> None:
        def size_buffer(ranks: int) -> int:
            if buffer_size_in_bytes is None:
                return buffer_bytes_for(ranks, shape)
            # What the shortest row takes.
            least = plan.bytes_needed(Transport.ONE_SHOT, ranks, 1, 1)
            return whole_number("buffer_size_in_bytes", buffer_size_in_bytes, least, 1 << 48)

        shape = all_reduce_shape(max_num_tokens, hidden_dim, dtype)
        shape["buffer_size_in_bytes"] = buffer_size_in_bytes
        ranks = (mapping.tp_size, mapping.tp_rank, None, comm_backend)
        settings = WorkspaceArguments(*ranks, "mnnvl", device, timeout_sec, num_sms)
        super().__init__(settings, shape, size_buffer)

    @property
    def buffer_size_bytes(self) -> int:
        """The room that one round has."""
        return self._spec.buffer_bytes

    @staticmethod
    def get_required_buffer_size_bytes(
        tp_size: int,
        num_tokens: int,
        hidden_dim: int,
        dtype: torch.dtype,
        strategy: MNNVLAllreduceFusionStrategy = MNNVLAllreduceFusionStrategy.AUTO,
    ) -> int:
        """The `buffer_size_in_bytes` that a call of this shape needs."""
        vectors = row_vectors(hidden_dim, dtype)
        transport = plan.preferred_transport(tp_size, num_tokens, vectors)
        if (one_shot := as_use_oneshot(strategy)) is not None:
            transport = Transport.ONE_SHOT if one_shot else Transport.TWO_SHOT
        return plan.bytes_needed(transport, tp_size, num_tokens, vectors)
