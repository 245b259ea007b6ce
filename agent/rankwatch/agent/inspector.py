"""Takes inspections of ranks: first the probe's reading, then the stacks, off the agent's loop."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from msgspec.structs import replace

from rankwatch.agent import tasks
from rankwatch.agent.outsider import Outsider
from rankwatch.agent.probe_link import ProbeLink, Reading
from rankwatch.agent.rank import Rank
from rankwatch.agent.redaction import redact
from rankwatch.probe.frames import SETUP_CALLS, cut, is_c10d_call
from rankwatch.probe.line import ASK_HISTORY, ASK_OPS, ASK_THREADS
from rankwatch.wire.observations import MAX_TEXT_CHARS, Inspection, Op, Raised, Task

ANSWER_SECONDS = 1.2
HISTORY_SECONDS = 60.0
MAX_RETAKE_SECONDS = 60.0
WORKERS = 4
SAMPLES_PER_STALL = 15


@dataclass
class _Case:
    rank: Rank
    changes: int = -1
    due_at: float = 0
    retakes: int = 0
    wants_history: bool = False
    dumps: list[str] = field(default_factory=list)
    deadline: float | None = None
    """Set while the probe's answer is awaited."""
    reading: Reading | None = None
    history: Reading | None = None
    answered: bool = False
    stacks: Future[tuple[list[Task], list[str]]] | None = None
    serves: list[str] = field(default_factory=list)
    was_due: bool = False
    """If not, the look under way is for dumps alone, and reads no ops."""
    sampling: Future[None] | None = None
    sampled_at: float = 0


class Inspector:
    def __init__(self, wake: Callable[[], None], links: Mapping[int, ProbeLink]) -> None:
        self._links = links
        self._cases: dict[int, _Case] = {}
        self._pool = ThreadPoolExecutor(WORKERS)
        self._wake = wake

    def _case(self, rank: Rank) -> _Case:
        case = self._cases.get(rank.pid)
        if case is None or case.rank is not rank:
            case = self._cases[rank.pid] = _Case(rank)
        if case.changes != rank.tick.changes:
            case.changes, case.retakes, case.due_at, case.history = rank.tick.changes, 0, 0, None
        return case

    def refresh(self, rank: Rank, history: bool = False) -> None:
        case = self._case(rank)
        case.due_at, case.wants_history = 0, case.wants_history or history

    def dump(self, rank: Rank, dump_id: str) -> None:
        self._case(rank).dumps.append(dump_id)

    def forget(self, rank: Rank) -> None:
        self._cases.pop(rank.pid, None)

    @property
    def is_busy(self) -> bool:
        return any(case.deadline is not None or case.dumps for case in self._cases.values())

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def sample(self, rank: Rank, outsider: Outsider) -> bool:
        """Keep sampling a rank that has no probe, and return whether a sample has just come."""
        case, now = self._case(rank), time.monotonic()
        if case.sampling is None:
            suspect = (
                rank.tick.changed_at < rank.tick.at
                and rank.still_seconds(now) < 2 * rank.stall_after
            )
            if now - case.sampled_at > rank.stall_after / (SAMPLES_PER_STALL if suspect else 6):
                case.sampled_at, case.sampling = now, self._pool.submit(outsider.sample)
            return False
        if not case.sampling.done():
            return False
        case.sampling = None
        return True

    def take(self, rank: Rank, reading: Reading) -> None:
        case = self._case(rank)
        if ASK_HISTORY.decode() in reading.asked:
            case.history = reading
        if case.deadline is None:  # It came too late for the inspection that asked.
            case.due_at = 0
        else:
            case.reading, case.answered = reading, True

    def step(self, rank: Rank, now: float) -> tuple[Inspection, list[str]] | None:
        """Return a finished inspection, and the ids of the dumps that asked for it."""
        case = self._case(rank)
        if case.stacks is not None:
            return (self._finish(case), case.serves) if case.stacks.done() else None
        if case.deadline is None:
            # A rank that is busy importing its libraries is not worth a look.
            wanted = rank.meter and (rank.identity.phase != "starting" or rank.seems_idle(now))
            if rank.outsider and not (rank.outsider.reading or rank.outsider.trouble):
                wanted = None
            case.was_due = bool(wanted) and now >= case.due_at
            if not case.dumps and not case.was_due:
                return None
            self._ask(case, now)
        if case.answered or now >= (case.deadline or 0):
            self._take_stacks(case)
        return None

    def _ask(self, case: _Case, now: float) -> None:
        rank, earlier = case.rank, case.reading
        case.serves, case.dumps = case.dumps, []
        case.reading, case.answered, case.deadline = None, False, now
        if case.was_due:
            case.due_at = now + min(2**case.retakes, MAX_RETAKE_SECONDS)
            case.retakes += 1
        if rank.outsider and rank.meter:
            case.reading = rank.outsider.reading
        if rank.link is None:
            return
        if rank.is_silent(now):  # No answer is awaited, but one that comes brings a new look.
            rank.link.ask(ASK_THREADS)
            return
        # Entries cost a working rank the GIL, and with nothing unfinished they cannot have changed.
        same = (
            earlier and earlier.changes == rank.tick.changes and ASK_OPS.decode() in earlier.asked
        )
        wants_history = case.wants_history and case.was_due
        if wants_history:
            rank.link.ask(ASK_OPS + ASK_HISTORY)
            case.wants_history = False
        elif not case.was_due:
            rank.link.ask(ASK_THREADS)
        elif same and earlier and not earlier.pending:
            rank.link.ask(ASK_THREADS)
            case.history = case.history or earlier
        else:
            rank.link.ask(ASK_OPS)
        case.deadline = now + (HISTORY_SECONDS if wants_history else ANSWER_SECONDS)

    def _take_stacks(self, case: _Case) -> None:
        rank, reading = case.rank, case.reading
        case.deadline = None
        waits = reading is not None and bool(reading.pending or reading.call)
        children = [] if waits and not case.serves and case.retakes < 3 else rank.family
        case.stacks = self._pool.submit(
            tasks.gather,
            rank.pid,
            reading.threads if reading else [],
            children,
            self._links,
            rank.seems_idle(time.monotonic()),
        )
        case.stacks.add_done_callback(lambda _: self._wake())

    def _finish(self, case: _Case) -> Inspection:
        assert case.stacks
        rank, reading, (found, unseen) = case.rank, case.reading, case.stacks.result()
        case.stacks = None
        if rank.trouble and reading is None:
            unseen.append(f"its ops, because the probe failed: {redact(rank.trouble)[:200]}")
        if reading and reading.coroutines:
            found = [_with_coroutines(task, rank, reading) for task in found]
        changes = rank.tick.changes if case.was_due else -1
        inspection = Inspection(
            rank.pid, changes, tuple(found), rank.tick.trainer, unseen=tuple(unseen)
        )
        if not case.was_due:
            return inspection
        if reading is None or (
            rank.outsider and any(task.holds_gil for task in found) and not reading.call
        ):
            return replace(inspection, call=_setup_call(rank, found))
        if case.history and case.history.changes == reading.changes:
            reading.pending, reading.finished = case.history.pending, case.history.finished
            reading.asked += ASK_OPS.decode()
        raised = reading.handling
        return replace(
            inspection,
            # A reading with no ops must never pass for a standstill's.
            changes=reading.changes if ASK_OPS.decode() in reading.asked else -1,
            answered=True,
            pending=reading.pending,
            finished=reading.finished,
            call=reading.call,
            names=reading.names,
            nearby=reading.nearby,
            device_seconds=reading.device_seconds,
            joins=reading.joins,
            lock_file=redact(reading.lock_file)[:MAX_TEXT_CHARS],
            groups_made=reading.groups_made,
            handling=raised and Raised(redact(raised.error)[:MAX_TEXT_CHARS], raised.frames),
        )


def _with_coroutines(task: Task, rank: Rank, reading: Reading) -> Task:
    if task.tid != (rank.tick.trainer or rank.pid):
        return task
    return replace(task, frames=tuple(cut([*reading.coroutines, *task.frames])))


def _setup_call(rank: Rank, found: list[Task]) -> Op | None:
    """Old torch waits for the store with the GIL held, so the probe cannot say that it does."""
    main = next((task.frames for task in found if task.tid == rank.pid), ())
    calls = (f.function for f in reversed(main) if is_c10d_call(f.function, f.file))
    return next((Op(name) for name in calls if name in SETUP_CALLS), None)
