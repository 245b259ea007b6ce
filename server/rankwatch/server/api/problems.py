"""Errors as RFC 9457 problem details."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import Response
from fastapi.exceptions import RequestValidationError
from pydantic import TypeAdapter

MEDIA_TYPE = "application/problem+json"


@dataclass
class Problem:
    type: str
    title: str
    status: int
    detail: str
    errors: list[dict[str, str]] = field(default_factory=list)


def problem(
    status: int,
    detail: str,
    headers: Mapping[str, str] | None = None,
    errors: list[dict[str, str]] | None = None,
) -> Response:
    body = Problem("about:blank", HTTPStatus(status).phrase, status, detail, errors or [])
    return Response(msgspec.json.encode(body), status, headers, MEDIA_TYPE)


def faults_in(error: RequestValidationError) -> list[dict[str, str]]:
    """Without the values themselves, which FastAPI would echo."""
    return [
        {"detail": each["msg"], "parameter": str(each["loc"][1])} for each in error.errors()[:20]
    ]


_CONTENT = {MEDIA_TYPE: {"schema": TypeAdapter(Problem).json_schema()}}
RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "The request is refused; `detail` says why", "content": _CONTENT},
    "503": {"description": "The database is away", "content": _CONTENT},
}
