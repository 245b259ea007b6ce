"""Logging a browser in, by a link or with a token."""

import re
from typing import Annotated
from urllib.parse import parse_qsl, urlencode

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import RedirectResponse

from rankwatch.server.access import Gate, is_for_one_job, refuse_other_sites
from rankwatch.server.pages.rendering import HEADERS, render
from rankwatch.server.records import Token
from rankwatch.wire.passes import LINK_SECONDS, SESSION_SECONDS

router = APIRouter()
MAX_FORM_BYTES = 8192


def go_to(request: Request, path: str, **query: str) -> RedirectResponse:
    """Only ever to a page of this site."""
    safe = path if re.fullmatch(r"(/[\w-]+)+", path, re.A) else "/"
    return RedirectResponse(
        request.app.state.config.path_prefix + safe + (f"?{urlencode(query)}" if query else ""),
        303,
        HEADERS,
    )


def _admit(request: Request, token: Token | None, path: str, complaint: str) -> Response:
    if token is None or token.scope == "agent":
        return render(
            request, "login.html", 401 if complaint else 200, next=path, complaint=complaint
        )
    gate: Gate = request.app.state.gate
    config, response = request.app.state.config, go_to(request, path)
    response.set_cookie(
        gate.cookie_for(token),
        gate.session_for(token),
        max_age=LINK_SECONDS if is_for_one_job(token) else SESSION_SECONDS,
        path=config.path_prefix or "/",
        secure=config.public_url.startswith("https"),
        httponly=True,
        samesite="lax",
    )
    return response


@router.get("/login")
async def by_link(
    request: Request, code: str = "", path: Annotated[str, Query(alias="next")] = "/"
) -> Response:
    token = await request.app.state.gate.by_pass(code, "login")
    return _admit(request, token, path, code and "This link has expired, or is for another server.")


@router.post("/login")
async def by_token(request: Request) -> Response:
    """This is the only request with a body, and anybody may make it."""
    length = request.headers.get("content-length", "")
    if not length.isdecimal() or int(length[:12]) > MAX_FORM_BYTES:
        raise HTTPException(413, f"A login takes at most {MAX_FORM_BYTES} bytes.")
    refuse_other_sites(request)
    form = dict(parse_qsl((await request.body()).decode(errors="replace")))
    known = await request.app.state.gate.by_secret(form.get("token", "").strip())
    return _admit(
        request, known, form.get("next", "/"), "That is not a read or admin token of this server."
    )


@router.post("/logout")
async def log_out(request: Request) -> Response:
    refuse_other_sites(request)
    response = go_to(request, "/login")
    response.delete_cookie(
        request.app.state.gate.cookie, request.app.state.config.path_prefix or "/"
    )
    return response
