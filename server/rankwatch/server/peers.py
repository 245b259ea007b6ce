"""Passes an agent's connection, or a request, on to the replica that has the job."""

import asyncio
import contextlib

import httpx
from fastapi import Request, Response, WebSocket, WebSocketDisconnect
from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException

from rankwatch.wire import messages

HOP_HEADER = "rankwatch-hop"
FORWARD_SECONDS = 8.0
_NOT_COPIED = {
    "content-length",
    "content-encoding",
    "transfer-encoding",
    "connection",
    "date",
    "server",
}


async def relay(agent: WebSocket, url: str, greeting: bytes) -> None:
    address, headers = messages.address(url, agent.headers["authorization"].partition(" ")[2])
    with contextlib.suppress(OSError, WebSocketException, WebSocketDisconnect):
        if HOP_HEADER not in agent.headers:
            async with connect(
                address,
                additional_headers=headers | {HOP_HEADER: "1"},
                proxy=None,
                compression=None,
                open_timeout=2,
                close_timeout=0.5,
                ping_interval=2,
                ping_timeout=3,
            ) as owner:
                await owner.send(greeting)

                async def upward() -> None:
                    async for data in agent.iter_bytes():
                        await owner.send(data)

                async def downward() -> None:
                    while True:
                        await agent.send_bytes(await owner.recv(decode=False))

                both = [asyncio.create_task(upward()), asyncio.create_task(downward())]
                try:
                    await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    for task in both:
                        task.cancel()
                    await asyncio.gather(*both, return_exceptions=True)
    await agent.close(reason="the replica that had the job is gone")


async def forward(request: Request, url: str) -> Response | None:
    """None if the other replica does not answer."""
    client: httpx.AsyncClient = request.app.state.peers
    headers = {k: v for k, v in request.headers.items() if k not in _NOT_COPIED} | {HOP_HEADER: "1"}
    try:
        answer = await client.request(
            request.method,
            url + request.url.path,
            params=request.url.query,
            headers=headers,
            timeout=FORWARD_SECONDS,
        )
    except httpx.HTTPError:
        return None
    return Response(
        answer.content,
        answer.status_code,
        {k: v for k, v in answer.headers.items() if k not in _NOT_COPIED},
    )
