"""Ranks wait for each other in a cycle."""

from collections.abc import Iterator

from msgspec.structs import replace

from rankwatch.diagnosis import places, stance
from rankwatch.diagnosis.evidence import MAX_LINKS, by_class, classes, conclude, who
from rankwatch.diagnosis.situation import Situation
from rankwatch.diagnosis.verdict import Link, Verdict
from rankwatch.diagnosis.wording import agree, ranks_text

PROOF_SECONDS = 1.0
BYSTANDERS_SECONDS = 2.0


def check(situation: Situation) -> Verdict | None:
    graph = situation.graph
    cycles = [cycle for cycle in situation.closed_cycles if _has_lasted(situation, cycle)]
    members = sorted(number for cycle in cycles for number in cycle)
    culprits = sorted(number for cycle in cycles for number in _odd_ones(situation, cycle))
    if not cycles and (members := _all_wait_unseen(situation)):
        culprits = members
    if not members:
        return None

    def op_of(number: int) -> str:
        return (
            situation.op_text(graph.ops[number][0])
            if number in graph.ops
            else "a transfer or the store"
        )

    def awaited_by(number: int) -> tuple[int, ...]:
        return tuple(sorted({n for m in graph.meetings_of.get(number, ()) for n in m.absent}))

    def describe(same: list[int]) -> Iterator[str]:
        trail = places.trail(situation.main_stack(same[0]))
        awaited = awaited_by(same[0])
        yield (
            f"{ranks_text(same)} {agree(same, 'waits', 'wait')}"
            f"{f' for {ranks_text(awaited)}' if awaited else ''} in {op_of(same[0])}"
            + (trail and f", at {trail}")
        )

    meetings = graph.behind(members)
    sides = classes(members, op_of)
    facts = list(by_class(sides, describe))
    if others := {number for meeting in meetings for number in meeting.waiters} - set(members):
        waits = f"{agree(others, 'waits', 'wait')} for them"
        facts.append(
            f"{ranks_text(others)} only {waits}"
            if cycles
            else f"{ranks_text(others)} {waits}, and may have left out the other side of that "
            "transfer: its peer is not recorded"
        )
    site = places.site(situation.main_stack(culprits[0]))
    rest = sorted(set(members) - set(culprits))
    transfers = all(number not in graph.ops or graph.ops[number][0].p2p for number in members)
    verdict = conclude(
        situation,
        "deadlock",
        culprits,
        f"{who(situation, culprits)}{f' and {ranks_text(rest)}' if rest else ''} wait for "
        f"each other{site and f', at {site}'}",
        facts,
        "Let one side send while the other receives, or post both with batch_isend_irecv."
        if transfers
        else "Make all ranks use their groups in the same order.",
        "code",
        meetings=meetings,
        site=site,
        chain=False,
        op=op_of(culprits[0]),
    )
    links = [Link(tuple(side), op_of(side[0]), awaited_by(side[0])) for side in sides[:MAX_LINKS]]
    if others:
        links.append(Link(tuple(sorted(others)), "later ops", tuple(members)))
    return replace(verdict, links=tuple(links))


def _has_lasted(situation: Situation, cycle: list[int]) -> bool:
    graph = situation.graph
    meetings = list({m: None for number in cycle for m in graph.meetings_of[number]})
    if any(meeting.op.name in stance.SETUP_OPS for meeting in meetings):
        return False
    # An op that was issued may be under way, and a rank outside a call may yet issue the next.
    proved = all(stance.cannot_go_on(situation.ranks[number]) for number in cycle) and not any(
        meeting.queued or not (meeting.op.seq or meeting.op.p2p or not situation.on_gpu)
        for meeting in meetings
    )
    together = situation.together_seconds(cycle)
    if not proved:
        return together >= situation.stall_limit(meetings)
    everyone_heard = all(rank.inspection for rank in situation.living)
    return together >= (PROOF_SECONDS if everyone_heard else BYSTANDERS_SECONDS)


def _odd_ones(situation: Situation, cycle: list[int]) -> list[int]:
    """Where most of a cycle is in one op, the ranks that are elsewhere took the wrong turn."""
    sides = classes(cycle, lambda number: situation.graph.meetings_of[number][0])
    if len(sides) == 2 and len(sides[0]) < len(sides[1]):
        return sides[0]
    return cycle


def _all_wait_unseen(situation: Situation) -> list[int]:
    """`irecv(...).wait()` on gloo shows no peer. If every rank waits, they wait for each other."""
    vague = sorted(situation.vague)
    if (
        not vague
        or situation.roots
        or situation.free
        or len(situation.ranks) < situation.snapshot.world_size
    ):
        return []
    for number in vague:
        inspection = situation.ranks[number].inspection
        transfers = inspection and inspection.call and inspection.call.p2p
        if not inspection or not (
            transfers or (not inspection.call and stance.is_in_work_wait(inspection))
        ):
            return []
        if situation.conduct(number).working:
            return []
    everyone = [rank.number for rank in situation.living]
    lasted = situation.together_seconds(everyone) >= situation.stall_after
    return vague if lasted and len(vague) > 1 else []
