"""Who waits for whom. Ranks point to ops and ops to ranks, so the graph is linear in the job."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from rankwatch.diagnosis import stance
from rankwatch.diagnosis.snapshot import Rank, Snapshot
from rankwatch.wire.observations import Op, ranks_in

_STILL_SECONDS = attrgetter("pulse.still_seconds")


@dataclass(eq=False, slots=True)
class Meeting:
    """One op, and where each of its members is."""

    op: Op
    waiters: list[int] = field(default_factory=list)
    absent: list[int] = field(default_factory=list)
    finished: list[int] = field(default_factory=list)
    queued: list[int] = field(default_factory=list)
    """Of the absent, those that have issued the op, but behind another."""
    longest_seconds: float = 0
    since: float = math.inf
    """When the first of its waiters began to wait."""


class WaitGraph:
    def __init__(self, snapshot: Snapshot, out_of_action: set[int]) -> None:
        """Ranks that are `out_of_action` (ended, stopped or unheard) wait for nobody."""
        self._snapshot, self._out = snapshot, out_of_action
        self._members: dict[str, list[int]] = {}
        self.ops: dict[int, tuple[Op, ...]] = {}
        for number, rank in snapshot.ranks.items():
            if number not in out_of_action and (ops := stance.current_ops(rank, snapshot.groups)):
                self.ops[number] = ops
        self._infer_from_counters()
        meetings: dict[Hashable, Meeting] = {}
        self.meetings_of: dict[int, list[Meeting]] = {}
        for number in sorted(self.ops):
            own = self.meetings_of[number] = []
            for op in self.ops[number]:
                key = _key(number, op)
                meeting = meetings.get(key) or meetings.setdefault(key, Meeting(op))
                if meeting not in own:
                    meeting.waiters.append(number)
                    own.append(meeting)
        self.meetings = list(meetings.values())
        self.awaited_in: dict[int, list[Meeting]] = defaultdict(list)
        for meeting in self.meetings:
            waiters = [snapshot.ranks[number] for number in meeting.waiters]
            first = max(waiters, key=_STILL_SECONDS)
            meeting.longest_seconds, meeting.since = first.pulse.still_seconds, first.still_since
            self.take_attendance(meeting)
            for number in meeting.absent:
                self.awaited_in[number].append(meeting)
        self.roots = sorted(number for number in self.awaited_in if number not in self.ops)
        """Ranks that are waited for, and wait for nobody."""
        self.stuck = [m for m in self.meetings if not m.absent and not is_open_ended(m.op)]
        """Ops that nobody is missing from."""

    def members(self, op: Op) -> list[int]:
        group = self._snapshot.groups.get(op.group)
        if group is None:
            return ranks_in(op.runs) or list(range(self._snapshot.world_size))
        if op.group not in self._members:
            self._members[op.group] = ranks_in(group.runs)
        return self._members[op.group]

    def _infer_from_counters(self) -> None:
        """With no recorder, a rank that has issued more ops than a peer waits for it."""
        ranks = self._snapshot.ranks
        counts: dict[str, dict[int, int]] = defaultdict(dict)
        for number, rank in ranks.items():
            # The counters of a destroyed group were last read a moment before its end.
            process = rank.process
            if len(process.recorded) < len(process.groups) and process.phase != "left":
                for group, count in zip(process.groups, rank.pulse.counters, strict=False):
                    if group not in process.recorded:
                        counts[group][number] = count
        if not counts:
            return
        # gloo counts transfers too, and then the counters of healthy ranks differ.
        transfers = any(pace.p2p for rank in ranks.values() for pace in rank.paces[-1:])
        transfers |= any(op.p2p for ops in self.ops.values() for op in ops)
        for group, of_rank in counts.items():
            lowest, highest = min(of_rank.values()), max(of_rank.values())
            for number, count in of_rank.items():
                rank = ranks[number]
                if number in self.ops or number in self._out or rank.inspection is None:
                    continue
                in_backward = stance.is_in_backward(rank.inspection) and stance.is_pinned(rank)
                if in_backward and count == highest and (count > lowest or len(counts) == 1):
                    self.ops[number] = (Op("all_reduce", group),)
                elif count > lowest and not transfers and rank.inspection.answered:
                    self.ops[number] = (Op(stance.UNNAMED_OP, group),)

    def take_attendance(self, meeting: Meeting) -> None:
        op, ranks = meeting.op, self._snapshot.ranks
        if is_open_ended(op):
            return
        if op.p2p:
            if op.peer is not None and not self._is_matched(meeting.waiters[0], op):
                meeting.absent.append(op.peer)
                peer = ranks.get(op.peer)
                pending = peer.inspection.pending if peer and peer.inspection else ()
                if any(_answers(other, op, meeting.waiters[0]) for other in pending):
                    meeting.queued.append(op.peer)
            return
        present = set(meeting.waiters)
        witness = ranks[meeting.waiters[0]]
        comparable = op.seq > 0 and witness.counter(op.group) == _last_issued(witness, op.group)
        for number in self.members(op):
            if number in present:
                continue
            rank = ranks.get(number)
            if rank and op.name == "init_process_group":
                where = "entered" if self._has_come(rank, witness) else "absent"
            else:
                where = self._whereabouts(rank, op, comparable) if rank else "absent"
            if where == "finished":
                meeting.finished.append(number)
            elif where != "entered":
                meeting.absent.append(number)
                if where == "queued":
                    meeting.queued.append(number)
        # A rank that ended well may have done its part: some ops finish early for some members.
        living = [n for n in meeting.absent if n not in ranks or ranks[n].ending is None]
        meeting.absent = living or meeting.absent
        # No member finishes such an op before all have entered it, even those that nobody sees.
        if meeting.finished and op.name not in stance.ROOTED_OPS:
            meeting.absent = [number for number in meeting.absent if number in ranks]

    def _has_come(self, rank: Rank, waiter: Rank) -> bool:
        """Some ranks are through init_process_group while others are still in it."""
        if rank.ending or rank.process.phase in ("starting", "left"):
            return False
        # If the waiter has counters, it joins again, and this rank may still be in the old world.
        is_first_world = not waiter.pulse.counters
        return is_first_world or rank.process.phase == "joining" or rank.number in self.ops

    def _is_matched(self, number: int, op: Op) -> bool:
        return any(_answers(other, op, number) for other in self.ops.get(op.peer or 0, ()))

    def _whereabouts(self, rank: Rank, op: Op, counters_compare: bool) -> str:
        inspection = rank.inspection
        if op.name == stance.TEARDOWN_OP:
            return "finished" if rank.process.phase == "left" or rank.ending else "absent"
        if op.seq and inspection and inspection.answered:
            own = [other.seq for other in inspection.pending if other.group == op.group]
            if op.seq in own:
                return "queued"
            if (own and min(own) > op.seq) or _last_issued(rank, op.group) >= op.seq:
                return "finished"
        elif rank.number in self._out:
            return "absent"
        elif counters_compare and (rank.counter(op.group) or 0) >= op.seq:
            if rank.pulse.standstill:
                return "entered"
            # On a GPU, a rank that advances may only have queued the op, and be on its way there.
            group = self._snapshot.groups.get(op.group)
            return "finished" if group and group.backend == "gloo" else "absent"
        mine = self.ops.get(rank.number, ())
        if op.name in stance.SETUP_OPS:
            return "entered" if mine and mine[0].name == op.name else "absent"
        # Without numbers on both sides, being in some collective of the group has to do.
        same_group = mine and mine[0].group == op.group and not mine[0].p2p
        return "entered" if same_group and not (op.seq and mine[0].seq) else "absent"

    def behind(self, ranks: Iterable[int], meetings: Iterable[Meeting] = ()) -> list[Meeting]:
        """The ops that are held up by these ranks and ops, directly or not, nearest first."""
        found = dict.fromkeys(meetings)
        queue = [*ranks, *(number for meeting in found for number in meeting.waiters)]
        seen = set(queue)
        for number in queue:
            for meeting in self.awaited_in.get(number, ()):
                if meeting not in found:
                    found[meeting] = None
                    fresh = [waiter for waiter in meeting.waiters if waiter not in seen]
                    seen.update(fresh)
                    queue += fresh
        return list(found)

    def cycles(self) -> list[list[int]]:
        """Sets of ranks that wait only for each other."""
        ends = [meeting for meeting in self.meetings if not meeting.absent]
        explained = {n for meeting in self.behind(self.roots, ends) for n in meeting.waiters}
        left = [number for number in self.meetings_of if number not in explained]
        return [
            sorted(vertex for vertex in component if isinstance(vertex, int))
            for component in self._closed_components(left)
        ]

    def _successors(self, vertex: int | Meeting) -> list[int] | list[Meeting]:
        return self.meetings_of[vertex] if isinstance(vertex, int) else vertex.absent

    def _closed_components(self, starts: list[int]) -> Iterator[list[int | Meeting]]:
        """Tarjan's algorithm without recursion, yielding only components with no way out."""
        index: dict[int | Meeting, int] = {}
        low: dict[int | Meeting, int] = {}
        done: set[int | Meeting] = set()
        stack: list[int | Meeting] = []
        path: list[tuple[int | Meeting, Iterator[int | Meeting], int]] = []

        def enter(vertex: int | Meeting) -> None:
            index[vertex] = low[vertex] = len(index)
            path.append((vertex, iter(self._successors(vertex)), len(stack)))
            stack.append(vertex)

        for start in starts:
            if start not in index:
                enter(start)
            while path:
                vertex, successors, depth = path[-1]
                successor = next(successors, None)
                if successor is None:
                    path.pop()
                    if path:
                        low[path[-1][0]] = min(low[path[-1][0]], low[vertex])
                    if low[vertex] == index[vertex]:
                        component, stack[depth:] = stack[depth:], []
                        if not any(s in done for v in component for s in self._successors(v)):
                            yield component
                        done.update(component)
                elif successor not in index:
                    enter(successor)
                elif successor not in done:
                    low[vertex] = min(low[vertex], index[successor])


def _key(number: int, op: Op) -> Hashable:
    if op.p2p:
        return op.group, op.name, number, op.peer
    return (op.group, op.seq) if op.group else (op.name, op.runs, op.seq)


def is_open_ended(op: Op) -> bool:
    """Whether nothing says whom the op waits for."""
    if op.p2p:
        return op.peer is None
    return not op.group and op.name not in stance.SETUP_OPS and op.name != stance.TEARDOWN_OP


def _answers(other: Op, op: Op, number: int) -> bool:
    return (
        other.p2p
        and other.name != op.name
        and other.peer in (number, None)
        and other.group == op.group
    )


def _last_issued(rank: Rank, group: str) -> int:
    inspection = rank.inspection
    ops = (*inspection.pending, *inspection.finished) if inspection else ()
    return max((op.seq for op in ops if op.group == group), default=0)
