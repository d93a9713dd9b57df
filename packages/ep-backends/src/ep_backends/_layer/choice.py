"""Which path a layer takes. All ranks take the same."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from mnnvl_memory import CommBackend, NoSharedMemoryError
from mnnvl_memory.comm import process_group_of

from .._backends.agreement import domains_of
from .._backends.backend import Backend
from .._create import create_communication
from .._params import BootstrapConfig, MoEEpCommParams
from .._registry import AUTO, backend_named, communication_backend_name
from . import one_launch, two_tier
from .local import LocalExperts
from .path import LayerPath
from .portable import PortablePath

logger = logging.getLogger(__name__)


class PathChoice:
    """A layer's `backend` and its `options`."""

    def __init__(self, backend: Any, options: Mapping[str, Any]) -> None:
        self._backend, self._options = backend, options
        name = communication_backend_name(backend)
        self.name = one_launch.NAME if str(name).lower() == one_launch.NAME else name
        #: Why the layer does not run the one-launch kernel; empty if it does, or can.
        self.obstacle = ""

    def option(self, name: str) -> Any:
        config = self._options.get("config", self._backend)
        return self._options.get(name, getattr(config, name, None))

    def consider(self, local: LocalExperts) -> None:
        """Find this rank's obstacle. It raises if the backend that was asked for cannot serve."""
        is_exchange = self.name not in (AUTO, one_launch.NAME)
        if is_exchange and not issubclass(backend_named(self._backend), Backend):
            raise ValueError(f"an MoELayer needs one of this package's backends, not {self.name}")
        self.obstacle = one_launch.obstacle(self.name, self._options, local)

    def create(
        self, comm: CommBackend, bootstrap: BootstrapConfig, local: LocalExperts
    ) -> LayerPath:
        """Collective. `obstacle` is empty on all ranks or on none."""
        if not self.obstacle:
            try:
                return self._one_launch(comm, bootstrap, local)
            except NoSharedMemoryError as refusal:
                if self.name != AUTO:
                    raise
                self.obstacle = str(refusal)
        logger.debug("the layer does not take one launch: %s", self.obstacle)
        return PortablePath(
            comm, local, partial(self.create_exchange, comm, bootstrap, local.round)
        )

    def create_exchange(
        self,
        comm: CommBackend,
        bootstrap: BootstrapConfig,
        params: MoEEpCommParams,
        purpose: str = "",
    ) -> Backend[Any]:
        """The exchange that the options ask for; "auto" if they name the kernel. Collective."""
        # Only layers share its workspace, since they must know of every change to its ranks.
        name = " ".join(filter(None, ("MoELayer", self.option("workspace_name"), purpose)))
        options = {**self._options, "comm_backend": comm, "workspace_name": name}
        group = process_group_of(comm) or bootstrap.process_group
        bootstrap = dataclasses.replace(bootstrap, process_group=group)
        backend = AUTO if self.name == one_launch.NAME else self._backend
        exchange = create_communication(bootstrap, params, backend, **options)
        assert isinstance(exchange, Backend)
        return exchange

    def _one_launch(
        self, comm: CommBackend, bootstrap: BootstrapConfig, local: LocalExperts
    ) -> LayerPath:
        domains = domains_of(comm, bootstrap)
        if not domains.is_tiered:
            domains.refuse_given_split()
            return one_launch.OneLaunchPath(comm, local, self._options)
        if reason := two_tier.obstacle(comm, local, domains):
            raise NoSharedMemoryError(f"the one-launch kernel cannot span these domains: {reason}")
        return two_tier.TwoTierPath(comm, local, self._options, domains, bootstrap.process_group)
