"""`backend="auto"`: NVLink where all ranks can use it, else `torch.distributed`."""

from __future__ import annotations

import dataclasses
import logging

import torch

from mnnvl_memory import NoSharedMemoryError
from mnnvl_memory.devices import resolve_device

from ._arguments import meet
from .base import MoEEpCommunication
from .configs import NVLinkOneSidedConfig
from .one_sided import NVLinkOneSidedAlltoAll
from .params import BootstrapConfig, MoEEpCommParams
from .torch_distributed import TorchDistributedAlltoAll, TorchDistributedConfig

logger = logging.getLogger(__name__)


def _has_kernels(device: torch.device) -> bool:
    return device.type == "cpu" or torch.cuda.get_device_capability(device) >= (9, 0)


def create_best_backend(
    bootstrap: BootstrapConfig, params: MoEEpCommParams, config: NVLinkOneSidedConfig | None = None
) -> MoEEpCommunication:
    """The one-sided backend if every rank can share memory, else the fallback. Collective.

    Other failures, such as a missing compiler, are raised: they have a better remedy than a
    slower backend.
    """
    config = config or NVLinkOneSidedConfig()
    comm = meet(bootstrap, params, config)
    votes = comm.allgather(_has_kernels(resolve_device(getattr(bootstrap, "device", None))))
    if all(votes):
        try:
            backend = NVLinkOneSidedAlltoAll(bootstrap, params, config)
        except NoSharedMemoryError as refusal:
            reason = str(refusal)
        else:
            logger.info("auto chose nvlink_one_sided: all %d ranks share memory", backend.ep_size)
            return backend
    else:
        reason = f"the GPU of rank {votes.index(False)} is older than SM90"

    known = {field.name for field in dataclasses.fields(TorchDistributedConfig)}
    options = {
        field.name: getattr(config, field.name)
        for field in dataclasses.fields(config)
        if field.name != "backend_name" and getattr(config, field.name) != field.default
    }
    level = logging.WARNING if bootstrap.rank == 0 else logging.INFO
    logger.log(level, "auto chose torch_distributed: %s", reason)
    if ignored := sorted(options.keys() - known):
        logger.log(level, "torch_distributed ignores %s", ", ".join(ignored))
    fallback = TorchDistributedConfig(**{name: options[name] for name in options.keys() & known})
    return TorchDistributedAlltoAll(bootstrap, params, fallback)
