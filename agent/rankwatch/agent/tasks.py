"""The threads and descendants of a rank, each with its stack and what it waits on."""

import re
from collections.abc import Iterator, Mapping

from rankwatch.agent import procfs, spy, syscalls, tcp
from rankwatch.agent.probe_link import Thread
from rankwatch.agent.redaction import redact
from rankwatch.wire.observations import Stack, Task, Wait

MAX_CHILDREN = 48
_PROBE = "/_rankwatch_probe/reporter.py"


def gather(pid: int, threads: list[Thread], children: list[int]) -> tuple[list[Task], list[str]]:
    """Return the tasks, and what could not be seen. `threads` is the probe's own view, if any."""
    sockets = tcp.connections()
    unseen: list[str] = []
    tasks = list(_python_tasks(pid, threads, sockets, unseen))
    if not any(task.tid == pid for task in tasks):
        tasks.append(Task(pid, pid, "MainThread", wait=_wait(pid, pid, sockets)))
    for child in children[:MAX_CHILDREN]:
        if (stat := procfs.stat(child)) and stat.state != "Z":
            found = _python_tasks(child, [], sockets, unseen) if procfs.is_python(child) else ()
            main = next((task for task in found if task.tid == child), None)
            name = _child_name(child, stat) + (" (stopped)" if stat.state == "T" else "")
            frames = main.frames if main else ()
            tasks.append(Task(child, child, name, frames, _wait(child, child, sockets)))
    if len(children) > MAX_CHILDREN:
        unseen.append(f"the stacks of {len(children) - MAX_CHILDREN} further child processes")
    return tasks, list(dict.fromkeys(unseen))


def _child_name(pid: int, stat: procfs.Stat) -> str:
    """A Python child is named after its script or module. Other arguments may be secret."""
    words = procfs.arguments(pid)[1:3] if stat.name.startswith("python") else []
    script = next((word for word in words if re.fullmatch(r"[\w./]+", word)), "")
    return f"{stat.name} {script.rpartition('/')[2]}".strip() if "-c" not in words else stat.name


def _wait(pid: int, tid: int, sockets: Mapping[int, tcp.Connection]) -> Wait:
    wait = syscalls.wait_of(pid, tid, sockets)
    return Wait(wait.kind, redact(wait.target))


def _python_tasks(
    pid: int, threads: list[Thread], sockets: Mapping[int, tcp.Connection], unseen: list[str]
) -> Iterator[Task]:
    known = {thread.ident: thread for thread in threads}
    try:
        spied = [(t, t.stack()) for t in spy.dump(pid)]
    except spy.SpyError as error:
        if procfs.stat(pid):
            unseen.append(
                f"{'who holds the GIL' if threads else f'the stack of pid {pid}'}: {error}"
            )
        for own in threads:
            yield Task(
                pid, own.tid, own.name, own.frames, _wait(pid, own.tid, sockets), False, own.daemon
            )
        return
    spied = [(thread, stack) for thread, stack in spied if not _is_probe(stack)]
    for index, (thread, stack) in enumerate(spied):
        own_view = known.get(thread.thread_id)
        tid = own_view.tid if own_view else thread.os_thread_id or 0
        # Before Python 3.11 py-spy has no kernel ids. It lists the oldest thread last.
        if not own_view and index == len(spied) - 1 and not _has_main(pid, spied):
            tid = pid
        yield Task(
            pid,
            tid,
            own_view.name if own_view else thread.thread_name or "thread",
            stack,
            _wait(pid, tid, sockets),
            thread.owns_gil,
            own_view.daemon if own_view else False,
        )


def _has_main(pid: int, spied: list[tuple[spy.Thread, Stack]]) -> bool:
    return any(thread.os_thread_id == pid for thread, _ in spied)


def _is_probe(stack: Stack) -> bool:
    return bool(stack) and stack[-1].file.endswith(_PROBE) and stack[-1].function == "_run"
