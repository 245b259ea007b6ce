"""Carries the job's stdout and stderr to ours, byte for byte, and offers the agent a copy."""

import contextlib
import fcntl
import os
import select
import signal
import termios
import threading
import tty
from collections.abc import Callable

CHUNK_BYTES = 1 << 20


def _enlarge(pipe: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, CHUNK_BYTES)


class Stream:
    """One destination. A terminal is stood in for by a raw pseudo-terminal, all else by a pipe.

    The job keeps the real terminal as its stdin and its controlling one, so keys, Ctrl-C and
    Ctrl-Z never pass through us.
    """

    def __init__(self, targets: list[int]) -> None:
        self.targets, self.target = targets, targets[0]
        self.is_terminal = os.isatty(self.target)
        self.source, self._inlet = os.openpty() if self.is_terminal else os.pipe()
        if self.is_terminal:
            tty.setraw(self._inlet)
            self.copy_size()
        else:
            _enlarge(self.source)
        self.copy, self._copy_inlet = os.pipe()
        _enlarge(self.copy)
        for end in self.source, self.copy, self._copy_inlet:
            os.set_blocking(end, False)
        self._finishing = os.eventfd(0)
        self._open = True
        self._on_close: Callable[[int], None] = lambda source: None
        self._thread = threading.Thread(target=self.carry, daemon=True)

    def spawn_actions(self) -> list[tuple[int, int, int]]:
        return [(os.POSIX_SPAWN_DUP2, self._inlet, target) for target in self.targets]

    def job_started(self) -> None:
        os.close(self._inlet)

    def copy_size(self) -> None:
        if self.is_terminal:
            with contextlib.suppress(OSError, termios.error):
                termios.tcsetwinsize(self.source, termios.tcgetwinsize(self.target))

    def start(self, on_close: Callable[[int], None]) -> None:
        self._on_close = on_close
        self._thread.start()

    def carry(self) -> None:
        poller = select.poll()
        poller.register(self.source, select.POLLIN)
        poller.register(self._finishing, select.POLLIN)
        while self._open:
            if any(ready == self._finishing for ready, _ in poller.poll()):
                left = 2 * CHUNK_BYTES  # More than the job can have left; the rest is its orphans'.
                while left > 0 and (moved := self._move()):
                    left -= moved
                return
            self._move()

    def _move(self) -> int:
        try:
            data = os.read(self.source, CHUNK_BYTES)
        except BlockingIOError:
            return 0
        except OSError:  # A pseudo-terminal ends with EIO.
            data = b""
        with contextlib.suppress(OSError):  # An agent that lags misses output; the job never waits.
            os.write(self._copy_inlet, data)
        if not data or not self._write(memoryview(data)):
            self._open = False
            # If our reader has left, the job now learns so, as it would have.
            os.close(self.source)
            self._on_close(self.source)
            return 0
        return len(data)

    def _write(self, data: memoryview) -> bool:
        while data:
            try:
                data = data[os.write(self.target, data) :]
            except BlockingIOError:
                select.select([], [self.target], [])
            except BrokenPipeError:
                return False
            except OSError:  # A full disk may have room again later; a closed pipe ends the job.
                break
        return True

    def finish(self) -> None:
        """Return when all that the job wrote has been passed on."""
        os.eventfd_write(self._finishing, 1)
        self._thread.join()
        os.eventfd_read(self._finishing)

    def leave_to_orphans(self) -> None:
        """Processes that outlive the command can go on printing, through a copy of this one."""
        if self._open:
            self._move()
        if self._open and os.fork() == 0:
            signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGINT, signal.SIGHUP})
            for other in {0, 1, 2} - set(self.targets):
                with contextlib.suppress(OSError):
                    os.close(other)
            self.carry()
            os._exit(0)


def open_streams(targets: list[int]) -> list[Stream]:
    """One stream where stdout and stderr go to the same place, which keeps their order."""
    places: dict[tuple[int, int], list[int]] = {}
    for target in targets:
        status = os.fstat(target)
        places.setdefault((status.st_dev, status.st_ino), []).append(target)
    return [Stream(targets) for targets in places.values()]
