"""What the routes share: checked parameters, and a quick way to answer in JSON."""

from typing import Annotated, Any

import msgspec
from fastapi import Depends, Path, Query, Response

from rankwatch.wire.observations import MAX_RANKS

DEFAULT_PAGE, MAX_PAGE = 100, 1000
_ID = r"^[0-9a-z]{1,40}$"

Id = Annotated[str, Path(pattern=_ID)]
Cursor = Annotated[str | None, Query(pattern=_ID, description="`next_cursor` of the page before")]
Offset = Annotated[
    int,
    Query(ge=0, le=2 * MAX_RANKS, alias="cursor", description="`next_cursor` of the page before"),
]
Words = Annotated[str | None, Query(max_length=200, pattern=r"^[^\x00]*$")]
RankInPath = Annotated[int, Path(ge=0, lt=MAX_RANKS)]


async def _limit(
    limit: Annotated[int, Query(ge=1, description=f"at most {MAX_PAGE} are given")] = DEFAULT_PAGE,
) -> int:
    return min(limit, MAX_PAGE)


Limit = Annotated[int, Depends(_limit)]


def answer(record: object, status: int = 200, **headers: str) -> Any:
    """Routes name their record as the return type, for the schema; msgspec does the encoding."""
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return Response(msgspec.json.encode(record), status, named, "application/json")
