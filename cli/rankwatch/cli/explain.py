"""rankwatch explain"""

from pathlib import Path

import click

from rankwatch.cli import options, printing
from rankwatch.diagnosis.wording import printable
from rankwatch.postmortem.explanation import InputError, explain


@click.command()
@options.as_json
@click.argument(
    "paths", nargs=-1, required=True, type=click.Path(exists=True, allow_dash=True, path_type=Path)
)
def command(as_json: bool, paths: tuple[Path, ...]) -> int:
    """Diagnose a job after the fact, from its logs, its Flight Recorder dumps or a saved incident.

    PATHS are files or folders of one job; - is stdin. Files may be gzipped. The exit code is 1 if
    a fault is found.
    """
    try:
        incident = explain(
            paths, lambda text: click.echo(printable(f"rankwatch: {text}"), err=True)
        )
    except InputError as error:
        raise click.ClickException(printable(str(error))) from None
    calm = [
        "No sign of a hang or a crash. To catch the next one live, start the job with "
        "`rankwatch run`."
    ]
    printing.show(incident, printing.painted(incident) if incident else calm, as_json)
    return printing.FOUND_FAULT * bool(incident)
