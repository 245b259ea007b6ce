"""rankwatch agent"""

import logging
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path

import click
from msgspec.structs import replace

from rankwatch.agent import procfs
from rankwatch.agent.launch import launch_of, shared_key
from rankwatch.agent.probe_folder import ProbeFolder
from rankwatch.agent.service import Service
from rankwatch.agent.uplink import Server, Uplink
from rankwatch.cli import options, state
from rankwatch.cli.client import Client
from rankwatch.cli.watching import greeting
from rankwatch.wire.messages import Settings


@click.command()
@options.server
@options.node
@options.stall_after
@options.busy_after
@options.option(
    "--probe-dir",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where to put the probe. By default /run/rankwatch for root, else in the state folder.",
)
def command(
    server: str | None,
    node: str | None,
    stall_after: float,
    busy_after: float | None,
    probe_dir: Path | None,
) -> None:
    """Watch every job on this node that `rankwatch run` did not start.

    A job with the probe's folder on its PYTHONPATH is seen as under `run`, but for its output. Any
    other is judged by its stacks alone. Root sees all users' jobs.
    """
    logging.basicConfig(level=logging.INFO, format="rankwatch: %(message)s")
    client, settings = Client(server), Settings(stall_after, busy_after)
    try:
        default = Path("/run/rankwatch") if os.geteuid() == 0 else state.folder() / "probe"
        folder = ProbeFolder((probe_dir or default).absolute())
    except OSError as error:
        raise click.ClickException(f"cannot set up the probe's folder: {error}") from None

    def connect(root: int, master: str, wake: Callable[[], None]) -> Uplink:
        arguments, environment = procfs.arguments(root) or ["job"], procfs.environment(root)
        uid, name = procfs.owner(root), environment.get("RANKWATCH_JOB", "")
        job = name if name.isprintable() else None
        hello = greeting(arguments, environment, job, node, uid, settings)
        key = hello.job_key
        if key.startswith("agent ") and master.strip(":") and not launch_of(arguments, environment):
            key = shared_key(master, environment)
        if " 127." in key or " localhost:" in key:
            key += f" {hello.node}"
        # All users' jobs come under this agent's one token, and must not join each other.
        hello = replace(hello, job_key=f"{uid} {key}"[:1000], sees_signals=False)
        logging.info("watching %s (pid %d) of %s", hello.job, root, hello.owner)
        return Uplink(
            lambda: Server(client.url, client.token), hello, wake, logging.warning, lambda *_: None
        )

    stop = threading.Event()
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda *_: stop.set())
    logging.info("for whole verdicts, start jobs with PYTHONPATH=%s", folder.path)
    Service(folder, settings, connect).run(stop)
