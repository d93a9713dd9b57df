"""What `mnnvl-memory metrics` serves: the status files of this host, in Prometheus's terms.

It is a process of its own, so it answers when a rank is frozen, and no rank ever listens.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from wsgiref.simple_server import WSGIServer

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from .._identity import Identity
from .._status import read_host

_METRICS = {
    "steps_total": "Dispatches, combines or whole rounds that a workspace has begun.",
    "tokens_total": "This rank's tokens in those.",
    "sent_rows_total": "Tokens that were dispatched to a peer.",
    "sent_bytes_total": "Payload that went to a peer.",
    "wait_seconds_total": "Time waited for a peer to arrive, with a wait that still goes on.",
    "stall_seconds": "How long the present wait has lasted, once that is over a second.",
    "failed": "1 while a workspace holds a fault.",
    "running": "0 while a rank's process is stopped or gives no sign of life.",
    "expert_rows_total": "Rows that an expert of an MoELayer has computed on this rank.",
}
_Sample = tuple[str, Mapping[str, object], float]


def _labels_of(identity: Identity) -> tuple[int, str]:
    """Jobs share hosts and rank numbers, so it takes the process to tell a rank."""
    return identity.rank, f"{identity.host}:{identity.pid}" if identity.host else ""


def _rank_labels(entry: Mapping[str, Any]) -> dict[str, object]:
    return dict(zip(("rank", "process"), _labels_of(Identity(**entry["rank"])), strict=True))


def _workspace_samples(entry: Mapping[str, Any]) -> Iterator[_Sample]:
    rank, counts, is_running = _rank_labels(entry), entry["counts"], entry["process"] == "running"
    own = {**rank, "workspace": entry["kind"], "name": entry["given_name"], "id": entry["id"]}
    is_stalled = entry["wait"] and is_running and not entry["fault"]
    yield "running", rank, is_running
    yield "failed", own, bool(entry["fault"])
    yield "stall_seconds", own, entry["wait"]["seconds"] if is_stalled else 0
    yield "tokens_total", own, counts["tokens"]
    for step, protocol, count in counts["steps"]:
        yield "steps_total", {**own, "step": step, "protocol": protocol}, count
    columns = (counts[it] for it in ("peers", "rows", "bytes", "waited_sec"))
    for peer, rows, sent, waited_sec in zip(*columns, strict=True):
        number, process = _labels_of(Identity(*peer))
        pair = {**own, "peer": number, "peer_process": process}
        if any(counts["rows"]):  # An all-reduce dispatches nothing, and series are costly.
            yield "sent_rows_total", pair, rows
        if (number, process) != (rank["rank"], rank["process"]):
            yield "sent_bytes_total", pair, sent
            yield "wait_seconds_total", pair, waited_sec


def _samples(report: Mapping[str, Any]) -> Iterator[_Sample]:
    for workspace in report["workspaces"]:
        yield from _workspace_samples(workspace)
    for layer in report["layers"]:
        own = {**_rank_labels(layer), "layer": layer["number"]}
        for expert, rows in layer["load"]:
            yield "expert_rows_total", {**own, "expert": expert}, rows


def _text(value: object) -> str:
    """One name that UTF-8 cannot hold would otherwise fail the whole scrape."""
    return str(value).encode(errors="backslashreplace").decode()


class HostCollector(Collector):
    """The ranks of this user on this host, or those of `pids`, as they are at each scrape."""

    def __init__(self, pids: Sequence[int] = ()) -> None:
        self._pids = pids

    def collect(self) -> Iterator[Metric]:
        families = {}
        for name, meaning in _METRICS.items():
            kind = "counter" if name.endswith("_total") else "gauge"
            families[name] = Metric(f"mnnvl_{name.removesuffix('_total')}", meaning, kind)
        samples = _samples(read_host(self._pids))
        # A series may stand only once, and a rank has several workspaces.
        series = {(name, tuple(it.items())): value for name, it, value in samples}
        for (name, labels), value in series.items():
            texts = {label: _text(it) for label, it in labels}
            families[name].add_sample(f"mnnvl_{name}", texts, value)
        yield from families.values()


def listen(address: str, port: int, pids: Sequence[int]) -> WSGIServer:
    """Serve on a thread, until the result's `shutdown`."""
    registry = CollectorRegistry()
    registry.register(HostCollector(pids))
    return start_http_server(port, address, registry)[0]
