"""Reads one rank's Flight Recorder dump, of any schema, and keeps only what a diagnosis needs."""

import functools
import io
import pickle
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NoReturn

import msgspec
from msgspec import Struct

from rankwatch.postmortem.sources import UnreadableError, read_whole
from rankwatch.probe.entries import Entry, is_p2p, ops_of
from rankwatch.probe.groups import DEFAULT_TIMEOUT_SECONDS, runs_of
from rankwatch.probe.recorder import HISTORY_OPS
from rankwatch.wire.observations import MAX_RANKS, Op, RankNumber, Runs

_RANK = re.compile(r"(\d+)\D*$")


class GroupTrace(Struct):
    name: str
    description: str = ""
    backend: str = "nccl"
    runs: Runs = ()
    """Empty where the dump does not say."""
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS
    pending: tuple[Op, ...] = ()
    """A transfer's peer is still numbered within the group."""
    finished: tuple[Op, ...] = ()
    has_transfers: bool = False
    completed: int = 0
    """From `pg_status`, which is all that a dump of unfinished entries says of finished ones."""


class Trace(Struct):
    rank: int
    groups: list[GroupTrace]


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise UnreadableError(
            f"it names {module[:40]}.{name[:40]}, and a dump holds only plain data"
        )


def read_trace(path: Path, source: io.BufferedReader, is_pickle: bool) -> Trace:
    number = _RANK.search(path.name.removesuffix(".gz"))
    if number is None or int(number[1]) >= MAX_RANKS:
        raise UnreadableError("a dump does not say its rank, so its name must end in that number")
    data = read_whole(source)
    try:
        dump = _PlainData(io.BytesIO(data)).load() if is_pickle else msgspec.json.decode(data)
        trace = Trace(
            int(number[1]), _groups({"entries": dump} if isinstance(dump, list) else dump)
        )
        return msgspec.convert(msgspec.to_builtins(trace), Trace)
    except UnreadableError:
        raise
    except Exception as error:  # Unpickling, and walking the result, can raise nearly anything.
        raise UnreadableError(
            f"it is damaged, or not a Flight Recorder dump ({type(error).__name__}: "
            f"{str(error)[:100]})"
        ) from None


@functools.lru_cache(maxsize=4096)
def _runs(ranks: str) -> Runs:
    """Each dump repeats the same long lists."""
    return tuple(runs_of(msgspec.json.decode(ranks or "[]", type=list[RankNumber])))


def _name_of(entry: Entry) -> str:
    return str(entry["process_group"][0] if "process_group" in entry else entry["pg_id"])


def _groups(dump: dict[str, Any]) -> list[GroupTrace]:
    if "entries" not in dump and "pg_config" not in dump:
        raise KeyError("entries")
    groups = {}
    for name, each in (dump.get("pg_config") or {}).items():
        if name != "":
            ranks = each.get("ranks", "")
            runs = _runs(ranks if isinstance(ranks, str) else str(list(ranks)))
            groups[str(name)] = GroupTrace(str(name), each.get("desc", ""), runs=runs)
    by_id: dict[Any, list[Entry]] = defaultdict(list)
    for entry in dump.get("entries") or ():
        by_id[entry["pg_id"]].append(entry)
    names = {str(key): _name_of(entries[-1]) for key, entries in by_id.items()}
    for key, entries in sorted(by_id.items()):
        last = entries[-1]
        group = groups.setdefault(names[str(key)], GroupTrace(names[str(key)]))
        group.description = group.description or last.get("process_group", ("", ""))[1]
        group.backend = last["profiling_name"].partition(":")[0]
        group.timeout_seconds = last.get("timeout_ms", 1000 * DEFAULT_TIMEOUT_SECONDS) / 1000
        pending, finished = ops_of(
            entries, group.name, range(MAX_RANKS), 0, HISTORY_OPS if "frames" in last else 4
        )
        group.pending, group.finished = (
            msgspec.convert(ops, tuple[Op, ...]) for ops in (pending, finished)
        )
        group.has_transfers = any(map(is_p2p, entries[-200:]))
    _read_status(dump.get("pg_status") or {}, groups, names)
    return list(groups.values())


def _read_status(
    status: dict[Any, Any], groups: dict[str, GroupTrace], names: dict[str, str]
) -> None:
    """Its keys are the rank's own ids. Both they and numbered names follow the order of making."""
    ids = sorted(map(str, status), key=int)
    numbered = sorted((name for name in groups if name.isdecimal()), key=int)
    guessed = dict(zip(ids, numbered, strict=False))
    if len(ids) == len(numbered) == len(groups) and names.items() <= guessed.items():
        names = guessed
    for key, each in status.items():
        if str(key) in names:
            groups[names[str(key)]].completed = max(
                0, int(each.get("last_completed_collective", 0))
            )
