"""Feeds a watcher with what the supervisor passes on: the job's output, signals and exit code."""

import contextlib
import functools
import os
import threading
import time

from rankwatch.agent import procfs
from rankwatch.agent.relay import CHUNK_BYTES, Stream
from rankwatch.agent.supervisor import Job
from rankwatch.agent.watcher import Watcher

ATTRIBUTION_GAP_SECONDS = 0.01


class JobFeed:
    def __init__(self, job: Job, watcher: Watcher) -> None:
        self._job, self._watcher = job, watcher
        self._written: dict[int, int] = {}
        self._attributed_at = 0.0
        self._events = b""
        self._heirs: list[threading.Thread] = []
        self._kept = list(job.streams)
        watcher.on_readable(job.events, self._read_events)
        for stream in job.streams:
            watcher.on_readable(stream.copy, functools.partial(self._read_output, stream))
        if job.folder:
            watcher.accept_probes(job.folder.listener)

    def _read_output(self, stream: Stream) -> None:
        with contextlib.suppress(BlockingIOError):
            data, now = os.read(stream.copy, CHUNK_BYTES), time.monotonic()
            self._watcher.output.feed(stream.copy, data, now, self._writer(len(data), now))
            if len(data) > CHUNK_BYTES // 8:
                time.sleep(0.05)  # In a flood, miss some output rather than take a core.

    def _writer(self, size: int, now: float) -> int:
        """Ranks share one pipe. If just one has written, and exactly this much, the text is its."""
        ranks = self._watcher.census.ranks
        if self._job.pid in ranks and len(ranks) == 1:
            return self._job.pid
        if now - self._attributed_at < ATTRIBUTION_GAP_SECONDS:
            return 0
        self._attributed_at = now
        before, self._written = self._written, {pid: procfs.written_bytes(pid) for pid in ranks}
        writers = [
            pid for pid, total in self._written.items() if total - before.get(pid, 0) == size
        ]
        return writers[0] if len(writers) == 1 else 0

    def _read_events(self) -> None:
        data = os.read(self._job.events, 4096)
        *lines, self._events = (self._events + data).split(b"\n")
        for kind, number in map(bytes.split, lines):
            if kind == b"signal":
                self._watcher.signalled(int(number))
            elif kind == b"closed":
                self._release(int(number))
            else:
                self._watcher.ignore(self._job.events)
                self._watcher.command_ended(int(number))
                return
        if not data:
            self._watcher.ignore(self._job.events)
            self._take_over()

    def _release(self, source: int) -> None:
        self._kept = [stream for stream in self._kept if stream.source != source]
        os.close(source)

    def _take_over(self) -> None:
        """The supervisor was killed. Without a reader for its output, the job would die as well."""
        self._heirs = [threading.Thread(target=stream.carry) for stream in self._kept]
        for heir in self._heirs:
            heir.start()
        ended, announce = os.pipe()

        def await_job() -> None:
            while (stat := procfs.stat(self._job.pid)) and stat.state != "Z":
                time.sleep(0.2)
            os.close(announce)

        def on_end() -> None:
            self._watcher.ignore(ended)
            self._watcher.command_ended(None)

        self._watcher.on_readable(ended, on_end)
        threading.Thread(target=await_job, daemon=True).start()

    def close(self) -> None:
        if self._heirs and self._job.folder:
            self._job.folder.remove()
        for heir in self._heirs:
            heir.join()
