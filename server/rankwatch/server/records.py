"""What is stored and served. The API's schema is made from these classes."""

import secrets
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Generic, Literal, TypeVar

from rankwatch.diagnosis.verdict import Kind, State, Suspect

Item = TypeVar("Item")
RankState = Literal[
    "starting", "advancing", "waiting", "busy", "idle", "stopped", "silent", "ended", "failed"
]
Scope = Literal["agent", "read", "admin"]
EventType = Literal["incident.opened", "incident.updated", "incident.resolved"]
JOB_ENDED, JOB_LOST = "the job ended", "the job was never heard of again"


def new_id() -> str:
    """Unique everywhere, and later ones sort later."""
    return f"{time.time_ns() // 1000:013x}{secrets.token_hex(4)}"


def utc_now() -> datetime:
    return datetime.now(UTC)


@dataclass(slots=True)
class Page(Generic[Item]):
    items: list[Item]
    next_cursor: str | None = None


@dataclass(slots=True)
class Job:
    id: str
    name: str
    owner: str
    command: str
    started_at: datetime
    updated_at: datetime
    state: State = "starting"
    note: str = ""
    """The verdict in one line, or what the job is doing."""
    attempt: int = 1
    world_size: int = 0
    ranks_reporting: int = 0
    node_count: int = 0
    progress_at: datetime | None = None
    ended_at: datetime | None = None
    exit_code: int | None = None
    incident_id: str | None = None
    """The latest incident, while it is open or if the job ended with it."""


@dataclass(slots=True)
class Attempt:
    number: int
    started_at: datetime


@dataclass(slots=True)
class Node:
    name: str
    exit_code: int | None = None
    facts: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class Counter:
    group: str
    name: str
    seq: int


@dataclass(slots=True)
class Rank:
    rank: int
    node: str
    pid: int
    state: RankState
    culprit: bool
    op: str
    """The op that it waits in, or else its last one."""
    still_seconds: float
    cpu: float
    bytes_per_second: float
    device: str = ""
    counters: list[Counter] = field(default_factory=list)


@dataclass(slots=True)
class Sample:
    """A job's progress. Ops are a rank's sequence numbers, added up over its groups."""

    at: datetime
    attempt: int
    least_ops: int
    most_ops: int
    ops: int | None = None
    """This and the next two are one rank's, when one is asked for."""
    cpu: float | None = None
    bytes_per_second: float | None = None


@dataclass(slots=True)
class Link:
    waiters: list[int]
    op: str
    awaited: list[int]


@dataclass(slots=True)
class Incident:
    id: str
    job_id: str
    job_name: str
    kind: Kind
    severity: Literal["critical", "warning"]
    url: str | None
    opened_at: datetime
    resolved_at: datetime | None
    culprits: list[int]
    culprit_nodes: list[str]
    waiting: list[int]
    op: str | None
    summary: str
    evidence: list[str]
    advice: str
    suspect: Suspect
    owner: str = ""
    attempt: int = 1
    site: str | None = None
    links: list[Link] = field(default_factory=list)
    began_at: datetime | None = None
    watchdog_at: datetime | None = None
    """When the op's timeout will end the job."""
    gpus: int = 0
    """How many stand idle."""
    resolution: str | None = None
    dump_id: str | None = None
    acknowledged_at: datetime | None = None
    expected: bool = False


@dataclass(slots=True)
class Event:
    at: datetime
    text: str


@dataclass(slots=True)
class Delivery:
    id: str
    incident_id: str
    endpoint: str
    """Its format and host. The URL is a secret."""
    type: str
    state: Literal["pending", "sent", "failed"]
    tries: int
    outcome: str
    next_at: datetime


@dataclass(slots=True, frozen=True)
class Frame:
    file: str
    line: int
    function: str


@dataclass(slots=True)
class Stack:
    """One stack, and all the ranks that have it."""

    ranks: list[int]
    task: str
    waits_on: str
    holds_gil: bool
    frames: list[Frame]
    """Innermost first."""


@dataclass(slots=True)
class Gap:
    ranks: list[int]
    reason: str


@dataclass(slots=True)
class DumpSummary:
    id: str
    job_id: str
    taken_at: datetime
    asked: int
    answered: int


@dataclass(slots=True)
class Dump(DumpSummary):
    stacks: list[Stack] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)


@dataclass(slots=True)
class SavedIncident:
    """An incident as one file, which `rankwatch explain` reads."""

    rankwatch_incident: int
    incident: Incident
    timeline: list[Event]
    dump: Dump | None


@dataclass(slots=True)
class NodeRecord:
    name: str
    incidents: int
    last_at: datetime
    kinds: list[str]


@dataclass(slots=True)
class Token:
    id: str
    name: str
    scope: Scope
    created_at: datetime
