"""Flight Recorder entries, turned into the ops that the diagnosis reads."""

from __future__ import annotations

import math
import re
from typing import Any, Dict, Sequence

Entry = Dict[str, Any]

MAX_PENDING_OPS = 32
MAX_SIZES_CHARS = 80
_PEERS = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")


def is_finished(entry: Entry) -> bool:
    return bool(entry.get("retired")) or entry.get("state") == "completed"


def is_p2p(entry: Entry) -> bool:
    return bool(entry.get("is_p2p") or _PEERS.search(entry["profiling_name"]))


def _numbers(entry: Entry) -> tuple[int, int]:
    return entry.get("collective_seq_id") or entry.get("seq_id") or 0, entry.get("p2p_seq_id", 0)


def _without_batch_ends(entries: Sequence[Entry]) -> list[Entry]:
    """Members of a coalesced batch never retire: the entry that closes it speaks for them."""
    result: list[Entry] = []
    for entry in entries:
        members: list[Entry] = []
        if entry["profiling_name"].endswith("coalesced"):
            while (
                result and not is_finished(result[-1]) and _numbers(result[-1]) == _numbers(entry)
            ):
                members.insert(0, result.pop())
        transfers = [member for member in members if is_p2p(member)]
        shared = {"retired": is_finished(entry), "record_id": entry.get("record_id", 0)}
        result += [{**member, **shared} for member in transfers] or [entry]
    return result


def _op(entry: Entry, group: str, ranks: Sequence[int], now_ns: int) -> dict[str, Any]:
    name = entry["profiling_name"].rpartition(":")[2]
    sizes = entry.get("input_sizes") or []
    dtypes = entry.get("input_dtypes") or [""]
    age_ns = now_ns - entry.get("time_created_ns", now_ns)
    op = {
        "group": group,
        "seq": _numbers(entry)[0],
        "name": "barrier" if name == "all_reduce_barrier" else name.lstrip("_"),
        "sizes": f"{dtypes[0]}{', '.join(str(list(size)) for size in sizes)}"[:MAX_SIZES_CHARS],
        "elements": sum(math.prod(size) for size in sizes),
        "dtype": dtypes[0],
        "order": entry.get("record_id", 0),
        "started": entry.get("state") == "started",
        "age_seconds": 0 if is_finished(entry) else max(0.0, age_ns / 1e9),
        "frames": [
            (frame["filename"], frame["line"], frame["name"]) for frame in entry.get("frames", ())
        ],
    }
    if is_p2p(entry):
        peers = _PEERS.search(name)
        op.update(name=name.split()[0], seq=0, p2p=True)
        if peers and int(peers[2]) < len(ranks):
            op["peer"] = ranks[int(peers[2])]
    return op


def ops_of(
    entries: Sequence[Entry], group: str, ranks: Sequence[int], now_ns: int, keep_finished: int
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """One group's oldest unfinished ops and its latest finished collectives, both in order."""
    entries = _without_batch_ends(entries)
    pending = [entry for entry in entries if not is_finished(entry)][:MAX_PENDING_OPS]
    finished = [entry for entry in entries if is_finished(entry) and not is_p2p(entry)]
    return (
        [_op(entry, group, ranks, now_ns) for entry in pending],
        [_op(entry, group, ranks, now_ns) for entry in finished[-keep_finished:]],
    )
