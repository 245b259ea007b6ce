"""A culprit's conduct in words, and the next step that follows from it."""

from collections.abc import Iterable, Iterator

from rankwatch.diagnosis import places
from rankwatch.diagnosis.conduct import Conduct, task_name, wait_text, work_text
from rankwatch.diagnosis.evidence import by_class, classes
from rankwatch.diagnosis.situation import Situation
from rankwatch.diagnosis.snapshot import Rank
from rankwatch.diagnosis.stance import is_in_store_wait, last_finished
from rankwatch.diagnosis.verdict import Suspect
from rankwatch.diagnosis.wording import agree, ranks_text
from rankwatch.wire.observations import Task

MAX_HOLDERS = 2


def alike(situation: Situation, numbers: Iterable[int]) -> list[list[int]]:
    return classes(numbers, lambda n: (situation.conduct(n).site, situation.conduct(n).reason))


def where(situation: Situation, numbers: Iterable[int]) -> str:
    """For a summary: ` at data.py:88 (DataLoader worker)`, if all these ranks are there."""
    found = alike(situation, numbers)
    conduct = situation.conduct(found[0][0])
    if len(found) > 1 or not conduct.site:
        return ""
    if conduct.reason == "loader" and conduct.task is conduct.delegate:
        return f" at {conduct.site} (DataLoader worker)"
    return f" at {conduct.site}"


def describe(situation: Situation, numbers: Iterable[int]) -> Iterator[str]:
    return by_class(alike(situation, numbers), lambda same: _lines(situation, same))


def _lines(situation: Situation, numbers: list[int]) -> Iterator[str]:
    rank, conduct = situation.ranks[numbers[0]], situation.conduct(numbers[0])
    subject = ranks_text(numbers)
    if rank.pulse.standstill is None:
        yield f"{subject} {agree(numbers, 'goes', 'go')} on with ops of other groups"
        return
    main, delegate = conduct.main, conduct.delegate
    if situation.snapshot.source == "files":
        yield f"{subject} had not entered the op, and had no other unfinished" + _last_op(
            situation, rank
        )
        return
    at = f" at {places.trail(main.frames)}" if main and main.frames else ""
    if conduct.working and conduct.work:
        yield f"{subject} {agree(numbers, 'works', 'work')}{at}"
        doer = task_name(delegate, rank.process.pid) if delegate else "it"
        trail = places.trail(delegate.frames) if delegate else ""
        yield f"{doer} {work_text(conduct.work)}" + (trail and f", at {trail}")
        return
    yield (
        f"{subject} {agree(numbers, 'has', 'have')} been "
        f"idle{situation.lasting(conduct.idle_seconds)}{at if conduct.reason != 'exit' else ''}"
    )
    if rank.process.phase == "left" and situation.graph.meetings:
        yield f"rank {rank.number} has already destroyed its process group"
    if main is None:
        return
    whose = "its" if len(numbers) == 1 else f"rank {rank.number}'s"
    if delegate:
        name, trail = task_name(delegate, main.pid), places.trail(places.own_part(delegate.frames))
        does = (wait_text(delegate) or "is idle") + (trail and f", at {trail}")
        yield {
            "exit": f"the script has ended, but {name} keeps the process alive: it {does}",
            "gil": f"{name} holds the GIL, so no other thread runs: it {does}",
        }.get(conduct.reason, f"{whose} main thread waits for {name}, which {does}")
    elif doing := _main_wait(conduct, rank.inspection.lock_file if rank.inspection else ""):
        yield f"{whose} main thread {doing}"
        for thread in _lock_holders(rank, main)[:MAX_HOLDERS]:
            does = wait_text(thread) or "is idle"
            yield f"{whose} {task_name(thread, main.pid)} {does}, at {places.trail(thread.frames)}"


def _lock_holders(rank: Rank, main: Task) -> list[Task]:
    """A lock does not say who has it, or a queue who fills it. These threads may."""
    tasks = rank.inspection.tasks if rank.inspection and main.wait.kind == "lock" else ()
    return [
        task
        for task in tasks
        if task is not main
        and task.pid == main.pid
        and places.user_frames(task.frames)
        and not places.is_telemetry(task.name, task.frames)
    ]


def _last_op(situation: Situation, rank: Rank) -> str:
    op = last_finished(rank)
    if op is None:
        return ""
    trail = places.trail(op.frames)
    return f"; rank {rank.number}'s last was {situation.op_text(op)}" + (trail and f", at {trail}")


def _main_wait(conduct: Conduct, lock_file: str) -> str:
    return {
        "gil": "holds the GIL in native code, so no other thread runs",
        "loader": "waits for the DataLoader, and no worker is fetching a batch",
        "lock_file": f"polls for a lock file {lock_file}".rstrip(),
        "poll": "polls: it wakes and sleeps again, but does no work",
    }.get(conduct.reason) or (wait_text(conduct.main) if conduct.main else "")


def next_step(situation: Situation, number: int) -> tuple[str, Suspect]:
    conduct, node = situation.conduct(number), situation.ranks[number].node.name
    task = conduct.delegate or conduct.main
    kind, target = (task.wait.kind, task.wait.target) if task else ("", "")
    line = conduct.site or "that line"
    if situation.snapshot.source == "files":
        return (
            f"Read the last output of rank {number}. Files do not show its line; under "
            "`rankwatch run` the verdict has it.",
            "unknown",
        )
    if kind == "file":
        return f"Check the storage behind {target} on {node}.", "environment"
    if (inspection := situation.ranks[number].inspection) and is_in_store_wait(inspection):
        return f"See why no rank sets the key in the job's store that {line} waits for.", "code"
    if kind == "socket":
        return (
            f"Check the service at {target}, and give the call at {line} a timeout.",
            "environment",
        )
    if kind == "stdin":
        return f"Remove the prompt at {line}: nobody can answer it.", "code"
    if kind == "pipe" and "nobody reads" in target:
        if conduct.reason == "child":
            return f"Read the child's output while {line} waits, as communicate() does.", "code"
        return "Make whatever takes the job's output read it again.", "environment"
    if kind == "file_lock" or conduct.reason == "lock_file":
        return "If no process holds the lock, a killed one left it: delete the file.", "environment"
    advice = {
        "loader": (
            f"See why loading a sample stops at {line}. With DataLoader(timeout=...) it raises "
            "instead."
        ),
        "exit": (
            "The script is done, so the job can be ended. Stop that thread, or make it a daemon."
        ),
        "gil": (
            f"See why the native call at {line} does not return: `py-spy dump --native` shows "
            "its C frames."
        ),
        "poll": f"See why the condition that {line} polls for never comes true.",
    }
    return advice.get(conduct.reason, f"See what {line} is waiting for."), "code"
