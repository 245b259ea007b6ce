"""rankwatch attach"""

import os
import time
from collections import defaultdict

import click
from msgspec.structs import replace

from rankwatch.agent import procfs, survey
from rankwatch.agent.launch import default_name
from rankwatch.agent.watcher import Watcher
from rankwatch.cli import options, printing
from rankwatch.diagnosis.diagnose import diagnose
from rankwatch.diagnosis.snapshot import Snapshot
from rankwatch.diagnosis.verdict import Assessment
from rankwatch.diagnosis.wording import printable
from rankwatch.server.findings import incident_of
from rankwatch.server.picture import Picture
from rankwatch.wire.messages import Hello, Settings

SETTINGS = Settings(stall_after=2.0)
LOOK_SECONDS = 4.0
STEP_SECONDS = 0.05

Job = dict[int, list[survey.Found]]
"""Ranks by their launcher."""


@click.command()
@options.as_json
@click.argument("pid", type=click.IntRange(1), required=False)
def command(as_json: bool, pid: int | None) -> int:
    """Diagnose a job that already hangs on this machine, from its stacks. It needs no server.

    PID is any process of the job, and may be left out if only one runs. The job is not paused or
    changed. The exit code is 1 if a fault is found.
    """
    job = _choose(pid)
    root = next(iter(job))
    name = default_name(procfs.arguments(root) or ["job"], procfs.environment(root))
    seen, assessment = _look(job)
    incident = incident_of(assessment.verdict, seen, name) if assessment.verdict else None
    if incident:
        incident.began_at = incident.watchdog_at = None
    note = assessment.note if assessment.state != "running" else ""
    calm = [printable(f"No fault found in {name}: {note or 'it advances, or its ranks work'}.")]
    printing.show(incident, printing.painted(incident) if incident else calm, as_json)
    return printing.FOUND_FAULT * bool(incident)


def _choose(pid: int | None) -> Job:
    if pid and not procfs.stat(pid):
        raise click.ClickException(f"there is no process {pid}")
    pids = survey.torch_processes()
    jobs: dict[object, Job] = defaultdict(lambda: defaultdict(list))
    for found in survey.ranks_among(pids):
        known = found.identity.master.strip(":") or procfs.environment(found.pid).get(
            "SLURM_JOB_ID"
        )
        jobs[known or found.root, found.identity.world_size][found.root].append(found)
    taken = {root for job in jobs.values() for root in job}
    for launcher in set(pids) - taken:
        launch = survey.launch_by(launcher)
        if launch and not set(procfs.ancestors(launcher)) & set(pids):
            jobs[launch.master.rpartition(":")[2]][launcher] = []
    chosen = list(jobs.values())
    if pid:
        above = {pid, *procfs.ancestors(pid)}
        chosen = [
            job
            for job in chosen
            if any(root in above or pid in procfs.ancestors(root) for root in job)
        ]
    if len(chosen) > 1:
        roots = [next(iter(job)) for job in chosen]
        listed = ", ".join(
            f"{root} ({default_name(procfs.arguments(root) or ['job'], {})})" for root in roots
        )
        raise click.ClickException(
            printable(f"several jobs run here; give the PID of one: {listed}")
        )
    if not chosen:
        whose = "" if os.geteuid() == 0 else " of yours (another user's takes sudo)"
        raise click.ClickException(
            f"no distributed PyTorch job{whose} "
            f"{f'has pid {pid}' if pid else 'runs on this machine'}"
        )
    return chosen[0]


def _look(job: Job) -> tuple[Snapshot, Assessment]:
    """Watch for a moment as an agent would, and judge as the server would."""
    now = time.monotonic()
    picture, deadline, watched = Picture(now), now + LOOK_SECONDS, []
    for root, ranks in job.items():
        watcher = Watcher(root, SETTINGS, notify=lambda _: None)
        for found in ranks:
            watcher.census.adopt(found.pid, found.identity, now)
        hello = Hello(str(root), "job", "", os.uname().nodename, settings=SETTINGS)
        watched.append((watcher, picture.join(hello, now)))
    try:
        while True:
            time.sleep(STEP_SECONDS)
            now = time.monotonic()
            for watcher, agent in watched:
                watcher.listen(0)
                watcher.step(now)
                picture.take(agent, watcher.report(now), now)
            seen = replace(picture.snapshot(), source="stacks")
            assessment = diagnose(seen, now)
            if (
                assessment.verdict and now > deadline - LOOK_SECONDS + SETTINGS.stall_after
            ) or now > deadline:
                break
    finally:
        for watcher, _ in watched:
            watcher.close()
    outsiders = [rank.outsider for watcher, _ in watched for rank in watcher.census.living()]
    if outsiders and all(outsider and outsider.trouble for outsider in outsiders) and outsiders[0]:
        raise click.ClickException(
            f"cannot read the ranks' stacks: {outsiders[0].trouble}. On a host, try sudo."
        )
    return seen, assessment
