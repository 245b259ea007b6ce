"""The agents of a synthetic job: each samples its ranks' timelines, and reports as a real one."""

import functools
import math
import random
from collections import deque
from collections.abc import Collection

from rankwatch.simulation.timeline import Event, Timeline
from rankwatch.wire.messages import Dump, Report, Roster
from rankwatch.wire.observations import (
    Activity,
    Ending,
    Frame,
    Inspection,
    Op,
    Pace,
    Process,
    Pulse,
    Stack,
    Standstill,
    Task,
    Wait,
)

FIRST_PID = 10_000
STILL_SECONDS = 1.0
USUAL_STEPS = 3.5
SAMPLES_PER_SECOND = 10
_TORCH = "/venv/lib/python3.12/site-packages/torch"
_OUTER = (Frame("/train/train.py", 120, "main"), Frame("/train/train.py", 200, "<module>"))
_LAYERS = tuple(Frame(f"{_TORCH}/nn/modules/module.py", 1770 + n, "_call_impl") for n in range(12))
_WORKING = {"spins", "checkpoint", "graph_replay"}
_NO_WAIT = Wait("")
_MUTE = {"gil", "stopped"}


@functools.cache
def _stack(line: int, *inner: Frame) -> Stack:
    return (*inner, Frame("/train/train.py", line, "train_step"), *_LAYERS, *_OUTER)


class SimulatedRank:
    def __init__(self, timeline: Timeline, number: int, rng: random.Random) -> None:
        plan = timeline.plan
        self.number, self.pid = number, FIRST_PID + number
        self.groups = {axis: plan.group(axis, number) for axis in plan.axes}
        self.inspected = -1
        self._timeline, self._track, self._rng = timeline, timeline.tracks[number], rng
        self._counters = dict.fromkeys(plan.axes, 0)
        self._pending: deque[Event] = deque()
        self._finished: dict[str, Event] = {}
        self._changes, self._changed_at, self._has_paused = 0, 0.0, False
        self._block_at, self._block_changes, self._waited, self._waited_until = 0.0, 0, 0.0, 0.0

    def process(self) -> Process:
        size, ids = self._timeline.plan.size, tuple(group.id for group in self.groups.values())
        if self._timeline.fault.name == "never_joins":
            return Process(self.pid, self.number, size, "joining")
        return Process(self.pid, self.number, size, "joined", ids, ids)

    def trouble(self, now: float) -> str:
        return (
            self._timeline.fault.name
            if self._track.struck_at <= now < self._track.released_at
            else ""
        )

    def _advance(self, now: float) -> None:
        events, pending = self._track.events, self._pending
        if self.trouble(now) in _MUTE:  # Its probe has stopped, so what it last said stands.
            now = self._track.struck_at - 0.05
        while events and events[0].issued <= now:
            event = events.popleft()
            pending.append(event)
            # gloo counts transfers, and NCCL does not.
            self._counters[event.step.axis] += (
                not event.step.toward or self._timeline.plan.backend == "gloo"
            )
            self._changes, self._changed_at = self._changes + 1, max(self._changed_at, event.issued)
        while pending and pending[0].finished <= now:
            event = pending.popleft()
            if not event.step.toward:
                self._finished[event.step.axis] = event
            self._changes += 1
            self._changed_at = max(self._changed_at, event.finished)
            self._waited += event.finished - max(event.issued, self._waited_until)
            self._waited_until = event.finished

    def pulse(self, now: float) -> Pulse:
        self._advance(now)
        still, trouble = now - self._changed_at, self.trouble(now)
        spins = bool(self._pending) and self._timeline.plan.backend == "nccl"
        joining = self._timeline.fault.name == "never_joins"
        busy = trouble in _WORKING or (not trouble and not joining and (spins or not self._pending))
        standstill = None
        if still >= STILL_SECONDS:
            self._has_paused |= still > USUAL_STEPS * self._timeline.plan.step_seconds
            activity = (Activity(self.pid, self.pid, 0, 1.0, 0),) if busy else ()
            moves = trouble in _WORKING or not (trouble or self._pending or joining)
            idle = min(still, now - self._track.struck_at) if trouble else still
            standstill = Standstill(idle, activity, 0 if moves else still, False, idle)
        state = "T" if trouble == "stopped" else "R" if busy else "S"
        return Pulse(
            self.pid,
            state,
            self._changes,
            still,
            tuple(self._counters.values()),
            float(busy),
            0,
            standstill,
        )

    def _op(self, event: Event) -> Op:
        step, group = event.step, self.groups[event.step.axis]
        order = round(event.issued * 1e6)
        if step.toward:
            peer = self.number + step.toward * group.runs[0][2]
            return Op(step.name, group.id, p2p=True, peer=peer, order=order)
        elements = step.elements + (self.number if step.name == "all_to_all" else 0)
        return Op(
            step.name,
            group.id,
            event.seq,
            sizes=f"Float[{elements}]",
            elements=elements,
            dtype="Float",
            order=order,
        )

    def _stance(self, now: float) -> tuple[Task, Op | None, tuple[str, ...]]:
        """Its main thread, the call that this is in, and the names on its line."""
        trouble, call, names = self.trouble(now), None, ("model",)
        wait, stack = _NO_WAIT, _stack(30)
        if self._timeline.fault.name == "never_joins":
            call, wait = Op("init_process_group"), Wait("socket", "10.0.0.1:29500")
        elif trouble in _WORKING:
            stack = _stack(110)
        elif trouble:
            wait = Wait("file", "/mnt/shards/00417.tar (mount /mnt/shards: nfs4 store:/shards)")
            stack = _stack(25, Frame("/train/data.py", 88, "read_shard"))
        elif self._pending and self._timeline.plan.backend == "gloo":
            first = self._op(self._pending[0])
            call, wait = Op(first.name, first.group, p2p=first.p2p, peer=first.peer), Wait("lock")
            inner = Frame(f"{_TORCH}/distributed/distributed_c10d.py", 3000, first.name)
            stack = _stack(self._pending[0].step.line, inner)
        elif self._pending:
            names, stack = ("item",), _stack(95)
        return Task(self.pid, self.pid, "MainThread", stack, wait, trouble == "gil"), call, names

    def stacks(self, now: float) -> Inspection:
        return Inspection(self.pid, self._changes, self._stance(now)[:1])

    def inspect(self, now: float) -> Inspection:
        if self.trouble(now) in _MUTE:
            return self.stacks(now)
        main, call, names = self._stance(now)
        pending = () if call and call.p2p else tuple(map(self._op, self._pending))
        finished = tuple(map(self._op, self._finished.values()))
        return Inspection(self.pid, self._changes, (main,), 0, True, pending, finished, call, names)

    def ending(self, now: float) -> Ending | None:
        age, frames = now - self._track.struck_at, _stack(25)
        match self.trouble(now):
            case "raises":
                return Ending(age, error="ValueError: the loss is not finite", frames=frames)
            case "killed":
                return Ending(age, gone=True, code=-9)
            case "leaves":
                return Ending(age, gone=True, code=0, frames=frames)
        return None

    def pace(self, now: float) -> Pace | None:
        seconds = now - self._block_at
        if seconds < 4 or self._changes - self._block_changes < 8:
            return None
        samples, share = round(seconds * SAMPLES_PER_SECOND), min(1.0, self._waited / seconds)
        waits = round(self._rng.gauss(samples * share, math.sqrt(samples * share * (1 - share))))
        waits = min(max(waits, 0), samples)
        self._block_at, self._block_changes, self._waited = now, self._changes, 0
        lines = ((Frame("/train/data.py", 60, "decode"), samples - waits),)
        has_paused, self._has_paused = self._has_paused, False
        return None if has_paused else Pace(samples, waits, lines, p2p=self._timeline.plan.pp > 1)


class SimulatedNode:
    def __init__(self, timeline: Timeline, index: int, rng: random.Random) -> None:
        plan, fault = timeline.plan, timeline.fault
        numbers = range(index * plan.per_node, min((index + 1) * plan.per_node, plan.size))
        missing = fault.ranks if fault.name == "never_joins" else ()
        self.name = f"node-{index}"
        self.ranks = [SimulatedRank(timeline, n, rng) for n in numbers if n not in missing]
        self.introduced = self.stalled = False
        self._timeline = timeline
        self._ended: set[int] = set()

    def refresh(self, pids: Collection[int]) -> None:
        for rank in self.ranks:
            if rank.pid in pids:
                rank.inspected = -1

    def dump(self, dump_id: str, pids: Collection[int], now: float) -> Dump:
        asked = (rank for rank in self.ranks if rank.pid in pids)
        return Dump(dump_id, tuple(rank.stacks(now) for rank in asked))

    def report(self, now: float, dumps: tuple[Dump, ...] = ()) -> Report | None:
        """None once the node has died."""
        self._timeline.extend(now)
        if self._timeline.fault.name == "node_dies" and any(
            rank.trouble(now) for rank in self.ranks
        ):
            return None
        roster = None
        if not self.introduced:
            groups = {group.id: group for rank in self.ranks for group in rank.groups.values()}
            roster = Roster(0, tuple(rank.process() for rank in self.ranks), tuple(groups.values()))
            self.introduced, self._ended = True, set()
        pulses = tuple(rank.pulse(now) for rank in self.ranks)
        self.stalled = any(pulse.standstill for pulse in pulses)
        inspections = []
        for rank, pulse in zip(self.ranks, pulses, strict=True):
            if pulse.standstill and (roster or rank.inspected != pulse.changes):
                rank.inspected = pulse.changes
                inspections.append(rank.inspect(now))
        endings = tuple(
            (r.pid, e) for r in self.ranks if r.pid not in self._ended and (e := r.ending(now))
        )
        self._ended.update(pid for pid, _ in endings)
        paces = tuple((rank.pid, pace) for rank in self.ranks if (pace := rank.pace(now)))
        return Report(
            pulses,
            roster=roster,
            inspections=tuple(inspections),
            endings=endings,
            paces=paces,
            dumps=dumps,
        )


def nodes_of(timeline: Timeline, rng: random.Random) -> list[SimulatedNode]:
    count = math.ceil(timeline.plan.size / timeline.plan.per_node)
    return [SimulatedNode(timeline, index, rng) for index in range(count)]
