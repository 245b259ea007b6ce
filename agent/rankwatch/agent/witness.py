"""Tells a signal to `run` alone, which must be passed on, from one that the job got as well."""

import contextlib
import os
import re
import subprocess
import time
from pathlib import Path

# Schedulers signal a job's processes one by one.
SPREAD_SECONDS = 0.05


class Witness:
    """An idle process beside the job, with every signal blocked, so that each stays pending.

    A terminal, `kill -- -PGID` and a scheduler reach it just when they reach the job. It is not
    named like us, so that `pkill rankwatch` does not.
    """

    def __init__(self) -> None:
        self._process = self._start()

    @staticmethod
    def _start() -> subprocess.Popen[bytes] | None:
        try:
            nowhere = subprocess.DEVNULL
            return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere)
        except OSError:  # Then every signal is passed on.
            return None

    def saw(self, number: int) -> bool:
        deadline = time.monotonic() + SPREAD_SECONDS
        while self._process and time.monotonic() < deadline:
            if self._pending(self._process.pid) >> (number - 1) & 1:
                self._forget(number)
                return True
            time.sleep(0.005)
        return False

    def _pending(self, pid: int) -> int:
        with contextlib.suppress(OSError):
            if found := re.search(r"ShdPnd:\s*(\w+)", Path(f"/proc/{pid}/status").read_text()):
                return int(found[1], 16)
        return 0

    def _forget(self, number: int) -> None:
        """Only a new witness has a clean slate. It is told of the signals not yet asked about."""
        assert self._process
        others = self._pending(self._process.pid) & ~(1 << (number - 1))
        successor = self._start()
        self.dismiss()
        self._process = successor
        for other in range(1, others.bit_length() + 1):
            if successor and others >> (other - 1) & 1:
                os.kill(successor.pid, other)

    def dismiss(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
