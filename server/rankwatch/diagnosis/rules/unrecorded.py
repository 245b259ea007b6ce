"""Every rank waits for its GPU in work that no recorder shows: a CUDA graph or a custom kernel."""

from rankwatch.diagnosis import places
from rankwatch.diagnosis.evidence import conclude
from rankwatch.diagnosis.situation import Situation
from rankwatch.diagnosis.verdict import Verdict
from rankwatch.diagnosis.wording import duration


def check(situation: Situation) -> Verdict | None:
    if situation.graph.meetings or situation.free or situation.unheard or not situation.on_gpu:
        return None
    numbers = [rank.number for rank in situation.living]
    waited = min(map(situation.device_seconds, numbers), default=0.0)
    # One call can wait for a long queue of healthy steps, so this takes as long as `slow` does.
    if waited < situation.busy_limit([]):
        return None
    return conclude(
        situation,
        "unexplained",
        [],
        f"every rank has waited for its GPU for {duration(waited)}, in work that no recorder shows",
        ["no rank has run any Python in that time, and no op's timeout will end this wait"],
        "A CUDA graph or a custom kernel hangs. Look for Xid errors in `dmesg`, and run again "
        "without graphs, so that the ops are recorded.",
        "unknown",
        site=places.site(situation.main_stack(numbers[0])),
    )
