"""The threads and descendants of a rank, each with its stack and what it waits on."""

import re
import time
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from rankwatch.agent import inside_stacks, procfs, spy, syscalls, tcp
from rankwatch.agent.probe_link import ProbeLink, Thread
from rankwatch.agent.redaction import redact
from rankwatch.probe.line import ASK_THREADS
from rankwatch.wire.observations import Stack, Task, Wait

MAX_CHILDREN = 48
MAX_TARGET_CHARS, MAX_NAME_CHARS = 500, 100
INSIDE_SECONDS = 0.3


def gather(
    pid: int, threads: list[Thread], children: list[int], links: Mapping[int, ProbeLink], idle: bool
) -> tuple[list[Task], list[str]]:
    """Return the tasks, and what could not be seen. `threads` is the probe's own view, if any."""
    sockets = tcp.connections()
    unseen = []
    try:
        tasks = list(_spied(pid, threads, sockets))
    except spy.SpyError as error:
        tasks = [
            Task(pid, t.tid, t.name, t.frames, _wait(pid, t.tid, sockets), False, t.daemon)
            for t in threads
        ]
        # faulthandler reads frames without the GIL, which is safe only while they do not change.
        if not tasks and idle and (link := links.get(pid)) and link.armed:
            tasks = _signalled(link, sockets)
        unseen.append(f"{'what its threads wait on' if tasks else 'its stack'}: {error}")
    if not any(task.tid == pid for task in tasks):
        tasks.append(Task(pid, pid, "MainThread", wait=_wait(pid, pid, sockets)))
    for child in children[:MAX_CHILDREN]:
        if (stat := procfs.stat(child)) and stat.state != "Z":
            name = _child_name(child, stat) + (" (stopped)" if stat.state == "T" else "")
            frames = (
                _child_stack(child, links.get(child))
                if child in links or procfs.is_python(child)
                else ()
            )
            tasks.append(Task(child, child, name, frames, _wait(child, child, sockets)))
    if len(children) > MAX_CHILDREN:
        unseen.append(f"the stacks of {len(children) - MAX_CHILDREN} further child processes")
    return [replace(task, name=redact(task.name)[:MAX_NAME_CHARS]) for task in tasks], unseen


def _child_name(pid: int, stat: procfs.Stat) -> str:
    """A Python child is named after its script or module. Other arguments may be secret."""
    words = procfs.arguments(pid)[1:3] if stat.name.startswith("python") else []
    script = next((word for word in words if re.fullmatch(r"[\w./]+", word)), "")
    return f"{stat.name} {script.rpartition('/')[2]}".strip() if "-c" not in words else stat.name


def _child_stack(pid: int, link: ProbeLink | None) -> Stack:
    try:
        main = spy.main_thread(pid, spy.dump(pid))
        return main.stack() if main else ()
    except spy.SpyError:
        if link is None:
            return ()
    link.stack, deadline = None, time.monotonic() + INSIDE_SECONDS
    link.ask(ASK_THREADS)
    while link.stack is None and time.monotonic() < deadline:
        time.sleep(0.01)
    return link.stack or ()


def _wait(pid: int, tid: int, sockets: Mapping[int, tcp.Connection]) -> Wait:
    wait = syscalls.wait_of(pid, tid, sockets)
    return Wait(wait.kind, redact(wait.target)[:MAX_TARGET_CHARS])


def _spied(
    pid: int, threads: list[Thread], sockets: Mapping[int, tcp.Connection]
) -> Iterator[Task]:
    known = {thread.ident: thread for thread in threads}
    spied = [thread for thread in spy.dump(pid) if not _is_probe(thread.stack())]
    main, tids = spy.main_thread(pid, spied), procfs.numbers_in(f"{pid}/task")
    for thread in spied:
        own = known.get(thread.thread_id)
        tid = pid if thread is main else thread.os_thread_id or 0
        if own and own.tid in tids:  # In a container, the probe's ids are not ours.
            tid = own.tid
        name = own.name if own else thread.thread_name or "thread"
        yield Task(
            pid,
            tid,
            name,
            thread.stack(),
            _wait(pid, tid, sockets),
            thread.owns_gil,
            bool(own and own.daemon),
        )


def _signalled(link: ProbeLink, sockets: Mapping[int, tcp.Connection]) -> list[Task]:
    link.dumped.clear()
    inside_stacks.signal_probe(link.pid, link.tid)
    time.sleep(INSIDE_SECONDS)
    *others, main = [
        stack for stack in inside_stacks.parse(list(link.dumped)) if not _is_probe(stack)
    ] or [()]
    # The probe's thread runs, since it answered, but gets no turn. So somebody holds the GIL.
    first = Task(
        link.pid, link.pid, "MainThread", main, _wait(link.pid, link.pid, sockets), holds_gil=True
    )
    return [first, *(Task(link.pid, 0, "thread", stack) for stack in others)] if main else []


def _is_probe(stack: Stack) -> bool:
    return bool(stack) and "/_rankwatch_probe/" in stack[-1].file and stack[-1].function == "_run"
