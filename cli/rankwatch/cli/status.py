"""rankwatch status"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import click

from rankwatch.cli import options, printing
from rankwatch.cli.client import Client
from rankwatch.diagnosis.verdict import LIVE_STATES
from rankwatch.diagnosis.wording import duration, printable
from rankwatch.server.records import Incident, Job, Page, utc_now

RECENT_JOBS = 5
_COLOURS = {
    "stalled": "red",
    "failed": "red",
    "lost": "yellow",
    "waiting": "yellow",
    "running": "green",
}


@dataclass
class Status:
    jobs: list[Job]
    incidents: list[Incident]


@click.command()
@options.server
@options.as_json
@options.watch
@click.argument("job", required=False)
def command(server: str | None, as_json: bool, watch: bool, job: str | None) -> int:
    """Show the live jobs and the latest others, or one JOB by name or id, with their verdicts.

    The exit code is 1 if a job that is shown is stalled.
    """
    client = Client(server)

    def look() -> tuple[Status, Iterable[str]]:
        status = _one(client, job) if job else _all(client)
        return status, _lines(status)

    if watch:
        printing.repeat(look, as_json)
    status, lines = look()
    printing.show(status, lines, as_json)
    return printing.FOUND_FAULT * any(job.state == "stalled" for job in status.jobs)


def _one(client: Client, name: str) -> Status:
    job = client.find_job(name)
    incidents = (
        [client.call("GET", f"/api/v1/incidents/{job.incident_id}", Incident)]
        if job.incident_id
        else []
    )
    return Status([job], incidents)


def _all(client: Client) -> Status:
    jobs = {
        job.id: job
        for job in (*client.jobs(state=LIVE_STATES, limit=1000), *client.jobs(limit=RECENT_JOBS))
    }
    ordered = sorted(jobs.values(), key=lambda job: (job.state != "stalled", bool(job.ended_at)))
    return Status(
        ordered,
        client.call("GET", "/api/v1/incidents", Page[Incident], open="true", limit=20).items,
    )


def _lines(status: Status) -> Iterator[str]:
    if not status.jobs:
        yield "No jobs yet. Start one with: rankwatch run -- torchrun ..."
        return
    width = max(3, *(len(job.name) for job in status.jobs))
    yield f"{'STATE':10}{'JOB':{width}}  {'RANKS':>7}  {'RUN TIME':>12}"
    for job in status.jobs:
        state = printing.paint(f"{job.state:10}", _COLOURS.get(job.state))
        age = duration(((job.ended_at or utc_now()) - job.started_at).total_seconds())
        yield (
            state
            + printable(f"{job.name:{width}}  {job.world_size:7,}  {age:>12}  {job.note}").rstrip()
        )
    for incident in status.incidents:
        yield ""
        yield from printing.painted(incident)
