"""Reads the files of one job, and has the diagnosis judge them."""

import gc
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import msgspec

from rankwatch.diagnosis.diagnose import diagnose
from rankwatch.postmortem import sources
from rankwatch.postmortem.dump_files import Trace, read_trace
from rankwatch.postmortem.log_facts import LogFacts, read_log
from rankwatch.postmortem.log_story import add_log
from rankwatch.postmortem.sketch import NOW, Sketch
from rankwatch.postmortem.sources import UnreadableError
from rankwatch.postmortem.traces import add_traces
from rankwatch.server.findings import incident_of
from rankwatch.server.records import Incident, SavedIncident

PARALLEL_FROM_DUMPS = 64
MAX_WORKERS = 16
_DAMAGE = (OSError, EOFError, zlib.error, UnreadableError, msgspec.DecodeError, UnicodeDecodeError)


class InputError(Exception):
    pass


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _trace_or_reason(path: Path) -> Trace | str:
    try:
        with sources.open_source(path) as source:
            return read_trace(path, source, sources.kind_of(source) == "pickle")
    except _DAMAGE as error:
        return _reason(error)


def _read_dumps(paths: list[Path]) -> Iterator[Trace | str]:
    if len(paths) < PARALLEL_FROM_DUMPS:
        yield from map(_trace_or_reason, paths)
        return
    with ProcessPoolExecutor(min(len(os.sched_getaffinity(0)), MAX_WORKERS)) as pool:
        yield from pool.map(_trace_or_reason, paths, chunksize=8)


def explain(paths: Sequence[Path], warn: Callable[[str], None]) -> Incident | None:
    gc.disable()  # Dumps are millions of small objects and no cycles.
    facts, dumps, saved, logs = LogFacts(), [], [], 0
    for path in dict.fromkeys(sources.files_in(paths)):
        try:
            with sources.open_source(path) as source:
                kind = sources.kind_of(source)
                if kind == "incident":
                    saved.append(
                        msgspec.json.decode(sources.read_whole(source), type=SavedIncident)
                    )
                elif kind == "log":
                    logs += 1
                    read_log(facts, source)
                elif path.is_file():
                    dumps.append(path)
                else:
                    raise UnreadableError("a dump must be a file, whose name ends in its rank")
        except _DAMAGE as error:
            warn(f"skipped {'the rest of ' * isinstance(error, EOFError)}{path}: {_reason(error)}")
    traces: dict[int, Trace] = {}
    for path, trace in zip(dumps, _read_dumps(dumps), strict=True):
        if isinstance(trace, str):
            warn(f"skipped {path}: {trace}")
        elif traces.setdefault(trace.rank, trace) is not trace:
            raise InputError(
                f"{path} is a second dump of rank {trace.rank}; give the files of one hang"
            )
    if saved:
        return saved[0].incident
    if not traces and not logs:
        raise InputError("found no log, dump or saved incident to read")
    sketch = Sketch()
    add_log(sketch, facts)
    if traces:
        sketch.startups = {}
        add_traces(sketch, list(traces.values()))
    seen = sketch.snapshot()
    verdict = diagnose(seen, NOW).verdict
    if verdict is None:
        return None
    incident = incident_of(verdict, seen, "the job")
    incident.began_at = None
    return incident
