"""rankwatch token"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

import click

from rankwatch.cli import options, printing, state

if TYPE_CHECKING:
    from sqlalchemy import Connection


@click.group()
def command() -> None:
    """Make, list and revoke tokens. Run this where the server's database is.

    A change takes effect within ten seconds, with no restart.
    """


@contextlib.contextmanager
def _transaction(db: str | None) -> Iterator["Connection"]:
    from sqlalchemy.exc import DBAPIError

    from rankwatch.server.storage.database import DatabaseError, open_engine, reason_of

    try:
        with open_engine(db or state.database_url()).begin() as connection:
            yield connection
    except (DatabaseError, DBAPIError, OSError) as error:
        raise click.ClickException(reason_of(error)) from None


@command.command()
@options.database
@options.option(
    "--scope",
    type=click.Choice(["agent", "read", "admin"]),
    required=True,
    help="agent reports jobs, read sees them, and admin does both and handles incidents.",
)
@click.argument("name", type=options.name)
def create(db: str | None, scope: Literal["agent", "read", "admin"], name: str) -> None:
    """Make a token called NAME, and print it. Only its hash is kept."""
    from rankwatch.server.storage import tokens

    with _transaction(db) as connection:
        if any(token.name == name for token in tokens.by_digest(connection).values()):
            raise click.ClickException(f"there already is a token called {name!r}")
        secret = tokens.create(connection, name, scope)
    click.echo(secret)


@command.command("list")
@options.database
@options.as_json
def list_tokens(db: str | None, as_json: bool) -> None:
    """List the tokens, without their secrets."""
    from rankwatch.server.storage import tokens

    with _transaction(db) as connection:
        found = list(tokens.by_digest(connection).values())
    lines = [f"{token.scope:6} {token.created_at:%F}  {token.name}" for token in found]
    printing.show(found, lines or ["No tokens, apart from the server's own."], as_json)


@command.command()
@options.database
@click.argument("name", type=options.name)
def revoke(db: str | None, name: str) -> None:
    """Revoke the token called NAME, and the logins made with it."""
    from rankwatch.server.storage import tokens

    with _transaction(db) as connection:
        if not tokens.revoke(connection, name):
            raise click.ClickException(f"there is no token called {name!r}")
