"""Who is asking: bearer tokens, and the signed passes in login links and cookies."""

import contextlib
import hmac
import time
from typing import Annotated, Literal

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPBearer
from sqlalchemy.exc import DBAPIError
from starlette.requests import HTTPConnection

from rankwatch.server.records import Scope, Token, utc_now
from rankwatch.server.storage import dumps, incidents, tokens
from rankwatch.server.storage.database import Database
from rankwatch.wire.passes import ADMIN_ID, JOB_PREFIX, SESSION_SECONDS, signature, write_pass

RELOAD_SECONDS = 1.0


def is_for_one_job(token: Token) -> bool:
    return token.id.startswith(JOB_PREFIX)


class Gate:
    def __init__(self, admin_token: str, database: Database) -> None:
        self._secret, self._database = admin_token, database
        self._admin = {tokens.digest(admin_token): Token(ADMIN_ID, "admin", "admin", utc_now())}
        self._tokens = dict(self._admin)
        self._loaded_at = float("-inf")
        # Cookies do not tell ports apart, and a machine may have several servers.
        self.cookie = f"rankwatch_{signature(admin_token, 'cookie')[:8]}"

    async def reload(self) -> None:
        with contextlib.suppress(DBAPIError):
            self._tokens = await self._database.run(tokens.by_digest) | self._admin
            self._loaded_at = time.monotonic()

    async def _fresh(self) -> dict[str, Token]:
        if time.monotonic() - self._loaded_at > RELOAD_SECONDS and not self._database.trouble:
            await self.reload()
        return self._tokens

    async def by_secret(self, secret: str) -> Token | None:
        digest = tokens.digest(secret)
        return self._admin.get(digest) or (await self._fresh()).get(digest)

    async def by_id(self, token_id: str) -> Token | None:
        if token_id.startswith(JOB_PREFIX):
            return Token(token_id, "a job's link", "read", utc_now())
        known = self._admin if token_id == ADMIN_ID else await self._fresh()
        return next((token for token in known.values() if token.id == token_id), None)

    async def by_pass(self, text: str, purpose: Literal["login", "session"]) -> Token | None:
        token_id, _, rest = text.partition(".")
        expiry = rest.partition(".")[0]
        if not (
            expiry.isascii()
            and expiry.isdecimal()
            and len(expiry) < 12
            and int(expiry) > time.time()
        ):
            return None
        genuine = write_pass(self._secret, purpose, token_id, int(expiry))
        return (
            await self.by_id(token_id)
            if hmac.compare_digest(text.encode(), genuine.encode())
            else None
        )

    def cookie_for(self, token: Token) -> str:
        """A job's link has its own, and so ends no other session."""
        return f"{self.cookie}_{token.id}" if is_for_one_job(token) else self.cookie

    async def by_cookie(self, request: Request) -> Token | None:
        for name in sorted(name for name in request.cookies if name.startswith(self.cookie)):
            token = await self.by_pass(request.cookies[name], "session")
            if token and (
                not is_for_one_job(token) or token.id == JOB_PREFIX + await self._job_in(request)
            ):
                return token
        return None

    async def _job_in(self, request: Request) -> str:
        """The id of the one job that a request is about."""
        path, run = request.path_params, self._database.run
        if "incident_id" in path and path["incident_id"].isalnum():
            incident = await run(incidents.get, path["incident_id"])
            return incident.job_id if incident else ""
        if "dump_id" in path and path["dump_id"].isalnum():
            dump = await run(dumps.get, path["dump_id"])
            return dump.job_id if dump else ""
        return str(path.get("job_id", ""))

    def session_for(self, token: Token) -> str:
        return write_pass(self._secret, "session", token.id, int(time.time()) + SESSION_SECONDS)

    async def by_header(self, connection: HTTPConnection) -> Token | None:
        scheme, _, secret = connection.headers.get("authorization", "").partition(" ")
        return await self.by_secret(secret.strip()) if scheme.lower() == "bearer" else None


def refuse_other_sites(request: Request) -> None:
    """A browser sends its cookie even when another site, or another port, makes it ask."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin", "")
    own = {request.headers.get("host"), request.app.state.config.public_url.split("/")[2]}
    if site != "same-origin" and (site is not None or origin.partition("://")[2] not in own):
        raise HTTPException(403, "A change must come from this site's own pages, or with a token.")


async def _require(request: Request, *scopes: Scope) -> Token:
    gate: Gate = request.app.state.gate
    token = await gate.by_header(request)
    if not request.headers.get("authorization", "").lower().startswith("bearer"):
        token = await gate.by_cookie(request)
        if token and request.method not in ("GET", "HEAD"):
            refuse_other_sites(request)
    if token is None:
        raise HTTPException(
            401, "Send a token as `Authorization: Bearer ...`.", {"WWW-Authenticate": "Bearer"}
        )
    if token.scope not in scopes:
        raise HTTPException(403, f"This needs a token with the scope {scopes[0]}.")
    return token


_Documented = Annotated[object, Depends(HTTPBearer(auto_error=False))]


async def reader(request: Request, _: _Documented) -> Token:
    return await _require(request, "read", "admin")


async def admin(request: Request, _: _Documented) -> Token:
    return await _require(request, "admin")


async def anyone(request: Request, _: _Documented) -> Token:
    return await _require(request, "agent", "read", "admin")
