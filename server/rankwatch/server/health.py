"""Whether the server itself can do its job."""

import time
from dataclasses import dataclass
from typing import Literal

from sqlalchemy.exc import DBAPIError

from rankwatch.server.monitor import Monitor
from rankwatch.server.storage import outbox


@dataclass
class Health:
    status: Literal["ok", "degraded", "down"]
    problems: list[str]
    jobs: int
    silent_agents: int
    failing_deliveries: int


async def check_health(monitor: Monitor) -> Health:
    """Anybody may ask, so this names no job, host or endpoint."""
    database, now = monitor.services.database, time.monotonic()
    away, failing = bool(database.trouble), 0
    try:
        failing = 0 if away else await database.run(outbox.count_failing)
    except DBAPIError:
        away = True
    agents = (agent for live in monitor.jobs.values() for agent in live.picture.agents.values())
    silent = sum(agent.is_gone(now) and not agent.exit and not agent.suspended for agent in agents)
    problems = [
        text
        for text, found in (
            ("The database cannot be written, so alerts are held back.", away),
            (f"{failing} alerts could not be delivered, and will be tried again.", failing),
            (f"{silent} agents are silent.", silent),
        )
        if found
    ]
    return Health(
        "down" if away else "degraded" if problems else "ok",
        problems,
        len(monitor.jobs),
        silent,
        failing,
    )
