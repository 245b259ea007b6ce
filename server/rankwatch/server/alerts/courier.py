"""Delivers the outbox. An alert is marked only after its send, so none is lost to a crash."""

import asyncio
import collections
import contextlib
import logging
import random
from datetime import timedelta

import httpx
from sqlalchemy.exc import DBAPIError

from rankwatch.server.alerts.sending import TIMEOUT_SECONDS, Outcome, send
from rankwatch.server.config import Config
from rankwatch.server.records import new_id, utc_now
from rankwatch.server.storage import outbox
from rankwatch.server.storage.database import Database

# Standard Webhooks suggests trying for days, but by then an alert about a hang is worthless.
RETRY_SECONDS = (5, 30, 120, 600, 1800, 7200)
LEASE = timedelta(seconds=TIMEOUT_SECONDS + 3)
log = logging.getLogger(__name__)


class Courier:
    def __init__(self, config: Config, database: Database) -> None:
        self.outcomes: collections.Counter[str] = collections.Counter()
        self._config, self._database = config, database
        self._endpoints = {endpoint.id: endpoint for endpoint in config.endpoints}
        self._woken = asyncio.Event()
        self._sending: set[asyncio.Task[None]] = set()
        limits = httpx.Limits(max_connections=None)  # A slow receiver must not hold up the others.
        self._client = (
            httpx.AsyncClient(timeout=TIMEOUT_SECONDS, limits=limits) if config.endpoints else None
        )

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        while self._endpoints:
            self._woken.clear()
            await self._dispatch()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), 1)

    async def _dispatch(self) -> None:
        with contextlib.suppress(DBAPIError):  # The writer reports a database that is away.
            for parcel in await self._database.run(
                outbox.claim, list(self._endpoints), utc_now() + LEASE
            ):
                task = asyncio.create_task(self._deliver(parcel))
                self._sending.add(task)
                task.add_done_callback(self._sending.discard)

    async def drain(self) -> None:
        """Send what is due, for a server that is about to stop."""
        await self._dispatch()
        while self._sending:
            await asyncio.wait(self._sending)
            await self._dispatch()

    async def test(self, alert: outbox.Alert) -> list[tuple[str, Outcome]]:
        sends = (self._send(endpoint_id, new_id(), alert) for endpoint_id in self._endpoints)
        labels = [endpoint.label for endpoint in self._endpoints.values()]
        return list(zip(labels, await asyncio.gather(*sends), strict=True))

    async def _send(self, endpoint_id: str, message_id: str, alert: outbox.Alert) -> Outcome:
        assert self._client
        return await send(
            self._client,
            self._endpoints[endpoint_id],
            f"msg_{message_id}",
            alert,
            self._config.webhook_secret,
        )

    async def _deliver(self, parcel: outbox.Parcel) -> None:
        outcome = await self._send(parcel.endpoint_id, parcel.id, parcel.alert)
        hopeless = outcome.permanent or parcel.tries > len(RETRY_SECONDS)
        state = "sent" if outcome.sent else "failed" if hopeless else "pending"
        pause = 0.0
        if state == "pending":
            pause = max(
                outcome.retry_after, RETRY_SECONDS[parcel.tries - 1] * random.uniform(0.8, 1.2)
            )
        if not outcome.sent:
            log.warning("alert to %s: %s", self._endpoints[parcel.endpoint_id].label, outcome.text)
        self.outcomes["retried" if state == "pending" else state] += 1
        next_at = utc_now() + timedelta(seconds=pause)
        await asyncio.wrap_future(
            self._database.write(outbox.settle, parcel.id, state, outcome.text, next_at)
        )
        self.wake()
