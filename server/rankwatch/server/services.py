"""What all of a server's jobs share, and its counters."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field

from rankwatch.server.alerts.courier import Courier
from rankwatch.server.config import Config
from rankwatch.server.records import new_id
from rankwatch.server.storage.database import Database

OWN_PAUSE_SECONDS = 1.5


@dataclass
class Services:
    config: Config
    database: Database
    courier: Courier
    replica: str = field(default_factory=new_id)
    heartbeats: int = 0
    diagnoses: int = 0
    diagnosis_seconds: float = 0
    diagnosed_at: float = 0
    failures: int = 0
    incidents: Counter[str] = field(default_factory=Counter)
    _ticked_at: float = field(default_factory=time.monotonic)
    _caught_up_at: float = 0

    async def keep_time(self) -> None:
        while True:
            self.is_catching_up(time.monotonic())
            await asyncio.sleep(0.25)

    def is_catching_up(self, now: float) -> bool:
        """After this process has stood still, agents seem silent until their reports are read."""
        if now - self._ticked_at > OWN_PAUSE_SECONDS:
            self._caught_up_at = now + OWN_PAUSE_SECONDS
        self._ticked_at = now
        return now < self._caught_up_at
