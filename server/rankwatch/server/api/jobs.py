"""/api/v1/jobs"""

from dataclasses import dataclass
from datetime import UTC
from itertools import islice
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from pydantic import AwareDatetime, Field

from rankwatch.diagnosis.verdict import State
from rankwatch.server import access, outline
from rankwatch.server.api.parameters import Cursor, Id, Limit, Offset, RankInPath, Words, answer
from rankwatch.server.desk import AtDesk
from rankwatch.server.records import (
    Attempt,
    Dump,
    DumpSummary,
    Incident,
    Job,
    Node,
    Page,
    Rank,
    RankState,
    Sample,
)
from rankwatch.server.storage import dumps, history, incidents, jobs, pauses
from rankwatch.wire.observations import MAX_RANKS

router = APIRouter(prefix="/api/v1", tags=["jobs"], dependencies=[Depends(access.reader)])
RankNumber = Annotated[int, Field(ge=0, lt=MAX_RANKS)]


@dataclass
class LearntPause:
    site: str
    working: bool
    seconds: float


@router.get("/jobs", response_model=Page[Job])
async def list_jobs(
    desk: AtDesk,
    limit: Limit,
    cursor: Cursor = None,
    state: Annotated[list[State] | None, Query()] = None,
    name: Words = None,
    owner: Words = None,
    search: Words = None,
) -> object:
    """Newest first. `search` looks in names, owners and verdicts, or takes a node's name."""
    return answer(await desk.jobs(cursor, limit, state or (), name, owner, search))


@router.get("/jobs/{job_id}", response_model=Job)
async def get_job(desk: AtDesk, job_id: Id) -> object:
    return answer(await desk.job(job_id))


@router.get("/jobs/{job_id}/ranks", response_model=Page[Rank])
async def list_ranks(
    desk: AtDesk,
    job_id: Id,
    limit: Limit,
    first: Offset = 0,
    state: RankState | None = None,
    node: Words = None,
    attempt: Annotated[int | None, Query(ge=1, le=10**9)] = None,
) -> object:
    table = await desk.ranks(await desk.job(job_id), attempt)
    later = islice(table.rows, table.position(first), None)
    wanted = (row for row in later if state in (None, row.state) and node in (None, row.node))
    found = list(map(table.record, islice(wanted, limit + 1)))
    return answer(Page(found[:limit], str(found[limit].rank) if found[limit:] else None))


@router.get("/jobs/{job_id}/ranks/{rank}", response_model=outline.RankDetail)
async def get_rank(desk: AtDesk, job_id: Id, rank: RankInPath) -> object:
    detail = await desk.rank(await desk.job(job_id), rank)
    return answer(detail)


@router.get("/jobs/{job_id}/groups", response_model=Page[outline.GroupProgress])
async def list_groups(desk: AtDesk, job_id: Id, limit: Limit, start: Offset = 0) -> object:
    """Each group's ranks by sequence number and op. Groups whose ranks differ come first."""
    groups = outline.groups_of(await desk.ranks(await desk.job(job_id)), start, limit)
    return answer(groups)


@router.get("/jobs/{job_id}/nodes", response_model=Page[Node])
async def list_nodes(desk: AtDesk, job_id: Id, limit: Limit, start: Offset = 0) -> object:
    nodes = await desk.nodes(await desk.job(job_id))
    return answer(
        Page(nodes[start : start + limit], str(start + limit) if nodes[start + limit :] else None)
    )


@router.get("/jobs/{job_id}/attempts", response_model=Page[Attempt])
async def list_attempts(desk: AtDesk, job_id: Id) -> object:
    return answer(Page(await desk.run(jobs.attempts, (await desk.job(job_id)).id)))


@router.get("/jobs/{job_id}/history", response_model=Page[Sample])
async def list_history(
    desk: AtDesk,
    job_id: Id,
    limit: Limit,
    cursor: AwareDatetime | None = None,
    rank: Annotated[int | None, Query(ge=0, lt=MAX_RANKS)] = None,
) -> object:
    """A sample every ten seconds, newest first, thinned with age."""
    job = await desk.job(job_id)
    before = cursor.astimezone(UTC) if cursor and 1970 < cursor.year < 9999 else None
    return answer(await desk.run(history.find, job.id, before, limit, rank))


@router.get("/jobs/{job_id}/incidents", response_model=Page[Incident])
async def list_incidents_of_job(
    desk: AtDesk, job_id: Id, limit: Limit, cursor: Cursor = None
) -> object:
    return answer(await desk.run(incidents.find, cursor, limit, (await desk.job(job_id)).id))


@router.get("/jobs/{job_id}/dumps", response_model=Page[DumpSummary])
async def list_dumps(desk: AtDesk, job_id: Id, limit: Limit, cursor: Cursor = None) -> object:
    return answer(await desk.run(dumps.find, (await desk.job(job_id)).id, cursor, limit))


@router.post("/jobs/{job_id}/dumps", response_model=Dump, status_code=201)
async def take_dump(
    desk: AtDesk, job_id: Id, rank: Annotated[list[RankNumber] | None, Query()] = None
) -> object:
    """Stacks, now: of all ranks, or of those given. It answers within five seconds."""
    dump = await desk.take_dump(job_id, rank or ())
    return answer(dump, 201, location=f"{desk.services.config.public_url}/api/v1/dumps/{dump.id}")


@router.get("/dumps/{dump_id}", response_model=Dump)
async def get_dump(desk: AtDesk, dump_id: Id) -> object:
    return answer(await desk.dump(dump_id))


@router.get("/jobs/{job_id}/pauses", response_model=Page[LearntPause])
async def list_pauses(desk: AtDesk, job_id: Id) -> object:
    """The pauses learnt for jobs of this name and owner."""
    learnt = await desk.run(pauses.load, await desk.job(job_id))
    return answer(
        Page(
            [
                LearntPause(pause.site, pause.working, seconds)
                for pause, seconds in sorted(learnt.items())
            ]
        )
    )


@router.delete("/jobs/{job_id}/pauses", status_code=204, dependencies=[Depends(access.admin)])
async def forget_pauses(desk: AtDesk, job_id: Id) -> None:
    await desk.forget_pauses(job_id)
