"""rankwatch demo"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from importlib import resources

import click

from rankwatch.cli import options, printing
from rankwatch.cli.client import Client
from rankwatch.diagnosis.wording import duration
from rankwatch.server.records import Incident, Page, utc_now
from rankwatch.wire.passes import job_link

NAME = "demo"


@click.command()
@options.option(
    "--python",
    default=sys.executable,
    show_default="this one",
    metavar="PATH",
    help="A Python that has torch.",
)
@options.option(
    "--linger",
    type=options.seconds,
    metavar="S",
    help="Keep the job hanging for this long. By default 10 minutes on a terminal, else one.",
)
def command(python: str, linger: float | None) -> None:
    """Run a real job of four ranks that hangs, and show the verdict and the dashboard's link."""
    try:
        subprocess.run([python, "-c", "import torch"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        raise click.ClickException(
            f"{python} has no torch; install it there, or give --python"
        ) from None
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    script = str(resources.files("rankwatch.cli") / "demo_job.py")
    run = [sys.executable, *f"-P -m rankwatch.cli run --job {NAME} --stall-after 5 --".split()]
    torchrun = [
        python,
        *f"-m torch.distributed.run --nproc_per_node=4 --master_port={port}".split(),
    ]
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("RANKWATCH_")
    }
    environment |= {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
    }
    click.echo("Starting four ranks on the CPU. One will hang after 150 steps.")
    # Its own folder has modules that are named like the standard library's.
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as errors:
        copy = shutil.copy(script, f"{folder}/train.py")
        started_at = utc_now()
        with subprocess.Popen([*run, *torchrun, copy], env=environment, stderr=errors) as job:
            try:
                while not _show_verdict(started_at):
                    if job.poll() is not None:
                        errors.seek(0)
                        click.echo(b"".join(errors.readlines()[-20:]), err=True, nl=False)
                        raise click.ClickException("the demo's job ended before it could hang")
                    time.sleep(0.2)
                _linger(linger or (600 if sys.stdout.isatty() else 60))
            finally:
                job.terminate()
    click.echo("The job has been ended. `rankwatch serve` shows its history.")


def _show_verdict(started_at: datetime) -> bool:
    """Return whether there is one yet."""
    try:
        client = Client(None)
        found = client.call("GET", "/api/v1/incidents", Page[Incident], open="true").items
    except click.ClickException:  # `run` is still starting its server.
        return False
    incident = next((i for i in found if i.job_name == NAME and i.opened_at > started_at), None)
    if incident is None:
        return False
    path, incident.url = f"/incidents/{incident.id}", None
    link = job_link(client.url, client.token, incident.job_id, path, sys.stdout.isatty())
    click.echo("\n".join(["", *printing.painted(incident), "", f"Dashboard: {link}"]))
    return True


def _linger(seconds: float) -> None:
    click.echo(f"The job hangs on for {duration(seconds)}, for you to look around. Ctrl-C ends it.")
    try:
        time.sleep(seconds)
    except KeyboardInterrupt:
        click.echo()
