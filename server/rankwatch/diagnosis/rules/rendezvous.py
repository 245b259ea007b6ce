"""A rank never joined the job or a new group."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from rankwatch.diagnosis import places, portrait, stance
from rankwatch.diagnosis.evidence import by_class, classes, conclude, who
from rankwatch.diagnosis.graph import Meeting
from rankwatch.diagnosis.situation import Situation
from rankwatch.diagnosis.snapshot import Node
from rankwatch.diagnosis.verdict import Hold, Suspect, Verdict
from rankwatch.diagnosis.wording import agree, names_text, rank_list, ranks_text
from rankwatch.wire.observations import ranks_in

# An elastic launcher that has its least number of nodes waits this long for more, and a node that
# was there before the master may take as long to try again.
LAST_CALL_SECONDS = 30.0


class Cause(NamedTuple):
    summary: str
    advice: str
    nodes: list[Node]
    suspect: Suspect = "environment"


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
    waited = min(
        situation.held_seconds(joins) if joins else max(idle, default=0), situation.watched_seconds
    )
    pause = situation.conduct(seen[0]).pause(working=False) if seen else None
    limit = situation.stall_limit(joins, pause)
    patient = any(
        (n.launch and n.launch.elastic) or startup.reach == "open" for n, startup in startups
    )
    cause = next(_causes(situation, absent), None)
    if min([waited, *idle]) < limit + (LAST_CALL_SECONDS if patient and not cause else 0):
        # A rank that works its way to the rendezvous for very long is `slow`.
        return None if seen else Hold("starting", "the ranks are joining")
    if cause is None and absent:
        cause = _missing(situation, absent, seen)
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
    facts += _arrivals(situation)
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


def _arrivals(situation: Situation) -> Iterator[str]:
    by_reach: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for node in situation.snapshot.nodes:
        if node.startup and node.startup.reach and not node.exit:
            by_reach[node.startup.reach, node.startup.master, node.startup.detail].append(node.name)
    for (reach, master, detail), names in list(by_reach.items())[:4]:
        told = {
            "listening": f"listens as the master, {master}",
            "connected": f"connected to {master}",
            "open": f"can reach {master}, but has not connected",
            "unresolved": f"cannot resolve {master}: {detail}",
            "refused": f"refused by {master} ({detail})",
            "filtered": f"no answer from {master} ({detail})",
            "timeout": detail,
        }
        yield f"{names_text(names) or 'a node'}: {told[reach]}"


def _causes(situation: Situation, absent: list[int]) -> Iterator[Cause]:
    """Faults of the launch, the most certain first."""
    snapshot = situation.snapshot
    nodes = [node for node in snapshot.nodes if not node.exit]
    by_node_rank: dict[int, list[Node]] = defaultdict(list)
    by_reach: dict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        if node.launch and node.launch.node_rank is not None:
            by_node_rank[node.launch.node_rank].append(node)
        if node.startup:
            by_reach[node.startup.reach].append(node)
    if cut_off := by_reach["unresolved"]:
        host = _master(cut_off[0]).rpartition(":")[0]
        yield Cause(
            f"{_names(cut_off)} cannot resolve the master's name, {host}",
            "Give the master as an IP address, or as a name that every node can resolve.",
            cut_off,
        )
    for node_rank, claimants in by_node_rank.items():
        if len(claimants) > 1:
            yield Cause(
                f"{_names(claimants)} each claim node rank {node_rank}",
                "Give every node its own --node-rank, from 0 up. Under Slurm, expand "
                "$SLURM_NODEID inside srun.",
                claimants,
            )
    if twins := snapshot.duplicates:
        claimants = [twins[0].node, snapshot.ranks[twins[0].number].node]
        yield Cause(
            f"more than one process claims {ranks_text({twin.number for twin in twins})}, "
            f"on {_names(claimants)}",
            "Give every process its own RANK.",
            claimants,
        )
    sizes = classes(situation.ranks, lambda number: situation.ranks[number].process.world_size)
    if len(sizes) > 1:
        odd, usual = (situation.ranks[side[0]].process.world_size for side in (sizes[0], sizes[-1]))
        yield Cause(
            f"{ranks_text(sizes[0])} {agree(sizes[0], 'expects', 'expect')} a world of "
            f"{odd}, and the others one of {usual}",
            "Give every process the same WORLD_SIZE.",
            [situation.ranks[n].node for n in sizes[0]],
        )
    if failed := [node for node in snapshot.nodes if node.exit and node.exit.code]:
        yield Cause(
            f"the command on {_names(failed)} failed before its ranks joined",
            "Read that node's output.",
            failed,
            "unknown",
        )
    master_is_up = bool(by_reach["listening"]) or (bool(situation.ranks) and 0 not in absent)
    if cut_off := by_reach["filtered"]:
        yield Cause(
            f"{_names(cut_off)} {agree(cut_off, 'gets', 'get')} no answer from the master, "
            f"{_master(cut_off[0])}: the port is filtered",
            "Open that port between the nodes, or give an address of the master that they "
            "can route to.",
            cut_off,
        )
    if (cut_off := by_reach["refused"]) and master_is_up:
        yield Cause(
            f"the master's address, {_master(cut_off[0])}, refused the connection from "
            f"{_names(cut_off)}",
            "The master listens elsewhere. Give every node the same master address and "
            "port, and not a loopback one.",
            cut_off,
        )
    if timed_out := by_reach["timeout"]:
        master = _master(timed_out[0])
        what = (
            f"could not connect to the master, {master}"
            if master
            else "gave up waiting for the others to join"
        )
        yield Cause(
            f"{_names(timed_out)} {what}",
            "Check that every node has started, with its own node rank, and reaches the "
            "master's port.",
            timed_out if master else [],
        )
    expected = max((node.launch.nodes for node in nodes if node.launch), default=0)
    if len(nodes) < expected and not situation.ranks:
        missing = set(range(expected)) - by_node_rank.keys()
        which = f"; node rank {rank_list(missing)} is missing" if by_node_rank else ""
        refused = (
            f", and the master's port, {_master(cut_off[0])}, refused the connection"
            if cut_off
            else ""
        )
        yield Cause(
            f"only {len(nodes)} of {expected} nodes have started{which}{refused}",
            "Start the missing nodes, or lower --nnodes to the number that the scheduler gives.",
            [],
        )
    if cut_off and not absent:
        yield Cause(
            f"the master's address, {_master(cut_off[0])}, refused the connection from "
            f"{_names(cut_off)}",
            "Nothing listens there. Give the address of the node that has rank 0.",
            cut_off,
        )


def _names(nodes: list[Node]) -> str:
    return names_text(node.name for node in nodes) or "a node"


def _master(node: Node) -> str:
    return node.startup.master if node.startup else ""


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
    size = situation.snapshot.world_size
    return Cause(
        f"{ranks_text(absent)} never joined: only {size - len(absent):,} of {size:,} tasks "
        "have started",
        "Make the number of tasks that the scheduler starts equal the world size.",
        [],
    )


def _group(situation: Situation, setups: list[Meeting]) -> Verdict | None:
    """While the callers of new_group wait for a rank that is busy or blocked, that rank is the
    news.
    """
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
