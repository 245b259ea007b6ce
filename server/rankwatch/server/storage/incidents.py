"""Incidents, their timelines, and the nodes that they blame."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, delete, func, select

from rankwatch.server.records import Event, Incident, NodeRecord, Page, new_id, utc_now
from rankwatch.server.storage.rows import newest_first, pack, unpack, upsert
from rankwatch.server.storage.schema import culprit_nodes, events, incidents, jobs

_INCIDENT = select(incidents.c.id, incidents.c.packed, incidents.c.acknowledged_at)


def _record(row: Any) -> Incident:
    incident = unpack(row.packed, Incident)
    incident.acknowledged_at = row.acknowledged_at
    return incident


def save(connection: Connection, incident: Incident) -> None:
    fields = ("id", "job_id", "kind", "site", "opened_at", "resolved_at")
    upsert(
        connection,
        incidents,
        {name: getattr(incident, name) for name in fields} | {"packed": pack(incident)},
    )
    connection.execute(delete(culprit_nodes).where(culprit_nodes.c.incident_id == incident.id))
    if rows := [{"incident_id": incident.id, "node": node} for node in incident.culprit_nodes]:
        connection.execute(culprit_nodes.insert(), rows)


def get(connection: Connection, incident_id: str) -> Incident | None:
    row = connection.execute(_INCIDENT.where(incidents.c.id == incident_id)).first()
    return _record(row) if row else None


def find(
    connection: Connection,
    cursor: str | None,
    limit: int,
    job_id: str | None = None,
    kinds: Sequence[str] = (),
    node: str | None = None,
    is_open: bool | None = None,
) -> Page[Incident]:
    query = _INCIDENT
    if job_id:
        query = query.where(incidents.c.job_id == job_id)
    if kinds:
        query = query.where(incidents.c.kind.in_(kinds))
    if node:
        query = query.where(
            incidents.c.id.in_(
                select(culprit_nodes.c.incident_id).where(culprit_nodes.c.node == node)
            )
        )
    if is_open is not None:
        query = query.where(incidents.c.resolved_at.is_(None) == is_open)
    return newest_first(connection, query, incidents.c.id, cursor, limit, _record)


def acknowledge(connection: Connection, incident_id: str) -> bool:
    unacknowledged = incidents.update().where(
        incidents.c.id == incident_id, incidents.c.acknowledged_at.is_(None)
    )
    return bool(connection.execute(unacknowledged.values(acknowledged_at=utc_now())).rowcount)


def note(connection: Connection, incident_id: str, text: str, at: datetime | None = None) -> None:
    connection.execute(
        events.insert(),
        {"id": new_id(), "incident_id": incident_id, "at": at or utc_now(), "text": text},
    )


def timeline(connection: Connection, incident_id: str) -> list[Event]:
    query = select(events.c.at, events.c.text).where(events.c.incident_id == incident_id)
    return [Event(*row) for row in connection.execute(query.order_by(events.c.at, events.c.id))]


def precedents(connection: Connection, incident: Incident) -> list[str]:
    """Lines that say how often the same node or the same line was to blame before."""
    earlier = incidents.c.id < incident.id
    by_node = (
        select(culprit_nodes.c.node, func.count())
        .join(incidents)
        .where(earlier, culprit_nodes.c.node.in_(incident.culprit_nodes[:16]))
        .group_by(culprit_nodes.c.node)
        .order_by(func.count().desc())
        .limit(2)
    )
    counts = [(node, count) for node, count in connection.execute(by_node)]
    if incident.site:
        same = select(func.count()).select_from(incidents.join(jobs))
        same = same.where(
            earlier, incidents.c.site == incident.site, jobs.c.owner == incident.owner
        )
        counts.append((incident.site, connection.scalar(same) or 0))
    return [
        f"{what} was to blame in {n} earlier incident{'s' * (n > 1)}" for what, n in counts if n
    ]


def blamed_nodes(connection: Connection, start: int, limit: int) -> Page[NodeRecord]:
    """The most often blamed first."""
    node, count = culprit_nodes.c.node, func.count()
    query = select(node, count, func.max(incidents.c.opened_at)).join(incidents).group_by(node)
    rows = connection.execute(
        query.order_by(count.desc(), node).offset(start).limit(limit + 1)
    ).all()
    kinds = defaultdict(list)
    shown = select(node, incidents.c.kind).join(incidents).where(node.in_([row[0] for row in rows]))
    for name, kind in connection.execute(shown.distinct().order_by(incidents.c.kind)):
        kinds[name].append(kind)
    records = [NodeRecord(name, n, last_at, kinds[name]) for name, n, last_at in rows[:limit]]
    return Page(records, str(start + limit) if rows[limit:] else None)
