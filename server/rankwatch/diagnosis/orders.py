"""An order to stop, where no agent sees the job's signals and only the ranks' ends show it."""

from msgspec.structs import replace

from rankwatch.diagnosis.endings import STOP_CODES, signature
from rankwatch.diagnosis.situation import Situation
from rankwatch.wire.observations import Ending


def with_inferred_orders(situation: Situation, endings: dict[int, Ending]) -> dict[int, Ending]:
    if _may_all_obey(situation, endings):
        return {number: replace(ending, ordered=True) for number, ending in endings.items()}
    first = min(endings, key=lambda number: situation.ranks[number].ended_at)
    most_signalled = 2 * sum(e.code in STOP_CODES for e in endings.values()) > len(situation.ranks)

    def inferred(ending: Ending) -> Ending:
        if ending.in_handler:  # After another rank's end, the signal is the launcher's.
            return replace(ending, ordered=endings[first].in_handler, dismissed=True)
        if most_signalled and ending.code in STOP_CODES:
            return replace(ending, first_to_fail=False)
        return ending

    return {number: inferred(ending) for number, ending in endings.items()}


def _may_all_obey(situation: Situation, endings: dict[int, Ending]) -> bool:
    """A handler may only set a flag. The ranks then exit alike, and leave nobody waiting."""
    exits = all(e.preemptible and not e.error and (e.code or 0) > 0 for e in endings.values())
    waited_for = any(number in situation.graph.awaited_in for number in endings)
    return exits and not waited_for and len(set(map(signature, endings.values()))) == 1
