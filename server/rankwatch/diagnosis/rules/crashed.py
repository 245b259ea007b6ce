"""A rank raised, exited or was killed first. Those that fail because of it are victims."""

import signal
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from rankwatch.diagnosis import places, quotes, stance
from rankwatch.diagnosis.endings import STOP_CODES, advice_on, how, is_interrupted, signature
from rankwatch.diagnosis.evidence import by_class, classes, conclude, who
from rankwatch.diagnosis.known_messages import recognise
from rankwatch.diagnosis.orders import with_inferred_orders
from rankwatch.diagnosis.situation import Situation
from rankwatch.diagnosis.snapshot import Rank
from rankwatch.diagnosis.verdict import Hold, Verdict
from rankwatch.diagnosis.wording import agree, ranks_text, shorten
from rankwatch.wire.observations import Ending, Op

GATHER_SECONDS = 0.4
SETTLE_SECONDS = 1.5
TOGETHER_SECONDS = 0.3
LEFT_ALONE_SECONDS = 1.5
_TEARDOWN = Op(stance.TEARDOWN_OP)

Role = Literal["failed", "left", "stopped", "peer_gone", "timeout", "mismatch"]


def check(situation: Situation) -> Verdict | Hold | None:
    endings = dict(_endings(situation))
    if not endings:
        return None
    if not situation.sees_signals:
        endings = with_inferred_orders(situation, endings)
    roles: dict[Role, list[Rank]] = defaultdict(list)
    for number, ending in endings.items():
        roles[_role(situation.ranks[number], ending)].append(situation.ranks[number])
    culprits = _first(situation, roles, endings)
    if not culprits:
        return _without_cause(situation, roles, endings)
    if not _is_settled(situation, culprits, endings):
        return Hold("waiting", f"{who(situation, [rank.number for rank in culprits])} ended")
    return _verdict(situation, culprits, roles, endings)


def _endings(situation: Situation) -> Iterator[tuple[int, Ending]]:
    begun = any(rank.process.phase != "starting" for rank in situation.ranks.values())
    for number, rank in situation.ranks.items():
        ending, inspection = rank.ending, rank.inspection
        if ending and rank.process.phase == "starting":
            # Until it joins, a process is a rank only by its launcher's variables.
            failed = ending.error or (begun and ending.code)
            if rank.process.world_size > 1 and (failed or (begun and rank.node.exit)):
                yield number, ending
        elif ending:
            yield number, ending
        elif inspection and (raised := inspection.handling) and inspection.call == _TEARDOWN:
            # On NCCL `finally: destroy_process_group()` waits for peers that wait for this rank.
            yield number, Ending(error=raised.error, frames=raised.frames)


def _ended_at(rank: Rank) -> float:
    return rank.ended_at if rank.ending else rank.still_since


def _role(rank: Rank, ending: Ending) -> Role:
    known = recognise(ending.error) if ending.error else None
    if ending.code == -signal.SIGABRT and not ending.frames:  # The reason is in the output.
        known = quotes.reason_for_abort(rank.node)
    if known and known.role not in ("cause", "stop"):
        return known.role
    # Ctrl-C reaches the whole command. An agent that sees signals knows when it did not.
    alone = is_interrupted(ending) and ending.first_to_fail and rank.node.sees_signals
    if ending.ordered or ending.dismissed or (known and known.role == "stop" and not alone):
        return (
            "left"
            if rank.process.phase == "left" and ending.dismissed and not ending.error
            else "stopped"
        )
    if ending.error:
        return "failed"
    if ending.code in STOP_CODES and not (ending.frames and ending.code < 0):
        told = any(quotes.known_on([rank.node], "stop"))
        return "failed" if ending.first_to_fail and not told else "stopped"
    # A script that has ended by itself can still be signalled while Python shuts down.
    return "failed" if ending.code and ending.code not in STOP_CODES else "left"


def _first(
    situation: Situation, roles: dict[Role, list[Rank]], endings: dict[int, Ending]
) -> list[Rank]:
    failed = sorted(roles["failed"], key=_ended_at)
    first_failure = _ended_at(failed[0]) if failed else float("inf")
    first_victim = min(map(_ended_at, roles["peer_gone"]), default=float("inf"))
    first_order = min(
        (_ended_at(r) for r in roles["stopped"] if endings[r.number].ordered), default=float("inf")
    )
    gave_up = min(map(_ended_at, roles["timeout"] + roles["mismatch"]), default=float("inf"))
    if min(first_order, gave_up) + TOGETHER_SECONDS < first_failure:
        failed = []  # A launcher kills what does not stop.
    if first_victim + TOGETHER_SECONDS < first_failure and first_victim < min(first_order, gave_up):
        leavers = [
            rank
            for rank in roles["left"]
            if _ended_at(rank) < first_victim + TOGETHER_SECONDS or rank.process.phase == "left"
        ]
        leavers += [r for r in situation.living if r.process.phase == "left" and not r.ending]
        if leavers:
            return leavers
    if failed:
        first = endings[failed[0].number]
        return [
            rank
            for rank in failed
            if signature(endings[rank.number]) == signature(first)
            and (first.frames or _ended_at(rank) - first_failure < 0.05)
        ]
    return _waited_for(situation, roles["left"] + roles["stopped"], endings)


def _waited_for(situation: Situation, ended: list[Rank], endings: dict[int, Ending]) -> list[Rank]:
    """Ranks that ended with no error, though others still need them."""
    found = []
    for rank in ended:
        meetings = situation.graph.awaited_in.get(rank.number, [])
        never_issued = any(m.op.p2p or (rank.counter(m.op.group) or 0) < m.op.seq for m in meetings)
        by_itself = _role(rank, endings[rank.number]) == "left"
        limit = LEFT_ALONE_SECONDS if by_itself and never_issued else situation.stall_after
        # After an order to stop, the rest of the job is given time to follow.
        stopping = not by_itself and rank.node.exit is None
        waited = min(situation.held_seconds(meetings[:1]), situation.since(rank.ended_at))
        if waited >= limit and not stopping:
            found.append(rank)
    return found


def _is_settled(situation: Situation, culprits: list[Rank], endings: dict[int, Ending]) -> bool:
    """The first alert is the one that people read, so wait a moment for the rest of the story."""
    age = situation.now - min(map(_ended_at, culprits))
    if situation.snapshot.final or age >= SETTLE_SECONDS:
        return True
    first = endings.get(culprits[0].number, Ending())
    heard = all(rank.ending or rank.number in situation.graph.ops for rank in situation.living)
    return age >= GATHER_SECONDS and heard and bool(first.error or first.code is not None)


def _aftermath(
    roles: dict[Role, list[Rank]], endings: dict[int, Ending], culprits: list[int]
) -> Iterator[str]:
    def describe(same: list[int]) -> Iterator[str]:
        ending = endings[same[0]]
        said = f": {shorten(ending.error, 200)}" if ending.error and not culprits else ""
        op = _op_in(ending)
        yield (
            f"{ranks_text(same)} {'then ' if culprits else ''}failed{op and f' in {op}'} as "
            f"{agree(same, 'a victim', 'victims')}: {how(ending)}{said}"
        )

    victims = [rank.number for role in ("peer_gone", "timeout") for rank in roles[role]]
    yield from by_class(classes(victims, lambda n: signature(endings[n])), describe)
    if rest := [n for n in endings if n not in {*victims, *culprits} and endings[n].code]:
        yield f"{ranks_text(rest)} {agree(rest, 'was', 'were')} ended afterwards"


def _op_in(ending: Ending) -> str:
    calls = [f.function for f in ending.frames if f.file.endswith("distributed_c10d.py")]
    return calls[-1] if calls else ""


def _verdict(
    situation: Situation,
    ranks: list[Rank],
    roles: dict[Role, list[Rank]],
    endings: dict[int, Ending],
) -> Verdict:
    culprits, first = [rank.number for rank in ranks], ranks[0]
    ending = endings.get(first.number, Ending())
    alone = len(culprits) < situation.snapshot.world_size
    facts = [
        f"rank {first.number}{f' (pid {first.process.pid})' if first.process.pid else ''} "
        f"{how(ending)}" + (", before any other rank ended" if alone else "")
    ]
    if ending.error:
        facts.append(ending.error)
    if len(ending.frames) > 1:
        facts.append(f"it was at {places.trail(ending.frames)}")
    if ending.last_seen:
        facts.append(f"a moment before, it was at {places.trail((ending.last_seen,))}")
    lingers = situation.now - _ended_at(first) >= SETTLE_SECONDS or not situation.ended - set(
        culprits
    )
    if (
        first.ending
        and not first.ending.gone
        and ending.error
        and lingers
        and situation.graph.meetings
    ):
        facts.append("its process was still there, so its launcher had not noticed")
    victims = [rank.number for rank in roles["peer_gone"] + roles["timeout"]]
    meetings = situation.graph.behind(culprits)
    advice, suspect = advice_on(ending, first.node.name or "its node")
    summary = (
        f"{who(situation, culprits)} "
        f"{how(ending).replace('was ', agree(culprits, 'was ', 'were '))}"
    )
    return conclude(
        situation,
        "crashed",
        culprits,
        summary
        + (" while the others went on" if alone and not ending.error and not ending.code else ""),
        [*facts, *_aftermath(roles, endings, culprits)],
        advice,
        suspect,
        meetings=meetings,
        site=places.site(ending.frames),
        also_waiting=victims,
        op=None if meetings else next(filter(None, (_op_in(endings[n]) for n in victims)), None),
    )


def _without_cause(
    situation: Situation, roles: dict[Role, list[Rank]], endings: dict[int, Ending]
) -> Verdict | None:
    """Only victims have ended. What they waited for is for other rules, while any rank is left."""
    victims = roles["mismatch"] + roles["peer_gone"] + roles["timeout"]
    if not victims or any(endings[rank.number].ordered for rank in roles["stopped"] + victims):
        return None
    age = situation.now - min(map(_ended_at, victims))
    final = situation.snapshot.final
    numbers = [rank.number for rank in victims]
    if roles["mismatch"] and (final or age >= GATHER_SECONDS):
        reporter = roles["mismatch"][0]
        ending = endings[reporter.number]
        facts = [
            f"rank {reporter.number} noticed, and {how(ending)}; it need not be the odd one",
            *filter(None, [ending.error]),
        ]
        summary = "the ranks passed different ops or sizes to one collective"
        advice = (
            "Run again with TORCH_DISTRIBUTED_DEBUG=DETAIL, which prints each rank's op and shapes."
        )
        return conclude(
            situation,
            "mismatch",
            [],
            summary,
            [*facts, *_aftermath(roles, endings, [])],
            advice,
            "code",
            also_waiting=numbers,
        )
    stopping = roles["stopped"] and min(map(_ended_at, roles["stopped"])) < min(
        map(_ended_at, victims)
    )
    if stopping or situation.unheard or not (final or age >= situation.stall_after):
        return None
    return conclude(
        situation,
        "unexplained",
        [],
        f"{who(situation, numbers)} lost contact with {agree(numbers, 'its', 'their')} "
        "peers, and no rank failed first",
        _aftermath(roles, endings, []),
        "Check the network between the nodes, and the ranks that did not complain.",
        "unknown",
        also_waiting=numbers,
    )
