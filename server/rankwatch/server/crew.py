"""What the server asks of a job's agents."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from rankwatch.diagnosis.snapshot import Snapshot
from rankwatch.server.picture import Agent, Picture
from rankwatch.server.records import new_id
from rankwatch.wire.messages import Abort, Downward, Dump, Inspect, Notice, TakeDump
from rankwatch.wire.observations import Inspection

DUMP_SECONDS = 5.0


@dataclass
class _Request:
    awaited: dict[tuple[str, int], int] = field(default_factory=dict)
    answers: dict[int, Inspection] = field(default_factory=dict)
    complete: asyncio.Event = field(default_factory=asyncio.Event)


def _by_agent(seen: Snapshot, numbers: Iterable[int]) -> dict[str, dict[int, int]]:
    """Each agent's living ranks, by pid."""
    found: dict[str, dict[int, int]] = defaultdict(dict)
    for number in numbers:
        if (rank := seen.ranks.get(number)) and not (rank.ending and rank.ending.gone):
            found[rank.node.agent][rank.process.pid] = number
    return found


class Crew:
    def __init__(self, picture: Picture) -> None:
        self._picture = picture
        self._requests: dict[str, _Request] = {}

    @property
    def dumps_under_way(self) -> int:
        return len(self._requests)

    def _send(self, agent_id: str, message: Downward) -> bool:
        agent = self._picture.agents.get(agent_id)
        if agent is None or agent.send is None:
            return False
        agent.send(message)
        return True

    def notify(self, text: str) -> None:
        """One agent is enough: under srun, all of them share a terminal."""
        any(self._send(agent_id, Notice(text)) for agent_id in self._picture.agents)

    def abort(self, reason: str) -> None:
        for agent_id in self._picture.agents:
            self._send(agent_id, Abort(reason))

    def inspect(self, seen: Snapshot, numbers: Iterable[int], history: bool = False) -> None:
        for agent_id, pids in _by_agent(seen, numbers).items():
            self._send(agent_id, Inspect(tuple(pids), history))

    async def dump(self, seen: Snapshot, numbers: Iterable[int]) -> dict[int, Inspection]:
        request_id = new_id()
        request = self._requests[request_id] = _Request()
        try:
            for agent_id, pids in _by_agent(seen, numbers).items():
                if self._send(agent_id, TakeDump(request_id, tuple(pids))):
                    request.awaited.update(((agent_id, pid), n) for pid, n in pids.items())
            if request.awaited:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(request.complete.wait(), DUMP_SECONDS)
        finally:
            del self._requests[request_id]
        return request.answers

    def take(self, agent: Agent, dump: Dump) -> None:
        if request := self._requests.get(dump.id):
            for inspection in dump.inspections:
                number = request.awaited.pop((agent.hello.agent, inspection.pid), None)
                if number is not None:
                    request.answers[number] = inspection
            if not request.awaited:
                request.complete.set()
