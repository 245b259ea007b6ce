"""Results on stdout: as JSON, or as lines, with colour only on a terminal."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator

import click
import msgspec

from rankwatch.server.records import Incident
from rankwatch.server.text import incident_lines

WATCH_SECONDS = 2.0
FOUND_FAULT = 1


def paint(text: str, colour: str | None, bold: bool = False) -> str:
    plain = os.environ.get("NO_COLOR") or not sys.stdout.isatty()
    return text if plain else click.style(text, fg=colour, bold=bold)


def painted(incident: Incident) -> Iterator[str]:
    lines = incident_lines(incident)
    colour = (
        None if incident.resolved_at else "red" if incident.severity == "critical" else "yellow"
    )
    yield paint(next(lines), colour, bold=True)
    yield from lines


def show(record: object, lines: Iterable[str], as_json: bool) -> None:
    click.echo(msgspec.json.encode(record) if as_json else "\n".join(lines))


def repeat(look: Callable[[], tuple[object, Iterable[str]]], as_json: bool) -> None:
    """For --watch. It outlasts a server that is away, and says so in place of stale data."""
    while True:
        try:
            record, lines = look()
            lines = list(lines)
        except click.ClickException as error:
            record, lines = {"error": error.message}, [f"rankwatch: {error.message}"]
        if not as_json:
            click.clear()
        show(record, lines, as_json)
        time.sleep(WATCH_SECONDS)
