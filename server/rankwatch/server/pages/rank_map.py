"""The map of a job's ranks. It has at most a few hundred cells, however large the job is."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import islice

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
    nodes: dict[str, list[Rank]]
    """Every rank that is in view, if they are few enough."""
    blocks: list[Block]
    rows: list[Rank]
    in_view: int


def look(rank: Rank) -> str:
    return "culprit" if rank.culprit else rank.state


def rank_map(ranks: list[Rank], first: int, last: int, node: str | None) -> RankMap:
    totals = Counter(map(look, ranks))
    if node:
        ranks = [rank for rank in ranks if rank.node == node]
    elif ranks and (first > ranks[0].rank or last < ranks[-1].rank):
        ranks = [rank for rank in ranks if first <= rank.rank <= last]
    nodes: dict[str, list[Rank]] = defaultdict(list)
    blocks = []
    if len(ranks) <= MAX_CELLS:
        for rank in ranks:
            nodes[rank.node].append(rank)
    else:
        per_node = sum(rank.node == ranks[0].node for rank in ranks[:MAX_CELLS])
        size = per_node * math.ceil(len(ranks) / per_node / MAX_CELLS)
        for start in range(0, len(ranks), size):
            some = ranks[start : start + size]
            names = " to ".join(dict.fromkeys((some[0].node, some[-1].node)))
            blocks.append(
                Block(
                    some[0].rank,
                    some[-1].rank,
                    min(set(map(look, some)), key=_SEVERITY.index),
                    names,
                )
            )
    rows = ranks
    if len(ranks) > MAX_ROWS:
        # A few of each state and op tell more than the first ones would.
        alike: dict[tuple[str, str], list[Rank]] = defaultdict(list)
        for rank in ranks:
            alike[
                "culprit" if rank.culprit else rank.state, rank.op * (rank.state == "waiting")
            ].append(rank)
        kinds = sorted(alike, key=lambda kind: (_SEVERITY.index(kind[0]), len(alike[kind])))
        samples = (
            rank
            for kind in kinds
            for rank in alike[kind][: MAX_ROWS if kind[0] == "culprit" else 3]
        )
        rows = list(islice(samples, MAX_ROWS))
    return RankMap(
        [(state, totals[state]) for state in _SEVERITY if totals[state]],
        nodes,
        blocks,
        rows,
        len(ranks),
    )
