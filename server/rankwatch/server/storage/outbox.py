"""Alerts that are yet to be sent. A row is written with its incident, and marked after the send."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Connection, exists, func, select

from rankwatch.server.alerts.endpoints import Endpoint
from rankwatch.server.records import Delivery, EventType, Incident, Page, new_id, utc_now
from rankwatch.server.storage.rows import columns_of, newest_first, pack, unpack, upsert
from rankwatch.server.storage.schema import deliveries, snoozes

MAX_CLAIMS = 100


@dataclass(slots=True)
class Alert:
    """The body of a standard webhook."""

    type: EventType
    timestamp: datetime
    data: Incident


@dataclass(slots=True)
class Parcel:
    id: str
    endpoint_id: str
    tries: int
    alert: Alert


def add(
    connection: Connection, event: EventType, incident: Incident, endpoints: Sequence[Endpoint]
) -> None:
    """An endpoint hears of an incident's end only if it has heard of the incident."""
    query = select(deliveries.c.endpoint_id).where(deliveries.c.incident_id == incident.id)
    informed = set(connection.scalars(query))
    quiet = snoozed_until(connection, incident.job_id) is not None
    for endpoint in endpoints:
        if event == "incident.resolved":
            wanted = endpoint.id in informed and endpoint.wants_end_of(incident)
        else:
            wanted = not quiet and (endpoint.id in informed or endpoint.wants(incident))
        if wanted and not (event == "incident.opened" and endpoint.id in informed):
            kind = event if endpoint.id in informed else "incident.opened"
            row = {
                "id": new_id(),
                "incident_id": incident.id,
                "endpoint_id": endpoint.id,
                "endpoint": endpoint.label,
                "type": kind,
                "state": "pending",
                "tries": 0,
                "outcome": "",
                "next_at": utc_now(),
                "packed": pack(Alert(kind, utc_now(), incident)),
            }
            connection.execute(deliveries.insert(), row)


def claim(connection: Connection, endpoint_ids: Collection[str], until: datetime) -> list[Parcel]:
    """Lease the alerts that are due, in order for each incident and endpoint."""
    c, earlier = deliveries.c, deliveries.alias().c
    queued_behind = exists().where(
        earlier.incident_id == c.incident_id,
        earlier.endpoint_id == c.endpoint_id,
        earlier.state == "pending",
        earlier.id < c.id,
    )
    due = select(c.id, c.endpoint_id, c.tries, c.packed).where(
        c.state == "pending",
        c.next_at <= utc_now(),
        c.endpoint_id.in_(endpoint_ids),
        ~queued_behind,
    )
    parcels = []
    for row in connection.execute(due.order_by(c.id).limit(MAX_CLAIMS)).all():
        unclaimed = deliveries.update().where(c.id == row.id, c.tries == row.tries)
        if connection.execute(unclaimed.values(tries=row.tries + 1, next_at=until)).rowcount:
            parcels.append(
                Parcel(row.id, row.endpoint_id, row.tries + 1, unpack(row.packed, Alert))
            )
    return parcels


def settle(
    connection: Connection, parcel_id: str, state: str, outcome: str, next_at: datetime
) -> None:
    changes = {"state": state, "outcome": outcome, "next_at": next_at}
    done = {} if state == "pending" else {"packed": b""}
    connection.execute(
        deliveries.update().where(deliveries.c.id == parcel_id).values(changes | done)
    )


def find(
    connection: Connection,
    cursor: str | None,
    limit: int,
    incident_id: str | None = None,
    state: str | None = None,
) -> Page[Delivery]:
    query = select(*columns_of(Delivery, deliveries))
    if incident_id:
        query = query.where(deliveries.c.incident_id == incident_id)
    if state:
        query = query.where(deliveries.c.state == state)
    return newest_first(
        connection, query, deliveries.c.id, cursor, limit, lambda row: Delivery(*row)
    )


def count_failing(connection: Connection) -> int:
    query = select(func.count()).where(deliveries.c.state == "pending", deliveries.c.outcome != "")
    return connection.scalar(query) or 0


def snooze(connection: Connection, job_id: str, until: datetime) -> None:
    upsert(connection, snoozes, {"job_id": job_id, "until": until})


def snoozed_until(connection: Connection, job_id: str) -> datetime | None:
    query = select(snoozes.c.until).where(snoozes.c.job_id == job_id, snoozes.c.until > utc_now())
    until: datetime | None = connection.scalar(query)
    return until


def end_snoozes(connection: Connection) -> list[str]:
    over = snoozes.delete().where(snoozes.c.until <= utc_now()).returning(snoozes.c.job_id)
    return list(connection.scalars(over))
