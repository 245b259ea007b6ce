"""Runs a command as a hardened container does: no process may read another's memory.

The command loses CAP_SYS_PTRACE, and seccomp refuses ptrace and process_vm_readv. Its Pythons make
themselves undumpable, which also closes /proc/PID/mem and /proc/PID/syscall.
"""

import ctypes
import errno
import os
import platform
import struct
import sys

NUMBERS = {"x86_64": (101, 310), "aarch64": (117, 270)}[platform.machine()]
libc = ctypes.CDLL(None, use_errno=True)
instructions = [
    (0x20, 0, 0, 0),
    (0x15, 2, 0, NUMBERS[0]),
    (0x15, 1, 0, NUMBERS[1]),
    (6, 0, 0, 0x7FFF0000),
    (6, 0, 0, 0x50000 | errno.EPERM),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
program = ctypes.create_string_buffer(struct.pack("HP", len(instructions), ctypes.addressof(code)))
libc.prctl(24, 19, 0, 0, 0)  # PR_CAPBSET_DROP; a user other than root has nothing to drop.
assert libc.prctl(38, 1, 0, 0, 0) == 0  # PR_SET_NO_NEW_PRIVS
assert libc.prctl(22, 2, program, 0, 0) == 0  # PR_SET_SECCOMP
os.environ["UNDUMPABLE"] = "1"
os.execvp(sys.argv[1], sys.argv[1:])
