"""Dumps of stacks."""

from sqlalchemy import Connection, select

from rankwatch.server.records import Dump, DumpSummary, Page
from rankwatch.server.storage.rows import columns_of, newest_first, pack, unpack, upsert
from rankwatch.server.storage.schema import dumps

_SUMMARY = columns_of(DumpSummary, dumps)


def save(connection: Connection, dump: Dump, is_evidence: bool) -> None:
    row = {column.name: getattr(dump, column.name) for column in _SUMMARY}
    upsert(connection, dumps, row | {"is_evidence": is_evidence, "packed": pack(dump)})


def get(connection: Connection, dump_id: str) -> Dump | None:
    packed = connection.scalar(select(dumps.c.packed).where(dumps.c.id == dump_id))
    return unpack(packed, Dump) if packed else None


def find(connection: Connection, job_id: str, cursor: str | None, limit: int) -> Page[DumpSummary]:
    query = select(*_SUMMARY).where(dumps.c.job_id == job_id)
    return newest_first(connection, query, dumps.c.id, cursor, limit, lambda row: DumpSummary(*row))
