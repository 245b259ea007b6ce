"""All that is known of a job at one moment. Times are on one clock, the observer's."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from msgspec import Struct

from rankwatch.wire.messages import Exit, Settings
from rankwatch.wire.observations import (
    Ending,
    Group,
    Hardware,
    Inspection,
    Launch,
    Line,
    Pace,
    Process,
    Pulse,
    Startup,
)


class Node(Struct, frozen=True, gc=False):
    """What one agent watches. Under srun each task has its own, so names can repeat."""

    name: str
    heard_at: float
    suspended: bool = False
    launch: Launch | None = None
    startup: Startup | None = None
    output: tuple[Line, ...] = ()
    output_at: float = 0
    exit: Exit | None = None
    agent: str = ""
    facts: Mapping[str, str] = {}
    hardware: Hardware = Hardware()
    hardware_at: float = 0
    sees_signals: bool = True


class Rank(Struct, frozen=True, gc=False):
    number: int
    node: Node
    process: Process
    pulse: Pulse
    inspection: Inspection | None = None
    """Only one that was taken during the present standstill."""
    inspected_at: float = 0
    ending: Ending | None = None
    ended_at: float = 0
    paces: tuple[Pace, ...] = ()

    @property
    def still_since(self) -> float:
        return self.node.heard_at - self.pulse.still_seconds

    def counter(self, group: str) -> int | None:
        groups, counters = self.process.groups, self.pulse.counters
        index = groups.index(group) if group in groups else len(counters)
        return counters[index] if index < len(counters) else None


class Pause(NamedTuple):
    """A place at which a rank held the job up."""

    site: str
    working: bool


class Snapshot(Struct, frozen=True):
    ranks: Mapping[int, Rank]
    groups: Mapping[str, Group]
    nodes: tuple[Node, ...]
    world_size: int
    settings: Settings = Settings()
    learnt: Mapping[Pause, float] = {}
    """The longest pause, in seconds, that the job has come back from at each place."""
    duplicates: tuple[Rank, ...] = ()
    """Further processes that claim a number in `ranks`."""
    resumed_at: float = float("-inf")
    """Time before this, when the job was suspended or nobody watched, does not count."""
    source: Literal["agents", "stacks", "files"] = "agents"
    """A brief look at stacks does not show when a stall began, and files show no durations."""
    weigh_paces: bool = True
    """Whether to look for stragglers, which is most of the cost of a large healthy job."""
    final: bool = False
    """Nothing more will be learnt, so a verdict that waits for evidence must be given now."""
