"""Ends a hung job, for `--on-hang abort`."""

import contextlib
import os
import signal
import threading
import time

from rankwatch.agent import procfs
from rankwatch.agent.demise import Demise

GRACE_SECONDS = 5.0


class Termination:
    """Asks the command to stop, then kills what is left of it: a hung rank may ignore signals."""

    def __init__(self, root: int) -> None:
        self._processes = [Demise(pid) for pid in (root, *procfs.descendants(root))]
        self._signal(self._processes[:1], signal.SIGTERM)
        self._signal(self._processes, signal.SIGCONT)
        self._thread = threading.Thread(target=self._enforce)
        self._thread.start()

    def _enforce(self) -> None:
        deadline = time.monotonic() + GRACE_SECONDS
        while (living := self._living()) and time.monotonic() < deadline:
            time.sleep(0.1)
        self._signal(living, signal.SIGKILL)

    def _living(self) -> list[Demise]:
        for process in self._processes:
            process.check(time.monotonic())
        return [process for process in self._processes if process.gone_at is None]

    @staticmethod
    def _signal(processes: list[Demise], number: int) -> None:
        for process in processes:
            with contextlib.suppress(OSError):
                os.kill(process.pid, number)

    def finish(self) -> None:
        self._thread.join()
