"""Which threads and descendants of a process work, and when each last did."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from rankwatch.agent import procfs
from rankwatch.agent.tcp import Connection
from rankwatch.wire.observations import NETWORK_TID, REAPED_TID, Activity

WINDOW_SECONDS = 0.45
# Idle and polling threads use 0-2% of a core.
WORK_CPU = 0.15
STARVED_CPU = 0.03
WORK_BYTES_PER_SECOND = 100_000
WORK_NETWORK_BYTES_PER_SECOND = 20_000
MAX_ACTIVITIES = 64
# These threads spin while they wait.
_BACKEND = re.compile(r"gloo|nccl|cuda|tcpstore", re.I)


class _Totals(NamedTuple):
    cpu_seconds: float
    moved_bytes: int
    runnable: bool = False


_AT_BIRTH = _Totals(0, 0, runnable=True)


class ActivityMeter:
    def __init__(self, pid: int, main: int = 0) -> None:
        self.pid, self._main = pid, main or pid
        self.measured = False
        self.woke_at = 0.0
        self._sampled_at = 0.0
        self._wakeups = 0
        self._totals: dict[tuple[int, int], _Totals] = {}
        self._worked: dict[tuple[int, int], tuple[float, float, float]] = {}

    def is_due(self, now: float) -> bool:
        return now - self._sampled_at >= WINDOW_SECONDS

    def sample(
        self,
        now: float,
        descendants: list[int],
        sockets: Mapping[int, Connection],
        ignore: set[int],
    ) -> None:
        totals = {key: t for key, t in self._read(descendants, sockets) if key[1] not in ignore}
        wakeups = procfs.wakeups(self.pid, self._main)
        if self._sampled_at:
            self.measured = True
            self.woke_at = now if wakeups != self._wakeups else self.woke_at
            for key, total in totals.items():
                self._compare(now, key, self._totals.get(key, _AT_BIRTH), total)
        self._totals, self._sampled_at, self._wakeups = totals, now, wakeups

    def _compare(self, now: float, key: tuple[int, int], before: _Totals, after: _Totals) -> None:
        seconds = now - self._sampled_at
        cpu = max(0.0, after.cpu_seconds - before.cpu_seconds) / seconds
        rate = max(0, after.moved_bytes - before.moved_bytes) / seconds
        starved = before.runnable and after.runnable and cpu > STARVED_CPU
        enough = WORK_NETWORK_BYTES_PER_SECOND if key[1] == NETWORK_TID else WORK_BYTES_PER_SECOND
        if cpu > WORK_CPU or starved or rate > enough:
            self._worked.pop(key, None)
            self._worked[key] = now, cpu, rate
            if len(self._worked) > MAX_ACTIVITIES:
                del self._worked[next(iter(self._worked))]

    def _read(
        self, descendants: list[int], sockets: Mapping[int, Connection]
    ) -> Iterator[tuple[tuple[int, int], _Totals]]:
        children = {pid: stat for pid in descendants if (stat := procfs.stat(pid))}
        queues = any(child.state == "R" for child in children.values())
        for tid in procfs.numbers_in(f"{self.pid}/task"):
            path = procfs.task(self.pid, tid)
            if (stat := procfs.stat(path)) and (tid == self.pid or not _BACKEND.search(stat.name)):
                moved = procfs.moved_bytes(path)
                yield (self.pid, tid), _Totals(stat.cpu_seconds, moved, stat.state == "R")
                if tid == self.pid:
                    yield (self.pid, REAPED_TID), _Totals(stat.reaped_cpu_seconds, 0, queues)
        for pid, child in children.items():
            cpu_seconds = child.cpu_seconds + child.reaped_cpu_seconds
            yield (pid, pid), _Totals(cpu_seconds, procfs.moved_bytes(pid), child.state == "R")
        # A forked child has its parent's sockets too; each counts for its first holder.
        unclaimed = dict(sockets)
        for pid in self.pid, *descendants:
            own = (unclaimed.pop(inode, None) for inode in procfs.socket_inodes(pid))
            yield (pid, NETWORK_TID), _Totals(0, sum(each.moved_bytes for each in own if each))

    def activity(self, now: float) -> tuple[Activity, ...]:
        return tuple(
            Activity(pid, tid, now - at, round(cpu, 2), round(rate))
            for (pid, tid), (at, cpu, rate) in self._worked.items()
        )
