"""Jobs, with their attempts, nodes and ranks."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import Connection, bindparam, delete, or_, select

from rankwatch.server.rank_table import RankTable
from rankwatch.server.records import Attempt, Job, Node, Page
from rankwatch.server.storage import schema
from rankwatch.server.storage.rows import columns_of, newest_first, pack, unpack, upsert
from rankwatch.server.storage.schema import jobs

RANKS_PER_ROW = 1000
_JOB = columns_of(Job, jobs)
_RELEASE_KEY = (
    jobs.update()
    .where(jobs.c.live_key == bindparam("key"), jobs.c.id != bindparam("keeper"))
    .values(live_key=None)
)


def row_of(job: Job, key: str, token_id: str, replica: str) -> dict[str, object]:
    own = {"live_key": None if job.ended_at else key, "token_id": token_id, "replica": replica}
    return {column.name: getattr(job, column.name) for column in _JOB} | own


def save(connection: Connection, job: Job, key: str, token_id: str, replica: str) -> None:
    if not job.ended_at:
        connection.execute(_RELEASE_KEY, {"key": key, "keeper": job.id})
    upsert(connection, jobs, row_of(job, key, token_id, replica))


def discard(connection: Connection, job_id: str) -> None:
    connection.execute(delete(jobs).where(jobs.c.id == job_id))


def get(connection: Connection, job_id: str) -> Job | None:
    row = connection.execute(select(*_JOB).where(jobs.c.id == job_id)).first()
    return Job(*row) if row else None


def find(
    connection: Connection,
    cursor: str | None,
    limit: int,
    states: Sequence[str] = (),
    name: str | None = None,
    owner: str | None = None,
    search: str | None = None,
) -> Page[Job]:
    query = select(*_JOB)
    if states:
        query = query.where(jobs.c.state.in_(states))
    if name:
        query = query.where(jobs.c.name == name)
    if owner:
        query = query.where(jobs.c.owner == owner)
    if search:
        on_node = select(schema.nodes.c.job_id).where(schema.nodes.c.name == search)
        texts = (
            column.icontains(search, autoescape=True)
            for column in (jobs.c.name, jobs.c.owner, jobs.c.note)
        )
        query = query.where(or_(jobs.c.id == search, jobs.c.id.in_(on_node), *texts))
    return newest_first(connection, query, jobs.c.id, cursor, limit, lambda row: Job(*row))


def start_attempt(connection: Connection, job_id: str, number: int, at: datetime) -> None:
    upsert(connection, schema.attempts, {"job_id": job_id, "number": number, "started_at": at})


def attempts(connection: Connection, job_id: str) -> list[Attempt]:
    table = schema.attempts
    query = select(*columns_of(Attempt, table)).where(table.c.job_id == job_id)
    return [Attempt(*row) for row in connection.execute(query.order_by(table.c.number))]


def save_members(
    connection: Connection, job_id: str, attempt: int, nodes: list[Node], ranks: RankTable
) -> None:
    upsert(
        connection,
        schema.nodes,
        *(
            {"job_id": job_id, "name": n.name, "exit_code": n.exit_code, "facts": n.facts}
            for n in nodes
        ),
    )
    if not ranks.rows:
        return
    table = schema.ranks
    connection.execute(delete(table).where(table.c.job_id == job_id, table.c.attempt == attempt))
    for start in range(0, len(ranks.rows), RANKS_PER_ROW):
        some = ranks.rows[start : start + RANKS_PER_ROW]
        names = {group: ranks.name_of(group) for group in {g for r in some for g in r.groups}}
        row = {
            "job_id": job_id,
            "attempt": attempt,
            "first_rank": some[0].rank,
            "packed": pack(RankTable(some, names)),
        }
        connection.execute(table.insert(), row)


def nodes(connection: Connection, job_id: str) -> list[Node]:
    table = schema.nodes
    query = select(*columns_of(Node, table)).where(table.c.job_id == job_id)
    return [Node(*row) for row in connection.execute(query.order_by(table.c.name))]


def ranks(connection: Connection, job_id: str, attempt: int) -> RankTable:
    table = schema.ranks
    query = select(table.c.packed).where(table.c.job_id == job_id, table.c.attempt == attempt)
    rows = connection.scalars(query.order_by(table.c.first_rank))
    parts = [unpack(packed, RankTable) for packed in rows]
    return RankTable(
        [row for part in parts for row in part.rows],
        {group: name for part in parts for group, name in part.group_names.items()},
    )
