"""A server's settings."""

from dataclasses import dataclass, field
from urllib.parse import urlsplit

from rankwatch.server.alerts.endpoints import Endpoint


@dataclass(frozen=True)
class Config:
    token: str = field(repr=False)
    public_url: str
    """Where people reach the server; links start with it."""
    peer_url: str = ""
    """Where other replicas reach this one."""
    endpoints: tuple[Endpoint, ...] = ()
    webhook_secret: str = field(default="", repr=False)
    keep_days: float = 14
    leave_when_idle: bool = False

    @property
    def path_prefix(self) -> str:
        return urlsplit(self.public_url).path.rstrip("/")
