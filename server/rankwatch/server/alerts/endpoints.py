"""A `--webhook` URL. Its fragment, which is never sent, holds the format and the routing."""

import hashlib
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import get_args
from urllib.parse import unquote, urlsplit

from rankwatch.diagnosis.verdict import Kind
from rankwatch.server.records import JOB_ENDED, Incident

FORMATS = ("standard", "slack", "discord", "teams", "pagerduty")
_HOSTS = {
    "hooks.slack.com": "slack",
    "discord.com": "discord",
    "discordapp.com": "discord",
    "logic.azure.com": "teams",
    "powerplatform.com": "teams",
    "pagerduty.com": "pagerduty",
}
_CHOICES = {"format": FORMATS, "kind": get_args(Kind), "severity": ("critical", "warning")}
_FILTERS = {"job": "job_name", "owner": "owner", "kind": "kind", "severity": "severity"}


@dataclass(frozen=True)
class Endpoint:
    id: str
    label: str
    format: str
    url: str = field(repr=False)
    key: str = field(repr=False)
    """PagerDuty's routing key, or the signing secret of a standard webhook."""
    filters: dict[str, list[str]]

    def wants(self, incident: Incident) -> bool:
        return all(
            any(fnmatchcase(getattr(incident, _FILTERS[name]), pattern) for pattern in patterns)
            for name, patterns in self.filters.items()
        )

    def wants_end_of(self, incident: Incident) -> bool:
        """A crash ends its job in moments, and a page that is closed by then wakes nobody."""
        died = incident.kind == "crashed" and incident.resolution == JOB_ENDED
        return not (died and self.format == "pagerduty")


def parse_endpoint(text: str) -> Endpoint:
    """Errors never repeat the URL, which is a secret."""
    url, _, fragment = text.strip().partition("#")
    try:
        parts = urlsplit(url)
        host = f"{parts.hostname}:{parts.port}" if parts.port else parts.hostname
    except ValueError:
        raise ValueError("the URL has a bad host or port") from None
    if parts.scheme not in ("http", "https") or not host:
        raise ValueError("the URL must start with http:// or https:// and name a host")
    pairs = (pair.partition("=") for pair in fragment.split("&") if pair)
    options = {name: unquote(value) for name, _, value in pairs}
    if not options.keys() <= {*_FILTERS, "format", "key"}:
        raise ValueError(
            f"after the # of {host}, the options are format, key, {', '.join(_FILTERS)}"
        )
    for name, choices in _CHOICES.items():
        values = options.get(name, choices[0])
        if not set([values] if name == "format" else values.split(",")) <= set(choices):
            raise ValueError(f"the {name} of {host} must be one of {', '.join(choices)}")
    usual = next(
        (kind for known, kind in _HOSTS.items() if f".{parts.hostname}".endswith(f".{known}")),
        "standard",
    )
    kind = options.get("format", usual)
    if kind == "pagerduty" and not options.get("key"):
        raise ValueError("PagerDuty needs its routing key: add #key=... to the URL")
    return Endpoint(
        id=hashlib.sha256(text.strip().encode(errors="replace")).hexdigest()[:16],
        label=f"{'webhook' if kind == 'standard' else kind} at {host}",
        format=kind,
        url=url,
        key=options.get("key", ""),
        filters={name: options[name].split(",") for name in _FILTERS if name in options},
    )
