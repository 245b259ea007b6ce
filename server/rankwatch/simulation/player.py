"""Plays a synthetic job against a real server, over the real wire."""

import asyncio
import contextlib
import random
import secrets
import time
from collections.abc import Callable

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed

from rankwatch.simulation.actors import SimulatedNode, nodes_of
from rankwatch.simulation.faults import Fault
from rankwatch.simulation.plan import Plan
from rankwatch.simulation.timeline import Timeline
from rankwatch.wire import messages
from rankwatch.wire.messages import Dump, Exit, Hello, Inspect, Notice, Report, Settings, TakeDump

CONNECTING_AT_ONCE = 64


class Player:
    def __init__(
        self, plan: Plan, fault: Fault, job: str, settings: Settings, notify: Callable[[str], None]
    ) -> None:
        self._rng = random.Random(0)
        self.timeline = Timeline(plan, fault, self._rng)
        self.started_at = 0.0
        self._job, self._settings, self._notify = job, settings, notify

    async def play(self, url: str, token: str, seconds: float) -> None:
        nodes, key = nodes_of(self.timeline, self._rng), secrets.token_hex(8)
        gate, start = asyncio.Semaphore(CONNECTING_AT_ONCE), asyncio.Barrier(len(nodes))
        address, headers = messages.address(url, token)

        async def act(node: SimulatedNode) -> None:
            async with gate:
                connection = await connect(
                    address,
                    additional_headers=headers,
                    proxy=None,
                    compression=None,
                    ping_interval=None,
                    open_timeout=30,
                )
                hello = Hello(
                    f"{key} {node.name}",
                    self._job,
                    key,
                    node.name,
                    "simulator",
                    "rankwatch simulate",
                    self._settings,
                )
                with contextlib.suppress(ConnectionClosed):  # The read gives the reason.
                    await connection.send(messages.encode(hello))
                await connection.recv()
            async with connection:
                await start.wait()
                self.started_at = self.started_at or time.monotonic()
                await self._report(node, connection, seconds)

        async with asyncio.TaskGroup() as actors:
            for node in nodes:
                actors.create_task(act(node))

    async def _report(
        self, node: SimulatedNode, connection: ClientConnection, seconds: float
    ) -> None:
        due = self._rng.random()
        while (now := time.monotonic() - self.started_at) < seconds:
            dumps: tuple[Dump, ...] = ()
            try:
                async with asyncio.timeout(due - now):
                    order = messages.DOWNWARD.decode(await connection.recv(decode=False))
            except TimeoutError:
                due += 0.5 if node.stalled else 1.0
            else:
                match order:
                    case Inspect(pids):
                        node.refresh(pids)
                    case TakeDump(dump_id, pids):
                        dumps = (node.dump(dump_id, pids, now),)
                    case Notice(text):
                        self._notify(text)
            if report := node.report(time.monotonic() - self.started_at, dumps):
                await connection.send(messages.encode(report))
        last = node.report(now) or Report()
        code = 0 if self.timeline.fault.name == "nothing" else 1
        await connection.send(messages.encode(Report(last.pulses, exit=Exit(code))))
        with contextlib.suppress(ConnectionClosed):
            async for _ in connection:
                pass
