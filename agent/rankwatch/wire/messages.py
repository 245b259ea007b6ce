"""The messages on an agent's WebSocket, and their encoding."""

import zlib
from itertools import chain
from typing import Annotated, Generic, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import force_setattr, replace

from rankwatch.wire.observations import (
    Ending,
    ExitCode,
    Group,
    Hardware,
    Inspection,
    Launch,
    Line,
    Pace,
    Process,
    Pulse,
    Stack,
    Startup,
    Task,
    Text,
    one_copy,
)

VERSION = 1
PATH = "/api/v1/agent"
VERSION_HEADER = "rankwatch-wire"
MAX_MESSAGE_BYTES = 32 << 20
MAX_NAME_CHARS = 200
MAX_RANKS_PER_AGENT = 1024
MAX_GROUPS_PER_AGENT = 8192
MAX_LINES = 256
COMPRESS_FROM_BYTES = 4096

Name = Annotated[
    str, Meta(min_length=1, max_length=MAX_NAME_CHARS, pattern=r"^[^\x00-\x1f\x7f]*\Z")
]
Seconds = Annotated[float, Meta(gt=0, le=1e7)]


class Settings(Struct, frozen=True):
    stall_after: Seconds = 30.0
    busy_after: Seconds | None = None
    """None means half the op's timeout."""
    abort_on_hang: bool = False


class Hello(Struct, frozen=True, tag=True):
    """Opens every connection. The first report after it repeats all that the agent knows."""

    agent: Name
    job: Name
    job_key: Annotated[str, Meta(max_length=1000)]
    """Agents that give the same key while the job is live are one job."""
    node: Name
    owner: Name = "unknown"
    command: Annotated[str, Meta(max_length=2000)] = ""
    settings: Settings = Settings()
    job_id: Annotated[str, Meta(pattern=r"^[0-9a-f]{0,40}\Z")] = ""
    """Known when the agent reconnects."""
    sees_signals: bool = True
    """`run` gets the signals that its job gets. A node's service sees only what they do."""
    leaving: bool = False
    """Only the last report is left to send, and the server may already have it."""


class Roster(Struct, frozen=True):
    generation: int
    """Rises when the node's ranks have all ended and others start."""
    processes: Annotated[tuple[Process, ...], Meta(max_length=MAX_RANKS_PER_AGENT)]
    groups: Annotated[tuple[Group, ...], Meta(max_length=MAX_GROUPS_PER_AGENT)]


class Dump(Struct, frozen=True):
    """Stacks that were asked for. Its inspections have no ops."""

    id: str
    inspections: tuple[Inspection, ...]


class Exit(Struct, frozen=True):
    code: ExitCode | None
    """Negative for a signal, and None if `run` itself was killed first."""
    ordered: bool = False
    moved: bool = False
    """The command goes on, but has turned out to be part of another job."""


class Report(Struct, frozen=True, tag=True, omit_defaults=True, gc=False):
    """A heartbeat.

    Only `pulses`, `suspended` and `startup` are repeated when they are unchanged.
    """

    pulses: Annotated[tuple[Pulse, ...], Meta(max_length=MAX_RANKS_PER_AGENT)] = ()
    suspended: bool = False
    startup: Startup | None = None
    launch: Launch | None = None
    facts: Annotated[dict[Text, Text], Meta(max_length=MAX_LINES)] | None = None
    """The node's versions and settings, which should be the same on all."""
    hardware: Hardware | None = None
    roster: Roster | None = None
    inspections: tuple[Inspection, ...] = ()
    endings: tuple[tuple[int, Ending], ...] = ()
    paces: tuple[tuple[int, Pace], ...] = ()
    output: Annotated[tuple[Line, ...], Meta(max_length=MAX_LINES)] | None = None
    dumps: tuple[Dump, ...] = ()
    stacks: tuple[Stack, ...] = ()
    exit: Exit | None = None
    """The command has ended, and this report is the last."""


class Welcome(Struct, frozen=True, tag=True):
    job_id: str


class Inspect(Struct, frozen=True, tag=True):
    """Asks for a fresh look at ranks that stand still."""

    pids: tuple[int, ...]
    history: bool = False
    """Also the call sites of past ops. That holds a rank's GIL for seconds."""


class TakeDump(Struct, frozen=True, tag=True):
    id: str
    pids: tuple[int, ...]


class Notice(Struct, frozen=True, tag=True):
    """A verdict, for an agent to print if its user wants that."""

    text: str


class Abort(Struct, frozen=True, tag=True):
    """An agent obeys this only if its own user asked for it."""

    reason: str


Upward = Hello | Report
Downward = Welcome | Inspect | TakeDump | Notice | Abort
Message = TypeVar("Message")

_PLAIN, _COMPRESSED = b"m", b"z"


def address(url: str, token: str) -> tuple[str, dict[str, str]]:
    """The URL and headers with which an agent connects to a server."""
    headers = {"Authorization": f"Bearer {token}", VERSION_HEADER: str(VERSION)}
    return f"ws{url.removeprefix('http')}{PATH}", headers


class WireError(Exception):
    pass


def share_stacks(report: Report) -> Report:
    """A node's ranks mostly have the same stacks, so each is sent once."""
    table: dict[Stack, int] = {}

    def share(task: Task) -> Task:
        return replace(task, frames=(), shared=table.setdefault(task.frames, len(table)))

    def shared(inspections: tuple[Inspection, ...]) -> tuple[Inspection, ...]:
        return tuple(replace(each, tasks=tuple(map(share, each.tasks))) for each in inspections)

    inspections = shared(report.inspections)
    dumps = tuple(Dump(dump.id, shared(dump.inspections)) for dump in report.dumps)
    return replace(report, inspections=inspections, dumps=dumps, stacks=tuple(table))


def _restore_shared(report: Report) -> None:
    """Put the stacks back, and keep one copy of what many ranks say alike.

    In place, since the report has just been decoded and nobody else has it.
    """
    table = dict(enumerate(map(one_copy, report.stacks)))
    for inspection in chain(report.inspections, *(dump.inspections for dump in report.dumps)):
        for task in inspection.tasks:
            force_setattr(task, "frames", table.get(task.shared or 0, ()))
            force_setattr(task, "shared", None)
            force_setattr(task, "name", one_copy(task.name))
            force_setattr(task, "wait", one_copy(task.wait))
    for inspection in report.inspections:
        force_setattr(inspection, "finished", tuple(map(one_copy, inspection.finished)))
        force_setattr(inspection, "names", one_copy(inspection.names))
        force_setattr(inspection, "nearby", one_copy(inspection.nearby))


def encode(message: Upward | Downward) -> bytes:
    if isinstance(message, Report) and (message.inspections or message.dumps):
        message = share_stacks(message)
    body = msgspec.msgpack.encode(message)
    if len(body) < COMPRESS_FROM_BYTES:
        return _PLAIN + body
    return _COMPRESSED + zlib.compress(body, 1)


class Decoder(Generic[Message]):
    def __init__(self, kinds: object) -> None:
        self._decoder = msgspec.msgpack.Decoder(kinds)

    def decode(self, data: bytes) -> Message:
        body = data[1:]
        try:
            if data[:1] == _COMPRESSED:
                inflater = zlib.decompressobj()
                body = inflater.decompress(body, MAX_MESSAGE_BYTES)
                if inflater.unconsumed_tail:
                    raise WireError(f"the message is larger than {MAX_MESSAGE_BYTES} bytes")
            message: Message = self._decoder.decode(body)
        except (zlib.error, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise WireError(f"bad message: {error}") from None
        if isinstance(message, Report) and message.stacks:
            _restore_shared(message)
        return message


UPWARD: Decoder[Upward] = Decoder(Upward)
DOWNWARD: Decoder[Downward] = Decoder(Downward)
