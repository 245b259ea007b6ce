"""Which replica runs which job. A lone server is one replica, and a new one after each start."""

from datetime import datetime, timedelta
from typing import NamedTuple

from sqlalchemy import Connection, case, delete, select

from rankwatch.server.records import Job, utc_now
from rankwatch.server.storage import jobs as job_store
from rankwatch.server.storage.rows import upsert
from rankwatch.server.storage.schema import jobs, replicas

LEASE = timedelta(seconds=4)
LONGEST_SUSPENSION = timedelta(days=7)
REJOIN = timedelta(seconds=60)


class Claim(NamedTuple):
    job: Job
    is_new: bool
    elsewhere: str | None = None
    """The URL of the living replica that has the job."""


def renew(connection: Connection, replica: str, url: str, watched: set[str]) -> set[str]:
    """Say that a replica lives, and return those of its jobs that are now another's."""
    if connection.dialect.name == "sqlite":
        return set()
    upsert(connection, replicas, {"id": replica, "url": url, "seen_at": utc_now()})
    others = select(jobs.c.id).where(jobs.c.replica != replica, jobs.c.ended_at.is_(None))
    return watched.intersection(connection.scalars(others))


def retire(connection: Connection, replica: str) -> None:
    connection.execute(
        delete(replicas).where(
            (replicas.c.id == replica) | (replicas.c.seen_at < utc_now() - timedelta(days=1))
        )
    )


def _url_of(connection: Connection, replica: str) -> str | None:
    if connection.dialect.name == "sqlite":  # One server has the file, so any other has ended.
        return None
    alive = replicas.c.seen_at > utc_now() - LEASE
    url: str | None = connection.scalar(
        select(replicas.c.url).where(replicas.c.id == replica, alive)
    )
    return url


def whereabouts(connection: Connection, job_id: str, replica: str) -> str | None:
    owner = connection.scalar(
        select(jobs.c.replica).where(jobs.c.id == job_id, jobs.c.ended_at.is_(None))
    )
    return _url_of(connection, owner) if owner and owner != replica else None


def claim(
    connection: Connection, fresh: Job, known_id: str, key: str, token_id: str, replica: str
) -> Claim:
    """Find the job that an agent belongs to, and take it unless a living replica has it.

    Of two replicas that start one job at once, one fails on the unique key, and asks again.
    """
    mine = jobs.c.token_id == token_id
    query = select(jobs.c.id, jobs.c.replica, jobs.c.updated_at).with_for_update()
    open_to_return = jobs.c.ended_at.is_(None) | (jobs.c.state == "lost")
    row = connection.execute(query.where(jobs.c.id == known_id, mine, open_to_return)).first()
    by_id = row is not None
    row = row or connection.execute(query.where(jobs.c.live_key == key)).first()
    if row is not None:
        job = job_store.get(connection, row.id)
        assert job
        if (
            row.replica != replica
            and not job.ended_at
            and (url := _url_of(connection, row.replica))
        ):
            return Claim(job, False, url)
        if by_id or row.updated_at > utc_now() - REJOIN:
            job.ended_at = None
            job_store.save(connection, job, key, token_id, replica)
            return Claim(job, False)
        connection.execute(jobs.update().where(jobs.c.id == row.id).values(live_key=None))
    connection.execute(jobs.insert(), job_store.row_of(fresh, key, token_id, replica))
    job_store.start_attempt(connection, fresh.id, 1, fresh.started_at)
    return Claim(fresh, True)


def abandon(connection: Connection, before: datetime, kept: set[str]) -> list[str]:
    """End the jobs that no replica has heard of for long, and return their ids."""
    deadline = case((jobs.c.state == "suspended", before - LONGEST_SUSPENSION), else_=before)
    stale = jobs.c.ended_at.is_(None) & (jobs.c.updated_at < deadline)
    ended = []
    for job_id in set(connection.scalars(select(jobs.c.id).where(stale))) - kept:
        note = "its agents never came back after the server was away"
        changes = {"state": "lost", "note": note, "ended_at": utc_now(), "live_key": None}
        if connection.execute(
            jobs.update().where(jobs.c.id == job_id, stale).values(changes)
        ).rowcount:
            ended.append(job_id)
    return ended
