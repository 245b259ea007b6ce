"""Stacks from py-spy. It never pauses its target, and is killed at a deadline."""

import functools
import os
import shutil
import subprocess
import sysconfig
from importlib import metadata

import msgspec
from msgspec import Struct

from rankwatch.agent.inside_stacks import is_refused
from rankwatch.probe.frames import cut
from rankwatch.wire.observations import MAX_TEXT_CHARS, Frame, Stack

DEADLINE_SECONDS = 3.0
TRIES = 2


class SpyError(Exception):
    pass


class _Local(Struct):
    name: str
    repr: str | None


class SpiedFrame(Struct):
    name: str
    filename: str
    line: int
    locals: list[_Local] | None = None


class Thread(Struct):
    thread_id: int
    thread_name: str | None
    os_thread_id: int | None
    owns_gil: bool
    frames: list[SpiedFrame]

    def stack(self) -> Stack:
        """py-spy qualifies a method with its class on Python 3.11 and up; other sources do not."""
        frames = cut(self.frames)
        return tuple(
            Frame(f.filename[-MAX_TEXT_CHARS:], f.line, f.name.rpartition(".")[2][:MAX_TEXT_CHARS])
            for f in frames
        )


@functools.cache
def executable() -> str:
    """The py-spy that was installed with us. An older one may come first on PATH."""
    beside = shutil.which("py-spy", path=sysconfig.get_path("scripts"))
    files = () if beside else metadata.files("py-spy") or ()
    return beside or next((str(f.locate()) for f in files if f.name == "py-spy"), "py-spy")


def main_thread(pid: int, threads: list[Thread]) -> Thread | None:
    """Before Python 3.11 py-spy has no kernel ids, but lists that one last."""
    main = next((thread for thread in threads if thread.os_thread_id == pid), None)
    return main or next(reversed(threads), None)


def dump(pid: int, with_locals: bool = False) -> list[Thread]:
    command = [executable(), "dump", "--nonblocking", "--json", "--pid", str(pid)]
    command += ["--locals"] * with_locals
    reason = ""
    for _ in range(TRIES):  # A read of a running process can be torn.
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=DEADLINE_SECONDS,
                env={"PATH": os.defpath},
            )
            return msgspec.json.decode(done.stdout, type=list[Thread])
        except subprocess.TimeoutExpired:
            raise SpyError(f"py-spy gave no answer in {DEADLINE_SECONDS:.0f} s") from None
        except OSError as error:
            raise SpyError(f"cannot run py-spy: {error.strerror}") from None
        except (msgspec.DecodeError, UnicodeDecodeError):
            reason = done.stderr.decode(errors="replace").strip().partition("\n")[0][:160]
    if is_refused(pid):
        raise SpyError("ptrace is refused; in a container, add the SYS_PTRACE capability")
    raise SpyError(f"py-spy failed: {reason.removeprefix('Error: ')}")
