"""The agent's end of a probe's connection."""

import contextlib
import socket

import msgspec
from msgspec import Struct

from rankwatch.probe.line import MAX_UNSENT_BYTES, peer_pid
from rankwatch.wire.observations import Group, Op, Pace, Phase, Raised, Stack


class Hello(Struct, tag="hello"):
    tid: int


class Identity(Struct, tag="identity"):
    rank: int
    world_size: int
    phase: Phase
    master: str = ""
    torch: str = ""
    groups: tuple[Group, ...] = ()
    recorded: tuple[str, ...] = ()


class Tick(Struct, tag="tick"):
    at: float
    changes: int
    changed_at: float
    moved_at: float
    counters: tuple[int, ...]
    pace: Pace | None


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


class End(Struct, tag="end"):
    at: float
    frames: Stack
    code: int | None = None
    error: str = ""


class Trouble(Struct, tag="trouble"):
    error: str


Message = Hello | Identity | Tick | Reading | End | Trouble
_DECODER: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Message)


class ProbeLink:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.pid = peer_pid(connection)
        self.tid = 0
        self.identity: Identity | None = None
        self.closed = False
        self._partial = b""

    def receive(self) -> list[Message]:
        try:
            data = self.socket.recv(1 << 18)
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        self.closed = not data or len(self._partial) > MAX_UNSENT_BYTES
        *lines, self._partial = (self._partial + data).split(b"\n")
        return [_decode(line) for line in lines]

    def ask(self, request: bytes) -> None:
        with contextlib.suppress(OSError):
            self.socket.send(request, socket.MSG_NOSIGNAL)


def _decode(line: bytes) -> Message:
    try:
        return _DECODER.decode(line)
    except msgspec.DecodeError as error:
        return Trouble(str(error))
