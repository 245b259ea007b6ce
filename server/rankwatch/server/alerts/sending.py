"""One try at sending one alert."""

import asyncio
import base64
import binascii
import hmac
import time
from typing import NamedTuple

import httpx
import msgspec

from rankwatch.server.alerts.endpoints import Endpoint
from rankwatch.server.alerts.formats import FORMATTERS
from rankwatch.server.storage.outbox import Alert

TIMEOUT_SECONDS = 15.0
MAX_RETRY_AFTER_SECONDS = 3600
_PASSING = {408, 425, 429}


class Outcome(NamedTuple):
    text: str
    sent: bool = False
    permanent: bool = False
    retry_after: float = 0


def signing_key(secret: str) -> bytes:
    try:
        key = base64.b64decode(secret.removeprefix("whsec_"), validate=True)
    except (binascii.Error, ValueError):
        key = b""
    if not 24 <= len(key) <= 64:
        raise ValueError("a signing secret is whsec_ and the base64 of 24 to 64 bytes")
    return key


def signed_headers(secret: str, message_id: str, body: bytes) -> dict[str, str]:
    """As Standard Webhooks specifies."""
    timestamp = str(int(time.time()))
    signature = hmac.digest(
        signing_key(secret), f"{message_id}.{timestamp}.".encode() + body, "sha256"
    )
    return {
        "webhook-id": message_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }


async def send(
    client: httpx.AsyncClient, endpoint: Endpoint, message_id: str, alert: Alert, secret: str
) -> Outcome:
    body = msgspec.json.encode(FORMATTERS[endpoint.format](alert, endpoint))
    headers = {"content-type": "application/json"}
    if endpoint.format == "standard":
        headers |= signed_headers(endpoint.key or secret, message_id, body)
    try:
        url = httpx.URL(endpoint.url)
        if endpoint.format == "discord":  # Without this, a message that is lost gives no error.
            url = url.copy_set_param("wait", "true")
        async with (
            asyncio.timeout(TIMEOUT_SECONDS),
            client.stream("POST", url, content=body, headers=headers) as response,
        ):
            status, asked = response.status_code, response.headers.get("retry-after", "")
    except (TimeoutError, httpx.TimeoutException):
        return Outcome(f"no answer in {TIMEOUT_SECONDS:.0f} s")
    except (httpx.HTTPError, httpx.InvalidURL) as error:  # Its text may hold the URL.
        return Outcome(
            "cannot connect" if isinstance(error, httpx.ConnectError) else type(error).__name__
        )
    seconds = asked.partition(".")[0]
    return Outcome(
        f"HTTP {status}",
        sent=200 <= status < 300,
        permanent=status < 500 and status not in _PASSING,
        retry_after=min(int(seconds) + 1, MAX_RETRY_AFTER_SECONDS) if seconds.isdecimal() else 0,
    )
