"""What the storage modules share: packing records, upserts and keyset pages."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec
from sqlalchemy import Column, Connection, Select, Table
from sqlalchemy.dialects import postgresql, sqlite

from rankwatch.server.records import Page

Record = TypeVar("Record")


def pack(record: object) -> bytes:
    """JSON with named fields, so that a later version can add some and still read this."""
    return zlib.compress(msgspec.json.encode(record), 3)


def unpack(packed: bytes, kind: type[Record]) -> Record:
    return msgspec.json.decode(zlib.decompress(packed), type=kind)


def columns_of(kind: Any, table: Table) -> list[Column[Any]]:
    """The table's columns in the order of a record's fields."""
    return [table.c[field.name] for field in dataclasses.fields(kind)]


@functools.cache
def _upsert_statement(dialect: str, table: Table, names: tuple[str, ...]) -> Any:
    statement: Any = (postgresql if dialect == "postgresql" else sqlite).insert(table)
    keys = [column.name for column in table.primary_key]
    changes = {name: statement.excluded[name] for name in names if name not in keys}
    return statement.on_conflict_do_update(index_elements=keys, set_=changes)


def upsert(connection: Connection, table: Table, *rows: Mapping[str, Any]) -> None:
    if rows:
        connection.execute(
            _upsert_statement(connection.dialect.name, table, tuple(rows[0])), list(rows)
        )


def newest_first(
    connection: Connection,
    query: Select[*tuple[Any, ...]],
    key: Column[str],
    cursor: str | None,
    limit: int,
    record: Callable[[Any], Record],
) -> Page[Record]:
    query = query.where(key < cursor) if cursor else query
    rows = connection.execute(query.order_by(key.desc()).limit(limit + 1)).all()
    return Page([record(row) for row in rows[:limit]], rows[limit - 1].id if rows[limit:] else None)
