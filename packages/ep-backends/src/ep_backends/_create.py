"""`backend="auto"`: NVLink where all ranks can use it, else `torch.distributed`."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any

import torch

from mnnvl_memory import NoSharedMemoryError
from mnnvl_memory.devices import resolve_device

from ._backends.distributed import TorchDistributedAlltoAll, TorchDistributedConfig
from ._backends.one_sided.backend import NVLinkOneSidedAlltoAll
from ._backends.one_sided.config import NVLinkOneSidedConfig
from ._checks import meet
from ._contract import MoEEpCommunication
from ._params import BootstrapConfig, MoEEpCommParams
from ._registry import AUTO, backend_named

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


def create_communication(
    bootstrap: BootstrapConfig, params: MoEEpCommParams, backend: Any, **options: Any
) -> MoEEpCommunication:
    """Create the backend that `backend` names. A config is passed on as `config=`. Collective.

    "auto" is the one-sided backend, whose `config=` it takes, or "torch_distributed" where the
    ranks cannot share memory.
    """
    if backend == AUTO:
        return create_best_backend(bootstrap, params, **options)
    if not isinstance(backend, str):
        options["config"] = backend
    return backend_named(backend)(bootstrap, params, **options)
