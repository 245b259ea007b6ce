"""Builds a verdict from a rule's finding, adding the evidence that every verdict has."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from rankwatch.diagnosis import machines, places, quotes
from rankwatch.diagnosis.graph import Meeting
from rankwatch.diagnosis.situation import Situation
from rankwatch.diagnosis.snapshot import Node, Rank
from rankwatch.diagnosis.stance import TEARDOWN_OP
from rankwatch.diagnosis.verdict import Kind, Link, Suspect, Verdict
from rankwatch.diagnosis.wording import (
    agree,
    duration,
    names_text,
    printable,
    ranks_text,
    shorten,
)
from rankwatch.wire.observations import Op

MAX_TEXT_CHARS = 3900
MAX_SUMMARY_CHARS = 300
MAX_LINE_CHARS = 600
MAX_CLASSES = 4
MAX_LINKS = 5
RELEVANT_SECONDS = 120.0
UNSEEN = {
    "agents": "no agent reports",
    "stacks": "this machine does not have",
    "files": "the files say nothing of",
}
_POINTS_AT = {
    "code": "This points at code.",
    "hardware": "This points at hardware.",
    "environment": "This points at the environment rather than code or hardware.",
    "unknown": "It is not known whether this is code or hardware.",
}


def who(situation: Situation, numbers: Collection[int]) -> str:
    nodes = names_text(situation.ranks[n].node.name for n in numbers if n in situation.ranks)
    return ranks_text(numbers) + (nodes and f" on {nodes}")


def classes(numbers: Iterable[int], key: Callable[[int], object]) -> list[list[int]]:
    """Ranks that are alike, the smallest class first."""
    alike = defaultdict(list)
    for number in numbers:
        alike[key(number)].append(number)
    return sorted(alike.values(), key=len)


def by_class(
    found: list[list[int]], describe: Callable[[list[int]], Iterable[str]]
) -> Iterator[str]:
    for alike in found[:MAX_CLASSES]:
        yield from describe(alike)
    if rest := [number for alike in found[MAX_CLASSES:] for number in alike]:
        yield (
            f"{ranks_text(rest)} {agree(rest, 'is', 'are')} in {len(found) - MAX_CLASSES} "
            "further places"
        )


def links_of(
    situation: Situation, culprits: Collection[int], meetings: Sequence[Meeting]
) -> list[Link]:
    """Ops that are alike and equally far from the culprits make one link, between sets of ranks."""
    groups = situation.snapshot.groups
    depths = dict.fromkeys(culprits, 0)
    waiting = situation.graph.ops
    nearest: dict[Meeting, list[int]] = {}
    merged: dict[object, list[Meeting]] = defaultdict(list)
    for meeting in meetings:
        # Of the ranks that an op misses, those that merely wait themselves are not worth naming.
        steps = {n: depths.get(n, len(meetings) if n in waiting else 0) for n in meeting.absent}
        depth = 1 + min(steps.values(), default=0)
        nearest[meeting] = [number for number, step in steps.items() if step < depth]
        for number in meeting.waiters:
            depths.setdefault(number, depth)
        group = groups.get(meeting.op.group)
        merged[depth, meeting.op.name, group and not group.name.isdigit() and group.name].append(
            meeting
        )
    links = []
    for alike in merged.values():
        op = alike[0].op
        text = (
            situation.op_text(op) if len(alike) == 1 else f"{op.name} ({len(alike):,} separate ops)"
        )
        waiters = sorted({number for meeting in alike for number in meeting.waiters})
        awaited = sorted({number for meeting in alike for number in nearest[meeting]})
        links.append(Link(tuple(waiters), text, tuple(awaited)))
    return links


def _chain(situation: Situation, links: list[Link]) -> Iterator[str]:
    for link in links[:MAX_LINKS]:
        first = link.waiters[0]
        site = places.site(situation.graph.ops[first][0].frames or situation.main_stack(first))
        awaited = f" for {ranks_text(link.awaited)}" if link.awaited else ""
        verb = agree(link.waiters, "waits", "wait")
        yield f"{ranks_text(link.waiters)} {verb}{awaited} in {link.op}" + (site and f", at {site}")
    if rest := {number for link in links[MAX_LINKS:] for number in link.waiters}:
        yield f"{ranks_text(rest)} {agree(rest, 'waits', 'wait')} further down the chain"


def _handled_error(culprits: list[Rank]) -> Iterator[str]:
    """An `except` or `finally` is often how a rank came to be where the others are not."""
    for rank in culprits[:1]:
        raised = rank.inspection.handling if rank.inspection and not rank.ending else None
        if raised and rank.inspection and rank.inspection.call != Op(TEARDOWN_OP):
            site = places.site(raised.frames)
            yield f"rank {rank.number} is handling {raised.error}" + (site and f", from {site}")


def _vague_wait(situation: Situation, number: int) -> str:
    ops, site = situation.graph.ops.get(number), places.site(situation.main_stack(number))
    op = situation.op_text(ops[0]) if ops else "an op that no recorder shows"
    return f"in {op}" + (site and f", at {site}")


def _watchdog_seconds(situation: Situation, meetings: Sequence[Meeting]) -> float | None:
    groups = situation.snapshot.groups
    timed = (meeting for meeting in meetings if meeting.op.group in groups)
    left = (groups[m.op.group].timeout_seconds - situation.now + m.since for m in timed)
    return min(left, default=None)


def _unseen(
    situation: Situation, culprits: Collection[int], hardware_matters: bool
) -> Iterator[str]:
    reasons: dict[str, list[int]] = defaultdict(list)
    for number in culprits:
        rank = situation.ranks.get(number)
        for reason in rank.inspection.unseen if rank and rank.inspection else ():
            reasons[reason].append(number)
    for reason, numbers in list(reasons.items())[:2]:
        yield f"not seen, of {ranks_text(numbers)}: {reason}"
    if len(situation.ranks) < situation.snapshot.world_size and situation.graph.meetings:
        missing = set(range(situation.snapshot.world_size)) - situation.ranks.keys() - set(culprits)
        if missing:
            yield f"not seen: {UNSEEN[situation.snapshot.source]} {ranks_text(missing)}"
    if unheard := situation.unheard - set(culprits):
        yield f"not seen: the agent of {who(situation, unheard)} is silent"
    if any(rank.process.groups and not rank.process.recorded for rank in situation.living[:1]):
        yield "not seen: the ops' numbers and sizes, which take a Flight Recorder and the probe"
    if situation.on_gpu and hardware_matters:
        nodes = [
            situation.ranks[n].node for n in culprits if n in situation.ranks
        ] or situation.snapshot.nodes
        yield from (f"not seen: {what}" for node in nodes[:1] for what in node.hardware.unseen)


def conclude(
    situation: Situation,
    kind: Kind,
    culprits: Collection[int],
    summary: str,
    facts: Iterable[str],
    advice: str,
    suspect: Suspect,
    *,
    meetings: Sequence[Meeting] = (),
    nodes: Sequence[Node] = (),
    site: str = "",
    also_waiting: Iterable[int] = (),
    chain: bool = True,
    op: str | None = None,
) -> Verdict:
    """`meetings` are the ops held up, nearest first. `nodes` are to blame beside the culprits'."""
    guilty = [situation.ranks[n] for n in sorted(culprits) if n in situation.ranks]
    blamed = quotes.distinct([*nodes, *(rank.node for rank in guilty)])
    links = links_of(situation, culprits, meetings)
    vague = situation.vague - set(culprits) if kind != "straggler" else set()
    waiting = {*(n for m in meetings for n in m.waiters), *vague, *also_waiting} - set(culprits)
    began = min(
        (rank.ended_at if rank.ending else rank.still_since for rank in guilty),
        default=situation.now - situation.held_seconds(meetings),
    )
    lines = [*facts, *_handled_error(guilty), *(_chain(situation, links) if chain else ())]
    lines += by_class(
        classes(sorted(vague), lambda n: _vague_wait(situation, n)),
        lambda same: [
            f"{ranks_text(same)} {agree(same, 'waits', 'wait')} {_vague_wait(situation, same[0])}"
        ],
    )
    for line, known, printed_at in quotes.explanations(blamed or situation.snapshot.nodes):
        lines.append(line)
        if printed_at > began - RELEVANT_SECONDS and known.remedy not in advice:
            advice, suspect = known.remedy, known.suspect
    if guilty and kind != "straggler":
        lines += quotes.last_words(situation, guilty, began)
    if kind not in ("mismatch", "deadlock") or len(blamed) == 1:
        lines += machines.facts_about(guilty, blamed, situation.snapshot.nodes)
    watchdog = (
        _watchdog_seconds(situation, meetings) if situation.snapshot.source == "agents" else None
    )
    if watchdog is not None and watchdog > 0:
        idle = len(waiting) + len(culprits)
        units = "GPUs" if situation.on_gpu else "ranks"
        lines.append(
            f"the op's timeout ends the job in {duration(watchdog)}; {idle:,} {units} are held up"
        )
    lines += _unseen(situation, culprits, suspect != "code")
    ops = situation.graph.ops
    unplaced = next((situation.op_text(ops[n][0]) for n in sorted(vague) if n in ops), "")
    summary = shorten(printable(summary), MAX_SUMMARY_CHARS)
    return Verdict(
        kind=kind,
        culprits=tuple(sorted(culprits)),
        culprit_nodes=tuple(sorted({node.name for node in blamed} - {""})),
        waiting=tuple(sorted(waiting)),
        op=printable(op or (links[0].op if links else unplaced)) or None,
        summary=summary,
        evidence=_fit(lines, MAX_TEXT_CHARS - len(summary)),
        advice=printable(f"{advice} {_POINTS_AT[suspect]}"),
        suspect=suspect,
        site=printable(site) or None,
        links=tuple(links[: 2 * MAX_LINKS]),
        stalled_seconds=max(0.0, situation.now - began),
        watchdog_seconds=watchdog,
    )


def _fit(lines: list[str], room: int) -> tuple[str, ...]:
    kept: list[str] = []
    for index, line in enumerate(lines):
        line = shorten(printable(line), MAX_LINE_CHARS)
        room -= len(line) + 1
        if room < 0:
            return (*kept, f"({len(lines) - index} more lines left out)")
        kept.append(line)
    return tuple(kept)
