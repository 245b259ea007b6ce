"""What the diagnosis returns."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from rankwatch.diagnosis.snapshot import Pause

Kind = Literal[
    "mismatch",
    "deadlock",
    "crashed",
    "blocked",
    "frozen",
    "node_lost",
    "rendezvous",
    "device",
    "transport",
    "unexplained",
    "slow",
    "straggler",
]
WARNINGS: frozenset[Kind] = frozenset({"slow", "straggler"})
Suspect = Literal["code", "hardware", "environment", "unknown"]
State = Literal[
    "starting",
    "running",
    "waiting",
    "stalled",
    "suspended",
    "finished",
    "failed",
    "cancelled",
    "lost",
]


LIVE_STATES: tuple[State, ...] = ("starting", "running", "waiting", "stalled", "suspended")


class Link(Struct, frozen=True):
    """Ranks that wait, in one op, for other ranks."""

    waiters: tuple[int, ...]
    op: str
    awaited: tuple[int, ...]


class Verdict(Struct, frozen=True):
    kind: Kind
    culprits: tuple[int, ...]
    culprit_nodes: tuple[str, ...]
    waiting: tuple[int, ...]
    op: str | None
    summary: str
    evidence: tuple[str, ...]
    advice: str
    suspect: Suspect
    site: str | None = None
    """The culprit's FILE:LINE."""
    links: tuple[Link, ...] = ()
    stalled_seconds: float = 0
    watchdog_seconds: float | None = None
    """Until the op's timeout ends the job."""
    origin: str | None = None
    """Where the ranks' call sites parted, before a mismatch."""
    history_of: tuple[int, ...] = ()
    """Ranks whose past call sites would tell more."""


class Hold(Struct, frozen=True):
    """No verdict yet, and no later rule may give one."""

    state: State
    note: str = ""
    """One line for the dashboard."""


class Assessment(Struct, frozen=True):
    state: State
    note: str = ""
    verdict: Verdict | None = None
    pauses: Mapping[Pause, float] = {}
    """The pauses in progress, to be learnt if the job comes back."""
    waits: Mapping[int, str] = {}
    """The op that each waiting rank is in."""
