"""A node's service: it finds the jobs that `run` did not start, and watches each in a thread."""

import functools
import logging
import queue
import selectors
import threading
import time
from collections.abc import Callable

from rankwatch.agent import procfs, survey
from rankwatch.agent.demise import Demise
from rankwatch.agent.probe_folder import PREFIX, ProbeFolder
from rankwatch.agent.probe_link import Identity, Message, ProbeLink
from rankwatch.agent.reporting import Reporting
from rankwatch.agent.uplink import Uplink
from rankwatch.agent.watcher import Watcher
from rankwatch.wire.messages import Settings

SURVEY_SECONDS = 2.0
MAX_JOBS = 256
MAX_STRANGERS = 4096
PATIENCE_SECONDS = 3600.0
log = logging.getLogger(__name__)

Connect = Callable[[int, str, Callable[[], None]], Uplink]
"""Makes a job's uplink from its first process, its master's address, and a way to wake it."""


class _WatchedJob:
    def __init__(self, root: int, master: str, settings: Settings, connect: Connect) -> None:
        self.watcher = Watcher(root, settings, notify=lambda _: None)
        self.arrivals: queue.SimpleQueue[tuple[ProbeLink, list[Message]] | survey.Found] = (
            queue.SimpleQueue()
        )
        self._demise = Demise(root)
        self._reporting = Reporting(self.watcher, connect(root, master, self.watcher.wake))
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def _run(self) -> None:
        try:
            self._reporting.run(self._step)
            self._reporting.finish(PATIENCE_SECONDS, persist=True)
        except Exception:  # The boundary: one job's trouble must not end the service.
            log.exception("stopped watching the job of pid %d", self._demise.pid)
        finally:
            self._reporting.uplink.close()
            self.watcher.close()
            self._demise.close()

    def _step(self) -> None:
        now = time.monotonic()
        while not self.arrivals.empty():
            arrival = self.arrivals.get()
            if isinstance(arrival, tuple):
                self.watcher.add_probe(*arrival)
            else:
                self.watcher.census.adopt(arrival.pid, arrival.identity, now)
        self._demise.check(now)
        # Its exit code can be read once its parent has taken it.
        if self._demise.gone_at and (
            self._demise.code is not None or now - self._demise.gone_at > 1
        ):
            self.watcher.command_ended(self._demise.code)


class Service:
    def __init__(self, folder: ProbeFolder, settings: Settings, connect: Connect) -> None:
        self._folder, self._settings, self._connect = folder, settings, connect
        self._selector = selectors.DefaultSelector()
        self._selector.register(folder.listener, selectors.EVENT_READ, self._accept)
        self._jobs: dict[int, _WatchedJob] = {}
        self._strangers: dict[int, ProbeLink] = {}
        self._first_seen: dict[int, float] = {}
        self._settled: set[int] = set()

    def run(self, stop: threading.Event) -> None:
        surveyed_at = 0.0
        while not stop.is_set():
            for key, _ in self._selector.select(0.5):
                key.data()
            if (now := time.monotonic()) - surveyed_at > SURVEY_SECONDS:
                surveyed_at = now
                self._jobs = {
                    root: job for root, job in self._jobs.items() if job.thread.is_alive()
                }
                self._survey(now)

    def _accept(self) -> None:
        link = ProbeLink(self._folder.listener.accept()[0])
        if len(self._strangers) >= MAX_STRANGERS or link.pid in self._strangers:
            link.socket.close()
            return
        self._strangers[link.pid] = link
        self._selector.register(
            link.socket, selectors.EVENT_READ, functools.partial(self._hear, link)
        )

    def _hear(self, link: ProbeLink) -> None:
        """A probe is a stranger until it says that it is a rank. It speaks for its pid alone."""
        heard = link.receive()
        if not (link.closed or link.identity):
            return
        self._selector.unregister(link.socket)
        del self._strangers[link.pid]
        self._settled.add(link.pid)
        if not link.closed and (job := self._job(survey.root_of(link.pid), link.identity)):
            job.arrivals.put((link, heard))
            job.watcher.wake()
        else:
            link.socket.close()

    def _job(self, root: int, identity: Identity | None) -> _WatchedJob | None:
        if root not in self._jobs and len(self._jobs) < MAX_JOBS:
            master = identity.master if identity else ""
            self._jobs[root] = _WatchedJob(root, master, self._settings, self._connect)
        return self._jobs.get(root)

    def _survey(self, now: float) -> None:
        pids = set(procfs.numbers_in(""))
        self._first_seen = {
            pid: self._first_seen.get(pid, now)
            for pid in pids
            if pid in self._first_seen or (pid not in self._settled and survey.has_torch(pid))
        }
        self._settled &= pids
        ripe = [pid for pid, at in self._first_seen.items() if now - at >= survey.PROBE_SECONDS]
        self._settled.update(pid for pid in ripe if pid not in self._settled and _is_under_run(pid))
        unsettled = set(ripe) - self._settled
        for pid in unsettled:
            launch = survey.launch_by(pid)
            if launch and launch.spans_nodes:  # It may never get as far as ranks.
                self._job(pid, None)
        fresh = unsettled - self._strangers.keys()
        for found in survey.ranks_among(ripe) if fresh else ():
            if found.pid in fresh and (job := self._job(found.root, found.identity)):
                job.arrivals.put(found)
        self._settled |= fresh


def _is_under_run(pid: int) -> bool:
    return f"/{PREFIX}" in procfs.environment(pid).get("PYTHONPATH", "")
