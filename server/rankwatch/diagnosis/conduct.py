"""What a rank that waits in no op is doing: whether it works, at which line, and on what it waits.

A rank works if its main thread does, or a thread or child that the main thread waits for.
"""

from typing import Literal

from msgspec import Struct

from rankwatch.diagnosis import places
from rankwatch.diagnosis.snapshot import Pause, Rank
from rankwatch.diagnosis.wording import byte_rate
from rankwatch.wire.observations import NETWORK_TID, REAPED_TID, Activity, Inspection, Stack, Task

WORKING_SECONDS = 2.0
# No thread or child of the rank can end these waits.
_SELF_CONTAINED = ("file", "file_lock", "stdin", "pipe")

Reason = Literal["loader", "exit", "thread", "gil", "child", "lock_file", "poll", "other"]


class Conduct(Struct, frozen=True):
    idle_seconds: float
    work: Activity | None = None
    """The latest work that counts."""
    main: Task | None = None
    delegate: Task | None = None
    """The thread or child that the main thread is known to wait for."""
    reason: Reason = "other"
    in_debugger: bool = False

    @property
    def working(self) -> bool:
        return self.idle_seconds < WORKING_SECONDS

    @property
    def task(self) -> Task | None:
        delegate = self.delegate
        return delegate if delegate and places.has_own_code(delegate.frames) else self.main

    @property
    def stack(self) -> Stack:
        return self.task.frames if self.task else ()

    @property
    def site(self) -> str:
        return places.site(self.stack)

    @property
    def may_wait_for_a_peer(self) -> bool:
        """Ranks also wait for each other outside torch: by marker files, locks and sockets."""
        if self.reason in ("poll", "lock_file"):
            return True
        kind = self.main.wait.kind if self.main else ""
        return self.reason == "other" and kind in ("socket", "poll", "file_lock", "lock")

    def pause(self, working: bool) -> Pause:
        """Work moves from line to line, so it is known by the script's own outermost one."""
        outermost = places.user_frames(self.main.frames if self.main else ())[-2:]
        return Pause(" < ".join(map(places.place, outermost)) if working else self.site, working)


def main_task(inspection: Inspection) -> Task | None:
    tid = inspection.trainer or inspection.pid
    return next((task for task in inspection.tasks if task.tid == tid), None)


def conduct_of(rank: Rank) -> Conduct:
    standstill, inspection = rank.pulse.standstill, rank.inspection
    if standstill is None:
        return Conduct(0)
    main = main_task(inspection) if inspection else None
    if inspection is None or main is None:
        work = min(standstill.activity, key=lambda each: each.idle_seconds, default=None)
        return Conduct(work.idle_seconds if work else standstill.quiet_seconds, work)
    reason, awaited, delegate = _awaited(inspection, main, standstill.polls)
    counted = {(task.pid, task.tid) for task in (main, *awaited)}
    listed = {task.pid for task in inspection.tasks}
    if main.wait.kind not in ("sleep", *_SELF_CONTAINED) or reason in ("poll", "child"):
        counted |= {(pid, NETWORK_TID) for pid, _ in counted} | {(main.pid, REAPED_TID)}
        # Children come and go faster than inspections.
        counted |= {(a.pid, a.tid) for a in standstill.activity if a.pid not in listed}
    if (main.wait.kind in ("", "lock", "poll") and reason != "loader") or reason == "poll":
        # Native threads, such as a tokenizer's or a downloader's, have no task.
        tids = {task.tid for task in inspection.tasks}
        counted |= {(a.pid, a.tid) for a in standstill.activity if a.tid > 0 and a.tid not in tids}
    work = min(
        (each for each in standstill.activity if (each.pid, each.tid) in counted),
        key=lambda each: each.idle_seconds,
        default=None,
    )
    if work and work.idle_seconds < WORKING_SECONDS:
        delegate = next((task for task in awaited if task.tid == work.tid), None)
    return Conduct(
        idle_seconds=work.idle_seconds if work else standstill.quiet_seconds,
        work=work,
        main=main,
        delegate=delegate,
        reason=reason,
        in_debugger=rank.pulse.state == "t"
        or any(places.is_in_debugger(task.frames) for task in inspection.tasks),
    )


def _awaited(
    inspection: Inspection, main: Task, polls: bool
) -> tuple[Reason, list[Task], Task | None]:
    """Why the main thread waits, the tasks whose work may end that, and the likeliest of them."""
    others = [task for task in inspection.tasks if task is not main]
    threads = [task for task in others if task.pid == main.pid]
    useful = [task for task in others if not _is_bystander(task, main)]
    helpers = [task for task in useful if not is_loader_worker(task)]
    children = [task for task in helpers if task.pid != main.pid]
    stack, kind = main.frames, main.wait.kind
    holder = next((task for task in threads if task.holds_gil), None)
    if not inspection.answered and (holder or main.holds_gil):
        return "gil", [holder] if holder else helpers, holder
    if places.inside(stack, "torch/utils/data/dataloader.py", "_try_get_data", "_shutdown_workers"):
        workers = [task for task in others if is_loader_worker(task)]
        stopped = [task for task in workers if task.name.endswith("(stopped)")]
        feeders = [
            t for t in useful if t not in threads or places.inside(t.frames, "/pin_memory.py")
        ]
        return "loader", feeders, _first_in_own_code(workers) or next(iter(stopped), None)
    if places.inside(stack, "threading.py", "_shutdown"):
        lingering = [task for task in threads if task.frames and not task.daemon]
        return (
            "exit",
            lingering + helpers,
            _first_in_own_code(lingering) or next(iter(lingering), None),
        )
    if joined := next((task for task in threads if task.tid == inspection.joins), None):
        return "thread", [joined, *children], joined
    if (
        kind == "child"
        or places.inside(stack, "/subprocess.py")
        or places.inside(stack, "multiprocessing/", "join", "get", "map", "wait", "next", "recv")
    ):
        return "child", helpers, _first_in_own_code(children) or next(iter(children), None)
    if places.inside(stack, "file_baton.py") or places.inside(stack, "filelock"):
        return "lock_file", children, None
    if places.inside(stack, "concurrent/futures/"):
        return "thread", helpers, _first_in_own_code(helpers)
    if kind == "sleep":
        return ("poll", helpers, None) if polls else ("other", [], None)
    if kind in _SELF_CONTAINED:
        return "other", [], None
    return "other", children if kind == "socket" else helpers, None


def _is_bystander(task: Task, main: Task) -> bool:
    """Telemetry does none of a rank's work, unless the main thread plainly waits for it."""
    pools = "concurrent/futures/", "multiprocessing/pool.py", "utils/data/"
    if any(places.inside(main.frames, p) and places.inside(task.frames, p) for p in pools):
        return False
    if task.pid != main.pid and main.wait.kind == "child":
        return False
    in_logger = places.serves_telemetry(tuple(f for f in main.frames if "-packages/" in f.file))
    return not in_logger and places.is_telemetry(task.name, task.frames)


def _first_in_own_code(tasks: list[Task]) -> Task | None:
    return next((task for task in tasks if places.has_own_code(task.frames)), None)


def is_loader_worker(task: Task) -> bool:
    return places.inside(task.frames, "torch/utils/data/_utils/worker.py", "_worker_loop")


def task_name(task: Task, rank_pid: int) -> str:
    if is_loader_worker(task):
        stopped = ", stopped" if task.name.endswith("(stopped)") else ""
        return f"DataLoader worker (pid {task.pid}{stopped})"
    if task.pid != rank_pid:
        return f"child {task.name} (pid {task.pid})"
    return "main thread" if task.tid == rank_pid else f"thread {task.name}"


def work_text(work: Activity) -> str:
    if work.tid == NETWORK_TID:
        return f"moves {byte_rate(work.bytes_per_second)} over the network"
    moves = f" and moves {byte_rate(work.bytes_per_second)}" if work.bytes_per_second >= 1e3 else ""
    return f"uses {work.cpu:.0%} CPU{moves or ' and moves no data'}"


def wait_text(task: Task) -> str:
    kind, target = task.wait.kind, task.wait.target
    return {
        "sleep": "sleeps",
        "lock": "waits on a lock, queue or event",
        "file": f"waits on the file {target}",
        "file_lock": f"waits for a lock on {target}",
        "pipe": f"waits on {target or 'a pipe'}",
        "stdin": "waits for input on stdin",
        "socket": f"waits on a socket to {target}",
        "poll": "waits on sockets or pipes",
        "child": f"waits for its child {target}".rstrip(),
    }.get(kind, "")
