"""One rank as its agent follows it: its progress, its standstills and its end."""

from collections.abc import Mapping

from rankwatch.agent import procfs
from rankwatch.agent.activity import WORK_CPU, ActivityMeter
from rankwatch.agent.demise import Demise
from rankwatch.agent.outsider import Outsider
from rankwatch.agent.probe_link import End, Identity, ProbeLink, Tick
from rankwatch.agent.stillness import MIN_SECONDS, Habit
from rankwatch.agent.tcp import Connection
from rankwatch.probe.ending import PREEMPTION_SIGNALS
from rankwatch.wire.observations import Pace, Process, Pulse, Standstill

SILENT_SECONDS = 2.0
FAMILY_SECONDS = 10.0
# An alert is due at --stall-after, and its evidence takes about this long to gather.
EVIDENCE_SECONDS = 2.0
_PREEMPTION_MASK = sum(1 << number - 1 for number in PREEMPTION_SIGNALS)


class Rank:
    def __init__(self, pid: int, identity: Identity, now: float, stall_after: float) -> None:
        self.pid, self.identity, self.stall_after = pid, identity, stall_after
        self.link: ProbeLink | None = None
        self.outsider: Outsider | None = None
        self.tick = Tick(now, 0, now, now, (), None)
        self.torch_since: float | None = None
        self.pace: Pace | None = None
        self.trouble = ""
        self.end: End | None = None
        self.demise = Demise(pid)
        self.meter: ActivityMeter | None = None
        """Set during a standstill."""
        self.family: list[int] = []
        self.state = "S"
        self.preemptible = False
        self._habit = Habit(stall_after - EVIDENCE_SECONDS)
        self._threshold = MIN_SECONDS
        self._has_paused = False
        self._still_since = self._quiet_since = self._state_since = now
        self._family_at = self._usage_at = 0.0
        self._usage = self._rates = (0.0, 0.0)

    @property
    def alive(self) -> bool:
        return self.demise.gone_at is None

    @property
    def ended_at(self) -> float | None:
        """A large process takes a while to go, and its probe's socket closes sooner."""
        if self.end:
            return self.end.at
        gone_at, closed_at = self.demise.gone_at, self.link.closed_at if self.link else None
        return (
            closed_at
            if gone_at and closed_at and 0 < gone_at - closed_at < SILENT_SECONDS
            else gone_at
        )

    def process(self) -> Process:
        it = self.identity
        groups = tuple(group.id for group in it.groups)
        return Process(self.pid, it.rank, it.world_size, it.phase, groups, it.recorded, it.is_local)

    def take(self, tick: Tick) -> None:
        if tick.changes != self.tick.changes:
            if self.identity.phase == "joined" and self.tick.counters:
                self._habit.note(tick.changed_at, tick.changed_at - self._still_since)
            self._threshold = self._habit.threshold(tick.changed_at)
            self.restart_clocks(tick.changed_at)
        if tick.pace:  # Samples that span a checkpoint or an evaluation say nothing of the steps.
            self.pace, self._has_paused = None if self._has_paused else tick.pace, bool(self.meter)
        self.tick = tick

    def restart_clocks(self, at: float) -> None:
        self._still_since = self._state_since = max(at, self._still_since)
        self.meter = None

    def still_seconds(self, now: float) -> float:
        return max(0.0, now - self._still_since)

    def is_silent(self, now: float) -> bool:
        if self.link is None or self.link.closed:
            return True
        return self.identity.phase != "starting" and now - self.tick.at > SILENT_SECONDS

    def begins_standstill(self, now: float, sooner: float | None) -> bool:
        # Stacks are sampled rarely, so a few that are alike prove little.
        threshold = (
            max(MIN_SECONDS, self.stall_after - EVIDENCE_SECONDS)
            if self.outsider
            else sooner or self._threshold
        )
        if self.meter or self.still_seconds(now) < threshold:
            return False
        self._has_paused = True
        self.meter = ActivityMeter(self.pid, self.tick.trainer)
        was_busy = self._rates[0] > WORK_CPU or self._rates[1] > 0
        self._quiet_since = (
            max(self._still_since, now - MIN_SECONDS) if was_busy else self._still_since
        )
        return True

    def measure(self, now: float, ranks: frozenset[int], sockets: Mapping[int, Connection]) -> None:
        assert self.meter
        self.find_family(now, ranks)
        self.meter.sample(now, self.family, sockets, {self.link.tid} if self.link else set())

    def find_family(self, now: float, ranks: frozenset[int]) -> None:
        """Under Lightning the other ranks are rank 0's children, but they do none of its work."""
        self.family, self._family_at = procfs.descendants(self.pid, without=ranks), now

    def seems_idle(self, now: float) -> bool:
        """Whether nothing in the rank's tree has worked lately."""
        if not self.meter or not self.meter.measured:
            return False
        return all(each.idle_seconds > MIN_SECONDS for each in self.meter.activity(now))

    def pulse(self, now: float, ranks: frozenset[int]) -> Pulse:
        stat = procfs.stat(self.pid)
        if stat is None or stat.state in "ZX":
            self.demise.check(now)
        elif stat.state != self.state:
            self.state, self._state_since = stat.state, now
        if stat and now - self._usage_at > 0.9:
            self.preemptible |= bool(stat.caught_signals & _PREEMPTION_MASK)
            self._measure_usage(now, ranks, stat)
        return Pulse(
            self.pid,
            self.state,
            self.tick.changes,
            self.still_seconds(now),
            self.tick.counters,
            *self._rates,
            self._standstill(now),
        )

    def _measure_usage(self, now: float, ranks: frozenset[int], own: procfs.Stat) -> None:
        known = set(self.family)
        if now - self._family_at > FAMILY_SECONDS:
            self.find_family(now, ranks)
        stats = [own, *filter(None, map(procfs.stat, self.family))]
        usage = (
            sum(stat.cpu_seconds + stat.reaped_cpu_seconds for stat in stats),
            float(sum(map(procfs.moved_bytes, [self.pid, *self.family]))),
        )
        # A child that is found late brings its whole past with it.
        if self._usage_at and known.issuperset(self.family):
            cpu, moved = (
                max(0.0, after - before) / (now - self._usage_at)
                for before, after in zip(self._usage, usage, strict=True)
            )
            self._rates = round(cpu, 2), round(moved)
        self._usage, self._usage_at = usage, now

    def _standstill(self, now: float) -> Standstill | None:
        if self.meter is None:
            return None
        return Standstill(
            quiet_seconds=now - self._quiet_since if self.meter.measured else 0,
            activity=self.meter.activity(now),
            fixed_seconds=min(now - self.tick.moved_at, self.still_seconds(now)),
            polls=now - self.meter.woke_at < self.stall_after / 2,
            state_seconds=now - self._state_since,
        )
