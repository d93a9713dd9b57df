"""What `mnnvl-memory status` shows: who waits for whom, and where those waits end."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rich.table import Table
from rich.text import Text

from .._activity import RECENT_SEC
from .._identity import Identity, ranks_text
from .._status import SECTIONS, VERSION

_MOST_NAMED = 4
# Shares of the time: of waits that are worth showing, and of those that make a rank slow.
_SHOWN_SHARE, _SLOW_SHARE = 0.01, 0.1
_STATES = {
    "stopped": "its process is stopped",
    "silent": "its process runs no Python threads: it is frozen, or something holds the GIL",
    "running": "it runs and waits for no peer, so it is busy or blocked outside these workspaces",
}


class _Rank(NamedTuple):
    identity: Identity
    process: str
    suspects: list[Identity]
    has_failed: bool


def merge(files: Iterable[Path]) -> dict[str, Any]:
    """What `status --json` printed on several hosts, as one report."""
    merged: dict[str, Any] = {name: [] for name in ("hosts", *SECTIONS)}
    for file in files:
        try:
            report = json.loads(file.expanduser().read_bytes())
            if (version := report["version"]) != VERSION:
                raise ValueError(f"it has version {version!r}, and this release reads {VERSION}")
            as_table(report), summarise(report)  # Only reading it finds a value of the wrong type.
            for name, entries in merged.items():
                entries += report[name]
        except (ValueError, LookupError, TypeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{file} is not from `mnnvl-memory status --json`: {cause}") from error
    return {**merged, "hosts": sorted(set(map(str, merged["hosts"])))}


def _key(identity: Identity) -> Identity:
    """A process is one rank, even if its groups have given it several numbers."""
    return identity if identity.is_thread else identity._replace(rank=0)


def _ranks_of(report: Mapping[str, Any]) -> dict[Identity, _Rank]:
    ranks: dict[Identity, _Rank] = {}
    for workspace in report["workspaces"]:
        identity, process = Identity(**workspace["rank"]), workspace["process"]
        rank = ranks.get(_key(identity), _Rank(identity, process, [], False))
        if workspace["wait"] and process == "running":  # A frozen one's last words are stale.
            rank.suspects.extend(Identity(**it) for it in workspace["wait"]["suspects"])
        ranks[_key(identity)] = rank._replace(
            has_failed=rank.has_failed or bool(workspace["fault"])
        )
    return ranks


def _who(identity: Identity) -> str:
    return f"rank {identity.rank} (pid {identity.pid} on {identity.host})"


def _explain(culprit: Identity, rank: _Rank | None, hosts: list[str]) -> str:
    who = _who(culprit)
    if rank is None and {culprit.host, f"{culprit.host}:{culprit.pid}"}.isdisjoint(hosts):
        if any(it.startswith(f"{culprit.host}:") for it in hosts):
            return f"the waits lead to {who}: add --pid {culprit.pid}"
        return f"the waits lead to {who}: add the output of `status --json` on that host"
    if rank is None:
        return f"{who} is gone: it has ended, or has destroyed its workspaces"
    if rank.has_failed and rank.process == "running":
        return f"{who} is stuck: a round has failed on it, and its log says why"
    return f"{who} is stuck: {_STATES[rank.process]}"


def conclude(report: Mapping[str, Any]) -> tuple[list[int], str]:
    """The ranks at which the waits end, and one line that says so. It is empty if all is well."""
    ranks = _ranks_of(report)
    waiting = {key: rank for key, rank in ranks.items() if rank.suspects}
    awaited = {_key(it): it for rank in waiting.values() for it in rank.suspects}
    frozen = {key: rank.identity for key, rank in ranks.items() if rank.process != "running"}
    ends = {key: it for key, it in awaited.items() if key not in waiting}
    # A rank that runs may be blocked, in another library, by a frozen one.
    if not ends or any(key in ranks and key not in frozen for key in ends):
        ends |= frozen
    if ends:  # The surest come first.
        order = sorted(ends, key=lambda key: (key in ranks and key not in frozen, ends[key].rank))
        lines = [
            _explain(ends[key], ranks.get(key), report["hosts"]) for key in order[:_MOST_NAMED]
        ]
        if rest := order[_MOST_NAMED:]:
            lines.append(f"waits also end at {ranks_text(ends[key].rank for key in rest)}")
        return sorted(it.rank for it in ends.values()), "; ".join(lines)
    if awaited:
        circle = sorted(it.rank for it in awaited.values())
        cause = "they are in different collectives, or a round has failed on them"
        return circle, f"{ranks_text(circle)} wait for each other: {cause}"
    if failed := sorted(rank.identity.rank for rank in ranks.values() if rank.has_failed):
        return failed, f"a round has failed on {ranks_text(failed)}: the log says why"
    if any(it["wait"] for it in report["workspaces"]):
        return [], "ranks wait on raw workspaces, which do not know their peers' processes"
    if not ranks:
        return [], f"no process of this user has a workspace on {', '.join(report['hosts'])}"
    return [], ""


def _shares_of(workspace: Mapping[str, Any]) -> dict[Identity, float]:
    """The share of the last seconds for which it has waited for each peer."""
    counts = workspace["counts"]
    return dict(zip((Identity(*it) for it in counts["peers"]), counts["waited_share"], strict=True))


def find_slow(report: Mapping[str, Any]) -> tuple[list[int], str]:
    """The ranks that keep others waiting, the worst first, and one line about them.

    A rank that is late because it has waited itself only passes that on, so its own waits are taken
    off those for it. The rule in docs/monitoring.md does the same.
    """
    identities: dict[Identity, Identity] = {}
    own = defaultdict[Identity, float](float)
    by_waiter = defaultdict[Identity, defaultdict[Identity, float]](lambda: defaultdict(float))
    # A file that was given twice counts once.
    for entry in {(Identity(**it["rank"]), it["id"]): it for it in report["workspaces"]}.values():
        waiter, shares = _key(Identity(**entry["rank"])), _shares_of(entry)
        own[waiter] += max(shares.values(), default=0)
        for peer, share in shares.items():
            if peer.host:  # A raw workspace does not know who its peers are.
                identities[_key(peer)] = peer
                by_waiter[_key(peer)][waiter] += share
    caused = {key: max(shares.values()) for key, shares in by_waiter.items()}
    lateness = {key: share - own.get(key, 0) for key, share in caused.items()}
    slow = sorted(
        (it for it in caused if lateness[it] >= _SLOW_SHARE), key=lambda it: -lateness[it]
    )
    if not slow:
        return [], ""
    worst, numbers = slow[0], [identities[it].rank for it in slow]
    if worst not in own:
        return numbers, _explain(identities[worst], None, report["hosts"])
    line = (
        f"{_who(identities[worst])} is slow: in the last {RECENT_SEC} s a peer waited for it "
        f"{min(caused[worst], 1):.0%} of the time, and it waited {own[worst]:.0%}"
    )
    return numbers, f"{line}; waits also end at {ranks_text(numbers[1:])}" if slow[1:] else line


def summarise(report: Mapping[str, Any]) -> dict[str, Any]:
    stuck, line = conclude(report)
    slow, line = ([], line) if line else find_slow(report)
    return {"stuck": stuck, "slow": slow, "conclusion": line or "no rank is stuck or slow"}


def _rounds(workspace: Mapping[str, Any]) -> str:
    counts, by_step = workspace["counts"], defaultdict[str, int](int)
    for step, _, count in counts["steps"]:
        by_step[step] += count
    if counts["idle_sec"] is None or not any(by_step.values()):
        return "none"
    done = ", ".join(f"{step} {count}" for step, count in by_step.items() if count)
    return f"{done}: " + ("now" if counts["idle_sec"] < 2 else f"{counts['idle_sec']} s ago")


def _doing(workspace: Mapping[str, Any]) -> str:
    parts = [] if workspace["process"] == "running" else [workspace["process"]]
    if workspace["fault"]:
        parts.append(f"failed ({workspace['fault']})")
    if wait := workspace["wait"]:
        verb = "waited" if parts else "has waited"
        parts.append(
            f"{verb} {wait['seconds']} s for {wait['for']} in the {wait['phase']} phase of round "
            f"{wait['round']}"
        )
    share, peer = max(((v, k.rank) for k, v in _shares_of(workspace).items()), default=(0, 0))
    if not parts and share >= _SHOWN_SHARE:
        return f"waits {share:.0%} of the time for rank {peer}"
    return ", ".join(parts) or "not waiting"


def as_table(report: Mapping[str, Any]) -> Table:
    table = Table()
    for heading in ("Rank", "Host", "Pid", "Workspace", "Last begun", "State"):
        table.add_column(heading, overflow="fold")
    rows = [
        (*Identity(**it["rank"])[:3], it["name"], _rounds(it), _doing(it))
        for it in report["workspaces"]
    ]
    for row in sorted(set(rows)):
        table.add_row(*(Text(str(cell)) for cell in row))
    return table
