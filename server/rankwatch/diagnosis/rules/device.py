"""Every peer finished an op that the culprit never does, or its GPU never reaches the op."""

from rankwatch.diagnosis.evidence import conclude, who
from rankwatch.diagnosis.graph import Meeting
from rankwatch.diagnosis.machines import gpu_fault
from rankwatch.diagnosis.situation import Situation
from rankwatch.diagnosis.verdict import Verdict
from rankwatch.diagnosis.wording import agree, names_text, ranks_text


def laggards(situation: Situation, meeting: Meeting) -> list[int]:
    ops, waiters = situation.graph.ops, meeting.waiters
    unstarted = [number for number in waiters if not ops[number][0].started]
    if 0 < len(unstarted) < len(waiters):
        return unstarted
    return waiters if meeting.op.seq and len(meeting.finished) >= len(waiters) else []


def check(situation: Situation) -> Verdict | None:
    return _reported(situation) or _inferred(situation)


def _reported(situation: Situation) -> Verdict | None:
    """A GPU's own fault explains a stall, wherever its rank then stands."""
    faults = {
        r.number: f
        for r in situation.living
        if r.node.hardware.gpus and r.pulse.standstill and (f := gpu_fault(r))
    }
    if not faults:
        return None
    working = any(
        situation.conduct(n).working
        for n in situation.roots
        if n in situation.ranks and n not in faults
    )
    meetings = situation.graph.meetings
    if working or not (meetings or situation.vague):
        return None
    if max(map(situation.still_seconds, faults)) < situation.stall_limit(meetings):
        return None
    nodes = names_text(situation.ranks[number].node.name for number in faults)
    return conclude(
        situation,
        "device",
        faults,
        f"the GPU of {who(situation, faults)} reports a fault: {next(iter(faults.values()))}",
        [],
        f"Drain {nodes}, reset or replace the GPU, and restart from the last checkpoint.",
        "hardware",
        meetings=situation.graph.behind(faults, situation.graph.stuck),
    )


def _inferred(situation: Situation) -> Verdict | None:
    found = {m: late for m in situation.graph.stuck if (late := laggards(situation, m))}
    if not found:
        return None
    culprits = sorted({number for late in found.values() for number in late})
    meetings = situation.graph.behind([], found)
    if max(map(situation.still_seconds, culprits)) < situation.stall_limit(meetings):
        return None
    facts = []
    for meeting, late in list(found.items())[:4]:
        op, has = situation.op_text(meeting.op), agree(late, "has", "have")
        if meeting.finished:
            facts.append(
                f"{ranks_text(meeting.finished)} finished {op}, but {ranks_text(late)} {has} not"
            )
        else:
            facts.append(
                f"all ranks queued {op}, but the GPU of {ranks_text(late)} {has} not reached it"
            )
    nodes = names_text(situation.ranks[number].node.name for number in culprits)
    first = next(iter(found))
    return conclude(
        situation,
        "device",
        culprits,
        f"{who(situation, culprits)} never {agree(culprits, 'finishes', 'finish')} "
        f"{situation.op_text(first.op)}",
        facts,
        "A kernel hangs or the GPU has failed. Look for Xid errors in `dmesg` on "
        f"{nodes or 'its node'}, and restart without it.",
        "hardware",
        meetings=[meeting for meeting in meetings if meeting.absent],
        op=situation.op_text(first.op),
        also_waiting=[number for meeting in found for number in meeting.waiters],
    )
