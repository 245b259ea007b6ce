"""What can be seen of a rank. The diagnosis reads these same types, from a live job or a file."""

import functools
from itertools import chain
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

MAX_RANKS = 1 << 18
MAX_FRAMES = 256
MAX_TEXT_CHARS = 4096

Text = Annotated[str, Meta(max_length=MAX_TEXT_CHARS)]
Amount = Annotated[float, Meta(ge=-1e15, le=1e15)]
Count = Annotated[int, Meta(ge=0, le=MAX_RANKS)]
ExitCode = Annotated[int, Meta(ge=-(2**31), lt=2**31)]
RankNumber = Annotated[int, Meta(ge=0, lt=MAX_RANKS)]
Bound = Annotated[int, Meta(ge=-MAX_RANKS, le=2 * MAX_RANKS)]
Runs = tuple[tuple[Bound, Bound, Bound], ...]
Phase = Literal["starting", "joining", "joined", "left"]
Value = TypeVar("Value")


@functools.lru_cache(maxsize=16384, typed=True)
def one_copy(value: Value) -> Value:
    """A large job's ranks say much the same, and the server need hold it only once."""
    return value


def ranks_in(runs: Runs) -> list[int]:
    return list(chain.from_iterable(range(start, stop, step or 1) for start, stop, step in runs))


def _check_members(runs: Runs) -> None:
    ranges = [range(start, stop, step or 1) for start, stop, step in runs]
    ends = (end for each in ranges if each for end in (each[0], each[-1]))
    if sum(map(len, ranges)) > MAX_RANKS or not all(0 <= end < MAX_RANKS for end in ends):
        raise ValueError(f"a group's members are ranks from 0 to {MAX_RANKS - 1}")


class Frame(Struct, frozen=True, array_like=True, gc=False, cache_hash=True):
    file: Text
    line: int
    function: Text


Stack = Annotated[tuple[Frame, ...], Meta(max_length=MAX_FRAMES)]
"""Innermost frame first."""


class Group(Struct, frozen=True):
    id: Text
    name: Text
    backend: Text
    runs: Runs
    timeout_seconds: Annotated[float, Meta(gt=0, le=1e15)]

    def __post_init__(self) -> None:
        _check_members(self.runs)


class Op(Struct, frozen=True, omit_defaults=True, gc=False):
    """A collective, a transfer, or a set-up call such as `new_group`."""

    name: Text
    group: Text = ""
    """Empty for a set-up call, and where the group cannot be seen."""
    seq: int = 0
    """The collective's number in its group; 0 where no recorder numbered it."""
    p2p: bool = False
    peer: RankNumber | None = None
    runs: Runs = ()
    """The members of the group that a `new_group` makes."""
    sizes: Text = ""
    elements: int = 0
    dtype: Text = ""
    order: int = 0
    """Its place among the rank's ops. The transfers of one batch share a place."""
    overtaken: bool = False
    """Whether the rank has finished a later op."""
    started: bool = False
    """Whether the GPU has reached it. Known only with TORCH_NCCL_ENABLE_TIMING=1."""
    age_seconds: Amount = 0
    """0 once it has finished, so that its members' copies are equal."""
    frames: Stack = ()

    def __post_init__(self) -> None:
        if self.runs:
            _check_members(self.runs)
        # A stalled job has several ops for each rank, and few different words among them.
        force_setattr(self, "name", one_copy(self.name))
        force_setattr(self, "group", one_copy(self.group))
        force_setattr(self, "sizes", one_copy(self.sizes))
        force_setattr(self, "dtype", one_copy(self.dtype))


class Wait(Struct, frozen=True, array_like=True, gc=False):
    """The system call that a thread sleeps in."""

    kind: Literal[
        "", "sleep", "lock", "file", "file_lock", "pipe", "stdin", "socket", "poll", "child"
    ]
    target: Text = ""


class Task(Struct, frozen=True, omit_defaults=True, gc=False):
    """A thread of a rank, or of one of its descendants."""

    pid: int
    tid: int
    name: Text
    frames: Stack = ()
    wait: Wait = Wait("")
    holds_gil: bool = False
    daemon: bool = False
    shared: int | None = None
    """On the wire, the index in `Report.stacks` that stands for `frames`."""


class Raised(Struct, frozen=True):
    error: Text
    frames: Stack = ()


class Inspection(Struct, frozen=True, omit_defaults=True, gc=False):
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
    names: tuple[Text, ...] = ()
    """Identifiers on the main thread's innermost line."""
    nearby: tuple[Text, ...] = ()
    device_seconds: Amount = 0
    """For how long the main thread has provably been inside one call that touches the GPU."""
    joins: int = 0
    lock_file: Text = ""
    groups_made: int = 0
    handling: Raised | None = None
    unseen: tuple[Text, ...] = ()

    def stacks_alone(self) -> "Inspection":
        return Inspection(self.pid, self.changes, self.tasks, self.trainer, unseen=self.unseen)


class Activity(Struct, frozen=True, array_like=True, gc=False):
    """The latest work of a thread, or of a descendant as a whole, during a stall."""

    pid: int
    tid: int
    idle_seconds: Amount
    cpu: Amount
    """Cores, when it last worked."""
    bytes_per_second: Amount


NETWORK_TID = -1
"""Stands for a process's TCP traffic, which the kernel does not count by thread."""
REAPED_TID = -2
"""Stands for children that ended between two looks, as a compiler's do."""


class Standstill(Struct, frozen=True, array_like=True, gc=False):
    quiet_seconds: Amount = 0
    """For how long the tasks that `activity` does not list have been idle."""
    activity: tuple[Activity, ...] = ()
    fixed_seconds: Amount = 0
    """For how long the main thread has been at one instruction."""
    polls: bool = False
    """Whether the main thread keeps waking up."""
    state_seconds: Amount = 0
    """For how long the process has been in its present state."""


class Pulse(Struct, frozen=True, array_like=True, gc=False):
    """A rank's part of a heartbeat."""

    pid: int
    state: Text
    """The kernel's letter: R, S, D, T or t."""
    changes: int
    still_seconds: Amount
    counters: tuple[int, ...]
    """The sequence number of each of `Process.groups`."""
    cpu: Amount = 0
    bytes_per_second: Amount = 0
    standstill: Standstill | None = None
    """Set while the rank stands still for longer than is usual for it."""


class Pace(Struct, frozen=True, gc=False):
    """Samples of a rank over several steps."""

    samples: Annotated[int, Meta(ge=1, le=10**9)]
    waits: Annotated[int, Meta(ge=0, le=10**9)]
    lines: tuple[tuple[Frame, int], ...] = ()
    """Where it was most often when it did not wait."""
    joined_early: bool = False
    p2p: bool = False
    peers: tuple[int, ...] = ()


class Ending(Struct, frozen=True, omit_defaults=True):
    age_seconds: Amount = 0
    """Since the exception or the exit call, or else since the process ended."""
    gone: bool = False
    code: ExitCode | None = None
    """Negative for a signal, and None where nobody could tell."""
    error: Text = ""
    frames: Stack = ()
    last_seen: Frame | None = None
    """Where it was shortly before, if it ended without a word."""
    ordered: bool = False
    """Whether the command had been told to stop by then."""
    dismissed: bool = False
    """Whether its launcher had signalled it by then."""
    first_to_fail: bool = False
    """Whether the launcher says so, or the rank has no launcher that could have ended it."""
    preemptible: bool = False
    """Whether it had a handler for a signal by which schedulers preempt."""
    in_handler: bool = False
    """Whether it raised or exited inside that handler."""


class Process(Struct, frozen=True, omit_defaults=True, gc=False):
    pid: int
    rank: RankNumber
    world_size: Annotated[int, Meta(ge=1, le=MAX_RANKS)]
    phase: Phase
    groups: tuple[Text, ...] = ()
    recorded: tuple[Text, ...] = ()
    """The groups whose ops a Flight Recorder keeps."""
    is_local: bool = False
    """Whether `rank` and `world_size` count one node alone, so that the job may have more."""

    def __post_init__(self) -> None:
        force_setattr(self, "groups", tuple(map(one_copy, self.groups)))
        force_setattr(self, "recorded", tuple(map(one_copy, self.recorded)))


class Line(Struct, frozen=True, array_like=True):
    """The latest of the lines of output that differ only in their numbers."""

    text: Text
    age_seconds: Amount
    count: int = 1
    pid: int = 0
    """The rank that printed it, where that is known."""


class Gpu(Struct, frozen=True):
    bus: Text
    name: Text
    pids: tuple[int, ...]
    load: Text
    fault: Text = ""


class Hardware(Struct, frozen=True, omit_defaults=True):
    gpus: tuple[Gpu, ...] = ()
    kernel: tuple[Line, ...] = ()
    """What the kernel has logged of GPUs, memory and mounts since the job began."""
    ports: tuple[Text, ...] = ()
    """InfiniBand ports that have failed since then."""
    unseen: tuple[Text, ...] = ()


class Launch(Struct, frozen=True, omit_defaults=True):
    """A launcher's arguments, as far as they say how the nodes find each other."""

    nodes: Count = 0
    elastic: bool = False
    node_rank: int | None = None
    master: Text = ""

    @property
    def spans_nodes(self) -> bool:
        return self.nodes > 1 or self.elastic


class Startup(Struct, frozen=True, omit_defaults=True):
    """A node whose ranks have not joined yet."""

    idle_seconds: Amount
    master: Text = ""
    reach: Literal[
        "", "connected", "listening", "open", "unresolved", "refused", "filtered", "timeout"
    ] = ""
    detail: Text = ""
