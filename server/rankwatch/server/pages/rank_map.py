"""The map of a job's ranks. It has at most a few hundred cells, however large the job is."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from rankwatch.server.rank_table import RankTable, Row
from rankwatch.server.records import Rank

MAX_CELLS = 256
MAX_ROWS = 16
# The worst state in a block of ranks is the one that it shows.
_SEVERITY = (
    "culprit",
    "failed",
    "stopped",
    "silent",
    "idle",
    "busy",
    "waiting",
    "starting",
    "advancing",
    "ended",
)


@dataclass
class Block:
    first: int
    last: int
    look: str
    nodes: str


@dataclass
class RankMap:
    counts: list[tuple[str, int]]
    nodes: dict[str, list[Row]]
    """Every rank that is in view, if they are few enough."""
    blocks: list[Block]
    rows: list[Rank]
    in_view: int


def _looks(rows: list[Row]) -> list[str]:
    return ["culprit" if row.culprit else row.state for row in rows]


def rank_map(table: RankTable, first: int, last: int, node: str | None) -> RankMap:
    totals = Counter(_looks(table.rows))
    rows = table.rows[table.position(first) : table.position(last + 1)]
    rows = [row for row in table.rows if row.node == node] if node else rows
    nodes: dict[str, list[Row]] = defaultdict(list)
    for row in rows if len(rows) <= MAX_CELLS else ():
        nodes[row.node].append(row)
    return RankMap(
        [(state, totals[state]) for state in _SEVERITY if totals[state]],
        nodes,
        list(_blocks(rows)) if len(rows) > MAX_CELLS else [],
        list(map(table.record, _samples(rows) if len(rows) > MAX_ROWS else rows)),
        len(rows),
    )


def _blocks(rows: list[Row]) -> Iterator[Block]:
    per_node = sum(row.node == rows[0].node for row in rows[:MAX_CELLS])
    size = per_node * math.ceil(len(rows) / per_node / MAX_CELLS)
    for start in range(0, len(rows), size):
        some = rows[start : start + size]
        names = " to ".join(dict.fromkeys((some[0].node, some[-1].node)))
        yield Block(some[0].rank, some[-1].rank, min(set(_looks(some)), key=_SEVERITY.index), names)


def _samples(rows: list[Row]) -> Iterator[Row]:
    """A few of each state and op tell more than the first ones would."""
    alike: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for look, row in zip(_looks(rows), rows, strict=True):
        alike[look, row.op if row.state == "waiting" else ""].append(row)
    kinds = sorted(alike, key=lambda kind: (_SEVERITY.index(kind[0]), len(alike[kind])))
    some = (row for kind in kinds for row in alike[kind][: MAX_ROWS if kind[0] == "culprit" else 3])
    return islice(some, MAX_ROWS)
