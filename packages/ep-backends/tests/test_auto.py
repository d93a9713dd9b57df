import logging
from unittest import mock

import pytest
import torch

from ep_backends import (
    BootstrapConfig,
    MoEEpCommParams,
    NVLinkOneSidedConfig,
    TorchDistributedConfig,
    create_communication,
    is_communication_backend,
)
from mnnvl_memory import PeerMismatchError
from mnnvl_memory.local import run_ranks

PARAMS = MoEEpCommParams(num_experts=2, top_k=2, max_tokens_per_rank=1, hidden_size=8)


def choose_and_run(context, **options):
    """The backend's config and what was logged, once it has run a round."""
    logger, handler = logging.getLogger("ep_backends._create"), mock.Mock(level=0)
    logger.setLevel(logging.INFO)
    place = (context.world_size, context.rank)
    bootstrap = BootstrapConfig(*place, process_group=context.process_group, device="cpu")
    with mock.patch.object(logger, "handlers", [handler]):
        backend = create_communication(bootstrap, PARAMS, "auto", **options)
    with backend:
        x = torch.full((1, 8), context.rank + 1.0, dtype=torch.bfloat16)
        rows = backend.dispatch(x, torch.tensor([[0, 1]])).hidden_states
        assert torch.equal(backend.combine(rows), 2 * x)
    return backend.config, [call.args[0].getMessage() for call in handler.handle.call_args_list]


def on_one_host_and_on_two(context):
    config, log = choose_and_run(context)
    assert isinstance(config, NVLinkOneSidedConfig)
    assert log == ["auto chose nvlink_one_sided: all 2 ranks share memory"]

    wanted = NVLinkOneSidedConfig(eplb_stats_num_experts=2, timeout_sec=90, num_sms=4)
    with mock.patch(
        "mnnvl_memory._memory.hosts._host_identity", return_value=f"host {context.rank}"
    ):
        config, log = choose_and_run(context, config=wanted)
    assert config == TorchDistributedConfig(eplb_stats_num_experts=2, timeout_sec=90)
    assert log == [
        "auto chose torch_distributed: CPU ranks on different hosts cannot share memory",
        "torch_distributed ignores num_sms",
    ]

    with mock.patch("ep_backends._create._has_kernels", return_value=context.rank == 0):
        _, log = choose_and_run(context)
    assert log == ["auto chose torch_distributed: the GPU of rank 1 is older than SM90"]

    with pytest.raises(PeerMismatchError):  # A mistake is no reason to fall back.
        choose_and_run(context, config=NVLinkOneSidedConfig(eplb_stats_num_experts=context.rank))


def test_all_ranks_choose_alike_and_say_why():
    assert is_communication_backend("auto")
    run_ranks(on_one_host_and_on_two, 2, mode="processes", device="cpu")
