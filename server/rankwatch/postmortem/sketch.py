"""A snapshot put together from files, in which everything has stood still for long enough."""

from dataclasses import dataclass, field

from rankwatch.diagnosis.snapshot import Node, Rank, Snapshot
from rankwatch.wire.messages import Settings
from rankwatch.wire.observations import (
    Ending,
    Group,
    Inspection,
    Line,
    Op,
    Process,
    Pulse,
    Standstill,
    Startup,
)

NOW = 1e6
_STILL_SECONDS = 1e5


@dataclass
class Sketch:
    ops: dict[int, tuple[list[Op], list[Op]]] = field(default_factory=dict)
    """The unfinished and the finished ops of each rank that the files tell of."""
    endings: dict[int, tuple[Ending, float]] = field(default_factory=dict)
    """Each with a time, of which only the order means anything."""
    groups: dict[str, Group] = field(default_factory=dict)
    hosts: dict[int, str] = field(default_factory=dict)
    lines: list[tuple[int | None, str, str]] = field(default_factory=list)
    """Known messages, with their rank and host as far as the log gives them."""
    startups: dict[str, Startup] = field(default_factory=dict)
    lost_nodes: list[str] = field(default_factory=list)
    world_size: int = 0

    def snapshot(self) -> Snapshot:
        numbers = sorted({*self.ops, *self.endings})
        nodes = self._nodes(numbers)
        nodes |= {name: Node(name, NOW - _STILL_SECONDS) for name in self.lost_nodes}
        size = max(self.world_size, numbers[-1] + 1 if numbers else 0)
        ranks = {
            number: self._rank(number, nodes[self.hosts.get(number, "")], size)
            for number in numbers
        }
        return Snapshot(
            ranks,
            self.groups,
            tuple(nodes.values()),
            size,
            Settings(1.0, _STILL_SECONDS * 2),
            source="files",
            final=True,
        )

    def _nodes(self, numbers: list[int]) -> dict[str, Node]:
        output: dict[str, list[Line]] = {
            name: [] for name in (*(self.hosts.get(n, "") for n in numbers), *self.startups)
        }
        for rank, host, text in self.lines:
            name = host or (self.hosts.get(rank, "") if rank is not None else "")
            # A line of no known origin may be any node's.
            for each in [name] if name or not output else list(output)[:64]:
                output.setdefault(each, []).append(Line(text, 0))
        return {
            name: Node(
                name, NOW, startup=self.startups.get(name), output=tuple(lines), output_at=NOW
            )
            for name, lines in output.items()
        }

    def _rank(self, number: int, node: Node, size: int) -> Rank:
        pending, finished = self.ops.get(number, ([], []))
        ending, at = self.endings.get(number, (None, 0))
        pulse = Pulse(
            0, "S", 0, _STILL_SECONDS, (), standstill=Standstill(_STILL_SECONDS, (), _STILL_SECONDS)
        )
        inspection = Inspection(
            0, 0, answered=True, pending=tuple(pending), finished=tuple(finished)
        )
        return Rank(
            number,
            node,
            Process(0, number, size, "joined"),
            pulse,
            inspection,
            NOW,
            ending,
            NOW - _STILL_SECONDS + at,
        )
