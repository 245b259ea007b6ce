"""The template engine, and the headers that every page has."""

import functools
import hashlib
from datetime import datetime
from http import HTTPStatus
from importlib import resources
from typing import Any

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from rankwatch.diagnosis import places, wording
from rankwatch.server.records import utc_now

HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}
_SUSPECTS = {
    "code": "Code",
    "hardware": "Hardware",
    "environment": "Environment",
    "unknown": "Code or hardware",
}


def _since(moment: datetime, until: datetime | None = None) -> str:
    return wording.duration(((until or utc_now()) - moment).total_seconds())


def _assets_version() -> str:
    files = sorted(
        resources.files("rankwatch.web").joinpath("static").iterdir(), key=lambda file: file.name
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


@functools.cache
def _templates(root: str) -> Environment:
    """Macros get `root` as a global. Imported with a page's context, they would keep that alive."""
    templates = Environment(
        loader=PackageLoader("rankwatch.web"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.globals.update(root=root, assets=_assets_version())
    templates.filters.update(
        since=_since,
        duration=wording.duration,
        rank_list=wording.rank_list,
        ranks=wording.ranks_text,
        byte_rate=wording.byte_rate,
        short_file=places.short_file,
        suspect=_SUSPECTS.get,
        number="{:,}".format,
        percent="{:.0%}".format,
    )
    return templates


def render(request: Request, template: str, status: int = 200, **context: Any) -> HTMLResponse:
    """htmx's polls get only the part of a page that changes."""
    root, query = request.app.state.config.path_prefix, request.url.query
    context = {"problems": (), "polling": False, "section": "", "viewer": None, **context}
    html = (
        _templates(root)
        .get_template(template)
        .render(
            layout="fragment.html" if "hx-request" in request.headers else "layout.html",
            here=request.url.path + (query and f"?{query}"),
            **context,
        )
    )
    return HTMLResponse(html, status, HEADERS)


def error_page(request: Request, status: int, detail: str) -> HTMLResponse:
    if status == HTTPStatus.UNAUTHORIZED:
        return render(
            request,
            "login.html",
            status,
            next=request.url.path if request.method == "GET" else "/",
            complaint="",
        )
    return render(request, "error.html", status, title=HTTPStatus(status).phrase, detail=detail)
