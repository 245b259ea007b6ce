"""A rank never joined the job or a new group."""

from collections.abc import Iterator

from rankwatch.diagnosis import launch_faults, places, portrait, stance
from rankwatch.diagnosis.endings import how
from rankwatch.diagnosis.evidence import by_class, classes, conclude, who
from rankwatch.diagnosis.graph import Meeting
from rankwatch.diagnosis.launch_faults import Cause
from rankwatch.diagnosis.situation import Situation
from rankwatch.diagnosis.verdict import Hold, Verdict
from rankwatch.diagnosis.wording import agree, rank_list, ranks_text
from rankwatch.wire.observations import ranks_in

# An elastic launcher that has its least number of nodes waits this long for more, and a node that
# was there before the master may take as long to try again.
LAST_CALL_SECONDS = 30.0


def check(situation: Situation) -> Verdict | Hold | None:
    setups = [m for m in situation.graph.meetings if m.op.name in stance.SETUP_OPS]
    joins = [meeting for meeting in setups if meeting.op.name == "init_process_group"]
    launching = not situation.ranks and any(node.startup for node in situation.snapshot.nodes)
    if joins or launching:
        return _job(situation, joins)
    return _group(situation, setups) if setups else None


def _job(situation: Situation, joins: list[Meeting]) -> Verdict | Hold | None:
    absent = sorted({number for meeting in joins for number in meeting.absent})
    seen = [n for n in absent if n in situation.ranks and n not in situation.ended]
    startups = [(n, n.startup) for n in situation.snapshot.nodes if n.startup and not n.exit]
    idle = [startup.idle_seconds for _, startup in startups]
    idle += [situation.conduct(number).idle_seconds for number in seen]
    # A rank that has only just ended may have joined first, and its peers' news be on the way.
    ended = (situation.ranks[n] for n in absent if n in situation.ended)
    idle += [situation.since(rank.ended_at) for rank in ended if rank.ending]
    waited = min(
        situation.held_seconds(joins) if joins else max(idle, default=0), situation.watched_seconds
    )
    pause = situation.conduct(seen[0]).pause(working=False) if seen else None
    limit = situation.stall_limit(joins, pause)
    patient = any(
        (n.launch and n.launch.elastic) or startup.reach == "open" for n, startup in startups
    )
    cause = next(launch_faults.causes(situation, absent), None)
    if min([waited, *idle]) < limit + (LAST_CALL_SECONDS if patient and not cause else 0):
        # A rank that works its way to the rendezvous for very long is `slow`.
        return None if seen else Hold("starting", "the ranks are joining")
    if cause is None and absent:
        cause = _missing(situation, absent, seen)
    if cause is None and situation.may_have_more_nodes:
        cause = Cause(
            "the ranks of this node are at the rendezvous, and it does not finish",
            "mp.spawn does not say whether the job has other nodes. If it has, look there.",
            [],
        )
    cause = cause or Cause(
        "every rank is at the rendezvous, and it does not finish",
        "Check that the nodes can reach each other, and that GLOO_SOCKET_IFNAME and "
        "NCCL_SOCKET_IFNAME name an interface that they share.",
        [],
    )
    blamed = {id(node) for node in cause.nodes}
    culprits = absent or [n for n, rank in situation.ranks.items() if id(rank.node) in blamed]
    facts = [
        f"the job has been waiting to start{situation.lasting(waited)}",
        *portrait.describe(situation, seen),
    ]
    facts += launch_faults.arrivals(situation)
    return conclude(
        situation,
        "rendezvous",
        culprits,
        cause.summary,
        facts,
        cause.advice,
        cause.suspect,
        meetings=situation.graph.behind([], joins),
        nodes=cause.nodes,
        site=situation.conduct(seen[0]).site if seen else "",
    )


def _missing(situation: Situation, absent: list[int], seen: list[int]) -> Cause:
    if seen:
        advice, suspect = portrait.next_step(situation, seen[0])
        where = portrait.where(situation, seen)
        return Cause(
            f"{who(situation, absent)} never reached "
            f"init_process_group{where and f', idle{where}'}",
            advice,
            [],
            suspect,
        )
    ranks = (situation.ranks[number] for number in absent if number in situation.ranks)
    if endings := {rank.number: rank.ending for rank in ranks if rank.ending}:
        return Cause(
            f"{who(situation, endings)} {how(next(iter(endings.values())))} without joining",
            "See why it ends before init_process_group, which waits for every rank.",
            [],
            "code",
        )
    size = situation.snapshot.world_size
    return Cause(
        f"{ranks_text(absent)} never joined: only {size - len(absent):,} of {size:,} tasks "
        "have started",
        "Make the number of tasks that the scheduler starts equal the world size.",
        [],
    )


def _group(situation: Situation, setups: list[Meeting]) -> Verdict | None:
    """If the callers of new_group wait for a rank that is busy or blocked, that is the news."""
    graph = situation.graph
    callers = [number for meeting in setups for number in meeting.waiters]
    cycle = {n for members in graph.cycles() if set(members) & set(callers) for n in members}
    stuck = [meeting for meeting in setups if not meeting.absent]
    absent = sorted({n for meeting in setups for n in meeting.absent if n in cycle} - set(callers))
    left_out = [n for n in situation.roots if n in situation.ended]
    if not (cycle or stuck) or left_out:
        return None
    involved = [*cycle, *(number for meeting in stuck for number in meeting.waiters)]
    if situation.together_seconds(involved) < situation.stall_limit(setups):
        return None

    def made(number: int) -> int:
        inspection = situation.ranks[number].inspection
        return inspection.groups_made if inspection else 0

    def describe(same: list[int]) -> Iterator[str]:
        op, stack = graph.ops[same[0]][0], situation.main_stack(same[0])
        members = f" for ranks {rank_list(ranks_in(op.runs))}" if op.runs else ""
        count = (
            f", having begun {made(same[0])} group{'s' * (made(same[0]) > 1)}"
            if made(same[0])
            else ""
        )
        yield (
            f"{ranks_text(same)} {agree(same, 'is', 'are')} in {op.name}{members}{count}, at "
            f"{places.trail(stack)}"
        )

    meetings = graph.behind(cycle, setups)
    sides = classes(
        sorted(n for m in meetings for n in m.waiters),
        lambda n: (made(n), graph.ops[n][0].name, graph.ops[n][0].runs),
    )
    clear = len(sides) > 1 and len(sides[0]) < len(sides[-1])
    culprits = sides[0] if clear else absent
    name, site = setups[0].op.name, places.site(situation.main_stack(callers[0]))
    differ = (
        f": {ranks_text(culprits)} did not make the same groups as the rest" if culprits else ""
    )
    return conclude(
        situation,
        "rendezvous",
        culprits,
        f"{name}{site and f' at {site}'} does not finish{differ}",
        by_class(sides, describe),
        "Every rank must call new_group for every group, in the same order and with the "
        "same members, even for groups that it is not in.",
        "code",
        meetings=meetings,
        site=site,
        chain=False,
    )
