"""Ranks are in different ops at the same place in a group."""

import re
from collections.abc import Iterator
from operator import attrgetter

from msgspec.structs import replace

from rankwatch.diagnosis import places, stance
from rankwatch.diagnosis.evidence import MAX_CLASSES, classes, conclude, who
from rankwatch.diagnosis.graph import Meeting
from rankwatch.diagnosis.situation import Situation
from rankwatch.diagnosis.verdict import Link, Verdict
from rankwatch.diagnosis.wording import ranks_text
from rankwatch.wire.observations import Op, Stack

# Forms of one op that may meet each other.
_FORM = re.compile(r"_|base|into|tensor|single|coalesced|oop|(?<=all)v$")
# all_to_all, gather and scatter take different sizes on different ranks.
_SAME_SIZE = {"allreduce", "broadcast", "reduce", "allgather", "reducescatter"}
_LOOKS = attrgetter("name", "elements", "dtype")
STRAGGLERS_SECONDS = 1.5

Sides = list[list[int]]


def check(situation: Situation) -> Verdict | None:
    for meeting in situation.graph.meetings:
        if meeting.op.p2p or not meeting.op.group:
            continue
        ops = _ops_at(situation, meeting)
        if len(set(map(_LOOKS, ops.values()))) < 2:
            continue
        sides = _sides(ops)
        if len(sides) > 1 and _is_decided(situation, meeting, sides):
            return _verdict(situation, meeting, ops, sides)
    return None


def _ops_at(situation: Situation, meeting: Meeting) -> dict[int, Op]:
    op = meeting.op
    ops = {number: situation.graph.ops[number][0] for number in meeting.waiters}
    if not op.seq:
        # With no numbers, only equal counters show that two calls are at the same place.
        counts = {situation.ranks[number].counter(op.group) for number in ops}
        if len(counts) > 1 and not _is_broadcast_ahead(situation, meeting):
            return {}
        if counts == {None} and meeting.absent:
            return {}
    for number in meeting.finished + meeting.queued if op.seq else ():
        inspection = situation.ranks[number].inspection
        for other in (*inspection.pending, *inspection.finished) if inspection else ():
            if (other.group, other.seq) == (op.group, op.seq):
                ops[number] = other
    return {number: each for number, each in ops.items() if each.name != stance.UNNAMED_OP}


def _is_broadcast_ahead(situation: Situation, meeting: Meeting) -> bool:
    """DDP has two broadcasts of buffers in flight, which puts its counter one further."""
    ranks, ops = situation.ranks, situation.graph.ops
    counts = {n: ranks[n].counter(meeting.op.group) or 0 for n in meeting.waiters}
    lowest = min(counts.values())
    ahead = all(
        count == lowest or (count == lowest + 1 and ops[n][0].name == "broadcast")
        for n, count in counts.items()
    )
    return (
        ahead
        and not meeting.absent
        and situation.together_seconds(counts) >= situation.stall_after / 2
    )


def _sides(ops: dict[int, Op]) -> Sides:
    forms = {name: _FORM.sub("", name) for name in {op.name for op in ops.values()}}
    sized = not any("coalesced" in name for name in forms) and all(op.sizes for op in ops.values())

    def signature(number: int) -> object:
        op = ops[number]
        form = forms[op.name]
        return (form, op.elements, op.dtype) if sized and form in _SAME_SIZE else form

    return classes(sorted(ops), signature)


def _is_decided(situation: Situation, meeting: Meeting, sides: Sides) -> bool:
    """Ranks that have yet to arrive could change which side is the smaller."""
    placed = {number for side in sides for number in side}
    members = situation.graph.members(meeting.op)
    coming = [
        n
        for n in members
        if n not in placed and n in situation.ranks and n not in situation.graph.ops
    ]
    if not coming or situation.snapshot.final:
        return True
    held = situation.held_seconds([meeting])
    clear = len(sides[-1]) > len(sides[-2]) + len(coming)
    return held >= (STRAGGLERS_SECONDS if clear else situation.stall_after)


def _stack(situation: Situation, number: int, op: Op) -> Stack:
    """On NCCL a rank has run ahead of the op, so only the recorder has the op's own line."""
    return op.frames or situation.main_stack(number)


def _side_text(situation: Situation, side: list[int], op: Op) -> str:
    sizes = f" on {op.sizes}" if op.elements else ""
    trail = places.trail(_stack(situation, side[0], op))
    inspection = situation.ranks[side[0]].inspection
    exact = op.frames or not situation.on_gpu or (inspection and inspection.call)
    at = trail and (f", at {trail}" if exact else f", and ran on to {trail}")
    return f"{ranks_text(side)} called {op.name}{sizes}{at}"


def _history(situation: Situation, number: int, op: Op) -> dict[int, Op]:
    inspection = situation.ranks[number].inspection
    past = inspection.finished if inspection else ()
    return {each.seq: each for each in past if each.group == op.group and each.frames}


def _origin(situation: Situation, one: int, other: int, op: Op) -> Iterator[str]:
    """The start of the latest run of earlier ops that the two sides called from different lines."""
    ours, theirs = _history(situation, one, op), _history(situation, other, op)
    parted = None
    for seq in sorted(ours.keys() & theirs.keys(), reverse=True):
        if places.user_frames(ours[seq].frames) != places.user_frames(theirs[seq].frames):
            parted = seq
        elif parted:
            break
    if parted and parted != op.seq:
        yield (
            f"their call sites parted earlier, at {ours[parted].name} #{parted}: rank {one} "
            "called it"
            f" at {places.trail(places.user_frames(ours[parted].frames))};"
            f" rank {other} at {places.trail(places.user_frames(theirs[parted].frames))}"
        )


def _verdict(situation: Situation, meeting: Meeting, ops: dict[int, Op], sides: Sides) -> Verdict:
    tie = len(sides[-1]) == len(sides[-2])
    culprits = [number for side in (sides if tie else sides[:-1]) for number in side]
    odd, usual = ops[sides[0][0]], ops[sides[-1][0]]
    shown = [*sides[:-1][: MAX_CLASSES - 1], sides[-1]]
    facts = [_side_text(situation, side, ops[side[0]]) for side in shown]
    origin = next(_origin(situation, sides[0][0], sides[-1][0], meeting.op), None)
    group = situation.snapshot.groups.get(odd.group)
    place = f"op #{odd.seq} of group {group.name if group else odd.group}" if odd.seq else "one op"
    site = places.site(_stack(situation, sides[0][0], odd))
    if odd.name == usual.name:
        differ = f"{odd.name} on {odd.sizes}", f"it on {usual.sizes}"
        advice = (
            "Give the op the same shape and dtype on all ranks: pad, or gather the sizes first."
        )
    else:
        differ = odd.name, usual.name
        advice = (
            "Make all ranks call the same collectives in the same order: look for a branch on "
            "the rank or on data, or for unequal numbers of batches."
        )
    if places.inside(_stack(situation, sides[0][0], odd), "nn/parallel/distributed.py", "forward"):
        advice += " DDP's forward broadcasts buffers: on one rank alone, call model.module instead."
    further = situation.graph.behind([], [meeting])
    verdict = conclude(
        situation,
        "mismatch",
        culprits,
        f"{who(situation, sides[0])} called {differ[0]}{site and f' at {site}'}, but"
        f" {ranks_text(sides[-1])} called {differ[1]}",
        [
            f"the ranks disagree on {place}" + (", and neither side is the larger" if tie else ""),
            *facts,
            *filter(None, [origin]),
        ],
        advice,
        "code",
        meetings=further,
        site=site,
        chain=len(further) > 1,
        op=situation.op_text(usual),
    )
    unknown = tuple(side[0] for side in shown if odd.seq and not ops[side[0]].frames)
    apart = [
        Link(
            tuple(side),
            situation.op_text(ops[side[0]]),
            tuple(sides[0 if side is sides[-1] else -1]),
        )
        for side in shown
    ]
    return replace(verdict, origin=origin, history_of=unknown, links=(*apart, *verdict.links[1:]))
