"""When each rank of a synthetic job issues and finishes each op, worked out a step at a time."""

import math
import random
from collections import defaultdict, deque
from dataclasses import dataclass, field

from rankwatch.simulation.faults import HALTING, Fault
from rankwatch.simulation.plan import Plan, Step

LATENCY_SECONDS = 0.002
LAUNCH_SECONDS = 0.001
LOADING_SHARE = 0.1


@dataclass(slots=True)
class Event:
    step: Step
    seq: int
    issued: float = math.inf
    finished: float = math.inf


@dataclass(slots=True)
class Track:
    """One rank's ops. Whoever watches it takes them off the front."""

    events: deque[Event] = field(default_factory=deque)
    counts: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    host: float = 0
    device: float = 0
    struck_at: float = math.inf
    """When the fault or pause began on this rank."""
    released_at: float = math.inf


class Timeline:
    def __init__(self, plan: Plan, fault: Fault, rng: random.Random) -> None:
        self.plan, self.fault, self._rng = plan, fault, rng
        self.tracks = [Track() for _ in range(plan.size)]
        self._programs = [plan.program(stage) for stage in range(plan.pp)]
        self._running = [] if fault.name == "never_joins" else list(range(plan.size))
        self._horizon = 0.0
        self._has_struck = False

    def extend(self, until: float) -> None:
        while self._running and self._horizon <= until:
            strikes = not self._has_struck and self._horizon >= self.fault.at
            self._has_struck |= strikes
            self._run_step(strikes)
            self._horizon = min(
                (self.tracks[rank].host for rank in self._running), default=math.inf
            )

    def _events(self, rank: int, strikes: bool) -> list[Event]:
        fault, track = self.fault, self.tracks[rank]
        program, index = list(self._programs[self.plan.stage(rank)]), fault.index
        if strikes and rank in fault.ranks:
            if fault.name == "other_op":
                program[index] = program[index]._replace(name="broadcast", line=99)
            elif fault.name == "other_size":
                program[index] = program[index]._replace(elements=7)
            elif fault.name == "other_order":
                program[index : index + 2] = program[index + 1], program[index]
        events = []
        for step in program:
            kind = f"{step.name}{step.toward}" if step.toward else step.axis
            track.counts[kind] += 1
            events.append(Event(step, track.counts[kind]))
        return events

    def _run_step(self, strikes: bool) -> None:
        plan, fault, ahead = self.plan, self.fault, self.plan.backend == "nccl"
        todo = {rank: self._events(rank, strikes) for rank in self._running}
        for rank, events in todo.items():
            if ahead:
                self._issue_ahead(rank, events, strikes)
            self.tracks[rank].events += events
        position = dict.fromkeys(todo, 0)
        arrivals: dict[object, list[tuple[int, float]]] = defaultdict(list)
        ready, self._running = deque(todo), []
        while ready:
            rank = ready.popleft()
            track, index = self.tracks[rank], position[rank]
            if index == len(todo[rank]):
                track.host = track.device  # The loss is read, which waits for the GPU.
                self._running.append(rank)
                continue
            event = todo[rank][index]
            step = event.step
            computed = track.device + step.share * plan.step_seconds * self._rng.uniform(0.9, 1.1)
            if not ahead:
                event.issued = self._host_delay(rank, index, computed, strikes)
            if event.issued == math.inf:
                continue
            members = plan.members(step.axis, rank)
            key: object = step.axis, members.start, event.seq
            if step.toward:
                peer = rank + step.toward * members.step
                key = (rank, peer, event.seq) if step.name == "send" else (peer, rank, event.seq)
            arrived = arrivals[key]
            arrived.append((rank, max(computed, event.issued)))
            if len(arrived) < (2 if step.toward else len(members)):
                continue
            hit = [
                n for n, _ in arrived if strikes and n in fault.ranks and position[n] == fault.index
            ]
            finish = max(start for _, start in arrived) + LATENCY_SECONDS
            if hit and fault.name in ("other_op", "other_size", "link_dies"):
                continue
            for member, _ in arrived:
                if not (member in hit and fault.name == "gpu_hangs"):
                    todo[member][position[member]].finished = self.tracks[member].device = finish
                    position[member] += 1
                    ready.append(member)

    def _issue_ahead(self, rank: int, events: list[Event], strikes: bool) -> None:
        at = self.tracks[rank].host
        for index, event in enumerate(events):
            at = event.issued = self._host_delay(rank, index, at + LAUNCH_SECONDS, strikes)

    def _host_delay(self, rank: int, index: int, at: float, strikes: bool) -> float:
        """When Python gets to an op, if nothing else would have it there `at`."""
        fault, track = self.fault, self.tracks[rank]
        if index == 0:
            straggles = fault.name == "straggles" and self._has_struck and rank in fault.ranks
            at += self.plan.step_seconds * (LOADING_SHARE + 2 * straggles)
        if not (strikes and rank in fault.ranks and index == fault.index):
            return at
        if fault.name in HALTING:
            track.struck_at = at
            return math.inf
        if fault.name in ("checkpoint", "short_pause", "graph_replay"):
            track.struck_at, track.released_at = at, at + fault.seconds
            return track.released_at
        return at
