"""No progress, and too little evidence for any other verdict."""

from rankwatch.diagnosis.evidence import conclude
from rankwatch.diagnosis.situation import Situation
from rankwatch.diagnosis.verdict import Verdict
from rankwatch.diagnosis.wording import agree, duration, ranks_text

# Other rules come due at --stall-after too, and their evidence may be a moment late.
GRACE_SECONDS = 1.5


def check(situation: Situation) -> Verdict | None:
    roots = situation.roots
    unwatched = [number for number in roots if number not in situation.ranks]
    blind = [
        rank.number
        for rank in situation.living
        if rank.inspection is None and rank.pulse.standstill and (rank.number in roots or not roots)
    ]
    if any(situation.conduct(number).working for number in situation.free):
        return None
    culprits = sorted(unwatched + blind) if roots else []
    meetings = situation.behind(culprits) if culprits else situation.graph.meetings
    held = situation.held_seconds(meetings)
    explained = any(n in situation.ranks and n not in blind for n in roots) or not culprits
    # Whatever the evidence, nobody should learn of a stall from the watchdog.
    limit = (
        0.9 * situation.timeout(meetings)
        if explained
        else situation.stall_limit(meetings) + GRACE_SECONDS
    )
    if not meetings or held < limit:
        return None
    if unwatched:
        facts = [
            f"no agent watches {ranks_text(unwatched)}, so what holds {agree(unwatched, 'it', 'them')} up cannot be seen"
        ]
        advice = "Run `rankwatch attach` on that node now, and start the job with `rankwatch run` on every node."
    else:
        facts = [f"no stacks have come from {ranks_text(blind)}"] if blind else []
        advice = "Take a dump of all stacks, and look for the rank that differs."
    awaited = f" for {ranks_text(culprits)}" if culprits else ""
    summary = f"the job has waited {duration(held)}{awaited}, for a reason that cannot be seen"
    return conclude(
        situation, "unexplained", culprits, summary, facts, advice, "unknown", meetings=meetings
    )
