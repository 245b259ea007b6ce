"""The server's own health, metrics and self-tests."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Annotated, get_args

from fastapi import APIRouter, Depends, HTTPException, Request
from fastapi.responses import PlainTextResponse

from rankwatch.diagnosis.verdict import LIVE_STATES, Kind
from rankwatch.server import access
from rankwatch.server.api.parameters import answer
from rankwatch.server.desk import AtDesk, Desk
from rankwatch.server.health import Health, check_health
from rankwatch.server.records import Incident, Page, Scope, Token, new_id, utc_now
from rankwatch.server.storage.outbox import Alert
from rankwatch.wire.messages import VERSION

router = APIRouter(tags=["server"])
Anyone = Annotated[Token, Depends(access.anyone)]
TEST_EVERY_SECONDS = 5


@dataclass
class Identity:
    name: str
    scope: Scope
    version: str
    wire_version: int


@dataclass
class TestOutcome:
    endpoint: str
    sent: bool
    outcome: str


@router.get("/healthz", response_model=Health, responses={503: {"model": Health}})
async def healthz(desk: AtDesk) -> object:
    """Needs no token. It answers 503 while nothing can be stored, and so no alert be sent."""
    health = await check_health(desk.monitor)
    return answer(health, 503 if health.status == "down" else 200)


@router.get("/api/v1/whoami", response_model=Identity)
async def whoami(token: Anyone) -> object:
    return answer(Identity(token.name, token.scope, metadata.version("rankwatch"), VERSION))


@router.post("/api/v1/alerts/test", response_model=Page[TestOutcome])
async def send_test_alert(request: Request, desk: AtDesk, token: Anyone) -> object:
    """Open and resolve a made-up warning at every endpoint. Nothing is stored."""
    if token.scope == "read":
        raise HTTPException(403, "This needs a token with the scope agent.")
    if time.monotonic() < getattr(request.app.state, "next_test_at", 0):
        raise HTTPException(
            429, "A test alert has just been sent.", {"Retry-After": str(TEST_EVERY_SECONDS)}
        )
    request.app.state.next_test_at = time.monotonic() + TEST_EVERY_SECONDS
    incident = Incident(
        id=new_id(),
        job_id="",
        job_name="rankwatch test",
        kind="slow",
        severity="warning",
        url=desk.services.config.public_url,
        opened_at=utc_now(),
        resolved_at=None,
        culprits=[],
        culprit_nodes=[],
        waiting=[],
        op=None,
        summary="this is a test alert, and no job is affected",
        evidence=[f"it was asked for with the token {token.name}"],
        advice="Nothing.",
        suspect="unknown",
    )
    outcomes = await desk.services.courier.test(Alert("incident.opened", utc_now(), incident))
    incident.resolved_at, incident.resolution = utc_now(), "the test is over"
    if any(outcome.sent for _, outcome in outcomes):
        await desk.services.courier.test(Alert("incident.resolved", utc_now(), incident))
    return answer(
        Page([TestOutcome(label, outcome.sent, outcome.text) for label, outcome in outcomes])
    )


def _metric(
    name: str, kind: str, meaning: str, values: float | Mapping[str, float], label: str = ""
) -> Iterator[str]:
    yield f"# HELP rankwatch_{name} {meaning}\n# TYPE rankwatch_{name} {kind}"
    if not isinstance(values, Mapping):
        yield f"rankwatch_{name} {float(values)}"
        return
    for key, value in values.items():
        escaped = key.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
        yield f'rankwatch_{name}{{{label}="{escaped}"}} {float(value)}'


def _metrics(desk: Desk, health: Health) -> Iterator[str]:
    services, jobs = desk.services, [live.job for live in desk.monitor.jobs.values()]
    states = Counter(job.state for job in jobs)
    hung, ranks, silent = Counter[str](), Counter[str](), Counter[str]()
    for job in jobs:
        hung[job.name] |= job.state in ("stalled", "lost")
        ranks[job.name] += job.world_size
        silent[job.name] += max(0, job.world_size - job.ranks_reporting)
    moved = {job.name: job.progress_at.timestamp() for job in jobs if job.progress_at}
    live_states = (*LIVE_STATES, "lost")
    sends = {
        outcome: services.courier.outcomes[outcome] for outcome in ("sent", "retried", "failed")
    }
    yield from _metric(
        "jobs", "gauge", "Live jobs.", {state: states[state] for state in live_states}, "state"
    )
    yield from _metric(
        "job_hung", "gauge", "1 while a job is stalled or lost.", hung, "training_job"
    )
    yield from _metric("job_ranks", "gauge", "A job's world size.", ranks, "training_job")
    yield from _metric(
        "job_silent_ranks", "gauge", "Ranks that no agent reports.", silent, "training_job"
    )
    yield from _metric(
        "job_last_progress_timestamp_seconds",
        "gauge",
        "When a rank last advanced.",
        moved,
        "training_job",
    )
    yield from _metric(
        "incidents_total",
        "counter",
        "Incidents opened.",
        {kind: services.incidents[kind] for kind in get_args(Kind)},
        "kind",
    )
    yield from _metric(
        "webhook_deliveries_total", "counter", "Tries at sending an alert.", sends, "outcome"
    )
    yield from _metric(
        "webhook_deliveries_failing",
        "gauge",
        "Alerts that wait for a retry.",
        health.failing_deliveries,
    )
    yield from _metric("heartbeats_total", "counter", "Reports from agents.", services.heartbeats)
    yield from _metric("diagnoses_total", "counter", "Diagnoses made.", services.diagnoses)
    yield from _metric(
        "diagnosis_seconds_total", "counter", "Time spent on them.", services.diagnosis_seconds
    )
    yield from _metric(
        "diagnosis_failures_total", "counter", "Diagnoses that raised.", services.failures
    )
    yield from _metric(
        "last_diagnosis_timestamp_seconds", "gauge", "When the last one was.", services.diagnosed_at
    )
    yield from _metric(
        "database_up", "gauge", "1 while records can be stored.", health.status != "down"
    )
    yield from _metric(
        "dropped_writes_total",
        "counter",
        "Records that were not stored.",
        services.database.dropped_writes,
    )
    yield from _metric(
        "build_info", "gauge", "The version.", {metadata.version("rankwatch"): 1}, "version"
    )


@router.get("/metrics", response_class=PlainTextResponse, dependencies=[Depends(access.reader)])
async def metrics(desk: AtDesk) -> str:
    """This replica's jobs, for Prometheus."""
    return "\n".join(_metrics(desk, await check_health(desk.monitor))) + "\n"
