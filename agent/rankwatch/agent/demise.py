"""The exit status of a process that is not our child."""

import contextlib
import fcntl
import os
import struct

from rankwatch.agent import procfs

_PIDFD_GET_INFO, _INFO_EXIT = 0xC040FF0B, 1 << 3


class Demise:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.gone_at: float | None = None
        self.code: int | None = None
        self._pidfd: int | None = None
        with contextlib.suppress(OSError, AttributeError):  # Linux 5.3 and up.
            self._pidfd = os.pidfd_open(pid)

    def check(self, now: float) -> None:
        stat = procfs.stat(self.pid)
        if self.gone_at is None and stat and (stat.state not in "ZX" or stat.threads > 1):
            return
        self.gone_at = self.gone_at or now
        if stat and stat.state == "Z":
            self.code = os.waitstatus_to_exitcode(stat.wait_status)
        elif self._pidfd is not None:
            with contextlib.suppress(OSError):  # Linux 6.15 and up remember a reaped process.
                request = struct.pack("Q56x", _INFO_EXIT)
                mask, status = struct.unpack(
                    "Q52xi", fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, request)
                )
                if mask & _INFO_EXIT:
                    self.code = os.waitstatus_to_exitcode(status)

    def close(self) -> None:
        if self._pidfd is not None:
            os.close(self._pidfd)
            self._pidfd = None
