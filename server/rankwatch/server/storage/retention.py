"""Keeps the database bounded. Incidents and their evidence outlive raw history."""

from datetime import datetime, timedelta

from sqlalchemy import Connection, delete, exists, select

from rankwatch.server.storage import schema
from rankwatch.server.storage.history import MAX_TIER

INCIDENT_AGE = timedelta(days=365)
PAUSE_AGE = timedelta(days=90)
UNSENT_AGE = timedelta(days=1)
TIER_AGES = (timedelta(hours=6), timedelta(days=2), timedelta(days=7))


def prune(connection: Connection, now: datetime, keep: timedelta) -> None:
    jobs, incidents, progress, dumps = schema.jobs, schema.incidents, schema.progress, schema.dumps
    long_ago = now - max(INCIDENT_AGE, keep)
    for tier, age in enumerate((*TIER_AGES, keep)[: MAX_TIER + 1]):
        connection.execute(
            delete(progress).where(progress.c.tier == tier, progress.c.at < now - min(age, keep))
        )
    connection.execute(delete(incidents).where(incidents.c.resolved_at < long_ago))
    connection.execute(
        delete(dumps).where(
            (dumps.c.taken_at < long_ago) | ((dumps.c.taken_at < now - keep) & ~dumps.c.is_evidence)
        )
    )
    old = jobs.c.ended_at < now - keep
    connection.execute(delete(jobs).where(old, ~exists().where(incidents.c.job_id == jobs.c.id)))
    connection.execute(
        delete(schema.ranks).where(schema.ranks.c.job_id.in_(select(jobs.c.id).where(old)))
    )
    connection.execute(delete(schema.pauses).where(schema.pauses.c.learnt_at < now - PAUSE_AGE))
    unsent = schema.deliveries.c
    connection.execute(
        schema.deliveries.update()
        .where(unsent.state == "pending", unsent.next_at < now - UNSENT_AGE)
        .values(state="failed", outcome="no server has this endpoint any more", packed=b"")
    )
