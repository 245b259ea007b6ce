"""rankwatch run"""

import click

from rankwatch.agent.supervisor import Job, supervise
from rankwatch.cli import options


@click.command(context_settings={"allow_interspersed_args": False})
@options.server
@options.option(
    "--job",
    type=options.name,
    metavar="NAME",
    help="The job's name, the same on every node. By default, the script's.",
)
@options.node
@options.stall_after
@options.busy_after
@options.option(
    "--on-hang",
    type=click.Choice(["alert", "abort"]),
    default="alert",
    help="`abort` also ends the job, with exit code 75.",
)
@click.argument("command", nargs=-1, required=True)
def command(
    server: str | None,
    job: str | None,
    node: str | None,
    stall_after: float,
    busy_after: float | None,
    on_hang: str,
    command: tuple[str, ...],
) -> None:
    """Run COMMAND as it would run anyway, and watch its ranks.

    Without --server, a local server is started, and verdicts are also written to stderr. The exit
    code is the command's.

    \b
      rankwatch run -- torchrun --nproc-per-node 8 train.py
      srun rankwatch run --server http://head:7430 -- python train.py
    """

    def watch(running: Job) -> bool:
        # Imported only now, so that the job has already started.
        from rankwatch.cli.watching import watch_command
        from rankwatch.wire.messages import Settings

        settings = Settings(stall_after, busy_after, on_hang == "abort")
        return watch_command(running, command, server, job, node, settings)

    supervise(command, watch)
