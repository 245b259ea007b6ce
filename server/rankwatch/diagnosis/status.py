"""The state of a job that has no verdict, and a line on what it is doing."""

from rankwatch.diagnosis import portrait
from rankwatch.diagnosis.evidence import who
from rankwatch.diagnosis.rules.blocked import suspects
from rankwatch.diagnosis.situation import Situation
from rankwatch.diagnosis.verdict import State
from rankwatch.diagnosis.wording import duration, names_text, printable, ranks_text

WORTH_SHOWING_SECONDS = 2.0


def status(situation: Situation) -> tuple[State, str]:
    nodes = situation.snapshot.nodes
    unheard = [node for node in nodes if situation.is_unheard(node)]
    if unheard and all(node.exit or situation.is_unheard(node) for node in nodes):
        silent = min(situation.since(node.heard_at) for node in unheard)
        if silent >= situation.stall_after:
            return "lost", f"no word from any node for {duration(silent)}"
    note = f"the agent on {names_text(node.name for node in unheard)} is silent" if unheard else ""
    if all(rank.process.phase in ("starting", "joining") for rank in situation.ranks.values()):
        return "starting", note or ("the ranks are joining" if situation.ranks else "no ranks yet")
    held = situation.held_seconds(situation.graph.meetings)
    if held >= WORTH_SHOWING_SECONDS:
        seen = suspects(situation)
        if not seen:
            return (
                "waiting",
                note or f"{ranks_text(situation.graph.ops)} waiting for {duration(held)}",
            )
        doing = "busy" if any(situation.conduct(number).working for number in seen) else "idle"
        where = portrait.where(situation, seen)
        return "waiting", printable(
            f"waiting {duration(held)} for {who(situation, seen)}, {doing}{where}"
        )
    if situation.living and all(rank.pulse.standstill for rank in situation.living):
        still = min(situation.still_seconds(rank.number) for rank in situation.living)
        if still >= WORTH_SHOWING_SECONDS:
            note = note or f"no collective for {duration(still)}"
    return "running", note
