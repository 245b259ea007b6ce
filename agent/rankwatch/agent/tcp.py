"""This node's TCP sockets with their byte counters, from the kernel's sock_diag interface."""

import contextlib
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

ESTABLISHED, SYN_SENT, LISTEN = 1, 2, 10

_NETLINK_SOCK_DIAG, _BY_FAMILY, _REQUEST_DUMP, _INFO = 4, 20, 0x301, 2
_HEADER = struct.Struct("=IHHII")
_MESSAGE_BYTES, _INODE_AT, _BYTE_COUNTERS_AT = 72, 68, 120


class Connection(NamedTuple):
    state: int
    local_port: int
    peer_address: str
    peer_port: int
    moved_bytes: int


def connections() -> dict[int, Connection]:
    """By inode. Empty where a sandbox has no such interface."""
    found: dict[int, Connection] = {}
    for family in socket.AF_INET, socket.AF_INET6:
        with contextlib.suppress(OSError):
            found.update(_parse(message, family) for message in _dump(family))
    return found


def _dump(family: int) -> Iterator[bytes]:
    states = 1 << ESTABLISHED | 1 << SYN_SENT | 1 << LISTEN
    request = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_INFO - 1), states)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(
            _HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _REQUEST_DUMP, 0, 0) + request
        )
        while True:
            data, start = kernel.recv(1 << 16), 0
            while start < len(data):
                length, kind, *_ = _HEADER.unpack_from(data, start)
                if kind != _BY_FAMILY:
                    return
                yield data[start + _HEADER.size : start + length]
                start += (length + 3) & ~3


def _parse(message: bytes, family: int) -> tuple[int, Connection]:
    local_port, peer_port = struct.unpack_from("!HH", message, 4)
    address = socket.inet_ntop(family, message[24 : 28 if family == socket.AF_INET else 40])
    moved, start = 0, _MESSAGE_BYTES
    while start + 4 <= len(message):
        length, kind = struct.unpack_from("=HH", message, start)
        if kind == _INFO and length >= 4 + _BYTE_COUNTERS_AT + 16:
            moved = sum(struct.unpack_from("=QQ", message, start + 4 + _BYTE_COUNTERS_AT))
        start += max(4, (length + 3) & ~3)
    connection = Connection(
        message[1], local_port, address.removeprefix("::ffff:"), peer_port, moved
    )
    return struct.unpack_from("=I", message, _INODE_AT)[0], connection
