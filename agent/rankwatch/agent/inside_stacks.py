"""Asks for stacks from inside a process, where ptrace is refused and py-spy cannot read them."""

import ctypes
import errno
import platform
import re

from rankwatch.probe.rescue import STACK_SIGNAL
from rankwatch.wire.observations import Frame, Stack

_TGKILL = {"x86_64": 234, "aarch64": 131}.get(platform.machine())
_FRAME = re.compile(r'\s+File "(.*)", line (\d+) in (.*)')
_libc = ctypes.CDLL(None, use_errno=True)


def is_refused(pid: int) -> bool:
    """Read one byte at address 0, as py-spy would.

    With permission, that is merely a bad address.
    """
    byte = ctypes.c_char()
    here, there = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1), (ctypes.c_size_t * 2)(0, 1)
    one = ctypes.c_ulong(1)
    failed = _libc.process_vm_readv(pid, here, one, there, one, ctypes.c_ulong(0)) < 0
    return failed and ctypes.get_errno() in (errno.EPERM, errno.EACCES, errno.ENOSYS)


def signal_probe(pid: int, tid: int) -> None:
    if _TGKILL:
        _libc.syscall(*map(ctypes.c_long, (_TGKILL, pid, tid, STACK_SIGNAL)))


def parse(lines: list[str]) -> list[Stack]:
    """faulthandler's threads, the oldest last."""
    stacks: list[list[Frame]] = []
    for line in lines:
        if "most recent call first" in line:
            stacks.append([])
        elif stacks and (frame := _FRAME.fullmatch(line)):
            stacks[-1].append(Frame(frame[1], int(frame[2]), frame[3]))
    return [tuple(stack) for stack in stacks]
