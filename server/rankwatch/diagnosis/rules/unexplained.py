"""No progress, and too little evidence for any other verdict."""

from rankwatch.diagnosis import quotes
from rankwatch.diagnosis.evidence import UNSEEN, conclude, who
from rankwatch.diagnosis.situation import Situation
from rankwatch.diagnosis.verdict import Verdict
from rankwatch.diagnosis.wording import agree, ranks_text

# Other rules come due at --stall-after too, and their evidence may be a moment late.
GRACE_SHARE = 0.25
# Whatever the evidence, nobody should learn of a stall from the watchdog.
LAST_CALL_SHARE = 0.9
_ADVICE = {
    "agents": (
        "Run `rankwatch attach` on that node now, and start the job with `rankwatch run` on "
        "every node."
    ),
    "stacks": "Run `rankwatch attach` on the job's other nodes.",
    "files": (
        "Next time keep every rank's log, set TORCH_NCCL_DUMP_ON_TIMEOUT=1 for dumps, or start "
        "the job with `rankwatch run`."
    ),
}


def check(situation: Situation) -> Verdict | None:
    roots, source, graph = situation.roots, situation.snapshot.source, situation.graph
    if not graph.meetings:
        return _only_messages(situation) if source == "files" else None
    if any(situation.conduct(number).working for number in situation.free):
        return None
    unwatched = [number for number in roots if number not in situation.ranks]
    blind = [r.number for r in situation.living if r.inspection is None and r.number in roots]
    orphans = [n for n in roots if n in situation.ended and not situation.ranks[n].ending]
    suspects = sorted(unwatched + blind + orphans)
    meetings = situation.behind(suspects) or graph.meetings
    held = situation.held_seconds(meetings)
    # Another rule is biding its time, unless there is nobody and nothing that it could blame.
    clueless = bool(roots) and len(suspects) == len(roots)
    partial = situation.may_have_more_nodes
    stuck = graph.stuck and not partial
    clueless |= not (roots or graph.roots or stuck or situation.closed_cycles or situation.free)
    limit = situation.stall_limit(meetings) * (1 + GRACE_SHARE)
    if held < (
        limit if clueless or source == "files" else LAST_CALL_SHARE * situation.timeout(meetings)
    ):
        return None
    facts = [f"no stacks have come from {ranks_text(blind)}"] if blind else []
    if partial:
        facts.append("mp.spawn does not say whether the job has ranks on other nodes")
    if orphans:
        facts.append(f"the launcher of {who(situation, orphans)} has ended, and its agent with it")
    if unwatched:
        them = agree(unwatched, "it", "one or more of them")
        facts.append(f"{UNSEEN[source]} {ranks_text(unwatched)}, and the others wait for {them}")
    elif source == "files":
        facts.append(
            "a rank that reports a timeout is a victim: it entered the op, and a peer did not"
        )
    # Of many unseen ranks most are waiting too, and naming them all would blame the innocent.
    few = (
        len(suspects) == 1
        or len(suspects) * (2 if source == "agents" else 4) <= situation.snapshot.world_size
    )
    culprits = suspects if few else []
    op = situation.op_text(meetings[0].op)
    awaited = (
        f" for {ranks_text(culprits)}, which cannot be seen"
        if culprits
        else ", and it cannot be seen for whom"
    )
    advice = (
        _ADVICE[source]
        if unwatched or orphans or partial or source == "files"
        else "Look at all ranks' stacks for the one that differs."
    )
    return conclude(
        situation,
        "unexplained",
        culprits,
        f"ranks wait in {op}{awaited}",
        facts,
        advice,
        "unknown",
        meetings=[m for m in meetings if m.absent or m.op.group],
        op=op,
    )


def _only_messages(situation: Situation) -> Verdict | None:
    found = quotes.explanations(situation.snapshot.nodes)
    if not found:
        return None
    summary = f"no rank can be named, but the log shows that {found[0][1].meaning}"
    return conclude(situation, "unexplained", [], summary, [], _ADVICE["files"], "unknown")
