"""A node whose ranks have not joined: whether it still works, and whether it reaches the master."""

import socket
import threading
from collections.abc import Mapping

from msgspec.structs import replace

from rankwatch.agent import procfs, tcp
from rankwatch.agent.activity import ActivityMeter
from rankwatch.wire.observations import Startup

CHECK_AFTER_SECONDS = 1.0
CHECK_EVERY_SECONDS = 2.0
CONNECT_SECONDS = 1.5


class StartupWatch:
    def __init__(self, pid: int, now: float) -> None:
        self._pid, self._since = pid, now
        self._meter = ActivityMeter(pid)
        self._reach = Startup(0)
        self._checked_at = 0.0
        self._checker: threading.Thread | None = None

    def look(self, now: float, master: str, ignore: set[int]) -> Startup:
        family = procfs.descendants(self._pid)
        if self._meter.is_due(now):
            self._meter.sample(now, family, tcp.connections(), ignore)
        idle = min((a.idle_seconds for a in self._meter.activity(now)), default=now - self._since)
        busy = self._checker and self._checker.is_alive()
        due = idle > CHECK_AFTER_SECONDS and now - self._checked_at > CHECK_EVERY_SECONDS
        if master and due and not busy:
            self._checked_at = now
            # A thread, because a name lookup has no deadline.
            arguments = master, [self._pid, *family]
            self._checker = threading.Thread(target=self._check, args=arguments, daemon=True)
            self._checker.start()
        return replace(self._reach, idle_seconds=idle)

    def _check(self, master: str, pids: list[int]) -> None:
        sockets = tcp.connections()
        inodes = {inode for pid in pids for inode in procfs.socket_inodes(pid)}
        self._reach = reach(master, {i: sockets[i] for i in inodes if i in sockets})


def reach(master: str, own: Mapping[int, tcp.Connection]) -> Startup:
    """The job's own sockets are asked first: torch's store logs a stranger's connection."""
    host, _, port_text = master.rpartition(":")
    host = host.strip("[]")
    if not host or not port_text.isdecimal() or int(port_text) > 65535:
        return Startup(0)
    port = int(port_text)
    try:
        address = str(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, UnicodeError) as error:
        return Startup(0, master, "unresolved", getattr(error, "strerror", None) or str(error))
    states = {c.state for c in own.values() if port in (c.peer_port, c.local_port)}
    if tcp.LISTEN in states:
        return Startup(0, master, "listening", address)
    if tcp.ESTABLISHED in states:
        return Startup(0, master, "connected", address)
    if tcp.SYN_SENT in states:
        return Startup(0, master, "filtered", address)
    try:
        socket.create_connection((host, port), CONNECT_SECONDS).close()
    except ConnectionRefusedError:
        return Startup(0, master, "refused", address)
    except OSError:
        return Startup(0, master, "filtered", address)
    return Startup(0, master, "open", address)
