"""The job advances, but one rank, slower than its like, makes the steps longer.

The others wait for it, so it is the one that waits least. No clocks are compared.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import attrgetter
from statistics import median_high

from rankwatch.diagnosis import places
from rankwatch.diagnosis.evidence import conclude, who
from rankwatch.diagnosis.situation import Situation
from rankwatch.diagnosis.snapshot import Rank
from rankwatch.diagnosis.verdict import Verdict
from rankwatch.diagnosis.wording import agree, ranks_text
from rankwatch.wire.observations import Frame, ranks_in

WINDOWS = (5, 15)
"""Blocks of samples. A gross straggler shows in few, and a slight one takes more."""
PROFILED_BLOCKS = 3
MIN_GAP = 1 / 6
"""Peers that lose a sixth of their time have steps that are a fifth longer."""
MIN_SIGMAS = 5.0
_WAITS, _SAMPLES, _JOINED_EARLY, _P2P = map(attrgetter, ("waits", "samples", "joined_early", "p2p"))
_SAME_WORK = re.compile(r"(?:^|_)(?:dp|tp|fsdp|data_parallel|tensor_model_parallel)(?:_|$)", re.I)


def check(situation: Situation) -> Verdict | None:
    if not situation.snapshot.weigh_paces:
        return None
    ranks = {
        rank.number: rank
        for rank in situation.living
        if len(rank.paces) >= WINDOWS[0] and not rank.ending and not rank.pulse.standstill
    }
    if len(ranks) < 2:
        return None
    for window in WINDOWS:
        shares = {
            number: sum(map(_WAITS, paces)) / sum(map(_SAMPLES, paces))
            for number, rank in ranks.items()
            if len(paces := rank.paces[-window:]) == window and not any(map(_JOINED_EARLY, paces))
        }
        if not shares or max(shares.values()) - min(shares.values()) < MIN_GAP:
            continue
        found: dict[int, tuple[float, list[int]]] = {}
        for members in _likes(situation, ranks):
            peers = [number for number in members if number in shares]
            usual = median_high([shares[number] for number in peers] or [0.0])
            for number in peers:
                if usual - shares[number] >= MIN_GAP and _is_steady(
                    ranks, number, peers, usual, window
                ):
                    found.setdefault(number, (usual, peers))
        if found:
            return _verdict(situation, found, shares)
    return None


def _likes(situation: Situation, ranks: dict[int, Rank]) -> Iterator[list[int]]:
    """Sets of ranks that should do the same work. A pipeline's stages need not."""
    transfers = any(any(map(_P2P, rank.paces)) for rank in ranks.values())
    peers = {number: set(rank.paces[-1].peers) for number, rank in ranks.items() if transfers}
    has_peers = any(peers.values())
    for group in situation.snapshot.groups.values():
        members = ranks_in(group.runs)
        if transfers and not _SAME_WORK.search(group.name):
            inside = set(members)
            if not has_peers or any(peers.get(n, set()) & inside for n in members):
                continue
        # Ranks in different numbers of groups have different roles.
        by_role = defaultdict(list)
        for number in members:
            if number in ranks:
                by_role[len(ranks[number].process.groups)].append(number)
        yield from by_role.values()


def _is_steady(
    ranks: dict[int, Rank], number: int, peers: list[int], usual: float, window: int
) -> bool:
    """The gap must be far beyond sampling noise, and in every block, unlike a checkpoint."""
    paces = ranks[number].paces[-window:]
    samples = sum(pace.samples for pace in paces)
    own = sum(pace.waits for pace in paces) / samples
    variance = own * (1 - own) + usual * (1 - usual) / min(len(peers) - 1, 8)
    if usual - own < MIN_SIGMAS * math.sqrt(variance / samples):
        return False
    sample = [ranks[peer].paces[-window:] for peer in peers[:33] if peer != number]
    gaps = [
        median_high([theirs[index].waits / max(1, theirs[index].samples) for theirs in sample])
        - pace.waits / max(1, pace.samples)
        for index, pace in enumerate(paces)
    ]
    return sorted(gaps)[window // 6] >= (usual - own) / 3


def _profile(rank: Rank) -> Counter[Frame]:
    paces = rank.paces[-PROFILED_BLOCKS:]
    samples = max(1, sum(pace.samples for pace in paces))
    percents: Counter[Frame] = Counter()
    for pace in paces:
        percents.update(dict(pace.lines))
    return Counter({frame: round(100 * count / samples) for frame, count in percents.items()})


def _verdict(
    situation: Situation, found: dict[int, tuple[float, list[int]]], shares: dict[int, float]
) -> Verdict:
    culprits = sorted(found)
    worst = min(culprits, key=shares.__getitem__)
    usual, peers = found[worst]
    others = [number for number in peers if number not in found]
    gap = min(usual - shares[worst], 0.99)
    facts = [
        f"rank {worst} waits for others {shares[worst]:.0%} of the time, and "
        f"{ranks_text(others)} {usual:.0%}"
    ]
    own, theirs = (_profile(situation.ranks[number]) for number in (worst, others[0]))
    site = ""
    for frame, _ in (own - theirs).most_common(1):
        site = places.place(frame)
        facts.append(
            f"its extra time goes to {places.trail((frame,))}: {own[frame]}% of its time, "
            f"against {theirs[frame]}% on rank {others[0]}"
        )
    return conclude(
        situation,
        "straggler",
        culprits,
        f"{who(situation, culprits)} {agree(culprits, 'is', 'are')} slow, which makes steps about"
        f" {gap / (1 - gap):.0%} longer{site and f', at {site}'}",
        facts,
        "If that line does the same work on every rank, check this node for throttling, "
        "slow storage or other processes. If not, balance the work.",
        "unknown",
        site=site,
        also_waiting=others,
    )
