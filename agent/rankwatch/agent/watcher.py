"""Follows one command's ranks, and says when there is something to report."""

import contextlib
import functools
import math
import selectors
import signal
import socket
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from rankwatch.agent import probe_link, procfs, tcp
from rankwatch.agent.census import Census
from rankwatch.agent.hardware import HardwareWatch
from rankwatch.agent.inspector import Inspector
from rankwatch.agent.orders import Orders
from rankwatch.agent.output import OutputDigest
from rankwatch.agent.outsider import Outsider
from rankwatch.agent.probe_link import ProbeLink
from rankwatch.agent.rank import Rank
from rankwatch.agent.reports import Reports
from rankwatch.agent.startup import StartupWatch
from rankwatch.agent.supervisor import warn
from rankwatch.agent.termination import Termination
from rankwatch.wire.messages import Abort, Exit, Inspect, Notice, Report, Settings, TakeDump
from rankwatch.wire.observations import Startup

HEARTBEAT_SECONDS = 1.0
STALLED_HEARTBEAT_SECONDS = 0.5
MIN_REPORT_GAP_SECONDS = 0.05
# Once a rank has failed, its peers may have only moments left to say what they waited in.
AFTER_FAILURE_SECONDS = 0.3
OWN_PAUSE_SECONDS = 2.0
CALM_SECONDS = 0.7


class Watcher:
    def __init__(self, root: int, settings: Settings, notify: Callable[[str], None]) -> None:
        self.census = Census(root, settings.stall_after)
        self.output = OutputDigest()
        self.orders = Orders()
        self.exit: Exit | None = None
        self.termination: Termination | None = None
        self._settings, self._notify = settings, notify
        self.hardware = HardwareWatch()
        self._links: dict[int, ProbeLink] = {}
        self._reports = Reports(self.census, self.output, self.orders, self.hardware)
        self._inspector = Inspector(self.wake, self._links)
        self._selector = selectors.DefaultSelector()
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self.on_readable(self._alarm, lambda: self._alarm.recv(4096))
        self._startup: StartupWatch | None = None
        self._urgent = False
        self._stepped_at = time.monotonic()
        self._reported_at = self._searched_at = 0.0

    def wake(self) -> None:
        """For other threads. It does nothing once the watcher is closed."""
        with contextlib.suppress(OSError):
            self._bell.send(b".")

    def on_readable(self, source: int | socket.socket, handle: Callable[[], object]) -> None:
        self._selector.register(source, selectors.EVENT_READ, handle)

    def ignore(self, source: int | socket.socket) -> None:
        self._selector.unregister(source)

    def accept_probes(self, listener: socket.socket) -> None:
        self.on_readable(listener, lambda: self.add_probe(ProbeLink(listener.accept()[0])))

    def add_probe(self, link: ProbeLink, heard: Sequence[probe_link.Message] = ()) -> None:
        """`heard` is what has already been read from it."""
        self._links[link.pid] = link
        self._searched_at = 0
        self.on_readable(link.socket, lambda: self._hear(link, link.receive()))
        self._hear(link, heard)

    def signalled(self, number: int) -> None:
        now = time.monotonic()
        self.orders.note(number, now)
        self._urgent = True
        if number == signal.SIGCONT:
            self._restart_clocks(now)

    def command_ended(self, code: int | None) -> None:
        now = time.monotonic()
        self.listen(0)
        for rank in self.census.ranks.values():
            rank.demise.check(now)
        if code is not None and (root := self.census.ranks.get(self.census.root)):
            root.demise.code = code
        self.exit = Exit(code, self.orders.explains_end(now, raised=False))

    def listen(self, timeout: float) -> bool:
        """Return whether something came that should not wait for the next step."""
        events, was_running = self._selector.select(timeout), self.exit is None
        for key, _ in events:
            key.data()
            if was_running and self.exit:  # That has read the rest, and reading again would block.
                break
        return self._urgent or any(key.fileobj is self._alarm for key, _ in events)

    def is_calm(self, now: float) -> bool:
        ranks = self.census.ranks.values()
        return (
            not any(rank.still_seconds(now) > CALM_SECONDS for rank in ranks)
            and not self._inspector.is_busy
        )

    def _hear(self, link: ProbeLink, messages: Sequence[probe_link.Message]) -> None:
        now = time.monotonic()
        for message in messages:
            if isinstance(message, probe_link.Identity):
                self.census.claim(link, now)
            elif rank := self.census.ranks.get(link.pid):
                rank.link = link
                match message:
                    case probe_link.Tick():
                        self._urgent |= bool(rank.meter) and message.changes != rank.tick.changes
                        rank.take(message)
                    case probe_link.Reading():
                        self._inspector.take(rank, message)
                        self.wake()
                    case probe_link.End():
                        rank.end = message
                        rank.restart_clocks(message.at)
                        self.wake()
                    case probe_link.Trouble():
                        rank.trouble = message.error
        if link.closed:
            self.ignore(link.socket)
            link.socket.close()
            if self._links.get(link.pid) is link:
                del self._links[link.pid]
            if rank := self.census.ranks.get(link.pid):
                rank.demise.check(now)
                self.wake()

    def _restart_clocks(self, now: float) -> None:
        self._startup = None
        for rank in self.census.living():
            rank.restart_clocks(now)
            self._inspector.refresh(rank)

    def step(self, now: float) -> None:
        if now - self._stepped_at > OWN_PAUSE_SECONDS:  # We were stopped, most likely with the job.
            self._restart_clocks(now)
        self._stepped_at = now
        census = self.census
        if now - self._searched_at > (0.5 if self._is_starting() else 5):
            self._searched_at = now
            census.search(now)
            for link in self._links.values():
                if rank := census.ranks.get(link.pid):
                    rank.link = link
                else:
                    census.claim(link, now)
            census.adopt_the_probeless(now)
        failed = any(
            r.demise.code or (r.end and (r.end.error or r.end.code)) for r in census.ranks.values()
        )
        sockets = functools.cache(tcp.connections)
        for rank in census.ranks.values():
            if rank.demise.code is None and (not rank.alive or rank.is_silent(now)):
                rank.demise.check(now)
            if not rank.alive:
                rank.meter = None
                self._inspector.forget(rank)
                continue
            if rank.outsider:
                self._follow(rank, rank.outsider)
            rank.begins_standstill(now, AFTER_FAILURE_SECONDS if failed else None)
            if rank.meter and rank.meter.is_due(now):
                rank.measure(now, frozenset(census.ranks), sockets())
            if finished := self._inspector.step(rank, now):
                self._reports.add(*finished)
        self._look_at_hardware(now)

    def _follow(self, rank: Rank, outsider: Outsider) -> None:
        if self._inspector.sample(rank, outsider):
            rank.take(outsider.tick)
            if outsider.identity != rank.identity:
                rank.identity = outsider.identity
                self.census.version += 1

    def _look_at_hardware(self, now: float) -> None:
        """Once when the ranks have got going, as a baseline, and then only in long standstills."""
        ranks = [rank for rank in self.census.living() if rank.identity.groups]
        since = now - self.hardware.looked_at
        first = since == math.inf and any(rank.tick.changes > 2 for rank in ranks)
        stalled = any(
            rank.meter and rank.still_seconds(now) > rank.stall_after / 3 for rank in ranks
        )
        if first or (stalled and since > self._settings.stall_after / 2):
            self.hardware.look(
                any(g.backend != "gloo" for rank in ranks for g in rank.identity.groups)
            )

    def _is_starting(self) -> bool:
        living = self.census.living()
        return not living or any(rank.identity.phase in ("starting", "joining") for rank in living)

    def _look_at_startup(self, now: float) -> Startup | None:
        living, launch = self.census.living(), self.census.launch
        joining = (rank.identity for rank in living if rank.identity.phase == "joining")
        masters = [each.master if each.store is None else each.store for each in joining]
        launching = launch and launch.spans_nodes and not self.census.ranks
        if not masters and not launching:
            self._startup = None
            return None
        self._startup = self._startup or StartupWatch(self.census.root, now)
        master = masters[0] if masters else launch.master if launch else ""
        return self._startup.look(now, master, {link.tid for link in self._links.values()})

    def report(self, now: float) -> Report:
        startup = self._look_at_startup(now)
        living = self.census.living()
        troubled = bool(self.exit or startup) or any(rank.meter for rank in living)
        report = self._reports.compose(now, troubled)
        root = procfs.stat(self.census.root)
        stopped = bool(root and root.state == "T") or any(rank.state == "T" for rank in living)
        self._reported_at, self._urgent = now, False
        return replace(
            report,
            suspended=self.orders.is_suspended(now, stopped),
            startup=startup,
            launch=self.census.launch if startup or report.roster else None,
            exit=self.exit,
        )

    def is_report_due(self, now: float) -> bool:
        since = now - self._reported_at
        stalled = any(rank.meter for rank in self.census.ranks.values())
        if since >= (STALLED_HEARTBEAT_SECONDS if stalled else HEARTBEAT_SECONDS):
            return True
        return since >= MIN_REPORT_GAP_SECONDS and (self._urgent or self._reports.has_news())

    def obey(self, message: object) -> None:
        self.wake()
        ranks = self.census.ranks
        match message:
            case Inspect(pids, history):
                for pid in ranks.keys() & pids:
                    self._inspector.refresh(ranks[pid], history)
            case TakeDump(dump_id, pids):
                for pid in ranks.keys() & pids:
                    ranks[pid].find_family(time.monotonic(), frozenset(ranks))
                    self._inspector.dump(ranks[pid], dump_id)
            case Notice(text):
                self._notify(text)
            case Abort(reason) if (
                self._settings.abort_on_hang and not self.termination and not self.exit
            ):
                warn(f"ending the job, as --on-hang abort asks: {reason}")
                self.orders.note(signal.SIGTERM, time.monotonic())
                self.termination = Termination(self.census.root)

    def start_over(self) -> None:
        """The next report says all that is known."""
        self._reports.start_over()

    def close(self) -> None:
        self._inspector.close()
        self.hardware.close()
        for rank in self.census.ranks.values():
            rank.demise.close()
        for link in self._links.values():
            link.socket.close()
        self._selector.close()
        self._alarm.close()
        self._bell.close()
