"""The culprit works, but has held the others up for long."""

from rankwatch.diagnosis import portrait
from rankwatch.diagnosis.evidence import conclude, who
from rankwatch.diagnosis.rules.blocked import suspects
from rankwatch.diagnosis.situation import Situation
from rankwatch.diagnosis.snapshot import Pause
from rankwatch.diagnosis.verdict import Verdict
from rankwatch.diagnosis.wording import agree, duration


def _holders(situation: Situation) -> list[int]:
    return suspects(situation) if situation.graph.meetings else []


def _works(situation: Situation, number: int) -> bool:
    conduct = situation.conduct(number)
    if situation.ranks[number].pulse.standstill is None or number in situation.vague:
        return True
    return conduct.work is not None and conduct.idle_seconds < situation.stall_after


def check(situation: Situation) -> Verdict | None:
    culprits = [number for number in _holders(situation) if _works(situation, number)]
    if not culprits:
        return None
    meetings = situation.behind(culprits)
    held, conduct = situation.held_seconds(meetings), situation.conduct(culprits[0])
    if held < situation.busy_limit(meetings, conduct.pause(working=True)):
        return None
    advice = (
        "If this work is expected, raise the group's timeout and --busy-after. If not, look "
        "for a loop that never ends"
    )
    return conclude(
        situation,
        "slow",
        culprits,
        f"{who(situation, culprits)} {agree(culprits, 'has', 'have')} kept the others waiting for"
        f" {duration(held)}, busy{portrait.where(situation, culprits)}",
        portrait.describe(situation, culprits),
        advice + (f" at {conduct.site}." if conduct.site else "."),
        "code",
        meetings=meetings,
        site=conduct.site,
    )


def pauses(situation: Situation) -> dict[Pause, float]:
    """The pauses in progress that are long enough to raise a threshold, if the job comes back."""
    found: dict[Pause, float] = {}
    numbers = [number for number in suspects(situation) if situation.ranks[number].inspection]
    if not numbers:
        return found
    meetings = situation.behind(numbers)
    held = situation.held_seconds(meetings)
    for number in numbers[:64]:
        conduct = situation.conduct(number)
        if conduct.idle_seconds > situation.stall_after / 2 and not situation.waits_for_gpu(number):
            found[conduct.pause(working=False)] = conduct.idle_seconds
        elif conduct.working and held > situation.busy_limit(meetings) / 2:
            found[conduct.pause(working=True)] = held
    return {pause: seconds for pause, seconds in found.items() if pause.site}
