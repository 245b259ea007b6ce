"""How and where this process's main thread ends."""

from __future__ import annotations

import dis
import functools
import os
import signal
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any, Callable, Iterable

from . import frames
from .ownership import RUNTIME, ownership

MAX_MESSAGE_CHARS = 2000
PREEMPTION_SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU
_SHUTDOWN = getattr(getattr(threading, "_shutdown", None), "__code__", None)


def _is_in_handler(stack: Iterable[FrameType]) -> bool:
    """Whether a frame is that of the script's handler of a scheduler's signal."""
    handlers: list[Any] = [signal.getsignal(number) for number in PREEMPTION_SIGNALS]
    # A handler is a function, a method, a partial of one, or an object that can be called.
    functions = [f for h in handlers for f in (h, getattr(h, "func", None), type(h).__call__)]
    codes = [getattr(function, "__code__", None) for function in functions]
    return any(frame.f_code is code for frame in stack for code in codes)


def describe_error(error: BaseException | None) -> dict[str, Any]:
    if error is None or isinstance(error, SystemExit):
        return {}
    walked = frames.cut(list(traceback.walk_tb(error.__traceback__))[::-1])
    return {
        "error": f"{type(error).__name__}: {error}"[:MAX_MESSAGE_CHARS],
        "frames": [(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in walked],
    }


def handled_error(ident: int) -> dict[str, Any]:
    """The exception that is passing through a thread's `finally` or `except` (Python 3.10+)."""
    by_thread: Any = getattr(sys, "_current_exceptions", dict)
    handled = by_thread().get(ident)
    return describe_error(handled[1] if isinstance(handled, tuple) else handled)


class Ending:
    """Uses no excepthook: libraries replace that, and it would show in tracebacks."""

    def __init__(self, top: FrameType | None, announce: Callable[[dict[str, Any]], None]) -> None:
        stack = list(frames.walk(top))
        # The script's own frame holds only globals, and still has its line after a SystemExit.
        scripts = [
            frame
            for frame in stack
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"
        ]
        self.script = scripts[-1] if scripts else None
        self.call: dict[str, Any] = {}
        self.repeated = False
        self.announce = announce
        self.pid = os.getpid()

    def watch_exit_calls(self) -> None:
        sys.exit = self._noting(sys.exit, final=False)
        os._exit = self._noting(os._exit, final=True)

    def _noting(self, leave: Callable[..., Any], final: bool) -> Any:
        @functools.wraps(leave)
        def noted(*args: Any, **kwargs: Any) -> Any:
            try:
                if os.getpid() == self.pid:
                    self._note(sys._getframe(1), args, final)
            except Exception:  # The exit itself matters more than our note of it.
                pass
            return leave(*args, **kwargs)

        noted.__module__ = "os" if final else "sys"  # Pickle finds a function by this name.
        return noted

    def _note(self, caller: FrameType, args: tuple[Any, ...], final: bool) -> None:
        code = args[0] if args else 0
        call = {
            "at": time.monotonic(),
            "code": code & 0xFF if isinstance(code, int) else int(code is not None),
            "frames": frames.describe(caller),
            "in_handler": _is_in_handler(frames.walk(caller)),
            # mp.spawn and Hydra catch the exception, and call exit while they handle it.
            **(describe_error(sys.exc_info()[1]) if code else {}),
        }
        # multiprocessing, and `except SystemExit`, exit once more after the call that tells why.
        by_runtime = ownership(caller.f_code.co_filename) == RUNTIME
        echo = by_runtime or isinstance(sys.exc_info()[1], SystemExit)
        self.repeated = echo and "error" not in call and self.call.get("code") == call["code"]
        if not self.repeated:
            self.call = call
        if final:
            self.announce(self.call)

    def script_has_ended(self, stack: list[FrameType]) -> bool:
        if self.script is None:
            return False
        if self.script in stack:  # A child of multiprocessing waits for its threads below it.
            return stack[0].f_code is _SHUTDOWN
        # A stack is cut short by a greenlet, or by a generator that yields while we walk it.
        try:
            self.script.clear()
        except RuntimeError:  # Only a frame that has finished can be cleared.
            return False
        return True

    def describe(self) -> dict[str, Any]:
        """Call this once the script has ended."""
        script, self.script = self.script, None  # Kept, it would change the order of finalisers.
        last = [frames.place(script)] if script else []
        ending = {"at": time.monotonic(), "frames": last}
        if script and dis.opname[script.f_code.co_code[script.f_lasti]].startswith("RETURN"):
            return {**ending, "code": 0}  # It ran to its last line.
        error = getattr(sys, "last_value", None)
        unwound = [frame for frame, _ in traceback.walk_tb(error.__traceback__ if error else None)]
        is_uncaught = script in unwound
        # An exit call may have been caught long ago. Then the script has moved on since.
        if self.call and not is_uncaught and (self.repeated or not last or self._is_fresh(last[0])):
            return self.call
        return {**ending, **describe_error(error), "in_handler": _is_in_handler(unwound)}

    def _is_fresh(self, last: tuple[str, int, str]) -> bool:
        return last in self.call["frames"] or time.monotonic() - self.call["at"] < 1
