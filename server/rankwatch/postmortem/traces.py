"""Joins the ranks' dumps into one sketch."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from rankwatch.diagnosis.stance import UNNAMED_OP
from rankwatch.postmortem.dump_files import GroupTrace, Trace
from rankwatch.postmortem.sketch import Sketch
from rankwatch.probe.groups import label_of, runs_of
from rankwatch.wire.observations import Group, Op, Runs, ranks_in

Members = dict[int, GroupTrace]


def add_traces(sketch: Sketch, traces: Sequence[Trace]) -> None:
    by_group: dict[tuple[str, Runs], Members] = defaultdict(dict)
    for trace in traces:
        for each in trace.groups:
            by_group[each.name, each.runs][trace.rank] = each
    listed = (max(start, stop - step) for _, runs in by_group for start, stop, step in runs)
    size = sketch.world_size = max(
        sketch.world_size, 1 + max((*listed, *(trace.rank for trace in traces)))
    )
    sketch.groups, sketch.ops = {}, {trace.rank: ([], []) for trace in traces}
    nothing_pending = not any(group.pending for trace in traces for group in trace.groups)
    for index, ((name, runs), members) in enumerate(by_group.items()):
        sample = max(members.values(), key=lambda group: bool(group.pending or group.finished))
        is_default = sample.description == "default_pg" or (name == "0" and not sample.description)
        runs = runs or (((0, size, 1),) if is_default else tuple(runs_of(sorted(members))))
        label = "default" if is_default else label_of(name, sample.description)
        group = sketch.groups[str(index)] = Group(
            str(index), label, sample.backend, runs, sample.timeout_seconds
        )
        if nothing_pending:
            _reopen_timed_out(members)
        _add_ops(sketch, group, members)
    for pending, _ in sketch.ops.values():
        pending.sort(key=lambda op: op.order)


def _reopen_timed_out(members: Members) -> None:
    """An op that timed out is retired like one that finished.

    But none can without all its members.
    """
    lasts = [group.finished[-1] if group.finished else None for group in members.values()]
    if None in lasts:
        return
    reached = min(op.seq for op in lasts if op)
    at_reached = {
        (op.name, op.name != "all_reduce" or op.elements)
        for g in members.values()
        for op in g.finished
        if op.seq == reached
    }
    done = reached - (len(at_reached) > 1)
    for group in members.values():
        group.pending = tuple(op for op in group.finished if op.seq > done)
        group.finished = tuple(op for op in group.finished if op.seq <= done)


def _add_ops(sketch: Sketch, group: Group, members: Members) -> None:
    ranks = ranks_in(group.runs)
    # Transfers write their own numbers into `pg_status`, and gloo's is not the highest finished.
    trust_status = group.backend == "nccl" and not any(
        each.has_transfers for each in members.values()
    )

    def placed(op: Op) -> Op:
        peer = ranks[op.peer] if op.peer is not None and op.peer < len(ranks) else None
        return replace(op, group=group.id, peer=peer)

    for rank, trace in members.items():
        pending, finished = sketch.ops[rank]
        pending += map(placed, trace.pending)
        finished += map(placed, trace.finished)
        if trust_status and trace.completed and not trace.finished and not trace.pending:
            finished.append(Op(UNNAMED_OP, group.id, trace.completed))
