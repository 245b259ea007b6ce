"""Who printed a line, by the prefixes that torch and the launchers stack in front of it."""

import re
from typing import NamedTuple

from rankwatch.wire.observations import MAX_RANKS

_GLOBAL_RANK = re.compile(r"(\[\w+\d+\]:)?\[rank(\d{1,7})\[?\]:")
_MPI_RANK = re.compile(r"\[\d+,(\d{1,7})\]<std(?:err|out)>:")
_TASK = re.compile(r"^\s*(\d{1,7}): ")
_LOCAL_RANK = re.compile(r"\[default(\d+)\]:")
_HOST = re.compile(
    r"^([A-Za-z][\w.-]*): \[rank|ip=([\d.]+)\)|\[pod/([\w.-]+)/|(?:^"
    r"|\s)([A-Za-z][\w.-]*):\d+:\d+ \[\d+\]"
)


class Speaker(NamedTuple):
    rank: int | None
    task: int | None
    """srun's task. That is the rank only where srun starts no launcher."""
    local: str
    host: str


def _last(pattern: re.Pattern[str], text: str) -> int | None:
    found = [int(match[pattern.groups]) for match in pattern.finditer(text)]
    return found[-1] if found and found[-1] < MAX_RANKS else None


def speaker_of(prefix: str) -> Speaker:
    """The last tag counts: lines are spliced together, and start after progress bars."""
    rank = _last(_GLOBAL_RANK, prefix)
    host, local = _HOST.search(prefix), _LOCAL_RANK.search(prefix)
    return Speaker(
        _last(_MPI_RANK, prefix) if rank is None else rank,
        _last(_TASK, prefix),
        local[1] if local else "",
        next(filter(None, host.groups())) if host else "",
    )
