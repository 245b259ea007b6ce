"""rankwatch stacks"""

from collections.abc import Iterable

import click

from rankwatch.cli import options, printing
from rankwatch.cli.client import Client
from rankwatch.server.records import Dump, DumpSummary, Page
from rankwatch.server.stack_tree import dump_lines


@click.command()
@options.server
@options.option(
    "--rank",
    "ranks",
    type=click.IntRange(0),
    multiple=True,
    metavar="N",
    help="Only this rank; may be repeated.",
)
@options.option(
    "--all", "every_task", is_flag=True, help="Also show the ranks' other threads and children."
)
@options.as_json
@options.watch
@click.argument("job", required=False)
def command(
    server: str | None,
    ranks: tuple[int, ...],
    every_task: bool,
    as_json: bool,
    watch: bool,
    job: str | None,
) -> None:
    """Take the stacks of a JOB's ranks now, and show them merged, the rarest path first.

    JOB is a name or an id, and may be left out if only one job is live or stalled. Of a job that
    has ended, the last stacks that were taken are shown.
    """
    client = Client(server)

    def look() -> tuple[Dump, Iterable[str]]:
        found = client.find_job(job)
        path = f"/api/v1/jobs/{found.id}/dumps"
        if not found.ended_at:
            dump = client.call("POST", path, Dump, rank=ranks)
        elif stored := client.call("GET", path, Page[DumpSummary], limit=1).items:
            click.echo(
                f"rankwatch: the job has ended; these are from {stored[0].taken_at:%F %T} UTC",
                err=True,
            )
            dump = client.call("GET", f"/api/v1/dumps/{stored[0].id}", Dump)
        else:
            raise click.ClickException("the job has ended, and no stacks of it were taken")
        return dump, dump_lines(dump, every_task)

    if watch:
        printing.repeat(look, as_json)
    printing.show(*look(), as_json)
