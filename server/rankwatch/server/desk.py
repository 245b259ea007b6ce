"""What the API and the pages ask of the server: from memory while a job is live, else from SQL."""

import asyncio
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Annotated, Concatenate, ParamSpec, TypeVar

from fastapi import Depends, HTTPException, Request
from sqlalchemy import Connection

from rankwatch.server import scribe
from rankwatch.server.live_job import LiveJob
from rankwatch.server.monitor import ElsewhereError, Monitor
from rankwatch.server.outline import RankDetail, rank_detail
from rankwatch.server.peers import HOP_HEADER
from rankwatch.server.rank_table import RankTable
from rankwatch.server.records import (
    Dump,
    Incident,
    Job,
    Node,
    Page,
    SavedIncident,
    Token,
    utc_now,
)
from rankwatch.server.services import Services
from rankwatch.server.storage import dumps, incidents, jobs, outbox, ownership, pauses

Found = TypeVar("Found")
Arguments = ParamSpec("Arguments")
MAX_DUMPS_AT_ONCE = 4
_URGENCY = (("stalled",), ("waiting", "starting", "running", "suspended"))
STALE = timedelta(seconds=25)


def _found(record: Found | None, what: str) -> Found:
    if record is None:
        raise HTTPException(404, f"There is no such {what}.")
    return record


class Desk:
    def __init__(self, request: Request) -> None:
        self.monitor: Monitor = request.app.state.monitor
        self.services: Services = self.monitor.services
        self._forwarded = HOP_HEADER in request.headers

    async def run(
        self,
        work: Callable[Concatenate[Connection, Arguments], Found],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Found:
        return await self.services.database.run(work, *args, **kwargs)

    def _current(self, job: Job) -> Job:
        if live := self.monitor.jobs.get(job.id):
            return live.job
        if not job.ended_at and job.state != "suspended" and job.updated_at < utc_now() - STALE:
            job.state, job.note, job.ranks_reporting = "lost", "no server hears its agents", 0
        return job

    async def jobs(
        self,
        cursor: str | None,
        limit: int,
        states: Sequence[str] = (),
        name: str | None = None,
        owner: str | None = None,
        search: str | None = None,
    ) -> Page[Job]:
        page = await self.run(jobs.find, cursor, limit, states, name, owner, search)
        return Page([self._current(job) for job in page.items], page.next_cursor)

    async def jobs_by_urgency(
        self, cursor: str | None, limit: int, states: Sequence[str], search: str
    ) -> Page[Job]:
        """The first page starts with the stalled jobs, then the other live ones, however old."""
        page = await self.jobs(cursor, limit, states, search=search)
        found = {job.id: job for job in page.items}
        for urgent in () if cursor else _URGENCY:
            if wanted := [state for state in urgent if not states or state in states]:
                found |= {
                    job.id: job
                    for job in (await self.jobs(None, limit, wanted, search=search)).items
                }
        ranking = {state: index for index, urgent in enumerate(_URGENCY) for state in urgent}
        ordered = sorted(found.values(), key=lambda job: job.id, reverse=True)
        return Page(
            sorted(
                ordered,
                key=lambda job: len(_URGENCY) if job.ended_at else ranking.get(job.state, 0),
            ),
            page.next_cursor,
        )

    async def job(self, job_id: str) -> Job:
        live = self.monitor.jobs.get(job_id)
        return live.job if live else self._current(_found(await self.run(jobs.get, job_id), "job"))

    async def live(self, job_id: str) -> LiveJob | None:
        """Raises if another replica has the job, and the request then goes there."""
        if live := self.monitor.jobs.get(job_id):
            return live
        if not self._forwarded and (
            url := await self.run(ownership.whereabouts, job_id, self.services.replica)
        ):
            raise ElsewhereError(url)
        return None

    async def ranks(self, job: Job, attempt: int | None = None) -> RankTable:
        if attempt in (None, job.attempt) and (live := await self.live(job.id)):
            return await live.ranks()
        return await self.run(jobs.ranks, job.id, attempt or job.attempt)

    async def rank(self, job: Job, number: int) -> RankDetail:
        live = await self.live(job.id)
        detail = rank_detail(await self.ranks(job), number, live.seen if live else None)
        return _found(detail, "rank among those that agents have reported")

    async def nodes(self, job: Job) -> list[Node]:
        live = await self.live(job.id)
        return live.nodes() if live else await self.run(jobs.nodes, job.id)

    async def take_dump(self, job_id: str, ranks: Sequence[int]) -> Dump:
        job = await self.job(job_id)
        live = await self.live(job_id)
        if live is None or not job.world_size:
            raise HTTPException(409, "The job has no running ranks.")
        if any(rank >= job.world_size for rank in ranks):
            raise HTTPException(404, f"The job's ranks are 0 to {job.world_size - 1}.")
        if live.crew.dumps_under_way >= MAX_DUMPS_AT_ONCE:
            raise HTTPException(429, "Other dumps of this job are under way.", {"Retry-After": "2"})
        return await live.dump(set(ranks) or range(job.world_size))

    async def dump(self, dump_id: str) -> Dump:
        return _found(await self.run(dumps.get, dump_id), "dump")

    async def incident(self, incident_id: str) -> Incident:
        return _found(await self.run(incidents.get, incident_id), "incident")

    async def saved_incident(self, incident_id: str) -> SavedIncident:
        incident = await self.incident(incident_id)
        timeline, dump = await asyncio.gather(
            self.run(incidents.timeline, incident_id), self.run(dumps.get, incident.dump_id or "")
        )
        return SavedIncident(1, incident, timeline, dump)

    async def acknowledge(self, incident_id: str, by: Token) -> Incident:
        await self.run(scribe.acknowledge, incident_id, by.name, self.services.config.endpoints)
        self.services.courier.wake()
        return await self.incident(incident_id)

    async def snooze(self, incident_id: str, minutes: int, by: Token) -> Incident:
        incident = await self.incident(incident_id)

        def work(connection: Connection) -> None:
            outbox.snooze(connection, incident.job_id, utc_now() + timedelta(minutes=minutes))
            incidents.note(
                connection,
                incident_id,
                f"The job's alerts were snoozed for {minutes} min by {by.name}",
            )

        await self.run(work)
        return incident

    async def mark_expected(self, incident_id: str, by: Token) -> Incident:
        incident = await self.incident(incident_id)
        live = await self.live(incident.job_id)
        if not live or not live.docket.incident or live.docket.incident.id != incident_id:
            raise HTTPException(409, "The incident is no longer open.")
        await self.run(incidents.note, incident_id, f"Marked as expected by {by.name}")
        live.docket.accept_as_expected()
        await live.stored()
        return await self.incident(incident_id)

    async def forget_pauses(self, job_id: str) -> None:
        job = await self.job(job_id)
        if live := await self.live(job_id):
            live.picture.learnt.clear()
        await self.run(pauses.forget, job)


async def _desk(request: Request) -> Desk:
    return Desk(request)


AtDesk = Annotated[Desk, Depends(_desk)]
