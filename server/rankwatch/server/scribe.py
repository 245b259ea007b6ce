"""Writes a change of an incident down, with its alerts, in one transaction."""

import dataclasses
from collections.abc import Sequence

from sqlalchemy import Connection

from rankwatch.server.alerts.endpoints import Endpoint
from rankwatch.server.records import Dump, EventType, Incident, utc_now
from rankwatch.server.storage import dumps, incidents, outbox

MAX_TEXT_CHARS = 4000


def record(
    connection: Connection,
    incident: Incident,
    event: EventType | None,
    endpoints: Sequence[Endpoint],
    evidence: Dump | None = None,
) -> None:
    incident = dataclasses.replace(incident, evidence=list(incident.evidence))
    for line in incidents.precedents(connection, incident):
        room = MAX_TEXT_CHARS - len("\n".join([incident.summary, *incident.evidence]))
        if len(line) < room:
            incident.evidence.append(line)
    incidents.save(connection, incident)
    if evidence:
        dumps.save(connection, evidence, is_evidence=True)
    if event == "incident.opened":
        if incident.began_at:
            incidents.note(connection, incident.id, "The fault began", incident.began_at)
        incidents.note(connection, incident.id, f"Opened as {incident.kind}", incident.opened_at)
    elif event == "incident.updated":
        incidents.note(connection, incident.id, f"Updated, {incident.kind}: {incident.summary}")
    if event:
        outbox.add(connection, event, incident, endpoints)


def resolve(
    connection: Connection,
    job_id: str,
    resolution: str,
    endpoints: Sequence[Endpoint],
    expected: bool = False,
) -> None:
    for incident in incidents.find(connection, None, 100, job_id=job_id, is_open=True).items:
        incident.resolved_at, incident.resolution = utc_now(), resolution
        incident.expected = expected
        incidents.save(connection, incident)
        incidents.note(connection, incident.id, f"Resolved: {resolution}")
        outbox.add(connection, "incident.resolved", incident, endpoints)


def acknowledge(
    connection: Connection, incident_id: str, by: str, endpoints: Sequence[Endpoint]
) -> None:
    """PagerDuty is told, so that it stops escalating."""
    if incidents.acknowledge(connection, incident_id):
        incidents.note(connection, incident_id, f"Acknowledged by {by}")
        if (incident := incidents.get(connection, incident_id)) and not incident.resolved_at:
            pagers = [endpoint for endpoint in endpoints if endpoint.format == "pagerduty"]
            outbox.add(connection, "incident.updated", incident, pagers)


def end_snoozes(connection: Connection, endpoints: Sequence[Endpoint]) -> None:
    """What is still open when a snooze ends is alerted again."""
    for job_id in outbox.end_snoozes(connection):
        for incident in incidents.find(connection, None, 100, job_id=job_id, is_open=True).items:
            incidents.note(connection, incident.id, "The snooze ended")
            if not incident.acknowledged_at:
                outbox.add(connection, "incident.updated", incident, endpoints)
