"""Reading /proc. A process can end at any moment, so what is gone reads as empty."""

import os
from typing import NamedTuple

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
MAX_DESCENDANTS = 512


class Stat(NamedTuple):
    name: str
    state: str
    parent: int
    cpu_seconds: float
    reaped_cpu_seconds: float
    threads: int
    caught_signals: int
    """A mask, whose lowest bit is signal 1."""
    wait_status: int


def read(path: str, limit: int = 4096) -> bytes:
    try:
        file = os.open(f"/proc/{path}", os.O_RDONLY)
        try:
            return os.read(file, limit)
        finally:
            os.close(file)
    except OSError:
        return b""


def read_regular(path: str, limit: int) -> bytes:
    """For a path that a job chose. Merely opening a device or a FIFO can do harm."""
    try:
        handle = os.open(f"/proc/{path}", os.O_PATH)
    except (OSError, ValueError):
        return b""
    try:
        return read(f"self/fd/{handle}", limit) if os.path.isfile(handle) else b""
    finally:
        os.close(handle)


def link(path: str) -> str:
    try:
        return os.readlink(f"/proc/{path}".encode()).decode(errors="replace")
    except OSError:
        return ""


def numbers_in(path: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{path}") if name.isdecimal()]
    except OSError:
        return []


def task(pid: int, tid: int) -> str:
    return f"{pid}/task/{tid}"


def stat(path: int | str) -> Stat | None:
    head, _, tail = read(f"{path}/stat").rpartition(b") ")
    if not tail:
        return None
    fields = tail.split()
    return Stat(
        name=head.partition(b"(")[2].decode(errors="replace"),
        state=fields[0].decode(),
        parent=int(fields[1]),
        cpu_seconds=(int(fields[11]) + int(fields[12])) / TICKS_PER_SECOND,
        reaped_cpu_seconds=(int(fields[13]) + int(fields[14])) / TICKS_PER_SECOND,
        threads=int(fields[17]),
        caught_signals=int(fields[31]),
        wait_status=int(fields[49]) if len(fields) > 49 else 0,
    )


def moved_bytes(path: int | str) -> int:
    """Bytes read and written, including pages of mapped files. Sockets are not counted."""
    fields = read(f"{path}/io").split()
    if len(fields) < 12:
        return 0
    return max(int(fields[1]), int(fields[9])) + max(int(fields[3]), int(fields[11]))


def written_bytes(pid: int) -> int:
    fields = read(f"{task(pid, pid)}/io").split()
    return int(fields[3]) if fields else 0


def owner(pid: int) -> int:
    after = read(f"{pid}/status").partition(b"\nUid:")[2]
    return int(after.split()[0]) if after else -1


def wakeups(pid: int, tid: int) -> int:
    after = read(f"{task(pid, tid)}/status", 16384).partition(b"\nvoluntary_ctxt_switches:")[2]
    return int(after.split()[0]) if after else 0


def children(pid: int) -> list[int]:
    files = (read(f"{task(pid, tid)}/children", 65536) for tid in numbers_in(f"{pid}/task"))
    return [int(child) for file in files for child in file.split()]


def descendants(pid: int, without: frozenset[int] = frozenset()) -> list[int]:
    """Parents come before their children. The trees under `without` are left out."""
    found = [pid]
    for parent in found:
        if len(found) > MAX_DESCENDANTS:
            break
        found += [child for child in children(parent) if child not in without]
    return found[1:]


def ancestors(pid: int) -> list[int]:
    found = []
    while (status := stat(pid)) and status.parent > 1:
        pid = status.parent
        found.append(pid)
    return found


def environment(pid: int) -> dict[str, str]:
    entries = read(f"{pid}/environ", 1 << 20).decode(errors="replace").split("\0")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def arguments(pid: int) -> list[str]:
    return read(f"{pid}/cmdline", 1 << 16).decode(errors="replace").split("\0")[:-1]


def is_python(pid: int) -> bool:
    return "python" in os.path.basename(link(f"{pid}/exe"))


def open_files(pid: int) -> list[str]:
    return [link(f"{pid}/fd/{fd}") for fd in numbers_in(f"{pid}/fd")]


def socket_inodes(pid: int) -> list[int]:
    return [int(target[8:-1]) for target in open_files(pid) if target.startswith("socket:[")]


def read_all(path: str) -> str:
    """For tables, which the kernel hands out a page at a time."""
    try:
        with open(f"/proc/{path}", errors="replace") as file:
            return file.read(4 << 20)
    except OSError:
        return ""
