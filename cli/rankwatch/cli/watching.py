"""The agent's side of `rankwatch run`."""

import contextlib
import os
import pwd
import secrets
import shlex
from collections.abc import Sequence

from msgspec.structs import replace

from rankwatch.agent.census import Census
from rankwatch.agent.job_feed import JobFeed
from rankwatch.agent.launch import default_name, job_key, launch_of, shared_key
from rankwatch.agent.redaction import learn, redact
from rankwatch.agent.reporting import Reporting
from rankwatch.agent.supervisor import Job, warn
from rankwatch.agent.uplink import Server, Uplink
from rankwatch.agent.watcher import Watcher
from rankwatch.cli import locating
from rankwatch.probe.secrets import secrets_in
from rankwatch.wire.messages import MAX_NAME_CHARS, Hello, Settings
from rankwatch.wire.passes import job_link

PATIENCE_SECONDS = 2.0
LOCAL_PATIENCE_SECONDS = 12.0
LATE_PATIENCE_SECONDS = 900.0
MAX_COMMAND_CHARS = 2000


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def user_name(uid: int) -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return f"uid {uid}"


def greeting(
    command: Sequence[str],
    environment: dict[str, str],
    job: str | None,
    node: str | None,
    uid: int,
    settings: Settings,
) -> Hello:
    learn(secrets_in(environment))
    agent = secrets.token_hex(8)
    key = job_key(job, launch_of(command, environment), environment, agent)
    return Hello(
        agent=agent,
        job=(job or _printable(redact(default_name(command, environment))))[:MAX_NAME_CHARS],
        job_key=_printable(key)[:1000],
        node=node or os.uname().nodename,
        owner=user_name(uid),
        command=_printable(redact(shlex.join(command)))[:MAX_COMMAND_CHARS],
        settings=settings,
    )


def _other_nodes_meet_at(census: Census) -> str:
    """The master's address, once a launcher or a rank inside the command shows other nodes."""
    if launch := census.launch:
        return launch.master if launch.spans_nodes else ""
    masters = (rank.identity.master for rank in census.ranks.values() if rank.link)
    return next((m for m in masters if not m.startswith((":", "127.", "localhost:"))), "")


def watch_command(
    running: Job,
    command: Sequence[str],
    url: str | None,
    job: str | None,
    node: str | None,
    settings: Settings,
) -> bool:
    """Return whether the job was aborted."""
    hello = greeting(command, dict(os.environ), job, node, os.getuid(), settings)

    def locate() -> Server:
        return locating.given(url) if url else locating.running_or_started()

    def welcomed(server: Server, job_id: str) -> None:
        if not url:
            warn(f"dashboard: {job_link(*server, job_id, f'/jobs/{job_id}', os.isatty(2))}")

    def connect() -> Uplink:
        return Uplink(locate, hello, watcher.wake, warn_once, welcomed)

    def warn_once(text: str) -> None:
        if not warnings:
            warn(text)
        warnings.append(text)

    def find_job() -> None:
        """A script hides its launcher's arguments, so its nodes may first pass for several jobs."""
        nonlocal hello
        if (
            url
            and alone
            and hello.job_key.startswith("agent ")
            and (master := _other_nodes_meet_at(watcher.census))
        ):
            hello = replace(hello, job_key=_printable(shared_key(master, os.environ))[:1000])
            reporting.move(connect)

    warnings: list[str] = []
    watcher = Watcher(running.pid, settings, notify=(lambda _: None) if url else warn)
    feed = JobFeed(running, watcher)
    alone = launch_of(command, os.environ) is None
    reporting = Reporting(watcher, connect())
    reporting.run(find_job)
    told = reporting.finish(PATIENCE_SECONDS if url else LOCAL_PATIENCE_SECONDS)
    feed.close()
    known = reporting.uplink.hello
    # A server that knows the job would otherwise never hear how it ended.
    if url and known.job_id and not told and not watcher.termination and running.detach():
        late = Reporting(watcher, Uplink(locate, known, watcher.wake, lambda _: None, welcomed))
        late.finish(LATE_PATIENCE_SECONDS, persist=True)
    return watcher.termination is not None
