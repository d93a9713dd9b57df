"""FlashInfer's interface over one of our backends."""

import dataclasses
import sys
from dataclasses import dataclass, field
from typing import Any

import ep_backends

from . import FAULT
from .fused_moe import QuantFormat


@dataclass(frozen=True)
class BootstrapConfig:
    world_size: int
    rank: int
    process_group: Any = field(default=None, kw_only=True)


@dataclass(frozen=True)
class MoEEpCommParams:
    num_experts: int
    top_k: int
    max_tokens_per_rank: int
    hidden_size: int
    dtype: Any = None
    dispatch_format: Any = None

    def __post_init__(self):
        assert isinstance(self.dispatch_format, QuantFormat | None)


@dataclass
class NVLinkTwoSidedConfig:
    backend_name: str = "nvlink_two_sided"


@dataclass
class NVLinkOneSidedConfig:
    backend_name: str = "nvlink_one_sided"
    extra_payload_bytes_per_token: int = 0


@dataclass
class CakeAlltoAllConfig(NVLinkOneSidedConfig):
    backend_name: str = "cake"


class MoEEpCommunication:
    supports_cuda_graph = True
    combine_reads_only_local_expert_rows = False

    def __init__(self, ours):
        self._ours = ours

    def dispatch(
        self,
        hidden_states,
        topk_ids,
        topk_weights=None,
        *,
        hidden_states_scale=None,
        runtime_max_tokens_per_rank=None,
    ):
        return self._ours.dispatch(
            hidden_states,
            topk_ids,
            topk_weights,
            hidden_states_scale=hidden_states_scale,
            runtime_max_tokens_per_rank=runtime_max_tokens_per_rank,
        )

    def get_combine_input_buffer(self, dtype):
        return self._ours.get_combine_input_buffer(dtype)

    def combine(self, expert_output, *, output=None):
        output = self._ours.combine(expert_output, output=output)
        if FAULT == "wrong" and self._ours.ep_rank == 1 and len(output) > 1:
            output[-1, -1] += 64
        return output


def create_communication(bootstrap, params, backend, **options):
    assert isinstance(params, MoEEpCommParams)
    row_format = ep_backends.QuantFormat[params.dispatch_format.name]
    options = dataclasses.asdict(backend)
    ours = ep_backends.create_communication(
        ep_backends.BootstrapConfig(**vars(bootstrap), device="cpu"),
        ep_backends.MoEEpCommParams(**{**vars(params), "dispatch_format": row_format}),
        options.pop("backend_name"),
        **options,
    )
    return ours if FAULT == "registry" else MoEEpCommunication(ours)


if FAULT == "overlay":
    from ep_backends._engines import moe_ep

    # What the plugin puts here, without its check of the signatures that this mock leaves out.
    globals().update(moe_ep._replacements(sys.modules[__name__]))
