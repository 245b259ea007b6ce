"""The culprit stays idle outside any op, or every rank does, or one never exits."""

from rankwatch.diagnosis import portrait, stance
from rankwatch.diagnosis.evidence import conclude, who
from rankwatch.diagnosis.graph import Meeting
from rankwatch.diagnosis.situation import Situation
from rankwatch.diagnosis.verdict import Verdict
from rankwatch.diagnosis.wording import agree

# Ranks that block for one reason do so within a step of each other.
TOGETHER_SHARE = 0.5


def suspects(situation: Situation) -> list[int]:
    """The living ranks that the others wait for. If nobody waits, all of them."""
    living = {rank.number for rank in situation.living} - situation.stopped
    if situation.roots:
        return [number for number in situation.roots if number in living]
    if situation.graph.meetings or situation.vague:
        return [number for number in situation.graph.roots if number in living]
    return sorted(living)


def check(situation: Situation) -> Verdict | None:
    candidates = [n for n in suspects(situation) if situation.ranks[n].inspection]
    if not candidates:
        return _teardown(situation)
    meetings = situation.behind(candidates)
    awaited = bool(meetings or situation.vague)
    joining = any(meeting.op.name == "init_process_group" for meeting in meetings)
    if joining or (not awaited and situation.snapshot.source == "files"):
        return None
    shares = _shares_of_limit(situation, candidates, meetings, awaited)
    if max(shares.values(), default=0) < 1 or (not awaited and min(shares.values()) < 1):
        return None
    culprits = [number for number, share in shares.items() if share >= TOGETHER_SHARE]
    # Of several, those that merely wait for a peer are victims of those that do not.
    polling = ("poll", "lock_file")
    culprits = [n for n in culprits if situation.conduct(n).reason not in polling] or culprits
    first = situation.conduct(culprits[0])
    advice, suspect = portrait.next_step(situation, culprits[0])
    state = (
        f"never {agree(culprits, 'exits', 'exit')}, held"
        if first.reason == "exit"
        else f"{agree(culprits, 'is', 'are')} blocked"
    )
    everyone = len(culprits) == situation.snapshot.world_size > 1
    subject = (
        ("both ranks" if len(culprits) == 2 else f"all {len(culprits):,} ranks")
        if everyone
        else who(situation, culprits)
    )
    return conclude(
        situation,
        "blocked",
        culprits,
        f"{subject} {state}{portrait.where(situation, culprits)}".removesuffix(", held"),
        portrait.describe(
            situation, candidates if len(culprits) < len(candidates) and not awaited else culprits
        ),
        advice,
        suspect,
        meetings=meetings,
        site=first.site,
        also_waiting=[] if awaited else candidates,
    )


def _shares_of_limit(
    situation: Situation, candidates: list[int], meetings: list[Meeting], awaited: bool
) -> dict[int, float]:
    """For how long each has been idle, as a share of the time after which that is a fault."""
    waited = situation.waited_seconds(candidates) if awaited else situation.watched_seconds
    nearest, seen = meetings[:8], situation.ranks.keys() - situation.unheard
    # The one that others wait for may itself wait, outside torch, for a rank that works or is
    # unseen.
    unseen = set(situation.roots) - seen if awaited else len(seen) < situation.snapshot.world_size
    quiet = (
        0
        if unseen
        else min(situation.conduct(n).idle_seconds for n in {*candidates, *situation.free})
    )
    shares = {}
    for number in candidates:
        conduct = situation.conduct(number)
        idle = min(conduct.idle_seconds, waited)
        if not awaited or (conduct.may_wait_for_a_peer and idle < situation.busy_limit(nearest)):
            idle = min(idle, quiet)
        if not _is_innocent(situation, number, awaited):
            shares[number] = idle / situation.stall_limit(nearest, conduct.pause(working=False))
    return shares


def _is_innocent(situation: Situation, number: int, awaited: bool) -> bool:
    rank, conduct = situation.ranks[number], situation.conduct(number)
    # With blocking synchronisation a rank is idle while its GPU works, as in a graph's replay.
    if situation.waits_for_gpu(number):
        return True
    if rank.process.phase != "starting" or awaited:
        return False
    staggering = conduct.main is None or (
        conduct.main.wait.kind == "sleep" and conduct.reason == "other"
    )
    return staggering or rank.process.world_size == 1


def _teardown(situation: Situation) -> Verdict | None:
    meetings = [m for m in situation.graph.stuck if m.op.name == stance.TEARDOWN_OP]
    culprits = [number for meeting in meetings for number in meeting.waiters]
    if not culprits or situation.together_seconds(culprits) < situation.stall_after:
        return None
    return conclude(
        situation,
        "blocked",
        culprits,
        f"{who(situation, culprits)} never {agree(culprits, 'returns', 'return')} from "
        "destroy_process_group",
        portrait.describe(situation, culprits),
        "Training is over, so the job can be ended once its checkpoint is safe. Delete "
        "CUDA graphs before destroying their groups.",
        "code",
        site=situation.conduct(culprits[0]).site,
        op=stance.TEARDOWN_OP,
    )
