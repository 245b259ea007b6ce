"""What a sleeping thread waits on, from the system call that it is in."""

import contextlib
import os
import platform
import re
import struct
from collections.abc import Mapping

from rankwatch.agent import procfs
from rankwatch.agent.tcp import Connection
from rankwatch.wire.observations import Wait

# A call's kind says how to read its arguments. The numbers are those of x86_64, then aarch64.
_CALLS = {
    "descriptor": (
        (0, 1, 5, 17, 18, 19, 20, 42, 43, 44, 45, 46, 47, 74, 75, 217, 288),
        (61, 63, 64, 65, 66, 67, 68, 80, 82, 83, 202, 203, 206, 207, 211, 212, 242),
    ),
    "path": ((2, 4, 6, 21, 82, 83, 87), ()),
    "path_at": ((257, 258, 262, 263, 264, 332), (34, 35, 38, 48, 56, 79, 291)),
    "file_lock": ((72, 73), (25, 32)),
    "poll": ((7, 271), (73,)),
    "select": ((23, 270), (72,)),
    "epoll": ((232, 281, 441), (22, 441)),
    "sleep": ((34, 35, 130, 230), (101, 115, 133)),
    "lock": ((202, 449), (98, 449)),
    "child": ((61, 247), (95, 260)),
}
_CHANNELS = {
    "nanosleep": Wait("sleep"),
    "pause": Wait("sleep"),
    "futex": Wait("lock"),
    "do_wait": Wait("child"),
    "poll": Wait("poll"),
    "select": Wait("poll"),
}
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(platform.machine())
_KINDS = {n: kind for kind, rows in _CALLS.items() if _COLUMN is not None for n in rows[_COLUMN]}


def wait_of(pid: int, tid: int, sockets: Mapping[int, Connection]) -> Wait:
    fields = procfs.read(f"{procfs.task(pid, tid)}/syscall").split()
    if not fields:  # That takes ptrace. The name of the kernel's function does not.
        channel = procfs.read(f"{procfs.task(pid, tid)}/wchan").decode()
        return next((wait for word, wait in _CHANNELS.items() if word in channel), Wait(""))
    if len(fields) < 7:  # Running, or in a page fault.
        return Wait("")
    first, second = int(fields[1], 16), int(fields[2], 16)
    match _KINDS.get(int(fields[0])):
        case "descriptor":
            return _descriptor(pid, first, sockets)
        case "path":
            return _file(pid, _path(pid, first))
        case "path_at":
            return _file(pid, _path(pid, second))
        case "file_lock":
            return Wait("file_lock", procfs.link(f"{pid}/fd/{first}") + _lock_holder(pid, first))
        case "poll" if second == 1 and len(entry := _memory(pid, first, 4)) == 4:
            return _descriptor(pid, struct.unpack("i", entry)[0], sockets)
        case "select" if first == 0:  # time.sleep, before Python 3.11.
            return Wait("sleep")
        case "poll" | "select" | "epoll":
            return Wait("poll")
        case "sleep":
            return Wait("sleep")
        case "lock":
            return Wait("lock")
        case "child":
            child = procfs.stat(first)
            return Wait("child", f"{child.name} (pid {first})" if child else "")
    return Wait("")


def _memory(pid: int, address: int, size: int) -> bytes:
    try:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)
    except (OSError, OverflowError):
        return b""


def _path(pid: int, address: int) -> str:
    path = _memory(pid, address, 512).partition(b"\0")[0].decode(errors="replace")
    return os.path.join(procfs.link(f"{pid}/cwd"), path) if path else ""


def _descriptor(pid: int, fd: int, sockets: Mapping[int, Connection]) -> Wait:
    target = procfs.link(f"{pid}/fd/{fd}")
    if fd == 0:
        return Wait("stdin")
    if target.startswith("socket:["):
        connection = sockets.get(int(target[8:-1]))
        if connection is None:
            return Wait("socket", "a local process")
        peer = f"{connection.peer_address}:{connection.peer_port}"
        return Wait("socket", peer if connection.peer_port else f"port {connection.local_port}")
    if fd <= 2:
        return Wait("pipe", f"its {'stdout' if fd == 1 else 'stderr'}, which nobody reads")
    return _pipe(pid, target) if target.startswith("pipe:") else _file(pid, target)


def _pipe(pid: int, pipe: str) -> Wait:
    for child in procfs.descendants(pid):
        if pipe in procfs.open_files(child) and (stat := procfs.stat(child)):
            return Wait("child", f"{stat.name} (pid {child}), through a pipe")
    return Wait("pipe")


def _file(pid: int, path: str) -> Wait:
    """The mount comes from the mount table: a `stat` of a dead mount would hang us too."""
    best = ["", "", ""]
    for row in procfs.read_all(f"{pid}/mounts").splitlines():
        source, point, kind = (
            re.sub(r"\\(\d{3})", lambda escape: chr(int(escape[1], 8)), field)
            for field in row.split()[:3]
        )
        if f"{path}/".startswith(point.rstrip("/") + "/") and len(point) >= len(best[1]):
            best = [source, point, kind]
    return Wait("file", f"{path} (mount {best[1]}: {best[2]} {best[0]})" if best[1] else path)


def _lock_holder(pid: int, fd: int) -> str:
    with contextlib.suppress(IndexError):
        inode = procfs.read(f"{pid}/fdinfo/{fd}").decode().split("ino:")[1].split()[0]
        for row in procfs.read_all("locks").splitlines():
            fields = row.split()
            if "->" not in fields and fields[5].endswith(f":{inode}"):
                return f", held by pid {fields[4]}"
    return ""
