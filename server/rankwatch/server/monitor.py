"""All the jobs that this server watches, and its housekeeping."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import Callable
from datetime import timedelta

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError, IntegrityError

from rankwatch.diagnosis.snapshot import Pause
from rankwatch.diagnosis.wording import printable
from rankwatch.server import scribe
from rankwatch.server.live_job import LiveJob
from rankwatch.server.picture import Agent
from rankwatch.server.records import JOB_LOST, Incident, Job, new_id, utc_now
from rankwatch.server.services import Services
from rankwatch.server.storage import incidents, jobs, ownership, pauses, retention
from rankwatch.wire.messages import Hello, WireError
from rankwatch.wire.observations import MAX_RANKS

ABANDON_AFTER = timedelta(minutes=2)
PRUNE_SECONDS = 600.0
FIRST_AGENT_SECONDS = 20.0
MAX_JOBS_PER_TOKEN = 10_000
MAX_AGENTS_PER_JOB = MAX_RANKS


class ElsewhereError(Exception):
    """Another replica has the job."""

    def __init__(self, url: str) -> None:
        self.url = url


class Monitor:
    def __init__(self, services: Services) -> None:
        self.services = services
        self.jobs: dict[str, LiveJob] = {}
        self.connections = 0
        self.on_idle: Callable[[], None] = lambda: None
        self._by_key: dict[str, LiveJob] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._admissions: weakref.WeakValueDictionary[str, asyncio.Lock] = (
            weakref.WeakValueDictionary()
        )

    async def admit(self, hello: Hello, token_id: str) -> tuple[LiveJob, Agent]:
        # Another token's agent can never join a job, whatever it calls itself.
        key = f"{token_id} {printable(hello.job_key)}"
        async with self._admissions.setdefault(key, asyncio.Lock()):
            live = self._known(hello, key, token_id) or await self._open(hello, key, token_id)
            agents = live.picture.agents
            if len(agents) >= MAX_AGENTS_PER_JOB and hello.agent not in agents:
                raise WireError(f"a job has at most {MAX_AGENTS_PER_JOB} agents")
            return live, live.picture.join(hello, time.monotonic())

    async def is_over(self, job_id: str) -> bool:
        live = self.jobs.get(job_id)
        job = live.job if live else await self.services.database.run(jobs.get, job_id)
        return bool(job and job.ended_at and job.state != "lost")

    def _known(self, hello: Hello, key: str, token_id: str) -> LiveJob | None:
        live = self.jobs.get(hello.job_id)
        if live and live.token_id == token_id and not live.job.ended_at:
            return live
        live = self._by_key.get(key)
        if live is None or live.job.ended_at:
            return None
        now = time.monotonic()
        agents = live.picture.agents.values()
        if live.job.state != "suspended" and all(
            a.exit or (a.is_gone(now) and not a.send) for a in agents
        ):
            live.give_up()
            return None
        return live

    async def _open(self, hello: Hello, key: str, token_id: str) -> LiveJob:
        services = self.services
        if sum(live.token_id == token_id for live in self.jobs.values()) >= MAX_JOBS_PER_TOKEN:
            raise WireError(f"a token has at most {MAX_JOBS_PER_TOKEN} live jobs")
        if (earlier := self._by_key.get(key)) and not services.database.trouble:
            await earlier.stored()
        fresh = Job(
            new_id(), hello.job, hello.owner, printable(hello.command), utc_now(), utc_now()
        )

        def claim(
            connection: Connection,
        ) -> tuple[ownership.Claim, Incident | None, dict[Pause, float]]:
            found = ownership.claim(
                connection, fresh, hello.job_id, key, token_id, services.replica
            )
            still_open = incidents.find(connection, None, 1, found.job.id, is_open=True).items
            return found, next(iter(still_open), None), pauses.load(connection, found.job)

        try:
            found, incident, learnt = await services.database.run(claim)
        except IntegrityError:
            found, incident, learnt = await services.database.run(claim)
        except DBAPIError:
            if hello.job_id:  # Its incident is in the database, and must not be opened twice.
                raise
            found, incident, learnt = ownership.Claim(fresh, True), None, {}
            services.database.write(jobs.save, fresh, key, token_id, services.replica)
            services.database.write(jobs.start_attempt, fresh.id, 1, fresh.started_at)
        if found.elsewhere:
            raise ElsewhereError(found.elsewhere)
        live = LiveJob(services, found.job, key, token_id, incident, learnt, found.is_new)
        self.jobs[live.job.id] = self._by_key[key] = live
        self._tasks[live.job.id] = asyncio.create_task(self._watch(live))
        return live

    async def _watch(self, live: LiveJob) -> None:
        try:
            await live.watch()
        finally:
            live.closed.set()
            for hang_up in live.hang_ups:
                hang_up(None)
            if self.jobs.get(live.job.id) is live:
                del self.jobs[live.job.id], self._tasks[live.job.id]
            if self._by_key.get(live.key) is live:
                del self._by_key[live.key]

    async def keep_house(self) -> None:
        services, database = self.services, self.services.database
        started_at, pruned_at = time.monotonic(), float("-inf")
        while True:
            now = time.monotonic()
            with contextlib.suppress(DBAPIError):
                await self.renew()
            if not database.trouble:
                overdue = now - started_at > ABANDON_AFTER.total_seconds()
                database.write(self._tidy, set(self.jobs) if overdue else None)
                if now - pruned_at > PRUNE_SECONDS:
                    pruned_at = now
                    database.write(
                        retention.prune, utc_now(), timedelta(days=services.config.keep_days)
                    )
            if not self.connections and (
                services.heartbeats or now - started_at > FIRST_AGENT_SECONDS
            ):
                self.on_idle()
            await asyncio.sleep(1)

    async def renew(self) -> None:
        """Let go of the jobs that another replica took while this one seemed dead."""
        services, watched = self.services, dict(self.jobs)
        taken = await services.database.run(
            ownership.renew, services.replica, services.config.peer_url, set(watched)
        )
        for job_id in taken:
            if self.jobs.get(job_id) is watched[job_id]:
                self._tasks[job_id].cancel()

    def _tidy(self, connection: Connection, watched: set[str] | None) -> None:
        endpoints = self.services.config.endpoints
        scribe.end_snoozes(connection, endpoints)
        if watched is not None:
            for job_id in ownership.abandon(connection, utc_now() - ABANDON_AFTER, watched):
                scribe.resolve(connection, job_id, JOB_LOST, endpoints)

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        self.services.database.write(ownership.retire, self.services.replica)
