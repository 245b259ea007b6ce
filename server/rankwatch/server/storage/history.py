"""Progress history: a row for each job and sample, with all of its ranks packed in columns."""

import math
import struct
import zlib
from collections.abc import Mapping
from datetime import datetime

from sqlalchemy import Connection, func, select

from rankwatch.server.records import Page, Sample
from rankwatch.server.storage.rows import upsert
from rankwatch.server.storage.schema import progress

Usage = tuple[int, float, float]
"""Ops, cores and bytes a second."""

TIER_STEP = 6
"""Every sixth sample of a tier is also in the next. Thinning removes the lowest tiers."""
MAX_TIER = 3
_CPU_STEPS, _BYTE_STEPS = 24, 6


def _level(value: float, steps: int) -> int:
    return min(255, round(steps * math.log2(1 + value))) if 0 <= value < 1e30 else 0


def add(
    connection: Connection,
    job_id: str,
    at: datetime,
    attempt: int,
    index: int,
    usage: Mapping[int, Usage],
) -> None:
    size = max(usage) + 1
    rows = [usage.get(rank, (0, 0, 0)) for rank in range(size)]
    totals = [min(max(ops, 0), 2**62) for ops, _, _ in rows]
    columns = (
        struct.pack(f"<{size}q", *totals)
        + bytes(_level(4 * cpu, _CPU_STEPS) for _, cpu, _ in rows)
        + bytes(_level(moved, _BYTE_STEPS) for _, _, moved in rows)
    )
    present = [totals[rank] for rank in usage]
    row = {
        "job_id": job_id,
        "at": at,
        "attempt": attempt,
        "least_ops": min(present),
        "most_ops": max(present),
        "tier": max(tier for tier in range(MAX_TIER + 1) if index % TIER_STEP**tier == 0),
        "packed": zlib.compress(columns, 1),
    }
    upsert(connection, progress, row)


def _fill(sample: Sample, packed: bytes, rank: int) -> Sample:
    columns = zlib.decompress(packed)
    size = len(columns) // 10
    if rank < size:
        sample.ops = struct.unpack_from("<q", columns, 8 * rank)[0]
        sample.cpu = round((2 ** (columns[8 * size + rank] / _CPU_STEPS) - 1) / 4, 2)
        sample.bytes_per_second = round(2 ** (columns[9 * size + rank] / _BYTE_STEPS) - 1)
    return sample


def find(
    connection: Connection,
    job_id: str,
    before: datetime | None,
    limit: int,
    rank: int | None = None,
    tier: int = 0,
) -> Page[Sample]:
    """The newest samples first."""
    c = progress.c
    query = select(
        c.at, c.attempt, c.least_ops, c.most_ops, c.packed if rank is not None else c.tier
    )
    query = query.where(c.job_id == job_id, c.tier >= tier)
    query = query.where(c.at < before) if before else query
    rows = connection.execute(query.order_by(c.at.desc()).limit(limit + 1)).all()
    samples = [
        Sample(*row[:4]) if rank is None else _fill(Sample(*row[:4]), row[4], rank)
        for row in rows[:limit]
    ]
    return Page(samples, f"{samples[-1].at:%Y-%m-%dT%H:%M:%S.%fZ}" if rows[limit:] else None)


def overview(
    connection: Connection, job_id: str, points: int, rank: int | None = None
) -> list[Sample]:
    """The whole job in about this many samples, oldest first."""
    count = connection.scalar(select(func.count()).where(progress.c.job_id == job_id)) or 0
    tier = next((t for t in range(MAX_TIER) if count / TIER_STEP**t <= points), MAX_TIER)
    samples = find(connection, job_id, None, points, rank, tier).items
    latest = find(connection, job_id, None, 1, rank).items if tier else []
    return [*reversed(samples), *(s for s in latest if not samples or s.at > samples[0].at)]
