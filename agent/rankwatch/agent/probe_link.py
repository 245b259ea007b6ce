"""The agent's end of a probe's connection."""

import contextlib
import socket
import time
from collections import deque
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from rankwatch.agent import inside_stacks, redaction
from rankwatch.probe import secrets
from rankwatch.probe.line import ASK_RESCUE, MAX_UNSENT_BYTES, peer_pid
from rankwatch.wire.observations import (
    Amount,
    Count,
    ExitCode,
    Frame,
    Group,
    Op,
    Pace,
    Phase,
    Raised,
    RankNumber,
    Stack,
)

# faulthandler writes at most 100 frames of each of 100 threads, and cuts each name at 500.
MAX_DUMPED_LINES, MAX_DUMPED_BYTES = 10_500, 1100
MAX_SECRETS_PER_PROBE = 64


class Hello(Struct, tag="hello"):
    tid: int


class Identity(Struct, tag="identity"):
    rank: RankNumber
    world_size: Count
    phase: Phase
    master: str = ""
    torch: str = ""
    groups: tuple[Group, ...] = ()
    recorded: tuple[str, ...] = ()
    store: str | None = None
    """The address that it joins at, if that is not `master`."""
    is_local: bool = False


class Tick(Struct, tag="tick"):
    at: float
    changes: int
    changed_at: float
    moved_at: float
    counters: tuple[int, ...]
    pace: Pace | None
    place: Frame | None = None
    trainer: int = 0


class Thread(Struct):
    ident: int
    tid: int
    name: str
    daemon: bool
    frames: Stack


class Reading(Struct, tag="reading"):
    asked: str
    changes: int
    threads: list[Thread]
    call: Op | None
    names: tuple[str, ...]
    nearby: tuple[str, ...]
    joins: int
    lock_file: str
    groups_made: int
    handling: Raised | None
    pending: tuple[Op, ...] = ()
    finished: tuple[Op, ...] = ()
    coroutines: Stack = ()
    device_seconds: Amount = 0


class End(Struct, tag="end"):
    at: float
    frames: Stack
    code: ExitCode | None = None
    error: str = ""
    in_handler: bool = False


class Secrets(Struct, tag="secrets"):
    values: list[Annotated[str, Meta(min_length=secrets.MIN_CHARS, max_length=secrets.MAX_CHARS)]]


class Trouble(Struct, tag="trouble"):
    error: str


class Armed(Struct, tag="armed"):
    """The probe's thread may now be signalled for stacks."""


class WorkerStack(Struct, tag="stack"):
    frames: Stack


Message = Armed | WorkerStack | Hello | Identity | Tick | Reading | End | Secrets | Trouble
_DECODER: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Message)


class ProbeLink:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.pid = peer_pid(connection)
        self.tid = 0
        self.identity: Identity | None = None
        self.closed = self.armed = False
        self.closed_at: float | None = None
        self.stack: Stack | None = None
        """The main thread's, as last asked for, of a process that is not a rank."""
        self.dumped: deque[str] = deque(maxlen=MAX_DUMPED_LINES)
        """faulthandler's lines."""
        self._partial = b""

    def receive(self) -> list[Message]:
        try:
            data = self.socket.recv(1 << 18)
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        self.closed = not data or len(self._partial) > MAX_UNSENT_BYTES
        self.closed_at = time.monotonic() if self.closed else None
        *lines, self._partial = (self._partial + data).split(b"\n")
        others = (line[:MAX_DUMPED_BYTES] for line in lines if line[:1] != b"{")
        self.dumped.extend(line.decode(errors="replace") for line in others)
        messages = [_decode(line) for line in lines if line[:1] == b"{"]
        for message in messages:
            match message:
                case Hello(tid):
                    self.tid = tid
                    if inside_stacks.is_refused(self.pid):
                        self.ask(ASK_RESCUE)
                case Secrets(values):
                    redaction.learn(values[:MAX_SECRETS_PER_PROBE])
                case Armed():
                    self.armed = True
                case Identity():
                    self.identity = message
                case WorkerStack(frames):
                    self.stack = frames
                case Reading(threads=threads):
                    self.stack = next((t.frames for t in threads if t.tid == self.pid), ())
        return messages

    def ask(self, request: bytes) -> None:
        with contextlib.suppress(OSError):
            self.socket.send(request, socket.MSG_NOSIGNAL)


def _decode(line: bytes) -> Message:
    try:
        return _DECODER.decode(line)
    except msgspec.DecodeError as error:
        return Trouble(str(error))
