"""In which ops a rank waits, from its recorder, its stack and, lacking those, its counters."""

from collections.abc import Mapping

from rankwatch.diagnosis import places
from rankwatch.diagnosis.conduct import main_task
from rankwatch.diagnosis.snapshot import Rank
from rankwatch.probe.device_wait import is_sync
from rankwatch.probe.frames import is_backward
from rankwatch.wire.observations import Group, Inspection, Op

SETUP_OPS = frozenset({"init_process_group", "new_group", "split_group"})
TEARDOWN_OP = "destroy_process_group"
ROOTED_OPS = frozenset({"broadcast", "reduce", "gather", "scatter"})
UNNAMED_OP = "a collective"
_POLL_NAMES = frozenset({"is_completed", "done", "query"})


def is_pinned(rank: Rank) -> bool:
    """Whether the main thread has been at one instruction for most of the standstill."""
    standstill = rank.pulse.standstill
    return standstill is not None and standstill.fixed_seconds >= 0.7 * rank.pulse.still_seconds


def is_in_device_sync(inspection: Inspection) -> bool:
    main = main_task(inspection)
    return is_sync(main.frames[0].file if main and main.frames else "", inspection.names)


def is_in_store_wait(inspection: Inspection) -> bool:
    names = inspection.names
    return any("store" in name.lower() for name in names) and ("get" in names or "wait" in names)


def is_in_work_wait(inspection: Inspection) -> bool:
    """`work.wait()` and `store.get()` are C functions, so the caller's frame is the innermost."""
    names = inspection.names
    if is_in_store_wait(inspection):
        return True
    main = main_task(inspection)
    in_python = (
        main is not None
        and places.inside(main.frames[:1], "/lib/python")
        and not places.inside(main.frames[:1], "-packages/")
    )
    return "wait" in names and "os" not in names and not in_python


def is_in_backward(inspection: Inspection) -> bool:
    main = main_task(inspection)
    return main is not None and any(is_backward(f.file, f.function) for f in main.frames[:1])


def polls_for_work(inspection: Inspection) -> bool:
    return not _POLL_NAMES.isdisjoint(inspection.nearby)


def cannot_go_on(rank: Rank) -> bool:
    """Whether the main thread itself waits for communication, and so can start no other op."""
    inspection = rank.inspection
    if inspection is None:
        return False
    if inspection.call:
        return True
    blocking = (
        is_in_device_sync(inspection) or is_in_work_wait(inspection) or is_in_backward(inspection)
    )
    return blocking and is_pinned(rank)


def last_finished(rank: Rank) -> Op | None:
    finished = rank.inspection.finished if rank.inspection else ()
    named = (op for op in finished if op.name != UNNAMED_OP)
    return max(named, key=lambda op: op.order, default=None)


def current_ops(rank: Rank, groups: Mapping[str, Group]) -> tuple[Op, ...]:
    """The oldest unfinished op, or the transfers of the oldest batch."""
    inspection = rank.inspection
    if inspection is None:
        return ()
    call, pending = inspection.call, inspection.pending
    if pending and not pending[0].p2p and not call:
        return pending[:1]
    # A receive that was posted long ago holds nothing up until the rank waits for it.
    blocking = [op for op in pending if not (op.p2p and op.overtaken)]
    if not blocking and not call and cannot_go_on(rank):
        blocking = list(pending)
    # gloo's ops do not queue behind each other, and its transfers are not recorded.
    on_gloo = all(groups[op.group].backend == "gloo" for op in blocking if op.group in groups)
    if call and (not blocking or (call.p2p and on_gloo)):
        return (call,)
    if not blocking:
        return ()
    first = blocking[0]
    if not first.p2p:
        return (first,)
    return tuple(op for op in blocking if (op.order, op.group) == (first.order, first.group))
