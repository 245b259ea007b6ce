"""Turns what the diagnosis sees and says into records."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from datetime import timedelta

from rankwatch.diagnosis import places, snapshot
from rankwatch.diagnosis.conduct import is_loader_worker, wait_text
from rankwatch.diagnosis.endings import how
from rankwatch.diagnosis.machines import gpu_of
from rankwatch.diagnosis.situation import UNHEARD_SECONDS
from rankwatch.diagnosis.snapshot import Snapshot
from rankwatch.diagnosis.stance import last_finished
from rankwatch.diagnosis.verdict import WARNINGS, Assessment, Verdict
from rankwatch.server import records
from rankwatch.server.rank_table import RankTable, Row
from rankwatch.server.records import Dump, Gap, Incident, RankState, new_id, utc_now
from rankwatch.wire.observations import Inspection, Stack, Task, Wait

BUSY_CPU, BUSY_BYTES_PER_SECOND = 0.15, 1e5


def incident_of(verdict: Verdict, seen: Snapshot, job_name: str, job_id: str = "") -> Incident:
    now, watchdog = utc_now(), verdict.watchdog_seconds
    on_gpu = any(group.backend != "gloo" for group in seen.groups.values())
    return Incident(
        id=new_id(),
        job_id=job_id,
        job_name=job_name,
        kind=verdict.kind,
        severity="warning" if verdict.kind in WARNINGS else "critical",
        url=None,
        opened_at=now,
        resolved_at=None,
        culprits=list(verdict.culprits),
        culprit_nodes=list(verdict.culprit_nodes),
        waiting=list(verdict.waiting),
        op=verdict.op,
        summary=verdict.summary,
        evidence=list(verdict.evidence),
        advice=verdict.advice,
        suspect=verdict.suspect,
        site=verdict.site,
        links=[
            records.Link(list(link.waiters), link.op, list(link.awaited)) for link in verdict.links
        ],
        began_at=now - timedelta(seconds=min(verdict.stalled_seconds, 1e8)),
        watchdog_at=now + timedelta(seconds=watchdog) if watchdog and 0 < watchdog < 1e8 else None,
        gpus=seen.world_size if on_gpu and verdict.kind != "straggler" else 0,
    )


def _state(rank: snapshot.Rank, waits: bool, now: float) -> RankState:
    pulse = rank.pulse
    if rank.ending:
        return (
            "failed"
            if rank.ending.error or (rank.ending.code and not rank.ending.ordered)
            else "ended"
        )
    if rank.node.exit:
        return "ended"
    if pulse.state == "T" or rank.node.suspended:
        return "stopped"
    if now - rank.node.heard_at > UNHEARD_SECONDS:
        return "silent"
    if waits:
        return "waiting"
    if rank.process.phase in ("starting", "joining"):
        return "starting"
    if pulse.standstill is None:
        return "advancing"
    return (
        "busy" if pulse.cpu > BUSY_CPU or pulse.bytes_per_second > BUSY_BYTES_PER_SECOND else "idle"
    )


def ranks_of(
    seen: Snapshot, assessment: Assessment, culprits: Collection[int], now: float
) -> RankTable:
    names = {key: group.name for key, group in seen.groups.items()}
    waits, rows = assessment.waits, []
    for number in sorted(seen.ranks):
        rank, op = seen.ranks[number], waits.get(number, "")
        node, pulse, groups = rank.node, rank.pulse, rank.process.groups
        counted = len(groups) == len(pulse.counters)  # A new group is listed before it is counted.
        rows.append(
            Row(
                number,
                node.name,
                pulse.pid,
                _state(rank, bool(op), now),
                number in culprits,
                op or (_last_op(rank, names) if rank.ending or rank.inspection else ""),
                pulse.still_seconds,
                pulse.cpu,
                pulse.bytes_per_second,
                gpu.name if node.hardware.gpus and (gpu := gpu_of(rank)) else "",
                groups if counted else (),
                pulse.counters if counted else (),
            )
        )
    return RankTable(rows, names)


def _last_op(rank: snapshot.Rank, names: Mapping[str, str]) -> str:
    """An op's name is known only in a standstill, because an advancing rank is not asked."""
    if rank.ending:
        return how(rank.ending)
    op = last_finished(rank)
    return f"after {op.name} #{op.seq} of group {names.get(op.group, op.group)}" if op else ""


def nodes_of(seen: Snapshot) -> list[records.Node]:
    """Of the agents that share a node's name, one that failed speaks for it."""
    named = {n.name: n for n in sorted(seen.nodes, key=lambda n: bool(n.exit and n.exit.code))}
    return [
        records.Node(name, node.exit.code if node.exit else None, dict(node.facts))
        for name, node in sorted(named.items())
    ]


def _task_name(task: Task, role: str) -> str:
    if role == "main thread":
        return role
    return "DataLoader worker" if is_loader_worker(task) else f"{role} {task.name}"


def dump_of(
    job_id: str, seen: Snapshot, asked: Collection[int], answers: Mapping[int, Inspection]
) -> Dump:
    """Ranks with the same stack share one entry."""
    # The wire makes equal stacks one object, whose identity is much quicker to compare.
    copies: dict[object, tuple[Task, str, list[int]]] = {}
    alike: dict[tuple[str, Wait, bool, Stack], set[int]] = defaultdict(set)
    gaps: dict[str, list[int]] = defaultdict(list)
    for number in sorted(asked):
        inspection, has_stack = answers.get(number), False
        for task in inspection.tasks if inspection else ():
            if inspection and task.frames:
                role = "thread" if task.pid == inspection.pid else "child"
                role = "main thread" if task.tid == (inspection.trainer or inspection.pid) else role
                key = id(task.frames), role, task.name, task.wait, task.holds_gil
                (copies.get(key) or copies.setdefault(key, (task, role, [])))[2].append(number)
                has_stack = True
        if has_stack:
            continue
        rank = seen.ranks.get(number)
        if rank and rank.ending and rank.ending.frames:
            alike["main thread", Wait(""), False, rank.ending.frames].add(number)
        else:
            reason = "it has ended" if rank and rank.ending else "it did not answer"
            reason = inspection.unseen[0] if inspection and inspection.unseen else reason
            gaps[reason if rank else "no agent reports it"].append(number)
    for task, role, numbers in copies.values():
        alike[_task_name(task, role), task.wait, task.holds_gil, task.frames].update(numbers)
    stacks = [
        records.Stack(
            sorted(ranks),
            name,
            wait_text(Task(0, 0, name, wait=wait)),
            holds_gil,
            [records.Frame(f.file, f.line, f.function) for f in places.own_part(frames)],
        )
        for (name, wait, holds_gil, frames), ranks in alike.items()
    ]
    stacks.sort(
        key=lambda stack: (
            stack.task != "main thread",
            len(stack.ranks),
            stack.ranks[0],
            stack.task,
        )
    )
    return Dump(
        new_id(),
        job_id,
        utc_now(),
        len(asked),
        len(asked) - sum(map(len, gaps.values())),
        stacks,
        [Gap(r, why) for why, r in gaps.items()],
    )


def evidence_of(job_id: str, seen: Snapshot) -> Dump:
    answers = {number: rank.inspection for number, rank in seen.ranks.items() if rank.inspection}
    return dump_of(job_id, seen, range(seen.world_size), answers)
