"""A node, or every node, fell silent. If the others still advance, only its agent is lost."""

from rankwatch.diagnosis import quotes
from rankwatch.diagnosis.evidence import conclude
from rankwatch.diagnosis.situation import Situation
from rankwatch.diagnosis.verdict import Hold, Verdict
from rankwatch.diagnosis.wording import agree, duration, names_text, ranks_text


def check(situation: Situation) -> Verdict | Hold | None:
    if situation.snapshot.source == "files":
        return _reported(situation)
    lost = sorted(situation.unheard - situation.ended)
    if not lost:
        return None
    nodes = quotes.distinct(situation.ranks[number].node for number in lost)
    names = {node.name for node in nodes}
    silent = min(situation.since(node.heard_at) for node in nodes)
    meetings = situation.behind(lost)
    survivors = [rank for rank in situation.living if not rank.ending]
    if survivors:
        # What can be seen comes first: these ranks may be well, and only their agent gone.
        seen_roots = set(situation.roots) & {rank.number for rank in survivors}
        idle = min((situation.conduct(n).idle_seconds for n in situation.free), default=silent)
        held = situation.waited_seconds(lost) if meetings or situation.vague else idle
        # The last report came up to a heartbeat before the node fell silent.
        if seen_roots or min(silent, held + 1) < situation.stall_limit(meetings):
            return None
    elif silent < situation.stall_after:
        return Hold("waiting", f"no word from {names_text(names)} for {duration(silent)}")
    elif situation.ended and all(_ended_well(situation, n) for n in situation.ended):
        return Hold("lost", f"the other ranks finished, but {names_text(names)} did not say so")
    facts = [
        f"nothing has come from {names_text(names)} for {duration(silent)}; "
        f"{agree(names, 'it runs', 'they run')} {ranks_text(lost)}"
    ]
    if not survivors and not situation.ended:
        facts.append(
            "no node of the job is heard, so the fault may also be on the way to this server"
        )
    return conclude(
        situation,
        "node_lost",
        lost,
        f"{names_text(names)} {agree(names, 'has', 'have')} fallen silent, with {ranks_text(lost)}",
        facts,
        f"Check that {names_text(names)} {agree(names, 'is', 'are')} up and reachable. If "
        f"not, restart the job without {agree(names, 'it', 'them')}.",
        "hardware",
        meetings=meetings,
        also_waiting=situation.ended,
    )


def _reported(situation: Situation) -> Verdict | None:
    nodes = [node for node in situation.snapshot.nodes if situation.is_unheard(node)]
    if not nodes:
        return None
    names = names_text(node.name for node in nodes)
    lost = [number for number, rank in situation.ranks.items() if situation.is_unheard(rank.node)]
    summary = f"the scheduler reports that {names} failed"
    return conclude(
        situation,
        "node_lost",
        lost,
        summary,
        [],
        f"Restart the job without {names}.",
        "hardware",
        nodes=nodes,
    )


def _ended_well(situation: Situation, number: int) -> bool:
    ending = situation.ranks[number].ending
    return ending is not None and (ending.ordered or not (ending.code or ending.error))
