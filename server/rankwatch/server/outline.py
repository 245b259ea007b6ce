"""Summaries of a job's ranks that stay small, however many ranks it has."""

import time
from collections import defaultdict
from dataclasses import dataclass, field

from rankwatch.diagnosis.snapshot import Snapshot
from rankwatch.diagnosis.wording import printable, rank_list
from rankwatch.server.rank_table import RankTable, Row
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
    """The unfinished and then the finished, newest first. Known only while it stands still."""
    output: list[str] = field(default_factory=list)
    """Its node's latest distinct lines, without those known to be another rank's."""
    silent_seconds: float | None = None


def groups_of(table: RankTable, start: int, limit: int) -> Page[GroupProgress]:
    order = table.groups_by_interest
    groups = [_group(table, key) for key in order[start : start + limit]]
    return Page(groups, str(start + limit) if len(order) > start + limit else None)


def _group(table: RankTable, key: str) -> GroupProgress:
    name, members = table.name_of(key), table.members[key]
    suffix = f" of group {name}"
    alike: dict[tuple[int, str], list[Row]] = defaultdict(list)
    for seq, row in zip(table.seqs_in(key), members, strict=True):
        alike[seq, row.op if row.state == "waiting" and row.op.endswith(suffix) else ""].append(row)
    buckets = [
        Bucket(
            seq,
            op.removesuffix(suffix),
            len(rows),
            rank_list([row.rank for row in rows]),
            any(row.culprit for row in rows),
        )
        for (seq, op), rows in sorted(alike.items())[:MAX_BUCKETS]
    ]
    return GroupProgress(key, name, len(members), buckets, len(alike) - len(buckets))


def rank_detail(table: RankTable, number: int, seen: Snapshot | None) -> RankDetail | None:
    index = table.position(number)
    if index == len(table.rows) or table.rows[index].rank != number:
        return None
    rank = table.record(table.rows[index])
    peers = ((counter, table.seqs_in(counter.group)) for counter in rank.counters)
    detail = RankDetail(rank, [Standing(c.name, c.seq, min(seqs), max(seqs)) for c, seqs in peers])
    if seen and (live := seen.ranks.get(number)):
        pending, finished = (
            (live.inspection.pending, live.inspection.finished) if live.inspection else ((), ())
        )
        ops = sorted(
            [(op, False) for op in pending] + [(op, True) for op in finished],
            key=lambda pair: (pair[1], -pair[0].order),
        )
        detail.recent_ops = [
            RecentOp(
                f"{op.name} #{op.seq}" if op.seq else op.name,
                table.name_of(op.group),
                op.sizes,
                done,
            )
            for op, done in ops[:MAX_RECENT_OPS]
        ]
        own = [printable(line.text) for line in live.node.output if line.pid in (0, rank.pid)]
        detail.output, detail.facts = own[-MAX_OUTPUT_LINES:], dict(live.node.facts)
        detail.silent_seconds = round(time.monotonic() - live.node.heard_at, 1)
    return detail
