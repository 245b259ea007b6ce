"""The agents' WebSocket."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable

from fastapi import FastAPI, WebSocket, WebSocketDisconnect
from sqlalchemy.exc import DBAPIError
from starlette.types import ASGIApp, Receive, Scope, Send

from rankwatch.server.access import Gate
from rankwatch.server.live_job import LiveJob
from rankwatch.server.monitor import ElsewhereError, Monitor
from rankwatch.server.peers import relay
from rankwatch.server.picture import Agent
from rankwatch.wire import messages
from rankwatch.wire.messages import Downward, Hello, Report, Welcome, WireError

HELLO_SECONDS = 10.0
RECHECK_SECONDS = 10.0
MAX_QUEUED_ORDERS = 64
# An agent sends two reports a second, and twenty at the very most.
MAX_REPORTS_PER_SECOND = 50
MAX_REASON_BYTES = 120
POLICY, TRY_LATER = 1008, 1013


def beside(app: FastAPI) -> ASGIApp:
    """Agents go past the app's middleware, which each of their messages would have to climb."""

    def choose(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] == "websocket" and scope["path"] == messages.PATH:
            return _ingest(WebSocket({**scope, "app": app}, receive, send))
        return app(scope, receive, send)

    return choose


class _Speaker:
    """Sends orders in turn. It has a task only while there are some, since most agents get none."""

    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self._orders: list[Downward | None] = []
        self.task: asyncio.Task[None] | None = None

    def send(self, order: Downward | None) -> None:
        """None hangs up."""
        if len(self._orders) < MAX_QUEUED_ORDERS:
            self._orders.append(order)
            self.task = self.task or asyncio.create_task(self._speak())

    async def _speak(self) -> None:
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):
            while self._orders:
                if (order := self._orders.pop(0)) is None:
                    return await self._socket.close()
                await self._socket.send_bytes(messages.encode(order))
            self.task = None
        return None


async def _ingest(socket: WebSocket) -> None:
    monitor: Monitor = socket.app.state.monitor
    monitor.connections += 1
    try:
        await socket.accept()
        try:
            await _converse(socket, monitor, socket.app.state.gate)
        except (WireError, TimeoutError) as error:
            reason = (str(error) or "no greeting came").encode()[:MAX_REASON_BYTES]
            await socket.close(POLICY, reason.decode(errors="ignore"))
        except DBAPIError:
            await socket.close(TRY_LATER, "its database is away")
    except (WebSocketDisconnect, RuntimeError):  # The agent has gone, and we tried to speak.
        pass
    finally:
        monitor.connections -= 1
        if not monitor.connections and monitor.services.heartbeats:
            monitor.on_idle()


async def _receive(socket: WebSocket) -> bytes:
    event = await socket.receive()
    if event["type"] != "websocket.receive":
        raise WebSocketDisconnect
    return event.get("bytes") or b""


async def _converse(socket: WebSocket, monitor: Monitor, gate: Gate) -> None:
    token = await gate.by_header(socket)
    if token is None or token.scope == "read":
        raise WireError("it refuses the token; set RANKWATCH_TOKEN to an agent's")
    theirs = socket.headers.get(messages.VERSION_HEADER, "none")
    if theirs != str(messages.VERSION):
        raise WireError(
            f"it speaks wire version {messages.VERSION}, and this agent {theirs[:9]}; "
            "install the same rankwatch on both"
        )
    greeting = await asyncio.wait_for(_receive(socket), HELLO_SECONDS)
    hello = messages.UPWARD.decode(greeting)
    if not isinstance(hello, Hello):
        raise WireError("the first message must be a greeting")
    if hello.leaving and hello.job_id and await monitor.is_over(hello.job_id):
        await socket.send_bytes(messages.encode(Welcome(hello.job_id)))
        await asyncio.wait_for(_receive(socket), HELLO_SECONDS)
        return await socket.close()
    try:
        live, agent = await monitor.admit(hello, token.id)
    except ElsewhereError as elsewhere:
        return await relay(socket, elsewhere.url, greeting)
    speaker = _Speaker(socket)
    agent.send = send = speaker.send
    send(Welcome(live.job.id))
    live.hang_ups.add(send)
    try:
        await _listen(socket, live, agent, gate, monitor)
        if live.picture.is_over:  # The last agent waits for the last verdict.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(live.closed.wait(), 1.5)
        send(None)
        if speaker.task:
            await asyncio.wait([speaker.task], timeout=1)
    finally:
        if speaker.task:
            speaker.task.cancel()
        live.hang_ups.discard(send)
        if agent.send is send:
            agent.send = None
    return None


async def _listen(
    socket: WebSocket, live: LiveJob, agent: Agent, gate: Gate, monitor: Monitor
) -> None:
    checked_at, count = time.monotonic(), 0
    while not agent.exit:
        report = messages.UPWARD.decode(await _receive(socket))
        if not isinstance(report, Report):
            raise WireError("a second greeting")
        monitor.services.heartbeats += 1
        live.take(agent, report)
        count += 1
        if count > MAX_REPORTS_PER_SECOND * RECHECK_SECONDS:
            raise WireError(f"more than {MAX_REPORTS_PER_SECOND} reports a second")
        if agent.heard_at - checked_at > RECHECK_SECONDS:
            checked_at, count = agent.heard_at, 0
            if not await gate.by_id(live.token_id):
                raise WireError("the token has been revoked")
