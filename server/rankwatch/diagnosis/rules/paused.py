"""A job that somebody has paused on purpose is shown as such, and pages nobody."""

from rankwatch.diagnosis.evidence import who
from rankwatch.diagnosis.situation import Situation
from rankwatch.diagnosis.verdict import Hold
from rankwatch.diagnosis.wording import agree, names_text


def check(situation: Situation) -> Hold | None:
    nodes = [node.name for node in situation.snapshot.nodes if node.suspended and not node.exit]
    # Where no agent sees the scheduler's SIGTSTP, a suspension shows as every rank stopped.
    if len(situation.stopped) == len(situation.ranks) and not situation.sees_signals:
        nodes = [rank.node.name for rank in situation.living]
    if nodes:
        return Hold("suspended", f"suspended on {names_text(nodes)}")
    debugged = [
        rank.number
        for rank in situation.living
        if rank.inspection
        and (rank.number not in situation.graph.ops or rank.pulse.state == "t")
        and situation.conduct(rank.number).in_debugger
    ]
    if debugged:
        site = situation.conduct(debugged[0]).site
        note = f"{who(situation, debugged)} {agree(debugged, 'is', 'are')} in a debugger"
        return Hold("waiting", note + (site and f" at {site}"))
    return None
