"""The dashboard's pages."""

import asyncio
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request, Response

from rankwatch.diagnosis.verdict import LIVE_STATES, Kind, State
from rankwatch.diagnosis.wording import byte_rate
from rankwatch.server import access, outline, stack_tree
from rankwatch.server.api.incidents import Admin
from rankwatch.server.api.parameters import Cursor, Id, Offset, RankInPath, Words
from rankwatch.server.desk import AtDesk, Desk
from rankwatch.server.health import check_health
from rankwatch.server.pages import charts, rank_map, wait_drawing
from rankwatch.server.pages.login import go_to
from rankwatch.server.pages.rendering import render
from rankwatch.server.records import Dump, Incident, Stack, Token, utc_now
from rankwatch.server.storage import dumps, history, incidents, jobs, outbox
from rankwatch.server.text import incident_lines
from rankwatch.wire.observations import MAX_RANKS

router = APIRouter()
ROWS = 40
GROUPS = 6
_FILTERS: dict[str, tuple[State, ...]] = {
    "all": (),
    "stalled": ("stalled",),
    "live": LIVE_STATES,
    "failed": ("failed", "lost"),
    "finished": ("finished", "cancelled"),
}
RankInQuery = Annotated[int, Query(ge=0, lt=MAX_RANKS)]


class Visit:
    def __init__(self, request: Request, desk: Desk, viewer: Token) -> None:
        self.request, self.desk, self._viewer = request, desk, viewer

    async def show(self, template: str, **context: Any) -> Response:
        problems = (await check_health(self.desk.monitor)).problems
        context |= {"viewer": self._viewer, "one_job": access.is_for_one_job(self._viewer)}
        return render(self.request, template, problems=problems, **context)


async def _visit(
    request: Request, desk: AtDesk, viewer: Annotated[Token, Depends(access.reader)]
) -> Visit:
    return Visit(request, desk, viewer)


Visiting = Annotated[Visit, Depends(_visit)]


@router.get("/")
async def list_jobs(
    visit: Visiting,
    search: Words = None,
    show: Literal["all", "stalled", "live", "failed", "finished"] = "all",
    cursor: Cursor = None,
) -> Response:
    search = (search or "").strip()
    page = await visit.desk.jobs_by_urgency(cursor, ROWS, _FILTERS[show], search)
    failed = await visit.desk.run(outbox.find, None, 3, state="failed")
    recent = [each for each in failed.items if (utc_now() - each.next_at).days < 1]
    return await visit.show(
        "jobs.html",
        section="jobs",
        polling=True,
        page=page,
        search=search,
        show=show,
        filters=_FILTERS,
        failed_deliveries=recent,
        server=visit.desk.services.config.public_url,
    )


@router.get("/jobs/{job_id}")
async def show_job(
    visit: Visiting,
    job_id: Id,
    first: RankInQuery = 0,
    last: RankInQuery = MAX_RANKS - 1,
    node: Words = None,
) -> Response:
    desk = visit.desk
    job = await desk.job(job_id)
    ranks = await desk.ranks(job)
    past, attempts, samples, taken = await asyncio.gather(
        desk.run(incidents.find, None, 10, job_id),
        desk.run(jobs.attempts, job_id),
        desk.run(history.overview, job_id, charts.POINTS),
        desk.run(dumps.find, job_id, None, 3),
    )
    return await visit.show(
        "job.html",
        section="jobs",
        polling=not job.ended_at,
        job=job,
        incident=next((each for each in past.items if each.id == job.incident_id), None),
        incidents=past.items,
        dumps=taken.items,
        map=rank_map.rank_map(ranks, first, last, node),
        zoomed=bool(node or first or last < MAX_RANKS - 1),
        groups=outline.groups_of(ranks, 0, GROUPS),
        chart=charts.progress_chart(samples, job.ended_at or utc_now(), past.items, attempts),
    )


@router.get("/jobs/{job_id}/find")
async def find_rank_or_node(visit: Visiting, job_id: Id, where: Words = None) -> Response:
    where = (where or "").strip()
    if where.isascii() and where.isdecimal():
        return go_to(visit.request, f"/jobs/{job_id}/ranks/{where}")
    return go_to(visit.request, f"/jobs/{job_id}", node=where)


@router.get("/jobs/{job_id}/ranks/{rank}")
async def show_rank(visit: Visiting, job_id: Id, rank: RankInPath) -> Response:
    desk = visit.desk
    job = await desk.job(job_id)
    detail = await desk.rank(job, rank)
    samples = await desk.run(history.overview, job_id, charts.POINTS // 2, rank)
    return await visit.show(
        "rank.html",
        section="jobs",
        polling=not job.ended_at,
        job=job,
        detail=detail,
        rank=detail.rank,
        cpu=charts.usage_chart(samples, lambda sample: sample.cpu, "{:.0%}".format),
        io=charts.usage_chart(samples, lambda sample: sample.bytes_per_second, byte_rate),
    )


@router.post("/jobs/{job_id}/dumps")
async def take_dump(
    visit: Visiting, job_id: Id, rank: Annotated[int | None, Query(ge=0)] = None
) -> Response:
    dump = await visit.desk.take_dump(job_id, () if rank is None else (rank,))
    return go_to(visit.request, f"/dumps/{dump.id}")


@router.get("/dumps/{dump_id}")
async def show_dump(visit: Visiting, dump_id: Id) -> Response:
    dump = await visit.desk.dump(dump_id)
    return await visit.show(
        "dump.html",
        section="jobs",
        dump=dump,
        job=await visit.desk.job(dump.job_id),
        trees=stack_tree.trees_of(dump),
        text="\n".join(stack_tree.dump_lines(dump, every_task=False)),
    )


@router.get("/incidents")
async def list_incidents(
    visit: Visiting, cursor: Cursor = None, kind: Kind | None = None, node: Words = None
) -> Response:
    page = await visit.desk.run(
        incidents.find, cursor, ROWS, kinds=[kind] if kind else [], node=node
    )
    return await visit.show(
        "incidents.html", section="incidents", polling=True, page=page, kind=kind, node=node
    )


def _compared(incident: Incident, dump: Dump | None) -> list[tuple[bool, Stack, stack_tree.Branch]]:
    """The culprit's stack, that of the task with its line, and the commonest of the others'."""
    stacks, culprits = dump.stacks if dump else [], set(incident.culprits)
    guilty = [stack for stack in stacks if not culprits.isdisjoint(stack.ranks)]
    main = [stack for stack in guilty if stack.task == stack_tree.MAIN][:1]
    with_site = [
        s
        for s in guilty
        if s.task != stack_tree.MAIN
        and any(stack_tree.frame_text(f).endswith(f" {incident.site}") for f in s.frames)
    ]
    others = [s for s in stacks if s.task == stack_tree.MAIN and not culprits.issuperset(s.ranks)]
    rest = (
        [max(others, key=lambda stack: len(stack.ranks))]
        if others
        else [s for s in guilty if s.task == stack_tree.MAIN][1:2]
    )
    return [
        (not culprits.isdisjoint(stack.ranks), stack, stack_tree.single(stack))
        for stack in (*with_site[:1], *main, *(s for s in rest if s not in main))
    ]


@router.get("/incidents/{incident_id}")
async def show_incident(visit: Visiting, incident_id: Id) -> Response:
    desk = visit.desk
    saved = await desk.saved_incident(incident_id)
    incident, now = saved.incident, utc_now()
    sent = await desk.run(outbox.find, None, 20, incident_id)
    lasted = (
        (incident.resolved_at or now) - (incident.began_at or incident.opened_at)
    ).total_seconds()
    return await visit.show(
        "incident.html",
        section="incidents",
        polling=not incident.resolved_at or any(each.state == "pending" for each in sent.items),
        incident=incident,
        timeline=saved.timeline,
        deliveries=sent.items[::-1],
        has_endpoints=bool(desk.services.config.endpoints),
        snoozed_until=await desk.run(outbox.snoozed_until, incident.job_id),
        drawing=wait_drawing.draw(incident),
        compared=_compared(incident, saved.dump),
        lasted=lasted,
        gpu_hours=incident.gpus * lasted / 3600,
        watchdog=(incident.watchdog_at - now).total_seconds()
        if incident.watchdog_at and not incident.resolved_at
        else None,
        text="\n".join(incident_lines(incident)),
    )


@router.post("/incidents/{incident_id}/{action}")
async def act_on_incident(
    visit: Visiting,
    by: Admin,
    incident_id: Id,
    action: Literal["acknowledge", "snooze", "expected"],
) -> Response:
    if action == "snooze":
        await visit.desk.snooze(incident_id, 60, by)
    else:
        await (visit.desk.acknowledge if action == "acknowledge" else visit.desk.mark_expected)(
            incident_id, by
        )
    return go_to(visit.request, f"/incidents/{incident_id}")


@router.get("/nodes")
async def list_nodes(visit: Visiting, start: Offset = 0) -> Response:
    return await visit.show(
        "nodes.html",
        section="nodes",
        page=await visit.desk.run(incidents.blamed_nodes, start, ROWS),
    )
