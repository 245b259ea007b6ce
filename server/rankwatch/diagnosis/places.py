"""Reading a stack: whose line it is at, and what kind of place that is."""

import os
import re

from rankwatch.probe.ownership import LIBRARY, RUNTIME, USER, ownership
from rankwatch.wire.observations import Frame, Stack

_TELEMETRY = re.compile(
    r"telemetry|metric|monitor|heartbeat|watchdog|keep_?alive|profil|statsd|sentry|tqdm|wandb"
    r"|tensorboard|mlflow|neptune|comet|clearml|nvidia-smi|nvml|logger|log_(?:loop|writer)",
    re.I,
)
_DEBUGGER = re.compile(r"/(?:bdb|pdb|ipdb/\w+|pudb/\w+|pydevd\w*|debugpy/.*)\.py$")
_DEBUGGER_WAITS = {"interaction", "do_wait_suspend", "_do_wait_suspend", "wait_for_client"}


def own_part(stack: Stack) -> Stack:
    """A forked worker's stack still has its parent's frames below its own."""
    for index, frame in enumerate(stack):
        if frame.function == "_bootstrap" and frame.file.endswith("multiprocessing/process.py"):
            return stack[:index]
    return stack


def site_frame(stack: Stack) -> Frame | None:
    """The innermost frame of the user's code, or failing that of a library, or of torch."""
    return max(own_part(stack), key=lambda frame: ownership(frame.file), default=None)


def has_own_code(stack: Stack) -> bool:
    return any(ownership(frame.file) != RUNTIME for frame in own_part(stack))


def user_frames(stack: Stack) -> Stack:
    return tuple(frame for frame in own_part(stack) if ownership(frame.file) == USER)


def short_file(file: str) -> str:
    return file.rpartition("-packages/")[2] if "-packages/" in file else os.path.basename(file)


def place(frame: Frame) -> str:
    return f"{short_file(frame.file)}:{frame.line}"


def site(stack: Stack) -> str:
    frame = site_frame(stack)
    return place(frame) if frame else ""


def trail(stack: Stack) -> str:
    """The site, the library function that it calls, and the user's lines that led to it."""
    frame = site_frame(stack)
    if frame is None:
        return ""
    text = place(frame) + ("" if frame.function == "<module>" else f" in {frame.function}")
    if stack[0] != frame:
        text += f" (inside {stack[0].function}, {os.path.basename(stack[0].file)})"
    callers = user_frames(stack)[1:]
    shown = dict.fromkeys(place(caller) for caller in (*callers[:2], *callers[-1:]))
    return text + (f", called from {' < '.join(shown)}" if shown else "")


def inside(stack: Stack, file: str, *functions: str) -> bool:
    return any(
        file in frame.file and (not functions or frame.function in functions)
        for frame in own_part(stack)
    )


def is_telemetry(name: str, stack: Stack) -> bool:
    """Judged by a task's name and the outermost frames, which say what it was started for."""
    outer = [frame for frame in own_part(stack) if ownership(frame.file) != RUNTIME][-2:]
    return bool(_TELEMETRY.search(name)) or serves_telemetry(tuple(outer))


def serves_telemetry(stack: Stack) -> bool:
    libraries = (short_file(frame.file) for frame in stack if ownership(frame.file) == LIBRARY)
    return any(map(_TELEMETRY.search, (*libraries, *(frame.function for frame in stack))))


def is_in_debugger(stack: Stack) -> bool:
    return any(f.function in _DEBUGGER_WAITS and _DEBUGGER.search(f.file) for f in stack)
