"""All members entered one op, and none finishes."""

from collections.abc import Iterator

from rankwatch.diagnosis import places, stance
from rankwatch.diagnosis.evidence import by_class, classes, conclude
from rankwatch.diagnosis.rules.device import laggards
from rankwatch.diagnosis.situation import Situation
from rankwatch.diagnosis.verdict import Verdict
from rankwatch.diagnosis.wording import agree, names_text, ranks_text
from rankwatch.wire.observations import NETWORK_TID


def _quiet_seconds(situation: Situation, number: int) -> float:
    """A very large op over TCP is under way for as long as its bytes move."""
    standstill = situation.ranks[number].pulse.standstill
    moving = (
        (a.idle_seconds for a in standstill.activity if a.tid == NETWORK_TID) if standstill else ()
    )
    return min(moving, default=float("inf"))


def check(situation: Situation) -> Verdict | None:
    graph = situation.graph
    stuck = [
        meeting
        for meeting in graph.stuck
        if meeting.op.group
        and not laggards(situation, meeting)
        and meeting.op.name not in stance.SETUP_OPS
    ]
    members = sorted({number for meeting in stuck for number in meeting.waiters})
    if not members or situation.unheard or situation.may_have_more_nodes:
        return None
    lasted = min(
        situation.together_seconds(members), *(_quiet_seconds(situation, n) for n in members)
    )
    if lasted < situation.stall_limit(stuck):
        return None

    def describe(same: list[int]) -> Iterator[str]:
        trail = places.trail(situation.main_stack(same[0]))
        yield f"{ranks_text(same)} {agree(same, 'is', 'are')} at {trail}"

    op = stuck[0].op
    # A member whose probe cannot answer is known to have entered by its counter.
    entered = {n for m in stuck if not m.op.p2p for n in graph.members(m.op)}
    entered = entered.difference(*(m.finished for m in stuck)).union(members)
    nodes = {situation.ranks[number].node.name for number in members}
    facts = [
        f"it has been under way{situation.lasting(lasted)}, on "
        f"{names_text(nodes) or 'every member'}"
    ]
    placed = [number for number in members if situation.main_stack(number)]
    facts += by_class(classes(placed, lambda n: places.site(situation.main_stack(n))), describe)
    advice = (
        "Check the links between these nodes."
        if len(nodes) > 1
        else "Check the links between this node's GPUs."
    )
    if op.seq == 1 and situation.on_gpu:
        facts.append("this group has never finished an op")
        advice = (
            "Try NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1 in turn, with NCCL_DEBUG=INFO, to "
            "find the path that is broken."
        )
    elif situation.on_gpu:
        facts.append(
            "a kernel that hangs on one GPU looks the same; TORCH_NCCL_ENABLE_TIMING=1 "
            "tells them apart"
        )
    if op.name in stance.ROOTED_OPS:
        advice += (
            f" Also check that all ranks pass the same root to {op.name}: that is not recorded."
        )
    cut_off = [
        node for node in situation.snapshot.nodes if node.hardware.ports and node.name in nodes
    ]
    if cut_off:
        advice = (
            f"Check the port and cable on {names_text(node.name for node in cut_off)}, and the "
            "switch's log."
        )
    local = len(nodes) == 1 and not situation.on_gpu
    return conclude(
        situation,
        "transport",
        [],
        f"{ranks_text(entered)} all entered {situation.op_text(op)}, and it does not finish",
        facts,
        f"Check that all ranks pass the same arguments to {op.name}: its root and tag are "
        "not recorded."
        if local
        else advice,
        "code" if local else "hardware",
        meetings=graph.behind([], stuck),
        site=places.site(situation.main_stack(members[0])),
        chain=False,
        nodes=cut_off,
    )
