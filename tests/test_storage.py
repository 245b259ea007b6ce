"""Storage, on SQLite and on PostgreSQL."""

from datetime import timedelta

import pytest
import records
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import func, select, text

from rankwatch.server import scribe
from rankwatch.server.alerts.endpoints import parse_endpoint
from rankwatch.server.rank_table import RankTable, Row
from rankwatch.server.records import Dump, new_id, utc_now
from rankwatch.server.storage import (
    dumps,
    history,
    incidents,
    jobs,
    outbox,
    ownership,
    retention,
    schema,
)
from rankwatch.server.storage.database import Database, DatabaseError, open_engine

HOOK = parse_endpoint("http://127.0.0.1/hook")


@pytest.fixture
def engine(database_url):
    engine = open_engine(database_url)
    yield engine
    engine.dispose()


@pytest.fixture
def db(engine):
    with engine.begin() as connection:
        yield connection


def stored_job(db, **changes):
    job = records.job(**changes)
    jobs.save(db, job, job.id, "admin", "replica")
    return job


def test_migrations_match_the_models(db):
    assert compare_metadata(MigrationContext.configure(db), schema.metadata) == []


def test_database_from_a_newer_version_is_refused_untouched(engine, database_url):
    with engine.begin() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(DatabaseError, match="newer rankwatch"):
        open_engine(database_url)


def test_job_and_its_ranks_come_back_as_they_were(db):
    job = stored_job(db, name="'; DROP TABLE jobs; -- ☃", progress_at=utc_now())
    rows = [
        Row(n, "node", 1, "idle", False, "op", 1.5, 0, 0, "", (f"g{n // 8}",), (7,))
        for n in range(2500)
    ]
    ranks = RankTable(rows, {row.groups[0]: "tp" for row in rows})
    jobs.save_members(db, job.id, 1, [], ranks)
    assert (jobs.get(db, job.id), jobs.ranks(db, job.id, 1)) == (job, ranks)


def test_history_keeps_each_ranks_figures_and_pages(db):
    job, start = stored_job(db), utc_now()
    for index in range(20):
        history.add(
            db,
            job.id,
            start + timedelta(seconds=index),
            1,
            index,
            {0: (index, 1.0, 5e6), 2: (2 * index, 0, 0)},
        )
    page = history.find(db, job.id, None, 5, rank=0)
    newest = page.items[0]
    assert (newest.least_ops, newest.most_ops, newest.ops) == (19, 38, 19)
    assert (newest.cpu, newest.bytes_per_second) == (
        pytest.approx(1, 0.05),
        pytest.approx(5e6, 0.1),
    )
    assert history.find(db, job.id, page.items[-1].at, 1).items[0].least_ops == 14
    assert [sample.least_ops for sample in history.overview(db, job.id, 5)] == [0, 6, 12, 18, 19]


def test_alerts_leave_in_order_and_each_is_leased_once(db):
    incident, later = records.incident(stored_job(db).id), utc_now() + timedelta(minutes=1)
    scribe.record(db, incident, "incident.opened", [HOOK])
    scribe.resolve(db, incident.job_id, "the job went on", [HOOK])
    [first] = outbox.claim(db, [HOOK.id], later)
    assert outbox.claim(db, [HOOK.id], later) == []
    outbox.settle(db, first.id, "sent", "HTTP 204", utc_now())
    assert [first.alert.type, outbox.claim(db, [HOOK.id], later)[0].alert.type] == [
        "incident.opened",
        "incident.resolved",
    ]


def test_snoozed_job_alerts_when_the_snooze_ends(db):
    job = stored_job(db)
    outbox.snooze(db, job.id, utc_now() + timedelta(hours=1))
    scribe.record(db, records.incident(job.id), "incident.opened", [HOOK])
    assert outbox.find(db, None, 9).items == []
    outbox.snooze(db, job.id, utc_now())
    scribe.end_snoozes(db, [HOOK])
    assert [each.type for each in outbox.find(db, None, 9).items] == ["incident.opened"]


def test_incident_says_when_its_node_or_line_was_to_blame_before(db):
    for _ in range(3):
        incident = records.incident(stored_job(db).id)
        scribe.record(db, incident, "incident.opened", [])
    assert incidents.get(db, incident.id).evidence[1:] == [
        "node-1 was to blame in 2 earlier incidents",
        "data.py:88 was to blame in 2 earlier incidents",
    ]


def test_job_is_rejoined_only_with_its_own_token(db):
    first = ownership.claim(db, records.job(), "", "a key", "a", "one")
    again = ownership.claim(db, records.job(), first.job.id, "a key", "a", "two")
    stranger = ownership.claim(db, records.job(), first.job.id, "b key", "b", "two")
    assert (again.job.id, again.is_new, stranger.is_new) == (first.job.id, False, True)


def test_job_that_nobody_reports_is_given_up_unless_it_is_suspended(db):
    an_hour_ago = utc_now() - timedelta(hours=1)
    silent, watched = (stored_job(db, updated_at=an_hour_ago) for _ in range(2))
    stored_job(db, updated_at=an_hour_ago, state="suspended")
    assert ownership.abandon(db, utc_now() - timedelta(minutes=2), {watched.id}) == [silent.id]
    assert jobs.get(db, silent.id).state == "lost"


def test_retention_thins_history_and_keeps_incidents_with_their_evidence(db):
    now = utc_now()
    quiet, troubled = (stored_job(db, ended_at=now) for _ in range(2))
    incident = records.incident(troubled.id, resolved_at=now)
    evidence, casual = (Dump(new_id(), troubled.id, now, 1, 1) for _ in range(2))
    scribe.record(db, incident, None, [], evidence)
    dumps.save(db, casual, is_evidence=False)
    for index in range(36):
        history.add(db, troubled.id, now + timedelta(seconds=index), 1, index, {0: (index, 0, 0)})

    def after(days):
        retention.prune(db, now + timedelta(days=days), timedelta(days=14))
        tables = schema.jobs, schema.incidents, schema.dumps, schema.progress
        return [db.scalar(select(func.count()).select_from(table)) for table in tables]

    assert [after(days) for days in (0, 1, 15)] == [[2, 1, 2, 36], [2, 1, 2, 6], [1, 1, 1, 0]]
    assert (jobs.get(db, quiet.id), dumps.get(db, evidence.id)) == (None, evidence)
    assert after(366) == [0, 0, 0, 0]


def test_one_bad_record_does_not_take_its_batch_along(engine):
    database, job = Database(engine), records.job()
    database.write(incidents.save, records.incident("no such job"))
    database.write(jobs.save, job, "key", "admin", "replica").result(30)
    with engine.connect() as connection:
        assert (jobs.get(connection, job.id), database.dropped_writes) == (job, 1)
    database.close(5)
