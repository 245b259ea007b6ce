"""Stacks from inside, for where the agent may not read this process from outside."""

from __future__ import annotations

import _thread
import faulthandler
import signal
import threading
from typing import Callable

from . import frames
from .line import Line

STACK_SIGNAL = signal.SIGRTMAX - 3


def dump_on_signal(line: Line) -> None:
    """Called in the probe's thread. The agent signals that one, so no call of the job's is cut.

    faulthandler needs no GIL, and so shows the line of a thread that holds it.
    """
    if signal.getsignal(STACK_SIGNAL) == signal.SIG_DFL:
        faulthandler.register(STACK_SIGNAL, line.socket.fileno(), all_threads=True)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {STACK_SIGNAL})
        line.send("armed")


def answer_as_worker(folder: str) -> None:
    """Give a rank's forked child a thread that sleeps until it is asked for the child's stack."""
    faulthandler.unregister(STACK_SIGNAL)
    line, main = Line(folder), threading.get_ident()
    line.socket.setblocking(True)

    def answer() -> None:
        try:
            while line.socket.recv(64):
                line.send("stack", frames=frames.describe(frames.current().get(main)))
        except Exception:  # Nothing may reach the job's stderr.
            pass

    start_quietly(answer)


def start_quietly(work: Callable[[], None]) -> None:
    """A thread that `threading` does not list, and that leaves signals to the job's own threads."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        _thread.start_new_thread(work, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
