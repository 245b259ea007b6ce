"""A live job as its agents have reported it. The clock is passed in."""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from rankwatch.diagnosis.rules.straggler import PROFILED_BLOCKS, WINDOWS
from rankwatch.diagnosis.situation import UNHEARD_SECONDS
from rankwatch.diagnosis.snapshot import Node, Pause, Rank, Snapshot
from rankwatch.wire.messages import Downward, Exit, Hello, Report, Roster
from rankwatch.wire.observations import (
    Ending,
    Group,
    Hardware,
    Inspection,
    Launch,
    Line,
    Pace,
    Process,
    Pulse,
    Startup,
    one_copy,
)


def _with_pace(paces: tuple[Pace, ...], pace: Pace) -> tuple[Pace, ...]:
    """Paces are most of a large job's memory, so only the latest keep their lines."""
    kept = [
        *paces[1 - WINDOWS[-1] :],
        replace(pace, lines=tuple(map(one_copy, pace.lines))),
    ]
    if len(kept) > PROFILED_BLOCKS:
        kept[-PROFILED_BLOCKS - 1] = one_copy(replace(kept[-PROFILED_BLOCKS - 1], lines=()))
    return tuple(kept)


class Agent:
    """What one agent has said."""

    def __init__(self, hello: Hello, attempt: int, now: float) -> None:
        self.hello, self.attempt, self.heard_at = hello, attempt, now
        self.send: Callable[[Downward], None] | None = None
        self.generation = 0
        self.processes: dict[int, Process] = {}
        self.pulses: tuple[Pulse, ...] = ()
        self.inspections: dict[int, tuple[Inspection, float]] = {}
        self.endings: dict[int, tuple[Ending, float]] = {}
        self.paces: dict[int, tuple[Pace, ...]] = {}
        self.output: tuple[Line, ...] = ()
        self.output_at = now
        self.suspended = False
        self.launch: Launch | None = None
        self.startup: Startup | None = None
        self.exit: Exit | None = None
        self.facts: Mapping[str, str] = {}
        self.hardware, self.hardware_at = Hardware(), now
        self.group_ids: list[str] = []
        self._view: tuple[Node, list[Rank]] | None = None

    def take(self, report: Report, now: float) -> bool:
        """Return whether anything is amiss."""
        self.heard_at, self.pulses, self._view = now, report.pulses, None
        self.suspended, self.startup, self.exit = report.suspended, report.startup, report.exit
        self.launch = report.launch or self.launch
        self.facts = report.facts or self.facts
        if report.hardware:
            self.hardware, self.hardware_at = report.hardware, now
        if report.output is not None:
            self.output, self.output_at = report.output, now
        for inspection in report.inspections:
            if inspection.pid in self.processes:
                self.inspections[inspection.pid] = inspection, now
        for pid, ending in report.endings:
            if pid in self.processes:
                self.endings[pid] = ending, now - ending.age_seconds
        for pid, pace in report.paces:
            if pid in self.processes:
                self.paces[pid] = _with_pace(self.paces.get(pid, ()), pace)
        if any(pulse.standstill for pulse in report.pulses):
            return True
        self.inspections.clear()
        return bool(self.endings or self.startup or self.exit or self.suspended)

    def enrol(self, roster: Roster) -> None:
        self.generation = roster.generation
        self.group_ids = [one_copy(group.id) for group in roster.groups]
        self.processes = {process.pid: process for process in roster.processes}
        for known in self.inspections, self.endings, self.paces:
            for pid in known.keys() - self.processes.keys():
                del known[pid]

    def is_gone(self, now: float) -> bool:
        return self.exit is not None or now - self.heard_at > UNHEARD_SECONDS

    def has_left(self, now: float) -> bool:
        """One that was killed is disconnected before it has been silent for long."""
        return self.send is None or self.is_gone(now)

    def view(self) -> tuple[Node, list[Rank]]:
        if self._view is None:
            node = Node(
                self.hello.node,
                self.heard_at,
                self.suspended,
                self.launch,
                self.startup,
                self.output,
                self.output_at,
                self.exit,
                self.hello.agent,
                self.facts,
                self.hardware,
                self.hardware_at,
                self.hello.sees_signals,
            )
            ranks = []
            for pulse in self.pulses:
                if process := self.processes.get(pulse.pid):
                    inspection, inspected_at = self.inspections.get(pulse.pid, (None, 0))
                    if inspection and not (
                        pulse.standstill and inspection.changes == pulse.changes
                    ):
                        inspection = None
                    ending, ended_at = self.endings.get(pulse.pid, (None, 0))
                    paces = self.paces.get(pulse.pid, ())
                    ranks.append(
                        Rank(
                            process.rank,
                            node,
                            process,
                            pulse,
                            inspection,
                            inspected_at,
                            ending,
                            ended_at,
                            paces,
                        )
                    )
            self._view = node, ranks
        return self._view


class Picture:
    def __init__(self, now: float, attempt: int = 1) -> None:
        self.agents: dict[str, Agent] = {}
        self.attempt = attempt
        self.resumed_at = now
        self.learnt: dict[Pause, float] = {}
        self._groups: dict[str, Group] = {}
        self._holders: dict[int, Agent] = {}

    def join(self, hello: Hello, now: float) -> Agent:
        if hello.agent not in self.agents:
            self.agents[hello.agent] = Agent(hello, self.attempt, now)
        return self.agents[hello.agent]

    def begins_attempt(self, agent: Agent, roster: Roster, now: float) -> bool:
        """Whether these ranks replace others. Launchers' restart counts differ between nodes."""
        if agent.attempt != self.attempt:
            return False
        if agent.processes and roster.generation != agent.generation:
            return True
        holders = (
            self._holders.get(process.rank)
            for process in roster.processes
            if process.pid not in agent.processes
        )
        return any(holder and holder is not agent and holder.has_left(now) for holder in holders)

    def start_attempt(self, agent: Agent, now: float) -> None:
        self.attempt += 1
        self.agents = {
            key: other
            for key, other in self.agents.items()
            if other is agent or not other.has_left(now)
        }
        self._holders, self.resumed_at = {}, now
        agent.attempt = self.attempt

    def take(self, agent: Agent, report: Report, now: float) -> bool:
        if roster := report.roster:
            if roster.generation != agent.generation or not agent.processes:
                agent.attempt = self.attempt
            self.agents[agent.hello.agent] = agent
            agent.enrol(roster)
            self._groups.update((group.id, group) for group in roster.groups)
            if agent.attempt == self.attempt:
                self._holders.update((process.rank, agent) for process in roster.processes)
        if agent.suspended and not report.suspended:
            self.resumed_at = now
        return agent.take(report, now)

    @property
    def is_over(self) -> bool:
        return all(agent.exit for agent in self.agents.values())

    def snapshot(self, final: bool = False) -> Snapshot:
        ranks: dict[int, Rank] = {}
        nodes, duplicates = [], []
        sizes: set[int] = set()
        for agent in sorted(self.agents.values(), key=lambda agent: -agent.attempt):
            node, own = agent.view()
            nodes.append(node)
            current = agent.attempt == self.attempt
            for rank in own:
                if rank.number in ranks:
                    duplicates += [rank] if current else []
                # What is left of an earlier attempt counts only while it lives.
                elif current or not rank.ending:
                    ranks[rank.number] = rank
            if own and (current or not sizes):
                sizes.add(own[0].process.world_size)
        used = {group for agent in self.agents.values() for group in agent.group_ids}
        self._groups = {key: group for key, group in self._groups.items() if key in used}
        settings = next(iter(self.agents.values())).hello.settings
        return Snapshot(
            ranks,
            dict(self._groups),
            tuple(nodes),
            max(sizes, default=0),
            settings,
            dict(self.learnt),
            tuple(duplicates),
            self.resumed_at,
            final=final,
        )
