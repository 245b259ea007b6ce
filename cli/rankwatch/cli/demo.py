"""rankwatch demo"""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from importlib import resources

import click

from rankwatch.cli import options
from rankwatch.diagnosis.wording import duration

STALL_SECONDS = "5"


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
    run = [
        sys.executable,
        "-P",
        "-m",
        "rankwatch.cli",
        "run",
        "--job",
        "demo",
        "--stall-after",
        STALL_SECONDS,
        "--",
    ]
    torchrun = [
        python,
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=4",
        f"--master_port={port}",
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
    # The script's folder has modules named like the standard library's, so it must not be on the
    # path.
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copy(script, f"{folder}/train.py")
        with subprocess.Popen(
            [*run, *torchrun, copy],
            env=environment,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        ) as job:
            try:
                _narrate(job, linger or (600 if sys.stdout.isatty() else 60))
            finally:
                job.terminate()
                job.communicate()
    click.echo("The job has been ended. `rankwatch serve` shows its history.")


def _narrate(job: subprocess.Popen[str], linger: float) -> None:
    assert job.stderr
    link, judged, others = "", False, []
    for line in job.stderr:
        judged |= line.startswith("rankwatch: demo ")
        if line.startswith("rankwatch: dashboard: "):
            link = line.split()[-1]
        if found := re.fullmatch(r"  http\S+(/incidents/\w+)\n", line):
            click.echo(f"\nDashboard: {link.partition('&')[0]}&next={found[1]}")
            break
        if line.startswith("rankwatch: ") or (line.startswith("  ") and judged):
            click.echo(line, nl=False)
        else:
            others.append(line)
    else:
        click.echo("".join(others[-20:]), err=True, nl=False)
        raise click.ClickException("the demo's job ended before it could hang")
    click.echo(f"The job hangs on for {duration(linger)}, for you to look around. Ctrl-C ends it.")
    try:
        time.sleep(linger)
    except KeyboardInterrupt:
        click.echo()
