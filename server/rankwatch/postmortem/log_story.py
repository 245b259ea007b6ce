"""Turns a log's facts into a sketch of the job. The rank that reports a timeout is a waiter."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from rankwatch.diagnosis.known_messages import recognise
from rankwatch.diagnosis.stance import UNNAMED_OP
from rankwatch.postmortem.log_facts import Exit, LogFacts, Raise, Timeout
from rankwatch.postmortem.prefixes import Speaker
from rankwatch.postmortem.sketch import Sketch
from rankwatch.probe.groups import DEFAULT_TIMEOUT_SECONDS, runs_of
from rankwatch.wire.observations import Ending, Group, Op, Startup

DEFAULT = "0"
# Ranks of one group time out within a few ops of each other.
SAME_GROUP_OPS = 4
LAST_WORDS_BYTES = 2000
_LONG = 1e5
# Ranks' tracebacks reach a log in any order, and before their launchers notice anything.
_RAISED_AT, _EXITED_AT, _VICTIM_AT = 0, 10, 5000
_OP_NAMES = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}


def add_log(sketch: Sketch, facts: LogFacts) -> None:
    # Where srun starts a launcher on each node, its tasks are nodes and not ranks.
    has_launcher = any(not exit.by_srun for exit in facts.exits.values())
    speakers = [*facts.raises, *(timeout.speaker for timeout in facts.timeouts.values())]
    tasks_are_ranks = not has_launcher and all(
        s.rank in (None, s.task) for s in speakers if s.task is not None
    )

    def rank_of(speaker: Speaker) -> int | None:
        return speaker.task if speaker.rank is None and tasks_are_ranks else speaker.rank

    exits = [exit for exit in facts.exits.values() if tasks_are_ranks or not exit.by_srun]
    sketch.hosts |= {rank: s.host for s in speakers if s.host and (rank := rank_of(s)) is not None}
    sketch.hosts |= {exit.rank: exit.host for exit in exits if exit.host}
    sketch.world_size = max(
        sketch.world_size, facts.world_size, *(rank + 1 for rank in sketch.hosts)
    )
    sketch.lines += [
        (rank_of(speaker), speaker.host, text) for speaker, text in facts.known.values()
    ]
    sketch.lost_nodes = sorted(facts.failed_nodes)
    if facts.failed_nodes or (not facts.timeouts and _add_startups(sketch, facts)):
        return
    raises = {rank_of(speaker): each[-1] for speaker, each in facts.raises.items() if each}
    _add_waits(
        sketch, facts, {timeout: rank_of(timeout.speaker) for timeout in facts.timeouts.values()}
    )
    _add_endings(sketch, facts, raises, exits)


def _add_startups(sketch: Sketch, facts: LogFacts) -> bool:
    """A name with no IPv6 address is warned of in healthy jobs too, so that alone is no fault."""
    for host, (master, reason, offset) in facts.unresolved.items():
        if (
            facts.unreached
            or facts.incomplete
            or (facts.size - offset < LAST_WORDS_BYTES and not facts.raises)
        ):
            sketch.startups[host] = Startup(_LONG, master, "unresolved", reason)
    own_failure = any(not recognise(each[-1].error) for each in facts.raises.values() if each)
    if not sketch.startups and not own_failure:
        for host, master in facts.unreached.items():
            sketch.startups[host] = Startup(
                _LONG, master, "timeout", f"timed out while connecting to {master}"
            )
        if facts.incomplete and not facts.unreached:
            sketch.startups[""] = Startup(_LONG, "", "timeout", facts.incomplete)
    return bool(sketch.startups)


def _op(facts: LogFacts, timeout: Timeout, group: str) -> Op:
    name = timeout.op.lower().strip("_").removesuffix("_base")
    sizes = "" if timeout.elements is None else f"{timeout.elements:,} elements"
    frames = facts.sites.get(timeout.speaker, ())
    if name in ("send", "recv", "coalesced"):  # Each rank numbers its own transfers.
        return Op(f"{name} #{timeout.seq}", frames=frames)
    return Op(
        _OP_NAMES.get(name, name),
        group,
        timeout.seq,
        sizes=sizes,
        elements=timeout.elements or 0,
        frames=frames,
    )


def _by_group(facts: LogFacts, ranks: dict[Timeout, int | None]) -> dict[str, dict[int, Timeout]]:
    """Each rank's first timeout. Those with no tag are the default group's only if they fit one."""
    untagged = {t: rank for t, rank in ranks.items() if (t.speaker, t.seq) not in facts.groups}
    seqs = [timeout.seq for timeout in untagged] or [0]
    locals_repeat = len({t.tag.local for t in untagged}) < len(
        {(t.tag.local, t.seq, t.op) for t in untagged}
    )
    renumbered = any(rank not in (None, timeout.tag.local) for timeout, rank in untagged.items())
    one_group = max(seqs) - min(seqs) <= SAME_GROUP_OPS and not locals_repeat and not renumbered
    by_group: dict[str, dict[int, Timeout]] = defaultdict(dict)
    for timeout, rank in sorted(ranks.items(), key=lambda item: item[0].offset):
        group = facts.groups.get((timeout.speaker, timeout.seq), DEFAULT if one_group else "")
        # With no prefix, the rank in a message is the global one only in the default group.
        rank = timeout.tag.local if rank is None else rank
        if rank is not None and not any(rank in others for others in by_group.values()):
            by_group[group][rank] = timeout
    return by_group


def _add_waits(sketch: Sketch, facts: LogFacts, ranks: dict[Timeout, int | None]) -> None:
    by_group = _by_group(facts, ranks)
    for group, timeouts in by_group.items():
        ops = {rank: _op(facts, timeout, group) for rank, timeout in timeouts.items()}
        one_place = len({op.seq for op in ops.values()}) == 1
        # A log does not list another group's members, so it can show a mismatch but nobody missing.
        if group not in ("", DEFAULT) and one_place and len({op.name for op in ops.values()}) > 1:
            sketch.groups[group] = _group(group, group, sorted(ops))
        elif group != DEFAULT:
            ops = {rank: replace(op, group="") for rank, op in ops.items()}
        sketch.ops |= {rank: ([op], []) for rank, op in ops.items()}
    waits = [op for pending, _ in sketch.ops.values() for op in pending if op.group == DEFAULT]
    if waits and len(by_group) == 1:
        _add_bystanders(sketch, facts, min(waits, key=lambda op: op.seq))
    if facts.absent and not waits:
        first = next(rank for rank in range(len(facts.absent) + 1) if rank not in facts.absent)
        sketch.ops.setdefault(first, ([Op(UNNAMED_OP)], []))
    sketch.ops |= {rank: ([], []) for rank in facts.absent}
    if waits:
        _add_default_group(sketch, facts, waits)


def _group(key: str, name: str, members: Sequence[int]) -> Group:
    return Group(key, name, "nccl", tuple(runs_of(members)), DEFAULT_TIMEOUT_SECONDS)


def _add_default_group(sketch: Sketch, facts: LogFacts, waits: list[Op]) -> None:
    """The highest rank in a log is only a lower bound of the world, so the members may be open."""
    size = max(sketch.world_size, max(sketch.ops) + 1)
    gaps = size - len(sketch.ops)
    whole = not gaps and size == facts.world_size
    missed = 0 < gaps <= size / 4 or any(not pending for pending, _ in sketch.ops.values())
    disagree = not gaps and len({(op.name, op.seq, op.elements) for op in waits}) > 1
    if whole or missed or disagree:
        sketch.groups[DEFAULT] = _group(DEFAULT, "default", range(size))
    else:
        for pending, _ in sketch.ops.values():
            pending[:] = [replace(op, group="") for op in pending]


def _add_bystanders(sketch: Sketch, facts: LogFacts, op: Op) -> None:
    """Ranks that did not time out log the default group's counters.

    Only `enqueued` can be trusted.
    """
    for (speaker, local), (enqueued, _) in facts.counters.items():
        rank = local if speaker.rank is None else speaker.rank
        if rank is not None and rank not in sketch.ops and op.seq:
            entered = op.seq <= enqueued < 2**62
            sketch.ops[rank] = [Op(UNNAMED_OP, DEFAULT, op.seq)] if entered else [], []


def _is_victims(error: str) -> bool:
    known = recognise(error)
    return known is not None and known.role != "cause"


def _add_endings(
    sketch: Sketch, facts: LogFacts, raises: dict[int | None, Raise], exits: list[Exit]
) -> None:
    """After a timeout or an order to stop, every rank ends, and how says nothing."""
    timed_out = min((timeout.offset for timeout in facts.timeouts.values()), default=None)
    over = min(
        (at for at in (timed_out, facts.stopped_at) if at is not None), default=facts.size + 1
    )
    exited = {exit.rank: exit for exit in exits}
    unsigned = raises.pop(None, None)
    if unsigned:  # Old torch has no prefixes, so the launcher's first failure is the best guess.
        first = next(
            (e.rank for e in exits if e.first and e.code == 1 and e.rank not in raises), None
        )
        own = [
            each
            for s, many in facts.raises.items()
            if s.rank is None
            for each in many
            if not _is_victims(each.error)
        ]
        if first is not None:
            raises[first] = own[0] if own else unsigned
    for rank, raised in raises.items():
        victim, exit = _is_victims(raised.error), exited.get(rank or 0)
        # A traceback may be of an exception that was handled. Then the log goes on, with no exit.
        fatal = (
            exit is not None
            or facts.size - raised.offset < 1 << 16
            or len(raises) > 1
            or timed_out is not None
        )
        if (
            rank is not None
            and fatal
            and rank not in sketch.ops
            and (raised.offset < over or (timed_out is not None and not victim))
        ):
            ending = Ending(
                gone=True,
                code=exit.code if exit else None,
                error=raised.error,
                frames=raised.frames,
            )
            sketch.endings[rank] = ending, _VICTIM_AT if victim else _RAISED_AT
    order = {offset: index for index, offset in enumerate(sorted({exit.offset for exit in exits}))}
    for exit in exits:
        if exit.rank not in sketch.endings and exit.offset < over:
            ending = Ending(
                gone=True,
                code=exit.code,
                first_to_fail=exit.first,
                dismissed=not exit.first and not exit.by_srun and exit.code == -15,
            )
            sketch.endings[exit.rank] = (
                ending,
                _EXITED_AT + (0 if exit.first else 1 + min(order[exit.offset], 1000)),
            )
    if timed_out is not None:
        sketch.endings = {
            rank: ended for rank, ended in sketch.endings.items() if not _is_victims(ended[0].error)
        }
