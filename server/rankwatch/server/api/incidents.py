"""/api/v1/incidents, and what follows from them: deliveries and blamed nodes."""

from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query

from rankwatch.diagnosis.verdict import Kind
from rankwatch.server import access
from rankwatch.server.api.parameters import Cursor, Id, Limit, Offset, Words, answer
from rankwatch.server.desk import AtDesk
from rankwatch.server.records import (
    Delivery,
    Event,
    Incident,
    NodeRecord,
    Page,
    SavedIncident,
    Token,
)
from rankwatch.server.storage import incidents, outbox

router = APIRouter(prefix="/api/v1", tags=["incidents"], dependencies=[Depends(access.reader)])
Admin = Annotated[Token, Depends(access.admin)]
Minutes = Annotated[int, Query(ge=1, le=7 * 24 * 60)]


@router.get("/incidents", response_model=Page[Incident])
async def list_incidents(
    desk: AtDesk,
    limit: Limit,
    cursor: Cursor = None,
    job_id: Words = None,
    kind: Annotated[list[Kind] | None, Query()] = None,
    node: Words = None,
    is_open: Annotated[bool | None, Query(alias="open")] = None,
) -> object:
    """Newest first. `node` is a culprit's."""
    return answer(await desk.run(incidents.find, cursor, limit, job_id, kind or (), node, is_open))


@router.get("/incidents/{incident_id}", response_model=Incident)
async def get_incident(desk: AtDesk, incident_id: Id) -> object:
    return answer(await desk.incident(incident_id))


@router.get("/incidents/{incident_id}/timeline", response_model=Page[Event])
async def get_timeline(desk: AtDesk, incident_id: Id) -> object:
    return answer(Page(await desk.run(incidents.timeline, (await desk.incident(incident_id)).id)))


@router.get("/incidents/{incident_id}/file", response_model=SavedIncident)
async def download_incident(desk: AtDesk, incident_id: Id) -> object:
    """The incident with its timeline and stacks, as one file that `rankwatch explain` reads."""
    name = f'attachment; filename="incident-{incident_id}.json"'
    return answer(await desk.saved_incident(incident_id), content_disposition=name)


@router.post("/incidents/{incident_id}/acknowledge", response_model=Incident)
async def acknowledge(desk: AtDesk, incident_id: Id, by: Admin) -> object:
    """Tell the others that somebody is on it."""
    return answer(await desk.acknowledge(incident_id, by))


@router.post("/incidents/{incident_id}/snooze", response_model=Incident)
async def snooze(desk: AtDesk, incident_id: Id, by: Admin, minutes: Minutes = 60) -> object:
    """Send no alerts of this job for a while. What is then still open is alerted again."""
    return answer(await desk.snooze(incident_id, minutes, by))


@router.post("/incidents/{incident_id}/expected", response_model=Incident)
async def mark_expected(desk: AtDesk, incident_id: Id, by: Admin) -> object:
    """Resolve the incident, and accept pauses at its line until the op's timeout comes near."""
    return answer(await desk.mark_expected(incident_id, by))


@router.get("/deliveries", response_model=Page[Delivery])
async def list_deliveries(
    desk: AtDesk,
    limit: Limit,
    cursor: Cursor = None,
    incident_id: Words = None,
    state: Literal["pending", "sent", "failed"] | None = None,
) -> object:
    return answer(await desk.run(outbox.find, cursor, limit, incident_id, state))


@router.get("/nodes", response_model=Page[NodeRecord])
async def list_blamed_nodes(desk: AtDesk, limit: Limit, start: Offset = 0) -> object:
    """The nodes that were culprits, the most often first."""
    return answer(await desk.run(incidents.blamed_nodes, start, limit))
