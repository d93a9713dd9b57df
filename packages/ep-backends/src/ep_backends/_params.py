"""What a backend is created from, and what its dispatch returns."""

from __future__ import annotations

import enum
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
import torch.distributed as dist

from mnnvl_memory.devices import DeviceLike
from mnnvl_memory.formats import ROW_FORMATS
from mnnvl_memory.settings import whole_number


class QuantFormat(enum.IntEnum):
    """The format of the rows that dispatch carries."""

    BF16 = 0
    FP16 = 1
    FP8PerTensor = 2
    DeepSeekFp8 = 3
    MXFP8 = 4
    NVFP4 = 5
    MXFP4 = 6
    # Formats of weights, which no dispatch carries.
    MXINT4 = 7
    INT4 = 8
    #: DeepSeekFp8 with each scale rounded up to a power of two.
    DeepSeekFp8Pow2 = 64
    #: The same, with only the scales' exponents: four to an int32, the first in the lowest byte.
    DeepSeekFp8Ue8m0 = 65


ROW_FORMAT_OF = {
    QuantFormat.BF16: ROW_FORMATS["bf16"],
    QuantFormat.FP16: ROW_FORMATS["fp16"],
    QuantFormat.FP8PerTensor: ROW_FORMATS["fp8"],
    QuantFormat.DeepSeekFp8: ROW_FORMATS["block_fp8"],
    QuantFormat.DeepSeekFp8Pow2: ROW_FORMATS["block_fp8_pow2"],
    QuantFormat.DeepSeekFp8Ue8m0: ROW_FORMATS["ue8m0"],
    QuantFormat.MXFP8: ROW_FORMATS["mxfp8"],
    QuantFormat.NVFP4: ROW_FORMATS["nvfp4"],
    QuantFormat.MXFP4: ROW_FORMATS["mxfp4"],
}
_FORMATS_BY_NAME = {member.name.lower(): member for member in ROW_FORMAT_OF}


def as_quant_format(member: Any) -> QuantFormat:
    """Our member with the name of `member`, which may be FlashInfer's, or the name itself."""
    found = _FORMATS_BY_NAME.get(str(getattr(member, "name", member)).lower())
    if found is None:
        known = ", ".join(it.name for it in ROW_FORMAT_OF)
        raise ValueError(f"{member!r} is not a QuantFormat for rows: use one of {known}")
    return found


def _make_plain_int(record: object, name: str, low: int, high: int) -> None:
    value = getattr(record, name)
    if isinstance(value, bool):
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    object.__setattr__(record, name, whole_number(name, value, low, high))


@dataclass(frozen=True)
class BootstrapConfig:
    """This rank's place in the expert-parallel group.

    `process_group` may be a CPU group. `device` defaults to the current CUDA device, else the CPU.
    Calls run on torch's current stream, and set-up needs no network transport, so `stream`,
    `auto_bootstrap`, `nccl_comm` and `tcp_store` are accepted and not used.
    """

    world_size: int
    rank: int
    stream: int = 0
    auto_bootstrap: bool = True
    nccl_comm: Any = None
    process_group: dist.ProcessGroup | None = None
    tcp_store: Any = None
    _: KW_ONLY
    device: DeviceLike = None

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise ValueError(f"rank {self.rank} is not in a group of {self.world_size}")
        for name in ("world_size", "rank"):
            _make_plain_int(self, name, 0, 2**31 - 1)


@dataclass(frozen=True)
class MoEEpCommParams:
    """The capacities of a backend. A round may use narrower rows and a smaller top-k."""

    num_experts: int
    top_k: int
    max_tokens_per_rank: int
    hidden_size: int
    dtype: torch.dtype | None = None
    dispatch_format: Any = None
    invalid_expert_id: int = -1

    def __post_init__(self) -> None:
        for name in ("num_experts", "top_k", "max_tokens_per_rank", "hidden_size"):
            _make_plain_int(self, name, 1, 2**31 - 1)
        _make_plain_int(self, "invalid_expert_id", -(2**31), 2**31 - 1)
        if self.top_k > self.num_experts:
            raise ValueError(f"top_k {self.top_k} exceeds num_experts {self.num_experts}")
        invalid = self.invalid_expert_id
        if 0 <= invalid < self.num_experts:
            raise ValueError(
                f"invalid_expert_id must be an int32 outside [0, {self.num_experts}), not {invalid}"
            )
        if not isinstance(self.token_dtype, torch.dtype):
            raise ValueError(f"dtype must be a torch.dtype, not {self.dtype!r}")
        if self.dispatch_format is not None:
            as_quant_format(self.dispatch_format)

    @property
    def token_dtype(self) -> torch.dtype:
        """`dtype`, or BF16 if that is None."""
        return torch.bfloat16 if self.dtype is None else self.dtype

    @property
    def dispatch_bytes_per_token(self) -> int:
        """The bytes of a dispatched row and its scales."""
        if self.dispatch_format is None:
            return self._value_bytes
        return ROW_FORMAT_OF[as_quant_format(self.dispatch_format)].row_bytes(self.hidden_size)

    @property
    def _value_bytes(self) -> int:
        if self.dispatch_format is None:
            return self.hidden_size * self.token_dtype.itemsize
        return ROW_FORMAT_OF[as_quant_format(self.dispatch_format)].value_bytes(self.hidden_size)

    @property
    def combine_bytes_per_token(self) -> int:
        """The bytes of a row of expert output, which is at least 16 bits wide."""
        return self.hidden_size * max(self.token_dtype.itemsize, 2)


@dataclass(frozen=True)
class MoEEpDispatchResult:
    """The `ep_size * tokens_per_rank` rows a rank received, valid until its combine.

    A row that holds no token has only invalid ids, and stale data elsewhere. In a tiled or
    column-major layout its scales are zero, and so is the padding.
    """

    hidden_states: torch.Tensor
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor | None
    tokens_per_rank: int
    hidden_states_scale: torch.Tensor | None = None
    eplb_gathered_stats: torch.Tensor | None = None


@dataclass(frozen=True)
class MoEEpGroupedResult:
    """One row for each pick of a local expert, grouped by expert.

    Group e ends at `expert_offsets[e]` (int32, on the device: the `offs` of torch's grouped GEMM).
    It holds `expert_counts[e]` rows in order of source rank and token, then zero rows up to the
    alignment. Rows after the last group are uninitialised.

    With `rows_per_expert`, group e begins row e of `hidden_states`, which is
    `[local experts, rows_per_expert, hidden]`, and has a matrix of scales to itself. What lies
    between the groups is uninitialised.
    """

    hidden_states: torch.Tensor
    expert_offsets: torch.Tensor
    expert_counts: torch.Tensor
    hidden_states_scale: torch.Tensor | None = None
    eplb_gathered_stats: torch.Tensor | None = None
