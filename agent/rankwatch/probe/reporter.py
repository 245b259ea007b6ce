"""The probe's thread: it samples the rank and answers the agent."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import random
import sys
import threading
import time
from types import FrameType
from typing import Any

from . import calls, frames, groups, recorder, rescue
from .device_wait import DeviceWait
from .ending import Ending, handled_error
from .line import ASK_HISTORY, ASK_OPS, ASK_RESCUE, ASK_THREADS, Line, peer_pid
from .progress import Progress
from .secrets import secrets_in

MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.1, 0.25
MAX_CPU_SHARE = 0.0017
TICK_SECONDS = 0.25
PR_SET_PTRACER = 0x59616D61


class Reporter:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.torch: Any = sys.modules["torch"]
        self.main = threading.main_thread().ident or 0
        self.ending = Ending(frames.current().get(self.main, sys._getframe()), self._end)
        self.ending.watch_exit_calls()
        self.device_wait = DeviceWait()  # The interpreter may point into it, also after a fork.
        self.active = self.unreadable = False

    def begin(self) -> None:
        self.main = threading.main_thread().ident or 0
        self.line = Line(self.folder)
        self.groups: list[groups.Group] = []
        self.recorder: recorder.Recorder | None = None
        self.identity: dict[str, Any] = {}
        self.known: object = None
        self.progress = Progress(time.monotonic())
        self.told_changes = 0
        self.trainer = threading.main_thread()
        self.ended = False
        self.stopped = threading.Lock()
        self.stopped.acquire()
        # Under Yama only ancestors may read a process, and the agent's py-spy is a cousin.
        ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_ulong(peer_pid(self.line.socket)), 0, 0, 0)
        self.active = True
        rescue.start_quietly(self._run)

    def stop(self) -> None:
        """A thread that is inside torch when the interpreter finalises aborts the process."""
        if self.active:
            self.active = False
            with contextlib.suppress(OSError):
                self.line.stop_listening()
            self.stopped.acquire(timeout=5)
            with contextlib.suppress(Exception):
                self._identify(None, "")
                self._tick(time.monotonic())
                self._end(self.ending.describe())
        self.ending.script = None

    def after_fork(self) -> None:
        """A rank's child is a worker, and must not touch its groups. A launcher's may be a rank."""
        was_active, self.active = self.active, False
        if threading.get_ident() != self.main:
            self.ending.script = None  # That frame's thread is not in this process.
        if was_active:
            with contextlib.suppress(Exception):
                self.line.socket.close()
                if not self.identity and not self._c10d().is_initialized():
                    self.ending.pid, self.ending.call = os.getpid(), {}
                    self.begin()
                elif self.unreadable:
                    rescue.answer_as_worker(self.folder)

    def _c10d(self) -> Any:
        return sys.modules.get("torch.distributed.distributed_c10d")

    def _end(self, ending: dict[str, Any]) -> None:
        if not self.ended:
            self.ended = True
            self._tell_secrets()
            self.line.send("end", **ending)

    def _run(self) -> None:
        jitter, interval, ticked_at = random.Random(), MIN_POLL_SECONDS, 0.0
        try:
            self.line.send("hello", tid=threading.get_native_id())
            before = time.thread_time()
            while self.active:
                # Jitter keeps the samples from falling into step with the training loop.
                asked = self.line.requests(interval * jitter.uniform(0.6, 1.4))
                tick = time.monotonic() - ticked_at >= TICK_SECONDS
                ticked_at = time.monotonic() if tick else ticked_at
                try:
                    self._poll(asked, tick)
                except Exception as error:  # Often torch's tables, caught half changed.
                    self.line.send("trouble", error=repr(error))
                cost, before = time.thread_time() - before, time.thread_time()
                if not asked:
                    wanted = min(max(cost / MAX_CPU_SHARE, MIN_POLL_SECONDS), MAX_POLL_SECONDS)
                    interval += (wanted - interval) / 8
        except Exception:  # Mostly a hang-up. Nothing may reach the job's stderr.
            pass
        finally:
            self.stopped.release()

    def _poll(self, asked: bytes, tick: bool) -> None:
        now, told_changes = time.monotonic(), self.told_changes
        main_stack, stack = self._stacks()
        call = frames.c10d_call(stack)
        name = call.f_code.co_name if call else ""
        self._identify(call, name)
        # A status dump walks, unlocked, the tables that group set-up changes.
        self.progress.sample(
            now, stack, name, None if name in frames.SETUP_CALLS else self.recorder
        )
        if call and name in frames.P2P_CALLS:
            self.progress.peers.add(calls.op_in(call, self.groups).get("peer") or 0)
        if self.ending.script_has_ended(main_stack):
            self._end(self.ending.describe())
        if ASK_RESCUE in asked:
            self.unreadable, asked = True, asked.replace(ASK_RESCUE, b"")
            rescue.dump_on_signal(self.line)
        reading = self._look(stack, call) if asked else {}
        del main_stack, stack, call
        if asked or (tick and self.identity):
            self._tick(now)
        if asked:  # The standstill that the agent asks about may have ended meanwhile.
            self._answer(asked if self.progress.changes == told_changes else ASK_THREADS, reading)

    def _stacks(self) -> tuple[list[FrameType], list[FrameType]]:
        """The main thread's stack and the trainer's. Ray runs the user's code in another thread."""
        tops = frames.current()
        main = list(frames.walk(tops.get(self.main)))
        self.trainer = threading.main_thread()
        if (
            self.identity
            and not self.ended
            and not frames.is_users(main)
            and not frames.c10d_call(main)
        ):
            for thread in threading.enumerate():
                stack = list(frames.walk(tops.get(thread.ident or 0)))
                if frames.is_users(stack):
                    self.trainer = thread
                    return main, stack
        return main, main

    def _identify(self, call: FrameType | None, name: str) -> None:
        c10d = self._c10d()
        if not hasattr(c10d, "new_group"):  # Still being imported.
            return
        if call and name == "init_process_group":
            rank, world_size = calls.identity_in(call)
            address = calls.store_address_in(call)
            self._announce(rank=rank, world_size=world_size, phase="joining", store=address)
            self.known = None
            return
        known = [id(handle) for handle in list(groups.table(c10d, "pg_names"))]
        if known == self.known and all(group.handle() for group in self.groups):
            return
        if known and c10d.is_initialized():
            self.groups = groups.discover(c10d)
            self.recorder = recorder.Recorder(self.torch, self.groups)
            default = groups.table(c10d, "pg_group_ranks")[c10d.GroupMember.WORLD]
            self._announce(
                rank=c10d.get_rank(),
                world_size=len(default),
                phase="joined",
                groups=[group.describe() for group in self.groups],
                recorded=self.recorder.recorded(),
            )
            self.progress.counters = [group.count() for group in self.groups]
            self.progress.note_change(time.monotonic())
        elif self.identity.get("phase") == "joined":
            self.groups, self.recorder = [], None
            self._announce(**{**self.identity, "phase": "left"})
        self.known = known

    def _announce(self, **identity: Any) -> None:
        identity["master"] = f"{os.getenv('MASTER_ADDR', '')}:{os.getenv('MASTER_PORT', '')}"
        identity["torch"] = self.torch.version.__version__
        if identity != self.identity and 0 <= identity["rank"] < identity["world_size"]:
            self.identity = identity
            self._tell_secrets()
            self.line.send("identity", **identity)

    def _tell_secrets(self) -> None:
        """Before anything that may quote them. /proc does not show those that the script set."""
        self.line.send("secrets", values=secrets_in(os.environ.copy()))

    def _tick(self, now: float) -> None:
        progress = self.progress
        if self.groups:
            progress.count(now, self.groups, self.recorder)
        self.told_changes = progress.changes
        self.line.send(
            "tick",
            at=now,
            changes=progress.changes,
            changed_at=progress.changed_at,
            moved_at=progress.moved_at,
            counters=progress.counters,
            pace=progress.block(now),
            place=progress.place,
            trainer=0 if self.trainer.ident == self.main else self.trainer.native_id,
        )

    def _look(self, stack: list[FrameType], call: FrameType | None) -> dict[str, Any]:
        names, nearby = frames.names_near(stack[0]) if stack else ([], [])
        on_main = stack and self.trainer.ident == self.main
        waited = self.device_wait.seconds(stack[0], names, time.monotonic()) if on_main else 0
        return {
            "device_seconds": waited,
            "call": calls.op_in(call, self.groups) if call else None,
            "names": names,
            "nearby": nearby,
            "coroutines": frames.awaited_coroutines(stack),
            "joins": frames.joined_thread(stack),
            "lock_file": frames.lock_file(stack),
            "groups_made": getattr(getattr(self._c10d(), "_world", None), "group_count", 0),
            "handling": handled_error(self.trainer.ident or 0) or None,
        }

    def _answer(self, asked: bytes, reading: dict[str, Any]) -> None:
        reading.update(changes=self.progress.changes, threads=frames.threads())
        if self.recorder and (ASK_OPS in asked or ASK_HISTORY in asked):
            reading["pending"], reading["finished"] = self.recorder.read(ASK_HISTORY in asked)
        self._tell_secrets()
        self.line.send("reading", asked=asked.decode(), **reading)


def start(folder: str) -> None:
    reporter = Reporter(folder)
    recorder.switch_on(reporter.torch)
    atexit.register(reporter.stop)
    os.register_at_fork(after_in_child=reporter.after_fork)
    reporter.begin()
