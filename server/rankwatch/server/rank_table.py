"""All of a job's ranks, in a form that is cheap to build and to store.

Only the few ranks that are shown become records.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from msgspec import Struct

from rankwatch.server import records


class Row(Struct, gc=False):
    rank: int
    node: str
    pid: int
    state: records.RankState
    culprit: bool
    op: str
    """Empty where only the counters tell."""
    still_seconds: float
    cpu: float
    bytes_per_second: float
    device: str = ""
    groups: tuple[str, ...] = ()
    seqs: tuple[int, ...] = ()
    """One for each of `groups`."""


@dataclass
class RankTable:
    rows: list[Row]
    """In the order of the ranks."""
    group_names: Mapping[str, str]

    def position(self, rank: int) -> int:
        """Of this rank's row, or else of the next one's."""
        return bisect_left(self.rows, rank, key=lambda row: row.rank)

    def name_of(self, group: str) -> str:
        return self.group_names.get(group, group)

    def record(self, row: Row) -> records.Rank:
        counters = [
            records.Counter(group, self.name_of(group), seq)
            for group, seq in zip(row.groups, row.seqs, strict=True)
        ]
        busiest = max(counters, key=lambda counter: counter.seq, default=None)
        return records.Rank(
            row.rank,
            row.node,
            row.pid,
            row.state,
            row.culprit,
            row.op or (f"#{busiest.seq} of group {busiest.name}" if busiest else ""),
            round(row.still_seconds, 1),
            row.cpu,
            row.bytes_per_second,
            row.device,
            counters,
        )

    @cached_property
    def members(self) -> Mapping[str, list[Row]]:
        found = defaultdict(list)
        for row in self.rows:
            for group in row.groups:
                found[group].append(row)
        return found

    def seqs_in(self, group: str) -> list[int]:
        """One for each of its members."""
        return [row.seqs[row.groups.index(group)] for row in self.members[group]]

    @cached_property
    def groups_by_interest(self) -> list[str]:
        """The culprits' groups, then those whose ranks differ, then the rest."""
        troubled = {group for row in self.rows if row.culprit for group in row.groups}
        numbers = Counter[str]()
        # Ranks that advance are sampled at different times, so their numbers differ anyway.
        if any(row.state == "waiting" for row in self.rows):
            pairs = set(chain.from_iterable(zip(r.groups, r.seqs, strict=False) for r in self.rows))
            numbers.update(group for group, _ in pairs)
        return sorted(self.members, key=lambda key: (key not in troubled, numbers[key] < 2))
