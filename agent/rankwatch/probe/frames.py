"""Reading this process's own stacks. Frames keep tensors alive, so callers drop them at once."""

from __future__ import annotations

import dis
import gc
import sys
import threading
from types import FrameType
from typing import Any, Iterator, TypeVar

from .ownership import USER, ownership

Item = TypeVar("Item")

MAX_FRAMES, OUTER_FRAMES = 128, 32
MAX_THREADS = 128
MAX_TASKS = 8
NEARBY_LINES = 2

SETUP_CALLS = frozenset({"init_process_group", "new_group", "split_group", "destroy_process_group"})
P2P_CALLS = frozenset({"send", "recv", "isend", "irecv"})
_COLLECTIVE_CALLS = frozenset(
    """all_gather all_gather_coalesced all_gather_into_tensor all_gather_single _all_gather_base
    all_reduce all_reduce_coalesced all_to_all all_to_all_single barrier broadcast gather
    monitored_barrier reduce reduce_scatter reduce_scatter_single reduce_scatter_tensor
    _reduce_scatter_base scatter batch_isend_irecv""".split()  # noqa: SIM905 - a list of words
)
_CALLS = SETUP_CALLS | P2P_CALLS | _COLLECTIVE_CALLS
# DDP enters these collectives from C++, so no frame of distributed_c10d.py shows them.
DDP_CALLS = {
    "_verify_param_shape_across_processes": "all_gather",
    "_sync_params_and_buffers": "broadcast",
    "_distributed_broadcast_coalesced": "broadcast",
}


def current() -> dict[int, FrameType]:
    """The innermost frame of each other thread.

    The caller's own would make a cycle, which keeps all of them until a garbage collection.
    """
    # On 3.11 a collection inside this call can deadlock the interpreter (CPython gh-106883).
    guarded = sys.version_info[:2] == (3, 11) and gc.isenabled()
    if guarded:
        gc.disable()
    try:
        tops = sys._current_frames()
    finally:
        if guarded:
            gc.enable()
    del tops[threading.get_ident()]
    return tops


def walk(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def place(frame: FrameType) -> tuple[str, int, str]:
    return frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name


def cut(stack: list[Item]) -> list[Item]:
    """A deep stack loses its middle: the user's line is at one end or the other."""
    if len(stack) <= MAX_FRAMES:
        return stack
    return stack[: MAX_FRAMES - OUTER_FRAMES] + stack[-OUTER_FRAMES:]


def describe(frame: FrameType | None) -> list[tuple[str, int, str]]:
    return [place(each) for each in cut(list(walk(frame)))]


def awaited_coroutines(stack: list[FrameType]) -> list[tuple[str, int, str]]:
    """A thread that sleeps in asyncio's loop has none of its coroutines on its stack."""
    runners = (
        frame.f_locals.get("future" if frame.f_code.co_name == "run_until_complete" else "task")
        for frame in stack[:4]
        if "/asyncio/" in frame.f_code.co_filename and frame.f_code.co_name.startswith("run")
    )
    future: Any = next(filter(None, runners), None)
    found = []
    for _ in range(MAX_TASKS):
        coroutine: Any = future.get_coro() if hasattr(future, "get_coro") else None
        while getattr(coroutine, "cr_frame", None):
            found.append(place(coroutine.cr_frame))
            coroutine = coroutine.cr_await
        # A task waits for a future, and a `gather` for its children.
        children = (child for child in getattr(future, "_children", ()) if not child.done())
        future = getattr(future, "_fut_waiter", None) or next(children, None)
    return cut(found[::-1])


def own_place(stack: list[FrameType]) -> tuple[str, int, str]:
    return place(max(stack, key=lambda frame: ownership(frame.f_code.co_filename)))


def is_c10d_call(function: str, file: str) -> bool:
    return function in DDP_CALLS or (function in _CALLS and file.endswith("distributed_c10d.py"))


def is_backward(file: str, function: str) -> bool:
    return function.endswith("backward") and "/torch/autograd/" in file


def c10d_call(stack: list[FrameType]) -> FrameType | None:
    """The call of torch.distributed that a stack is in. Set-up wins over the barrier inside it."""
    found = None
    for frame in stack:
        name = frame.f_code.co_name
        if (found is None or name in SETUP_CALLS) and is_c10d_call(name, frame.f_code.co_filename):
            found = frame
    return found


def is_users(stack: list[FrameType]) -> bool:
    return any(ownership(frame.f_code.co_filename) == USER for frame in reversed(stack))


def has_joined_early(stack: list[FrameType]) -> bool:
    """Whether the rank ran out of batches, and DDP's Join shadows its peers' collectives."""
    return any(
        frame.f_code.co_name == "__exit__" and frame.f_code.co_filename.endswith("/join.py")
        for frame in stack
    )


def names_near(frame: FrameType) -> tuple[list[str], list[str]]:
    """Identifiers on the frame's line and around it: the only sign of which C function it calls.

    They come from the bytecode, so no file is read and no literal, which may be a secret, is sent.
    """
    code, here = frame.f_code, frame.f_lineno or 0
    starts, line = dict(dis.findlinestarts(code)), 0
    on_line, nearby = set(), set()
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        named = instruction.opcode in dis.hasname or instruction.opcode in dis.haslocal
        if named and abs(line - here) <= NEARBY_LINES and isinstance(instruction.argval, str):
            nearby.add(instruction.argval)
            if line == here:
                on_line.add(instruction.argval)
    return sorted(on_line), sorted(nearby)


def joined_thread(stack: list[FrameType]) -> int:
    """The kernel's id of the thread that a stack is joining, or 0."""
    for frame in stack[:3]:
        if frame.f_code is threading.Thread.join.__code__:
            return getattr(frame.f_locals.get("self"), "native_id", None) or 0
    return 0


def lock_file(stack: list[FrameType]) -> str:
    """The file that torch's FileBaton or the filelock package polls for."""
    for frame in stack[:3]:
        if "file_baton" in frame.f_code.co_filename or "filelock" in frame.f_code.co_filename:
            lock = frame.f_locals.get("self")
            return str(getattr(lock, "lock_file_path", None) or getattr(lock, "lock_file", ""))
    return ""


def threads() -> list[dict[str, Any]]:
    tops = current()
    return [
        {
            "ident": thread.ident,
            "tid": getattr(thread, "native_id", None) or 0,
            "name": thread.name,
            "daemon": thread.daemon,
            "frames": describe(tops[thread.ident]),
        }
        for thread in threading.enumerate()[:MAX_THREADS]
        if thread.ident in tops
    ]
