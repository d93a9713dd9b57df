"""Creates a backend by name. "auto" is NVLink wherever ranks can use it."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any

import torch

from mnnvl_memory import NoSharedMemoryError

from ._backends.agreement import agree_on_config, domains_of
from ._backends.distributed import TorchDistributedAlltoAll, TorchDistributedConfig
from ._backends.one_sided.backend import NVLinkOneSidedAlltoAll
from ._backends.one_sided.config import NVLinkOneSidedConfig, with_environment
from ._backends.two_tier import TwoTierAlltoAll, TwoTierConfig
from ._checks import not_offered
from ._contract import MoEEpCommunication
from ._params import BootstrapConfig, MoEEpCommParams
from ._registry import AUTO, backend_named, communication_backend_name

logger = logging.getLogger(__name__)


def _has_kernels(device: torch.device) -> bool:
    return device.type == "cpu" or torch.cuda.get_device_capability(device) >= (9, 0)


def create_best_backend(
    bootstrap: BootstrapConfig, params: MoEEpCommParams, config: NVLinkOneSidedConfig | None = None
) -> MoEEpCommunication:
    """One-sided in one NVLink domain, two tiers over several, else the fallback. Collective.

    Other failures, such as a missing compiler, are raised: they have a better remedy than a
    slower backend.
    """
    config = config or NVLinkOneSidedConfig()
    comm, _, votes = agree_on_config(
        bootstrap, params, config, with_environment, lambda device, _: _has_kernels(device)
    )
    if all(votes):
        domains = domains_of(comm, bootstrap)
        if domains.is_tiered:
            logger.info("auto chose two_tier: the NVLink domains are %s", domains)
            return TwoTierAlltoAll(bootstrap, params, TwoTierConfig.like(config))
        try:
            domains.refuse_given_split()
            backend = NVLinkOneSidedAlltoAll(bootstrap, params, config)
        except NoSharedMemoryError as refusal:
            reason = domains.obstacle or str(refusal)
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


def _with_options(name: str, kind: Any, config: Any = None, **options: Any) -> Any:
    """`config`, by default a new one of this `kind`, with `options` as its fields."""
    config = config or kind()
    offered = [field.name for field in dataclasses.fields(config)]
    for option in sorted(options.keys() - offered):
        if option in NVLinkOneSidedConfig.__dataclass_fields__:
            raise not_offered(name, option)
        raise TypeError(f"{option} is no option of the {name} backend, which takes {offered[1:]}")
    return dataclasses.replace(config, **options) if options else config


def create_communication(
    bootstrap: BootstrapConfig, params: MoEEpCommParams, backend: Any, **options: Any
) -> MoEEpCommunication:
    """Create the backend that `backend`, a name or a config, stands for. Collective.

    `options` are `config=` and the fields of that config; a backend that you have registered gets
    them as they are. "auto" takes the options of the one-sided backend. It is that backend in one
    NVLink domain, "two_tier" over several of one size, and otherwise "torch_distributed".
    """
    if not isinstance(backend, str):
        options["config"] = backend
    if communication_backend_name(backend) == AUTO:
        config = _with_options(AUTO, NVLinkOneSidedConfig, **options)
        return create_best_backend(bootstrap, params, config)
    kind = backend_named(backend)
    if "_config_type" in vars(kind):
        options = {
            "config": _with_options(kind.backend_name, vars(kind)["_config_type"], **options)
        }
    return kind(bootstrap, params, **options)
