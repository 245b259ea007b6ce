"""The agent's side of `rankwatch run`."""

import contextlib
import os
import pwd
import secrets
import shlex
from collections.abc import Sequence

from rankwatch.agent.job_feed import JobFeed
from rankwatch.agent.launch import default_name, job_key, launch_of
from rankwatch.agent.redaction import redact
from rankwatch.agent.supervisor import Job, warn
from rankwatch.agent.uplink import Server, Uplink
from rankwatch.agent.watcher import Watcher
from rankwatch.cli import locating, options
from rankwatch.wire.messages import MAX_NAME_CHARS, Hello, Settings
from rankwatch.wire.passes import login_link

PATIENCE_SECONDS = 2.0
LOCAL_PATIENCE_SECONDS = 12.0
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
    agent = secrets.token_hex(8)
    key = job_key(job, launch_of(command, environment), environment, agent)
    return Hello(
        agent=agent,
        job=job or _printable(redact(default_name(command, environment)))[:MAX_NAME_CHARS],
        job_key=_printable(key)[:1000],
        node=node or os.uname().nodename,
        owner=user_name(uid),
        command=_printable(redact(shlex.join(command)))[:MAX_COMMAND_CHARS],
        settings=settings,
    )


def watch_command(
    running: Job,
    command: Sequence[str],
    url: str | None,
    job: str | None,
    node: str | None,
    settings: Settings,
) -> bool:
    """Return whether the job was aborted."""

    def locate() -> Server:
        return (
            locating.given(url, options.token_from_environment())
            if url
            else locating.running_or_started()
        )

    def welcomed(server: Server, job_id: str) -> None:
        if not url:
            warn(f"dashboard: {login_link(server.url, server.token, f'/jobs/{job_id}')}")

    watcher = Watcher(running.pid, settings, notify=(lambda _: None) if url else warn)
    feed = JobFeed(running, watcher)
    hello = greeting(command, dict(os.environ), job, node, os.getuid(), settings)
    watcher.run(
        Uplink(locate, hello, watcher.wake, warn, welcomed),
        PATIENCE_SECONDS if url else LOCAL_PATIENCE_SECONDS,
    )
    feed.close()
    return watcher.termination is not None
