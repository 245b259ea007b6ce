"""The lines of a job's output that bear on a verdict."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from rankwatch.diagnosis.known_messages import Known, recognise
from rankwatch.diagnosis.situation import Situation
from rankwatch.diagnosis.snapshot import Node, Rank
from rankwatch.diagnosis.wording import names_text, shorten
from rankwatch.wire.observations import Line

SHORTLY_BEFORE_SECONDS = 15.0
MAX_QUOTES = 3
MAX_QUOTE_CHARS = 200
MAX_NODES = 64
_NUMBERS = re.compile(r"\d+")
_FRAME = re.compile(r'File "[^"]+", line \d+, in ')
_EXCEPTION = re.compile(r"(^|: )[\w.]+(Error|Exception): ")
_RANK_TAG = re.compile(r"\[rank ?(\d+)\]", re.I)
# torch puts `[rank1]: ` before a traceback's lines, and `[rank1]:[` before those of its C++.
_RAISED = re.compile(r"\[rank\d+\]: |[\w.]*(Runtime|Dist\w+)Error: ")
# The launcher's own chatter, and tracebacks, which the verdict has from the probe.
_NOISE = re.compile(
    r"torch/distributed/(run|elastic|launch)|torch\.distributed\.elastic"
    r"|^(\[rank\d+\]:)?\s*(File \"|Traceback|[\W_]*$)"
    r"|hostname of the client socket cannot|Setting OMP_NUM_THREADS|^\[Gloo\] Rank \d+ is connected"
    r"|^(time|host|rank|exitcode|error_file|traceback) +: |^(Root Cause|Failures:|\[\d+\]:$)"
    r"| FAILED$"
)


def distinct(nodes: Iterable[Node]) -> list[Node]:
    return list({id(node): node for node in nodes}.values())


def known_on(nodes: Iterable[Node], *roles: str) -> Iterator[tuple[Node, Line, Known]]:
    for node in nodes:
        for line in node.output:
            if (known := recognise(line.text)) and known.role in roles:
                yield node, line, known


def reason_for_abort(node: Node) -> Known | None:
    """Native code gives its reason and aborts. A traceback is of a neighbour, which raised."""
    lines = known_on([node], "cause", "mismatch", "peer_gone", "timeout")
    said = [
        known for _, line, known in lines if known.role == "cause" or not _RAISED.match(line.text)
    ]
    return next((known for known in said if known.role == "cause"), next(iter(said), None))


def explanations(nodes: Sequence[Node]) -> list[tuple[str, Known, float]]:
    """A line of evidence for each known cause that these nodes logged, and when it last was."""
    found: dict[Known, list[tuple[str, str, float]]] = {}
    for node, line, known in known_on(nodes, "cause", "mismatch"):
        found.setdefault(known, []).append(
            (node.name, f"printed: {line.text}", node.output_at - line.age_seconds)
        )
    for node in nodes:
        for line in node.hardware.kernel:
            # On a shared node, the kernel also logs the deaths of other jobs' processes.
            if (line.pid or "Killed process" not in line.text) and (cause := recognise(line.text)):
                found.setdefault(cause, []).append(
                    (
                        node.name,
                        f"has in its kernel log: {line.text}",
                        node.hardware_at - line.age_seconds,
                    )
                )
    return [
        (
            f"{names_text(name for name, _, _ in hits) or 'the job'} "
            f"{shorten(hits[0][1], MAX_QUOTE_CHARS)} ({known.meaning})",
            known,
            max(at for _, _, at in hits),
        )
        for known, hits in list(found.items())[:MAX_QUOTES]
    ]


def last_words(situation: Situation, culprits: list[Rank], at: float) -> list[str]:
    """What the first culprit printed around `at`, and the ranks that are not to blame did not."""
    rank, node = culprits[0], culprits[0].node
    if len(culprits) == len(situation.ranks) > 1 and not rank.ending:
        return []
    guilty = {id(culprit.node) for culprit in culprits}
    others = [other for other in situation.snapshot.nodes if id(other) not in guilty][:MAX_NODES]
    common = {_NUMBERS.sub("#", line.text) for other in others for line in other.output}
    beside = [r for r in situation.ranks.values() if r.node is node]
    pids = {culprit.process.pid for culprit in culprits if culprit.node is node}
    numbers = {culprit.number for culprit in culprits}
    until = at + 0.1 if rank.ending else situation.now
    quotes: list[str] = []
    for before, line in pairwise((Line("", 0), *node.output)):
        printed_at = node.output_at - line.age_seconds
        is_source = _FRAME.search(before.text) and not _EXCEPTION.search(line.text)
        if is_source or not at - SHORTLY_BEFORE_SECONDS <= printed_at <= until:
            continue
        tag = _RANK_TAG.search(line.text)
        own = int(tag[1]) in numbers if tag else line.pid in pids
        if _NOISE.search(line.text) or recognise(line.text) or (not own and (tag or line.pid)):
            continue
        if (
            rank.ending
            and rank.ending.error
            and (tag or line.text in rank.ending.error)
            and printed_at > at - 0.2
        ):
            continue
        shared = _NUMBERS.sub("#", line.text) in common
        shared |= len(pids) < len(beside) and line.count > len(pids) and not own
        if not shared or (own and rank.ending):
            who = f"rank {rank.number}" if own and len(pids) == 1 else node.name
            quotes.append(f"{who} printed: {shorten(line.text, MAX_QUOTE_CHARS)}")
    return quotes[-MAX_QUOTES:]
