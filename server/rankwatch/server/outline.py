"""Summaries of a job's ranks that stay small, however many ranks it has."""

import time
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field

from rankwatch.diagnosis.snapshot import Snapshot
from rankwatch.diagnosis.wording import printable, rank_list
from rankwatch.server.records import Page, Rank

MAX_BUCKETS = 6
MAX_RECENT_OPS = 12
MAX_OUTPUT_LINES = 25


@dataclass(slots=True)
class Bucket:
    seq: int
    op: str
    count: int
    ranks: str
    has_culprit: bool


@dataclass(slots=True)
class GroupProgress:
    id: str
    name: str
    size: int
    buckets: list[Bucket]
    """Lowest number first."""
    more_buckets: int


@dataclass(slots=True)
class RecentOp:
    op: str
    group: str
    sizes: str
    finished: bool


@dataclass(slots=True)
class Standing:
    group: str
    seq: int
    least: int
    most: int


@dataclass(slots=True)
class RankDetail:
    rank: Rank
    standings: list[Standing]
    """Its sequence numbers beside those of its peers."""
    facts: dict[str, str] = field(default_factory=dict)
    """Its node's versions and settings."""
    recent_ops: list[RecentOp] = field(default_factory=list)
    """Known only while the rank stands still."""
    output: list[str] = field(default_factory=list)
    """Its node's latest distinct lines, without those known to be another rank's."""
    silent_seconds: float | None = None


_Grouping = list[tuple[str, str, dict[int, list[Rank]]]]
_last_grouped: tuple[list[Rank], _Grouping] = [], []


def groups_of(ranks: list[Rank], start: int, limit: int) -> Page[GroupProgress]:
    global _last_grouped
    if _last_grouped[0] is not ranks:  # A large job's rows serve many requests.
        _last_grouped = ranks, _grouped(ranks)
    order = _last_grouped[1]
    groups = [_group(*each) for each in order[start : start + limit]]
    return Page(groups, str(start + limit) if len(order) > start + limit else None)


def _grouped(ranks: list[Rank]) -> _Grouping:
    by_group: dict[str, dict[int, list[Rank]]] = defaultdict(lambda: defaultdict(list))
    names: dict[str, str] = {}
    troubled: set[str] = set()
    for rank in ranks:
        for counter in rank.counters:
            by_group[counter.group][counter.seq].append(rank)
            names[counter.group] = counter.name
        if rank.culprit:
            troubled.update(counter.group for counter in rank.counters)
    # Ranks that advance are sampled at different times, so their numbers differ anyway.
    stalled = any(rank.state == "waiting" for rank in ranks)
    order = sorted(
        by_group, key=lambda key: (key not in troubled, not (stalled and len(by_group[key]) > 1))
    )
    return [(key, names[key], by_group[key]) for key in order]


def _group(key: str, name: str, by_seq: dict[int, list[Rank]]) -> GroupProgress:
    alike: dict[tuple[int, str], list[Rank]] = defaultdict(list)
    suffix = f" of group {name}"
    for seq, ranks in by_seq.items():
        for rank in ranks:
            waits_here = rank.state == "waiting" and rank.op.endswith(suffix)
            alike[seq, rank.op.removesuffix(suffix) if waits_here else ""].append(rank)
    buckets = [
        Bucket(seq, op, len(ranks), rank_list(r.rank for r in ranks), any(r.culprit for r in ranks))
        for (seq, op), ranks in sorted(alike.items())[:MAX_BUCKETS]
    ]
    return GroupProgress(
        key, name, sum(map(len, by_seq.values())), buckets, len(alike) - len(buckets)
    )


def rank_detail(ranks: list[Rank], number: int, seen: Snapshot | None) -> RankDetail | None:
    index = bisect_left(ranks, number, key=lambda rank: rank.rank)
    if index == len(ranks) or ranks[index].rank != number:
        return None
    rank = ranks[index]
    peers: dict[str, list[int]] = {counter.group: [] for counter in rank.counters}
    for other in ranks:
        for counter in other.counters:
            if counter.group in peers:
                peers[counter.group].append(counter.seq)
    detail = RankDetail(
        rank,
        [Standing(c.name, c.seq, min(peers[c.group]), max(peers[c.group])) for c in rank.counters],
    )
    if seen and (live := seen.ranks.get(number)):
        names = {counter.group: counter.name for counter in rank.counters}
        pending, finished = (
            (live.inspection.pending, live.inspection.finished) if live.inspection else ((), ())
        )
        ops = sorted(
            [(op, False) for op in pending] + [(op, True) for op in finished],
            key=lambda pair: pair[0].age_seconds,
        )
        detail.recent_ops = [
            RecentOp(
                f"{op.name} #{op.seq}" if op.seq else op.name,
                names.get(op.group, ""),
                op.sizes,
                done,
            )
            for op, done in ops[:MAX_RECENT_OPS]
        ]
        own = [printable(line.text) for line in live.node.output if line.pid in (0, rank.pid)]
        detail.output, detail.facts = own[-MAX_OUTPUT_LINES:], dict(live.node.facts)
        detail.silent_seconds = round(time.monotonic() - live.node.heard_at, 1)
    return detail
