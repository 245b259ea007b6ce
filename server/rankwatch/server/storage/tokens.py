"""Tokens. Only their digests are stored."""

import hashlib
import secrets

from sqlalchemy import Connection, delete, select

from rankwatch.server.records import Scope, Token, new_id, utc_now
from rankwatch.server.storage.rows import columns_of
from rankwatch.server.storage.schema import tokens

_TOKEN = select(*columns_of(Token, tokens))


def digest(secret: str) -> str:
    """A token has 256 random bits, so a fast hash is enough."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def create(connection: Connection, name: str, scope: Scope) -> str:
    secret = f"rw_{secrets.token_urlsafe(32)}"
    row = {
        "id": new_id(),
        "name": name,
        "scope": scope,
        "digest": digest(secret),
        "created_at": utc_now(),
    }
    connection.execute(tokens.insert(), row)
    return secret


def by_digest(connection: Connection) -> dict[str, Token]:
    rows = connection.execute(_TOKEN.add_columns(tokens.c.digest).order_by(tokens.c.id))
    return {row.digest: Token(*row[:-1]) for row in rows}


def revoke(connection: Connection, name: str) -> bool:
    return bool(connection.execute(delete(tokens).where(tokens.c.name == name)).rowcount)
