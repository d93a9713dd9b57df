"""What joins each pair of a group's ranks. Links that are up do not say: cards may be bridged."""

from __future__ import annotations

import enum
import uuid
from typing import NamedTuple, TypeAlias

import torch

from ..comm import CommBackend
from ..votes import gather
from . import hosts, probes

_STEP = "asking which GPUs NVLink joins"
_MOST_PAIRS_NAMED = 4


class Link(enum.Enum):
    """How one rank reaches another's memory."""

    #: They share a GPU, or they are CPU ranks of one machine.
    LOCAL = "local"
    NVLINK = "NVLink"
    PCIE = "PCIe"
    #: They are on different machines, and in no common NVLink fabric.
    NETWORK = "network"
    #: NVML does not say, as in a container that sees only its own GPU.
    UNKNOWN = "unknown"


#: `links[a][b]` joins ranks a and b, and equals `links[b][a]`.
Links: TypeAlias = tuple[tuple[Link, ...], ...]


class _Place(NamedTuple):
    machine: str
    gpu: uuid.UUID | None


class _Answer(NamedTuple):
    """What NVML tells one rank. None is no answer."""

    clique: probes.Clique | None = None
    has_a_link_up: bool | None = None
    nvlink_to: tuple[bool | None, ...] = ()


def find_links(comm: CommBackend, device: torch.device) -> Links:
    """The link between each pair of ranks, as NVML tells it. Collective; all get the same."""

    def locate() -> _Place:
        gpu = probes.gpu_uuid(device.index) if device.type == "cuda" else None
        return _Place(hosts.machine(), gpu)

    places = gather(comm, _STEP, locate)
    answers = [_Answer()] * len(places)
    if len({it.gpu for it in places}) > 1:
        answers = gather(comm, _STEP, lambda: _ask_nvml(device, places[comm.Get_rank()], places))

    def between(a: int, b: int) -> Link:
        here, there, ours, theirs = places[a], places[b], answers[a], answers[b]
        if here == there:
            return Link.LOCAL
        if here.gpu is None or there.gpu is None:
            return Link.UNKNOWN if here.machine == there.machine else Link.NETWORK
        if ours.clique is not None and ours.clique == theirs.clique:
            return Link.NVLINK
        if here.machine != there.machine:
            is_known = None not in (ours.has_a_link_up, theirs.has_a_link_up)
            return Link.NETWORK if is_known else Link.UNKNOWN
        said = ours.nvlink_to[b], theirs.nvlink_to[a]
        if False in (*said, ours.has_a_link_up, theirs.has_a_link_up):
            return Link.PCIE
        return Link.NVLINK if True in said else Link.UNKNOWN

    ranks = range(len(places))
    return tuple(tuple(between(a, b) for b in ranks) for a in ranks)


def _ask_nvml(device: torch.device, own: _Place, places: list[_Place]) -> _Answer:
    def nvlink_to(place: _Place) -> bool | None:
        if place.gpu is None or place.machine != own.machine or place == own:
            return None
        peer = place.gpu
        return probes.answer("answer about a pair", lambda: probes.nvlink_joins(device.index, peer))

    if own.gpu is None:
        return _Answer()
    return _Answer(
        probes.answer("fabric clique", lambda: probes.fabric_clique(device.index)),
        probes.answer("answer about NVLink", lambda: any(probes.nvlink_states(device.index))),
        tuple(map(nvlink_to, places)),
    )


def pairs_joined_by(links: Links, kind: Link) -> str:
    """Such as "ranks 0 and 2, 0 and 3"; empty if there is no such pair."""
    pairs = [
        f"{a} and {b}"
        for a, row in enumerate(links)
        for b, link in enumerate(row)
        if a < b and link is kind
    ]
    rest = len(pairs) - _MOST_PAIRS_NAMED
    more = f" (and {rest} more pairs)" if rest > 0 else ""
    return f"ranks {', '.join(pairs[:_MOST_PAIRS_NAMED])}{more}" if pairs else ""
