"""The first step of every creation: ranks make sure that they ask for the same backend."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mnnvl_memory import CommBackend
from mnnvl_memory.comm import resolve_comm
from mnnvl_memory.devices import resolve_device
from mnnvl_memory.domains import Domains, find_domains
from mnnvl_memory.votes import gather, require_equal

from .._params import BootstrapConfig, MoEEpCommParams, as_quant_format

_LOCAL_FIELDS = ("comm_backend", "enable_pdl", "timeout_sec")


class Agreement(NamedTuple):
    comm: CommBackend
    #: The config, with the environment's choices where it left them open.
    config: Any
    #: What `measure` gave on each rank.
    measures: list[Any]


def agree_on_config(
    bootstrap: BootstrapConfig,
    params: MoEEpCommParams,
    config: Any,
    resolve: Callable[[Any], Any],
    measure: Callable[[torch.device, Any], Any],
) -> Agreement:
    """Collective. `resolve(config)` and `measure(device, resolved)` may raise on any rank."""
    comm = resolve_comm(bootstrap.world_size, config.comm_backend, bootstrap.process_group)
    resolved = None

    def check() -> Any:
        nonlocal resolved
        claimed, actual = (bootstrap.rank, bootstrap.world_size), (comm.Get_rank(), comm.Get_size())
        if claimed != actual:
            raise ValueError(f"bootstrap has (rank, size) {claimed}, the communicator {actual}")
        resolved = resolve(config)
        return measure(resolve_device(getattr(bootstrap, "device", None)), resolved)

    measures = gather(comm, "checking the arguments", check)
    holders: tuple[Any, ...] = params, resolved
    settings = {
        field.name: getattr(holder, field.name)
        for holder in holders
        for field in dataclasses.fields(holder)
        if field.name not in _LOCAL_FIELDS
    }
    settings["dtype"] = params.token_dtype
    if params.dispatch_format is not None:
        settings["dispatch_format"] = as_quant_format(params.dispatch_format).name
    require_equal(comm, "the backend's configuration", settings)
    return Agreement(comm, resolved, measures)


def domains_of(comm: CommBackend, bootstrap: BootstrapConfig) -> Domains:
    """The NVLink domains of the ranks, once `bootstrap` has been checked. Collective."""
    device = resolve_device(getattr(bootstrap, "device", None))
    return find_domains(comm, device, bootstrap.process_group)
