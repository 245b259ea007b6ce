"""The pauses that jobs have come back from. They carry over to later runs of the same name."""

from collections.abc import Mapping

from sqlalchemy import Connection, delete, select

from rankwatch.diagnosis.snapshot import Pause
from rankwatch.server.records import Job, utc_now
from rankwatch.server.storage.rows import upsert
from rankwatch.server.storage.schema import pauses


def load(connection: Connection, job: Job) -> dict[Pause, float]:
    query = select(pauses).where(pauses.c.job_name == job.name, pauses.c.owner == job.owner)
    return {Pause(row.site, row.working): row.seconds for row in connection.execute(query)}


def save(connection: Connection, job: Job, learnt: Mapping[Pause, float]) -> None:
    shared = {"job_name": job.name, "owner": job.owner, "learnt_at": utc_now()}
    upsert(
        connection,
        pauses,
        *({**shared, **pause._asdict(), "seconds": s} for pause, s in learnt.items()),
    )


def forget(connection: Connection, job: Job) -> None:
    connection.execute(
        delete(pauses).where(pauses.c.job_name == job.name, pauses.c.owner == job.owner)
    )
