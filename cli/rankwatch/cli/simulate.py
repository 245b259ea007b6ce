"""rankwatch simulate"""

import gc
import resource

import click
import uvloop
from websockets.exceptions import ConnectionClosed, WebSocketException

from rankwatch.cli import options
from rankwatch.cli.client import Client
from rankwatch.simulation.faults import Fault
from rankwatch.simulation.plan import plan_for
from rankwatch.simulation.player import Player
from rankwatch.wire.messages import Settings

MAX_RANKS = 131_072


@click.command()
@options.server
@options.option(
    "--ranks",
    type=click.IntRange(2, MAX_RANKS),
    default=64,
    metavar="N",
    help="The world size, at 8 ranks a node.",
)
@options.option(
    "--seconds", type=options.seconds, default="60", metavar="S", help="How long the job runs."
)
@options.option("--stall", type=click.IntRange(0), metavar="RANK", help="Block this rank half way.")
@options.option(
    "--stall-after",
    type=options.seconds,
    metavar="S",
    help="As for `run`. By default 30, or a sixth of --seconds if that is less.",
)
@options.option(
    "--job", type=options.name, default="simulated", metavar="NAME", help="The job's name."
)
def command(
    server: str | None,
    ranks: int,
    seconds: float,
    stall: int | None,
    stall_after: float | None,
    job: str,
) -> None:
    """Play a synthetic NCCL job against a server, over the real wire. It needs no torch."""
    if stall is not None and stall >= ranks:
        raise click.ClickException(f"--stall must be a rank from 0 to {ranks - 1}")
    client = Client(server)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.disable()
    fault = Fault() if stall is None else Fault("blocked", frozenset({stall}), seconds / 2)
    settings = Settings(stall_after or min(30, max(2, seconds / 6)))
    player = Player(plan_for(ranks), fault, job, settings, click.echo)
    try:
        uvloop.run(player.play(client.url, client.token, seconds))
    except* (OSError, WebSocketException) as errors:
        error = errors.exceptions[0]
        said = error.rcvd.reason if isinstance(error, ConnectionClosed) and error.rcvd else ""
        failure = said or getattr(error, "strerror", None) or error
    else:
        return
    raise click.ClickException(f"cannot report to {client.url}: {failure}")
