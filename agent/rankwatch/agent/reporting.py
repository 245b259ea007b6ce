"""The agent's loop: it lets a watcher work, and carries its reports until the command ends."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from rankwatch.agent.uplink import Uplink
from rankwatch.agent.watcher import Watcher
from rankwatch.wire.messages import Exit, Report

STEP_SECONDS = 0.1
CALM_STEP_SECONDS = 0.25
MOVE_SECONDS = 1.0


class Reporting:
    def __init__(self, watcher: Watcher, uplink: Uplink) -> None:
        self._watcher, self.uplink = watcher, uplink
        self._session: object = None

    def run(self, each_step: Callable[[], None]) -> None:
        """Return when the command has ended."""
        watcher, stepped_at = self._watcher, 0.0
        while not watcher.exit:
            pause = CALM_STEP_SECONDS if watcher.is_calm(time.monotonic()) else STEP_SECONDS
            woken = watcher.listen(max(0.0, stepped_at + pause - time.monotonic()))
            self._obey()
            now = time.monotonic()
            if not watcher.exit and (woken or now - stepped_at >= pause):
                stepped_at = now
                watcher.step(now)
                each_step()
                if not watcher.exit:
                    self._send(watcher.report if watcher.is_report_due(now) else None)

    def finish(self, patience_seconds: float, persist: bool = False) -> bool:
        """Return whether the server has the last report. Only with `persist` is it tried again."""
        self.uplink.hello = replace(self.uplink.hello, leaving=True)
        self._say_farewell(self._watcher.report, patience_seconds, persist)
        self._obey()
        if self._watcher.termination:
            self._watcher.termination.finish()
        return self.uplink.finished.is_set()

    def move(self, uplink: Callable[[], Uplink]) -> None:
        """Leave the job that this agent was taken for, and join another."""
        self._say_farewell(
            lambda _: Report(exit=Exit(None, moved=True)), MOVE_SECONDS, persist=False
        )
        self.uplink.close()
        self.uplink = uplink()

    def _send(self, compose: Callable[[float], Report] | None) -> bool:
        """A new connection gets a whole report at once."""
        session = self.uplink.session
        if session is not None and session is not self._session:
            self._session, compose = session, compose or self._watcher.report
            self._watcher.start_over()
        if session is None or compose is None:
            return False
        self.uplink.send(session, compose(time.monotonic()))
        return True

    def _obey(self) -> None:
        while not self.uplink.inbox.empty():
            self._watcher.obey(self.uplink.inbox.get())

    def _say_farewell(
        self, compose: Callable[[float], Report], patience_seconds: float, persist: bool
    ) -> None:
        uplink, deadline = self.uplink, time.monotonic() + patience_seconds
        failures, sent_in = uplink.failures, None
        uplink.retry_now()
        while not uplink.finished.is_set() and (persist or uplink.failures == failures):
            if time.monotonic() > deadline:
                uplink.give_up()
                break
            if uplink.session is not sent_in and self._send(compose):
                sent_in = self._session
            self._watcher.listen(STEP_SECONDS)
