"""Runs the rules in order. The first that has something to say decides."""

from collections.abc import Callable

from rankwatch.diagnosis.rules import (
    blocked,
    crashed,
    deadlock,
    device,
    frozen,
    mismatch,
    node_lost,
    paused,
    rendezvous,
    slow,
    straggler,
    transport,
    unexplained,
    unrecorded,
)
from rankwatch.diagnosis.situation import Situation
from rankwatch.diagnosis.snapshot import Snapshot
from rankwatch.diagnosis.status import status
from rankwatch.diagnosis.verdict import Assessment, Hold, State, Verdict

Rule = Callable[[Situation], Verdict | Hold | None]

RULES: tuple[Rule, ...] = (
    paused.check,
    crashed.check,
    mismatch.check,
    frozen.check,
    node_lost.check,
    rendezvous.check,
    device.check,
    deadlock.check,
    blocked.check,
    transport.check,
    slow.check,
    unrecorded.check,
    unexplained.check,
    straggler.check,
)
_STATES: dict[str, State] = {"slow": "waiting", "straggler": "running"}


def diagnose(snapshot: Snapshot, now: float) -> Assessment:
    situation = Situation(snapshot, now)
    texts = {id(m): situation.op_text(m.op) for m in situation.graph.meetings}
    waits = {number: texts[id(own[0])] for number, own in situation.graph.meetings_of.items()}
    for rule in RULES:
        match rule(situation):
            case Verdict() as verdict:
                state = _STATES.get(verdict.kind, "stalled")
                if not situation.living and situation.unheard:
                    state = "lost"
                return Assessment(state, verdict.summary, verdict, slow.pauses(situation), waits)
            case Hold(state, note):
                return Assessment(state, note, waits=waits)
    state, note = status(situation)
    return Assessment(state, note, None, slow.pauses(situation), waits)
