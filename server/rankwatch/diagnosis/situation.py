"""What every rule needs to know of a snapshot, worked out once."""

from collections.abc import Iterable
from functools import cached_property

from rankwatch.diagnosis import stance
from rankwatch.diagnosis.conduct import Conduct, conduct_of, main_task
from rankwatch.diagnosis.graph import Meeting, WaitGraph, is_open_ended
from rankwatch.diagnosis.snapshot import Node, Pause, Rank, Snapshot
from rankwatch.diagnosis.wording import duration
from rankwatch.probe.frames import is_c10d_call
from rankwatch.probe.groups import DEFAULT_TIMEOUT_SECONDS
from rankwatch.wire.observations import Op, Stack

UNHEARD_SECONDS = 2.5
LEARNT_MARGIN = 2.0
# Whatever was asked for or learnt, an alert must come before the op's timeout ends the job.
TIMEOUT_SHARE = 0.8


class Situation:
    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self.snapshot, self.now = snapshot, now
        self.ranks = snapshot.ranks
        self.stall_after = snapshot.settings.stall_after
        self.watched_seconds = now - snapshot.resumed_at
        self._conducts: dict[int, Conduct] = {}
        self.ended: set[int] = set()
        self.unheard: set[int] = set()
        self.stopped: set[int] = set()
        self.living: list[Rank] = []
        """Ranks whose process is there and whose agent is heard."""
        for number, rank in self.ranks.items():
            if rank.ending:
                self.ended.add(number)
            if (rank.ending and rank.ending.gone) or rank.node.exit:
                self.ended.add(number)
            elif self.is_unheard(rank.node):
                self.unheard.add(number)
            else:
                self.living.append(rank)
                if rank.pulse.state == "T":
                    self.stopped.add(number)

    def since(self, at: float) -> float:
        return self.now - max(at, self.snapshot.resumed_at)

    def is_unheard(self, node: Node) -> bool:
        return node.exit is None and self.now - node.heard_at > UNHEARD_SECONDS

    @cached_property
    def graph(self) -> WaitGraph:
        return WaitGraph(self.snapshot, self.ended | self.unheard | self.stopped)

    def conduct(self, number: int) -> Conduct:
        if number not in self._conducts:
            self._conducts[number] = conduct_of(self.ranks[number])
        return self._conducts[number]

    def main_stack(self, number: int) -> Stack:
        rank = self.ranks.get(number)
        main = main_task(rank.inspection) if rank and rank.inspection else None
        return main.frames if main else ()

    def still_seconds(self, number: int) -> float:
        return min(self.ranks[number].pulse.still_seconds, self.watched_seconds)

    def device_seconds(self, number: int) -> float:
        inspection = self.ranks[number].inspection
        return min(inspection.device_seconds if inspection else 0, self.still_seconds(number))

    def held_seconds(self, meetings: Iterable[Meeting]) -> float:
        """For how long the first of these ops' waiters has been seen to wait."""
        return min(
            max((meeting.longest_seconds for meeting in meetings), default=0.0),
            self.watched_seconds,
        )

    def together_seconds(self, numbers: Iterable[int]) -> float:
        """For how long all these ranks provably stood still at the same time.

        Ranks are sampled at different moments, so only then do their waits form one picture.
        """
        ranks = [self.ranks[number] for number in numbers]
        began = max(self.snapshot.resumed_at, *(rank.still_since for rank in ranks))
        return min(rank.node.heard_at for rank in ranks) - began

    def timeout(self, meetings: Iterable[Meeting]) -> float:
        groups = self.snapshot.groups
        timeouts = (groups[m.op.group].timeout_seconds for m in meetings if m.op.group in groups)
        return min(timeouts, default=DEFAULT_TIMEOUT_SECONDS)

    def stall_limit(self, meetings: list[Meeting], pause: Pause | None = None) -> float:
        return self._limit(self.stall_after, meetings, pause)

    def busy_limit(self, meetings: list[Meeting], pause: Pause | None = None) -> float:
        asked = self.snapshot.settings.busy_after
        return self._limit(asked or self.timeout(meetings) / 2, meetings, pause)

    def _limit(self, seconds: float, meetings: list[Meeting], pause: Pause | None) -> float:
        if pause and pause.site:
            seconds = max(seconds, LEARNT_MARGIN * self.snapshot.learnt.get(pause, 0))
        timed = any(meeting.op.group for meeting in meetings)
        return min(seconds, TIMEOUT_SHARE * self.timeout(meetings)) if timed else seconds

    def lasting(self, seconds: float) -> str:
        """` for 31 s`, as far as that is known."""
        if self.snapshot.source == "agents":
            return f" for {duration(seconds)}"
        return (
            f" for the {duration(seconds)} that it was watched"
            if self.snapshot.source == "stacks"
            else ""
        )

    def op_text(self, op: Op) -> str:
        group = self.snapshot.groups.get(op.group)
        text = f"{op.name} #{op.seq}" if op.seq else op.name
        if op.peer is not None:
            text += f" {'from' if op.name == 'recv' else 'to'} rank {op.peer}"
        return f"{text} of group {group.name}" if group else text

    @cached_property
    def on_gpu(self) -> bool:
        return any(group.backend != "gloo" for group in self.snapshot.groups.values())

    @cached_property
    def sees_signals(self) -> bool:
        return any(node.sees_signals for node in self.snapshot.nodes)

    @cached_property
    def may_have_more_nodes(self) -> bool:
        return any(rank.process.is_local for rank in self.living)

    @cached_property
    def vague(self) -> set[int]:
        """Ranks that wait for communication or for their GPU, in an op that cannot be seen."""
        graph = self.graph
        found = {n for n, ops in graph.ops.items() if is_open_ended(ops[0])}
        mute = []
        for rank in self.living:
            inspection = rank.inspection
            if inspection is None or rank.number in graph.ops or rank.number in self.stopped:
                continue
            # The stack is read a moment after the ops, and the rank may have entered a call since.
            if any(is_c10d_call(f.function, f.file) for f in self.main_stack(rank.number)):
                found.add(rank.number)
            elif not inspection.answered:
                mute.append(rank.number)
            elif stance.is_pinned(rank) and (
                stance.is_in_work_wait(inspection) or self.waits_for_gpu(rank.number)
            ):
                found.add(rank.number)
        if mute:  # Some CUDA calls wait with the GIL held. Such a rank stands where its peers do.
            waiting_at = {self.main_stack(number)[:1] for number in graph.ops} - {()}
            found.update(number for number in mute if self.main_stack(number)[:1] in waiting_at)
        return found

    def waits_for_gpu(self, number: int) -> bool:
        inspection = self.ranks[number].inspection
        if inspection is None or not self.on_gpu:
            return False
        # A line that only copies counts once the rank has spun in that one call for a while.
        return stance.is_in_device_sync(inspection) or (
            self.device_seconds(number) > self.stall_after / 4 and self.conduct(number).working
        )

    @cached_property
    def free(self) -> list[int]:
        """Living ranks that wait for no other."""
        waiting = self.graph.ops.keys() | self.vague
        return sorted(rank.number for rank in self.living if rank.number not in waiting)

    @cached_property
    def _cycles(self) -> list[tuple[list[int], list[int]]]:
        return [(cycle, self._way_out(cycle)) for cycle in self.graph.cycles()]

    @property
    def closed_cycles(self) -> list[list[int]]:
        return [cycle for cycle, way_out in self._cycles if not way_out]

    def _way_out(self, cycle: list[int]) -> list[int]:
        """Ops can be asynchronous. Return the ranks that may yet break this cycle by going on."""
        outsiders: set[int] = set()
        asked: set[tuple[str, int]] = set()
        for number in cycle:
            inspection = self.ranks[number].inspection
            for op in inspection.pending if inspection else ():
                if op.seq and (op.group, op.seq) not in asked:
                    asked.add((op.group, op.seq))
                    meeting = Meeting(op, [number])
                    self.graph.take_attendance(meeting)
                    outsiders.update(n for n in meeting.absent if n not in self.graph.ops)
        outsiders -= self.ended
        if outsiders:
            return sorted(outsiders)
        elsewhere = [number for number in cycle if self._is_elsewhere(self.ranks[number])]
        if len(elsewhere) < len(cycle):
            return elsewhere
        return [number for number in elsewhere if self.conduct(number).working]

    def _is_elsewhere(self, rank: Rank) -> bool:
        """Whether the main thread computes, or waits for something other than its ops."""
        inspection = rank.inspection
        if inspection is None or stance.cannot_go_on(rank) or stance.polls_for_work(inspection):
            return False
        conduct = self.conduct(rank.number)
        if conduct.working:  # On NCCL a waiter spins, in any line that touches the GPU.
            return not stance.is_pinned(rank) or conduct.delegate is not None or not self.on_gpu
        kind = conduct.main.wait.kind if conduct.main else ""
        return conduct.delegate is not None or kind not in ("", "lock", "poll")

    @cached_property
    def roots(self) -> list[int]:
        """The ranks that the others wait for in the end. They need not have an agent."""
        ways_out = (number for _, way_out in self._cycles for number in way_out)
        certain = sorted({*self.graph.roots, *ways_out} - self.vague)
        if certain or not self.vague:
            return certain
        # A vague waiter waits for somebody that is not waiting.
        standing = [n for n in self.free if self.ranks[n].pulse.standstill]
        return sorted({*standing, *self.unheard}) if len(standing) == len(self.free) else self.free

    def behind(self, numbers: Iterable[int]) -> list[Meeting]:
        """The ops that these ranks hold up. A vague waiter passes their delay on."""
        numbers = list(numbers)
        given = set(numbers)
        cycles = (
            n for cycle, way_out in self._cycles if not given.isdisjoint(way_out) for n in cycle
        )
        return self.graph.behind([*numbers, *cycles, *sorted(self.vague)])

    def waited_seconds(self, numbers: Iterable[int]) -> float:
        vague = max(map(self.still_seconds, self.vague), default=0.0)
        return max(vague, self.held_seconds(self.behind(numbers)))
