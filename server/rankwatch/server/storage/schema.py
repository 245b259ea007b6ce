"""The tables. A change here needs a migration; a test compares the two."""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Dialect,
    Float,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
)


class Moment(TypeDecorator[datetime]):
    """A time in UTC. SQLite keeps no zone, and PostgreSQL answers in the session's."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


def _column(name: str, kind: Any, **options: Any) -> Column[Any]:
    return Column(name, kind, **{"nullable": False, **options})


def _owned_by(table: str, **options: Any) -> Column[Any]:
    parent = ForeignKey(f"{table}s.id", ondelete="CASCADE")
    return Column(f"{table}_id", Text, parent, nullable=False, **options)


metadata = MetaData()

jobs = Table(
    "jobs",
    metadata,
    _column("id", Text, primary_key=True),
    _column("live_key", Text, nullable=True, unique=True),
    _column("token_id", Text),
    _column("replica", Text),
    _column("name", Text, index=True),
    _column("owner", Text),
    _column("command", Text),
    _column("state", Text, index=True),
    _column("note", Text),
    _column("attempt", Integer),
    _column("world_size", Integer),
    _column("ranks_reporting", Integer),
    _column("node_count", Integer),
    _column("started_at", Moment),
    _column("updated_at", Moment),
    _column("progress_at", Moment, nullable=True),
    _column("ended_at", Moment, nullable=True, index=True),
    _column("exit_code", Integer, nullable=True),
    _column("incident_id", Text, nullable=True),
)
attempts = Table(
    "attempts",
    metadata,
    _owned_by("job", primary_key=True),
    _column("number", Integer, primary_key=True),
    _column("started_at", Moment),
)
nodes = Table(
    "nodes",
    metadata,
    _owned_by("job", primary_key=True),
    _column("name", Text, primary_key=True),
    _column("exit_code", Integer, nullable=True),
    _column("facts", JSON),
)
ranks = Table(
    "ranks",
    metadata,
    _owned_by("job", primary_key=True),
    _column("attempt", Integer, primary_key=True),
    _column("first_rank", Integer, primary_key=True),
    _column("packed", LargeBinary),
)
"""The last state of each rank, a thousand to a row."""
progress = Table(
    "progress",
    metadata,
    _owned_by("job", primary_key=True),
    _column("at", Moment, primary_key=True),
    _column("attempt", Integer),
    _column("least_ops", BigInteger),
    _column("most_ops", BigInteger),
    _column("tier", Integer),
    _column("packed", LargeBinary),
    Index("ix_progress_tier_at", "tier", "at"),
)
incidents = Table(
    "incidents",
    metadata,
    _column("id", Text, primary_key=True),
    _owned_by("job", index=True),
    _column("kind", Text),
    _column("site", Text, nullable=True, index=True),
    _column("opened_at", Moment),
    _column("resolved_at", Moment, nullable=True, index=True),
    _column("acknowledged_at", Moment, nullable=True),
    _column("packed", LargeBinary),
)
culprit_nodes = Table(
    "culprit_nodes",
    metadata,
    _owned_by("incident", primary_key=True),
    _column("node", Text, primary_key=True, index=True),
)
events = Table(
    "events",
    metadata,
    _column("id", Text, primary_key=True),
    _owned_by("incident", index=True),
    _column("at", Moment),
    _column("text", Text),
)
dumps = Table(
    "dumps",
    metadata,
    _column("id", Text, primary_key=True),
    _owned_by("job", index=True),
    _column("is_evidence", Boolean),
    _column("taken_at", Moment),
    _column("asked", Integer),
    _column("answered", Integer),
    _column("packed", LargeBinary),
)
deliveries = Table(
    "deliveries",
    metadata,
    _column("id", Text, primary_key=True),
    _owned_by("incident", index=True),
    _column("endpoint_id", Text),
    _column("endpoint", Text),
    _column("type", Text),
    _column("state", Text, index=True),
    _column("tries", Integer),
    _column("outcome", Text),
    _column("next_at", Moment),
    _column("packed", LargeBinary),
)
pauses = Table(
    "pauses",
    metadata,
    _column("job_name", Text, primary_key=True),
    _column("owner", Text, primary_key=True),
    _column("site", Text, primary_key=True),
    _column("working", Boolean, primary_key=True),
    _column("seconds", Float),
    _column("learnt_at", Moment),
)
snoozes = Table(
    "snoozes",
    metadata,
    _owned_by("job", primary_key=True),
    _column("until", Moment),
)
tokens = Table(
    "tokens",
    metadata,
    _column("id", Text, primary_key=True),
    _column("name", Text, unique=True),
    _column("scope", Text),
    _column("digest", Text, unique=True),
    _column("created_at", Moment),
)
replicas = Table(
    "replicas",
    metadata,
    _column("id", Text, primary_key=True),
    _column("url", Text),
    _column("seen_at", Moment),
)
