"""The job's parent. It passes output, signals and the exit code on, and does nothing else.

The watching happens in a forked process, so that no failure or delay there can reach the job.
"""

import contextlib
import errno
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from rankwatch.agent import procfs
from rankwatch.agent.probe_folder import ProbeFolder
from rankwatch.agent.relay import Stream, open_streams
from rankwatch.agent.witness import Witness

FAREWELL_SECONDS = 15.0
ABORTED = os.EX_TEMPFAIL
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP}
_HANDLED = signal.valid_signals() - _FAULTS - {signal.SIGKILL, signal.SIGSTOP}
_NOT_PASSED_ON = {signal.SIGCHLD, signal.SIGPIPE, signal.SIGTTIN, signal.SIGTTOU}
_JOB_CONTROL = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


@dataclass(frozen=True)
class Job:
    """What the watching process is handed."""

    pid: int
    folder: ProbeFolder | None
    streams: list[Stream]
    inherited: list[int]
    """The descriptors that `run` was started with."""
    events: int
    """Lines of `signal N`, of `closed N` for a stream's source, and last `exit N`."""

    def detach(self) -> bool:
        """Let `run` end now.

        This returns True in a copy of the process that holds none of its files.
        """
        if os.fork():
            return False
        os.setsid()
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        nowhere = os.open(os.devnull, os.O_RDWR)
        for inherited in self.inherited:
            os.dup2(nowhere, inherited)
        return True


def warn(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"rankwatch: {text}\n".encode(errors="replace"))


def job_environment() -> dict[bytes, bytes]:
    """The environment as we got it, before Python's locale coercion, and without our secrets."""
    pairs = (
        entry.partition(b"=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0")
    )
    secret = (b"RANKWATCH_TOKEN", b"RANKWATCH_WEBHOOK", b"RANKWATCH_DB")
    return {name: value for name, _, value in pairs if name and not name.startswith(secret)}


def supervise(command: Sequence[str], watch: Callable[[Job], bool]) -> NoReturn:
    """`watch` returns whether it ended the job."""
    environment = job_environment()
    folder = None
    inherited = [fd for fd in procfs.numbers_in("self/fd") if procfs.link(f"self/fd/{fd}")]
    while (hole := os.open(os.devnull, os.O_RDWR)) <= 2:  # Else one of our pipes would become it.
        pass
    os.close(hole)
    try:
        folder = ProbeFolder()
        folder.add_to(environment)
    except OSError as error:
        warn(f"cannot set up the probe ({error}). The job runs, but its ops cannot be seen.")
    streams = open_streams([fd for fd in (1, 2) if fd in inherited])
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        pid = os.posix_spawnp(
            command[0],
            list(command),
            environment,
            file_actions=[action for stream in streams for action in stream.spawn_actions()],
            setsigmask=mask,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these for itself.
        )
    except OSError as error:
        warn(f"cannot run {command[0]!r}: {error.strerror}")
        if folder:
            folder.remove()
        sys.exit(127 if error.errno == errno.ENOENT else 126)
    for stream in streams:
        stream.job_started()
    events, announce = os.pipe()
    watcher = _fork_watcher(Job(pid, folder, streams, inherited, events), announce, watch)
    for stream in streams:
        stream.start(lambda source: _tell(announce, f"closed {source}"))
    code = _wait(pid, streams, announce)
    for stream in streams:
        stream.finish()
    _tell(announce, f"exit {code}")
    if _dismiss(watcher) == ABORTED:
        code = ABORTED
    if folder:
        folder.remove()
    for stream in streams:
        stream.leave_to_orphans()
    _exit_like(code)


def _fork_watcher(job: Job, announce: int, watch: Callable[[Job], bool]) -> int:
    pid = 0
    try:
        pid = os.fork()
        if pid == 0:
            aborted = False
            try:
                os.close(announce)
                aborted = watch(job)
            except Exception as error:  # The boundary: the job goes on without its monitor.
                warn(f"the agent failed, and the job goes on unwatched: {error!r}")
            finally:
                os._exit(ABORTED if aborted else 0)
    except OSError as error:
        warn(f"cannot start the agent, so the job runs unwatched: {error}")
    os.close(job.events)
    os.set_blocking(announce, False)
    if job.folder:
        job.folder.listener.close()
    return pid


def _tell(announce: int, event: str) -> None:
    with contextlib.suppress(OSError):
        os.write(announce, f"{event}\n".encode())


def _wait(pid: int, streams: list[Stream], announce: int) -> int:
    witness = Witness()
    try:
        while True:
            ended, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED)
            if ended and not os.WIFSTOPPED(status):
                # A signal to the whole group may have ended the job before we took it.
                for number in signal.sigpending():
                    _tell(announce, f"signal {number}")
                return os.waitstatus_to_exitcode(status)
            if ended and os.WSTOPSIG(status) in _JOB_CONTROL:
                _tell(announce, f"signal {signal.SIGTSTP}")
                _raise(os.WSTOPSIG(status))  # The shell waits for us to stop too.
            number = signal.sigwaitinfo(_HANDLED).si_signo
            if number in _NOT_PASSED_ON:
                continue
            _tell(announce, f"signal {number}")
            if number == signal.SIGWINCH:
                for stream in streams:
                    stream.copy_size()
            if number in (signal.SIGWINCH, signal.SIGCONT) or not witness.saw(number):
                os.kill(pid, number)
    finally:
        witness.dismiss()


def _raise(number: int) -> None:
    """Take a signal's default action."""
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.pthread_sigmask(signal.SIG_BLOCK, {number})


def _dismiss(watcher: int) -> int:
    """Let the watcher send its last report, unless it is stopped or the user is impatient."""
    impatient = {signal.SIGINT, signal.SIGTERM} - signal.sigpending()
    deadline = time.monotonic() + FAREWELL_SECONDS
    while watcher:
        ended, status = os.waitpid(watcher, os.WNOHANG | os.WUNTRACED)
        if ended and not os.WIFSTOPPED(status):
            return os.waitstatus_to_exitcode(status)
        left = 0.0 if ended else max(0.0, deadline - time.monotonic())
        woken = signal.sigtimedwait({signal.SIGCHLD, *impatient}, left)
        if ended or woken is None or woken.si_signo != signal.SIGCHLD:
            os.kill(watcher, signal.SIGKILL)
            break
    return 0


def _exit_like(code: int) -> NoReturn:
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The job's core file is the one to keep.
        _raise(-code)
    os._exit(code if code >= 0 else 128 - code)
