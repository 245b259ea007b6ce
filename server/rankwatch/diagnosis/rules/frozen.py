"""The culprit is stopped by a signal, or stays in uninterruptible sleep."""

from rankwatch.diagnosis import places, portrait
from rankwatch.diagnosis.evidence import conclude, who
from rankwatch.diagnosis.situation import Situation
from rankwatch.diagnosis.snapshot import Rank
from rankwatch.diagnosis.verdict import Verdict
from rankwatch.diagnosis.wording import agree, duration


def _frozen_seconds(situation: Situation, rank: Rank) -> float:
    standstill = rank.pulse.standstill
    if standstill is None or rank.pulse.state not in ("T", "D"):
        return 0
    seconds = min(standstill.state_seconds, situation.still_seconds(rank.number))
    if rank.pulse.state == "T":
        return seconds
    # A rank that reads large files is mostly in D too, but it moves data and wakes up.
    return 0 if standstill.polls else min(seconds, situation.conduct(rank.number).idle_seconds)


def check(situation: Situation) -> Verdict | None:
    seconds = {r.number: s for r in situation.living if (s := _frozen_seconds(situation, r))}
    if not seconds:
        return None
    culprits = sorted(seconds)
    meetings = situation.graph.behind(culprits)
    limit = situation.stall_limit(meetings)
    others_go_on = any(situation.conduct(n).working for n in situation.free if n not in seconds)
    if max(seconds.values()) < limit or (others_go_on and not meetings):
        return None
    culprits = [number for number in culprits if seconds[number] >= limit / 2]
    first = situation.ranks[culprits[0]]
    stack = situation.main_stack(first.number)
    if first.pulse.state == "T":
        state = "stopped by a signal"
        facts = [
            f"rank {first.number} (pid {first.process.pid}) has been stopped for "
            f"{duration(seconds[first.number])}" + (f" at {places.trail(stack)}" if stack else "")
        ]
        advice = (
            f"`kill -CONT {first.process.pid}` on {first.node.name} resumes it. Then find what "
            "sent SIGSTOP."
        )
    else:
        state = "in uninterruptible sleep"
        facts = list(portrait.describe(situation, culprits))
        advice = (
            f"The kernel on {first.node.name} is stuck in storage or a driver: read `dmesg` "
            "there, and drain the node."
        )
    site = places.site(stack)
    return conclude(
        situation,
        "frozen",
        culprits,
        f"{who(situation, culprits)} {agree(culprits, 'is', 'are')} "
        f"{state}{site and f' at {site}'}",
        facts,
        advice,
        "environment" if first.pulse.state == "T" else "hardware",
        meetings=meetings,
        site=site,
    )
