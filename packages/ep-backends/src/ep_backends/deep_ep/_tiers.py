"""What both modes need of a group that spans several NVLink domains.

A rank's tokens cross the network once to each domain, to the rank that has its place there. That
rank sends them on through the domain's exchange as if they were its own, and returns one sum for
each. So the domain's exchange sees a run of tokens for each domain, and only its own experts.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from mnnvl_memory.streams import StreamOrder

from ._ranks import Ranks


class Tiers:
    """The domains as tables on the device, so that no call copies from the host."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.domains = ranks, ranks.domains
        own, device = ranks.domains.own, ranks.device
        #: `[domains, places]`: the ranks.
        self.members = torch.tensor(ranks.domains.members, device=device)
        #: Those of this rank's domain, and those that have its place.
        self.own, self.rail = self.members[self.domains.index], self.members[:, self.domains.local]
        places = [own.index(it) if it in own else -1 for it in range(ranks.size + 1)]
        self._places = torch.tensor(places, device=device)
        #: Comes before each use of the network, which then follows the last on any stream.
        self.follow: Callable[[], None] = lambda: None
        if device.type == "cuda":
            self.follow = StreamOrder(device).follow

    def ids_in_domain(self, ids: torch.Tensor, each: int) -> torch.Tensor:
        """As this rank's domain numbers its experts, `each` on a rank. Others are negative."""
        return self._places[(ids // each).clamp(-1, self.ranks.size)] * each + ids % each

    def tokens_per_domain(self, goes_to: torch.Tensor) -> torch.Tensor:
        return goes_to[:, self.members].any(2).sum(0, dtype=torch.int32)
