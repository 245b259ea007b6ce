"""What the signals to a command mean: an order to stop, or a suspension."""

import signal

from rankwatch.probe.ending import PREEMPTION_SIGNALS

_STOP = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
# Schedulers warn of preemption with these, but jobs also take them as "save and go on".
_WARNING = set(PREEMPTION_SIGNALS) - _STOP
WARNING_SECONDS = 600.0
# A signal to a whole group can end a rank just before it reaches us.
SIMULTANEOUS_SECONDS = 0.05
# Slurm sends SIGSTOP a moment after SIGTSTP.
STOP_FOLLOWS_SECONDS = 10.0


class Orders:
    def __init__(self) -> None:
        self._stop_at: float | None = None
        self._warned_at: float | None = None
        self._suspended_at: float | None = None

    def note(self, number: int, now: float) -> None:
        if number in _STOP:
            self._stop_at = self._stop_at or now
        elif number in _WARNING:
            self._warned_at = now
        elif number == signal.SIGTSTP:
            self._suspended_at = now
        elif number == signal.SIGCONT:
            self._suspended_at = None

    def explains_end(self, at: float, raised: bool) -> bool:
        at += SIMULTANEOUS_SECONDS
        if self._stop_at is not None and self._stop_at <= at:
            return True
        return (
            not raised
            and self._warned_at is not None
            and 0 <= at - self._warned_at < WARNING_SECONDS
        )

    def is_suspended(self, now: float, stopped: bool) -> bool:
        at = self._suspended_at
        return at is not None and (stopped or now - at < STOP_FOLLOWS_SECONDS)
