"""What can be seen of a rank. The diagnosis reads these same types, from a live job or a file."""

from itertools import chain
from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_RANKS = 1 << 20

RankNumber = Annotated[int, Meta(ge=0, lt=MAX_RANKS)]
Bound = Annotated[int, Meta(ge=-MAX_RANKS, le=2 * MAX_RANKS)]
Runs = tuple[tuple[Bound, Bound, Bound], ...]
Phase = Literal["starting", "joining", "joined", "left"]


def ranks_in(runs: Runs) -> list[int]:
    return list(chain.from_iterable(range(start, stop, step or 1) for start, stop, step in runs))


class Frame(Struct, frozen=True, array_like=True, gc=False):
    file: str
    line: int
    function: str


Stack = tuple[Frame, ...]
"""Innermost frame first."""


class Group(Struct, frozen=True):
    id: str
    name: str
    backend: str
    runs: Runs
    timeout_seconds: float


class Op(Struct, frozen=True, omit_defaults=True):
    """A collective, a transfer, or a set-up call such as `new_group`."""

    name: str
    group: str = ""
    """Empty for a set-up call, and where the group cannot be seen."""
    seq: int = 0
    """The collective's number in its group; 0 where no recorder numbered it."""
    p2p: bool = False
    peer: int | None = None
    runs: Runs = ()
    """The members of the group that a `new_group` makes."""
    sizes: str = ""
    elements: int = 0
    dtype: str = ""
    order: int = 0
    """Its place among the rank's ops. The transfers of one batch share a place."""
    overtaken: bool = False
    """Whether the rank has finished a later op."""
    started: bool = False
    """Whether the GPU has reached it. Known only with TORCH_NCCL_ENABLE_TIMING=1."""
    age_seconds: float = 0
    frames: Stack = ()


class Wait(Struct, frozen=True, array_like=True):
    """The system call that a thread sleeps in."""

    kind: Literal[
        "", "sleep", "lock", "file", "file_lock", "pipe", "stdin", "socket", "poll", "child"
    ]
    target: str = ""


class Task(Struct, frozen=True, omit_defaults=True):
    """A thread of a rank, or of one of its descendants."""

    pid: int
    tid: int
    name: str
    frames: Stack = ()
    wait: Wait = Wait("")
    holds_gil: bool = False
    daemon: bool = False


class Raised(Struct, frozen=True):
    error: str
    frames: Stack = ()


class Inspection(Struct, frozen=True, omit_defaults=True):
    """A close look at a rank. It holds for as long as the rank's `changes` stay the same."""

    pid: int
    changes: int
    tasks: tuple[Task, ...] = ()
    trainer: int = 0
    """The thread that trains, if that is not the first. "The main thread" then means this one."""
    answered: bool = False
    """Whether the probe did. If not, only `tasks` and `unseen` are known."""
    pending: tuple[Op, ...] = ()
    finished: tuple[Op, ...] = ()
    call: Op | None = None
    """The call of torch.distributed that the main thread is in."""
    names: tuple[str, ...] = ()
    """Identifiers on the main thread's innermost line."""
    nearby: tuple[str, ...] = ()
    joins: int = 0
    lock_file: str = ""
    groups_made: int = 0
    handling: Raised | None = None
    unseen: tuple[str, ...] = ()


class Activity(Struct, frozen=True, array_like=True, gc=False):
    """The latest work of a thread, or of a descendant as a whole, during a stall."""

    pid: int
    tid: int
    idle_seconds: float
    cpu: float
    """Cores, when it last worked."""
    bytes_per_second: float


NETWORK_TID = -1
"""Stands for a process's TCP traffic, which the kernel does not count by thread."""
REAPED_TID = -2
"""Stands for children that ended between two looks, as a compiler's do."""


class Standstill(Struct, frozen=True, array_like=True, gc=False):
    quiet_seconds: float = 0
    """For how long the tasks that `activity` does not list have been idle."""
    activity: tuple[Activity, ...] = ()
    fixed_seconds: float = 0
    """For how long the main thread has been at one instruction."""
    polls: bool = False
    """Whether the main thread keeps waking up."""
    state_seconds: float = 0
    """For how long the process has been in its present state."""


class Pulse(Struct, frozen=True, array_like=True, gc=False):
    """A rank's part of a heartbeat."""

    pid: int
    state: str
    """The kernel's letter: R, S, D, T or t."""
    changes: int
    still_seconds: float
    counters: tuple[int, ...]
    """The sequence number of each of `Process.groups`."""
    cpu: float = 0
    bytes_per_second: float = 0
    standstill: Standstill | None = None
    """Set while the rank stands still for longer than is usual for it."""


class Pace(Struct, frozen=True, gc=False):
    """Samples of a rank over several steps."""

    samples: int
    waits: int
    lines: tuple[tuple[Frame, int], ...] = ()
    """Where it was most often when it did not wait."""
    joined_early: bool = False
    p2p: bool = False
    peers: tuple[int, ...] = ()


class Ending(Struct, frozen=True, omit_defaults=True):
    age_seconds: float = 0
    """Since the exception or the exit call, or else since the process ended."""
    gone: bool = False
    code: int | None = None
    """Negative for a signal, and None where nobody could tell."""
    error: str = ""
    frames: Stack = ()
    last_seen: Frame | None = None
    """Where it was shortly before, if it ended without a word."""
    ordered: bool = False
    """Whether the command had been told to stop by then."""
    dismissed: bool = False
    """Whether its launcher had signalled it by then."""
    first_to_fail: bool = False
    """Whether the launcher says so, or the rank has no launcher that could have ended it."""


class Process(Struct, frozen=True, omit_defaults=True):
    pid: int
    rank: RankNumber
    world_size: Annotated[int, Meta(ge=1, le=MAX_RANKS)]
    phase: Phase
    groups: tuple[str, ...] = ()
    recorded: tuple[str, ...] = ()
    """The groups whose ops a Flight Recorder keeps."""


class Line(Struct, frozen=True, array_like=True):
    """The latest of the lines of output that differ only in their numbers."""

    text: str
    age_seconds: float
    count: int = 1
    pid: int = 0
    """The rank that printed it, where that is known."""


class Gpu(Struct, frozen=True):
    bus: str
    name: str
    pids: tuple[int, ...]
    load: str
    fault: str = ""


class Hardware(Struct, frozen=True, omit_defaults=True):
    gpus: tuple[Gpu, ...] = ()
    kernel: tuple[Line, ...] = ()
    """What the kernel has logged of GPUs, memory and mounts since the job began."""
    ports: tuple[str, ...] = ()
    """InfiniBand ports that have failed since then."""
    unseen: tuple[str, ...] = ()


class Launch(Struct, frozen=True, omit_defaults=True):
    """A launcher's arguments, as far as they say how the nodes find each other."""

    nodes: int = 0
    elastic: bool = False
    node_rank: int | None = None
    ranks_per_node: int = 0
    master: str = ""


class Startup(Struct, frozen=True, omit_defaults=True):
    """A node whose ranks have not joined yet."""

    idle_seconds: float
    master: str = ""
    reach: Literal["", "connected", "listening", "unresolved", "refused", "filtered", "timeout"] = (
        ""
    )
    detail: str = ""
