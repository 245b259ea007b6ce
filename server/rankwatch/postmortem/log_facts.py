"""What the messages of torch, NCCL, the launchers and Slurm say. Each has a cue and a pattern."""

import io
import re
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from rankwatch.diagnosis import known_messages
from rankwatch.postmortem.prefixes import Speaker, speaker_of
from rankwatch.postmortem.scanning import Hit, Scanner
from rankwatch.probe.frames import cut
from rankwatch.wire.observations import MAX_RANKS, Frame, Stack

MAX_FACTS = 200_000
MAX_KNOWN_LINES = 200
MAX_TRACEBACKS_EACH = 4
_N = r"(\d{1,7})"
_GROUP_TAG = re.compile(rf"\[(?:PG (?:ID \d+ PG GUID )?(\w+) ?(?:\((\w*)\))? )?Rank {_N}\]")
_FRAME = re.compile(r'File "([^"]*)", line (\d{1,9}), in (\S+)')
_EXCEPTION = re.compile(
    r"(?:^|[\]:> ])(?:[a-z_]\w*\.)*([A-Z]\w*(?:Error|Exception|Interrupt|Iteration|Timeout"
    r"|Exit|NotFound|Failed|Empty)|Exception)(: .*)?$"
)
_TASK_LABEL = re.compile(r"^ *\d+: ")
_RECORDED_FRAME = re.compile(r"#\d+ (\S+) from (.*):(\d{1,9})")
_LAUNCHERS_OWN = {
    "ChildFailedError",
    "SignalException",
    "ProcessRaisedException",
    "ProcessExitedException",
    "CalledProcessError",
}
_SRUN_SIGNALS = {
    "Killed": 9,
    "Out Of Memory": 9,
    "Terminated": 15,
    "Aborted": 6,
    "Segmentation fault": 11,
    "Bus error": 7,
}


class Tag(NamedTuple):
    """`[PG 5 Rank 0]`. The rank in it is the rank within that group."""

    group: str | None
    local: int | None


class Timeout(NamedTuple):
    speaker: Speaker
    tag: Tag
    seq: int
    op: str
    elements: int | None
    offset: int


class Raise(NamedTuple):
    error: str
    frames: Stack
    offset: int


class Exit(NamedTuple):
    rank: int
    host: str
    code: int
    first: bool
    by_srun: bool
    offset: int


@dataclass
class LogFacts:
    timeouts: dict[tuple[Speaker, int | None, int], Timeout] = field(default_factory=dict)
    groups: dict[tuple[Speaker, int], str] = field(default_factory=dict)
    """The group of a rank's op, by its number, from the lines that follow a timeout."""
    sites: dict[Speaker, Stack] = field(default_factory=dict)
    counters: dict[tuple[Speaker, int | None], tuple[int, int]] = field(default_factory=dict)
    """Last enqueued and completed in the default group, as a rank logs them on a dump signal."""
    absent: set[int] = field(default_factory=set)
    """Ranks that torch itself names as not having come."""
    raises: dict[Speaker, list[Raise]] = field(default_factory=dict)
    exits: dict[tuple[int, bool], Exit] = field(default_factory=dict)
    known: dict[tuple[known_messages.Known, str], tuple[Speaker, str]] = field(default_factory=dict)
    unresolved: dict[str, tuple[str, str, int]] = field(default_factory=dict)
    unreached: dict[str, str] = field(default_factory=dict)
    failed_nodes: set[str] = field(default_factory=set)
    incomplete: str = ""
    stopped_at: int | None = None
    world_size: int = 0
    size: int = 0


Reader = Callable[[LogFacts, Hit, re.Match[str]], None]
_READERS: dict[str, tuple[re.Pattern[str], Reader]] = {}


def _reads(cue: str, pattern: str) -> Callable[[Reader], Reader]:
    """The pattern is matched from the cue on."""

    def register(reader: Reader) -> Reader:
        _READERS[cue] = re.compile(re.escape(cue) + pattern), reader
        return reader

    return register


def _tag(prefix: str) -> Tag:
    tags = _GROUP_TAG.findall(prefix)
    named = next(((name, about) for name, about, _ in reversed(tags) if name), None)
    group = named and ("0" if named[1] == "default_pg" else named[0])
    return Tag(group or None, int(tags[-1][2]) if tags and int(tags[-1][2]) < MAX_RANKS else None)


@_reads(
    "WorkNCCL(",
    r"(?:SeqNum=(\d{1,18}), )?OpType=(\w+)(?:, NumelIn=(\d{1,18}), "
    r"NumelOut=\d+)?.{0,80}?Timeout\(ms\)=(\d{1,12})\)\s+(?:ran for|timed out)",
)
def _timeout(facts: LogFacts, hit: Hit, found: re.Match[str]) -> None:
    """One timeout is printed up to three times, and only some of them name the group."""
    speaker, tag, seq = speaker_of(hit.before), _tag(hit.before), int(found[1] or 0)
    timeout = Timeout(
        speaker,
        tag,
        seq,
        found[2],
        int(found[3]) if found[3] else None,
        hit.offset,
    )
    facts.timeouts.setdefault((speaker, tag.local, seq), timeout)
    if tag.group:
        facts.groups[speaker, seq] = tag.group


@_reads("Timeout at NCCL work: ", r"(\d{1,18})")
@_reads("detected by watchdog at work", r"(?: sequence id)?: (\d{1,18})")
def _follow_up(facts: LogFacts, hit: Hit, found: re.Match[str]) -> None:
    if group := _tag(hit.before).group:
        facts.groups[speaker_of(hit.before), int(found[1])] = group


@_reads("Last enqueued NCCL work: ", r"(-?\d{1,20}), last completed NCCL work: (-?\d{1,20})")
def _dump_signal(facts: LogFacts, hit: Hit, found: re.Match[str]) -> None:
    facts.counters[speaker_of(hit.before), _tag(hit.before).local] = int(found[1]), int(found[2])


@_reads("Stack trace of the failed collective:", "")
def _recorded_stack(facts: LogFacts, hit: Hit, _: re.Match[str]) -> None:
    frames = []
    for line in islice(hit.sequel(), 64):
        if not (frame := _RECORDED_FRAME.search(line)):
            break
        frames.append(Frame(frame[2], int(frame[3]), frame[1]))
    facts.sites[speaker_of(hit.before)] = tuple(frames)


def _ranks(text: str) -> Iterator[int]:
    for first, last in re.findall(rf"{_N}(?:-{_N})?", text):
        yield from range(int(first), min(int(last or first) + 1, MAX_RANKS, int(first) + 4096))


@_reads("] finished collective #", r"\d+, but didn't join")
def _desync_report(facts: LogFacts, hit: Hit, _: re.Match[str]) -> None:
    facts.absent.update(_ranks(hit.before.rpartition("[")[2]))


@_reads(" failed to pass monitoredBarrier", "")
def _monitored_barrier(facts: LogFacts, hit: Hit, _: re.Match[str]) -> None:
    if named := re.search(r"Ranks? ([\d, ]+)$", hit.before):
        facts.absent.update(_ranks(named[1]))


@_reads(
    "ncclUniqueId from [0] via c10d",
    r".{0,200}?got error: (?:Socket Timeout|wait timeout|Timeout waiting).*?(?:default_pg/0/|$)",
)
def _communicator(facts: LogFacts, hit: Hit, found: re.Match[str]) -> None:
    """The first rank of the group never came to its first collective."""
    if found[0].endswith("default_pg/0/"):
        facts.absent.add(0)


@_reads("Traceback (most recent call last)", "")
def _traceback(facts: LogFacts, hit: Hit, _: re.Match[str]) -> None:
    """Ranks' tracebacks interleave, so only the lines with the same prefixes belong to this one."""
    speaker, frames = speaker_of(hit.before), []
    lead = hit.text[max(0, hit.start - 200) : hit.start].decode(errors="ignore")
    spawned = re.search(rf"-- Process {_N} terminated with the following error:\s*$", lead)
    raises = facts.raises.setdefault(
        speaker._replace(rank=int(spawned[1])) if spawned else speaker, []
    )
    if len(raises) >= MAX_TRACEBACKS_EACH and hit.offset - raises[-1].offset < 4096:
        return
    for line in hit.sequel():
        frame = _FRAME.search(line) if 'File "' in line else None
        raised = None if frame else _EXCEPTION.search(line)
        found = frame or raised
        if not found or speaker_of(line[: found.start(1)]) != speaker:
            continue
        if frame:
            frames.append(Frame(frame[1], int(frame[2]), frame[3]))
        elif raised and frames and "    " not in _TASK_LABEL.sub("", line[: raised.start(1)]):
            if raised[1] not in _LAUNCHERS_OWN:
                raises[MAX_TRACEBACKS_EACH - 1 :] = [
                    Raise(
                        raised[1] + (raised[2] or "").rstrip()[:600],
                        tuple(cut(frames[::-1])),
                        hit.offset,
                    )
                ]
            return


def _exited(facts: LogFacts, exit: Exit) -> None:
    earlier = facts.exits.get((exit.rank, exit.by_srun))
    if exit.rank < MAX_RANKS and not (earlier and earlier.host):
        facts.exits[exit.rank, exit.by_srun] = exit


@_reads("  exitcode  : ", r"(-?\d{1,4})")
def _torchrun_table(facts: LogFacts, hit: Hit, found: re.Match[str]) -> None:
    lead = hit.text[max(0, hit.start - 1200) : hit.start].decode(errors="ignore")
    entry = lead[max(0, lead.rfind("  time  ")) :]
    host, rank = re.search(r"host +: (\S+)", entry), re.search(rf"rank +: {_N}", entry)
    if rank:
        first = lead.rfind("Root Cause") > lead.rfind("Failures:")
        _exited(
            facts,
            Exit(int(rank[1]), host[1] if host else "", int(found[1]), first, False, hit.offset),
        )


@_reads(
    "srun: error: ",
    r"([\w.-]+): tasks? ([\d,-]+): (?:Exited with exit code (\d{1,3})|([A-Z][A-Za-z ]+))",
)
def _srun(facts: LogFacts, hit: Hit, found: re.Match[str]) -> None:
    number = next(
        (n for words, n in _SRUN_SIGNALS.items() if (found[4] or "").startswith(words)), 0
    )
    for task in _ranks(found[2]) if found[3] or number else ():
        _exited(
            facts,
            Exit(
                task,
                found[1],
                int(found[3]) if found[3] else -number,
                not facts.exits,
                True,
                hit.offset,
            ),
        )


@_reads(
    "noticed that process rank ", rf"{_N} with PID \d+ on node (\S+) exited on signal (\d{{1,2}})"
)
def _mpirun(facts: LogFacts, hit: Hit, found: re.Match[str]) -> None:
    _exited(facts, Exit(int(found[1]), found[2], -int(found[3]), True, False, hit.offset))


@_reads(
    "ProcessExitedException: process ",
    rf"{_N} terminated with (?:signal (\w+)|exit code (\d{{1,3}}))",
)
def _spawn(facts: LogFacts, hit: Hit, found: re.Match[str]) -> None:
    code = int(found[3]) if found[3] else -signal.Signals.__members__.get(found[2], signal.SIGKILL)
    _exited(facts, Exit(int(found[1]), "", code, True, False, hit.offset))


@_reads(" CANCELLED AT ", "")
@_reads(" death signal, shutting down", "")
def _stopped(facts: LogFacts, hit: Hit, _: re.Match[str]) -> None:
    if facts.stopped_at is None and "NODE FAILURE" not in hit.rest:
        facts.stopped_at = hit.offset


@_reads("Node failure on ", r"([\w.-]+)")
def _node_failure(facts: LogFacts, hit: Hit, found: re.Match[str]) -> None:
    facts.failed_nodes.add(found[1])


@_reads(
    "network addresses of (", r"([^,\s]+), (\d+)\) cannot be retrieved \(gai error: -?\d+ - ([^)]*)"
)
def _unresolved(facts: LogFacts, hit: Hit, found: re.Match[str]) -> None:
    facts.unresolved[speaker_of(hit.before).host] = f"{found[1]}:{found[2]}", found[3], hit.offset


@_reads("while trying to connect to (", r"([^,\s]+), (\d+)\)")
def _unreached(facts: LogFacts, hit: Hit, found: re.Match[str]) -> None:
    facts.unreached[speaker_of(hit.before).host] = f"{found[1]}:{found[2]}"


@_reads("waiting for clients. ", r"(\d+)/(\d+) clients joined")
@_reads(
    "in store based barrier on rank",
    r".{0,120}?world_size=(?P<size>\d+), (?:worker_count|num_workers_joined)=(?P<joined>\d+)",
)
@_reads("RendezvousTimeoutError", r"\s*$")
def _incomplete(facts: LogFacts, hit: Hit, found: re.Match[str]) -> None:
    counts = found.group("joined", "size") if found.groupdict() else found.groups()
    facts.incomplete = (
        f"{counts[0]} of {counts[1]} had joined"
        if counts
        else facts.incomplete or "the rendezvous timed out"
    )


@_reads(" nranks ", _N)
def _world(facts: LogFacts, hit: Hit, found: re.Match[str]) -> None:
    facts.world_size = max(facts.world_size, min(int(found[1]), MAX_RANKS))


def _known(facts: LogFacts, hit: Hit) -> None:
    if len(facts.known) < MAX_KNOWN_LINES:
        lead = re.split(r"\[rank\d+\]: ?|^ *\d+: |\d[/\d]*\]? \d+: |\] |\. ", hit.before[-80:])[-1]
        text = (lead + hit.rest)[:400].strip()
        known, speaker = known_messages.recognise(text), speaker_of(hit.before)
        if known and known.role in ("cause", "mismatch"):
            facts.known.setdefault((known, speaker.host or str(speaker.rank)), (speaker, text))


def read_log(facts: LogFacts, source: io.BufferedReader) -> None:
    scanner, base = Scanner([*known_messages.CUES, *_READERS]), facts.size
    try:
        for hit in scanner.hits(source):
            if hit.cue not in _READERS:
                _known(facts, hit)
                continue
            pattern, reader = _READERS[hit.cue]
            room = (
                len(facts.timeouts) + len(facts.counters) + len(facts.raises) + len(facts.groups)
                < MAX_FACTS
            )
            if room and (found := pattern.match(hit.rest)):
                reader(facts, hit._replace(offset=base + hit.offset), found)
    finally:
        facts.size += scanner.size
