"""The REST API, for the commands that read it."""

import http.client
import urllib.request
from typing import TypeVar
from urllib.parse import urlencode

import click
import msgspec

from rankwatch.cli import options, state
from rankwatch.diagnosis.verdict import LIVE_STATES
from rankwatch.server.records import Job, Page

Answer = TypeVar("Answer")
TIMEOUT_SECONDS = 40


class Client:
    def __init__(self, url: str | None) -> None:
        server = state.server_at(url, options.token_from_environment())
        if server is None:
            raise click.ClickException(
                "no server runs on this machine; start `rankwatch serve`, or give --server"
            )
        self.url, self.token = server

    def call(self, method: str, path: str, kind: type[Answer], **query: object) -> Answer:
        given = {name: value for name, value in query.items() if value is not None}
        request = urllib.request.Request(
            f"{self.url}{path}?{urlencode(given, doseq=True)}",
            method=method,
            headers={"Authorization": f"Bearer {self.token}"},
        )
        # With this one handler no proxy and no redirect can take the token elsewhere.
        opener, secure = urllib.request.OpenerDirector(), self.url.startswith("https")
        opener.add_handler(
            urllib.request.HTTPSHandler() if secure else urllib.request.HTTPHandler()
        )
        try:
            with opener.open(request, timeout=TIMEOUT_SECONDS) as response:
                body = response.read()
            if response.status == 401:
                raise click.ClickException(f"{self.url} refuses the token; set RANKWATCH_TOKEN")
            if response.status >= 300:
                is_problem = "problem" in response.headers.get("content-type", "")
                raise click.ClickException(
                    msgspec.json.decode(body)["detail"]
                    if is_problem
                    else f"{self.url} answers HTTP {response.status}"
                )
            return msgspec.json.decode(body, type=kind)
        except (OSError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise click.ClickException(
                f"cannot reach {self.url}: {getattr(reason, 'strerror', None) or reason}"
            ) from None
        except msgspec.DecodeError:
            raise click.ClickException(f"{self.url} does not answer as rankwatch does") from None

    def jobs(self, **query: object) -> list[Job]:
        return self.call("GET", "/api/v1/jobs", Page[Job], **query).items

    def find_job(self, name_or_id: str | None) -> Job:
        """With no name, the only live job, or the only stalled one."""
        if name_or_id:
            found = self.jobs(name=name_or_id, limit=20) or [
                job for job in self.jobs(search=name_or_id) if job.id == name_or_id
            ]
            if not found:
                raise click.ClickException(f"there is no job {name_or_id!r}")
            return next((job for job in found if not job.ended_at), found[0])
        live = self.jobs(state=LIVE_STATES)
        chosen = live if len(live) == 1 else [job for job in live if job.state == "stalled"]
        if len(chosen) != 1:
            raise click.ClickException(
                f"{len(live)} jobs are live; name one of those that `rankwatch status` lists"
                if live
                else "no job is live"
            )
        return chosen[0]
