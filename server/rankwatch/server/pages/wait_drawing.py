"""Who waits for whom, drawn as rows of rank sets with arrows in the margin."""

from dataclasses import dataclass

from rankwatch.server.records import Incident

ROW, MARGIN, MAX_ROWS = 60, 64, 10


@dataclass
class Party:
    ranks: set[int]
    culprit: bool
    op: str
    awaited: set[int]


@dataclass
class Drawing:
    parties: list[Party]
    arrows: list[str]
    width: int
    height: int


def draw(incident: Incident) -> Drawing | None:
    culprits = set(incident.culprits)
    parties = [
        Party(ranks, guilty, link.op, set(link.awaited))
        for link in incident.links
        for guilty, ranks in (
            (True, set(link.waiters) & culprits),
            (False, set(link.waiters) - culprits),
        )
        if ranks
    ]
    if not parties:
        return None
    if roots := culprits.difference(*(party.ranks for party in parties)):
        parties.insert(0, Party(roots, True, "", set()))
    parties = sorted(parties, key=lambda party: not party.culprit)[:MAX_ROWS]
    arrows = []
    for source, waiter in enumerate(parties):
        for target, awaited in enumerate(parties):
            if source != target and not waiter.awaited.isdisjoint(awaited.ranks):
                # Arrows down bend wider than arrows up, so that a cycle shows as one.
                bend = max(0, MARGIN - 30 - 12 * abs(source - target) - 20 * (target > source))
                start, end = ROW * source + ROW // 2 - 10, ROW * target + ROW // 2 + 10
                arrows.append(f"M{MARGIN} {start}C{bend} {start} {bend} {end} {MARGIN - 4} {end}")
    return Drawing(parties, arrows, MARGIN, ROW * len(parties))
